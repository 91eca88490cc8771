"""Splits rows over a mesh's `Auto` axes. XLA cannot partition a custom call, so each device would do all the work."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from jax_cutlass._core import bind
from jax_cutlass._core.annotation import AnnotationOperands, AutoSplit
from jax_cutlass._core.sharding import MeshAxes, has_auto_axes


def free_auto_axes(mesh: AbstractMesh) -> MeshAxes:
    """Returns the `Auto` axes that no `vmap` has taken as its `spmd_axis_name`."""
    if not has_auto_axes(mesh):
        return ()
    taken: set[str] = set()

    def probe() -> None:
        # JAX has no way to ask, but what a vmap broadcasts inside shard_map varies over the taken axes.
        taken.update(jax.typeof(jax.vmap(lambda: jnp.int32(0), axis_size=1)()).manual_axis_type.varying)

    with jax.sharding.use_abstract_mesh(mesh):
        jax.make_jaxpr(jax.shard_map(probe, in_specs=(), out_specs=None, axis_names=set(mesh.auto_axes)))()
    free = tuple(axis for axis in mesh.auto_axes if axis not in taken)
    return free if count_shards(mesh, free) > 1 else ()


def count_shards(mesh: AbstractMesh, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def missing_rows(length: Any, mesh: AbstractMesh, explicit_axes: MeshAxes, auto_axes: MeshAxes) -> int | None:
    """Returns the padding with which a dimension that `explicit_axes` split divides over `auto_axes` too, if any
    serves.
    """
    if not auto_axes or jax.export.is_symbolic_dim(length) or length == 0:
        return None
    missing = -length % count_shards(mesh, explicit_axes + auto_axes)
    return None if missing and explicit_axes else missing


def padded(array: Array, dimension: int, missing: int, fill: int = 0) -> Array:
    widths = [(0, missing if each == dimension else 0) for each in range(array.ndim)]
    return jnp.pad(array, widths, constant_values=jnp.array(fill, array.dtype)) if missing else array


def marked(array: Array) -> Array:
    """Passes on one device's array, and has lowering and `explain` say what became of the weights."""
    return bind(AutoSplit(), AnnotationOperands(array))
