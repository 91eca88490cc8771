"""Chooses how a grouped kernel runs, from static shapes alone."""

import dataclasses

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_cutlass._formats.base import ceil_div

TILE = 256
"""The side of the output tile that a cluster of two blocks computes."""

_FEW_TILES = 66  # One for each cluster of an H100.
_FP8_TILE_ROWS = 224
_FEWEST_STEPS = 8
_STEPS_PER_LAUNCH = 16  # What adding up a split's sums costs


@dataclasses.dataclass(frozen=True)
class Plan:
    wide: bool
    """Whether each block of a cluster takes half the tile's rows, rather than half its columns."""
    dynamic: bool
    """Whether clusters claim tiles from a counter, which evens out unequal tiles but must first be cleared."""
    format: str | None = None
    """That of quantized weights, as `format_of` names it."""

    @property
    def counter(self) -> ShapeDtypeStruct | None:
        return ShapeDtypeStruct((1,), jnp.int32) if self.dynamic else None

    @property
    def attributes(self) -> dict[str, int]:
        return {"wide": self.wide}

    def __str__(self) -> str:
        if self.format in ("fp8 both", "plain fp8"):
            return "sm90 wgmma fp8 112x256x128"
        return f"sm90 wgmma {'int4 ' if self.format else ''}{'128x256' if self.wide else '256x128'}x64"


def plan_product(m: int, n: int, num_groups: int, *, wide: bool, format: str | None = None) -> Plan:
    """A gather and a gated activation need `wide`: gathered rows cannot be multicast, and a thread uses both halves."""
    row_tiles = max(ceil_div(m, TILE), min(num_groups, m))
    return Plan(wide or "fp8" in (format or ""), dynamic=row_tiles * ceil_div(n, TILE) > _FEW_TILES, format=format)


def count_splits(m: int, k: int, n: int, num_groups: int, format: str | None) -> int:
    """Among how many tiles to share k, where too few would leave most of the card idle. XLA adds up their sums.

    A 16-bit product is never split, so that it needs no temporary memory.
    """
    if format is None:
        return 1
    rows, depth = (TILE, 64) if format == "int4" else (_FP8_TILE_ROWS, 128)
    tiles, steps = max(ceil_div(m, rows), min(num_groups, m)) * ceil_div(n, TILE), ceil_div(k, depth)
    splits = max(1, min(_FEW_TILES // max(tiles, 1), steps // _FEWEST_STEPS))
    return splits if steps - steps // splits >= _STEPS_PER_LAUNCH else 1


def plan_weight_gradient(k: int, n: int, num_groups: int, *, gathers_a: bool) -> Plan:
    """The operand that is gathered is the one that a cluster's blocks do not share."""
    return Plan(wide=gathers_a, dynamic=num_groups * ceil_div(k, TILE) * ceil_div(n, TILE) > _FEW_TILES)
