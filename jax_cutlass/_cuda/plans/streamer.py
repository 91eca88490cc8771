"""Plans for the streamer, which reads each weight once, for groups of few rows."""

import dataclasses
import math
from typing import Generic, TypeVar

from jax import ShapeDtypeStruct

from jax_cutlass._cuda.plans import variants
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import NARROW_LOADS, Plan, kind_of
from jax_cutlass._cuda.plans.sizes import ALIGNMENT, Sizes
from jax_cutlass._cuda.plans.variants import StreamerVariant, WgmmaVariant
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.format import FLOAT, Format
from jax_cutlass._formats.recipes import RECIPES, TF32, W4A8, W4A16, W8A8, W8A16, W12A16, W16A16, WIDENED_W4A8, Recipe

MAX_SCANNED_GROUPS = 1024
"""Every block reads all of `group_sizes`, so it must be short."""

MAX_SEARCHED_ROWS = 2048
"""The most work rows that the kernel searches for each row of a scatter's result, to find those that it misses."""

_WIDEST_TILE = 128
_SIZES_PER_DEPTH = 2  # With this many sizes for each row of its weights, a block is bound by scanning them.
_SIZES_PER_LAUNCH = 2**17  # All the blocks together scan this many in about the time of a launch.

Variant = TypeVar("Variant", StreamerVariant, WgmmaVariant)


@dataclasses.dataclass(frozen=True)
class StreamerPlan(Plan, Generic[Variant]):
    variant: Variant
    split: int = 1
    """Split-K: how many blocks of a cluster share each tile."""
    stream_blocks: int = 0
    """Stream-K, unless 0: how many blocks share the tiles' steps evenly. Without wgmma, that takes a second launch."""
    format: Format = FLOAT
    scales_weights: bool = False
    """Whether even a short wgmma tile scales INT4 weights, as tall ones do, where scaling its sums would be faster."""

    family = "streamer"
    needs_sizes = clears_rows = False
    max_unique_rows = MAX_SEARCHED_ROWS

    @property
    def recipe(self) -> Recipe:  # type: ignore[override]
        return RECIPES[self.variant.recipe]

    @property
    def multiple(self) -> int:  # type: ignore[override]
        """TF32 has no variant with narrow loads."""
        return TF32.row_multiple if self.recipe == TF32 else 1

    @property
    def scratch(self) -> dict[str, ShapeDtypeStruct]:
        shape = (self.stream_blocks, 2, self.variant.tokens * self.variant.channels)
        return {"partials": ShapeDtypeStruct(shape, "float32")} if self.stream_blocks else {}

    @property
    def attributes(self) -> dict[str, int]:
        tile = {name: getattr(self.variant, name) for name in ("tokens", "channels", "depth")}
        tile |= {"scales_weights": True} if self.scales_weights else {}
        return tile | {"split": self.split, "wgmma": isinstance(self.variant, WgmmaVariant)}

    @property
    def launches(self) -> int:
        return 2 if self.stream_blocks and isinstance(self.variant, StreamerVariant) else 1

    @property
    def takes_shared_expert(self) -> bool:
        """Whether streamer/instances/shared_expert.sm90a.cu has this kernel, given a bfloat16 x on Hopper."""
        has_kernel = self.format.call_name in ("fp8", "int4") if self.attributes["wgmma"] else self.recipe == W16A16
        has_kernel &= self.recipe != W4A8
        return (
            has_kernel and (self.variant.tokens == 16 or self.variant[:3] == (W8A8.name, 32, 64)) and self.launches == 1
        )

    def __str__(self) -> str:
        variant = self.variant
        kind = "wgmma " * isinstance(variant, WgmmaVariant) + kind_of(self.recipe, self.format)
        kind += "w4a8 " * (self.recipe == W4A8)
        notes = [
            f"small-m streamer {kind}{variant.tokens}x{variant.channels}x{variant.depth}",
            NARROW_LOADS if isinstance(variant, StreamerVariant) and variant.vector == 1 else "",
            f"split-K over {self.split} blocks" if self.split > 1 else "",
            f"stream-K over {self.stream_blocks} blocks" if self.stream_blocks else "",
        ]
        return ", ".join(filter(None, notes))


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    return suits(sizes) and any(variant.recipe == sizes.recipe.name for variant in variants.STREAMER)


def suits(sizes: Sizes) -> bool:
    """Whether either of the streamer's kernels could run the product, given a variant for its recipe."""
    is_empty = 0 in (sizes.m, sizes.k, sizes.n, sizes.groups, sizes.num_sizes, sizes.scatter_rows)
    is_forward = sizes.role in ("linear", "activated") and not sizes.has_two_parts
    return not is_empty and is_forward and (sizes.num_sizes or 0) <= MAX_SCANNED_GROUPS


def is_slowed_by_scans(sizes: Sizes) -> bool:
    """Whether its blocks spend longer on `group_sizes` than on their weights, and longer than a launch to sum them."""
    scanned, blocks = sizes.num_sizes or 0, sizes.busy_groups * ceil_div(sizes.n, _WIDEST_TILE)
    return scanned >= _SIZES_PER_DEPTH * sizes.k and blocks * scanned > _SIZES_PER_LAUNCH


