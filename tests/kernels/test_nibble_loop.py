"""Hopper's loops for 4-bit weights, in each kernel that has them: every height, and every kind of scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from planned import run_plan
from quantized_problems import exact_in_fp8, fp4_numbers, random_weight

import jax_cutlass as jc
from jax_cutlass._activations import as_activation
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.persistent import TILE, PersistentPlan
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import WGMMA
from jax_cutlass._formats.recipes import W4A8, W4A16

pytestmark = pytest.mark.gpu

PLANS = {"-".join(map(str, v[1:4])): StreamerPlan(v) for v in WGMMA if v.recipe == "w4a16"}
PLANS |= {name: PersistentPlan(name == "wide", dynamic=False, recipe=W4A16) for name in ("wide", "tall")}
IN_FLOAT16 = ["-".join(map(str, v[1:4])) for v in WGMMA if v.has_fp4_in_float16] + ["tall"]
PLANS |= {"-".join(map(str, v[:4])): StreamerPlan(v) for v in WGMMA if v.recipe == "w4a8"}
PLANS["w4a8"] = PersistentPlan(wide=False, dynamic=False, recipe=W4A8)
WIDEST = next(name for name in PLANS if "-256-" in name)


@pytest.fixture(autouse=True)
def on_hopper():
    if not this_gpu().has_wgmma:
        pytest.skip("wgmma is Hopper's")


def tile_rows(plan):
    return plan.variant.tokens if isinstance(plan, StreamerPlan) else TILE


def takes_mxfp4(plan):
    return isinstance(plan, PersistentPlan) or plan.recipe != W4A8


def weight_for(plan, shape, features):
    features = features if takes_mxfp4(plan) else features.replace("mxfp4", "nvfp4")
    return random_weight(np.random.default_rng(0), np.ones(shape), features + " a8" * (plan.recipe == W4A8))


def check(plan, sizes, w, numbers, gated=False, dtype=jnp.bfloat16, signs=np.positive, tolerance=0.01):
    x = np.random.default_rng(0).standard_normal((sum(sizes), numbers.shape[1])).astype(dtype)
    options = {"out_dtype": jnp.dtype(dtype), "transpose_w": True}
    if plan.recipe == W4A8:
        x, options["quantize"] = exact_in_fp8(np.random.default_rng(0), x), "fp8"
    options |= {"activation": as_activation("swiglu")} if gated else {}
    got = jax.jit(lambda **arrays: run_plan(plan, arrays, **options))(x=signs(x), w=w.mT, group_sizes=np.int32(sizes))
    rows = np.split(np.float64(signs(x)), np.cumsum(sizes)[:-1])
    want = np.concatenate([own @ weights for own, weights in zip(rows, numbers, strict=True)])
    if gated:
        gate, up = np.split(want, 2, -1)
        got, want = got[0], gate / (1 + np.exp(-gate)) * up
    assert (np.linalg.norm(np.float64(got) - want, axis=-1) < tolerance * np.linalg.norm(want, axis=-1)).all()


@pytest.mark.parametrize("features", ["int4", "int4 g96 zeros", "mxfp4"])
@pytest.mark.parametrize("name", PLANS)
def test_each_height_when_full_and_one_row_past(name, features, poison_memory):
    most = tile_rows(PLANS[name])
    sizes = [rows + past for rows in range(most, 0, -max(8, most // 8)) for past in (0, 1)]
    w, numbers = weight_for(PLANS[name], (len(sizes), 384, 40), features)
    poison_memory()
    check(PLANS[name], sizes, w, numbers)


@pytest.mark.parametrize("features", ["int4 g32", "int4 zeros", "int4 g64 scales32"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_each_height_of_w4a8s_other_int4_loops(features, dtype, poison_memory):
    """These tiles are deep enough to promote their sums."""
    sizes = [rows + 1 for rows in range(32, TILE, 32)]
    features += " scales16" * (dtype == jnp.float16 and "scales" not in features)
    w, numbers = weight_for(PLANS["w4a8"], (len(sizes), 1152, 24), features)
    poison_memory()
    check(PLANS["w4a8"], sizes, w, numbers, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(name, format, marks=[pytest.mark.simulated] * (name == "w4a8" and format in ("mxfp4", 128)))
        for name, plan in PLANS.items()
        for format in ("mxfp4", "nvfp4", 32, 128, None)
        if plan.recipe == W4A8 and (format != "mxfp4" or takes_mxfp4(plan))
    ],
)
def test_a_long_sum_of_one_sign_keeps_its_small_terms(name, format):
    """Left in the FP8 tensor cores for all of k, these sums would lose a tenth or more."""
    rng, k, n = np.random.default_rng(0), 16384, 16
    if format in ("mxfp4", "nvfp4"):
        size, scale, dtype = (32, 2**-8, jnp.float8_e8m0fnu) if format == "mxfp4" else (16, 1.5, jnp.float8_e4m3fn)
        codes, scales = rng.integers(8, size=(1, k, n)), np.full((1, k // size, n), scale).astype(dtype)
        w, numbers = jc.Fp4Array.from_parts(codes, scales), fp4_numbers(codes, scales)
    else:
        codes, scales = rng.integers(8, 16, (1, k, n)), np.full((1, k // (format or k), n), 2**-8, jnp.bfloat16)
        w, numbers = jc.Int4Array.from_parts(codes, scales, group_size=format), (codes - 8) / 256
    check(PLANS[name], [9], w, numbers, signs=np.abs, tolerance=0.015)


@pytest.mark.parametrize("features", ["int4 g32", "int4 g64", "int4", "nvfp4 apart"])
@pytest.mark.parametrize("name", [name for name in PLANS if name != "tall"])
def test_gated_halves_that_end_inside_a_tile(name, features, poison_memory):
    w, numbers = weight_for(PLANS[name], (2, 448, 2 * 208), features)
    poison_memory()
    check(PLANS[name], [min(tile_rows(PLANS[name]), 64) - 3, 9], w, numbers, gated=True)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.simulated] * (name in (WIDEST, "wide", "w4a8")))
        for name, plan in PLANS.items()
        if takes_mxfp4(plan)
    ],
)
def test_a_large_mxfp4_scale_takes_over_at_any_step(name, poison_memory):
    """Each group has one, in another stage and another warp's channels. In W4A8, the last needs a repair."""
    rng, k, n = np.random.default_rng(0), 1024, 256
    codes, scales = rng.integers(16, size=(4, k, n)), 2.0 ** rng.integers(-2, 1, (4, k // 32, n))
    scales[np.arange(4), [0, 9, 18, 31], [250, 3, 100, 141]] = 2.0 ** np.array([4, 12, 24, 40])
    scales = scales.astype(jnp.float8_e8m0fnu)
    poison_memory()
    check(PLANS[name], [5, 12, 1, 9], jc.Fp4Array.from_parts(codes, scales), fp4_numbers(codes, scales))


@pytest.mark.parametrize(("features", "gated"), [("mxfp4", False), ("nvfp4 apart", True)])
@pytest.mark.parametrize("name", IN_FLOAT16)
def test_fp4_against_float16(name, features, gated, poison_memory):
    most = tile_rows(PLANS[name])
    sizes = [*range(most, 0, -max(8, most // 8)), most + 1]
    w, numbers = random_weight(np.random.default_rng(0), np.ones((len(sizes), 352, 2 * 48)), features)
    poison_memory()
    check(PLANS[name], sizes, w, numbers, gated and name != "tall", jnp.float16)


@pytest.mark.simulated
@pytest.mark.parametrize("name", IN_FLOAT16)
def test_mxfp4_leaves_float16s_window_at_any_step(name, poison_memory):
    """Each group has a scale at or past an end of it, in another stage and warp, and pruned weights before that."""
    plan, rng, k, n = PLANS[name], np.random.default_rng(0), 512, 200
    codes, exponents = rng.integers(16, size=(6, k, n)), rng.integers(-17, 8, (6, k // 32, n))
    blocks, channels = np.array([0, 5, 9, 15, 6, 10]), [199, 3, 100, 141, 72, 8]
    exponents[np.arange(6), blocks, channels] = [-18, 8, 90, -100, -17, 7]
    exponents[:, 1, 50], codes[:, 32:64, 50] = -127, 8
    scales = (2.0**exponents).astype(jnp.float8_e8m0fnu)
    # Each row reads one weight of each channel, so that a wrong small one cannot hide.
    rows = min(tile_rows(plan), 72)
    picked = (32 * blocks[:, None] + 13 * np.arange(rows)) % k
    arrays = {"x": np.float16(3 * np.eye(k)[picked.ravel()]), "group_sizes": np.full(6, rows, np.int32)}
    poison_memory()
    got = jax.jit(lambda **arrays: run_plan(plan, arrays, out_dtype=jnp.dtype(jnp.float32), transpose_w=True))(
        w=jc.Fp4Array.from_parts(codes, scales).mT, **arrays
    )
    np.testing.assert_array_equal(got, 3 * fp4_numbers(codes, scales)[np.arange(6)[:, None], picked].reshape(-1, n))
