"""Joins float or quantized arrays, with `stack` and `concatenate`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import mesh_of, partition_spec
from jax_cutlass._formats.base import Quantized, logical_spec
from jax_cutlass._formats.common_forms import common_form
from jax_cutlass._formats.split_array import ROWS, K, SplitArray


def stack(arrays: Iterable[Any]) -> Any:
    """Joins arrays of one shape along a new first axis, as experts are joined. No value changes.

    They are float arrays, or quantized ones of one class. Those that differ in group size, zero points, `g_idx` or
    the like are brought to a common form. Where there is none, it raises `ValueError` and says why.
    """
    parts = _parts(arrays)
    _check_shapes(parts, None)
    return _join(parts, None) if isinstance(parts[0], Quantized) else jnp.stack(parts)


def concatenate(arrays: Iterable[Any], axis: int) -> Any:
    """Joins arrays along a logical axis, as the weights of q, k and v are joined. It is otherwise like `stack`."""
    parts = _parts(arrays)
    rank = parts[0].ndim
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis must be a Python int, got {axis!r}. Under jax.jit, make it a static argument.")
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1} for arrays of shape {parts[0].shape}, got {axis}.")
    axis = int(axis) % rank
    _check_shapes(parts, axis)
    if not isinstance(parts[0], Quantized):
        return jnp.concatenate(parts, axis)
    parts = [part for part in (_unsplit(parts) if axis >= rank - 2 else parts) if part.shape[axis]] or parts[:1]
    return parts[0]._with_stand_ins() if len(parts) == 1 else _join(parts, axis)


def _parts(arrays: Iterable[Any]) -> list[Any]:
    if not isinstance(arrays, Iterable):
        raise TypeError(f"arrays must be a sequence of arrays, got {type(arrays).__name__}.")
    parts = [each._checked() if isinstance(each, Quantized) else check.as_array("arrays", each) for each in arrays]
    if not parts:
        raise ValueError("arrays must hold at least one array, got none.")
    if len({jax.tree.structure(part) for part in parts}) > 1:
        parts = _unsplit(parts)
    kinds = {type(part).__name__ if isinstance(part, Quantized) else "a plain array" for part in parts}
    if len(kinds) > 1:
        raise TypeError(
            f"arrays must be all plain, or all of one quantized class, got {' and '.join(sorted(kinds))}: "
            "join their .dequantize(), or quantize them alike."
        )
    return parts if isinstance(parts[0], Quantized) else _in_one_dtype(parts)


def _unsplit(parts: list[Any]) -> list[Any]:
    return [part._whole()._checked() if isinstance(part, SplitArray) else part for part in parts]


def _in_one_dtype(parts: list[Any]) -> list[Any]:
    """Casts floats to a common dtype. Others are refused, since JAX's promotion would round integers to floats."""
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1:
        return parts
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        raise TypeError(
            f"arrays must be all floats, or share a dtype, got {' and '.join(sorted(map(str, dtypes)))}: cast them."
        )
    return [part.astype(jnp.float64 if np.dtype(np.float64) in dtypes else jnp.float32) for part in parts]


def _check_shapes(parts: Sequence[Any], axis: int | None) -> None:
    def others(part: Any) -> list[int | None]:
        return [None if each == axis else length for each, length in enumerate(part.shape)]

    for place, part in enumerate(parts):
        if others(part) != others(parts[0]):
            but = "" if axis is None else f" but for axis {axis}"
            raise ValueError(f"arrays must have one shape{but}, got {parts[0].shape} at 0 and {part.shape} at {place}.")


def _join(parts: list[Any], axis: int | None) -> Any:
    """Joins along a logical `axis`, or a new one. The result is sharded like the first explicitly sharded part."""
    form = common_form(parts, _stored_axis(parts[0], axis))
    sharded = next((part for part in parts if any(logical_spec(part))), None)
    if sharded is None:
        return _joined(parts, form, axis)
    mesh = mesh_of(jax.typeof(jax.tree.leaves(sharded)[0]))
    return _joined_on(parts, form, axis, mesh, partition_spec(*[()] * (axis is None), *logical_spec(sharded)))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _joined_on(parts: list[Any], form: Any, axis: int | None, mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    join = functools.partial(_joined, axis=axis)
    whole = jax.eval_shape(join, *jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (parts, form)))
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), whole._specs_on(mesh, spec))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(join, axes=mesh.explicit_axes, out_sharding=shardings)(parts, form)


@functools.partial(jax.jit, static_argnames="axis")
def _joined(parts: list[Any], form: Callable[[list[Any]], list[Any]], axis: int | None) -> Any:
    return _joined_leaves(form(parts), axis)._with_stand_ins()


def _joined_leaves(parts: list[Any], axis: int | None) -> Any:
    if axis is None:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
    along = _stored_axis(parts[0], axis)
    if along is None:
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts)

    def joined_leaf(axes: str, *leaves: Any) -> Any:
        """The form has made a leaf that lacks the axis the same in all the parts."""
        return jnp.concatenate(leaves, axes.index("j") - len(axes)) if "j" in axes else leaves[0]

    marks = (("j",), ()) if along == ROWS else ((), ("j",))
    leaf_axes = parts[0]._leaf_specs(lambda *last: "".join("j" if axes else "." for axes in last), *marks)
    lengths = [part._stored_shape()[along] for part in parts]
    sides = list(parts[0]._stored_shape()[-2:])
    sides[along] = sum(lengths)
    alike = (dataclasses.replace(part, uneven_lengths=leaf_axes.uneven_lengths) for part in parts)
    whole = jax.tree.map(joined_leaf, leaf_axes, *alike)._with_lengths(*sides)
    if all(length % whole._padding()[along] == 0 for length in lengths[:-1]):
        return whole
    unpacked = (part._stored_parts() for part in parts)  # There would be padding between them.
    return whole._with_parts(*jax.tree.map(lambda *pieces: jnp.concatenate(pieces, along), *unpacked))


def _stored_axis(array: Quantized, axis: int | None) -> int | None:
    if axis is None or axis < array.ndim - 2:
        return None
    return K if axis - array.ndim == array.contract_axis else ROWS
