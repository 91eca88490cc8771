"""Decides whether a product is small enough for the streamer, and how it runs there, from static shapes alone."""

import math

from jax_cutlass._cuda.gpu import Gpu
from jax_cutlass._cuda.operands import ALIGNMENT
from jax_cutlass._cuda.sizes import Sizes
from jax_cutlass._cuda.streamer_variants import VARIANTS, Plan, Variant
from jax_cutlass._formats.base import ceil_div

MAX_MEAN_ROWS = 32
"""Up to this many rows in the average group, the streamer beats the large kernels."""

MAX_DENSE_ROWS = 16
"""Up to this many rows, it beats XLA at a plain dense product."""

MAX_SCANNED_GROUPS = 1024
"""Every block reads all of `group_sizes`, so it must be short."""

_BYTES = {"kn": (2, 2), "nk": (2, 2), "fp8": (1, 2), "fp8 both": (1, 1), "int4": (0.5, 2)}  # Of a weight, and of x


def takes(sizes: Sizes) -> bool:
    """Whether the streamer can run this product."""
    is_empty = 0 in (sizes.m, sizes.k, sizes.n, sizes.groups, sizes.num_sizes)
    return not is_empty and sizes.format in _BYTES and (sizes.num_sizes or 0) <= MAX_SCANNED_GROUPS


def suits(sizes: Sizes) -> bool:
    """Whether it can, and the groups are small."""
    return takes(sizes) and sizes.mean_rows <= MAX_MEAN_ROWS


def all_plans(sizes: Sizes, gpu: Gpu) -> list[Plan[Variant]]:
    """Every variant that takes these sizes, under each partition that is worth a try."""
    kind = sizes.format, ALIGNMENT if sizes.is_aligned else 1
    plans = []
    for variant in (variant for variant in VARIANTS if (variant.format, variant.vector) == kind):
        plans += [Plan(variant, split) for split in ((1, 2, 3, 4, 6, 8) if gpu.is_hopper else (1,))]
        per_multiprocessor = sorted({1, _resident_blocks(sizes, variant, gpu)}) if variant.has_stream_k else []
        plans += [Plan(variant, stream_blocks=blocks * gpu.multiprocessors) for blocks in per_multiprocessor]
    return plans


def choose_plan(sizes: Sizes, gpu: Gpu) -> Plan[Variant]:
    plans = all_plans(sizes, gpu)
    # A group that overflows its tile reads its weights again, and a router's busiest expert gets about thrice the mean.
    rows = sizes.mean_rows * (3 if sizes.is_ragged else 1)
    heights = sorted({plan.variant.tokens for plan in plans})
    tokens = next((height for height in heights if height >= rows), heights[-1])
    # A layer keeps to four launches wherever clusters can do stream-K's job.
    one_launch = sizes.is_ragged and gpu.is_hopper
    plans = [plan for plan in plans if plan.variant.tokens == tokens and not (one_launch and plan.launches > 1)]
    return min(plans, key=lambda plan: estimate(plan, sizes, gpu))


# Fitted to sweeps on Hopper. Times are in microseconds, and rates in bytes per microsecond and multiprocessor.
_MEMORY_RATE = 32_000
_L2_RATE = 57_000
_LATENCY = 0.85
_BLOCK_START_AND_END = 2.0
_CLUSTER_SUM = 0.5
_SECOND_LAUNCH = 3.0
_CLUSTER_PACKING = 0.9  # Clusters of more than two blocks cannot use every slot.
_OUT_OF_STEP = 1.1  # Stream-K's blocks do not read neighbouring strips together, which DRAM prefers.
_SECTOR_BYTES = 128  # Blocks that are out of step fetch this much of a row, however little they use.
_ISSUE_RATE = 4800  # Instructions, given 8 warps
_LARGE_CLUSTER = 1.0  # What quantized tiles lose besides, in clusters of more than two
# What a 16 x 16 fragment of quantized weights takes: some instructions, and more for each 8 tokens.
_INSTRUCTIONS = {"fp8": (20, 4), "fp8 both": (10, 10), "int4": (16, 4)}


def estimate(plan: Plan[Variant], sizes: Sizes, gpu: Gpu) -> float:
    """About how long `plan` takes. Blocks run in waves, each as slow as memory, L2, issuing or latency makes it."""
    variant = plan.variant
    busy_groups = sizes.groups * (-math.expm1(-sizes.mean_rows) if sizes.is_ragged else 1)
    rows = sizes.mean_rows * sizes.groups / busy_groups
    row_tiles = math.ceil(round(rows) / variant.tokens)
    tiles = math.ceil(busy_groups) * row_tiles * ceil_div(sizes.n, variant.channels)
    steps = ceil_div(sizes.k, variant.depth)

    slots = gpu.multiprocessors * _resident_blocks(sizes, variant, gpu)
    slots = int(slots * _CLUSTER_PACKING) if plan.split > 2 else slots
    blocks = min(plan.stream_blocks, tiles * steps) or tiles * plan.split
    block_steps = ceil_div(tiles * steps, blocks)

    depth, channels = min(variant.depth, sizes.k), min(variant.channels, sizes.n)
    weight_bytes, token_bytes = _BYTES[variant.format]
    l2_bytes = depth * (weight_bytes * channels + token_bytes * rows / row_tiles)
    memory_bytes = weight_bytes * depth * channels / row_tiles * (_OUT_OF_STEP if plan.stream_blocks else 1)
    if sizes.format == "kn" and (sizes.gated or plan != Plan(variant) or blocks > gpu.multiprocessors):
        memory_bytes *= max(1, _SECTOR_BYTES / (variant.channels * (1 if sizes.gated else 2)))

    fixed, for_tokens = _INSTRUCTIONS.get(variant.format, (0, 0))
    instructions = depth * channels / 256 * (fixed + for_tokens * math.ceil(rows / row_tiles / 8))

    def wave(blocks: int) -> float:
        sharing = ceil_div(blocks, gpu.multiprocessors)
        step = max(_LATENCY / (variant.stages - 1), sharing * l2_bytes / _L2_RATE)
        issue_rate = _ISSUE_RATE * min(1, math.sqrt(max(sharing, 1) * variant.warps / 8))
        step = max(step, sharing * instructions / issue_rate)
        alone = _BLOCK_START_AND_END * ceil_div(block_steps, steps) + _CLUSTER_SUM * (plan.split > 1)
        alone += _LARGE_CLUSTER * (variant.is_quantized and plan.split > 2)
        together = blocks * block_steps * memory_bytes / (gpu.multiprocessors * _MEMORY_RATE)
        return alone + max(block_steps * step, together) if blocks else 0

    full_waves, rest = divmod(blocks, slots)
    return full_waves * wave(slots) + wave(rest) + _SECOND_LAUNCH * (plan.launches - 1)


def _resident_blocks(sizes: Sizes, variant: Variant, gpu: Gpu) -> int:
    """How many blocks a multiprocessor holds, by its shared memory and the kernel's bound on registers."""
    stages = min(variant.stages, ceil_div(sizes.k, variant.depth))
    weight_bytes, token_bytes = _BYTES[variant.format]
    weight_bytes += 5 / 32 * (variant.format == "int4")  # Room for the scales of the shortest groups
    shared_bytes = stages * variant.depth * (weight_bytes * variant.channels + token_bytes * variant.tokens) + 2048
    quantized_warps = 8 if not gpu.is_hopper else 12 if variant.has_stream_k else 16
    by_registers = (quantized_warps if variant.is_quantized else 16) // variant.warps
    return min(int(gpu.shared_bytes // shared_bytes), by_registers)
