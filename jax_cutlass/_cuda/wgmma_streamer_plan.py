"""Decides which quantized products Hopper gives to the streamer's wgmma variants, and how they run there."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

from jax_cutlass._cuda import hopper_plan, streamer_plan
from jax_cutlass._cuda.gpu import Gpu
from jax_cutlass._cuda.sizes import Sizes
from jax_cutlass._formats.base import ceil_div

MAX_EQUAL_ROWS = 128
"""Up to this many rows in each of equal groups, these variants beat the large kernels."""

MAX_RAGGED_ROWS = {"fp8 both": 24, "int4": 48}
"""The same for the average of uneven groups, some of which need several tiles."""


class Variant(NamedTuple):
    """A row of the second table in cpp/kernels/streamer/variants.h, which explains the fields."""

    format: str
    tokens: int
    channels: int
    depth: int
    resident_blocks: int

    def __str__(self) -> str:
        return f"wgmma {self.format.split()[0]} {self.tokens}x{self.channels}x{self.depth}"


VARIANTS = (
    Variant("fp8 both", 16, 64, 128, 3),
    Variant("fp8 both", 32, 64, 128, 3),
    Variant("fp8 both", 64, 64, 128, 2),
    Variant("fp8 both", 128, 64, 128, 2),
    Variant("fp8 both", 128, 128, 128, 1),
    Variant("int4", 16, 64, 128, 4),
    Variant("int4", 16, 128, 256, 2),
    Variant("int4", 32, 64, 128, 4),
    Variant("int4", 64, 128, 128, 2),
    Variant("int4", 128, 128, 128, 1),
)


@dataclasses.dataclass(frozen=True)
class Plan:
    variant: Variant
    split: int = 1
    """Split-K: how many blocks of a cluster share each tile."""
    partials: ClassVar[None] = None
    launches: ClassVar[int] = 1

    @property
    def attributes(self) -> dict[str, int]:
        tile = {name: getattr(self.variant, name) for name in ("tokens", "channels", "depth")}
        return tile | {"transpose_w": True, "split": self.split, "wgmma": True}

    def __str__(self) -> str:
        return f"small-m streamer {self.variant}" + f", split-K over {self.split} blocks" * (self.split > 1)


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    return gpu.is_hopper and sizes.format in MAX_RAGGED_ROWS and streamer_plan.takes(sizes)


def suits(sizes: Sizes) -> bool:
    """Whether the groups are small, or the large kernels' tiles would leave half the card idle."""
    most_rows = MAX_RAGGED_ROWS[sizes.format] if sizes.is_ragged and sizes.groups > 1 else MAX_EQUAL_ROWS
    return sizes.mean_rows <= most_rows or hopper_plan.has_few_tiles(sizes)


def all_plans(sizes: Sizes) -> list[Plan]:
    return [Plan(variant, split) for variant in VARIANTS if variant.format == sizes.format for split in range(1, 9)]


def choose_plan(sizes: Sizes, gpu: Gpu) -> Plan:
    # Each further tile of a group reads its weights again, which costs more than `estimate` knows.
    fewest_tokens = 0 if sizes.is_ragged and sizes.groups > 1 else min(sizes.mean_rows, 64)
    plans = [plan for plan in all_plans(sizes) if plan.variant.tokens >= fewest_tokens]
    return min(plans, key=lambda plan: estimate(plan, sizes, gpu))


# Fitted to sweeps on Hopper, in microseconds. A step takes a block the first time if it has a multiprocessor to itself,
# and takes the second out of one that it shares.
_STEP_TIMES = dict(
    zip(
        VARIANTS,
        [
            *[(0.17, 0.10), (0.18, 0.105), (0.205, 0.17), (0.29, 0.26), (0.42, 0.42)],
            *[(0.295, 0.20), (0.76, 0.66), (0.335, 0.233), (0.50, 0.47), (0.68, 0.68)],
        ],
        strict=True,
    )
)
_MEMORY_RATE = 28_000  # Bytes for each multiprocessor
_PER_SUM, _CLUSTER_SUM, _PER_PEER = 1.1e-4, 0.3, 0.05
_NEXT_TILE, _NEXT_BLOCK = 0.2, 3.5
_MOST_PERSISTENT_SUMS = 4096
_CLUSTER_PACKING = 0.85  # Clusters of more than two blocks cannot use every multiprocessor.


def estimate(plan: Plan, sizes: Sizes, gpu: Gpu) -> float:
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
    alone, shared = _STEP_TIMES[variant]
    weight_bytes = sizes.groups * busy * sizes.k * sizes.n * (0.5 if sizes.format == "int4" else 1)
    multiplying = max(steps * max(waves * alone, sharing * shared), weight_bytes / gpu.multiprocessors / _MEMORY_RATE)

    sums = variant.tokens * variant.channels
    writing = sums * _PER_SUM * (1.5 if plan.split > 1 else 1) + (_CLUSTER_SUM + _PER_PEER * plan.split) * (
        plan.split > 1
    )
    persists = sums <= _MOST_PERSISTENT_SUMS and plan.split == 1
    return multiplying + waves * writing + (waves - 1) * (_NEXT_TILE if persists else _NEXT_BLOCK)
