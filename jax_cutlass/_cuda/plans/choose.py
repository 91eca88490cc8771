"""Chooses a recipe and a family. The families' cost models share no unit, so measured crossovers decide."""

from collections.abc import Iterator, Sequence

from jax_cutlass._cuda.plans import (
    invariant,
    last_columns,
    one_wave,
    persistent,
    shallow,
    streamer,
    tiled,
    wgmma_streamer,
)
from jax_cutlass._cuda.plans.gpu import Gpu, forced_family
from jax_cutlass._cuda.plans.plan import Family, Plan
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.recipes import TF32, W4A8, W4A16, W8A8, W8A16, W12A16, W16A16, Recipe

MAX_MEAN_ROWS = 32
"""Up to this many rows in the average group, the streamer beats the large kernels."""

MAX_EQUAL_ROWS = 128
"""Its wgmma variants do up to this many rows in each of equal groups."""

MAX_UNEVEN_ROWS = {TF32: 16, W16A16: 16, W8A8: 32, W4A16: 100, W12A16: 48, W4A8: 72}
"""On Hopper it does up to this many in the average of uneven groups, by recipe.

A group that turns out large reads its weights once for each tile, so in 16 bits a tie goes to the persistent kernel.
"""

MAX_FUSED_ROWS = {TF32: 16, W16A16: 16, W8A8: 48, W4A16: 512, W12A16: 160, W4A8: 72}
"""These hold instead with a gather or an activation, which slow the persistent kernel more than the streamer."""

MAX_EXACT_ROWS, MAX_EXACT_BYTES = 4, 2**23
"""Within both, uneven FP8 groups meet a 16-bit x. Past either, wgmma gains more than quantizing x costs.

The second also holds for one group that has a size, such as a device's only expert.
"""

MAX_SEARCH = 2**23
"""The streamer compares each row of a unique scatter's result with each index. Past this many, it loses."""

_FEWEST_FP8_ROWS = 4
"""From this many rows in the average of uneven groups, exact INT4 streams faster in FP8 than in 16 bits."""

_SPLIT_K, _SPLIT_N = 8192, 4096
"""From these sizes on, W4A8's persistent kernel fills the card by splitting k, and gains more than that costs."""

_STREAMED_SHARE = 0.4
"""The streamer's estimate is about this share of its time where groups have several tiles."""

MAX_TINY_ROWS = 64
"""With more groups than the streamer takes, and up to this many rows in the average one, the groups are tiny."""


def choose_plan(candidates: Sequence[Sizes], gpu: Gpu) -> Plan:
    """Plans a product, given its sizes under each of the recipes that it permits."""
    if any(sizes.recipe == W8A16 and not (gpu.has_wgmma and _is_worth_quantizing_x(sizes)) for sizes in candidates):
        candidates = sorted(candidates, key=lambda sizes: sizes.recipe != W8A16)
    if (
        _keeps_weights(candidates)
        and not forced_family.value
        and _streams_in_16_bits(candidates[0], candidates[1], gpu)
    ):
        candidates = candidates[1:]
    families = ((family, sizes) for sizes in candidates for family in _in_order(sizes, gpu))
    family, sizes = next((family, sizes) for family, sizes in families if family.takes(sizes, gpu))
    return last_columns.improved(family.plan(sizes, gpu), sizes, gpu)


def choose_invariant_plan(candidates: Sequence[Sizes], terms: invariant.Terms, gpu: Gpu) -> Plan:
    """Plans a product under `batch_invariant`, with the first recipe that the card can run at every size."""
    candidates = candidates[1:] if _keeps_weights(candidates) else candidates
    sizes = next(sizes for sizes in candidates if persistent.takes(sizes, gpu) or tiled.takes(sizes, gpu))
    if sizes.is_fp4_in_float16:  # Where wgmma starts to scale its sums depends on the tile.
        gpu = gpu._replace(has_wgmma=False)
    return invariant.first_plan(_in_order(sizes, gpu), sizes, terms, gpu)


def always_quantizes_x(recipes: Sequence[Recipe], rows: int, groups: int) -> bool:
    """Whether `choose_plan` would quantize so many rows on every card, whatever the product's other sizes."""
    return recipes[0].x_block is not None and (len(recipes) == 1 or rows > MAX_MEAN_ROWS * groups)


def _keeps_weights(candidates: Sequence[Sizes]) -> bool:
    """Whether this is W4A8 on exact weights, which W4A16 can multiply by the rounded rows too."""
    return [sizes.recipe for sizes in candidates] == [W4A8, W4A16]


def _streams_in_16_bits(sizes: Sizes, widened: Sizes, gpu: Gpu) -> bool:
    """Whether W4A16 is faster on the rounded rows, as it is for few, since it has more tile shapes."""
    if sizes.is_uneven and sizes.mean_rows >= _FEWEST_FP8_ROWS and wgmma_streamer.takes(sizes, gpu):
        return False
    if _outruns_persistent(sizes, gpu, MAX_EQUAL_ROWS):
        return True
    return (
        _has_midsize_groups(sizes)
        and not _splits_well(sizes, gpu)
        and wgmma_streamer.takes(widened, gpu)
        and _streaming_time(widened, gpu) < persistent.exact_w4a8_microseconds(sizes, gpu)
    )