def all_plans(sizes: Sizes, gpu: Gpu) -> list[StreamerPlan[StreamerVariant]]:
    """Every variant that takes these sizes, under each partition that is worth a try."""
    kind = sizes.recipe.name, sizes.transpose_w, ALIGNMENT if sizes.is_aligned or sizes.recipe == TF32 else 1
    plans = []
    for variant in (row for row in variants.STREAMER if (row.recipe, row.transpose_w, row.vector) == kind):
        plans += [StreamerPlan(variant, split) for split in ((1, 2, 3, 4, 6, 8) if gpu.has_clusters else (1,))]
        per_multiprocessor = sorted({1, _resident_blocks(sizes, variant, gpu)}) if variant.has_stream_k else []
        plans += [StreamerPlan(variant, stream_blocks=blocks * gpu.multiprocessors) for blocks in per_multiprocessor]
    return [dataclasses.replace(plan, format=sizes.w) for plan in plans]


def plan(sizes: Sizes, gpu: Gpu) -> StreamerPlan[StreamerVariant]:
    plans = [plan for plan in all_plans(sizes, gpu) if plan.variant != variants.ONE_WAVE]
    # A group that overflows its tile reads its weights again, and a router's busiest expert gets about thrice the mean.
    rows = min(sizes.mean_rows * (3 if sizes.is_ragged else 1), sizes.m)
    heights = sorted({plan.variant.tokens for plan in plans})
    tokens = next((height for height in heights if height >= rows), heights[-1])
    # A layer keeps to four launches wherever clusters can do stream-K's job.
    one_launch = sizes.is_ragged and gpu.has_clusters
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
_INSTRUCTIONS = {W8A16: (20, 4), W8A8: (10, 10), W4A16: (16, 4), W12A16: (14, 1), WIDENED_W4A8: (60, 4)}


def estimate(plan: StreamerPlan[StreamerVariant], sizes: Sizes, gpu: Gpu) -> float:
    """Returns about how long `plan` takes.

    Blocks run in waves, each as slow as memory, L2, issuing or latency makes it.
    """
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
    weight_bytes, token_bytes = sizes.w.bits / 8, sizes.recipe.x[0].bits / 8
    l2_bytes = depth * (weight_bytes * channels + token_bytes * rows / row_tiles)
    memory_bytes = weight_bytes * depth * channels / row_tiles * (_OUT_OF_STEP if plan.stream_blocks else 1)
    if not sizes.transpose_w and (sizes.gated or plan.split > 1 or plan.stream_blocks or blocks > gpu.multiprocessors):
        memory_bytes *= max(1, _SECTOR_BYTES / (variant.channels * weight_bytes / (1 + sizes.gated)))

    fixed, for_tokens = _INSTRUCTIONS.get(sizes.recipe, (0, 0))
    instructions = depth * channels / 256 * (fixed + for_tokens * math.ceil(rows / row_tiles / 8))

    def wave(blocks: int) -> float:
        sharing = ceil_div(blocks, gpu.multiprocessors)
        step = max(_LATENCY / (variant.stages - 1), sharing * l2_bytes / _L2_RATE)
        issue_rate = _ISSUE_RATE * min(1, math.sqrt(max(sharing, 1) * _warps(variant) / 8))
        step = max(step, sharing * instructions / issue_rate)
        alone = _BLOCK_START_AND_END * ceil_div(block_steps, steps) + _CLUSTER_SUM * (plan.split > 1)
        alone += _LARGE_CLUSTER * (sizes.is_quantized and plan.split > 2)
        together = blocks * block_steps * memory_bytes / (gpu.multiprocessors * _MEMORY_RATE)
        return alone + max(block_steps * step, together) if blocks else 0

    full_waves, rest = divmod(blocks, slots)
    return full_waves * wave(slots) + wave(rest) + _SECOND_LAUNCH * (plan.launches - 1)


def _warps(variant: StreamerVariant) -> int:
    return variant.channel_warps * variant.depth_warps


def _resident_blocks(sizes: Sizes, variant: StreamerVariant, gpu: Gpu) -> int:
    """Returns how many blocks a multiprocessor holds, by its shared memory and the kernel's bound on registers."""
    stages = min(variant.stages, ceil_div(sizes.k, variant.depth))
    weight_bytes, token_bytes = sizes.w.bits / 8, sizes.recipe.x[0].bits / 8
    weight_bytes += 5 / 32 * (sizes.w.bits == 4)  # Room for the scales of the shortest groups
    shared_bytes = stages * variant.depth * (weight_bytes * variant.channels + token_bytes * variant.tokens) + 2048
    quantized_warps = 8 if not gpu.has_wgmma else 12 if variant.has_stream_k else 16
    by_registers = (quantized_warps if sizes.is_quantized else 16) // _warps(variant)
    return min(int(gpu.shared_bytes // shared_bytes), by_registers)
