"""Float32 on the tensor cores: every variant of each family, its rounding, and what is fused into it."""

import jax
import jax.numpy as jnp
import moe_oracle
import numpy as np
import pytest
from block_oracle import assert_block_is_right, make_block
from planned import run_plan
from product_oracle import assert_close, assert_matches_oracle, differentiated
from product_problems import STYLES, Problem

import jax_cutlass as jc
from jax_cutlass._cuda.plans import persistent, variants
from jax_cutlass._cuda.plans.gpu import forced_capability, forced_family, this_gpu
from jax_cutlass._cuda.plans.persistent import PersistentPlan
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.tiled import TiledPlan
from jax_cutlass._formats.recipes import TF32

pytestmark = pytest.mark.gpu

EVERYTHING = "fp32 gather row_scale bias alpha c beta offset"
STREAMER = [variant for variant in variants.STREAMER if variant.recipe == "tf32"]
TILED = [variant for variant in variants.TILED if variant.is_tf32]
WGMMA = PersistentPlan(wide=True, dynamic=True, recipe=TF32)


def name(variant):
    return "x".join(map(str, (variant.tokens, variant.channels, variant.depth, *variant[-1:])))


def check(problem, poison_memory, styles=("ragged", "wild")):
    function = differentiated.__wrapped__(**problem.options, implementation="cutlass")  # Planned afresh
    for style in styles:
        arrays, dy = problem.draw(style)
        poison_memory()
        assert_matches_oracle(jax.device_get(function(arrays, dy)), arrays, dy, **problem.options, style=style)


def check_layer(**options):
    problem = moe_oracle.routings(moe_oracle.make_problem(**options, dtype=np.float32))["sentinel ids"]
    layer = problem.layer(implementation="cutlass")
    moe_oracle.assert_matches_oracle(problem, jax.jit(moe_oracle.with_gradients(layer))(*problem.arguments))
    moe_oracle.assert_all_close(jax.jit(layer)(*problem.arguments[:2]), moe_oracle.oracle(problem)[0], np.float32)


def multiplied(plans, arrays, **options):
    plans = [plan for plan in plans if this_gpu().has_wgmma or plan.family != "persistent"]
    options = {"out_dtype": jnp.dtype(jnp.float32)} | options
    return zip(
        plans, jax.jit(lambda arrays: [run_plan(plan, arrays, **options) for plan in plans])(arrays), strict=True
    )


@pytest.mark.simulated
@pytest.mark.parametrize("variant", STREAMER, ids=name)
def test_every_streamer_variant(variant):
    features = "fp32 gather bias" + " transposed" * variant.transpose_w
    problem = Problem(2 * variant.tokens + 13, 7 * variant.depth - 4, variant.channels + 12, 3, features)
    plans = [StreamerPlan(variant, stream_blocks=3), StreamerPlan(variant, split=3 if this_gpu().has_clusters else 1)]
    arrays, dy = problem.draw("ragged")
    for plan, y in multiplied(plans, arrays, **problem.options):
        assert_matches_oracle({"y": y}, arrays, dy, **problem.options, plan=plan)


@pytest.mark.simulated
@pytest.mark.capability("8.6")
@pytest.mark.parametrize("variant", TILED, ids=name)
def test_every_tiled_variant(variant, monkeypatch, poison_memory):
    # The ring wraps around, and all three products end in a partial tile along every dimension.
    monkeypatch.setattr(variants, "TILED", (variant,))
    k = max(6 * variant.depth, variant.tokens + 16) - 4
    with forced_family("large"):
        check(Problem(2 * k + 13, k, variant.channels + 8, 2, "fp32 gather unique c"), poison_memory, ["wild"])


@pytest.mark.simulated
@pytest.mark.parametrize("transpose_w", [False, True])
def test_wgmma_tiles_of_every_height(transpose_w):
    sizes, rng = [*range(9, 257, 32), 273], np.random.default_rng(0)
    x, w = np.float32(rng.integers(-9, 9, (sum(sizes), 40))), np.float32(rng.integers(-9, 9, (len(sizes), 40, 72)))
    arrays = {"x": x, "w": w.mT if transpose_w else w, "group_sizes": np.int32(sizes)}
    for _, y in multiplied([WGMMA], arrays, transpose_w=transpose_w):
        assert_close(y, np.einsum("mk,mkn->mn", x, np.repeat(w, sizes, 0)))