def _in_order(sizes: Sizes, gpu: Gpu) -> Iterator[Family]:
    """Returns the families that suit these sizes, best first."""
    if not forced_family.value:
        yield shallow
        if not (sizes.has_unique_scatter and sizes.m * (sizes.scatter_rows or 0) > MAX_SEARCH):
            yield from _streamers(sizes, gpu)
        if _is_irregular(sizes):
            yield tiled
    yield persistent
    yield tiled


def _streamers(sizes: Sizes, gpu: Gpu) -> Iterator[Family]:
    if wgmma_streamer.takes(sizes, gpu):
        yield one_wave
        is_alone = not persistent.takes(sizes, gpu)
        if is_alone or _outruns_persistent(sizes, gpu, MAX_EQUAL_ROWS) or _fills_the_card_better(sizes, gpu):
            yield wgmma_streamer
    elif sizes.mean_rows <= MAX_MEAN_ROWS:
        ties = not sizes.is_quantized and sizes.is_aligned and persistent.takes(sizes, gpu)
        if not ties or _outruns_persistent(sizes, gpu, MAX_MEAN_ROWS):
            yield tiled if not sizes.is_quantized and streamer.is_slowed_by_scans(sizes) else streamer
    elif _leaves_tiles_few(sizes, gpu) or _shares_a_long_k(sizes, gpu):
        yield streamer


def _outruns_persistent(sizes: Sizes, gpu: Gpu, most_equal_rows: int) -> bool:
    by_recipe = MAX_FUSED_ROWS if sizes.gathers or sizes.role == "activated" else MAX_UNEVEN_ROWS
    most_rows = by_recipe[sizes.recipe] if sizes.is_uneven else most_equal_rows
    return sizes.mean_rows <= most_rows or (persistent.has_few_tiles(sizes, gpu) and not _splits_well(sizes, gpu))


def _splits_well(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether W4A8's few tall tiles are quicker over parts of k than the streamer's many short ones."""
    is_plain = sizes.role == "linear" and not sizes.is_uneven and sizes.scatter_rows is None
    is_large = sizes.k >= _SPLIT_K and sizes.n >= _SPLIT_N
    return sizes.recipe == W4A8 and is_plain and is_large and persistent.has_few_tiles(sizes, gpu)


def _fills_the_card_better(sizes: Sizes, gpu: Gpu) -> bool:
    """Against equal groups of 4-bit weights the two multiply about as fast, so the tiles' fit to the card decides."""
    return (
        sizes.recipe == W4A16
        and _has_midsize_groups(sizes)
        and _streaming_time(sizes, gpu) < 0.95 * persistent.w4a16_microseconds(sizes, gpu)
    )


def _has_midsize_groups(sizes: Sizes) -> bool:
    return not sizes.is_uneven and sizes.mean_rows <= MAX_FUSED_ROWS[W4A16]


def _streaming_time(sizes: Sizes, gpu: Gpu) -> float:
    return wgmma_streamer.microseconds(wgmma_streamer.plan(sizes, gpu), sizes, gpu)


def _is_worth_quantizing_x(sizes: Sizes) -> bool:
    most_rows = MAX_EXACT_ROWS if sizes.is_uneven else MAX_MEAN_ROWS
    return sizes.mean_rows > most_rows or (sizes.is_ragged and sizes.weight_bytes_read > MAX_EXACT_BYTES)


def _leaves_tiles_few(sizes: Sizes, gpu: Gpu) -> bool:
    return sizes.is_quantized and not persistent.takes(sizes, gpu) and not tiled.fills(sizes, gpu)


def _shares_a_long_k(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether the streamer gains by splitting k, which the persistent kernel cannot do before an activation."""
    if sizes.recipe != W16A16 or sizes.role != "activated" or not (gpu.has_wgmma and streamer.takes(sizes, gpu)):
        return False
    alone = persistent.microseconds_alone(sizes, gpu)
    return alone is not None and streamer.estimate(streamer.plan(sizes, gpu), sizes, gpu) < _STREAMED_SHARE * alone


def _is_irregular(sizes: Sizes) -> bool:
    """Whether the groups are tiny or nearly all empty, or TMA would need padded copies that are not worth making."""
    if sizes.is_quantized:
        return tiled.gains_by_searching(sizes)
    is_tiny = (sizes.num_sizes or sizes.groups) > streamer.MAX_SCANNED_GROUPS and sizes.mean_rows <= MAX_TINY_ROWS
    if sizes.recipe == TF32:  # The tiled kernels would pad it too.
        return is_tiny
    return is_tiny or not (sizes._replace(transpose_w=False).is_aligned or tiled.is_worth_padding(sizes))
