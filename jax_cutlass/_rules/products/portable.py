"""Grouped products in plain JAX.

They loop over tiles of rows, each within one group. That costs `m + g * tile` rows of work, where `lax.ragged_dot`
costs `m * g` on CPU and GPU, and it never mixes one group's values with another's.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.rows import in_range, iota, locate, take_rows

Dot = Callable[[str, Array, Array], Array]
"""`einsum` of two operands, with the caller's precision and accumulator."""

_INVARIANT_TILE = 32
"""Under `batch_invariant`, every dot has this many rows, so that XLA runs the same one in any batch."""


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype in which products of `dtype` operands are summed and scaled."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if narrow else dtype)


def addend(c: Array, beta: Array | None) -> Array:
    """Returns `beta * c`, in which `beta == 0` hides NaN while `beta`'s own gradient still reads `c`."""
    return c if beta is None else beta * jnp.where((beta == 0) & ~jnp.isfinite(c), 0, c)


def _fold_tiles(
    edges: Array, m: int, step: Callable[[Array, Array, Array, Array], Array], initial: Array, tile: Any = None
) -> Array:
    """Folds `step(carry, group, first_row, in_group)` over the tiles. `in_group` is a `[tile, 1]` mask."""
    num_groups = len(edges) - 1
    mean_rows = 64 if jax.export.is_symbolic_dim(m) else m // num_groups
    tile = tile or jax.core.min_dim(m, min(512, max(8, 1 << mean_rows.bit_length())))
    tiles_per_group = (jnp.diff(edges) + tile - 1) // tile
    groups, places = locate(tiles_per_group, m // tile + num_groups)

    def body(index: Array, carry: Array) -> Array:
        group = groups[index]
        start = edges[group] + places[index] * tile
        first = jnp.minimum(start, m - tile)  # The last tiles slide back to stay inside the array.
        rows = first + iota(tile)[:, None]
        return step(carry, group, first, (rows >= start) & (rows < edges[group + 1]))

    return lax.fori_loop(jnp.int32(0), tiles_per_group.sum(dtype=jnp.int32), body, initial)


def _slice(array: Array, first: Array, count: int) -> Array:
    """Returns `array[first : first + count]`, in a loop."""
    plain = functools.partial(lax.dynamic_slice_in_dim, slice_size=count)
    if accumulator(array.dtype) == array.dtype:
        return plain(array, first)

    def on_cpu(array: Array, first: Array) -> Array:
        # XLA's CPU compiler slices a narrow float by widening the whole array, so this slices its bits. The first
        # barrier keeps a copy of all the bits from being hoisted out of the loop. The second keeps a transpose from
        # being folded into a bfloat16 dot, which then cannot run.
        array, first = lax.optimization_barrier((array, first))
        return lax.optimization_barrier(plain(array.view(f"uint{8 * array.itemsize}"), first).view(array.dtype))

    return lax.platform_dependent(array, first, cpu=on_cpu, default=plain)


def multiply_rows(
    x: Array, w: Any, bias: Array | None, edges: Array, *, n: int, multiply: Callable[[Array, Any], Array]
) -> Array:
    """Returns `x[i] @ w[group(i)] + bias[group(i)]` in the accumulator's dtype, and 0 for a row in no group.

    `multiply` takes a tile and its group's slice of each leaf of `w`, so only one weight at a time is dequantized.
    """
    out = jnp.zeros((x.shape[0], n), accumulator(x.dtype))
    if out.size == 0 or len(edges) == 1:
        return out

    def step(out: Array, group: Array, first: Array, in_group: Array) -> Array:
        rows, before = (_slice(array, first, in_group.shape[0]) for array in (x, out))
        product = multiply(rows, jax.tree.map(lambda leaf: _slice(leaf, group, 1), w))
        if bias is not None:
            product += bias[group][None].astype(out.dtype)
        return lax.dynamic_update_slice_in_dim(out, jnp.where(in_group, product, before), first, 0)

    m = x.shape[0]
    if not is_batch_invariant.value:
        return _fold_tiles(edges, m, step, out)
    # Two spare tiles keep XLA from rewriting the loop of a batch that fits in one.
    x, out = (jnp.pad(array, [(0, 2 * _INVARIANT_TILE), (0, 0)]) for array in (x, out))
    return _fold_tiles(edges, x.shape[0], step, out, _INVARIANT_TILE)[:m]


def sum_outer_products(a: Array, b: Array, edges: Array, *, dot: Dot) -> Array:
    """For each group, the sum over its rows of `outer(a[i], b[i])`, in the accumulator's dtype."""
    out = jnp.zeros((len(edges) - 1, a.shape[1], b.shape[1]), accumulator(a.dtype))
    if out.size == 0 or a.shape[0] == 0:
        return out

    def step(out: Array, group: Array, first: Array, in_group: Array) -> Array:
        tiles = (jnp.where(in_group, _slice(rows, first, in_group.shape[0]), 0) for rows in (a, b))
        return lax.dynamic_update_index_in_dim(out, out[group] + dot("mk,mn->kn", *tiles), group, 0)

    return _fold_tiles(edges, a.shape[0], step, out)


def scatter_rows(rows: Array, index: Array, num_rows: int, *, ordered: bool) -> Array:
    """Returns `zeros.at[index].add(rows)`, dropping indices out of range. If `ordered`, the sums repeat bit for bit."""
    if not ordered or rows.shape[0] == 0:
        out = jnp.zeros((num_rows, rows.shape[1]), rows.dtype)
        return out.at[index].add(rows, mode="drop", wrap_negative_indices=False)

    # XLA's scatter adds atomically on a GPU. Instead, sort the rows by destination and sum each run by doubling.
    index, order = lax.sort_key_val(jnp.where(in_range(index, num_rows), index, num_rows), iota(rows.shape[0]))
    starts = jnp.searchsorted(index, iota(num_rows + 1)).astype(jnp.int32)
    lengths = jnp.diff(starts)

    def double(state: tuple[Array, Array]) -> tuple[Array, Array]:
        span, sums = state
        partner = iota(rows.shape[0]) + span
        return 2 * span, sums + take_rows(sums, jnp.where(take_rows(index, partner, -1) == index, partner, -1))

    longest = lengths.max(initial=0)
    _, sums = lax.while_loop(lambda state: state[0] < longest, double, (jnp.int32(1), rows[order]))
    return take_rows(sums, jnp.where(lengths > 0, starts[:-1], -1))
