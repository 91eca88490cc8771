"""`moe` on quantized weights, against the float64 oracle on the same numbers."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import assert_all_close, assert_same_bits, interleaved_swiglu, make_problem, oracle, routings
from product_lowering import bf16, custom_calls, int32, operations_of
from quantized_problems import exact_in_fp8, random_weight

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_family

WEIGHTS = ("w_in", "w_out")
# These inputs are exact in FP8, but the activation and its gradient are rounded by up to 1 in 16.
EPSILONS = {"fp8": 8, "train": 8, "int4": 3, "mxfp4": 3, "nvfp4": 3}
LAYERS = {
    "fp8 joined": {"i": 192, "bias": True},
    "fp8 pair": {"i": 256, "pair": True, "activation": "geglu"},
    "fp8 uneven halves": {"i": 72},
    "train joined": {"i": 128},
    "train pair": {"i": 128, "pair": True, "bias": True},
    "train uneven pair": {"i": 136, "pair": True},
    "train pair, half a block over": {"i": 192, "pair": True},
    "train joined, half a block over": {"i": 192},
    "fp8 uneven pair": {"i": 80, "pair": True},
    "train callable": {"i": 128, "activation": interleaved_swiglu},
    "int4 g32 zeros": {"i": 144, "bias": True},
    "int4 scales16 pair": {"i": 136, "pair": True},
    "int4 g64 order ungated": {"i": 136, "activation": "gelu"},
    "mxfp4 joined": {"i": 80, "bias": True, "activation": jc.SwiGLU(alpha=1.702, up_offset=1)},
    "nvfp4 apart joined": {"i": 48},
    "nvfp4 apart pair": {"i": 67, "pair": True},
    "int4 a8 g32 zeros": {"i": 144, "bias": True},
    "int4 a8 g64 order": {"i": 128},
    "mxfp4 a8 pair": {"i": 72, "pair": True},
    "nvfp4 a8 apart ungated": {"i": 67, "bias": True, "activation": "gelu"},
    "fp8 channel joined": {"i": 64, "bias": True},
    "fp8 tensor pair": {"i": 72, "pair": True},
}


def quantized(features, **options):
    """The layer's arguments, and the problem that has their numbers."""
    problem, rng = make_problem(h=272, **options), np.random.default_rng(0)
    problem.inputs["x"], problem.dy = exact_in_fp8(rng, problem.inputs["x"]), exact_in_fp8(rng, problem.dy)
    inputs, numbers = dict(problem.inputs), dict(problem.inputs)
    for name in WEIGHTS:
        drawn = [random_weight(rng, like, features) for like in jax.tree.leaves(inputs[name])]
        inputs[name], numbers[name] = zip(*drawn, strict=True) if len(drawn) == 2 else drawn[0]
    return inputs, dataclasses.replace(problem, inputs=numbers)


def make_step(problem, features, implementation):
    trains = "train" in features
    layer = problem.layer(quantize="fp8" if trains or "a8" in features else None, implementation=implementation)

    def step(inputs, expert_ids, dy):
        floats = {name: value for name, value in inputs.items() if trains or name not in WEIGHTS}
        y, pull = jax.vjp(lambda floats: layer(inputs | floats, expert_ids), floats)
        return {"y": y, **pull(dy)[0]}

    return jax.jit(step)


def check(implementation, features, options, poison_memory):
    inputs, problem = quantized(features, tokens=(60,), top_k=4, **options)
    step = make_step(problem, features, implementation)
    for name in ("sentinel ids", "all on one expert"):
        case = routings(problem)[name]
        poison_memory()
        got, (y, gradients) = jax.device_get(step(inputs, case.expert_ids, case.dy)), oracle(case)
        want = {key: ({"y": y} | gradients)[key] for key in got}
        # Each token's few gates make too short a row to average out FP8's rounding.
        got["gates"], want["gates"] = got["gates"].ravel(), want["gates"].ravel()
        assert_all_close(got, want, jnp.bfloat16, name, 8 if "a8" in features else EPSILONS[features.split()[0]])
    assert_same_bits(got["y"], step(inputs, case.expert_ids, case.dy)["y"])


@pytest.mark.parametrize("features", LAYERS)
def test_matches_the_oracle_and_repeats(implementation, features, poison_memory):
    check(implementation, features, LAYERS[features], poison_memory)


@pytest.mark.parametrize("top_k", [1, 9, 32, 33])
@pytest.mark.parametrize("features", ["bf16", "train joined", "int4 g32 zeros", "int4 a8"])
def test_one_token(implementation, features, top_k, poison_memory):
    """Up to 32 slots are not sorted. Some share an expert, and those that name none have NaN for a gate."""
    inputs, problem = quantized(features, tokens=(1,), top_k=top_k, i=128, bias=True)
    rounds = "train" in features or "a8" in features
    layer = jax.jit(problem.layer(quantize="fp8" if rounds else None, implementation=implementation))
    for masked in (np.arange(top_k) % 3 == 1, np.ones(top_k, bool)):
        ids = np.where(masked, np.resize(np.int32([-1, 4, 2**31 - 1, -7, 5]), top_k), problem.expert_ids)
        poison_memory()
        y = layer(inputs | {"gates": np.where(masked, np.float32("nan"), inputs["gates"])}, ids)
        want, _ = oracle(dataclasses.replace(problem, expert_ids=ids))
        assert_all_close(y, want, jnp.bfloat16, epsilons=8 if rounds else 3)


