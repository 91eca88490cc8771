"""Hopper's large kernel under plans of the test's choosing, on small integers, whose sums are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from planned import run_plan

from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.persistent import PersistentPlan

pytestmark = pytest.mark.gpu


def assert_exact(plan, sizes, k, n):
    if not this_gpu().has_wgmma:
        pytest.skip("needs Hopper")
    rng = np.random.default_rng(k)
    x, w = rng.integers(-1, 2, (sum(sizes), k)), rng.integers(-1, 2, (len(sizes), k, n))
    want = np.concatenate([rows @ np.float64(w[i]) for i, rows in enumerate(np.split(x, np.cumsum(sizes)[:-1]))])
    arrays = {"x": x.astype(jnp.bfloat16), "w": w.astype(jnp.bfloat16), "group_sizes": np.int32(sizes)}
    got = jax.jit(lambda arrays: run_plan(plan, arrays, out_dtype=jnp.dtype(jnp.bfloat16)))(arrays)
    np.testing.assert_array_equal(np.float64(got), want)


@pytest.mark.simulated
@pytest.mark.parametrize("wide", [False, True])
def test_tiles_of_every_height(wide):
    assert_exact(PersistentPlan(wide, dynamic=True), [*range(9, 257, 16), 144, 145, 273], k=72, n=24)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("lead", [0, 1, 2, 3, pytest.param(4, marks=pytest.mark.simulated)])
def test_one_consumer_leads(wide, lead):
    # The second consumer has no columns in every other tile, and the last step is partial.
    assert_exact(PersistentPlan(wide, dynamic=True, lead=lead), [40, 0, 3, 20, 33, 1], k=5 * 64 + 24, n=256 + 56)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("k", [24, 136, pytest.param(344, marks=pytest.mark.simulated)])
def test_results_leave_during_the_next_tile(wide, k):
    # The next tile may end before either half of them is due, between the two, or after both.
    assert_exact(PersistentPlan(wide, dynamic=True, lead=2), [250, 0, 3, 130, 33, 256, 1], k=k, n=256 + 56)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("k", [24, 64, pytest.param(344, marks=pytest.mark.simulated)])
def test_stages_are_freed_eagerly(wide, k):
    assert_exact(PersistentPlan(wide, dynamic=True, early_release=True), [250, 0, 3, 130, 33, 256, 1], k=k, n=256 + 56)
