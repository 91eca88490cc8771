"""Plans for the shallow kernel, which makes an ordered scatter's rows where k is short, beside the sort."""

import dataclasses

from jax import ShapeDtypeStruct

from jax_cutlass._cuda.plans import tiled
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.recipes import W16A16

MAX_DEPTH, MAX_FURTHER_WEIGHTS = 64, 3072
"""Past either, the other kernels gain more by their pipelines than they lose by waiting for the sort.

The second counts a group's weights beyond the first step of 16 along k.
"""


@dataclasses.dataclass(frozen=True)
class ShallowPlan(Plan):
    num_sizes: int

    family = "shallow"
    recipe = W16A16

    @property
    def scratch(self) -> dict[str, ShapeDtypeStruct]:
        return tiled.edges_scratch(self.num_sizes)

    @property
    def attributes(self) -> dict[str, int]:
        return {}

    def __str__(self) -> str:
        return "shallow mma.sync 32x64, beside the sort"


def takes(sizes: Sizes, gpu: Gpu) -> bool:
    is_plain = sizes.recipe == W16A16 and sizes.is_aligned and not (sizes.transpose_w or sizes.has_two_parts)
    is_short = sizes.k <= MAX_DEPTH and (sizes.k - 16) * sizes.n <= MAX_FURTHER_WEIGHTS
    return sizes.has_ordered_scatter and is_plain and is_short


def plan(sizes: Sizes, gpu: Gpu) -> ShallowPlan:
    return ShallowPlan(sizes.groups if sizes.num_sizes is None else sizes.num_sizes)
