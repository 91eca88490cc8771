"""Splits a product over a mesh, from the shardings in its operands' types."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._core import on_shards
from jax_cutlass._core.collectives import psum, psum_scatter
from jax_cutlass._core.sharding import MeshAxes, mesh_axes, mesh_of, partition_spec, reshard, sum_unreduced
from jax_cutlass._formats import Quantized, float_dtype, is_float, leaf_specs
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.products.float16 import needs_widening, widened
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.products.portable import accumulator, addend
from jax_cutlass._rules.sharding.auto_axes import free_auto_axes, marked, missing_rows, padded
from jax_cutlass._rules.sharding.fsdp import Rounding
from jax_cutlass._rules.sharding.split_weights import product_as_stored

OutSharding = NamedSharding | PartitionSpec | None
Labels = Sequence[Hashable]
"""A name for each dimension of an array, as in einsum."""


def canonical_sharding(out_sharding: OutSharding, rank: int, *operands: Any) -> NamedSharding | None:
    """Returns `out_sharding` on an abstract mesh, with an entry for each of the result's `rank` dimensions."""
    if out_sharding is None:
        return None
    if isinstance(out_sharding, NamedSharding):
        mesh, spec = out_sharding.mesh.abstract_mesh, out_sharding.spec
        if (current := jax.sharding.get_abstract_mesh()).shape == mesh.shape:
            mesh = current  # Inside shard_map, it knows which axes are manual.
    elif isinstance(out_sharding, PartitionSpec):
        mesh, spec = mesh_of(*map(jax.typeof, jax.tree.leaves(operands))), out_sharding
    else:
        raise TypeError(f"out_sharding must be a PartitionSpec or a NamedSharding, got {out_sharding!r}.")
    entries = tuple(spec.partitions)
    if len(entries) > rank:
        raise ValueError(f"out_sharding must have at most {rank} entries, as the result has dimensions, got {spec}.")
    if any(axis not in mesh.explicit_axes for entry in entries for axis in mesh_axes(entry)):
        raise ValueError(
            f"out_sharding may name only explicit axes of the mesh, which are {mesh.explicit_axes}, got {spec}: "
            "use jax.set_mesh with a mesh that has those axes, of type AxisType.Explicit."
        )
    return (
        None if mesh.empty else NamedSharding(mesh, spec.update(partitions=(*entries, *[None] * (rank - len(entries)))))
    )


