"""The setting under which a row's bits do not depend on its batch."""

import contextlib

import jax
import jax.numpy as jnp

is_batch_invariant = jax.make_user_context(default_value=False)
"""Each `Op` keeps the value under which it was made, and the primitive restores it while that op's rules run."""


def batch_invariant() -> contextlib.AbstractContextManager[None]:
    """A context manager in which calls give each row, or token, the same bits in any batch.

    The number of rows, a row's place and its neighbours then change nothing, and neither does being the forward pass
    of a derivative. That holds on one kind of card and for one sharding, for `matmul`, `grouped_matmul` without a
    scatter, `moe`, `Router` and `moe_block`. The setting is read while tracing, and is part of `jit`'s cache key.
    """
    return is_batch_invariant(True)


def sum_in_order(terms: jax.Array, axis: int) -> jax.Array:
    """Returns the sum over a short axis, from its first entry to its last."""
    if terms.shape[axis] == 0:
        return terms.sum(axis)
    first, *rest = jnp.unstack(terms, axis=axis)
    return sum(rest, first)
