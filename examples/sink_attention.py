"""gpt-oss's attention: each head has a sink, and every other layer sees only a window of tokens.

A layer's cache is [batch, key-value heads, slots, 2 * head size], each key beside its value, so that one write stores
both. Slot 0 is the sink: its score is learned, and its value stays 0. The other slots are a ring of the latest tokens.
"""

import jax
import jax.numpy as jnp
from transformer import DTYPE


def empty_cache(batch: int, heads: int, head_size: int, capacity: int, window: int | None) -> jax.Array:
    slots = 1 + min(capacity, window or capacity)
    return jnp.zeros((batch, heads, slots + -slots % 16, 2 * head_size), DTYPE)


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
        seen = jnp.concatenate([cache, entries], axis=2)
        seen_positions = jnp.concatenate([_positions_held(cache, start), positions])
    ages = positions[:, None] - seen_positions
    visible = (seen_positions >= 0) & (ages >= 0) & (True if window is None else ages < window)

    keys, values = jnp.split(seen, 2, axis=-1)
    scores = jnp.where(visible, _product(queries, keys.mT) * head_size**-0.5, -jnp.inf)
    weights = jax.nn.softmax(jnp.where(jnp.arange(seen.shape[2]) == 0, sinks[..., None, None], scores))
    return _product(weights, values).astype(DTYPE), updated


def _product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """[batch, heads, group, count, k] @ [batch, heads, k, n], in float32."""
    if rows.shape[-2] > 1:
        return jnp.einsum("bhgck,bhkn->bhgcn", rows.astype(DTYPE), matrix, preferred_element_type=jnp.float32)
    # XLA fuses a sum with what comes before it, where a dot's operands would each take a kernel.
    return (rows[..., None].astype(jnp.float32) * matrix[:, :, None, None]).sum(-2)


def _stored(cache: jax.Array, entries: jax.Array, start: jax.Array) -> jax.Array:
    count, ring = entries.shape[2], cache.shape[2] - 1
    if count == 1:
        return jax.lax.dynamic_update_slice_in_dim(cache, entries, 1 + start % ring, axis=2)
    slots = 1 + (start + jnp.arange(count)) % ring
    return cache.at[:, :, slots[-ring:]].set(entries[:, :, -ring:], unique_indices=True)


def _positions_held(cache: jax.Array, length: jax.Array) -> jax.Array:
    """The position in each slot once `length` tokens are stored. It is negative where there is none."""
    slots = cache.shape[2]
    return length - 1 - (length - jnp.arange(slots)) % (slots - 1)
