"""A block of few tokens is one custom call."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from block_oracle import FORMATS, assert_block_is_right, make_block
from moe_oracle import assert_all_close, assert_same_bits
from product_lowering import bf16, custom_calls, launches, operations_of

import jax_cutlass as jc
from jax_cutlass._cuda import products
from jax_cutlass._cuda.plans import variants
from jax_cutlass._cuda.plans.gpu import forced_family, this_gpu
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._formats.format import BLOCK_FP8, FLOAT, INT4

STREAMING = ["norm_and_router", "choose_and_sort", "streamed_product", "streamed_product", "combine"]
DEEPSEEK = {"score": "sigmoid", "bias_scale": 0.1, "num_groups": 4, "top_groups": 2, "scale": 2.5}


def run(block, **options):
    return jc.moe_block(**block, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *({"tokens": (3,), "format": format, "shared": 64, "shared_gate": True} for format in FORMATS),
        {"tokens": (1,), "h": 1048, "i": 24, "bias": True, "pair": True, "shared": 40, "dtype": jnp.float16},
        {"tokens": (1,), "h": 2568, "i": 8, "shared": 8, "shared_gate": True, "e": 3},
        {"tokens": (1,), "format": "int4", "i": 32, "e": 130, "top_k": 3, "norm": False, "residual": False},
        {"tokens": (1,), "h": 16, "i": 8, "e": 40, "top_k": 32, "score": "sqrtsoftplus", "normalize": False},
        {"tokens": (2,), "h": 40, "i": 24, "e": 260, "top_k": 5, "bias": True, "router_dtype": np.float32, **DEEPSEEK},
        {"tokens": (4,), "format": "nvfp4", "shared": 200, "shared_format": "float", "activation": "relu2", "h": 72},
        {"tokens": (2,), "format": "mxfp4", "i": 48, "bias": True, "activation": jc.SwiGLU(7, 1.702, 1), "e": 3},
        {"tokens": (16,), "h": 32, "i": 16, "e": 72, "top_k": 3, "router_dtype": np.float32, **DEEPSEEK},
        {"tokens": (13,), "format": "fp8", "h": 656, "i": 64, "shared": 64},
    ],
    ids=str,
)
def test_a_block_in_one_call(case):
    block, numbers = make_block(**case)
    options = {"activation": case.get("activation", "swiglu"), "implementation": "cutlass"}
    (call,) = custom_calls(lambda block: run(block, **options), block)
    assert operations_of(call)[:2] == STREAMING[:2]
    assert_block_is_right(block, numbers, epsilons=12 if "values:" in call else 2, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *({"tokens": (tokens,), "format": format} for format in ("float", "int4", "int4 zeros") for tokens in (1, 3)),
        *({"tokens": (1,), "format": format, "quantize": "fp8"} for format in ("float", "fp8", "fp8 channels")),
        {"tokens": (1,), "format": "int4", "quantize": "fp8"},
        {"tokens": (1,), "bias": True, "pair": True, "shared_gate": True, "e": 16, "top_k": 12},
        {"tokens": (20,), "format": "int4", "bias": True, "pair": True, "shared_gate": True, "e": 16},
        {"tokens": (19,), "format": "fp8", "pair": True, "e": 6, "quantize": "fp8"},
        {"tokens": (5,), "activation": "relu2", "shared_gate": True},
    ],
    ids=str,
)
def test_a_shared_expert_like_the_others_is_more_slots(case):
    if not this_gpu().has_wgmma:
        pytest.skip("needs Hopper")
    block, numbers = make_block(h=144, i=128, shared=128, **{key: case[key] for key in case if key != "quantize"})
    options = {"activation": case.get("activation", "swiglu"), "quantize": case.get("quantize")}
    options["implementation"] = "cutlass"
    *_, call = custom_calls(lambda block: run(block, **options), block)
    assert operations_of(call).count("streamed_product") == call.count("shared_rows") == 2
    assert_block_is_right(block, numbers, epsilons=12 if "values:" in call else 2, **options)


def plans_with_a_shared_expert():
    """Every such variant, under the partitions of k in turn."""
    formats = {"w16a16": FLOAT, "w8a8": BLOCK_FP8, "w4a16": INT4}
    plans = [StreamerPlan(row, format=formats.get(row.recipe, FLOAT)) for row in (*variants.STREAMER, *variants.WGMMA)]
    for index, plan in enumerate(plan for plan in plans if plan.takes_shared_expert):
        streams = plan.attributes["wgmma"] and index % 2
        yield dataclasses.replace(plan, stream_blocks=7) if streams else dataclasses.replace(plan, split=1 + index % 3)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", list(plans_with_a_shared_expert()), ids=str)
def test_every_variant_that_takes_a_shared_expert(plan, monkeypatch):
    if not this_gpu().has_wgmma:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(products, "choose_plan", lambda *_: plan)
    format = plan.format.call_name
    block, numbers = make_block((3,), h=1536, i=64, e=2, top_k=1, shared=64, format=format)
    options = {"implementation": "cutlass", "transpose_w": format == "float" and plan.variant.transpose_w}
    if options["transpose_w"]:
        block |= jax.tree.map(np.matrix_transpose, {name: block[name] for name in ("w_in", "w_out", "shared")})
    assert "shared_rows" in custom_calls(lambda block: run(block, **options), block)[0]
    assert_block_is_right(block, numbers, epsilons=12 if format == "fp8" else 2, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [2, 40])
def test_a_tie_goes_to_the_first_expert(copies):
    block, numbers = make_block((3,), h=32, i=8, e=80, top_k=5)
    for each in (block, numbers):
        each["router"] = jc.Router(np.tile(each["router"].weight[:, : 80 // copies], copies), 5)
    assert_block_is_right(block, numbers, implementation="cutlass")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_routers_launch_quantizes_as_a_layer_does(tokens):
    block, _ = make_block((tokens,), h=656, i=64, e=2, top_k=1, format="fp8", norm=False, residual=False)
    options = {"quantize": "fp8", "implementation": "cutlass"}

    def in_parts(block):
        gates, ids = block["router"](block["x"])
        return jc.moe(block["x"], block["w_in"], block["w_out"], ids, gates, **options)

    assert_same_bits(jax.jit(functools.partial(run, **options))(block), jax.jit(in_parts)(block))


@pytest.mark.gpu
def test_a_nan_token_spoils_no_other_and_a_float32_residual_stays():
    block, _ = make_block((3,), h=32, i=16, shared=16, shared_gate=True)
    block["residual"] = np.float32(block["residual"]) + 4096
    step, x = jax.jit(lambda block: run(block, implementation="cutlass")), block["x"].copy()
    x[1] = np.nan
    clean, spoiled = step(block), step(block | {"x": x})
    assert np.isnan(spoiled[1]).all() and clean.dtype == jnp.float32
    np.testing.assert_allclose(spoiled[::2], clean[::2], atol=1e-3, rtol=0)
    np.testing.assert_allclose(clean, run(block, implementation="xla"), atol=0.03, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "dtype"), [(None, jnp.bfloat16), ("large", jnp.bfloat16), ("large", jnp.float16)])
def test_the_combine_adds_the_residual_and_the_shared_expert_for_many_tokens(family, dtype):
    case = make_block((66,), h=32, i=16, e=16, shared=24, shared_gate=True, dtype=dtype)
    with forced_family(family):
        assert_block_is_right(*case, implementation="cutlass")


@pytest.mark.gpu
@pytest.mark.parametrize(("weights", "quantize"), [(jnp.bfloat16, None), (np.float32, "fp8")])
def test_the_kernels_gradients_are_those_in_float32(weights, quantize):
    """test_block.py holds those to float64's differences."""
    block, _ = make_block((24,), e=2, shared=128, shared_gate=True)
    block |= jax.tree.map(lambda w: w.astype(weights), {name: block[name] for name in ("w_in", "w_out", "shared")})

    def step(block, **options):
        y, pull = jax.vjp(lambda block: run(block, **options), block)
        gradients = pull(block["x"])[0]
        return y, {name: gradients[name] for name in ("x", "residual", "norm", "w_in", "w_out", "shared")}, gradients

    *actual, gradients = jax.jit(functools.partial(step, implementation="cutlass", quantize=quantize))(block)
    *expected, _ = jax.jit(functools.partial(step, implementation="xla"))(jax.tree.map(np.float32, block))
    assert [a.dtype for a in jax.tree.leaves(gradients)] == [a.dtype for a in jax.tree.leaves(block)]
    assert_all_close(actual, expected, jnp.bfloat16, epsilons=24 if quantize else 4)