@pytest.mark.parametrize(
    "experts",
    [
        ["int4 g64 order", "int4 g64", "int4 g64 order", "int4 g64 order"],  # One was only rounded.
        ["int4 g128", "int4 g32 zeros scales16", "int4 g0", "int4 g64 zeros"],
    ],
    ids=["g_idx", "groups"],
)
def test_experts_that_were_quantized_differently(implementation, experts):
    problem, rng = make_problem(h=256, i=128, e=len(experts)), np.random.default_rng(0)
    inputs = dict(problem.inputs)
    for name in WEIGHTS:
        arrays, numbers = zip(*(random_weight(rng, inputs[name][0], each) for each in experts), strict=True)
        inputs[name], problem.inputs[name] = jc.stack(arrays), np.stack(numbers)
    y = jax.jit(problem.layer(implementation=implementation))(inputs, problem.expert_ids)
    assert_all_close(y, oracle(problem)[0], jnp.bfloat16)


@pytest.mark.parametrize(
    "formats", [("mxfp4", "nvfp4"), ("nvfp4", "nvfp4 apart"), ("fp8", "fp8 channel"), ("fp8 channel", "fp8")], ids=str
)
def test_halves_with_different_scales(implementation, formats):
    problem, rng = make_problem(h=144, i=128, pair=True), np.random.default_rng(0)
    problem.inputs["x"] = exact_in_fp8(rng, problem.inputs["x"])
    drawn = [random_weight(rng, like, each) for like, each in zip(problem.inputs["w_in"], formats, strict=True)]
    pair, problem.inputs["w_in"] = zip(*drawn, strict=True)
    step = make_step(problem, "", implementation)
    got, (y, gradients) = step(problem.inputs | {"w_in": pair}, problem.expert_ids, problem.dy), oracle(problem)
    assert_all_close((got["y"], got["x"]), (y, gradients["x"]), jnp.bfloat16, epsilons=EPSILONS[formats[0].split()[0]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "options"),
    [
        pytest.param("fp8", LAYERS["fp8 joined"], marks=pytest.mark.simulated),
        ("train", LAYERS["train pair"]),
        ("fp8", {"i": 200, "activation": "gelu", "bias": True}),
    ],
    ids=["joined", "pair", "ungated"],
)
def test_the_unswapped_main_loop(features, options, poison_memory):
    with forced_family("large"):
        check("cutlass", features, options, poison_memory)


def kernels(function, *arguments):
    return [operation for call in custom_calls(function, *arguments) for operation in operations_of(call)]


@pytest.mark.parametrize("features", ["fp8", "int4 g32"])
def test_a_decode_step_is_four_launches(features):
    inputs, problem = quantized(features, tokens=(4,), i=128)
    assert kernels(problem.layer(), inputs, problem.expert_ids) == ["route", *["streamed_product"] * 2, "combine"]


@pytest.mark.parametrize(
    ("tokens", "h", "i", "rounds"),
    [(1, 1024, 256, 0), (1, 2048, 768, 2), (64, 256, 128, 0), (65, 256, 128, 2), (512, 256, 128, 2)],
)
def test_x_is_rounded_past_a_few_rows_or_a_few_weights(tokens, h, i, rounds):
    w_in, w_out = (jax.eval_shape(jc.quantize_fp8, bf16(128, *shape)) for shape in ((h, 2 * i), (i, h)))
    found = kernels(jc.moe, bf16(tokens, h), w_in, w_out, int32(tokens, 8), bf16(tokens, 8))
    assert found.count("quantize") == rounds and found.count("streamed_product") == 2


def test_each_token_is_quantized_once():
    inputs, problem = quantized("fp8", tokens=(1000,), i=128)
    (call,) = custom_calls(problem.layer(), inputs, problem.expert_ids)
    assert operations_of(call).count("quantize") == 2
    assert "1000x272xf8E4M3FN" in call and "2000x128xf8E4M3FN" in call and "2000x272xf8E4M3FN" not in call


def test_training_reads_each_weight_once_to_quantize_it():
    inputs, problem = quantized("train", tokens=(1000,), i=128)
    calls = custom_calls(make_step(problem, "train", None), inputs, problem.expert_ids, problem.dy)
    of_weights = [call for call in calls if "quantize" in operations_of(call) and "block_rows = 128" in call]
    assert len(of_weights) == 2
    assert all(re.search(r"\bvalues:", call) and "transposed_values:" in call for call in of_weights)


def test_quantized_tokens_are_refused_with_the_remedy():
    inputs, problem = quantized("fp8", i=128)
    with pytest.raises(TypeError, match=r"x is an Fp8Array.*pass x in 16 bits"):
        problem.layer()(inputs | {"x": jc.quantize_fp8(inputs["x"], block=(1, 128))}, problem.expert_ids)


def test_a_pair_must_be_quantized_alike():
    inputs, problem = quantized("fp8", i=128, pair=True)
    mixed = inputs["w_in"][0], jc.quantize_int4(problem.inputs["w_in"][1])
    with pytest.raises(TypeError, match="halves of w_in must be quantized alike"):
        problem.layer()(inputs | {"w_in": mixed}, problem.expert_ids)
