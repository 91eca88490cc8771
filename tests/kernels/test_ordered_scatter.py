"""The ordered scatter: its sort, and the shallow kernel that runs beside that."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import bf16, custom_calls, int32, operations_of
from product_oracle import assert_matches_oracle, differentiated
from product_problems import STYLES, Problem

import jax_cutlass as jc
from jax_cutlass._cuda import ordered_scatter


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("m", "num_rows", "blocks"), [(0, 3, 128), (1, 1, 128), (1000, 511, 128), (2500, 512, 128), (16500, 2**18, 8)]
)
def test_rows_are_added_in_their_order(m, num_rows, blocks, monkeypatch, poison_memory):
    """Another order would give other float32 sums. The sorts take one to three passes."""
    monkeypatch.setattr(ordered_scatter, "_MAX_BLOCKS", blocks)
    rng = np.random.default_rng(m)
    targets = np.append(rng.integers(num_rows, size=m // 12), [0, num_rows - 1, num_rows, -1, 2**31 - 1, -(2**31)])
    scatter = rng.choice(targets, m).astype(np.int32)
    x = (rng.standard_normal((m, 8)) * 2.0 ** rng.integers(-20, 20, (m, 8))).astype(jnp.bfloat16)
    want, kept = np.zeros((num_rows, 8), np.float32), (scatter >= 0) & (scatter < num_rows)
    np.add.at(want, scatter[kept], np.float32(x[kept]))
    product = functools.partial(jc.grouped_matmul, num_rows=num_rows, out_dtype=jnp.float32, implementation="cutlass")
    poison_memory()
    got = jax.jit(product)(x, np.eye(8, dtype=jnp.bfloat16)[None], np.int32([m]), scatter=scatter)
    np.testing.assert_array_equal(got, want)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(
    "problem",
    [
        Problem(150, 8, 72, 40, "gather row_scale scatter"),
        Problem(150, 40, 24, 3, "gather row_scale bias alpha c beta offset scatter fp16"),
    ],
    ids=str,
)
def test_the_shallow_kernel(problem, poison_memory):
    function = differentiated(**problem.options, implementation="cutlass")
    for style in STYLES:
        arrays, dy = problem.draw(style)
        poison_memory()
        assert_matches_oracle(jax.device_get(function(arrays, dy)), arrays, dy, **problem.options, style=style)


@pytest.mark.parametrize(
    ("k", "expected"), [(8, [["product", "combine"]]), (64, [["product"], ["sort_rows", "combine"]])]
)
def test_only_a_short_k_runs_beside_the_sort(k, expected):
    product = functools.partial(jc.grouped_matmul, num_rows=8192)
    calls = custom_calls(product, bf16(2**15, k), bf16(64, k, 256), int32(64), scatter=int32(2**15))
    assert list(map(operations_of, calls)) == expected
