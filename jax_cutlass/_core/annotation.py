"""Carries a fact about a traced call to `explain` or to lowering, through JAX's caches and transformations."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from jax_cutlass._core.op import Composite, Implementation
from jax_cutlass._core.primitive import bind


class AnnotationOperands(NamedTuple):
    indices: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Annotation(Composite[AnnotationOperands]):
    """Returns its operand, which the call goes on to use and does not differentiate, and compiles to nothing."""

    implementation: Implementation = "xla"
    elements: int = 1
    """How many calls `vmap` has made of it."""

    def row(self) -> tuple[str, str] | None:
        """Returns the `kernel` and `reason` of its row in `explain`, if it has one."""
        return None

    def results(self, operands: AnnotationOperands) -> ShapeDtypeStruct:
        return operands.indices

    def steps(self, operands: AnnotationOperands) -> Array:
        return operands.indices

    def batch(self, operands: AnnotationOperands, mapped: AnnotationOperands, size: int) -> Array:
        return bind(dataclasses.replace(self, elements=self.elements * size), operands)

    def value_and_jvp(self, operands: AnnotationOperands, tangents: AnnotationOperands) -> tuple[Array, Array]:
        raise NotImplementedError("An annotated array has no tangent.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoSplit(Annotation):
    """Stands in a `shard_map` that the library has opened over `Auto` axes."""

    name = "auto_split"
    warning = (
        "jax_cutlass splits a call's rows over the mesh's Auto axes, but cannot see how its weights lie there, so "
        "sharded weights are all-gathered. To keep them in place, as expert and tensor parallelism need, wrap the call "
        "in jax.sharding.explicit_axes, or use an explicit mesh or shard_map."
    )
