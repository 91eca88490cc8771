"""The dtype and precision rules of the products that stand in for lax's."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jax_cutlass._api.factors import factor
from jax_cutlass._core import Implementation
from jax_cutlass._core import arguments as check
from jax_cutlass._core.weight_uses import as_weight
from jax_cutlass._formats import FP8_DTYPES, LowRank, Quantized, float_dtype, format_of
from jax_cutlass._formats.recipes import W8A8
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.products.grouped import GroupedProduct

Preset = lax.DotAlgorithmPreset
Multiply = Callable[[GroupedProduct, ProductOperands], Array]

_ANY_FP8 = (Preset.ANY_F8_ANY_F8_F32, Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM)
_FASTEST = (None, lax.Precision.DEFAULT, Preset.DEFAULT, "default", "fastest", "bfloat16")

_dot = jax.jit(lax.dot, static_argnames=("precision", "preferred_element_type"))


def lax_operand(name: str, value: Any) -> Any:
    """Returns an array of any dtype, or a quantized one."""
    return factor(name, value) if isinstance(value, Quantized | LowRank) else as_weight(check.as_array(name, value))


def like_lax(
    product: Multiply,
    operands: ProductOperands,
    precision: Any,
    preferred_element_type: DTypeLike | None,
    implementation: Implementation,
    *,
    takes_fp8: bool = True,
) -> Array:
    """Calls `product` with the kernel, and the factors' dtypes, that give what `lax.dot_general` would."""
    lhs, rhs = operands.x, operands.w
    is_quantized = isinstance(rhs, Quantized)
    if is_quantized and not isinstance(lhs, Quantized):
        check.float_array("lhs", lhs)
    dtypes = [jnp.dtype(float_dtype(lhs))] * 2 if is_quantized else [lhs.dtype, rhs.dtype]
    precision = tuple(precision) if isinstance(precision, list) else precision
    # lax itself names the result's dtype, and rejects what it would reject.
    stand_ins = (jax.ShapeDtypeStruct((1, 1), dtype) for dtype in dtypes)
    out_dtype = _dot.eval_shape(*stand_ins, precision=precision, preferred_element_type=preferred_element_type).dtype
    is_real = jnp.issubdtype(out_dtype, jnp.floating)
    if is_quantized and not is_real:
        raise TypeError(f"rhs is quantized, so preferred_element_type must be a float dtype, got {out_dtype}.")

    precision = _preset(precision)
    asked = _preset(jax.default_matmul_precision.value) if precision is None else precision
    is_narrow = format_of(rhs) in W8A8.weights if is_quantized else all(dtype.itemsize == 1 for dtype in dtypes)
    if is_narrow and asked in (*_ANY_FP8, lax.DotAlgorithm(dtypes[0], dtypes[1], jnp.float32)):
        asked = precision = lax.Precision.DEFAULT  # No path rounds these factors any further.
    is_fastest = all(each in _FASTEST for each in (asked if type(asked) is tuple else (asked,)))
    options: dict[str, Any] = {} if precision is None else {"precision": precision}
    options |= {"keeps_x": is_quantized and not is_fastest}
    op = GroupedProduct(implementation=implementation, out_dtype=out_dtype, **options)

    if is_quantized:
        return product(op, operands)
    # The FP8 tensor cores keep fewer bits of a sum than the 16-bit ones, which any higher precision therefore gets.
    if takes_fp8 and is_fastest and is_real and out_dtype.itemsize <= 4 and set(dtypes) <= set(FP8_DTYPES):
        return _in_fp8(product, op, operands)
    return product(op, _cast(operands, _common_dtype(dtypes, out_dtype)))


def _preset(precision: Any) -> Any:
    return Preset.__members__.get(precision, precision) if isinstance(precision, str) else precision


def _common_dtype(dtypes: list[jnp.dtype], out_dtype: jnp.dtype) -> jnp.dtype:
    """One that holds both factors. The sums are float32 unless it is wider."""
    if not jnp.issubdtype(out_dtype, jnp.inexact) or out_dtype.itemsize > 4:
        return out_dtype
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)] or [out_dtype]
    with jax.numpy_dtype_promotion("standard"):  # Bfloat16 holds every narrower float exactly.
        return jnp.result_type(*(jnp.bfloat16 if each.itemsize == 1 else each for each in floats))


def _cast(operands: ProductOperands, dtype: DTypeLike) -> ProductOperands:
    return operands._replace(x=operands.x.astype(dtype), w=operands.w.astype(dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_fp8(product: Multiply, op: GroupedProduct, operands: ProductOperands) -> Array:
    return product(dataclasses.replace(op, may_use_fp8_dot=True), operands)


@functools.partial(_in_fp8.defjvp, symbolic_zeros=True)
def _in_fp8_jvp(product: Multiply, op: GroupedProduct, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """In bfloat16, so that a gradient is rounded to FP8 after its sum over devices, and not on each of them."""
    (operands,), (perturbed,) = primals, tangents
    terms = [
        product(op, _cast(operands._replace(**{name: tangent}), jnp.bfloat16))
        for name, tangent in (("x", perturbed.x), ("w", perturbed.w))
        if not isinstance(tangent, SymbolicZero)
    ]
    out = _in_fp8(product, op, operands)
    return out, functools.reduce(operator.add, terms) if terms else jnp.zeros_like(out)
