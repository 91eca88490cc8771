"""Chooses how Hopper's large kernels run, from static shapes alone."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_cutlass._cuda.operands import ALIGNMENT
from jax_cutlass._cuda.sizes import Sizes
from jax_cutlass._formats.base import ceil_div

TILE = 256
"""The side of the output tile that a cluster of two blocks computes."""

_FEW_TILES = 66  # One for each cluster of an H100.
_FP8_TILE_ROWS = 224
_FEWEST_STEPS = 8
_STEPS_PER_LAUNCH = 16  # What adding up a split's sums costs
_ROW_DOT_WARPS, _ROW_DOT_COLUMNS = 4, 128


@dataclasses.dataclass(frozen=True)
class Plan:
    wide: bool
    """Whether each block of a cluster takes half the tile's rows, rather than half its columns."""
    dynamic: bool
    """Whether clusters claim tiles from a counter, which evens out unequal tiles but must first be cleared."""
    format: str | None = None
    """That of quantized weights, as `format_of` names it."""
    splits: int = 1
    """Among how many tiles a plain product may share k. XLA adds up their sums."""
    unswapped: bool = False
    """Whether an FP8 product's rows take the M side of wgmma."""
    multiple: ClassVar[int] = ALIGNMENT

    @property
    def scratch(self) -> dict[str, ShapeDtypeStruct]:
        return {"counter": ShapeDtypeStruct((1,), jnp.int32)} if self.dynamic else {}

    def row_dot_parts(self, n: int) -> int:
        """The kernel leaves a partial row dot for each of the 4 warps that share 128 columns."""
        return _ROW_DOT_WARPS * ceil_div(n, _ROW_DOT_COLUMNS)

    @property
    def attributes(self) -> dict[str, int]:
        return {"wide": self.wide, "unswapped": self.unswapped}

    def __str__(self) -> str:
        if self.format in ("fp8", "fp8 both", "plain fp8"):
            return f"sm90 wgmma fp8 {128 if self.unswapped else 112}x256x128"
        return f"sm90 wgmma {'int4 ' if self.format else ''}{'128x256' if self.wide else '256x128'}x64"


def plan_product(sizes: Sizes, *, wide: bool, may_unswap: bool, may_split: bool) -> Plan:
    """A gather and a gated activation need `wide`: gathered rows cannot be multicast, and a thread uses both halves."""
    dynamic = _count_tiles(sizes, TILE) > _FEW_TILES
    if not sizes.is_quantized:  # It is never split, so that it needs no temporary memory.
        return Plan(wide, dynamic)
    splits = _count_splits(sizes) if may_split else 1
    unswapped = may_unswap and splits == 1 and sizes.format in ("fp8", "fp8 both")
    return Plan(wide or "fp8" in sizes.format, dynamic, sizes.format, splits, unswapped)


def has_few_tiles(sizes: Sizes) -> bool:
    """Whether half the clusters would have none."""
    return 2 * _count_tiles(sizes, TILE) <= _FEW_TILES


def _count_tiles(sizes: Sizes, rows: int) -> int:
    return max(ceil_div(sizes.m, rows), min(sizes.groups, sizes.m)) * ceil_div(sizes.n, TILE)


def _count_splits(sizes: Sizes) -> int:
    """More than one where too few tiles would leave most of the card idle."""
    rows, depth = (TILE, 64) if sizes.format == "int4" else (_FP8_TILE_ROWS, 128)
    tiles, steps = _count_tiles(sizes, rows), ceil_div(sizes.k, depth)
    splits = max(1, min(_FEW_TILES // max(tiles, 1), steps // _FEWEST_STEPS))
    return splits if steps - steps // splits >= _STEPS_PER_LAUNCH else 1


def plan_weight_gradient(sizes: Sizes, *, gathers_a: bool) -> Plan:
    """The operand that is gathered is the one that a cluster's blocks do not share."""
    return Plan(wide=gathers_a, dynamic=sizes.groups * ceil_div(sizes.k, TILE) * ceil_div(sizes.n, TILE) > _FEW_TILES)
