"""Estimates how many row tiles a grouped GEMM has, since the host never sees the groups' sizes.

Equal groups have an exact count. For ragged groups each family keeps the estimate that its costs were fitted with.
"""

import functools
import math
from statistics import NormalDist

from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.base import ceil_div

_POPULARITY = 0.45  # The standard deviation of the logarithm of an expert's share of the rows
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 64) for i in range(64)]


def equal_row_tiles(sizes: Sizes, height: int) -> int:
    return sizes.groups * math.ceil(sizes.mean_rows / height)


def packed_row_tiles(sizes: Sizes, height: int) -> int:
    """Assumes that every tile is full, or that every group has just one."""
    return max(ceil_div(sizes.m, height), min(sizes.groups, sizes.m))


def padded_row_tiles(sizes: Sizes, height: int) -> int:
    """Assumes that each ragged group's last tile is half empty."""
    if not sizes.is_ragged:
        return equal_row_tiles(sizes, height)
    busy = min(sizes.mean_rows, 1)
    return round(sizes.groups * max(busy, sizes.mean_rows / height + busy / 2))


def routed_row_tiles(sizes: Sizes, height: int) -> float:
    """Assumes that chance and a router's preferences spread the rows."""
    if not sizes.is_uneven:
        return equal_row_tiles(sizes, height)
    return sizes.busy_groups + sizes.groups * _further_tiles(sizes.mean_rows, height)


@functools.lru_cache(1024)
def _further_tiles(mean_rows: float, height: int) -> float:
    """Returns how many tiles the average routed group has beyond its first."""
    spread = math.sqrt(_POPULARITY**2 + math.log1p(1 / mean_rows))
    rows = (mean_rows * math.exp(spread * (quantile - spread / 2)) for quantile in _QUANTILES)
    return sum(int(count / height) for count in rows) / len(_QUANTILES)
