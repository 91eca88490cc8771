"""A marked leaf with its copies, and how indexing and `shard_map` carry those along."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jax_cutlass._core import bind, on_shards
from jax_cutlass._core.sharding import has_auto_axes, mesh_of, spec_of
from jax_cutlass._formats import Fp8Array
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK
from jax_cutlass._rules.accumulate.jaxprs import Values, apply, full_spec
from jax_cutlass._rules.accumulate.views import has_whole_blocks, stored_spec, view_in_fp8
from jax_cutlass._rules.products.quantize import Quantize, QuantizeOperands


class Form(NamedTuple):
    """A leaf after these casts and then, perhaps, in FP8 for both passes."""

    casts: tuple[str, ...]
    quantizer: str = ""
    """The `implementation` that quantizes it, with "any" for None."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A view of a marked leaf, beside the same view of each of that leaf's copies."""

    value: Any
    copies: dict[Form, Any]
    leaf: int = dataclasses.field(metadata={"static": True})
    casts: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    """These have made `value` from the leaf."""
    origin: "tuple[Weight, Any] | None" = None
    """If it is a scan's slice, the stack and the index. XLA would copy the slice itself into an inner loop."""

    @classmethod
    def of(cls, value: Array, leaf: int, forms: Collection[Form] = ()) -> "Weight":
        copies = {}
        for form in sorted(forms):
            cast = functools.reduce(lax.convert_element_type, form.casts, value)
            copies[form] = _in_fp8(cast, form.quantizer) if form.quantizer else cast
        return cls(value, {form: copy for form, copy in copies.items() if copy is not None}, leaf)

    def cast(self, form: Form) -> "Weight":
        value = self.copies[form] if form in self.copies else self.value.astype(form.casts[-1])
        origin = self.origin and (self.origin[0].cast(form), self.origin[1])
        return Weight(value, self.copies, self.leaf, form.casts, origin)

    def alone(self, *, keeps_fp8: bool = True) -> "Weight":
        """Returns it without its origin and, where they would be cut inside a block, without its FP8 copies."""
        copies = {form: copy for form, copy in self.copies.items() if keeps_fp8 or not form.quantizer}
        return Weight(self.value, copies, self.leaf, self.casts)

    def views(self, equation: JaxprEqn, indices: Values) -> list["Weight"]:
        """Returns the results of an equation that only moves elements."""
        values, kind = apply(equation, [self.value, *indices]), equation.primitive.name
        if kind == "reshard" and jax.typeof(values[0]) == jax.typeof(self.value):
            return [self]
        viewed: dict[Form, Any] = {}
        for form, copy in self.copies.items():
            if not form.quantizer:
                viewed[form] = apply(equation, [copy, *indices])
            elif all(both := [view_in_fp8(equation, each, indices) for each in copy]):
                viewed[form] = list(zip(*both, strict=True))
        origin = (self.origin[0].views(equation, [])[0], self.origin[1]) if self.origin and kind == "pvary" else None
        return [
            Weight(value, {form: results[i] for form, results in viewed.items()}, self.leaf, self.casts, origin)
            for i, value in enumerate(values)
        ]

    def split_by(self, mesh: Any, spec: PartitionSpec) -> tuple["Weight", "Weight"]:
        """Returns what enters a `shard_map` that takes `value` by `spec`, and its specs."""
        w = self.alone(keeps_fp8=has_whole_blocks(self.value.shape, mesh, full_spec(spec, self.value.ndim)))
        specs = {
            form: tuple(stored_spec(each, mesh, spec, each.ndim) for each in copy) if form.quantizer else spec
            for form, copy in w.copies.items()
        }
        pair = w, Weight(spec, specs, w.leaf, w.casts)
        if self.origin is None:
            return pair
        stacks = self.origin[0].split_by(mesh, stacked_spec(spec))
        origins = zip(stacks, (self.origin[1], PartitionSpec()), strict=True)
        w, its_specs = (dataclasses.replace(each, origin=origin) for each, origin in zip(pair, origins, strict=True))
        return w, its_specs


def stacked_spec(spec: PartitionSpec) -> PartitionSpec:
    return spec.update(partitions=(None, *spec.partitions))


def is_weight(value: Any) -> bool:
    return isinstance(value, Weight)


def plain(tree: Any) -> Any:
    """Returns `tree` with each `Weight`'s value in its place."""
    return jax.tree.map(lambda value: value.value if is_weight(value) else value, tree, is_leaf=is_weight)


def _in_fp8(w: Array, quantizer: Any) -> tuple[Fp8Array, ...] | None:
    mesh, spec = mesh_of(jax.typeof(w)), jax.typeof(w).sharding.spec
    if w.ndim < 2 or spec.reduced or not has_whole_blocks(w.shape, mesh, spec_of(w)):
        return None
    # XLA partitions the portable path, where it would gather the whole stack for a kernel.
    implementation: Any = "xla" if has_auto_axes(mesh) else None if quantizer == "any" else quantizer
    op = Quantize(implementation=implementation, block=WEIGHT_BLOCK, contract_axes=(-2, -1))
    shapes = op.results(QuantizeOperands(jax.ShapeDtypeStruct(w.shape, w.dtype)))  # type: ignore[arg-type]
    specs = tuple(stored_spec(copy, mesh, spec, w.ndim) for copy in shapes)
    return on_shards(lambda share: bind(op, QuantizeOperands(share)), [w], [spec], specs)
