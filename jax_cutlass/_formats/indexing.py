"""Indexes the leading axes of a quantized array's leaves."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_cutlass._core.sharding import MeshAxes, mesh_of, partition_spec, spec_of

Key = tuple[Any, ...]


def leading_key(key: Any, shape: tuple[int, ...], name: str) -> Key:
    """`key` with no `...`, and without the `:` at its end, if it leaves the last two axes of `shape` alone."""
    entries = [_as_index(entry) for entry in (key if type(key) is tuple else [key])]
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    spare = len(shape) - sum(map(_axes_taken, entries))
    if len(ellipses) > 1 or spare < 0:
        raise IndexError(f"{name} takes at most {len(shape)} indices and one `...`, got {key!r}.")
    for place in ellipses:
        entries[place : place + 1] = [slice(None)] * spare
    while entries and isinstance(entries[-1], slice) and entries[-1] == slice(None):
        entries.pop()
    if sum(map(_axes_taken, entries)) > len(shape) - 2:
        raise ValueError(
            f"only the leading axes of {name} can be indexed, since the last two are stored in blocks, got {key!r}. "
            "Index its .to_parts() or its .dequantize() instead."
        )
    axis = 0
    for entry in entries:
        if _holds_known_integers(entry) and np.any((entry < -shape[axis]) | (entry >= shape[axis])):
            raise IndexError(f"index {entry} is out of bounds for axis {axis} of {name}.")
        axis += _axes_taken(entry)
    return tuple(entries)


def take_of_each(tree: Any, key: Key) -> Any:
    """Indexes each leaf. Picking an expert is one dispatch, since eager indexing takes longer than saving one."""
    is_eager = all(
        isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)
    )
    return (_compiled_take if is_eager and all(type(entry) is int for entry in key) else _take_of_each)(tree, key)


def _take_of_each(tree: Any, key: Key) -> Any:
    return jax.tree.map(lambda leaf: take(leaf, key), tree)


_compiled_take = jax.jit(_take_of_each)


def take(leaf: Any, key: Key) -> Any:
    """`leaf[key]`. On an explicit mesh, the axes that remain stay sharded if they can."""
    if isinstance(leaf, np.ndarray) and all(entry is None or isinstance(entry, int | slice) for entry in key):
        return leaf[key]
    leaf = jnp.asarray(leaf)
    if not any(spec_of(leaf)):
        return leaf[key]
    # Arrays and integers are the program's arguments, and the rest of the key is static.
    static = tuple(map(_static, key))
    return _take_sharded(leaf, [entry for entry, fixed in zip(key, static, strict=True) if fixed is Ellipsis], static)


def _static(entry: Any) -> Any:
    """An index in hashable form, or `...` for integers. A mask must be static, since it decides the result's shape."""
    if entry is None or isinstance(entry, bool):
        return entry
    if isinstance(entry, slice):
        return slice, *(end if end is None else operator.index(end) for end in (entry.start, entry.stop, entry.step))
    if getattr(entry, "dtype", None) == np.bool_:
        return np.bool_, entry.shape, np.asarray(entry).tobytes()
    return Ellipsis


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _take_sharded(leaf: jax.Array, integers: list[Any], static: Key) -> jax.Array:
    remaining = iter(integers)

    def entry(fixed: Any) -> Any:
        if not isinstance(fixed, tuple):
            return next(remaining) if fixed is Ellipsis else fixed
        return slice(*fixed[1:]) if fixed[0] is slice else np.frombuffer(fixed[2], np.bool_).reshape(fixed[1])

    key, mesh = tuple(map(entry, static)), mesh_of(jax.typeof(leaf))
    shape = jax.eval_shape(lambda: jnp.zeros(leaf.shape, leaf.dtype)[key]).shape
    kept = zip(_remaining(spec_of(leaf), key, len(shape)), shape, strict=True)
    spec = partition_spec(*(() if n % math.prod(mesh.shape[axis] for axis in axes) else axes for axes, n in kept))
    with jax.sharding.use_abstract_mesh(mesh):
        options: Any = {"axes": mesh.explicit_axes, "out_sharding": NamedSharding(mesh, spec)}
        return jax.sharding.auto_axes(lambda leaf: leaf[key], **options)(leaf)


def _remaining(spec: tuple[MeshAxes, ...], key: Key, rank: int) -> list[MeshAxes]:
    """The mesh axes of each dimension of the result. Those that come from index arrays have none."""
    kept: list[MeshAxes] = []
    axis, picked = 0, []
    for entry in key:
        if entry is None or isinstance(entry, slice):
            kept.append(() if entry is None else spec[axis])
        else:
            picked.append(len(kept))
        axis += _axes_taken(entry)
    kept += spec[axis:]
    place = picked[0] if len(set(picked)) == 1 else 0  # As in NumPy, index arrays that stand apart go first.
    return [*kept[:place], *[()] * (rank - len(kept)), *kept[place:]]


def _as_index(entry: Any) -> Any:
    return np.asarray(entry, None if entry else np.int32) if isinstance(entry, list) else entry


def _holds_known_integers(entry: Any) -> bool:
    """Whether an index can be checked on the host. A JAX array is clamped instead, so that nothing waits for it."""
    return isinstance(entry, int | np.integer | np.ndarray) and np.asarray(entry).dtype.kind in "iu"


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    return entry.ndim if getattr(entry, "dtype", None) == np.bool_ else 1
