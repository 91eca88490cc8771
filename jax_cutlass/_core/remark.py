"""Carries a fact about a traced call to `explain` or to lowering, through JAX's caches and transformations."""

import dataclasses
from typing import NamedTuple

from jax import Array, ShapeDtypeStruct

from jax_cutlass._core.kernel import Composite, Implementation
from jax_cutlass._core.primitive import launch


class RemarkOperands(NamedTuple):
    indices: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Remark(Composite[RemarkOperands]):
    """Returns its operand, integers that the call goes on to use, and compiles to nothing."""

    implementation: Implementation = "xla"
    elements: int = 1
    """How many calls `vmap` has made of it."""

    def row(self) -> tuple[str, str] | None:
        """The `kernel` and `reason` of its row in `explain`, if it has one."""
        return None

    def results(self, operands: RemarkOperands) -> ShapeDtypeStruct:
        return operands.indices

    def steps(self, operands: RemarkOperands) -> Array:
        return operands.indices

    def batch(self, operands: RemarkOperands, mapped: RemarkOperands, size: int) -> Array:
        return launch(dataclasses.replace(self, elements=self.elements * size), operands)

    def value_and_jvp(self, operands: RemarkOperands, tangents: RemarkOperands) -> tuple[Array, Array]:
        raise NotImplementedError("Integers have no tangents.")
