"""Takes operands from explicit meshes to one device's share."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_cutlass._core.collectives import all_gather_in_place

MeshAxes = tuple[str, ...]


def mesh_of(*avals: Any) -> AbstractMesh:
    """Returns the current mesh, or else the one in these types. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def has_auto_axes(mesh: AbstractMesh) -> bool:
    """Whether XLA has devices of `mesh` to shard over as it sees fit."""
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def mesh_axes(entry: str | MeshAxes | None) -> MeshAxes:
    """Returns one entry of a `PartitionSpec`, as a tuple."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def partition_spec(*dimensions: MeshAxes) -> PartitionSpec:
    """Returns the inverse of `spec_of`."""
    return PartitionSpec(*(axes or None for axes in dimensions))


def spec_of(array: jax.Array) -> tuple[MeshAxes, ...]:
    """For each dimension of `array`, the explicit mesh axes that it is sharded over."""
    return tuple(map(mesh_axes, jax.typeof(array).sharding.spec.partitions))


def reshard(array: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """Returns `jax.reshard`, whether or not `mesh` is the current one. `Auto` axes in `spec` are left to XLA."""
    explicit = [tuple(a for a in mesh_axes(entry) if a not in mesh.auto_axes) or None for entry in spec.partitions]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(array, NamedSharding(mesh, spec.update(partitions=tuple(explicit))))


def placed_like(array: jax.Array, like: jax.Array) -> jax.Array:
    """Returns `array` with the rank of `like`, and sharded as its last dimensions are, so that the two broadcast."""
    spec = spec_of(like)[like.ndim - array.ndim :]
    if spec != spec_of(array):
        array = reshard(array, mesh_of(jax.typeof(like), jax.typeof(array)), partition_spec(*spec))
    return lax.expand_dims(array, range(like.ndim - array.ndim))


def on_shards(function: Callable[..., Any], operands: Sequence[Any], in_specs: Sequence[Any], out_specs: Any) -> Any:
    """Calls `function` on each device's share of `operands`, as `in_specs` split them. If they split none, on all.

    Specs are pytree prefixes, as for `jax.shard_map`. JAX derives the gradients' collectives from the resharding
    and the map, so this goes outside any `custom_vjp`.

    Each call traces anew. So that a second eager call compiles nothing, a public function checks its arguments and then
    comes here from a module-level `jax.jit(..., inline=...)`, with its options static.
    """
    leaves, tree = jax.tree.flatten(tuple(operands))
    wanted = jax.tree.leaves(jax.tree.broadcast(tuple(in_specs), tuple(operands)))
    splitting = {axis for spec in wanted for axis in _axes_in(spec)}
    others = [*(jax.typeof(leaf).sharding.spec for leaf in leaves), *jax.tree.leaves(out_specs)]
    mesh = mesh_of(*map(jax.typeof, leaves))
    if not splitting and not any(_axes_in(spec) or spec.reduced or spec.unreduced for spec in others):
        return function(*operands)

    gathered = [_gathered_inside(mesh, leaf, spec, splitting) for leaf, spec in zip(leaves, wanted, strict=True)]
    specs = [
        partition_spec(*map(operator.add, _padded(spec, len(extra)), extra))
        for spec, extra in zip(wanted, gathered, strict=True)
    ]
    reduced = [_reduced_axes(leaf, spec, splitting) for leaf, spec in zip(leaves, specs, strict=True)]
    in_map = [PartitionSpec(axes, *spec) if axes else spec for spec, axes in zip(specs, reduced, strict=True)]

    def local(shares: list[jax.Array]) -> Any:
        shares = [share[0] if axes else share for share, axes in zip(shares, reduced, strict=True)]
        return function(*jax.tree.unflatten(tree, map(_gather_share, shares, gathered)))

    stay_auto = mesh.auto_axes and splitting.isdisjoint(mesh.auto_axes)

    def mapped(leaves: list[jax.Array]) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            # JAX cannot lower the residuals of a nested shard_map, so there the backward pass starts from the operands.
            body = jax.checkpoint(local, prevent_cse=False) if mesh.manual_axes else local
            # No names means every axis that vmap has not taken. Some collectives do not lower with fewer.
            names = {axis for spec in jax.tree.leaves((in_map, out_specs)) for axis in _axes_in(spec) if stay_auto}
            run = jax.shard_map(body, in_specs=(in_map,), out_specs=out_specs, axis_names=names)
            return run(list(map(functools.partial(_placed, mesh), leaves, specs, reduced)))

    # Outside jit, shard_map would run operation by operation and need a concrete mesh.
    return jax.jit(mapped)(leaves)


def _axes_in(spec: PartitionSpec) -> MeshAxes:
    return sum(map(mesh_axes, spec.partitions), ())


def _padded(spec: PartitionSpec, rank: int) -> list[MeshAxes]:
    return [*map(mesh_axes, spec.partitions), *[()] * (rank - len(spec.partitions))]


def _reduced_axes(array: jax.Array, spec: PartitionSpec, splitting: set[str]) -> MeshAxes:
    """Returns the axes over which `array`'s gradient is a sum that its type asks to leave for later."""
    return tuple(sorted((jax.typeof(array).sharding.spec.reduced & splitting) - set(_axes_in(spec)), key=str))


