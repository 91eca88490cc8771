"""Index arithmetic on work rows, which `group_sizes` deals out to the groups in order."""

import jax.numpy as jnp
from jax import Array, lax


def group_edges(group_sizes: Array, group_offset: Array | None, num_groups: int, m: int) -> Array:
    """int32 `[num_groups + 1]`: local group `j` holds the work rows from `edges[j]` up to `edges[j + 1]`."""
    # The running sum passes m before it can wrap around, and the running maximum holds it there.
    sums = jnp.cumsum(jnp.clip(group_sizes, 0, m).astype(jnp.uint32), dtype=jnp.uint32)
    edges = jnp.pad(lax.cummax(jnp.minimum(sums, m)).astype(jnp.int32), (1, 0))
    if group_offset is None:
        return edges
    first = jnp.clip(group_offset, -num_groups, len(group_sizes))
    return edges[jnp.clip(first + iota(num_groups + 1), 0, len(group_sizes))]


def iota(length: int) -> Array:
    """Returns `arange` in the dtype of every index."""
    return jnp.arange(length, dtype=jnp.int32)


def in_range(index: Array, length: int) -> Array:
    """Returns which entries of `index` name one of `length` rows. Negative ones name none."""
    return (index >= 0) & (index < length)


def live_rows(edges: Array, m: int, *indices: tuple[Array | None, int]) -> Array:
    """bool `[m]`: the work rows that are in a group and in range for every `(index, length)` pair."""
    live = (iota(m) >= edges[0]) & (iota(m) < edges[-1])
    for index, length in indices:
        if index is not None:
            live &= in_range(index, length)
    return live


def take_rows(array: Array, index: Array | None, fill: int = 0) -> Array:
    """Returns `array[index]`, with `fill` where the index is out of range. No index means every row."""
    if index is None:
        return array
    if array.shape[0] == 0:
        return jnp.full_like(array, fill, shape=(index.shape[0], *array.shape[1:]))
    return array.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def run_of(ends: Array, items: Array) -> Array:
    """Returns how many of the sorted `ends` each item has reached. Unrolled, the search is one kernel and no loop."""
    return jnp.searchsorted(ends, items, side="right", method="scan_unrolled").astype(jnp.int32)


def locate(sizes: Array, count: int) -> tuple[Array, Array]:
    """Deals `count` items out to runs of the given sizes: each item's run, and its place within that run.

    Items beyond the last run get the run `len(sizes)`.
    """
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    run = run_of(ends, iota(count))
    return run, iota(count) - jnp.pad(ends, (1, 0))[run]


def sizes_or_equal(group_sizes: Array | None, num_groups: int, m: int) -> Array:
    """Returns the sizes, which a dense product leaves out because its groups share the `m` rows equally."""
    return jnp.full(num_groups, m // max(num_groups, 1), jnp.int32) if group_sizes is None else group_sizes
