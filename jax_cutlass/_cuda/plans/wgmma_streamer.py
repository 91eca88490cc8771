"""Plans for the streamer's wgmma variants, which take quantized weights on Hopper."""

import functools
import math
from statistics import fmean
from typing import NamedTuple

from jax_cutlass._cuda.plans import streamer, variants
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.tiles import routed_row_tiles
from jax_cutlass._cuda.plans.variants import WgmmaVariant
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.format import MXFP4
from jax_cutlass._formats.recipes import W4A8, W8A8


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    return gpu.has_wgmma and bool(_variants(sizes)) and streamer.suits(sizes)


def _variants(sizes: Sizes) -> list[WgmmaVariant]:
    if sizes.recipe == W4A8 and sizes.w == MXFP4:  # It is quicker to decode to 16 bits.
        return []
    own = [variant for variant in variants.WGMMA if variant.recipe == sizes.recipe.name]
    own = [variant for variant in own if variant.has_fp4_in_float16 or not sizes.is_fp4_in_float16]
    # Halves of 96 channels would cross FP8's blocks of scales.
    return [variant for variant in own if not (sizes.gated and sizes.recipe == W8A8 and variant.channels == 192)]


def all_plans(sizes: Sizes, gpu: Gpu) -> list[StreamerPlan[WgmmaVariant]]:
    return [StreamerPlan(variant, split, format=sizes.w) for variant in _variants(sizes) for split in range(1, 9)] + [
        StreamerPlan(variant, stream_blocks=resident * gpu.multiprocessors, format=sizes.w)
        for variant in _variants(sizes)
        if variant.has_stream_k
        for resident in sorted({1, variant.resident_blocks})
    ]


def plan(sizes: Sizes, gpu: Gpu) -> StreamerPlan[WgmmaVariant]:
    plans = all_plans(sizes, gpu)
    if sizes.is_uneven:
        plans = [plan for plan in plans if _suits_uneven_groups(plan, sizes, gpu)]
    else:  # Each further tile of a group reads its weights again, which costs more than `estimate` knows.
        plans = [plan for plan in plans if plan.variant.tokens >= min(sizes.mean_rows, 64)]
    return min(plans, key=lambda plan: microseconds(plan, sizes, gpu))


