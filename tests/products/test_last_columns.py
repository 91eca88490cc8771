"""A dense FP8 product may leave a thin last column of tiles to the streamer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import bf16, custom_calls
from product_oracle import assert_close
from quantized_problems import random_fp8

import jax_cutlass as jc
from jax_cutlass._cuda.plans import last_columns
from jax_cutlass._cuda.plans.gpu import forced_family, this_gpu


def product(x, w, **options):
    return jc.matmul(x, w, implementation="cutlass", **options)


@pytest.mark.parametrize(
    ("m", "n", "k", "leaves"),
    [
        (4096, 2112, 7168, True),
        (2048, 2080, 8192, True),
        (4096, 2048, 7168, False),
        (4096, 2176, 7168, False),  # The last tile is half full.
        (3072, 2112, 7168, False),  # The last wave has room for the thin tiles.
        (4096, 2112, 2048, False),  # A launch takes longer than they do.
    ],
)
def test_only_a_thin_wave_of_its_own_is_left(m, n, k, leaves):
    x = jax.eval_shape(lambda x: jc.quantize_fp8(x, block=(1, 128)), bf16(m, k))
    w = jax.eval_shape(jc.quantize_fp8, bf16(k, n))
    assert ("left_columns" in custom_calls(product, x, w)[0]) == leaves
    with jc.batch_invariant():
        assert "left_columns" not in custom_calls(product, x, w)[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k", "x_block", "w_block", "dtype"),
    [
        pytest.param(300, 320, 400, (1, 128), (128, 128), jnp.bfloat16, marks=pytest.mark.simulated),
        (130, 520, 272, (1, None), (1, None), jnp.float16),
        (2100, 568, 1024, (128, 128), (128, 128), jnp.bfloat16),
    ],
)
def test_both_kernels_write_their_columns(m, n, k, x_block, w_block, dtype, monkeypatch, poison_memory):
    if not this_gpu().has_wgmma:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(last_columns, "_THIN_STEP", 100)
    rng = np.random.default_rng(0)
    x, x_values = random_fp8(rng, rng.standard_normal((m, k), np.float32), x_block, -1)
    w, w_values = random_fp8(rng, rng.standard_normal((k, n), np.float32) / k**0.5, w_block, -2)
    bias = rng.standard_normal(n, np.float32)

    def scaled(x, w):
        return product(x, w, bias=bias, alpha=0.5, out_dtype=dtype)

    with forced_family("large"):
        assert "left_columns" in custom_calls(scaled, x, w)[0]
        poison_memory()
        y = jax.jit(scaled)(x, w)
    expected = 0.5 * (x_values @ w_values + bias)
    assert_close(y, expected, 2**-7 * (np.abs(expected) + expected.std()))
