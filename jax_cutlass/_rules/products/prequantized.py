"""Multiplies rows that the last product's epilogue has already quantized, which spares a pass over them."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from jax_cutlass._core import Composite, bind
from jax_cutlass._formats import Fp8Array
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.products.grouped import GroupedProduct


def multiply_prequantized(product: GroupedProduct, operands: ProductOperands, prequantized: Fp8Array | None) -> Array:
    """Returns the product, given its `x` as it would quantize it. Only derivatives then read `x` itself."""
    if prequantized is None:
        return bind(product, operands)
    return bind(
        _Prequantized(implementation=product.implementation, product=product), _Operands(operands, prequantized)
    )


class _Operands(NamedTuple):
    plain: Any
    prequantized: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Prequantized(Composite[_Operands]):
    name = "prequantized_product"

    product: GroupedProduct

    def results(self, operands: _Operands) -> ShapeDtypeStruct:
        return self.product.results(operands.plain)

    def steps(self, operands: _Operands) -> Array:
        return bind(self.product, operands.plain._replace(x=operands.prequantized))

    def value_and_jvp(self, operands: _Operands, tangents: _Operands) -> tuple[Array, Array]:
        return bind(self, operands), self.product.jvp(operands.plain, tangents.plain)
