"""Every variant and partition of the streamer's kernels for quantized weights, against the float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import activate, assert_all_close, assert_same_bits
from planned import run_plan
from quantized_problems import QuantizedProblem as Problem
from quantized_problems import exact_in_fp8, random_fp8, random_weight

from jax_cutlass._activations import as_activation
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import STREAMER, WGMMA

EVERYTHING = "gather row_scale bias alpha c beta offset"


def tile_of(variant):
    return "-".join(map(str, variant[:4]))


def first_wgmma_variant(problem):
    recipe = "w8a8" if problem.has("fp8") else "w12a16" if problem.has("compressed") else "w4a16"
    return next(v for v in WGMMA if v.recipe == recipe)


def skip_unless_it_runs(variant):
    if variant in WGMMA and not this_gpu().has_wgmma:
        pytest.skip("wgmma is Hopper's")


def partitions(variant):
    skip_unless_it_runs(variant)
    plans = [StreamerPlan(variant), *[StreamerPlan(variant, stream_blocks=5)] * variant.has_stream_k]
    return plans + [StreamerPlan(variant, split=3)] * this_gpu().has_wgmma


def check_streamer(problem, plans, poison_memory, styles=("wild", "one group")):
    options = problem.options

    @jax.jit
    def products(**arrays):
        arrays |= {"group_sizes": None} if problem.g == 1 else {}
        return [run_plan(plan, arrays, **options) for plan in plans]

    for style in styles:
        arguments, numbers, dy = problem.draw_quantized(style)
        poison_memory()
        for plan, y in zip(plans, jax.device_get(products(**arguments)), strict=True):
            problem.assert_right({"y": y}, numbers, dy, style=style, plan=plan)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [v for v in STREAMER if v.recipe not in ("w16a16", "tf32")], ids=tile_of)
def test_every_streamer_variant_and_partition(variant, poison_memory):
    formats = {
        "w8a16": ["fp8", "fp8 channel"],
        "w8a8": ["fp8 x8", "fp8 channel x8 token"],
        "w4a16": ["int4 g32 zeros scales32", "int4 fp16", "mxfp4 fp16", "nvfp4 apart"],
        "w12a16": ["compressed"],
        "widened w4a8": ["int4 a8 g32 zeros scales32", "int4 a8 g64 fp16", "nvfp4 a8 apart"],
    }
    plans = partitions(variant)
    for features in formats[variant.recipe]:
        sizes = 2 * variant.tokens + 13, 7 * variant.depth - 48, 2 * variant.channels - 8, 3
        check_streamer(Problem(*sizes, f"{features} gather bias out32"), plans, poison_memory)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", WGMMA, ids=tile_of)
def test_every_wgmma_streamer_variant(variant, poison_memory):
    """Rings wrap around, tiles are partial along every dimension, and each of INT4's loops runs."""
    plans = partitions(variant)
    grouped, dense = {
        "w8a8": (["fp8 x8"], ["fp8 x128 fp16", "fp8 channel x8 token"]),
        "w4a16": (
            ["int4 g96 zeros scales32", "int4 g32", "mxfp4", "nvfp4 apart"],
            ["int4 g384", "int4 zeros fp16 scales16"],
        ),
        "w4a8": (
            ["int4 a8 g96 zeros scales32", "int4 a8 g32", "int4 a8", "int4 a8 g384 zeros", "nvfp4 a8 apart"],
            ["int4 a8 g64", "int4 a8 fp16 scales16"],
        ),
        "w12a16": (["compressed"], ["compressed", "compressed bias"]),
    }[variant.recipe]
    k, n = 14 * 128 - 48, variant.channels + 24
    for features in grouped:
        check_streamer(Problem(variant.tokens + 13, k, n, 3, f"{features} gather bias out32"), plans, poison_memory)
    for features, m in zip(dense, (variant.tokens + 3, 5), strict=True):
        check_streamer(Problem(m, k, n - 3, 1, features), plans, poison_memory, ["full"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        Problem(900, 272, 200, 300, "fp8 x8 gather row_scale"),  # Each block takes several tiles.
        Problem(900, 272, 200, 300, "int4 g32 offset"),
        Problem(40, 400, 136, 6, f"int4 {EVERYTHING} unique"),
        Problem(40, 400, 136, 6, f"compressed {EVERYTHING} unique"),
        Problem(40, 400, 75, 6, f"fp8 x8 {EVERYTHING} atomic"),
        Problem(40, 400, 136, 6, f"int4 g64 {EVERYTHING} scatter fp16"),
    ],
    ids=str,
)
def test_what_the_wgmma_streamer_fuses(problem, poison_memory):
    check_streamer(problem, partitions(first_wgmma_variant(problem)), poison_memory, ("ragged", "wild"))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", WGMMA, ids=tile_of)
