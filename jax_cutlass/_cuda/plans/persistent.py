"""Plans for Hopper's large, persistent kernel."""

import dataclasses
import math

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_cutlass._core.op import MAX_AXIS
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import Plan, kind_of
from jax_cutlass._cuda.plans.sizes import ALIGNMENT, Sizes
from jax_cutlass._cuda.plans.tiles import equal_row_tiles, packed_row_tiles
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.format import FLOAT, INT4, Format
from jax_cutlass._formats.recipes import PLAIN_W8A8, TF32, W4A8, W4A16, W8A8, W12A16, W16A16, Recipe

TILE = 256
"""The side of the output tile that a cluster of two blocks computes."""

_FP8_TILE_ROWS, _EXACT_INT4_TILE_ROWS = 224, 192
_FEWEST_STEPS = 8
_LEAD = 2
_EARLY_ROWS, _EARLY_GATHERED_ROWS = 96, 768  # With more in a group, a lead gains as much.
# What adding up a split's sums costs. 16-bit steps are quicker, and a weight gradient must first divide its groups.
_STEPS_PER_LAUNCH, _STEPS_PER_16_BIT_SPLIT, _STEPS_PER_ROW_SPLIT = 16, 24, 40
_BUSY_ROWS = 384  # With fewer in a group, a product waits for memory.
_FLOPS_PER_WEIGHT = 480  # A multiprocessor does this many in FP8 in the time that it takes to quantize one weight.
_COLUMNS_FOR_COPY = 5000
_ROWS_FOR_PARTS, _PRODUCTS_PER_COPY = 48, 750
_SHARE_OF_CUBLAS = 0.9
_ROWS_PER_PASS = 1000  # Writing a float32 gradient and reading it again takes as long as multiplying so many rows.
_LAUNCH, _NIBBLE_STEP, _W4A8_STEP, _W4A8_ROW_STEP = 6, 0.62, 0.45, 0.0015  # Microseconds
_FULL_STEP, _LINE_BY_LINE, _PADDING = 0.57, 4, 10  # Microseconds too
_PANEL, _COPIED_ELEMENTS = 64, 600_000  # A stage's rows, and what a copy moves in a microsecond
_ROW_DOT_WARPS, _ROW_DOT_COLUMNS = 4, 128


@dataclasses.dataclass(frozen=True)
class PersistentPlan(Plan):
    wide: bool
    """Whether each block of a cluster takes half the tile's rows, rather than half its columns."""
    dynamic: bool
    """Whether clusters claim tiles from a counter, which evens out unequal tiles but must first be cleared."""
    recipe: Recipe = W16A16
    format: Format = FLOAT
    splits: int = 1
    unswapped: bool = False
    """Whether an FP8 product's rows take the M side of wgmma. The other main loops are swap-AB."""
    lead: int = 0
    """The steps by which one consumer ends a tile of 16-bit weights before the other, so that their epilogues hide."""
    early_release: bool = False
    """Whether a stage of 16-bit weights is freed before the next is waited for, which pays where loads come late."""

    family = "persistent"
    multiple = ALIGNMENT
    needs_activation = False

    @property
    def scratch(self) -> dict[str, ShapeDtypeStruct]:
        return {"counter": ShapeDtypeStruct((1,), jnp.int32)} if self.dynamic else {}

    @property
    def quantizes_output(self) -> bool:
        return self.unswapped

    @property
    def needs_rounded_gather(self) -> bool:
        return self.recipe == TF32

    def row_dot_parts(self, n: int) -> int:
        """The kernel leaves a partial row dot for each of the 4 warps, or lanes, that share 128 columns."""
        return _ROW_DOT_WARPS * ceil_div(n, _ROW_DOT_COLUMNS)

    @property
    def attributes(self) -> dict[str, int]:
        return {"wide": self.wide, "unswapped": self.unswapped, "lead": self.lead, "eager": self.early_release}

    def __str__(self) -> str:
        if self.recipe == W4A8:
            return f"sm90 wgmma {self.format.call_name} w4a8 tall"  # Its height depends on INT4's groups.
        if self.recipe.mma == "fp8":
            return f"sm90 wgmma fp8 {128 if self.unswapped else 112}x256x128"
        kind, depth = kind_of(self.recipe, self.format), 32 if self.recipe == TF32 else 64
        return f"sm90 wgmma {kind}{'128x256' if self.wide else '256x128'}x{depth}"


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    if sizes.is_fp4_in_float16 and (sizes.gathers or sizes.role != "linear"):  # Only its tall layout is compiled.
        return False
    if sizes.recipe == TF32:  # Its wgmma cannot transpose a weight gradient's factors.
        return gpu.has_wgmma and sizes.role in ("linear", "activated")
    is_compiled = sizes.recipe in (W16A16, W8A8, PLAIN_W8A8, W4A16, W12A16)
    is_compiled |= sizes.recipe == W4A8 and not sizes.is_fp4_in_float16
    return gpu.has_wgmma and is_compiled