def _suits_uneven_groups(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> bool:
    variant = plan.variant
    # FP8 waits for its loads, and `estimate` does not know that each further tile of a group repeats them.
    if sizes.recipe == W8A8 and variant.tokens < min(1.5 * sizes.mean_rows, 64):
        return False
    # A split's blocks take one tile each, so they must be few.
    blocks = routed_row_tiles(sizes, variant.tokens) * ceil_div(sizes.n, variant.channels) * plan.split
    fits = plan.split == 1 or blocks <= 1.6 * variant.resident_blocks * gpu.multiprocessors
    return fits and variant.tokens <= max(16, 32 * sizes.mean_rows)


def microseconds(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> float:
    return estimate(plan, sizes, gpu, COSTS[plan.variant[:4]], COMMON)


class Costs(NamedTuple):
    """The microseconds that one variant takes. A step is one stage of k."""

    lone_step: float
    """A step takes this long in a block that has a multiprocessor to itself."""
    shared_step: float
    """A step occupies a multiprocessor that several blocks share for this long."""
    row_step: float
    """Each of the tile's rows adds this to both."""
    tile: float
    """Writing a tile of no rows and starting the next takes this long."""
    launch: float


class CommonCosts(NamedTuple):
    byte: float
    """A multiprocessor reads a byte from memory in this time, when they all do."""
    reach: float
    """One block can draw this many multiprocessors' share of that rate."""
    scan: float
    """Finding the first tile of uneven groups, and its rows, takes this long."""
    sum: float
    """Writing one accumulator takes this long."""
    split_sum: float
    """Reducing one accumulator across a cluster adds this."""
    cluster: float
    peer: float
    next_wave: float
    """A block takes another's place in this time."""
    passing: float
    """Stream-K passes accumulators to the block that ends their tile in this time. It grows slowly with the parts."""
    part_sum: float
    """That block fetches one accumulator in this time."""


# Microseconds, from `python -m benchmarks.fit_costs`
COSTS = {
    ("w8a8", 16, 64, 128): Costs(0.0369, 0.131, 0.000211, 0.259, 1.87),
    ("w8a8", 32, 64, 128): Costs(0.0284, 0.129, 0.000193, 0.201, 2.22),
    ("w8a8", 32, 128, 128): Costs(0.0569, 0.228, 0.000888, 0.464, 2.43),
    ("w8a8", 64, 64, 128): Costs(0.015, 0.126, 0.000448, 0.168, 2.84),
    ("w8a8", 64, 128, 128): Costs(0.0719, 0.237, 0.00105, 0.72, 2.68),
    ("w8a8", 128, 64, 128): Costs(0.152, 0.22, 3.3e-05, 1.47, 2.24),
    ("w8a8", 128, 128, 128): Costs(0.306, 0.0909, 0.000174, 0.543, 3.1),
    ("w8a8", 128, 192, 128): Costs(0.398, 0.398, 2.7e-05, 0.0491, 3.49),
    ("w4a16", 16, 64, 128): Costs(0.19, 0.0857, 0.00581, 0.415, 2.61),
    ("w4a16", 16, 128, 256): Costs(0.391, 0.371, 0.0157, 0.0207, 3.73),
    ("w4a16", 32, 64, 128): Costs(0.223, 0.132, 0.0026, 0.5, 2.75),
    ("w4a16", 32, 128, 128): Costs(0.254, 0.241, 0.00432, 0.259, 3.54),
    ("w4a16", 64, 128, 128): Costs(0.125, 0.296, 0.00278, 0.723, 3.73),
    ("w4a16", 128, 128, 128): Costs(0.42, 0.346, 0.00133, 1.1, 2.73),
    ("w4a16", 64, 192, 128): Costs(0.336, 0.313, 0.00423, 0.249, 3.87),
    ("w4a16", 128, 192, 128): Costs(0.387, 0.368, 0.0031, 1.8, 2.69),
    ("w4a16", 16, 256, 128): Costs(0.395, 0.333, 0.013, 0.47, 3.38),
    ("w4a16", 48, 256, 128): Costs(0.356, 0.338, 0.00649, 0.23, 4.31),
    ("w4a16", 64, 256, 128): Costs(0.436, 0.407, 0.00536, 0.172, 4.13),
    ("w4a16", 128, 256, 64): Costs(0.281, 0.263, 0.00194, 0.938, 3.74),
    ("w12a16", 16, 64, 128): Costs(0.367, 0.229, 0.00111, 0.0714, 3.86),
    ("w12a16", 32, 64, 128): Costs(0.258, 0.0813, 0.00534, 0.144, 1.94),
    ("w12a16", 64, 128, 64): Costs(0.297, 0.156, 0.00232, 0.24, 3.42),
    ("w12a16", 128, 256, 64): Costs(0.222, 0.288, 0.00232, 0.564, 3.93),
    ("w4a8", 16, 128, 128): Costs(0.104, 0.262, 0.00573, 2.27, 4.11),
    ("w4a8", 32, 128, 128): Costs(0.0891, 0.269, 0.0034, 2.25, 4.15),
    ("w4a8", 64, 256, 128): Costs(0.549, 0.523, 0.000903, 4.82, 4.29),
}
COMMON = CommonCosts(
    byte=4.41e-05,
    reach=2.8,
    scan=2.74,
    sum=0.00012,
    split_sum=6e-05,
    cluster=1.15,
    peer=0.0977,
    next_wave=0.981,
    passing=1.3,
    part_sum=4.06e-05,
)

_CLUSTER_PACKING = 0.85  # Clusters of more than two blocks cannot use every multiprocessor.
_MOST_PARTS, _PASSING_WEIGHTS = 12, 96 * 1024  # As in cpp/kernels/streamer/wgmma/last_wave.cuh


def _overlapped(*times: float) -> float:
    """Returns about the longest. Where they are close, none hides all of the others."""
    return sum(time**4 for time in times) ** 0.25


def _crowding(plan: StreamerPlan[WgmmaVariant], blocks: int, gpu: Gpu) -> int:
    """Returns how many of the blocks the busiest multiprocessor gets."""
    if plan.split <= 2:
        return ceil_div(blocks, gpu.multiprocessors)
    # Larger clusters cannot use every multiprocessor. Past four fifths of them, the launch lets blocks share one.
    return max(
        ceil_div(blocks, int(gpu.multiprocessors * _CLUSTER_PACKING)), 1 + (5 * blocks > 4 * gpu.multiprocessors)
    )


def _doubt(sizes: Sizes, row_tiles: float) -> float:
    """Returns the relative spread of the number of tiles, from groups that may be empty or may need more."""
    may_be_empty = sizes.busy_groups * math.exp(-sizes.mean_rows) * -math.expm1(-sizes.mean_rows)
    return math.sqrt(may_be_empty + min(row_tiles - sizes.busy_groups, sizes.groups / 4)) / row_tiles


class _Load(NamedTuple):
    """What the busiest multiprocessor does."""

    block_steps: float
    """The steps of one of its blocks, and of those that take its place."""
    steps: float
    """The steps of all its blocks."""
    waves: float
    parts: float = 0
    """How many other blocks' sums it fetches under stream-K."""


def _load_of(plan: StreamerPlan[WgmmaVariant], tiles: int, steps: int, gpu: Gpu) -> _Load:
    variant = plan.variant
    if not plan.stream_blocks:
        sharing, own = _crowding(plan, tiles * plan.split, gpu), ceil_div(steps, plan.split)
        waves = ceil_div(sharing, variant.resident_blocks)
        return _Load(waves * own, sharing * own, waves)
    waves, rest = divmod(tiles - 1, plan.stream_blocks)
    left = (rest + 1) * steps
    shortest = max(steps // _MOST_PARTS + 1, math.isqrt(2 * steps * variant.tokens // variant.depth))
    run = max(ceil_div(left, plan.stream_blocks), shortest)
    if run + ceil_div(_PASSING_WEIGHTS, variant.channels * variant.depth * variant.resident_blocks) > steps:
        run = steps
    whole = waves * steps * plan.stream_blocks / gpu.multiprocessors
    shared = run * ceil_div(ceil_div(left, run), gpu.multiprocessors)
    return _Load(waves * steps + run, whole + shared, waves + 1, ceil_div(steps, run) - (steps % run == 0))


@functools.lru_cache(2**14)
def _expected_load(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> _Load:
    row_tiles = routed_row_tiles(sizes, plan.variant.tokens)
    tiles, steps = (
        math.ceil(row_tiles) * ceil_div(sizes.n, plan.variant.channels),
        ceil_div(sizes.k, plan.variant.depth),
    )
    doubt = _doubt(sizes, row_tiles) if sizes.is_uneven else 0
    guesses = (max(1, math.ceil(tiles * (1 + spread * doubt))) for spread in (-1, -0.3, 0.3, 1))
    return _Load._make(map(fmean, zip(*(_load_of(plan, guess, steps, gpu) for guess in guesses), strict=True)))


def estimate(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu, costs: Costs, common: CommonCosts) -> float:
    """Returns about how long `plan` takes."""
    variant, load = plan.variant, _expected_load(plan, sizes, gpu)
    row_tiles = routed_row_tiles(sizes, variant.tokens)
    rows = sizes.groups * sizes.mean_rows / row_tiles
    sums = rows * variant.channels
    blocks = math.ceil(row_tiles) * ceil_div(sizes.n, variant.channels) * plan.split * (1 + load.parts)

    height = max(8, rows + 4) if sizes.is_uneven else math.ceil(rows / 8) * 8
    stepping = _overlapped(load.block_steps * costs.lone_step, load.steps * costs.shared_step)
    stepping += load.steps * height * costs.row_step
    reading = sizes.weight_bytes_read / min(gpu.multiprocessors, common.reach * blocks) * common.byte

    writing = costs.tile + sums * common.sum
    if plan.split > 1:
        writing += common.cluster + common.peer * plan.split + sums * common.split_sum
    replacing = 0 if variant.is_persistent and plan.split == 1 else (load.waves - 1) * common.next_wave
    passing = load.parts**0.3 * common.passing + load.parts * sums * common.part_sum
    starting = costs.launch + sizes.is_uneven * common.scan
    return starting + _overlapped(stepping, reading) + load.waves * writing + replacing + passing
