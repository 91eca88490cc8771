"""Weight gradients whose groups end within the first rows, which Hopper's kernel takes after some unused ones."""

import importlib
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import bf16, custom_calls, int32

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_family


def weight_gradient(x, w, sizes, dy, **options):
    return jax.vjp(lambda w: jc.grouped_matmul(x, w, sizes, implementation="cutlass", **options), w)[1](dy)[0]


@pytest.mark.parametrize(("m", "side", "rows"), [(64, 4096, 128), (64, 256, 64), (512, 4096, 512)])
def test_only_few_rows_against_large_weights_are_padded(m, side, rows):
    (call,) = custom_calls(weight_gradient, bf16(m, side), bf16(8, side, side), int32(8), bf16(m, side))
    assert f"(tensor<{rows}x{side}xbf16>, tensor<{rows}x{side}xbf16>" in call


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("gathers", [False, True])
def test_the_unused_rows_change_nothing(gathers, poison_memory):
    rng, sizes = np.random.default_rng(0), np.int32([3, 5, 0, 1, 70, 4])
    x, dy = (rng.standard_normal((90, n)).astype(jnp.bfloat16) for n in (72, 40))
    index = rng.integers(-1, 90, 90, np.int32) if gathers else np.arange(90)
    options = {"group_offset": 1, "gather": index if gathers else None}
    rows, edges = np.float64(x)[index] * (index >= 0)[:, None], np.cumsum(sizes)
    want = [rows[a:b].T @ np.float64(dy)[a:b] for a, b in itertools.pairwise(edges[:5])]

    launching = importlib.import_module("jax_cutlass._cuda.weight_gradient")
    jax.clear_caches()
    poison_memory()
    with forced_family("large"), mock.patch.object(launching, "rows_to_skip", return_value=64):
        got = jax.jit(lambda w: weight_gradient(x, w, sizes, dy, **options))(np.zeros((4, 72, 40), jnp.bfloat16))
    jax.clear_caches()
    np.testing.assert_allclose(np.float64(got), want, rtol=2**-8, atol=1e-5)
