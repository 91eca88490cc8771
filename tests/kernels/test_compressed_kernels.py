"""Compressed weights in every family of kernels, where corrections decide the result."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compressed_layout import ALL_PATTERNS, awkward, bits_of, random_compressed
from moe_oracle import activate, assert_all_close
from planned import run_plan

import jax_cutlass as jc
from jax_cutlass._activations import as_activation
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.persistent import PersistentPlan
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.tiled import TiledPlan
from jax_cutlass._cuda.plans.variants import ONE_WAVE, TILED, WGMMA
from jax_cutlass._cuda.quantize import dequantize
from jax_cutlass._formats.recipes import W12A16

pytestmark = pytest.mark.gpu

BFLOAT16 = jnp.dtype(jnp.bfloat16)
PLANS = {
    "wgmma streamer": StreamerPlan(next(v for v in WGMMA if v.recipe == "w12a16")),
    "wide": PersistentPlan(wide=True, dynamic=False, recipe=W12A16),
    "tall": PersistentPlan(wide=False, dynamic=False, recipe=W12A16),
    "streamer": StreamerPlan(ONE_WAVE),
    "tiled": TiledPlan(next(v for v in TILED if v.is_compressed), 1, W12A16),
}


def plan_of(name, groups=1):
    if name == "tiled":
        return dataclasses.replace(PLANS[name], num_sizes=groups)
    if name != "streamer" and not this_gpu().has_wgmma:
        pytest.skip("wgmma is Hopper's")
    return PLANS[name]


def times_groups(x, sizes, numbers):
    rows = np.split(np.float64(x), np.cumsum(sizes)[:-1])
    return np.concatenate([own @ weights for own, weights in zip(rows, numbers, strict=True)])


def shuffled_and_sorted(patterns):
    """Two matrices. In the first nearly every weight is a correction, and in the second nearly none."""
    patterns = np.resize(patterns, 2**16)
    return np.stack([np.random.default_rng(0).permutation(patterns).reshape(64, -1), patterns.reshape(-1, 64).T])


@pytest.mark.simulated
def test_widening_gives_back_every_bit_pattern():
    bits = shuffled_and_sorted(ALL_PATTERNS)
    with pytest.warns(UserWarning, match="saves nothing"):
        w = jc.compress(bits.view(BFLOAT16))
    got = jax.jit(lambda w: dequantize(w._checked(), BFLOAT16))(w)
    np.testing.assert_array_equal(bits_of(got), bits.mT)


@pytest.mark.parametrize("name", PLANS)
def test_an_identity_picks_out_every_normal_number(name):
    exponents = ALL_PATTERNS >> 7 & 255
    bits = shuffled_and_sorted(ALL_PATTERNS[(exponents > 0) & (exponents < 255)])
    with pytest.warns(UserWarning, match="saves nothing"):
        w = jc.compress(bits.view(BFLOAT16))
    arrays = {"x": np.tile(np.eye(64, dtype=BFLOAT16), (2, 1)), "w": w, "group_sizes": np.int32([64, 64])}
    plan = plan_of(name, 2)
    got = jax.jit(lambda arrays: run_plan(plan, arrays, out_dtype=BFLOAT16))(arrays)
    np.testing.assert_array_equal(bits_of(got), bits.reshape(128, -1))


@pytest.mark.parametrize("name", ["wide", "tall", "tiled"])
def test_each_height_of_the_large_kernels(name, poison_memory):
    rng, sizes = np.random.default_rng(0), np.int32([257, 240, 224, 200, 161, 160, 129, 97, 96, 33, 1])
    plan = plan_of(name, len(sizes))
    w, numbers = random_compressed(rng, np.ones((len(sizes), 6 * 64 - 24, 200)))
    x = rng.standard_normal((sizes.sum(), numbers.shape[1])).astype(BFLOAT16)
    poison_memory()
    got = jax.jit(lambda **arrays: run_plan(plan, arrays, out_dtype=BFLOAT16))(x=x, w=w, group_sizes=sizes)
    assert_all_close(got, times_groups(x, sizes, numbers), BFLOAT16)


@pytest.mark.parametrize("is_pair", [False, True], ids=["joined", "pair"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.simulated) for name in PLANS if name != "tall"])
def test_each_half_of_a_gate_finds_its_own_corrections(name, is_pair, poison_memory):
    rng, sizes, plan = np.random.default_rng(0), np.int32([13, 3]), plan_of(name, 2)
    halves, numbers = zip(*(random_compressed(rng, np.ones((2, 192, 144))) for _ in range(2)), strict=True)
    x = rng.standard_normal((sizes.sum(), 192)).astype(BFLOAT16)
    arrays = {"x": x, "w": halves if is_pair else jc.concatenate(halves, -1), "group_sizes": sizes}
    poison_memory()
    got = jax.jit(lambda arrays: run_plan(plan, arrays, activation=as_activation("swiglu"), out_dtype=BFLOAT16))(arrays)
    want, _ = activate("swiglu", times_groups(x, sizes, np.concatenate(numbers, -1)))
    assert_all_close(got[0], want, BFLOAT16)


@pytest.mark.parametrize("m", [3, 700])
def test_an_invariant_product_has_the_bits_of_bfloat16s(m):
    rng = np.random.default_rng(0)
    w, x = awkward(rng, 2, 512, 256), rng.standard_normal((m, 512)).astype(BFLOAT16)
    options = {"out_dtype": jnp.float32, "implementation": "cutlass"}
    with jc.batch_invariant():
        got, want = (jc.grouped_matmul(x, own, np.int32([m - 1, 1]), **options) for own in (jc.compress(w), w))
    np.testing.assert_array_equal(got, want)
