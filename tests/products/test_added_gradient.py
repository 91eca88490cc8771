"""A weight gradient that is added to a float32 sum, against float64."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close

from jax_cutlass._core import bind
from jax_cutlass._product import WeightGradientOperands
from jax_cutlass._rules.products.grouped import BiasGradient, WeightGradient

CASES = {
    "ragged": {"m": 200, "k": 72, "n": 136, "sizes": [70, 0, 1, 100]},
    "gathered half, transposed": {"m": 90, "k": 40, "n": 48, "sizes": [0, 33, 50], "half": True, "transposed": True},
    "several tiles": {"m": 400, "k": 264, "n": 264, "sizes": [330, 0, 70]},
    "several tiles, gathered": {"m": 400, "k": 296, "n": 200, "sizes": [330, 0, 3, 60], "half": True},
    "odd sides": {"m": 40, "k": 13, "n": 21, "sizes": [17, 0, 20]},
    "dense": {"m": 64, "k": 24, "n": 40, "sizes": [32, 32], "dense": True},
    "split rows": {"m": 2100, "k": 16, "n": 24, "sizes": [2077]},
    "no rows": {"m": 0, "k": 16, "n": 24, "sizes": [0, 0]},
    "bias": {"m": 90, "k": 1, "n": 48, "sizes": [0, 33, 50], "kind": functools.partial(BiasGradient, weighted=True)},
}


def make(implementation, m, k, n, sizes, half=False, transposed=False, dense=False, kind=WeightGradient):
    """The op, its operands with no `beta`, and the product. Small integers make every sum exact."""
    rng, columns = np.random.default_rng(m + k), (n, 2 * n) if half else (0, n)
    a, b = (rng.integers(-4, 5, (m, width)).astype(jnp.bfloat16) for width in (k, columns[1]))
    index = rng.permutation(m).astype(np.int32) if half else None
    rows = np.float64(a if index is None else a[index]), np.float64(b[:, slice(*columns)])
    edges = np.cumsum([0, *sizes])
    product = np.stack(
        [rows[0][edges[j] : edges[j + 1]].T @ rows[1][edges[j] : edges[j + 1]] for j in range(len(sizes))]
    )
    product = product.mT if transposed else product
    options = {"num_groups": len(sizes), "b_columns": columns if half else None, "transposed": transposed}
    op = kind(implementation=implementation, out_dtype=jnp.dtype(jnp.float32), **options)
    c = np.float32(rng.integers(-99, 99, product.shape))
    return op, WeightGradientOperands(a, b, None if dense else np.int32(sizes), index, c=c), product


def assert_adds(op, operands, product):
    run, c = jax.jit(functools.partial(bind, op)), operands.c
    assert_close(run(operands), product + c)
    scaled = operands._replace(alpha=np.float32(0.5))
    for beta in (1, -2):
        assert_close(run(scaled._replace(beta=np.float32(beta))), 0.5 * product + beta * c)
    assert_close(run(scaled._replace(c=np.full_like(c, np.nan), beta=np.float32(0))), 0.5 * product)
    assert_close(run(scaled._replace(c=None)), 0.5 * product)


@pytest.mark.parametrize("case", CASES)
def test_the_portable_path_matches_float64(case):
    assert_adds(*make("xla", **CASES[case]))


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("card", ["own", pytest.param("ampere", marks=pytest.mark.capability("8.0"))])
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_float64(case, card):
    assert_adds(*make("cutlass", **CASES[case]))


@pytest.mark.gpu
@pytest.mark.simulated
def test_c_need_not_be_the_result_s_buffer():
    """XLA drops the alias where `c` is a slice."""
    ffi_call = jax.ffi.ffi_call
    with mock.patch("jax.ffi.ffi_call", lambda *arguments, input_output_aliases: ffi_call(*arguments)):
        assert_adds(*make("cutlass", 50, 40, 56, [20, 0, 30]))


@pytest.mark.gpu
@pytest.mark.simulated
def test_microbatches_add_to_a_stack_that_was_never_cleared():
    op, operands, product = make("cutlass", 60, 64, 64, [35, 0, 25])

    def microbatch(sums, beta):
        def layer(i, sums):
            own = operands._replace(alpha=1 + i.astype(jnp.float32), c=sums[i], beta=beta)
            return jax.lax.dynamic_update_index_in_dim(sums, bind(op, own), i, 0)

        return jax.lax.fori_loop(0, 2, layer, sums), None

    sums, _ = jax.lax.scan(microbatch, jnp.full((2, *product.shape), jnp.nan), np.float32([0, 1, 1]))
    assert_close(sums, np.stack([3 * product, 6 * product]))


@pytest.mark.parametrize("name", ["c", "beta", "alpha"])
def test_vmap(name):
    op, operands, product = make("xla", **CASES["ragged"])
    operands = operands._replace(alpha=np.float32(2), beta=np.float32(3))
    values = np.stack([factor * getattr(operands, name) for factor in (0, 1, -2)])
    got = jax.vmap(lambda value: bind(op, operands._replace(**{name: value})))(values)
    for result, value in zip(got, values, strict=True):
        each = operands._replace(**{name: value})
        assert_close(result, each.alpha * product + each.beta * each.c)


def test_derivatives():
    op, operands, product = make("xla", **CASES["ragged"])
    scales = {"alpha": np.float32(2), "beta": np.float32(3), "c": operands.c}
    got = jax.grad(lambda scales: bind(op, operands._replace(**scales)).sum())(scales)
    for name, want in {"alpha": product.sum(), "beta": operands.c.sum(), "c": 3}.items():
        assert_close(got[name], want, name=name)
