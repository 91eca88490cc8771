"""Hands a dense FP8 product's part-filled column of tiles to the streamer, where it would be a wave of its own."""

import dataclasses
from typing import Any

from jax import ShapeDtypeStruct

from jax_cutlass._cuda.plans import variants, wgmma_streamer
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.persistent import TILE, PersistentPlan
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._cuda.plans.sizes import ALIGNMENT, Sizes
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._formats.base import ceil_div

(_VARIANT,) = (variant for variant in variants.WGMMA if variant[:3] == ("w8a8", 64, 64))
_FULL_STEP, _THIN_STEP = 0.78, 0.31  # The microseconds for 128 of k in a whole tile, and in one of 64 columns
_LAUNCH, _BYTES_PER_MICROSECOND = 9, 6e6  # The streamer ends so long after the persistent kernel, by the size of x.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeavingColumns(PersistentPlan):
    """The persistent kernel makes the whole tiles. The streamer starts beside it, on the clusters that it spares."""

    left_columns: int
    spare_clusters: int
    rest: StreamerPlan[variants.WgmmaVariant]

    @property
    def scratch(self) -> dict[str, ShapeDtypeStruct]:
        return self.rest.scratch

    @property
    def attributes(self) -> dict[str, int]:
        own = {"left_columns": self.left_columns, "spare": self.spare_clusters}
        return super().attributes | self.rest.attributes | own

    def __str__(self) -> str:
        return f"{super().__str__()}, and for the last {self.left_columns} columns the {self.rest}"


def improved(plan: Plan, sizes: Sizes, gpu: Gpu) -> Plan:
    """Returns a faster plan of this kind if there is one, and otherwise `plan`."""
    whole_columns, left = divmod(sizes.n, TILE)
    is_dense = sizes.groups == 1 and not (sizes.is_ragged or sizes.gathers) and sizes.role == "linear"
    is_thin = whole_columns > 0 and 0 < left <= _VARIANT.channels and left % ALIGNMENT == 0
    if not (isinstance(plan, PersistentPlan) and plan.unswapped and is_dense and is_thin):
        return plan
    clusters, row_tiles = gpu.multiprocessors // 2, ceil_div(sizes.m, TILE)
    tiles = row_tiles * whole_columns
    waves = ceil_div(tiles, clusters)
    # A cluster that the last wave leaves idle has time for a few thin tiles.
    late = row_tiles - (waves * clusters - tiles) * int(_FULL_STEP / _THIN_STEP)
    tail = ceil_div(late, clusters) * ceil_div(sizes.k, 128) * _THIN_STEP
    if tail <= _LAUNCH + sizes.m * sizes.k / _BYTES_PER_MICROSECOND or not wgmma_streamer.takes(sizes, gpu):
        return plan
    rest = StreamerPlan(_VARIANT, stream_blocks=_VARIANT.resident_blocks * gpu.multiprocessors, format=sizes.w)
    fields: dict[str, Any] = vars(plan) | {"dynamic": False}
    return LeavingColumns(**fields, left_columns=left, spare_clusters=clusters - ceil_div(tiles, waves), rest=rest)
