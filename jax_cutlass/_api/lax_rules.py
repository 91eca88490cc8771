"""The dtype and precision rules of the products that stand in for lax's."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_cutlass._core import Implementation
from jax_cutlass._rules.grouped import GroupedProduct

_ANY_FP8 = (lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32, lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM)

_dot = jax.jit(lax.dot, static_argnames=("precision", "preferred_element_type"))


def like_lax(
    lhs: Array, rhs: Array, precision: Any, preferred_element_type: DTypeLike | None, implementation: Implementation
) -> tuple[GroupedProduct, Array, Array]:
    """The kernel that gives what `lax.dot_general` would, and its operands in one dtype that holds both."""
    precision = tuple(precision) if isinstance(precision, list) else precision
    # lax itself names the result's dtype, and rejects what it would reject.
    stand_ins = (jax.ShapeDtypeStruct((1, 1), operand.dtype) for operand in (lhs, rhs))
    dtype = out_dtype = _dot.eval_shape(
        *stand_ins, precision=precision, preferred_element_type=preferred_element_type
    ).dtype
    if jnp.issubdtype(out_dtype, jnp.inexact):
        # Bfloat16 holds every narrower float exactly.
        floats = [a.dtype for a in (lhs, rhs) if jnp.issubdtype(a.dtype, jnp.inexact)] or [out_dtype]
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*(jnp.bfloat16 if each.itemsize == 1 else each for each in floats))
        if out_dtype.itemsize > 4:  # The sums are float32 unless the operands are wider.
            dtype = out_dtype
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        precision = lax.DotAlgorithmPreset[precision]
    if precision in _ANY_FP8 and lhs.dtype.itemsize == rhs.dtype.itemsize == 1:  # Widening them changed no value.
        precision = lax.Precision.DEFAULT
    options = {} if precision is None else {"precision": precision}
    kernel = GroupedProduct(implementation=implementation, out_dtype=out_dtype, **options)
    return kernel, lhs.astype(dtype), rhs.astype(dtype)
