"""The arrays that the grouped product and its weight gradient take."""

from typing import Any, NamedTuple

import jax


class ProductOperands(NamedTuple):
    """`grouped_matmul`'s arrays. Indices are int32, and scales have the accumulator's dtype.

    `x` and `w` may be quantized, and `w` may be a pair that stands for its concatenation along k. No `group_sizes`
    makes the product dense: the groups share the rows equally, and there is no index, row scale or offset.
    """

    x: Any
    w: Any
    group_sizes: Any
    gather: Any = None
    scatter: Any = None
    row_scale: Any = None
    bias: Any = None
    alpha: Any = None
    c: Any = None
    beta: Any = None
    group_offset: Any = None

    @property
    def m(self) -> int:
        return (self.x if self.gather is None else self.gather).shape[0]

    @property
    def num_groups(self) -> int:
        return jax.tree.leaves(self.w)[0].shape[0]


class WeightGradientOperands(NamedTuple):
    """As `ProductOperands`, for `WeightGradient`."""

    a: Any
    b: Any
    group_sizes: Any
    a_index: Any = None
    b_index: Any = None
    alpha: Any = None
    group_offset: Any = None

    @property
    def m(self) -> int:
        return (self.a if self.a_index is None else self.a_index).shape[0]