@pytest.mark.parametrize("router_dtype", [jnp.bfloat16, np.float32])
def test_a_token_has_the_same_bits_in_any_batch(implementation, router_dtype):
    block, _ = make_block((40,), h=272, i=16, shared=16, shared_gate=True, router_dtype=router_dtype)

    def step(block):
        with jc.batch_invariant():
            return run(block, implementation=implementation), block["router"](block["x"])[0]

    whole = jax.jit(lambda block: jax.vjp(step, block)[0])(block)
    for rows in (slice(37, 38), slice(3, 12)):
        part = jax.jit(step)(block | {name: block[name][rows] for name in ("x", "residual")})
        assert_same_bits(part, [each[rows] for each in whole])


def qwen(tokens, quantize=lambda w: w, *, shared=False, experts=128):
    def weights(*leading):
        return [jax.eval_shape(quantize, bf16(*leading, *shape)) for shape in ((2048, 1536), (768, 2048))]

    block = dict(zip(("w_in", "w_out"), weights(experts), strict=True), shared=weights() if shared else None)
    return block | {"x": bf16(tokens, 2048), "router": jc.Router(bf16(2048, experts), 8), "norm": bf16(2048)}


def with_residual(block):
    return run(block, residual=block["x"])


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("quantize", [lambda w: w, jc.quantize_int4, jc.quantize_fp4])
def test_xla_launches_nothing(quantize, tokens):
    assert launches(with_residual, qwen(tokens, quantize)) == STREAMING