@pytest.mark.simulated
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("transpose_w", [False, True])
def test_both_factors_are_rounded_to_nearest(transpose_w, gathers):
    """Dropping the low bits instead would shrink every product by 0.07%."""
    bits = np.random.default_rng(0).integers(1 << 23, 254 << 23, 64, np.uint32) | 1 | np.arange(64, dtype="u4") << 31
    bits[:5] = 0x7F800000, 0xFF800000, 0x7FFFFFFF, 0xFFFFFFFF, 0x3FFFFFFF  # Infinities, NaNs, and a carry
    numbers = bits.view(np.float32)
    want = np.where(np.isnan(numbers), np.nan, (bits + 0x1000 & 0xFFFFE000).view(np.float32))
    # The result's first row has w's numbers against a 1, and its first column has x's.
    x, w = np.zeros((72, 8), np.float32), np.zeros((1, 8, 72), np.float32)
    x[0, 0] = w[0, 0, 0] = 1
    x[8:, 0] = w[0, 0, 8:] = numbers
    arrays = {"x": x, "w": w.mT if transpose_w else w, "group_sizes": np.int32([72])}
    arrays |= {"gather": np.arange(72, dtype=np.int32)} if gathers else {}
    streamer = next(StreamerPlan(variant) for variant in STREAMER if variant.transpose_w == transpose_w)
    for plan, y in multiplied([streamer, TiledPlan(TILED[1], 1, TF32), WGMMA], arrays, transpose_w=transpose_w):
        np.testing.assert_array_equal([y[0, 8:], y[8:, 0]], [want, want], str(plan))


@pytest.mark.parametrize(
    ("capability", "problem"),
    [
        pytest.param(None, Problem(150, 168, 264, 4, f"{EVERYTHING} scatter"), marks=pytest.mark.simulated),
        (None, Problem(700, 520, 300, 3, f"{EVERYTHING} unique transposed")),
        (None, Problem(600, 2048, 40, 1, "fp32 bias c")),  # k is split.
        (None, Problem(3000, 8, 20, 1030, "fp32 gather atomic")),
        (None, Problem(20, 131, 75, 6, f"{EVERYTHING} atomic")),
        ("8.6", Problem(90, 43, 101, 2, f"{EVERYTHING} atomic transposed")),
    ],
    ids=str,
)
def test_fused_features(capability, problem, poison_memory):
    with forced_capability(capability or forced_capability.value):
        check(problem, poison_memory, ("wild", "one group"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(
            "large", {"tokens": (70,), "h": 40, "i": 136, "bias": True, "pair": True}, marks=pytest.mark.simulated
        ),
        pytest.param(None, {"tokens": (5,), "h": 72, "i": 36, "bias": True}, marks=pytest.mark.simulated),
        (None, {"tokens": (1,), "h": 256, "i": 128, "pair": True}),
        (None, {"tokens": (900,), "h": 264, "i": 200}),
        (None, {"tokens": (600,), "h": 1024, "i": 1024, "e": 2, "pair": True}),
        (None, {"tokens": (300,), "h": 67, "i": 141, "activation": "gelu"}),
        (None, {"tokens": (9,), "h": 67, "i": 30}),
    ],
    ids=str,
)
def test_layers(family, options):
    with forced_family(family):
        check_layer(**options)


@pytest.fixture
def in_parts(monkeypatch):
    """Gives weight gradients of any size to Hopper's 16-bit kernel."""
    if not this_gpu().has_wgmma:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(persistent, "_PRODUCTS_PER_COPY", 0)


@pytest.mark.parametrize(
    "features",
    [pytest.param("gather offset alpha", marks=pytest.mark.simulated), "scatter transposed", "gather unique"],
)
def test_a_weight_gradient_in_bfloat16_parts(features, in_parts, poison_memory):
    problem = Problem(330, 75, 136, 3, f"fp32 {features}")
    function = differentiated.__wrapped__(**problem.options, implementation="cutlass")
    assert any("bfloat16 parts" in call.kernel for call in jc.explain(function, *problem.draw("full")))
    check(problem, poison_memory, STYLES)


@pytest.mark.simulated
def test_bfloat16_parts_keep_infinities_and_the_largest_numbers(in_parts):
    a, b = np.zeros((2, 128, 8), np.float32)
    a[0, :4] = b[1, :4] = np.inf, -np.inf, np.finfo(np.float32).max, np.uint32(0x7F800001).view(np.float32)
    a[1, 4] = b[0, 4] = 0.5
    numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    got = jc.ragged_dot_general(a, b, np.int32([1, 127]), numbers, implementation="cutlass")
    np.testing.assert_allclose([got[0, :4, 4], got[1, 4, :4]], [[np.inf, -np.inf, a[0, 2] / 2, np.nan]] * 2, 1e-4)


@pytest.mark.simulated
def test_a_block():
    assert_block_is_right(*make_block(dtype=np.float32, shared=64), implementation="cutlass")


def test_a_row_has_the_same_bits_in_any_batch():
    arrays, _ = Problem(2048, 520, 264, 1, "fp32").draw("full")
    with jc.batch_invariant():
        few, many = (jc.matmul(arrays["x"][:rows], arrays["w"][0], implementation="cutlass") for rows in (3, 2048))
    assert_close(few, many[:3])
