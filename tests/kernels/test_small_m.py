"""The streamer's kernels: every variant under every partition of k, and everything that is fused into them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import activate
from planned import run_plan
from product_oracle import assert_close, assert_matches_oracle, oracle
from product_problems import STYLES, Problem

from jax_cutlass._activations import as_activation
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import STREAMER

pytestmark = pytest.mark.gpu

EVERYTHING = "gather row_scale bias alpha c beta offset"


def partitions(variant):
    """Whole tiles; stream-K with runs longer and shorter than a tile; split-K with a few blocks, and with too many."""
    plans = [StreamerPlan(variant), StreamerPlan(variant, stream_blocks=3), StreamerPlan(variant, stream_blocks=50)]
    return plans + [StreamerPlan(variant, split=split) for split in (3, 8) if this_gpu().has_wgmma]


def variant_for(transpose_w, k, n):
    aligned = k % 8 == 0 and (transpose_w or n % 8 == 0)
    return next(
        v for v in STREAMER if (v.recipe, v.transpose_w, v.vector) == ("w16a16", transpose_w, 8 if aligned else 1)
    )


def check_product(problem, plans, poison_memory, styles=STYLES):
    @jax.jit
    def products(arrays):
        arrays = arrays | ({"group_sizes": None} if problem.has("equal") else {})
        return [run_plan(plan, arrays, **problem.options) for plan in plans]

    for style in styles:
        arrays, dy = problem.draw(style)
        if problem.has("equal"):
            arrays = _with_equal_groups(problem, arrays)
        poison_memory()
        results = jax.device_get(products(arrays))
        for plan, y in zip(plans, results, strict=True):
            assert_matches_oracle({"y": y}, arrays, dy, **problem.options, style=style, plan=plan)
    if problem.options["deterministic"]:
        for first, again in zip(results, products(arrays), strict=True):
            assert_close(again, first, name="the second run")


def _with_equal_groups(problem, arrays):
    """`draw` hid NaN where its own sizes read nothing."""
    filled = {name: np.where(np.isnan(array), 1, array).astype(array.dtype) for name, array in arrays.items()}
    return filled | {"group_sizes": np.full(problem.g, problem.m // problem.g, np.int32)}


@pytest.mark.parametrize(
    "variant", [v for v in STREAMER if v.recipe == "w16a16"], ids=lambda v: "-".join(map(str, (*v[1:4], v.transpose_w)))
)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_variant_and_partition(variant, dtype, poison_memory):
    # A ring that wraps around, groups of several tiles, and a partial tile along every dimension.
    short = 8 if variant.vector == 8 else 5
    features = f"gather bias {dtype}" + " transposed" * variant.transpose_w
    problem = Problem(2 * variant.tokens + 13, 7 * variant.depth - short, 2 * variant.channels - short, 3, features)
    check_product(problem, partitions(variant), poison_memory, ("ragged", "one group"))


@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, 1, 1, 1, "equal"),
        Problem(3, 520, 43, 1, "equal bias32 alpha c32 beta out32"),
        Problem(5, 520, 43, 1, "equal transposed bias c fp16"),
        Problem(7 * 35, 136, 72, 7, "equal bias out32"),
        Problem(40, 264, 136, 6, f"{EVERYTHING} unique"),
        Problem(40, 131, 75, 6, f"{EVERYTHING} unique transposed out32 fp16"),
        Problem(40, 264, 75, 6, f"{EVERYTHING} scatter"),
        Problem(40, 264, 136, 6, f"{EVERYTHING} atomic transposed"),
        Problem(40, 264, 136, 6, f"{EVERYTHING} out32"),
        Problem(24, 72, 40, 300, "gather row_scale offset"),  # Ten sizes to each lane of the scan.
    ],
    ids=str,
)
def test_fused_features(problem, poison_memory):
    plans = partitions(variant_for(problem.has("transposed"), problem.k, problem.n))
    check_product(problem, plans[:2] + plans[3:4], poison_memory)


@pytest.mark.parametrize(
    ("activation", "n", "pair", "features"),
    [
        ("swiglu", 136, False, ""),
        ("swiglu", 200, True, "bias fp16"),
        ("geglu", 44, False, "bias32"),  # The up half starts off a 16-byte boundary, though the rows do not.
        ("gelu", 75, False, "bias"),
        ("relu", 72, False, "fp16"),
        ("silu", 8, False, ""),
    ],
)
def test_activations(activation, n, pair, features, poison_memory):
    gated = as_activation(activation).gated
    problem = Problem(45, 264, n * (1 + gated), 6, f"gather {features}")
    plans = partitions(variant_for(False, problem.k, n))

    @jax.jit
    def products(x, w, group_sizes, gather, bias=None):
        if pair:
            w, bias = (tuple(jnp.split(joined, 2, -1)) for joined in (w, bias))
        arrays = {"x": x, "w": w, "group_sizes": group_sizes, "gather": gather, "bias": bias}
        options = {"activation": as_activation(activation), "out_dtype": x.dtype}
        return [run_plan(plan, arrays, keep_preactivation=i % 2 == 0, **options) for i, plan in enumerate(plans)]

    for style in ("ragged", "wild"):
        arrays, dy = problem.draw(style)
        want, _ = activate(activation, oracle(arrays, dy)["y"])
        tolerance = np.where(want == 0, 1e-5, float(jnp.finfo(problem.dtype).eps) * np.abs(want) + 5e-3)
        poison_memory()
        for plan, (act, pre) in zip(plans, jax.device_get(products(**arrays)), strict=True):
            assert_close(act, want, tolerance, name=f"act under {plan}")
            if pre is not None:
                assert_matches_oracle({"y": pre}, arrays, dy, style=style, plan=plan)


@pytest.mark.parametrize("transposed", ["", "transposed"])
@pytest.mark.simulated
def test_for_racecheck(transposed):
    """Small enough for `compute-sanitizer --tool racecheck`, and it takes every path through shared memory."""
    variant = variant_for(bool(transposed), 8, 8)
    problem = Problem(20, 6 * variant.depth, variant.channels + 8, 2, f"gather bias {transposed}")
    plans = partitions(variant)
    check_product(problem, plans[:2] + plans[3:4], lambda: None, ("ragged",))
