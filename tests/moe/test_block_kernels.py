"""A block of few tokens is one custom call, with either of two lists of launches."""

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
from jax_cutlass._cuda.plans.block import Residency, forced_block_plan, usual_plan
from jax_cutlass._cuda.plans.gpu import forced_family, this_gpu

DECODING = ["norm_and_router", "decode_product", "decode_product"]
STREAMING = ["norm_and_router", "choose_and_sort", "streamed_product", "streamed_product", "combine"]
DEEPSEEK = {"score": "sigmoid", "bias_scale": 0.1, "num_groups": 4, "top_groups": 2, "scale": 2.5}


def run(block, **options):
    return jc.moe_block(**block, **options)


def check(plan, case, **options):
    """Runs a case as `plan` says, and returns its launches."""
    block, numbers = make_block(**case)
    options |= {"activation": case.get("activation", "swiglu"), "implementation": "cutlass"}
    if options.get("transpose_w"):
        weights = {name: block.get(name) for name in ("w_in", "w_out", "shared")}
        block |= jax.tree.map(lambda w: w.mT, weights, is_leaf=lambda w: hasattr(w, "mT"))
    with forced_block_plan(plan):
        (call,) = custom_calls(lambda block: run(block, **options), block)
        assert_block_is_right(block, numbers, epsilons=12 if '"quantize"' in call else 2, **options)
    return operations_of(call)


def small_plan(tile_tokens, warps=4, kilobytes=64):
    return usual_plan(1, this_gpu())._make([tile_tokens, *[Residency(warps, kilobytes * 1024)] * 2])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_the_decoding_kernel_takes_every_format(format, dtype):
    case = {"tokens": (3,), "h": 336, "i": 144, "shared": 48, "pair": True, "bias": True, "shared_gate": True}
    assert check(small_plan(2), case | {"format": format, "dtype": dtype}) == DECODING


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        {"tokens": (1,), "format": "int4", "h": 1056, "i": 32, "e": 130, "top_k": 3},
        {"tokens": (1,), "format": "fp8", "h": 128, "i": 192, "shared": 64, "norm": False, "residual": False},
        {"tokens": (2,), "h": 40, "i": 24, "e": 260, "top_k": 5, "bias": True, "router_dtype": np.float32, **DEEPSEEK},
        {"tokens": (4,), "format": "nvfp4", "shared": 200, "shared_format": "float", "activation": "relu2", "h": 72},
        {"tokens": (2,), "format": "mxfp4", "i": 48, "bias": True, "activation": jc.SwiGLU(7, 1.702, 1), "e": 3},
        {"tokens": (8,), "h": 32, "i": 16, "e": 20, "top_k": 15, "shared": 8, "score": "sqrtsoftplus"},
        {"tokens": (7,), "format": "fp8 channels", "i": 64, "shared": 32, "shared_format": "int4 zeros"},
    ],
    ids=str,
)
def test_the_decoding_kernel_as_planned(case):
    assert check(usual_plan(case["tokens"][0], this_gpu()), case) == DECODING


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [(1, 4, 24), (4, 6, 48), (8, 8, 99)], ids=str)
def test_the_decoding_kernel_with_transposed_weights_in_any_ring(plan):
    case = {"tokens": (4,), "h": 584, "i": 136, "e": 3, "shared": 24, "bias": True, "normalize": False}
    assert check(small_plan(*plan), case, transpose_w=True) == DECODING


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *({"tokens": (3,), "format": format, "shared": 64, "shared_gate": True} for format in FORMATS),
        {"tokens": (1,), "h": 520, "i": 24, "bias": True, "shared": 40, "dtype": jnp.float16},
        {"tokens": (1,), "format": "int4", "norm": False, "residual": False},
        {"tokens": (32,), "h": 32, "i": 16, "e": 72, "top_k": 3, "router_dtype": np.float32, **DEEPSEEK},
        {"tokens": (35,), "format": "fp8", "e": 8, "shared": 128, "shared_gate": True},
    ],
    ids=str,
)
def test_the_streamers_list(case):
    assert check("streamer", case)[:2] == STREAMING[:2]


@pytest.mark.gpu
@pytest.mark.parametrize("plan", ["streamer", "decoding"])
def test_a_nan_token_spoils_no_other_and_a_float32_residual_stays(plan):
    block, _ = make_block((3,), h=32, i=16, shared=16, shared_gate=True)
    block["residual"] = np.float32(block["residual"]) + 4096
    with forced_block_plan(small_plan(2) if plan == "decoding" else plan):
        step = jax.jit(lambda block: run(block, implementation="cutlass"))
        clean, spoiled = (
            step(block),
            step(block | {"x": np.where([[0], [1], [0]], np.nan, block["x"]).astype(jnp.bfloat16)}),
        )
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
    block, _ = make_block((6,), e=2, shared=128, shared_gate=True)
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


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("quantize", [jc.quantize_fp8, jc.quantize_int4, jc.quantize_fp4])
def test_one_token_is_three_launches_and_nothing_else(quantize, shared):
    found = launches(with_residual, qwen(1, quantize, shared=shared))
    assert [name for name in found if name != "broadcast"] == DECODING


def test_more_tokens_take_the_streamer_in_the_same_call():
    assert launches(with_residual, qwen(32)) == STREAMING
    assert launches(with_residual, qwen(64)) == [*STREAMING[:2], "route", *STREAMING[2:]]


def test_training_has_one_combine_in_its_forward_pass():
    calls = custom_calls(lambda block: jax.vjp(with_residual, block)[0], qwen(8192, shared=True))
    (combine,) = [call for call in calls if operations_of(call) == ["combine"]]
    assert "residual:" in combine and "shared:" in combine


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (qwen(1, jc.quantize_int4), "launch 1 of 3"),
        (qwen(8, shared=True), "launch 1 of 7"),
        (qwen(65), "join the call for 1 to 64 tokens"),
        (qwen(1, experts=520), "up to 512 experts"),
    ],
)
def test_explain_lists_the_launches_or_the_reason(block, reason, monkeypatch):
    monkeypatch.setattr(sys.modules["jax_cutlass._core.explain"], "_runs_on_cuda", lambda _: True)
    assert reason in jc.explain(with_residual, block)[0].reason
