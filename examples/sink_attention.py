"""gpt-oss's attention: each head has a sink, and every other layer sees only a window of tokens.

A layer's cache is [2, batch, key-value heads, slots, head size], the keys and then the values, so that one write stores
both. Slot 0 is the sink: its score is learned, and its value stays 0. The other slots are a ring of the latest tokens.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device
from transformer import DTYPE

import jax_cutlass as jc


def empty_cache(batch: int, heads: int, head_size: int, capacity: int, window: int | None) -> jax.Array:
    slots = 1 + min(capacity, window or capacity)
    return jnp.zeros((2, batch, heads, slots + -slots % 16, head_size), DTYPE)


def attend(
    queries: jax.Array, entries: jax.Array, cache: jax.Array, start: jax.Array, sinks: jax.Array, window: int | None
) -> tuple[jax.Array, jax.Array]:
    """The attended values, shaped as `queries`, and the cache with `entries` in it.

    `queries` is [batch, key-value heads, group, count, head size] and `sinks` is [key-value heads, group]. `entries`
    has the keys and values of the same `count` tokens, which stand from position `start` on.
    """
    count, head_size = queries.shape[-2:]
    positions, updated = start + jnp.arange(count), _stored(cache, entries, start)
    if window is None or count == 1:
        seen, seen_positions = updated, _positions_held(cache, start + count)
    else:  # The later tokens have overwritten what the earlier ones must see.
        seen = jnp.concatenate([cache, entries], axis=3)
        seen_positions = jnp.concatenate([_positions_held(cache, start), positions])
    ages = positions[:, None] - seen_positions
    visible = (seen_positions >= 0) & (ages >= 0) & (True if window is None else ages < window)

    keys, values = seen
    if count > 1:
        return _prefill(queries, keys, values, visible, sinks), updated
    scores = jnp.where(visible, _product(queries, keys, 3, jnp.float32) * head_size**-0.5, -jnp.inf)
    weights = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[2]) == 0, sinks[..., None, None], scores))
    return _product(weights, values, 2, DTYPE), updated


def _prefill(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, sinks: jax.Array) -> jax.Array:
    """cuDNN's attention never writes the scores out, but it has no sinks. So they take their share afterwards."""
    batch, heads, group, count, size = queries.shape
    attended, log_sums = jax.nn.dot_product_attention(
        _padded(jnp.moveaxis(queries, 3, 1).reshape(batch, count, -1, size), 1),
        _padded(keys.swapaxes(1, 2), 1),
        _padded(values.swapaxes(1, 2), 1),
        mask=_padded(_padded(visible.at[:, 0].set(False), 1), 0, True)[None, None],
        implementation="cudnn" if get_default_device().platform == "gpu" else "xla",
        return_residual=True,
    )
    attended *= jax.nn.sigmoid(log_sums.astype(jnp.float32) - sinks.ravel())[..., None]
    return jnp.moveaxis(attended[:, :count].astype(DTYPE).reshape(batch, count, heads, group, size), 1, 3)


def _padded(array: jax.Array, axis: int, fill: bool = False) -> jax.Array:
    """With a mask, cuDNN refuses odd numbers of queries or keys."""
    widths = [(0, -length % 16 * (each == axis)) for each, length in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=fill)


def _product(rows: jax.Array, matrices: jax.Array, axis: int, dtype: Any) -> jax.Array:
    """`rows`, [batch, heads, group, count, k], times each head's matrix, whose `axis` is k."""
    dimensions = ((4,), (axis,)), ((0, 1), (0, 1))
    product = functools.partial(jc.dot_general, dimension_numbers=dimensions, preferred_element_type=dtype)
    # The default would leave matrices this small to XLA, which copies them, since they are slices of the cache.
    in_place = functools.partial(product, implementation="cutlass")
    return jax.lax.platform_dependent(rows.astype(DTYPE), matrices, cuda=in_place, default=product)


def _stored(cache: jax.Array, entries: jax.Array, start: jax.Array) -> jax.Array:
    count, ring = entries.shape[3], cache.shape[3] - 1
    if count == 1:
        return jax.lax.dynamic_update_slice_in_dim(cache, entries, 1 + start % ring, axis=3)
    slots = 1 + (start + jnp.arange(count)) % ring
    return cache.at[..., slots[-ring:], :].set(entries[..., -ring:, :], unique_indices=True)


def _positions_held(cache: jax.Array, length: jax.Array) -> jax.Array:
    """The position in each slot once `length` tokens are stored. It is negative where there is none."""
    slots = cache.shape[3]
    return length - 1 - (length - jnp.arange(slots)) % (slots - 1)
