"""Runs products and layers on a device's share of weights that are split inside their blocks, as it is stored."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass._formats import LowRank, Quantized, base_of, halves
from jax_cutlass._formats.split_array import SplitArray, inverse, taken
from jax_cutlass._product import Experts, ProductOperands


def product_as_stored(
    product: Callable[[ProductOperands], Array],
    operands: ProductOperands,
    labels: ProductOperands,
    out_labels: Sequence[Hashable],
) -> Array:
    """Returns `product(operands)`. The other operands take the order of the weight's rows, since they are smaller."""
    if isinstance(operands.x, SplitArray):
        operands = operands._replace(x=operands.x._whole())
    if not isinstance(operands.w, SplitArray):
        return product(operands)
    axis, (w, places) = operands.w._logical_axis, operands.w._merged()
    if places is None:
        return product(operands._replace(w=w))
    label, order = labels.w[axis], inverse(places, w.shape[axis])

    def reordered(operand: Any, names: Any) -> Any:
        if operand is None or label not in (names or ()):
            return operand
        floats = operand.dequantize(jnp.bfloat16) if isinstance(operand, Quantized) else operand
        return taken(floats, order, names.index(label))

    out = product(ProductOperands._make(map(reordered, operands._replace(w=None), labels))._replace(w=w))
    return taken(out, places, out_labels.index(label)) if label in out_labels else out


def experts_as_stored(experts: Experts, dtype: Any, elementwise: bool, is_transposed: Callable[[Any], bool]) -> Experts:
    """Returns the same layer in ordinary arrays. The order of `i` is free if all the weights have the same one."""
    given = [*halves(experts.w_in), experts.w_out]
    weights = base_of(given)
    merged: list[Any] = [w._merged() if isinstance(w, SplitArray) else (w, None) for w in weights]
    cuts = [
        places is not None and (w._logical_axis, w.width, w.count)
        for w, (_, places) in zip(weights, merged, strict=True)
    ]
    if elementwise and cuts[-1] and cuts[-1][0] == -2 and set(cuts[:-1]) == {(-1, *cuts[-1][1:])}:
        order = inverse(merged[-1][1], merged[-1][0].shape[-2])
        experts = experts._replace(bias_in=jax.tree.map(lambda bias: taken(bias, order, -1), experts.bias_in))
        weights = [w for w, _ in merged]
        given = [_with_factor(w, "b", order, -1) for w in given[:-1]] + [_with_factor(given[-1], "a", order, -2)]
    else:
        weights = [
            w.dequantize(dtype) if cut else plain for w, (plain, _), cut in zip(weights, merged, cuts, strict=True)
        ]
    weights = [
        dataclasses.replace(own, w=w) if isinstance(own, LowRank) else w for own, w in zip(given, weights, strict=True)
    ]
    weights = [w.mT if cut and is_transposed(w) else w for w, cut in zip(weights, cuts, strict=True)]
    return experts._replace(w_in=tuple(weights[:2]) if len(weights) == 3 else weights[0], w_out=weights[-1])


def _with_factor(weight: Any, name: str, order: Array, axis: int) -> Any:
    """Puts the factor of an adapter that spans `i` in the stored order too."""
    factor = getattr(weight, name, None)
    return weight if factor is None else dataclasses.replace(weight, **{name: taken(factor, order, axis)})
