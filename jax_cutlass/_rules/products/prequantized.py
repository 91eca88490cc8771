"""Multiplies rows that the last product's epilogue has already quantized, which spares a pass over them."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from jax_cutlass._core import Composite, bind
from jax_cutlass._core.derivative import value_and_jvp
from jax_cutlass._formats import Fp8Array
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.products.activated import ActivatedProduct
from jax_cutlass._rules.products.grouped import GroupedProduct


def multiply_prequantized(product: GroupedProduct, operands: ProductOperands, prequantized: Fp8Array | None) -> Array:
    """Returns the product, given its `x` as it would quantize it. Only derivatives then read `x` itself."""
    if prequantized is None:
        return bind(product, operands)
    return bind(
        _Prequantized(implementation=product.implementation, product=product), _Operands(operands, prequantized)
    )


def multiply_activation(
    product: GroupedProduct, operands: ProductOperands, source: ActivatedProduct, inputs: ProductOperands
) -> Array:
    """Returns the product of an FP8 `x`, which `source` would make from `inputs` in floats.

    Only derivatives run `source`. Taking the floats from a stored pre-activation would keep that from being dropped.
    """
    op = _Prequantized(implementation=product.implementation, product=product, source=source)
    return bind(op, _Operands(operands._replace(x=inputs), operands.x))


class _Operands(NamedTuple):
    plain: Any
    prequantized: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Prequantized(Composite[_Operands]):
    name = "prequantized_product"

    product: GroupedProduct
    source: ActivatedProduct | None = None
    """If there is one, the plain `x` is its operands."""

    def results(self, operands: _Operands) -> ShapeDtypeStruct:
        return self.product.results(operands.plain._replace(x=operands.prequantized))

    def steps(self, operands: _Operands) -> Array:
        return bind(self.product, operands.plain._replace(x=operands.prequantized))

    def value_and_jvp(self, operands: _Operands, tangents: _Operands) -> tuple[Array, Array]:
        plain, perturbed = operands.plain, tangents.plain
        if self.source is not None:
            (x, _), (dx, _) = value_and_jvp(self.source.unfused, plain.x, perturbed.x)
            plain, perturbed = plain._replace(x=x), perturbed._replace(x=dx)
        return bind(self, operands), self.product.jvp(plain, perturbed)
