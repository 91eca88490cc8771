"""`ragged_dot_general`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._api import adapters
from jax_cutlass._api.dense import dot_general
from jax_cutlass._api.dimensions import (
    GROUPS,
    Label,
    Labels,
    as_rows,
    as_weights,
    check_quantized,
    has_k_last,
    label_operands,
    of_kind,
    result_labels,
)
from jax_cutlass._api.grouped import checked_offset
from jax_cutlass._api.lax_rules import lax_operand, like_lax
from jax_cutlass._core import Implementation, bind
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.rows import group_edges
from jax_cutlass._formats import LowRank, Quantized, logical_spec
from jax_cutlass._product import ProductOperands, WeightGradientOperands
from jax_cutlass._rules.products.batching import MergedRows
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.sharding.products import Layout, OutSharding, canonical_sharding


def ragged_dot_general(
    lhs: Any,
    rhs: Any,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """A replacement for `jax.lax.ragged_dot_general`, with its dtype rules.

    The kind of the ragged dimension sets the mode::

        kept:        [b..., m..., k...], [g, b..., k..., n...] -> [b..., m..., n...]
        contracted:  [b..., m..., k...], [b..., k..., n...]    -> [g, b..., m..., n...]
        batch:       [b..., m..., k...], [b..., k..., n...]    -> [b..., m..., n...]

    The dimensions may come in any order. `group_sizes` is `[g]`, or `[b..., x..., g]`, where `x...` are the dimensions
    of the ragged one's kind that come before it; in the batch mode it is `[x..., g]`, and as in lax has no effect.

    With `group_offset`, group `j` of `rhs`, or of the result, is group `offset + j` of `group_sizes`. The other
    arguments are as in `ragged_dot`. `rhs` may be quantized, unless the ragged dimension is contracted.
    """
    lhs, rhs, numbers = lax_operand("lhs", lhs), lax_operand("rhs", rhs), ragged_dot_dimension_numbers
    dimensions = _dimensions(numbers, lhs, rhs)
    sizes, offset = check.index_array("group_sizes", group_sizes), checked_offset(group_offset)
    _check_sizes(sizes, dimensions, lhs, rhs, has_offset=offset is not None)
    if dimensions.mode == "batch":
        options: dict[str, Any] = {"out_sharding": out_sharding, "implementation": implementation}
        return dot_general(lhs, rhs, numbers.dot_dimension_numbers, precision, preferred_element_type, **options)
    if isinstance(rhs, LowRank):
        if dimensions.mode == "k":
            raise TypeError("rhs cannot be a LowRank when the ragged dimension is contracted: pass rhs.merge().")

        def with_factor(x: Any, w: Any, is_second: bool, out_sharding: OutSharding = out_sharding) -> Array:
            own = numbers
            if is_second:
                dot = adapters.after_first_factor(numbers.dot_dimension_numbers, x.ndim)
                ragged = [dimensions.out.index(dimensions.ragged)]
                own = lax.RaggedDotDimensionNumbers(dot, ragged, numbers.rhs_group_dimensions)
            options = precision, preferred_element_type, offset, out_sharding
            return ragged_dot_general(x, w, sizes, own, *options, implementation=implementation)

        return adapters.lax_product(with_factor, lhs, rhs, dimensions.w)
    if dimensions.mode == "k" and (isinstance(lhs, Quantized) or isinstance(rhs, Quantized)):
        raise TypeError(
            "lhs and rhs cannot be quantized when the ragged dimension is contracted, since groups would end inside "
            "their blocks: pass .dequantize(jnp.bfloat16)."
        )
    check_quantized(lhs, dimensions.x, rhs, dimensions.w)
    product = functools.partial(_ragged, dimensions, canonical_sharding(out_sharding, len(dimensions.out), lhs, rhs))
    operands = ProductOperands(lhs, rhs, sizes, group_offset=offset)
    # The FP8 tensor cores need k last in both factors, and the weight gradient's kernel has it first.
    takes_fp8 = dimensions.mode == "m"
    return like_lax(product, operands, precision, preferred_element_type, implementation, takes_fp8=takes_fp8)


@dataclasses.dataclass(frozen=True)
class _Dimensions:
    x: Labels
    w: Labels
    ragged: Label

    @property
    def mode(self) -> str:
        return self.ragged[0]

    @property
    def rows(self) -> Labels:
        """The dimensions that merge into the work rows, outermost first."""
        return of_kind(self.x, *dict.fromkeys(("batch", self.mode)))

    @property
    def outer(self) -> Labels:
        """The dimensions that `group_sizes` may have."""
        return self.rows[: self.rows.index(self.ragged)]

    @property
    def inner(self) -> Labels:
        return self.rows[len(self.outer) + 1 :]

    @property
    def out(self) -> Labels:
        return (GROUPS,) * (self.mode == "k") + result_labels(self.x, self.w)

    @property
    def groups_first(self) -> bool:
        """Whether the groups come before the batch, in the one array that has both."""
        return self.mode == "k" or self.w[0] == GROUPS


def _dimensions(numbers: Any, lhs: Any, rhs: Any) -> _Dimensions:
    if not isinstance(numbers, lax.RaggedDotDimensionNumbers):
        raise TypeError(f"ragged_dot_dimension_numbers must be a jax.lax.RaggedDotDimensionNumbers, got {numbers!r}.")
    x_labels, w_labels = label_operands(numbers.dot_dimension_numbers, lhs, rhs)
    ragged, groups = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    if len(ragged) != 1 or ragged[0] not in range(lhs.ndim):
        raise TypeError(f"lhs_ragged_dimensions must name one dimension, from 0 to {lhs.ndim - 1}, got {ragged}.")
    label, free = x_labels[ragged[0]], [dimension for _, dimension in of_kind(w_labels, "n")]
    if label[0] != "m" and groups:
        raise TypeError(
            f"rhs_group_dimensions must be empty when the ragged dimension is a contracting or batch one, got {groups}."
        )
    if label[0] == "m" and (len(groups) != 1 or groups[0] not in free):
        raise TypeError(
            f"rhs_group_dimensions must name one of the dimensions of rhs that are neither contracting nor batch, "
            f"{free}, got {groups}."
        )
    return _Dimensions(x_labels, tuple(GROUPS if d in groups else each for d, each in enumerate(w_labels)), label)


def _check_sizes(sizes: Array, dimensions: _Dimensions, lhs: Any, rhs: Any, *, has_offset: bool) -> None:
    outer = tuple(lhs.shape[dimensions.x.index(label)] for label in dimensions.outer)
    if sizes.ndim == 0 or sizes.shape[:-1] not in ((), outer):
        batched = f", or [{', '.join(map(str, outer))}, g]" if outer else ""
        raise TypeError(f"group_sizes must have shape [g]{batched}, got {sizes.shape}.")
    if dimensions.mode == "m" and not has_offset and sizes.shape[-1] != (g := rhs.shape[dimensions.w.index(GROUPS)]):
        raise TypeError(
            f"group_sizes must have a size for each of the {g} groups of rhs, unless group_offset is given, "
            f"got shape {sizes.shape}."
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=WHILE_TRACING)
def _ragged(
    dimensions: _Dimensions, out_sharding: NamedSharding | None, op: GroupedProduct, operands: ProductOperands
) -> Array:
    x_axes = dict(zip(dimensions.x, logical_spec(operands.x), strict=True))
    w_axes = dict(zip(dimensions.w, logical_spec(operands.w), strict=True))
    layout = Layout(dimensions.out, out_sharding)
    for label in of_kind(dimensions.x, "k"):
        layout.split_contraction(label, x_axes[label], w_axes[label])
    row_axes = sum((x_axes[label] for label in dimensions.rows), ())
    layout.split(GROUPS, tuple(axis for axis in w_axes.get(GROUPS, ()) if axis not in row_axes))
    layout.split_like_result(*dimensions.out)
    for axes in (x_axes, w_axes):
        for label in dimensions.out:
            layout.split(label, axes.get(label, ()))
    size_labels = (*(dimensions.outer if operands.group_sizes.ndim > 1 else ()), "all groups")
    labels = ProductOperands(dimensions.x, dimensions.w, size_labels)
    return layout.run(functools.partial(_local, dimensions, layout), op, operands, labels, dimensions.ragged)


def _local(dimensions: _Dimensions, layout: Layout, op: GroupedProduct, share: ProductOperands) -> Array:
    """Runs one launch, on one device's share."""
    lengths = dict(zip(dimensions.x + dimensions.w, share.x.shape + share.w.shape, strict=True))
    if dimensions.mode == "k":
        lengths[GROUPS] = share.group_sizes.shape[-1] // _count_shards(layout, GROUPS)
    sizes, offset, index = _work_rows(dimensions, layout, lengths, share.group_sizes, share.group_offset)
    if dimensions.mode == "k":
        a = as_rows(share.x, dimensions.x, ("batch", "k"), "m")
        b = as_rows(share.w, dimensions.w, ("batch", "k"), "n")
        num_groups = math.prod(lengths[label] for label in of_kind(dimensions.out, GROUPS, "batch"))
        operands = WeightGradientOperands(a, b, sizes, index, index, group_offset=offset)
        out = bind(op.weight_gradient(num_groups), operands)
    else:
        x = as_rows(share.x, dimensions.x, ("batch", "m"), "k")
        w = as_weights(share.w, dimensions.w, (GROUPS, "batch") if dimensions.groups_first else ("batch", GROUPS))
        op = dataclasses.replace(op, transpose_w=has_k_last(dimensions.w))
        if index is not None:
            op = dataclasses.replace(op, num_rows=x.shape[0], unique_indices=True)
        out = bind(op, ProductOperands(x, w, sizes, index, index, group_offset=offset))
    return out.reshape([lengths[label] for label in dimensions.out])


