"""Collectives over the manual axes of `shard_map`, clear of what JAX and XLA cannot compile on partly manual meshes."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._core.invariance import is_batch_invariant, sum_in_order

Tree = TypeVar("Tree")

_MIN_TRADED = 2**16
"""A smaller share is transposed sooner than another collective starts."""


def vary_together(tree: Tree) -> Tree:
    """Marks each leaf as varying over every manual axis that any leaf varies over.

    The cast's transpose is the `psum` that a replicated operand's gradient needs, so it goes outside any `custom_vjp`.
    """

    def varying(leaf: Any) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    def cast(leaf: jax.Array) -> jax.Array:
        if reduced := jax.typeof(leaf).manual_axis_type.reduced & axes:  # Their gradient is left unsummed.
            leaf = lax.pcast(leaf, tuple(sorted(reduced, key=str)), to="varying")
        missing = tuple(sorted(axes - varying(leaf), key=str))
        return lax.pcast(_summable(leaf), missing, to="varying").astype(leaf.dtype) if missing else leaf

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(cast, tree)


def psum(share: jax.Array, axes: Any) -> jax.Array:
    """Returns `lax.psum`, on any mesh."""
    if _needs_order(axes):
        count, index = lax.axis_size(axes), lax.axis_index(axes)
        parts = jnp.pad(share.ravel(), (0, -share.size % count)).reshape(count, -(-share.size // count))
        # Each device sums one part, so the last sum adds only zeros.
        own = jnp.where(jnp.arange(count, dtype=index.dtype)[:, None] == index, _scatter_in_order(parts, axes, 0), 0)
        return lax.psum(_summable(own), axes).astype(share.dtype).ravel()[: share.size].reshape(share.shape)
    return lax.psum(_summable(share), axes).astype(share.dtype)


def psum_scatter(share: jax.Array, axes: Any, dimension: int) -> jax.Array:
    """Returns a tiled `lax.psum_scatter`, on any mesh."""
    if _needs_order(axes):
        return _scatter_in_order(share, axes, dimension)
    if not _explicit_axes_remain():
        return lax.psum_scatter(_summable(share), axes, scatter_dimension=dimension, tiled=True).astype(share.dtype)
    size = share.shape[dimension] // lax.axis_size(axes)
    total, first = vary_together((psum(share, axes), lax.axis_index(axes) * size))
    return lax.dynamic_slice_in_dim(total, first, size, dimension)


def all_gather(share: jax.Array, axes: Any, dimension: int) -> jax.Array:
    """Returns a tiled `lax.all_gather` that has a gradient on any mesh."""
    to = "invarying" if _explicit_axes_remain() else "varying"
    return lax.all_gather(_summable(share), axes, axis=dimension, tiled=True, to=to).astype(share.dtype)


def all_gather_in_place(share: jax.Array, axes: Any, dimension: int) -> jax.Array:
    """Returns `all_gather` of a stack of matrices, and where it pays, spares XLA a transposition of the result.

    XLA gathers only along the outermost dimension. So the devices first trade their shares for whole matrices, which
    moves and reorders only a share. With fewer than four devices, that is more than the transposition costs.
    """
    count = lax.axis_size(axes)
    is_large = share.ndim >= 3 and isinstance(share.size, int) and share.size >= _MIN_TRADED
    if dimension and is_large and count >= 4 and len(share) % count == 0 and not _explicit_axes_remain():
        share, dimension = lax.all_to_all(share, axes, 0, dimension, tiled=True), 0
    return all_gather(share, axes, dimension)


def _needs_order(axes: Any) -> bool:
    """NCCL's order of summing depends on the message's size and on an element's place in it."""
    return is_batch_invariant.value and lax.axis_size(axes) > 2


def _scatter_in_order(share: jax.Array, axes: Any, dimension: int) -> jax.Array:
    count, shape = lax.axis_size(axes), share.shape
    by_device = share.reshape(*shape[:dimension], count, shape[dimension] // count, *shape[dimension + 1 :])
    terms = lax.all_to_all(by_device, axes, dimension, dimension)
    wide = terms.astype(jnp.float32) if terms.dtype.itemsize < 4 else terms
    return sum_in_order(wide, dimension).astype(share.dtype)


def _explicit_axes_remain() -> bool:
    """JAX cannot lower a reduce-scatter while they do, as under a vmap over a sharded axis."""
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def _summable(share: jax.Array) -> jax.Array:
    """XLA's CPU compiler aborts on a bfloat16 sum over a mesh that is only partly manual."""
    aborts = not jax.sharding.get_abstract_mesh().are_all_axes_manual and jax.default_backend() == "cpu"
    return share.astype(jnp.float32) if aborts and share.dtype == jnp.bfloat16 else share
