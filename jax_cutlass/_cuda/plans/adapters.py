"""Chooses how a layer's adapters run."""

from jax_cutlass._cuda.plans import persistent
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.recipes import W4A16, W12A16, W16A16

MAX_ROW_RANK = 256
"""The kernel that adapts one row at a time has a thread for each unit of the rank."""

MAX_ROWS_APART = 8
"""Up to so many rows for each adapter and expert, each row reads its own factors. With more, rows share them."""

MAX_DEPTH = 512
"""A product adds the updates of all the adapters, side by side. Past this total rank, a product apart costs less."""

MIN_PACKED_ROWS = 40
"""With fewer rows in the average group, 4-bit weights lose more by leaving the streamer than a fused update gains."""

_STRIP, _BLOCKS_PER_MULTIPROCESSOR, _FEWEST_SPLIT_ROWS = 128, 6, 256


def with_update(usual: Plan, sizes: Sizes, gpu: Gpu) -> Plan | None:
    """Returns a plan whose main loop takes an update, in place of the `usual` one."""
    stays = usual.family == "streamer" and sizes.recipe == W4A16 and sizes.mean_rows < MIN_PACKED_ROWS
    if stays or not persistent.takes(sizes, gpu):
        return None
    plan = persistent.plan(sizes, gpu)
    return plan if plan.splits == 1 and (plan.unswapped or plan.recipe in (W16A16, W12A16, W4A16)) else None


def gradient_splits(rows: int, matrices: int, width: int, gpu: Gpu) -> int:
    """Returns in how many parts a factor's gradient sums each matrix's rows, so that its blocks fill the card."""
    blocks = max(matrices * ceil_div(width, _STRIP), 1)
    most = rows // max(matrices * _FEWEST_SPLIT_ROWS, 1)
    return max(1, min(_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // blocks, most))