def _work_rows(
    dimensions: _Dimensions, layout: Layout, lengths: dict[Label, int], sizes: Array, offset: Array | None
) -> tuple[Array, Array | None, Array | None]:
    """Returns the launch's group sizes and offset, and the index that brings each group's rows together if they lie
    apart.
    """
    g, length = lengths[GROUPS], lengths[dimensions.ragged]
    outer = [lengths[label] for label in dimensions.outer]
    inner = math.prod(lengths[label] for label in dimensions.inner)
    batch = math.prod(lengths[label] for label in of_kind(dimensions.x, "batch"))
    sharing = math.prod(lengths[label] for label in of_kind(dimensions.outer, dimensions.mode))
    if layout[GROUPS]:
        all_groups = g * _count_shards(layout, GROUPS)
        first = 0 if offset is None else jnp.clip(offset, -all_groups, sizes.shape[-1])
        offset = first + lax.axis_index(layout[GROUPS]) * g
    if batch == sharing == inner == 1 and not layout[dimensions.ragged]:
        return sizes.ravel(), offset, None

    def local_edges(sizes: Array) -> Array:
        edges = group_edges(sizes, offset, g, length * _count_shards(layout, dimensions.ragged))
        if layout[dimensions.ragged]:
            edges = jnp.clip(edges - lax.axis_index(layout[dimensions.ragged]) * length, 0, length)
        return edges * inner

    edges = jnp.vectorize(local_edges, signature="(sizes)->(edges)")(sizes)
    if batch == sharing == 1:  # The rows before the first edge become a group that the offset skips.
        return jnp.diff(edges.ravel(), prepend=jnp.int32(0)), jnp.int32(1), None
    edges = jnp.broadcast_to(edges, (*outer, g + 1)).reshape(batch, sharing, g + 1)
    rows = MergedRows(edges, length * inner, groups_first=dimensions.groups_first)
    return rows.group_sizes, None, rows.source


def _count_shards(layout: Layout, label: Label) -> int:
    return lax.axis_size(layout[label]) if layout[label] else 1
