"""What the portable path needs of XLA's CPU compiler: little memory, and dots that it can run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import bf16, int32

import jax_cutlass as jc

QUANTIZERS = {
    "int4": jc.quantize_int4,
    "mxfp4": jc.quantize_fp4,
    "fp8": jc.quantize_fp8,
    "fp8 channels": functools.partial(jc.quantize_fp8, block=(1, None)),
}


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("format", QUANTIZERS)
def test_one_token_dequantizes_one_expert_at_a_time(format):
    w_gate, w_out = (jax.eval_shape(QUANTIZERS[format], bf16(128, *shape)) for shape in [(512, 256), (256, 512)])

    def step(x, *others):
        y, pull = jax.vjp(lambda x: jc.moe(x, *others), x)
        return y, pull(y)

    assert temporaries(step, bf16(1, 512), (w_gate, w_gate), w_out, int32(1, 8), bf16(1, 8)) < w_out.nbytes / 2


def test_a_batch_of_quantized_weights_is_dequantized_in_turn():
    w = jax.eval_shape(jc.quantize_int4, bf16(128, 512, 256))
    assert temporaries(jax.vmap(jc.matmul), bf16(128, 1, 512), w) < w.nbytes / 2


@pytest.mark.parametrize("sizes", [[64], [8], [3, 5]])
@pytest.mark.parametrize("transposed", ["x", "w", "xw"])
def test_a_transposed_operand_runs_where_one_tile_has_every_row(sizes, transposed):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(jnp.bfloat16) for shape in [(sum(sizes), 32), (len(sizes), 32, 16)])

    def flipped(**factors):
        return [a.swapaxes(-1, -2) if name in transposed else a for name, a in factors.items()]

    y = jax.jit(lambda x, w: jc.ragged_dot(*flipped(x=x, w=w), jnp.array(sizes)))(*flipped(x=x, w=w))
    np.testing.assert_array_equal(y, np.einsum("mk,mkn->mn", np.float64(x), np.repeat(np.float64(w), sizes, 0)))


@pytest.mark.parametrize("sizes", [[64], [8], [3, 5]])
def test_so_does_a_weight_gradient_of_transposed_factors(sizes):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (width, sum(sizes))).astype(jnp.bfloat16) for width in (32, 16))
    over_columns = jax.lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [1], [])
    out = jax.jit(lambda a, b: jc.ragged_dot_general(a, b, jnp.array(sizes), over_columns))(a, b)
    np.testing.assert_array_equal(out.sum(0), np.float64(a) @ np.float64(b).T)
