"""Leaves that stand in for those that a packed array lacks, so that a checkpoint cannot change its meaning unseen.

Orbax matches a checkpoint to its target by the names and shapes of their leaves, and skips a leaf that is None in
either. A new name would shut out older checkpoints, so only a leaf that was None can tell it more. Such a field still
reads as None, but flattens to a stand-in. docs/storing.md describes them.
"""

import dataclasses
import sys
import weakref
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import GetAttrKey

from jax_cutlass._core.sharding import partition_spec, reshard, spec_of

Class = TypeVar("Class", bound=type)

ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct

_JIT_RESULTS = "reflatten_outputs_for_dispatch"
"""Here `jax.jit` takes the structure of later results from its first. Under another name, they would only be read."""
_ALREADY_READ: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class _Traced(tuple[Any, ...]):
    """The structure of an array that a JAX program computes. Its leaves come from no checkpoint, so none is read."""


def register(kind: Class) -> Class:
    """Makes a subclass of `Packed` a pytree. Its structure is the static fields, and the names of the stand-ins."""
    leaves = [field.name for field in dataclasses.fields(kind) if not field.metadata]
    statics = [field.name for field in dataclasses.fields(kind) if field.metadata.get("static")]

    def taken_apart(array: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """A decoding step flattens every weight at each call, so the array keeps the answer."""
        children, structure = [getattr(array, name) for name in leaves], [getattr(array, name) for name in statics]
        if not array._is_bare:
            structure.append(tuple(name for name in leaves if name in array._stand_ins))
            children = list(map(array._stand_ins.get, leaves, children))
        is_traced = isinstance(array.packed_v1, jax.core.Tracer)
        vars(array)["_flattened"] = tuple(children), (_Traced if is_traced else tuple)(structure)
        return array._flattened

    def flatten(array: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        children, structure = array._flattened or taken_apart(array)
        return children, _Traced(structure) if sys._getframe(1).f_code.co_name == _JIT_RESULTS else structure

    def flatten_with_keys(array: Any) -> tuple[list[tuple[GetAttrKey, Any]], tuple[Any, ...]]:
        children, structure = flatten(array)
        return list(zip(map(GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> Any:
        fields = dict(zip(leaves, children, strict=True))
        lacking = structure[len(statics)] if len(structure) > len(statics) else None
        stand_ins = {name: fields[name] for name in lacking or ()}
        array: Any = object.__new__(kind)
        vars(array).update(fields | dict.fromkeys(stand_ins), _is_bare=lacking is None, _stand_ins=stand_ins)
        vars(array).update(zip(statics, structure, strict=False))
        array._add_stand_ins()
        return array if lacking is None else array._reconciled(trusted=isinstance(structure, _Traced))

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, unflatten, flatten)
    return kind


def filled(value: int, shape: tuple[int, ...], like: Any, shared_axes: int) -> Any:
    """Bytes of one value that are placed as `like` is, and are sharded as it is along the first `shared_axes`."""
    if isinstance(like, np.ndarray):
        return np.full(shape, value, np.uint8)
    if isinstance(like, jax.core.Tracer):
        array, axes = jnp.full(shape, value, jnp.uint8), spec_of(like)[:shared_axes]  # type: ignore[arg-type]
        return reshard(array, jax.typeof(like).sharding.mesh, partition_spec(*axes)) if any(axes) else array
    sharding = like.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec.partitions[:shared_axes]))
    if isinstance(like, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, jnp.uint8, sharding=sharding)
    with jax.ensure_compile_time_eval():
        host = np.full(shape, value, np.uint8)
        return jax.make_array_from_callback(shape, sharding, host.__getitem__) if like.committed else jnp.asarray(host)


def has_numbers(leaf: Any) -> bool:
    """Whether a leaf can be read now, unlike a tracer, a spec or the gradient of integers."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
        return False
    return leaf.size > 0 and leaf.ndim > 0 and jnp.issubdtype(leaf.dtype, jnp.number) and not _is_deleted(leaf)


def local_rows(leaf: Any) -> np.ndarray:
    """What this process holds of a leaf, as rows of its last axis. It waits for no other process."""
    parts = [leaf] if getattr(leaf, "is_fully_addressable", True) else [each.data for each in leaf.addressable_shards]
    rows = [part.reshape(-1, part.shape[-1]) for part in jax.device_get(parts)]
    return np.concatenate(rows or [np.empty((0, leaf.shape[-1]), leaf.dtype)])


def is_unread(leaf: Any, meaning: Any) -> bool:
    """Whether a leaf has numbers that `mark_read` has not yet accepted with this meaning."""
    return (id(leaf), meaning) not in _ALREADY_READ and has_numbers(leaf)


def mark_read(leaf: Any, meaning: Any) -> None:
    """Spares the host a wait for the device each time that the same leaf passes through a `jax.tree.map`."""
    if isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer):
        _ALREADY_READ[id(leaf), meaning] = leaf


def _is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()
