"""Decides which products Hopper leaves to the tiled kernels, and chooses their tile, from static shapes alone."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_cutlass._cuda.gpu import Gpu
from jax_cutlass._cuda.operands import ALIGNMENT
from jax_cutlass._cuda.sizes import Sizes
from jax_cutlass._cuda.streamer_plan import MAX_SCANNED_GROUPS
from jax_cutlass._formats.base import ceil_div

MAX_TINY_ROWS = 64
"""With more groups than the streamer takes, and up to this many rows in the average one, the groups are tiny."""

# Narrow loads take several times as long as wide ones. Past both of these, a padded copy costs far less.
MAX_NARROW_ROWS, MAX_NARROW_SIDE = 512, 256
NEGLIGIBLE_COPY = 1 / 8  # Of what the product reads and writes

_LOAD_COST = 64  # What loading one row of a stage costs, in multiplications of one of its elements


class Variant(NamedTuple):
    """A row of the table in cpp/kernels/tiled/variants.cuh, as far as a plan needs it."""

    tokens: int
    channels: int
    depth: int
    vector: int


VARIANTS = (
    Variant(16, 64, 16, 8),
    Variant(32, 64, 16, 8),
    Variant(64, 64, 32, 8),
    Variant(128, 128, 32, 8),
    Variant(128, 256, 32, 8),
    Variant(16, 64, 16, 1),
    Variant(64, 64, 32, 1),
)
QUANTIZED_VARIANT = Variant(128, 128, 128, 8)


@dataclasses.dataclass(frozen=True)
class Plan:
    variant: Variant
    num_sizes: int
    format: str = ""
    """Nothing for 16 bits, or else "int4", "fp8" or "widened fp8"."""
    multiple: int = 1
    """What rows are padded to a multiple of."""
    on_hopper: bool = False
    splits: ClassVar[int] = 1

    @property
    def scratch(self) -> dict[str, ShapeDtypeStruct]:
        return {"edges": ShapeDtypeStruct((2, self.num_sizes + 2), jnp.int32)}

    def row_dot_parts(self, n: int) -> int:
        return ceil_div(n, self.variant.channels)

    @property
    def attributes(self) -> dict[str, int]:
        tile = {name: getattr(self.variant, name) for name in ("tokens", "channels", "vector")}
        return tile | {"native_fp8": self.format == "fp8", "on_hopper": self.on_hopper}

    def __str__(self) -> str:
        name = " ".join(filter(None, ["tiled mma.sync", self.format, "x".join(map(str, self.variant[:3]))]))
        return name + f", narrow loads for sizes that are not multiples of {ALIGNMENT}" * (self.variant.vector == 1)


def suits_on_hopper(sizes: Sizes) -> bool:
    """Whether the groups are tiny, or TMA would need padded copies that are not worth making."""
    if sizes.is_quantized:
        return False
    is_tiny = (sizes.num_sizes or sizes.groups) > MAX_SCANNED_GROUPS and sizes.mean_rows <= MAX_TINY_ROWS
    return is_tiny or not (sizes._replace(format="kn").is_aligned or _is_worth_padding(sizes))


def fills(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether a quantized product has tiles for enough of the card. These kernels do not split k."""
    tiles = _row_tiles(sizes, QUANTIZED_VARIANT.tokens) * ceil_div(sizes.n, QUANTIZED_VARIANT.channels)
    return 3 * tiles > gpu.multiprocessors


def plan_product(sizes: Sizes, gpu: Gpu) -> Plan:
    if sizes.is_quantized:
        format = "int4" if sizes.format == "int4" else "fp8" if gpu.has_fp8 else "widened fp8"
        return Plan(QUANTIZED_VARIANT, _num_sizes(sizes), format)
    return _fastest(sizes, gpu, lambda tokens: _row_tiles(sizes, tokens), sizes.k)


def plan_weight_gradient(sizes: Sizes, gpu: Gpu) -> Plan:
    return _fastest(sizes, gpu, lambda tokens: sizes.groups * ceil_div(sizes.k, tokens), round(sizes.mean_rows))


def _fastest(sizes: Sizes, gpu: Gpu, row_tiles: Callable[[int], int], depth: int) -> Plan:
    """The variant that gives a multiprocessor the least to multiply and load."""

    def cost(variant: Variant) -> int:
        tiles = row_tiles(variant.tokens) * ceil_div(sizes.n, variant.channels)
        per_element_of_k = variant.tokens * variant.channels + _LOAD_COST * (variant.tokens + variant.channels)
        return ceil_div(tiles, gpu.multiprocessors) * ceil_div(depth, variant.depth) * variant.depth * per_element_of_k

    pads = not sizes.is_aligned and _is_worth_padding(sizes)
    vector = ALIGNMENT if sizes.is_aligned or pads else 1
    variant = min((variant for variant in VARIANTS if variant.vector == vector), key=cost)
    return Plan(variant, _num_sizes(sizes), multiple=ALIGNMENT if pads else 1, on_hopper=gpu.is_hopper)


def _is_worth_padding(sizes: Sizes) -> bool:
    """Narrow loads slow down both factors, and a block takes a weight gradient's rows one stage after another."""
    x, w, out = sizes.m * sizes.k, sizes.groups * sizes.k * sizes.n, sizes.m * sizes.n
    copied = w + x * bool(sizes.k % ALIGNMENT) + out * bool(sizes.n // (1 + sizes.gated) % ALIGNMENT)
    is_large = sizes.mean_rows > MAX_NARROW_ROWS and (sizes.is_gradient or min(sizes.k, sizes.n) > MAX_NARROW_SIDE)
    return is_large or copied < NEGLIGIBLE_COPY * (x + w + out)


def _num_sizes(sizes: Sizes) -> int:
    return sizes.groups if sizes.num_sizes is None else sizes.num_sizes


def _row_tiles(sizes: Sizes, tokens: int) -> int:
    """About how many there are. A ragged group's last is half empty."""
    if not sizes.is_ragged:
        return sizes.groups * ceil_div(round(sizes.mean_rows), tokens)
    return round(sizes.groups * max(min(sizes.mean_rows, 1), sizes.mean_rows / tokens + 0.5 * min(sizes.mean_rows, 1)))