def test_warps_write_plain_results_themselves(variant, poison_memory):
    """Without and with terms for the channels."""
    formats = {
        "w8a8": ["fp8 x8 fp16", "fp8 channel x8 token bias"],
        "w4a16": ["mxfp4", "nvfp4 apart bias"],
        "w12a16": ["compressed bias"],
        "w4a8": ["int4 a8 g64 fp16 scales16", "nvfp4 a8 apart bias"],
    }
    for features in formats[variant.recipe]:
        problem = Problem(2 * variant.tokens + 13, 7 * 128 - 48, 2 * variant.channels - 24, 3, features)
        check_streamer(problem, partitions(variant)[:-1], poison_memory)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [v for v in WGMMA if (v.recipe, v.channels) != ("w8a8", 192)], ids=tile_of)
def test_every_wgmma_variant_fuses_a_gate(variant, poison_memory):
    rng, is_fp8 = np.random.default_rng(0), variant.recipe == "w8a8"
    sizes, k, n = np.int32([variant.tokens + 3, 0, 5]), 5 * 128, variant.channels - 8
    x = x_numbers = rng.standard_normal((9, k)).astype(jnp.bfloat16)
    if is_fp8:
        x, x_numbers = random_fp8(rng, x, (1, 128), -1)
    format = "fp8" if is_fp8 else "compressed" if variant.recipe == "w12a16" else "int4"
    options = {"activation": as_activation("swiglu"), "out_dtype": jnp.dtype(jnp.bfloat16)}
    if variant.recipe == "w4a8":
        x = x_numbers = exact_in_fp8(rng, x)
        format, options["quantize"] = "int4 a8 g32", "fp8"
    halves = [random_weight(rng, np.ones((3, k, n)), format) for _ in range(2)]
    w, w_numbers = zip(*halves, strict=True)
    gather, bias = rng.integers(9, size=sizes.sum(), dtype=np.int32), np.float32(rng.standard_normal((2, 3, n)))
    arrays = {"x": x, "w": w, "group_sizes": sizes, "gather": gather, "bias": tuple(bias)}
    groups, plans = np.arange(3).repeat(sizes), partitions(variant)
    pre = np.einsum("mk,mkn->mn", np.float64(x_numbers)[gather], np.concatenate(w_numbers, -1)[groups])
    want, _ = activate("swiglu", pre + np.concatenate(bias, -1)[groups])
    poison_memory()
    got = jax.jit(lambda arrays: [run_plan(plan, arrays, **options)[0] for plan in plans])(arrays)
    assert_all_close(got, [want] * len(plans), jnp.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("features", [pytest.param("int4", marks=pytest.mark.simulated), "fp8 x8"])
def test_stream_k_with_any_number_of_blocks(features, poison_memory):
    """From several whole waves to a dozen parts of a tile, and to more blocks than a card holds at once."""
    problem = Problem(30, 23 * 128, 136, 3, features)
    skip_unless_it_runs(variant := first_wgmma_variant(problem))
    plans = [StreamerPlan(variant, stream_blocks=blocks) for blocks in (1, 2, 4, 7, 23, 1000)]
    check_streamer(problem, plans, poison_memory)


@pytest.mark.gpu
def test_stream_k_reuses_its_scratch():
    """A flag that one call left raised would let the next add sums that are not there yet."""
    variant = next(v for v in WGMMA if v.recipe == "w4a16")
    skip_unless_it_runs(variant)
    rng, plan = np.random.default_rng(0), StreamerPlan(variant, stream_blocks=40)
    w, numbers = random_weight(rng, np.ones((1, 4096, 256)), "int4")
    xs = np.tile(rng.standard_normal((3, 4, 4096)).astype(jnp.bfloat16), (4, 1, 1))
    ys = jax.lax.map(lambda x: run_plan(plan, {"x": x, "w": w}, out_dtype=xs.dtype), xs)
    assert_all_close(ys, np.float64(xs) @ numbers[0], jnp.bfloat16)
    assert_same_bits(ys[:3], ys[-3:])
