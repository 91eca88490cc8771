"""Keeps to the plans that give a row the same bits in any batch.

The tensor cores add a slice of k to an accumulator in the same way in every tile shape, with or without swap-AB, and
for 16-bit numbers in `mma.sync` as in `wgmma`. So plans agree if they take the slices in order into one accumulator,
and apply scales at the same points:

| Recipe | With `wgmma` | With `mma.sync` |
| --- | --- | --- |
| tf32 | Rounds a tie to even, so it is left out | Rounds a tie away from zero |
| w16a16 | No scales | The same |
| w8a8 | Scales a sum of 128 products | Scales a sum of 64 |
| w4a16 | Scales the weights | Scales a sum of 32 or 64 |
| w4a8 | Scales rounded weights, and promotes a sum of 1,024. Exact ones take w4a16 at every size. | As w4a16 |
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from jax_cutlass._cuda.plans import persistent, streamer, tiled, wgmma_streamer
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import Family, Plan
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.format import CHANNEL_FP8, INT4, NVFP4
from jax_cutlass._formats.recipes import TF32


class Terms(NamedTuple):
    """The facts that matter only to invariant plans."""

    has_bias: bool = False
    has_token_scales: bool = False
    """Whether `x` is FP8 with one scale for each row."""
    group_size: int | None = None
    """The length of INT4's groups, or None for a whole channel."""


def first_plan(families: Iterable[Family], sizes: Sizes, terms: Terms, gpu: Gpu) -> Plan:
    """Returns the fastest invariant plan of the first family that has one."""
    needs_wgmma = sizes.is_quantized and persistent.takes(sizes, gpu)
    if terms.has_bias and sizes.w in (CHANNEL_FP8, NVFP4) and wgmma_streamer.takes(sizes, gpu):
        # The streamer applies a channel's scale and its bias with one rounding, and the persistent kernel with two.
        families = [wgmma_streamer]
    elif sizes.recipe == TF32:
        families = [family for family in families if family is not persistent]
    elif needs_wgmma:
        families = [family for family in families if family not in (streamer, tiled)]
    plans = (_plan(family, sizes, terms, gpu) for family in families if family.takes(sizes, gpu))
    return next(filter(None, plans))


def _plan(family: Family, sizes: Sizes, terms: Terms, gpu: Gpu) -> Plan | None:
    if family is persistent:
        plan = persistent.plan(sizes, gpu)
        # Where no scale changes along k, tall tiles of the unswapped loop sum 256 products at a time.
        sums_pairs = terms.has_token_scales and sizes.w == CHANNEL_FP8
        return dataclasses.replace(plan, splits=1, unswapped=plan.unswapped and not sums_pairs)
    if family is wgmma_streamer:
        whole = [plan for plan in wgmma_streamer.all_plans(sizes, gpu) if _keeps_k_whole(plan)]
        # The quick form of the 4-bit loop takes groups of 128 only in stages that they fill.
        whole = [plan for plan in whole if sizes.w != INT4 or (terms.group_size, plan.variant.depth) != (128, 256)]
        tall = [plan for plan in whole if sizes.is_uneven or plan.variant.tokens >= min(sizes.mean_rows, 64)]
        fastest = min(tall, key=lambda plan: wgmma_streamer.microseconds(plan, sizes, gpu))
        return dataclasses.replace(fastest, scales_weights=sizes.w == INT4)
    if family is streamer:
        plans = [
            each for each in streamer.all_plans(sizes, gpu) if _keeps_k_whole(each) and each.variant.depth_warps == 1
        ]
        return min(plans, key=lambda plan: streamer.estimate(plan, sizes, gpu), default=None)
    return family.plan(sizes, gpu) if family is tiled else None


def _keeps_k_whole(plan: streamer.StreamerPlan) -> bool:
    return plan.split == 1 and not plan.stream_blocks