class Layout:
    """Which mesh axes split each dimension of a product. A mesh axis splits one dimension at most.

    An operand that is sharded in any other way is gathered first, which is what FSDP wants of a weight.
    """

    def __init__(self, out_labels: Labels, out_sharding: NamedSharding | None) -> None:
        self._axes: dict[Hashable, MeshAxes] = {}
        self._out_labels, self._out_sharding = out_labels, out_sharding

    def __getitem__(self, label: Hashable) -> MeshAxes:
        return self._axes.get(label, ())

    def split(self, label: Hashable, axes: MeshAxes) -> None:
        """Splits a dimension over those of `axes` that are still free, unless it is split already."""
        taken = sum(self._axes.values(), ())
        self._axes[label] = self[label] or tuple(axis for axis in axes if axis not in taken)

    def split_contraction(self, label: Hashable, in_x: MeshAxes, in_w: MeshAxes) -> None:
        """Splits a contracted dimension where both operands have it split already."""
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(in_x, in_w, strict=False))
        self.split(label, tuple(axis for axis, _ in shared))

    def split_like_result(self, *labels: Hashable) -> None:
        """Splits these dimensions of the result as `out_sharding` asks."""
        for label, axes in zip(self._out_labels, self._wanted(), strict=True):
            if label in labels:
                self.split(label, axes)

    def run(
        self,
        local: Callable[[GroupedProduct, ProductOperands], Array],
        op: GroupedProduct,
        operands: ProductOperands,
        labels: ProductOperands,
        rows: Hashable = None,
    ) -> Array:
        """Calls `local` on each device's share, and sums over the split dimensions that the result lacks.

        `rows` labels a grouped product's work rows, which are split over the mesh's `Auto` axes too.
        """
        op, operands = _with_room_for_sums(op, operands)
        missing = None if rows is None else self._split_over_auto_axes(rows, operands, labels)
        if missing is None:
            return self._as_asked(self._run(local, op, operands, labels))

        def on_some_rows(op: GroupedProduct, share: ProductOperands) -> Array:
            return local(op, share._replace(group_sizes=marked(share.group_sizes)))

        operands = ProductOperands._make(
            padded(operand, names.index(rows), missing) if _has(operand, names, rows) else operand
            for operand, names in zip(operands, labels, strict=True)
        )
        out = self._run(on_some_rows, op, operands, labels)
        if missing and rows in self._out_labels:
            out = lax.slice_in_dim(out, 0, -missing, axis=self._out_labels.index(rows))
        return self._as_asked(out)

    def _split_over_auto_axes(self, rows: Hashable, operands: ProductOperands, labels: ProductOperands) -> int | None:
        """Returns how many rows of padding that needs, or None if they stay as they are."""
        mesh = mesh_of(*map(jax.typeof, jax.tree.leaves(operands)))
        operand, names = next(pair for pair in zip(operands, labels, strict=True) if _has(*pair, rows))
        auto_axes = free_auto_axes(mesh)
        missing = missing_rows(operand.shape[names.index(rows)], mesh, self[rows], auto_axes)
        if missing is None:
            return None
        axes = self._axes | {rows: self[rows] + auto_axes}
        if isinstance(operand, Quantized):
            try:
                leaf_specs(operand, partition_spec(*(axes.get(label, ()) for label in names)))
            except ValueError:  # A shard would end inside a block.
                return None
        self._axes = axes
        return missing

    def _run(
        self,
        local: Callable[[GroupedProduct, ProductOperands], Array],
        op: GroupedProduct,
        operands: ProductOperands,
        labels: ProductOperands,
    ) -> Array:
        def as_stored(op: GroupedProduct, share: ProductOperands, copy: Any) -> Array:
            share = share._replace(w=rounding.from_copy(share.x, share.w, copy))
            return product_as_stored(functools.partial(local, op), share, labels, self._out_labels)

        summed = sum((axes for label, axes in self._axes.items() if label not in self._out_labels), ())
        specs = ProductOperands._make(
            leaf_specs(operand, partition_spec(*(self[label] for label in names or ())))
            for operand, names in zip(operands, labels, strict=True)
        )
        element = jnp.dtype(jnp.float16 if op.widened else operands.x.dtype if is_float(operands.x) else jnp.float32)
        rounding = Rounding(element, op.quantize, op.implementation)
        copy = rounding.copy_to_gather(operands.w, specs.w)
        copy_specs = leaf_specs(copy, specs.w)
        if not summed:
            out_spec = partition_spec(*(self[label] for label in self._out_labels))
            return on_shards(functools.partial(as_stored, op), [operands, copy], [specs, copy_specs], out_spec)

        scattered = self._scattered(summed)
        asked = () if self._out_sharding is None or operands.c is not None else self._out_sharding.spec.unreduced
        unreduced = tuple(axis for axis in summed if axis in asked)
        out_spec = partition_spec(
            *(self[label] + axes for label, axes in zip(self._out_labels, scattered, strict=True))
        )
        bias_axes = sum((axes for label, axes in self._axes.items() if label in labels.x and label in labels.w), ())
        # Shards that differ only in their groups fill different rows, so their sum is exact in any dtype.
        exact = summed == self["g"] and operands.scatter is None and operands.c is None
        partial = op if exact else dataclasses.replace(op, out_dtype=accumulator(float_dtype(operands.x)))

        def sum_of_shares(share: ProductOperands, copy: Any) -> Array:
            if bias_axes and share.bias is not None:
                share = share._replace(bias=jnp.where(lax.axis_index(bias_axes) == 0, share.bias, 0))
            out = as_stored(partial, share, copy)
            for dimension, axes in enumerate(scattered):
                out = psum_scatter(out, axes, dimension) if axes else out
            out = psum(out, tuple(axis for axis in summed if axis not in sum(scattered, unreduced)))
            return out[None].astype(op.out_dtype) if unreduced else out

        no_addend = {"c": None, "beta": None}
        shares = [operands._replace(**no_addend), copy], [specs._replace(**no_addend), copy_specs]
        if unreduced:
            return sum_unreduced(on_shards(sum_of_shares, *shares, PartitionSpec(unreduced, *out_spec)))
        out = on_shards(sum_of_shares, *shares, out_spec)
        if operands.c is not None:
            out += addend(reshard(operands.c, mesh_of(jax.typeof(out)), out_spec).astype(out.dtype), operands.beta)
        return out.astype(op.out_dtype)

    def _wanted(self) -> list[MeshAxes]:
        if self._out_sharding is None:
            return [() for _ in self._out_labels]
        return [mesh_axes(entry) for entry in self._out_sharding.spec.partitions]

    def _scattered(self, summed: MeshAxes) -> list[MeshAxes]:
        """For each dimension of the result, the summed axes that a reduce-scatter can leave it split over."""
        scattered = []
        for label, wanted in zip(self._out_labels, self._wanted(), strict=True):
            extra = tuple(axis for axis in wanted if axis in summed)
            scattered.append(extra if wanted[: len(self[label] + extra)] == self[label] + extra else ())
        return scattered

    def _as_asked(self, out: Array) -> Array:
        asked = self._out_sharding
        return out if asked is None else reshard(out, asked.mesh.abstract_mesh, asked.spec)


def _with_room_for_sums(op: GroupedProduct, operands: ProductOperands) -> tuple[GroupedProduct, ProductOperands]:
    """Returns the same product, with float16 operands in float32 if their gradients may be summed between devices."""
    if not needs_widening(operands.x, operands):
        return op, operands
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(operands)]
    # `c` is split like the result, so it can stay as it is, and be updated in place, unless shard_map shares it.
    shares_c = operands.c is not None and jax.typeof(operands.c).manual_axis_type.varying != set().union(*varying)
    wide = widened(operands)
    return dataclasses.replace(op, widened=True), wide if shares_c else wide._replace(c=operands.c)


def _has(operand: Any, names: Labels | None, label: Hashable) -> bool:
    return operand is not None and label in (names or ())
