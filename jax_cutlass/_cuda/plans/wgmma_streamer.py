"""Plans for the streamer's wgmma variants, which take quantized weights on Hopper."""

import math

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
        plans = [plan for plan in plans if plan.launches == 1]  # A layer keeps to four launches.
        if _has_many_tiles(sizes, gpu):
            plans = [plan for plan in plans if plan.variant[:4] in _STEADY_TIMES]
            return min(plans, key=lambda plan: steady_estimate(plan, sizes, gpu))
    else:  # Each further tile of a group reads its weights again, which costs more than `estimate` knows.
        plans = [plan for plan in plans if plan.variant.tokens >= min(sizes.mean_rows, 64)]
    plans = [plan for plan in plans if plan.variant[:4] in _STEP_TIMES]
    return min(plans, key=lambda plan: estimate(plan, sizes, gpu))


def _has_many_tiles(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether every multiprocessor stays busy, so that the rate of the main loop decides and the launch does not."""
    return sizes.mean_rows >= 0.5 and sizes.busy_groups * ceil_div(sizes.n, 128) >= gpu.multiprocessors


def _row_tiles(sizes: Sizes, tokens: int) -> float:
    """How many tiles of rows the average group has. An uneven one's last tile is half full."""
    if not sizes.is_uneven:
        return math.ceil(sizes.mean_rows / tokens)
    busy = sizes.busy_groups / sizes.groups
    return max(busy, sizes.mean_rows / tokens + 0.5 * busy)


def _blocks_and_steps(plan: StreamerPlan[WgmmaVariant], sizes: Sizes) -> tuple[int, int]:
    """How many blocks the tiles and their splits make, and how many steps along k each takes."""
    variant = plan.variant
    tiles = math.ceil(sizes.groups * _row_tiles(sizes, variant.tokens)) * ceil_div(sizes.n, variant.channels)
    return tiles * plan.split, ceil_div(ceil_div(sizes.k, variant.depth), plan.split)


# Fitted to sweeps on Hopper, in microseconds. A step takes a block the first time if it has a multiprocessor to itself,
# and takes the second out of one that it shares.
_STEP_TIMES = {
    ("fp8 both", 16, 64, 128): (0.17, 0.10),
    ("fp8 both", 32, 64, 128): (0.18, 0.105),
    ("fp8 both", 64, 64, 128): (0.205, 0.17),
    ("fp8 both", 128, 64, 128): (0.29, 0.26),
    ("fp8 both", 128, 128, 128): (0.42, 0.42),
    ("nibbles", 16, 64, 128): (0.295, 0.20),
    ("nibbles", 16, 128, 256): (0.76, 0.66),
    ("nibbles", 32, 64, 128): (0.335, 0.233),
    ("nibbles", 64, 128, 128): (0.50, 0.47),
    ("nibbles", 128, 128, 128): (0.68, 0.68),
}
_MEMORY_RATE = 28_000  # Bytes for each multiprocessor
_PER_SUM, _CLUSTER_SUM, _PER_PEER = 1.1e-4, 0.3, 0.05
_NEXT_TILE, _NEXT_BLOCK = 0.2, 3.5
_SECOND_LAUNCH, _PER_FINISHED_ROW = 2.5, 0.27
_CLUSTER_PACKING = 0.85  # Clusters of more than two blocks cannot use every multiprocessor.


def estimate(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> float:
    """About how long `plan` takes on its busiest multiprocessor, less what every plan takes."""
    variant, rows = plan.variant, sizes.mean_rows
    blocks, steps = _blocks_and_steps(plan, sizes)

    usable = int(gpu.multiprocessors * _CLUSTER_PACKING) if plan.split > 2 else gpu.multiprocessors
    sharing = ceil_div(blocks + plan.split * (plan.split > 2 and variant.resident_blocks == 1), usable)
    waves = ceil_div(sharing, variant.resident_blocks)
    if plan.stream_blocks:
        steps, sharing, waves = ceil_div(blocks * steps, plan.stream_blocks), variant.resident_blocks, 1
    alone, shared = _STEP_TIMES[variant[:4]]
    reading = sizes.weight_bytes_read / gpu.multiprocessors / _MEMORY_RATE
    multiplying = max(steps * max(waves * alone, sharing * shared), reading)

    writing = variant.tokens * variant.channels * _PER_SUM
    if plan.split > 1:
        writing = 1.5 * writing + _CLUSTER_SUM + _PER_PEER * plan.split
    between_waves = _NEXT_TILE if variant.is_persistent and plan.split == 1 else _NEXT_BLOCK
    finishing = _SECOND_LAUNCH + _PER_FINISHED_ROW * min(rows, variant.tokens) if plan.stream_blocks else 0
    return multiplying + waves * writing + (waves - 1) * between_waves + finishing


# Fitted to uneven groups of 0 to 96 rows, at four models' shapes on an H200: a step's time alone and shared, as above,
# what each row of the tile adds to the latter, and the time between a block's tiles.
_STEADY_TIMES = {
    ("fp8 both", 16, 64, 128): (0.03, 0.164, 0.0, 0.0),
    ("fp8 both", 32, 64, 128): (0.05, 0.194, 0.0004, 0.0),
    ("fp8 both", 32, 128, 128): (0.30, 0.334, 0.0015, 0.4),
    ("fp8 both", 64, 64, 128): (0.34, 0.042, 0.0079, 0.5),
    ("nibbles", 16, 64, 128): (0.32, 0.177, 0.0027, 0.6),
    ("nibbles", 16, 128, 256): (0.32, 0.585, 0.0098, 1.1),
    ("nibbles", 32, 64, 128): (0.31, 0.174, 0.0024, 1.2),
    ("nibbles", 32, 128, 128): (0.44, 0.335, 0.0048, 1.1),
    ("nibbles", 64, 128, 128): (0.38, 0.295, 0.0074, 3.5),
}
_STEADY_MEMORY_RATE, _STEADY_PER_PEER = 32_000, 2.0


def steady_estimate(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> float:
    """The same, for uneven groups whose tiles keep the card full."""
    variant = plan.variant
    alone, shared, per_row, per_tile = _STEADY_TIMES[variant[:4]]
    row_tiles = _row_tiles(sizes, variant.tokens)
    blocks, steps = _blocks_and_steps(plan, sizes)
    sharing = ceil_div(blocks, gpu.multiprocessors)
    waves = ceil_div(sharing, variant.resident_blocks)

    multiplying = steps * max(waves * alone, sharing * (shared + per_row * sizes.mean_rows / row_tiles))
    reading = sizes.weight_bytes_read / gpu.multiprocessors / _STEADY_MEMORY_RATE
    overlapped = (multiplying**4 + reading**4) ** 0.25  # Where the two are close, neither hides all of the other.
    return overlapped + waves * (per_tile + _STEADY_PER_PEER * (plan.split - 1))
