"""Rows that one product's epilogue rounds to FP8 for the next, which spares a pass over them."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from jax_cutlass._core import Composite, launch
from jax_cutlass._formats import Fp8Array
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.grouped import GroupedProduct


def multiply_rounded(product: GroupedProduct, operands: ProductOperands, rounded: Fp8Array | None) -> Array:
    """The product, given its `x` as it would round it. Only derivatives then read `x` itself."""
    if rounded is None:
        return launch(product, operands)
    return launch(_Rounded(implementation=product.implementation, product=product), _Operands(operands, rounded))


class _Operands(NamedTuple):
    plain: Any
    rounded: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rounded(Composite[_Operands]):
    name = "rounded_product"

    product: GroupedProduct

    def results(self, operands: _Operands) -> ShapeDtypeStruct:
        return self.product.results(operands.plain)

    def steps(self, operands: _Operands) -> Array:
        return launch(self.product, operands.plain._replace(x=operands.rounded))

    def value_and_jvp(self, operands: _Operands, tangents: _Operands) -> tuple[Array, Array]:
        return launch(self, operands), self.product.jvp(operands.plain, tangents.plain)