def test_the_rows_need_no_launch_to_quantize_them():
    assert launches(with_residual, qwen(8, jc.quantize_fp8)) == [*STREAMING[:3], "quantize", *STREAMING[3:]]


@pytest.mark.parametrize(("quantize", "arrays"), [(lambda w: w, 2), (jc.quantize_int4, 4), (jc.quantize_fp4, 4)])
def test_the_routers_launch_prefetches_a_shared_expert_and_no_other(quantize, arrays):
    counts = [custom_calls(with_residual, qwen(1, quantize, shared=s))[0].count("prefetched") for s in (False, True)]
    assert counts == [0, arrays]


def test_training_has_one_combine_in_its_forward_pass():
    calls = custom_calls(lambda block: jax.vjp(with_residual, block)[0], qwen(8192, shared=True))
    (combine,) = [call for call in calls if operations_of(call) == ["combine"]]
    assert "residual:" in combine and "shared:" in combine


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (qwen(1, jc.quantize_int4), "launch 1 of 5"),
        (qwen(8, shared=True), "launch 1 of 5"),
        (qwen(8, jc.quantize_fp4, shared=True), "launch 1 of 7"),
        (qwen(17), "join the call for 1 to 16 tokens"),
        (qwen(1, experts=520), "up to 512 experts"),
    ],
)
def test_explain_lists_the_launches_or_the_reason(block, reason, monkeypatch):
    monkeypatch.setattr(sys.modules["jax_cutlass._core.explain"], "_runs_on_cuda", lambda _: True)
    assert reason in jc.explain(with_residual, block)[0].reason
