"""Merges the problems of a `jax.vmap`, or of a batch dimension, into one launch."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cutlass._core import bind
from jax_cutlass._core.op import Operands
from jax_cutlass._core.rows import group_edges, in_range, iota, locate, sizes_or_equal, take_rows
from jax_cutlass._product import ProductOperands, WeightGradientOperands
from jax_cutlass._rules.products.portable import addend


def product(op: Any, operands: ProductOperands, mapped: ProductOperands, size: int) -> Array:
    """`GroupedProduct.batch`. Mapped weights become more groups, and anything else becomes more rows."""
    own_weights = any(jax.tree.leaves(mapped.w))
    dense = operands.group_sizes is None
    one = _element(operands, mapped)
    num_rows, n = op.results(one).shape
    stack = functools.partial(stacked, size=size)

    x, w, _, gather, scatter, row_scale, bias, alpha, c, beta, *_ = operands
    if own_weights:
        w, bias = jax.tree.map(stack, w, mapped.w), stack(bias, mapped.bias)
    if mapped.beta:
        c, beta = jax.vmap(addend, (0 if mapped.c else None, 0))(c.astype(beta.dtype), beta), None
    c = stack(c, mapped.c or mapped.beta)
    if dense and not mapped.alpha and (own_weights or one.num_groups == 1):
        merged = ProductOperands(stack(x, mapped.x), w, None, bias=bias, alpha=alpha, c=c, beta=beta)
        return bind(op, merged).reshape(size, num_rows, n)

    sizes = sizes_or_equal(operands.group_sizes, one.num_groups, one.m)
    edges = _batched_edges(sizes, operands.group_offset, one.num_groups, one.m, size)
    rows = MergedRows(edges[:, None] if own_weights else edges[None], one.m)
    gather, scatter = rows.index(gather, one.x.shape[0], stacked=mapped.x), rows.index(scatter, num_rows, stacked=True)
    row_scale = None if row_scale is None else rows.values(row_scale)
    if mapped.alpha:  # A dropped row's scale may be NaN, which must not reach alpha's gradient.
        scale = 1 if row_scale is None else jnp.where((gather >= 0) & (scatter >= 0), row_scale, 0)
        row_scale, alpha = scale * rows.values(jnp.broadcast_to(alpha[:, None], (size, one.m))), None
    merged = ProductOperands(
        x=stack(x, True) if mapped.x else x,
        w=w,
        group_sizes=rows.group_sizes,
        gather=gather,
        scatter=scatter,
        row_scale=row_scale,
        bias=bias,
        alpha=alpha,
        c=c,
        beta=beta,
    )
    unique = op.unique_indices or operands.scatter is None
    op = dataclasses.replace(op, num_rows=size * num_rows, unique_indices=unique)
    return bind(op, merged).reshape(size, num_rows, n)


def weight_gradient(op: Any, operands: WeightGradientOperands, mapped: WeightGradientOperands, size: int) -> Array:
    """`WeightGradient.batch`. Each problem has its own groups."""
    a, b, group_sizes, a_index, b_index, alpha, group_offset, c, beta = operands
    one = _element(operands, mapped)
    if group_sizes is None:
        merged = WeightGradientOperands(stacked(a, mapped.a, size), stacked(b, mapped.b, size), None)
    else:
        edges = _batched_edges(group_sizes, group_offset, op.num_groups, one.m, size)
        rows = MergedRows(edges[:, None], one.m)
        merged = WeightGradientOperands(
            a=stacked(a, True, size) if mapped.a else a,
            b=stacked(b, True, size) if mapped.b else b,
            group_sizes=rows.group_sizes,
            a_index=rows.index(a_index, one.a.shape[0], stacked=mapped.a),
            b_index=rows.index(b_index, one.b.shape[0], stacked=mapped.b),
        )
    shape = (size, *op.results(one).shape)
    op = dataclasses.replace(op, num_groups=size * op.num_groups)
    if mapped.beta:
        c, beta = jax.vmap(addend, (0 if mapped.c else None, 0))(c.astype(beta.dtype), beta), None
    if not mapped.alpha:
        c = stacked(c, mapped.c or mapped.beta, size)
        return bind(op, merged._replace(alpha=alpha, c=c, beta=beta)).reshape(shape)
    out = alpha[:, None, None, None] * bind(dataclasses.replace(op, out_dtype=alpha.dtype), merged).reshape(shape)
    if c is not None:
        out += addend(jnp.broadcast_to(c, shape).astype(out.dtype), beta)
    return out.astype(op.out_dtype)


class MergedRows:
    """The work rows of several problems, rearranged into the work rows of one problem.

    The problems come in sets. Group `j` of every problem in a set joins one group, and the sets' groups follow one
    another, or with `groups_first` take turns. The rows that are in no group go last.
    """

    def __init__(self, edges: Array, m: int, *, groups_first: bool = False) -> None:
        """`edges` is `[sets, problems in a set, g + 1]`: `group_edges` of each problem."""
        self._m, size = m, math.prod(edges.shape[:2])
        order = (2, 0, 1) if groups_first else (0, 2, 1)
        sizes = jnp.diff(edges).transpose(order)
        starts = (edges[..., :-1] + m * iota(size).reshape(*edges.shape[:2], 1)).transpose(order)
        run, place = locate(sizes.ravel(), size * m)
        self.group_sizes = sizes.sum(2, dtype=jnp.int32).ravel()
        self.source = jnp.where(run < sizes.size, take_rows(starts.ravel(), run) + place, -1)
        """Each work row's place among those of all the problems, or -1."""

    def values(self, per_row: Array, fill: int = 0) -> Array:
        """Rearranges `[m]` or `[size, m]` values, one for each work row."""
        return take_rows(per_row.ravel(), self.source if per_row.ndim == 2 else self._row(), fill)

    def index(self, index: Array | None, length: int, *, stacked: bool) -> Array:
        """Rearranges an index into `length` rows, of which each problem has its own if they are `stacked`."""
        merged = self._row() if index is None else self.values(index, fill=-1)
        first = self.source // max(self._m, 1) * length if stacked else 0
        return jnp.where(in_range(merged, length), first + merged, -1)

    def _row(self) -> Array:
        return jnp.where(self.source < 0, -1, self.source % max(self._m, 1))


def _batched_edges(group_sizes: Array, group_offset: Array | None, num_groups: int, m: int, size: int) -> Array:
    """Returns `group_edges` of `size` problems, whose sizes and offset may each be mapped or shared."""
    axes = (0 if group_sizes.ndim == 2 else None, 0 if group_offset is not None and group_offset.ndim else None)
    edges = jax.vmap(lambda sizes, offset: group_edges(sizes, offset, num_groups, m), axes, axis_size=size)
    return edges(group_sizes, group_offset)


def _element(operands: Operands, mapped: Operands) -> Operands:
    """Returns the shapes of one element of a batch."""
    return jax.tree.map(lambda a, is_mapped: ShapeDtypeStruct(a.shape[is_mapped:], a.dtype), operands, mapped)


def stacked(array: Array | None, is_mapped: bool, size: int) -> Array | None:
    """Returns the `size` elements of a batch, joined along their first axis."""
    if array is None:
        return None
    array = array if is_mapped else lax.broadcast(array, (size,))
    return array.reshape(math.prod(array.shape[:2]), *array.shape[2:])