def plan(sizes: Sizes, gpu: Gpu) -> PersistentPlan:
    if sizes.role == "weight gradient":
        tiles = sizes.groups * ceil_div(sizes.k, TILE) * ceil_div(sizes.n, TILE)
        splits = _count_splits(tiles, int(sizes.mean_rows) // 64, _STEPS_PER_ROW_SPLIT, gpu)
        # The operand that is gathered is the one that a cluster's blocks do not share.
        return PersistentPlan(wide=sizes.gathers, dynamic=tiles > _count_clusters(gpu), splits=splits, lead=_LEAD)
    # Gathered rows cannot be multicast, and a thread of a gated activation uses both halves.
    wide = sizes.gathers or sizes.role != "linear" or sizes.recipe in (TF32, W8A8, PLAIN_W8A8)
    wide &= sizes.recipe != W4A8  # Its rows are gathered as they are rounded.
    dynamic, scatters = _count_tiles(sizes, TILE) > _count_clusters(gpu), sizes.scatter_rows is not None
    splits = 1
    if sizes.role == "linear" and not (scatters or sizes.has_two_parts):
        rows, depth = (_FP8_TILE_ROWS, 128) if sizes.recipe.mma == "fp8" else (TILE, 8 * sizes.alignment)
        rows = TILE if sizes.recipe == W4A8 else rows
        cost = _STEPS_PER_LAUNCH if sizes.is_quantized else _STEPS_PER_16_BIT_SPLIT
        splits = _count_splits(_count_tiles(sizes, rows), ceil_div(sizes.k, depth), cost, gpu)
    is_plain = not (scatters or sizes.has_c or sizes.has_float32_out)
    unswapped = is_plain and splits == 1 and sizes.recipe == W8A8
    if sizes.is_quantized or sizes.recipe == TF32:
        return PersistentPlan(wide, dynamic, sizes.recipe, sizes.w, splits, unswapped)
    is_early = sizes.mean_rows <= (_EARLY_GATHERED_ROWS if sizes.gathers else _EARLY_ROWS)
    return PersistentPlan(wide, dynamic, splits=splits, lead=0 if is_early else _LEAD, early_release=is_early)


def gains_by_adding(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether equal groups, with an epilogue that adds or scales, beat cuBLAS and XLA's pass over a float32 result."""
    if not (takes(sizes, gpu) and sizes.is_aligned):
        return False
    is_gradient = sizes.role == "weight gradient"
    rows, depth = (sizes.k, sizes.mean_rows) if is_gradient else (sizes.mean_rows, sizes.k)
    tiles, clusters = sizes.groups * math.ceil(rows / TILE) * ceil_div(sizes.n, TILE), _count_clusters(gpu)
    busy_share = tiles / max(ceil_div(tiles, clusters) * clusters, 1)
    busy_share *= 1 if is_gradient else sizes.n / max(ceil_div(sizes.n, TILE) * TILE, 1)
    return 2 * tiles > clusters and _SHARE_OF_CUBLAS * busy_share * (depth + _ROWS_PER_PASS) > depth


def rows_to_skip(sizes: Sizes, widths: list[int], gpu: Gpu) -> int:
    """Returns how many unused rows to put before a weight gradient's groups. TMA loads its factors of these `widths`.

    It loads a group that ends within the first panel line by line, which can cost more than a padded copy.
    """
    if not (sizes.groups and 0 < sizes.mean_rows < _PANEL) or sizes.m + _PANEL > MAX_AXIS:
        return 0
    early_groups = min(sizes.busy_groups, _PANEL * sizes.busy_groups / sizes.groups / sizes.mean_rows)
    waves = early_groups * ceil_div(sizes.k, TILE) * ceil_div(sizes.n, TILE) / _count_clusters(gpu)
    copying = _PADDING + sizes.m * sum(widths) / _COPIED_ELEMENTS
    return _PANEL if waves * len(widths) * _LINE_BY_LINE > copying else 0


def microseconds_alone(sizes: Sizes, gpu: Gpu) -> float | None:
    """Returns about how long 16-bit tiles take if they are so few that three quarters of the clusters idle."""
    if 4 * _count_tiles(sizes, TILE) > _count_clusters(gpu):
        return None
    return _LAUNCH + ceil_div(sizes.k, 64) * _FULL_STEP * min(max(sizes.mean_rows / TILE, 0.6), 1)


def is_busy(rows: int, groups: int) -> bool:
    """Whether so many rows keep the tensor cores busy on any card. Symbolic sizes never do."""
    return isinstance(rows, int) and isinstance(groups, int) and rows >= _BUSY_ROWS * groups > 0


def reserved_clusters(sizes: Sizes, weights: int, gpu: Gpu) -> int:
    """Returns how many clusters a busy FP8 product leaves for quantizing so many weights, so both end together."""
    if not (gpu.has_pdl and weights):
        return 0
    clusters, work = _count_clusters(gpu), _FLOPS_PER_WEIGHT * weights
    return min(round(clusters * work / (work + 2 * sizes.m * sizes.k * sizes.n)), clusters // 5)


def prefers_copied_rows(rows: int, columns: int, groups: int, gpu: Gpu) -> bool:
    """Whether weight gradients gain more from a copy of their gathered factor than it costs.

    A gather slows them by 8%, so this depends on the `columns` of the other factor.
    """
    return gpu.has_wgmma and columns >= _COLUMNS_FOR_COPY and is_busy(rows, groups)


def prefers_bfloat16_parts(sizes: Sizes, elements: int, gpu: Gpu) -> bool:
    """Whether a float32 weight gradient is faster as three 16-bit ones here than in TF32 on the tiled kernels.

    Its factors, which have so many `elements`, must be copied for that.
    """
    products = sizes.mean_rows * sizes.groups * sizes.k * sizes.n
    return gpu.has_wgmma and sizes.mean_rows >= _ROWS_FOR_PARTS and products > _PRODUCTS_PER_COPY * elements


def has_few_tiles(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether half the clusters would have none."""
    return 2 * _count_tiles(sizes, TILE) <= _count_clusters(gpu)


def w4a16_microseconds(sizes: Sizes, gpu: Gpu) -> float:
    """Returns about how long equal groups of 4-bit weights take. Dequantizing leaves a short tile little quicker."""
    tiles = equal_row_tiles(sizes, TILE) * ceil_div(sizes.n, TILE)
    step = _NIBBLE_STEP * min(max(sizes.mean_rows / TILE, 0.8), 1)
    return _LAUNCH + ceil_div(tiles, _count_clusters(gpu)) * ceil_div(sizes.k, 64) * step


def exact_w4a8_microseconds(sizes: Sizes, gpu: Gpu) -> float:
    """Returns the same for W4A8 on weights that it keeps exact."""
    row_tiles = equal_row_tiles(sizes, _EXACT_INT4_TILE_ROWS if sizes.w == INT4 else TILE)
    step = _W4A8_STEP + _W4A8_ROW_STEP * sizes.mean_rows * sizes.groups / row_tiles
    waves = ceil_div(row_tiles * ceil_div(sizes.n, TILE), _count_clusters(gpu))
    return _LAUNCH + waves * ceil_div(sizes.k, 128) * step


def _count_clusters(gpu: Gpu) -> int:
    return gpu.multiprocessors // 2


def _count_tiles(sizes: Sizes, rows: int) -> int:
    return packed_row_tiles(sizes, rows) * ceil_div(sizes.n, TILE)


def _count_splits(tiles: int, steps: int, cost: int, gpu: Gpu) -> int:
    """Splits k where too few tiles would leave most of the card idle, if that saves more steps than its `cost`."""
    splits = max(1, min(_count_clusters(gpu) // max(tiles, 1), steps // _FEWEST_STEPS))
    return splits if steps - steps // splits >= cost else 1
