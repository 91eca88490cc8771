"""Many rows against one quantized weight run on a dequantized copy of it, where that is faster."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import bf16, launches

import jax_cutlass as jc

QUANTIZERS = {
    "fp8": jc.quantize_fp8,
    "channel": functools.partial(jc.quantize_fp8, block=(1, None)),
    "int4": functools.partial(jc.quantize_int4, symmetric=False),
    "nvfp4": functools.partial(jc.quantize_fp4, format="nvfp4"),
}


@pytest.mark.parametrize(
    ("format", "m", "n", "is_widened"),
    [("int4", 8192, 512, False), ("fp8", 512, 128, False), ("fp8", 8192, 512, True), ("fp8", 8192, 2048, False)],
)
def test_when_it_is(format, m, n, is_widened):
    operands = bf16(m, 1024), jax.eval_shape(QUANTIZERS[format], bf16(1024, n))
    assert ("dot" in launches(jc.matmul, *operands)) == is_widened
    assert "dot" not in launches(jc.matmul, operands[0].update(dtype=jnp.float16), operands[1])
    assert "dot" not in launches(functools.partial(jc.matmul, implementation="cutlass"), *operands)


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.parametrize(
    ("format", "dtype", "scale", "transpose_w", "has_bias"),
    [
        ("fp8", jnp.bfloat16, 1, True, True),
        ("channel", jnp.float16, 2**-18, False, False),
        ("channel", jnp.float16, 2**-12, False, True),
        ("int4", jnp.bfloat16, 1, False, True),
        ("nvfp4", jnp.float16, 2**-18, True, True),
    ],
)
def test_the_result(format, dtype, scale, transpose_w, has_bias):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((4096, 200)) * 256).astype(dtype)
    w = jax.jit(QUANTIZERS[format])(np.float32(rng.standard_normal((200, 72)) * scale))
    bias = (rng.standard_normal(72) * 4096 * scale).astype(dtype) if has_bias else None
    want = np.float64(x) @ np.float64(w.dequantize()) + (np.float64(bias) if has_bias else 0)
    dy = (rng.standard_normal(want.shape) * 256).astype(dtype)

    @jax.jit
    def step(x, w):
        y, pull = jax.vjp(lambda x: jc.matmul(x, w.mT if transpose_w else w, bias=bias, transpose_w=transpose_w), x)
        return y, *pull(dy)

    y, dx = step(x, w)
    # On Hopper only the weights are rounded. Other cards may quantize x.
    limit = 0.006 if "dequantized" in jc.explain(jc.matmul, x, w, bias=bias)[0].kernel or format.endswith("4") else 0.06
    of_dx = 0.006 if format.endswith("4") else 0.06
    for got, exact, most in (y, want, limit), (dx, np.float64(dy) @ np.float64(w.dequantize()).T, of_dx):
        assert (np.linalg.norm(np.float64(got) - exact, axis=1) <= most * np.linalg.norm(exact, axis=1)).all()
