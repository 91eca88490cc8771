"""Plans for the streamer's wgmma variants, which take quantized weights on Hopper."""

import functools
import math
from statistics import NormalDist, fmean
from typing import NamedTuple

from jax_cutlass._cuda.plans import streamer, variants
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import WgmmaVariant
from jax_cutlass._formats.base import ceil_div


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    return gpu.runs_hopper_code and sizes.suits_wgmma and bool(_variants(sizes)) and streamer.takes(sizes, gpu)


def _variants(sizes: Sizes) -> list[WgmmaVariant]:
    return [variant for variant in variants.WGMMA if variant.pairing == sizes.pairing]


def all_plans(sizes: Sizes, gpu: Gpu) -> list[StreamerPlan[WgmmaVariant]]:
    return [StreamerPlan(variant, split, format=sizes.w) for variant in _variants(sizes) for split in range(1, 9)] + [
        StreamerPlan(variant, stream_blocks=variant.resident_blocks * gpu.multiprocessors, format=sizes.w)
        for variant in _variants(sizes)
        if variant.has_stream_k
    ]


def plan(sizes: Sizes, gpu: Gpu) -> StreamerPlan[WgmmaVariant]:
    plans = all_plans(sizes, gpu)
    if sizes.is_uneven:
        plans = [plan for plan in plans if _suits_uneven_groups(plan, sizes, gpu)]
    else:  # Each further tile of a group reads its weights again, which costs more than `estimate` knows.
        plans = [plan for plan in plans if plan.variant.tokens >= min(sizes.mean_rows, 64)]
    return min(plans, key=lambda plan: microseconds(plan, sizes, gpu))


def _suits_uneven_groups(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> bool:
    """A layer keeps to four launches. A split's blocks take one tile each, so they must be few."""
    variant = plan.variant
    blocks = _row_tiles(sizes, variant.tokens) * ceil_div(sizes.n, variant.channels) * plan.split
    fits = plan.split == 1 or blocks <= 1.6 * variant.resident_blocks * gpu.multiprocessors
    return plan.launches == 1 and fits and variant.tokens <= max(16, 32 * sizes.mean_rows)


def microseconds(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> float:
    return estimate(plan, sizes, gpu, COSTS[plan.variant[:4]], COMMON)


class Costs(NamedTuple):
    """A variant's times. A step is one stage of k."""

    lone_step: float
    """In a block that has a multiprocessor to itself."""
    shared_step: float
    """What a step takes out of a multiprocessor that several blocks share."""
    row_step: float
    """What each of the tile's rows adds to both."""
    tile: float
    """To write a tile of no rows and start the next."""
    launch: float


class CommonCosts(NamedTuple):
    byte: float
    """For a multiprocessor to read it from memory."""
    sum: float
    """To write it."""
    split_sum: float
    """To add it up across a cluster, besides."""
    cluster: float
    peer: float
    next_wave: float
    """For a block to take another's place."""
    second_launch: float
    finished_row: float
    """In stream-K's second launch."""


# Microseconds, from `python -m benchmarks.fit_costs`
COSTS = {
    ("fp8 both", 16, 64, 128): Costs(0.0424, 0.0868, 0.000643, 0.977, 3.43),
    ("fp8 both", 32, 64, 128): Costs(0.0439, 0.128, 0.000273, 1.07, 3.41),
    ("fp8 both", 32, 128, 128): Costs(0.0722, 0.179, 0.000817, 1.36, 3.59),
    ("fp8 both", 64, 64, 128): Costs(0.0287, 0.0597, 0.00186, 1.32, 4.15),
    ("fp8 both", 128, 64, 128): Costs(0.12, 0.282, 4.02e-05, 4.29, 2.05),
    ("fp8 both", 128, 128, 128): Costs(0.129, 0.124, 0.00153, 4.65, 2.79),
    ("nibbles", 16, 64, 128): Costs(0.244, 0.146, 0.00212, 1.25, 4.33),
    ("nibbles", 16, 128, 256): Costs(0.504, 0.474, 0.00689, 1.17, 5.41),
    ("nibbles", 32, 64, 128): Costs(0.274, 0.173, 0.00132, 1.23, 4.08),
    ("nibbles", 32, 128, 128): Costs(0.292, 0.309, 0.00215, 1.13, 4.72),
    ("nibbles", 64, 128, 128): Costs(0.228, 0.314, 0.00199, 2.13, 4.71),
    ("nibbles", 128, 128, 128): Costs(0.364, 0.33, 0.00209, 3.1, 1.87),
    ("nibbles", 64, 192, 128): Costs(0.393, 0.353, 0.00351, 1.29, 4.88),
    ("nibbles", 128, 192, 128): Costs(0.423, 0.396, 0.00332, 2.27, 3.75),
    ("nibbles", 16, 256, 128): Costs(0.516, 0.458, 0.00501, 1.24, 5.02),
    ("nibbles", 48, 256, 128): Costs(0.446, 0.409, 0.00529, 1.25, 5.17),
    ("nibbles", 64, 256, 128): Costs(0.492, 0.448, 0.00442, 1.38, 5.61),
    ("nibbles", 128, 256, 64): Costs(0.331, 0.3, 0.002, 1.37, 3.43),
}
COMMON = CommonCosts(
    byte=2.83e-05,
    sum=0.000153,
    split_sum=3.96e-05,
    cluster=0.708,
    peer=0.107,
    next_wave=1.34,
    second_launch=3.54,
    finished_row=0.241,
)

_CLUSTER_PACKING = 0.85  # Clusters of more than two blocks cannot use every multiprocessor.
_POPULARITY = 0.45  # The standard deviation of the logarithm of an expert's share of the rows
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 64) for i in range(64)]


