"""Plans for the streamer's wgmma variants, which take quantized weights on Hopper."""

import math

from jax_cutlass._cuda.plans import streamer, variants
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import WgmmaVariant
from jax_cutlass._formats.base import ceil_div


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    return gpu.runs_hopper_code and bool(_variants(sizes)) and streamer.takes(sizes, gpu)


def _variants(sizes: Sizes) -> list[WgmmaVariant]:
    return [variant for variant in variants.WGMMA if variant.pairing == sizes.pairing]


def all_plans(sizes: Sizes, gpu: Gpu) -> list[StreamerPlan[WgmmaVariant]]:
    return [StreamerPlan(variant, split) for variant in _variants(sizes) for split in range(1, 9)] + [
        StreamerPlan(variant, stream_blocks=variant.resident_blocks * gpu.multiprocessors)
        for variant in _variants(sizes)
        if variant.has_stream_k
    ]


def plan(sizes: Sizes, gpu: Gpu) -> StreamerPlan[WgmmaVariant]:
    plans = all_plans(sizes, gpu)
    if sizes.is_ragged and sizes.groups > 1:
        plans = [plan for plan in plans if plan.launches == 1]  # A layer keeps to four launches.
    else:  # Each further tile of a group reads its weights again, which costs more than `estimate` knows.
        plans = [plan for plan in plans if plan.variant.tokens >= min(sizes.mean_rows, 64)]
    return min(plans, key=lambda plan: estimate(plan, sizes, gpu))


# Fitted to sweeps on Hopper, in microseconds. A step takes a block the first time if it has a multiprocessor to itself,
# and takes the second out of one that it shares.
_STEP_TIMES = {
    ("fp8 both", 16, 64, 128): (0.17, 0.10),
    ("fp8 both", 32, 64, 128): (0.18, 0.105),
    ("fp8 both", 32, 128, 128): (9, 9),
    ("fp8 both", 64, 128, 128): (9, 9),
    ("int4", 32, 128, 128): (9, 9),
    ("int4", 64, 256, 128): (9, 9),
    ("fp8 both", 64, 64, 128): (0.205, 0.17),
    ("fp8 both", 128, 64, 128): (0.29, 0.26),
    ("fp8 both", 128, 128, 128): (0.42, 0.42),
    ("int4", 16, 64, 128): (0.295, 0.20),
    ("int4", 16, 128, 256): (0.76, 0.66),
    ("int4", 32, 64, 128): (0.335, 0.233),
    ("int4", 64, 128, 128): (0.50, 0.47),
    ("int4", 128, 128, 128): (0.68, 0.68),
}
_MEMORY_RATE = 28_000  # Bytes for each multiprocessor
_PER_SUM, _CLUSTER_SUM, _PER_PEER = 1.1e-4, 0.3, 0.05
_NEXT_TILE, _NEXT_BLOCK = 0.2, 3.5
_SECOND_LAUNCH, _PER_FINISHED_ROW = 2.5, 0.27
_CLUSTER_PACKING = 0.85  # Clusters of more than two blocks cannot use every multiprocessor.


def estimate(plan: StreamerPlan[WgmmaVariant], sizes: Sizes, gpu: Gpu) -> float:
    """About how long `plan` takes on its busiest multiprocessor, less what every plan takes."""
    variant, rows = plan.variant, sizes.mean_rows
    if sizes.is_ragged and sizes.groups > 1:
        busy = -math.expm1(-rows)
        row_tiles = max(busy, rows / variant.tokens + 0.5 * busy)
    else:
        busy, row_tiles = 1, math.ceil(rows / variant.tokens)
    blocks = math.ceil(sizes.groups * row_tiles) * ceil_div(sizes.n, variant.channels) * plan.split
    steps = ceil_div(ceil_div(sizes.k, variant.depth), plan.split)

    usable = int(gpu.multiprocessors * _CLUSTER_PACKING) if plan.split > 2 else gpu.multiprocessors
    sharing = ceil_div(blocks + plan.split * (plan.split > 2 and variant.resident_blocks == 1), usable)
    waves = ceil_div(sharing, variant.resident_blocks)
    if plan.stream_blocks:
        steps, sharing, waves = ceil_div(blocks * steps, plan.stream_blocks), variant.resident_blocks, 1
    alone, shared = _STEP_TIMES[variant[:4]]
    weight_bytes = sizes.groups * busy * sizes.k * sizes.n * sizes.w.bits / 8
    multiplying = max(steps * max(waves * alone, sharing * shared), weight_bytes / gpu.multiprocessors / _MEMORY_RATE)

    writing = variant.tokens * variant.channels * _PER_SUM
    if plan.split > 1:
        writing = 1.5 * writing + _CLUSTER_SUM + _PER_PEER * plan.split
    between_waves = _NEXT_TILE if variant.is_persistent and plan.split == 1 else _NEXT_BLOCK
    finishing = _SECOND_LAUNCH + _PER_FINISHED_ROW * min(rows, variant.tokens) if plan.stream_blocks else 0
    return multiplying + waves * writing + (waves - 1) * between_waves + finishing
