"""Collectives over the manual axes of `shard_map`, clear of what JAX and XLA cannot compile on partly manual meshes."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")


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
    return lax.psum(_summable(share), axes).astype(share.dtype)


def psum_scatter(share: jax.Array, axes: Any, dimension: int) -> jax.Array:
    """Returns a tiled `lax.psum_scatter`, on any mesh."""
    if not _explicit_axes_remain():
        return lax.psum_scatter(_summable(share), axes, scatter_dimension=dimension, tiled=True).astype(share.dtype)
    size = share.shape[dimension] // lax.axis_size(axes)
    total, first = vary_together((psum(share, axes), lax.axis_index(axes) * size))
    return lax.dynamic_slice_in_dim(total, first, size, dimension)


def all_gather(share: jax.Array, axes: Any, dimension: int) -> jax.Array:
    """Returns a tiled `lax.all_gather` that has a gradient on any mesh."""
    to = "invarying" if _explicit_axes_remain() else "varying"
    return lax.all_gather(_summable(share), axes, axis=dimension, tiled=True, to=to).astype(share.dtype)


def _explicit_axes_remain() -> bool:
    """JAX cannot lower a reduce-scatter while they do, as under a vmap over a sharded axis."""
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def _summable(share: jax.Array) -> jax.Array:
    """XLA's CPU compiler aborts on a bfloat16 sum over a mesh that is only partly manual."""
    aborts = not jax.sharding.get_abstract_mesh().are_all_axes_manual and jax.default_backend() == "cpu"
    return share.astype(jnp.float32) if aborts and share.dtype == jnp.bfloat16 else share