@functools.lru_cache(1024)
def _uneven_row_tiles(mean_rows: float, tokens: int) -> float:
    """How many tiles the average group has beyond its first, if chance and a router's preferences spread the rows."""
    spread = math.sqrt(_POPULARITY**2 + math.log1p(1 / mean_rows))
    rows = (mean_rows * math.exp(spread * (quantile - spread / 2)) for quantile in _QUANTILES)
    return sum(int(count / tokens) for count in rows) / len(_QUANTILES)


def _row_tiles(sizes: Sizes, tokens: int) -> float:
    """Of all the groups together."""
    if sizes.is_uneven:
        return sizes.busy_groups + sizes.groups * _uneven_row_tiles(sizes.mean_rows, tokens)
    return sizes.groups * math.ceil(sizes.mean_rows / tokens)


def _overlapped(*times: float) -> float:
    """About the longest. Where they are close, none hides all of the others."""
    return sum(time**4 for time in times) ** 0.25


def _crowding(plan: StreamerPlan[WgmmaVariant], blocks: int, gpu: Gpu) -> int:
    """How many of the blocks the busiest multiprocessor gets."""
    if plan.split <= 2:
        return ceil_div(blocks, gpu.multiprocessors)
    # Larger clusters cannot use every multiprocessor. Past four fifths of them, the launch lets blocks share one.
    return max(
        ceil_div(blocks, int(gpu.multiprocessors * _CLUSTER_PACKING)), 1 + (5 * blocks > 4 * gpu.multiprocessors)
    )


def _doubt(sizes: Sizes, row_tiles: float) -> float:
    """The relative spread of the number of tiles, from groups that may be empty and groups that may need more."""
    may_be_empty = sizes.busy_groups * math.exp(-sizes.mean_rows) * -math.expm1(-sizes.mean_rows)
    return math.sqrt(may_be_empty + min(row_tiles - sizes.busy_groups, sizes.groups / 4)) / row_tiles


def estimate(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu, costs: Costs, common: CommonCosts) -> float:
    """About how long `plan` takes on its busiest multiprocessor."""
    variant = plan.variant
    row_tiles = _row_tiles(sizes, variant.tokens)
    rows = sizes.groups * sizes.mean_rows / row_tiles
    blocks = math.ceil(row_tiles) * ceil_div(sizes.n, variant.channels) * plan.split
    steps = ceil_div(ceil_div(sizes.k, variant.depth), plan.split)

    sharing: float = _crowding(plan, blocks, gpu)
    waves: float = math.ceil(sharing / variant.resident_blocks)
    if sizes.is_uneven:
        guesses = [
            _crowding(plan, math.ceil(blocks * (1 + spread * _doubt(sizes, row_tiles))), gpu)
            for spread in (-1, -0.3, 0.3, 1)
        ]
        sharing = fmean(guesses)
        waves = fmean(ceil_div(guess, variant.resident_blocks) for guess in guesses)
    if plan.stream_blocks:
        steps, sharing, waves = ceil_div(blocks * steps, plan.stream_blocks), variant.resident_blocks, 1

    height = max(8, rows + 4) if sizes.is_uneven else math.ceil(rows / 8) * 8
    step = _overlapped(waves * costs.lone_step, sharing * costs.shared_step) + sharing * height * costs.row_step
    reading = sizes.weight_bytes_read / min(gpu.multiprocessors, 1.5 * blocks) * common.byte

    writing = costs.tile + rows * variant.channels * common.sum
    if plan.split > 1:
        writing += common.cluster + common.peer * plan.split + rows * variant.channels * common.split_sum
    replacing = 0 if variant.is_persistent and plan.split == 1 else common.next_wave
    finishing = common.second_launch + common.finished_row * rows if plan.stream_blocks else 0
    return costs.launch + _overlapped(steps * step, reading) + waves * writing + (waves - 1) * replacing + finishing