def _placed(mesh: AbstractMesh, array: jax.Array, spec: PartitionSpec, reduced: MeshAxes) -> jax.Array:
    """Returns `array` as `spec` splits it.

    With `reduced` axes, it gains a first dimension with a copy for each device there.

    The transpose of that is an unreduced sum. `shard_map` takes `reduced` specs too, but not under `vmap`, nor beside
    axes that stay automatic.
    """
    array = reshard(array, mesh, spec.update(reduced=frozenset(reduced)))
    if not reduced:
        return array
    shape = math.prod(mesh.shape[axis] for axis in reduced), *array.shape
    sharding = NamedSharding(mesh, partition_spec(reduced, *spec_of(array)))
    return lax.broadcast_in_dim(array, shape, range(1, len(shape)), out_sharding=sharding)


def sum_unreduced(terms: jax.Array) -> jax.Array:
    """Returns the sum over the first dimension, which has a term on each device, as a type that leaves them where they
    are.
    """
    mesh, (axes, *others) = mesh_of(jax.typeof(terms)), spec_of(terms)
    spec = partition_spec(*others).update(unreduced=frozenset(axes))
    with jax.sharding.use_abstract_mesh(mesh):
        return lax.reduce_sum(terms, (0,), out_sharding=NamedSharding(mesh, spec))


def _gathered_inside(
    mesh: AbstractMesh, array: jax.Array, wanted: PartitionSpec, splitting: set[str]
) -> list[MeshAxes]:
    """For each dimension, the axes to gather inside the map, as they split the other operands (FSDP).

    The gradient is then one reduce-scatter. Gathering by `reshard` makes it one all-reduce and a slice, which is better
    if it is summed over other axes too: two collectives in turn would move more, and round the sum twice.
    """
    free = splitting - set(_axes_in(wanted))
    gathered = [
        has[len(wants) :] if has[: len(wants)] == wants and free.issuperset(has[len(wants) :]) else ()
        for has, wants in zip(spec_of(array), _padded(wanted, array.ndim), strict=True)
    ]
    aval = jax.typeof(array)
    others = free - set(sum(gathered, ())) - aval.sharding.spec.reduced
    sums_twice = array.dtype == jnp.bfloat16 and any(mesh.shape[axis] > 1 for axis in others)
    return [()] * array.ndim if sums_twice else gathered


def _gather_share(share: jax.Array, axes_by_dimension: list[MeshAxes]) -> jax.Array:
    for dimension, axes in enumerate(axes_by_dimension):
        if axes:
            share = all_gather_in_place(share, axes, dimension)
    return share
