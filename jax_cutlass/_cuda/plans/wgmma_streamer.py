"""Plans for the streamer's wgmma variants, which take quantized weights on Hopper."""

import functools
import math
from statistics import NormalDist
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
    if sizes.is_uneven:  # A layer keeps to four launches.
        plans = [plan for plan in plans if plan.launches == 1 and plan.variant.tokens <= max(16, 32 * sizes.mean_rows)]
    else:  # Each further tile of a group reads its weights again, which costs more than `estimate` knows.
        plans = [plan for plan in plans if plan.variant.tokens >= min(sizes.mean_rows, 64)]
    return min(plans, key=lambda plan: estimate(plan, sizes, gpu, COSTS[plan.variant[:4]], COMMON))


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
    ("fp8 both", 16, 64, 128): Costs(0.0698, 0.0749, 0.00116, 1.03, 4.03),
    ("fp8 both", 32, 64, 128): Costs(0.129, 0.125, 0.000405, 0.984, 4.43),
    ("fp8 both", 32, 128, 128): Costs(0.155, 0.156, 0.00149, 1.37, 4.03),
    ("fp8 both", 64, 64, 128): Costs(0.102, 0.0799, 0.00169, 1.27, 4.83),
    ("fp8 both", 128, 64, 128): Costs(0.282, 0.273, 4.11e-05, 4.08, 3.14),
    ("fp8 both", 128, 128, 128): Costs(0.243, 0.242, 0.00114, 4.07, 3.91),
    ("nibbles", 16, 64, 128): Costs(0.251, 0.152, 0.00236, 0.767, 4.93),
    ("nibbles", 16, 128, 256): Costs(0.3, 0.489, 0.00874, 0.752, 6.28),
    ("nibbles", 32, 64, 128): Costs(0.293, 0.186, 0.00143, 0.785, 4.58),
    ("nibbles", 32, 128, 128): Costs(0.372, 0.322, 0.00258, 0.709, 5.22),
    ("nibbles", 64, 128, 128): Costs(0.357, 0.327, 0.00211, 1.56, 5.45),
    ("nibbles", 128, 128, 128): Costs(0.367, 0.433, 0.00214, 2.67, 2.54),
    ("nibbles", 64, 192, 128): Costs(0.3, 0.45, 0.0034, 0.9, 5.5),
    ("nibbles", 128, 192, 128): Costs(0.3, 0.58, 0.0031, 2.0, 4.0),
    ("nibbles", 16, 256, 128): Costs(0.3, 0.503, 0.00549, 0.323, 6.34),
    ("nibbles", 48, 256, 128): Costs(0.3, 0.547, 0.00526, 0.91, 5.44),
    ("nibbles", 64, 256, 128): Costs(0.3, 0.592, 0.00448, 0.902, 6.49),
    ("nibbles", 128, 256, 64): Costs(0.345, 0.391, 0.00207, 0.885, 4.29),
}
COMMON = CommonCosts(
    byte=2.6e-05,
    sum=0.000136,
    split_sum=5.48e-05,
    cluster=0.792,
    peer=0.105,
    next_wave=1.38,
    second_launch=3.71,
    finished_row=0.243,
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


def estimate(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu, costs: Costs, common: CommonCosts) -> float:
    """About how long `plan` takes on its busiest multiprocessor."""
    variant = plan.variant
    row_tiles = _row_tiles(sizes, variant.tokens)
    rows = sizes.groups * sizes.mean_rows / row_tiles
    blocks = math.ceil(row_tiles) * ceil_div(sizes.n, variant.channels) * plan.split
    steps = ceil_div(ceil_div(sizes.k, variant.depth), plan.split)

    usable = int(gpu.multiprocessors * _CLUSTER_PACKING) if plan.split > 2 else gpu.multiprocessors
    sharing: float = ceil_div(blocks + plan.split * (plan.split > 2 and variant.resident_blocks == 1), usable)
    waves: float = math.ceil(sharing / variant.resident_blocks)
    if sizes.is_uneven and rows > variant.tokens / 3:  # Then the number of tiles is a guess.
        sharing = max(1, blocks / usable + 0.5)
        waves = max(1, (sharing - 0.5) / variant.resident_blocks + 0.5)
    if plan.stream_blocks:
        steps, sharing, waves = ceil_div(blocks * steps, plan.stream_blocks), variant.resident_blocks, 1

    height = math.ceil(rows / 8) * 8 if not sizes.is_uneven else max(8, rows + 4)
    multiplying = steps * (
        max(waves * costs.lone_step, sharing * costs.shared_step) + sharing * height * costs.row_step
    )
    reading = sizes.weight_bytes_read / min(gpu.multiprocessors, 1.5 * blocks) * common.byte
    overlapped = (multiplying**4 + reading**4) ** 0.25  # Where the two are close, neither hides all of the other.

    writing = costs.tile + rows * variant.channels * common.sum
    if plan.split > 1:
        writing += common.cluster + common.peer * plan.split + rows * variant.channels * common.split_sum
    replacing = 0 if variant.is_persistent and plan.split == 1 else common.next_wave
    finishing = common.second_launch + common.finished_row * rows if plan.stream_blocks else 0
    return costs.launch + overlapped + waves * writing + (waves - 1) * replacing + finishing
