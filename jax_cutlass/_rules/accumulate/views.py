"""Applies the equations that index, transpose or reshard a weight to its FP8 copies too."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._core.sharding import mesh_axes
from jax_cutlass._formats import Fp8Array
from jax_cutlass._formats.fp8 import BLOCK
from jax_cutlass._rules.accumulate.jaxprs import Values, apply, full_spec, swapped

IDENTITIES = {"copy", "name", "stop_gradient", "jax_cutlass_weight"}
_RETYPING = {"pvary", "reduced_vary_cast_p", "preduced", "reshard", "sharding_constraint"}
_GATHERS = {"all_gather", "all_gather_invariant", "all_gather_reduced"}
_INDEXING = {"slice", "dynamic_slice", "gather", "squeeze", "reshape", "broadcast_in_dim", "unstack", "split", "rev"}
VIEWS = {*IDENTITIES, *_RETYPING, *_GATHERS, *_INDEXING, "transpose"}
"""The primitives that only move their first operand's elements, and so commute with a cast."""

_SIZES = "limit_indices", "slice_sizes", "new_sizes", "shape"


def view_in_fp8(equation: JaxprEqn, copy: Fp8Array, indices: Sequence[Any]) -> list[Fp8Array] | None:
    """Returns the copies of the equation's results, or None if it would cut or mix the blocks of `copy`."""
    kind, params, rank = equation.primitive.name, dict(equation.params), copy.ndim
    is_stored_swapped = copy.contract_axis == -2
    if kind == "transpose":
        if params["permutation"][-2:] == (rank - 1, rank - 2):
            copy, params["permutation"] = copy.mT, swapped(params["permutation"])
        if params["permutation"][-2:] != (rank - 2, rank - 1):
            return None
    elif kind in _GATHERS:
        axis = params["all_gather_dimension"]
        if not params["tiled"] or (axis >= rank - 2 and copy.shape[axis] % BLOCK):
            return None
        params["all_gather_dimension"] = swapped(range(rank), is_stored_swapped)[axis]
    elif kind in _INDEXING and not _keeps_matrices(equation):
        return None
    for name, value in params.items():
        if isinstance(value, NamedSharding):
            spec = stored_spec(copy, value.mesh, value.spec, equation.outvars[0].aval.ndim)  # type: ignore[attr-defined]
            if spec is None:
                return None
            params[name] = value.update(spec=spec)
        elif isinstance(value, jax.sharding.Sharding):
            return None

    def on_leaf(leaf: jax.Array) -> Values:
        sizes = {name: (*params[name][:-2], *leaf.shape[-2:]) for name in _SIZES if name in params}
        return apply(equation, [leaf, *indices], **params | sizes)

    leaves, tree = jax.tree.flatten(copy)
    return [jax.tree.unflatten(tree, results) for results in zip(*map(on_leaf, leaves), strict=True)]


def stored_spec(copy: Fp8Array, mesh: Any, spec: PartitionSpec, rank: int) -> PartitionSpec | None:
    """Returns the spec of both leaves of `copy`, or None if a shard would end inside a block."""
    entries = full_spec(spec, rank)
    if not has_whole_blocks(copy.shape, mesh, entries):
        return None
    return spec.update(partitions=swapped(entries, copy.contract_axis == -2))


def has_whole_blocks(shape: tuple[int, ...], mesh: Any, entries: Sequence[Any]) -> bool:
    shards = [math.prod(mesh.shape.get(axis, 1) for axis in mesh_axes(entry)) for entry in entries[-2:]]
    return all(count == 1 or length % (count * BLOCK) == 0 for length, count in zip(shape[-2:], shards, strict=True))


def _keeps_matrices(equation: JaxprEqn) -> bool:
    """Whether an indexing equation acts only on the axes before the last two."""
    kind, params = equation.primitive.name, equation.params
    before, *after = (atom.aval.shape for atom in (equation.invars[0], *equation.outvars))  # type: ignore[attr-defined]
    last, new_last = ((len(shape) - 2, len(shape) - 1) for shape in (before, after[0]))
    if any(shape[-2:] != before[-2:] for shape in after):
        return False
    if kind == "gather":
        numbers = params["dimension_numbers"]
        named = *numbers.collapsed_slice_dims, *numbers.start_index_map, *numbers.operand_batching_dims
        return numbers.offset_dims[-2:] == new_last and set(named).isdisjoint(last) and not _fills(params)
    if kind == "broadcast_in_dim":
        return params["broadcast_dimensions"][-2:] == new_last
    if kind == "reshape":
        return params["dimensions"] is None
    return set(params.get("dimensions", [params.get("axis")])).isdisjoint(last)


def _fills(params: dict[str, Any]) -> bool:
    """Whether a gather gives a chosen value for a bad index. The default, NaN, is the same in a copy."""
    fill = params["fill_value"]
    return params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP and fill is not None and not math.isnan(fill)
