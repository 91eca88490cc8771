"""Chooses a family. Their cost models share no unit, so these are the measured crossovers between them."""

from collections.abc import Iterator

from jax_cutlass._cuda.plans import persistent, streamer, tiled, wgmma_streamer
from jax_cutlass._cuda.plans.gpu import Gpu, forced_family
from jax_cutlass._cuda.plans.plan import Family, Plan
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats import FP8

MAX_DENSE_ROWS = 16
"""Up to this many rows, the streamer beats XLA at a plain dense product."""

MAX_MEAN_ROWS = 32
"""Up to this many rows in the average group, it beats the large kernels."""

MAX_EQUAL_ROWS = 128
"""Its wgmma variants do up to this many rows in each of equal groups."""

MAX_RAGGED_ROWS = {8: 24, 4: 48}
"""The same for the average of uneven groups, some of which need several tiles, by the bits of a weight."""

MAX_SEARCH = 2**23
"""The streamer compares each row of a unique scatter's result with each index. Past this many, it loses."""

MAX_TINY_ROWS = 64
"""With more groups than the streamer takes, and up to this many rows in the average one, the groups are tiny."""


def choose_plan(sizes: Sizes, gpu: Gpu) -> Plan:
    if sizes.w == FP8 and gpu.runs_hopper_code and sizes.mean_rows > MAX_MEAN_ROWS:
        sizes = sizes._replace(x=FP8)  # With so many rows, x is worth quantizing.
    return next(family for family in _in_order(sizes, gpu) if family.takes(sizes, gpu)).plan(sizes, gpu)


def beats_xla(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether a product of equal groups, which XLA has a dense or batched dot for, is faster here."""
    if gpu.outruns_mma_sync:
        return False
    if sizes.groups != 1 or sizes.is_quantized:
        return True
    return streamer.takes(sizes, gpu) and sizes.is_aligned and sizes.m <= MAX_DENSE_ROWS


def _in_order(sizes: Sizes, gpu: Gpu) -> Iterator[Family]:
    """The families that suit these sizes, best first."""
    if not forced_family.value:
        if sizes.has_unique_scatter and sizes.m * (sizes.scatter_rows or 0) > MAX_SEARCH:
            pass
        elif wgmma_streamer.takes(sizes, gpu):
            most_rows = MAX_RAGGED_ROWS[sizes.w.bits] if sizes.is_ragged and sizes.groups > 1 else MAX_EQUAL_ROWS
            if sizes.mean_rows <= most_rows or persistent.has_few_tiles(sizes):
                yield wgmma_streamer
        elif sizes.mean_rows <= MAX_MEAN_ROWS or _leaves_tiles_few(sizes, gpu):
            yield streamer
        if _is_irregular(sizes):
            yield tiled
    yield persistent
    yield tiled


def _leaves_tiles_few(sizes: Sizes, gpu: Gpu) -> bool:
    return sizes.is_quantized and not persistent.takes(sizes, gpu) and not tiled.fills(sizes, gpu)


def _is_irregular(sizes: Sizes) -> bool:
    """Whether the groups are tiny, or TMA would need padded copies that are not worth making."""
    if sizes.is_quantized:
        return False
    is_tiny = (sizes.num_sizes or sizes.groups) > streamer.MAX_SCANNED_GROUPS and sizes.mean_rows <= MAX_TINY_ROWS
    return is_tiny or not (sizes._replace(transpose_w=False).is_aligned or tiled.is_worth_padding(sizes))
