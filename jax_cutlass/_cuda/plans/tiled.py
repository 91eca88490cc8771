"""Plans for the tiled kernels, which run on every card and take any groups and any row length."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_cutlass._cuda.plans import variants
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import NARROW_LOADS, Plan, kind_of
from jax_cutlass._cuda.plans.sizes import ALIGNMENT, Sizes
from jax_cutlass._cuda.plans.tiles import padded_row_tiles
from jax_cutlass._cuda.plans.variants import TiledVariant
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.format import FLOAT, Format
from jax_cutlass._formats.recipes import TF32, W4A16, W8A8, W12A16, W16A16, WIDENED_W4A8, Recipe

# Narrow loads take several times as long as wide ones. Past both of these, a padded copy costs far less.
MAX_NARROW_ROWS, MAX_NARROW_SIDE = 48, 256
NEGLIGIBLE_COPY = 1 / 8  # Of what the product reads and writes

_TINY_TOKENS = 32  # Tiles up to this tall lack the epilogues of a layer whose weights are [n, k].
# The persistent kernel scans so many sizes while these kernels start, and while they multiply 128 x 128 weights.
_SIZES_PER_LAUNCHES, _SIZES_PER_STEP = 1024, 1.2
_LOAD_COST = 64  # What loading one row of a stage costs, in multiplications of one of its elements


@dataclasses.dataclass(frozen=True)
class TiledPlan(Plan):
    variant: TiledVariant
    num_sizes: int
    recipe: Recipe = W16A16
    format: Format = FLOAT
    widens: bool = False
    """Whether FP8 factors are widened in registers, for a card with no FP8 tensor cores."""
    multiple: int = 1
    on_hopper: bool = False

    family = "tiled"

    @property
    def scratch(self) -> dict[str, ShapeDtypeStruct]:
        return edges_scratch(self.num_sizes)

    def row_dot_parts(self, n: int) -> int:
        return ceil_div(n, self.variant.channels)

    @property
    def attributes(self) -> dict[str, int]:
        tile = {name: getattr(self.variant, name) for name in ("tokens", "channels", "vector")}
        return tile | {"native_fp8": self.recipe.mma == "fp8" and not self.widens, "on_hopper": self.on_hopper}

    def __str__(self) -> str:
        kind = "widened " * self.widens + kind_of(self.recipe, self.format)
        name = f"tiled mma.sync {kind}{'x'.join(map(str, self.variant[:3]))}"
        return name + f", {NARROW_LOADS}" * (self.variant.vector == 1)


def edges_scratch(num_sizes: int) -> dict[str, ShapeDtypeStruct]:
    return {"edges": ShapeDtypeStruct((2, num_sizes + 2), jnp.int32)}


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    return sizes.recipe in (TF32, W16A16, W8A8, W4A16, W12A16, WIDENED_W4A8)


def plan(sizes: Sizes, gpu: Gpu) -> TiledPlan:
    if sizes.role == "weight gradient":
        return _fastest(sizes, gpu, lambda tokens: sizes.groups * ceil_div(sizes.k, tokens), round(sizes.mean_rows))
    if sizes.is_quantized:
        widens = sizes.recipe.mma == "fp8" and not gpu.has_fp8
        return TiledPlan(_quantized_variant(sizes), _num_sizes(sizes), sizes.recipe, sizes.w, widens)
    return _fastest(sizes, gpu, lambda tokens: padded_row_tiles(sizes, tokens), sizes.k)


def fills(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether a quantized product has tiles for enough of the card. These kernels do not split k."""
    variant = _quantized_variant(sizes)
    return 3 * padded_row_tiles(sizes, variant.tokens) * ceil_div(sizes.n, variant.channels) > gpu.multiprocessors


def gains_by_searching(sizes: Sizes) -> bool:
    """Whether so many quantized groups have so few rows that the persistent kernel would mostly scan their sizes."""
    steps = sizes.busy_groups * ceil_div(sizes.n, 128) * ceil_div(sizes.k, 128)
    return sizes.mean_rows < 1 and _SIZES_PER_LAUNCHES + _SIZES_PER_STEP * steps < (sizes.num_sizes or 0)


def _quantized_variant(sizes: Sizes) -> TiledVariant:
    return next(row for row in variants.TILED if row.is_quantized and row.is_compressed == (sizes.recipe == W12A16))


def _fastest(sizes: Sizes, gpu: Gpu, row_tiles: Callable[[int], int], depth: int) -> TiledPlan:
    """Returns the variant that gives a multiprocessor the least to multiply and load."""

    def cost(variant: TiledVariant) -> int:
        tiles = row_tiles(variant.tokens) * ceil_div(sizes.n, variant.channels)
        per_element_of_k = variant.tokens * variant.channels + _LOAD_COST * (variant.tokens + variant.channels)
        return ceil_div(tiles, gpu.multiprocessors) * ceil_div(depth, variant.depth) * variant.depth * per_element_of_k

    is_tf32 = sizes.recipe == TF32  # It has no variant with narrow loads.
    pads = not sizes.is_aligned and (is_tf32 or is_worth_padding(sizes))
    vector = ALIGNMENT if sizes.is_aligned or pads else 1
    fitting = [row for row in variants.TILED if (row.vector, row.is_quantized, row.is_tf32) == (vector, False, is_tf32)]
    if sizes.role == ("activated" if sizes.transpose_w else "derivative"):
        fitting = [variant for variant in fitting if variant.tokens > _TINY_TOKENS]
    variant = min(fitting, key=cost)
    multiple = sizes.alignment if pads else 1
    return TiledPlan(variant, _num_sizes(sizes), sizes.recipe, multiple=multiple, on_hopper=gpu.has_wgmma)


def is_worth_padding(sizes: Sizes) -> bool:
    """Narrow loads slow down both factors, and a block takes a weight gradient's rows one stage after another."""
    x, w, out = sizes.m * sizes.k, sizes.groups * sizes.k * sizes.n, sizes.m * sizes.n
    copied = w + x * bool(sizes.k % ALIGNMENT) + out * bool(sizes.n // (1 + sizes.gated) % ALIGNMENT)
    is_wide = sizes.role == "weight gradient" or min(sizes.k, sizes.n) > MAX_NARROW_SIDE
    return (sizes.mean_rows > MAX_NARROW_ROWS and is_wide) or copied < NEGLIGIBLE_COPY * (x + w + out)


def _num_sizes(sizes: Sizes) -> int:
    return sizes.groups if sizes.num_sizes is None else sizes.num_sizes
