"""Quantized arrays, and what lets other code treat them like plain ones."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_cutlass._formats.base import Quantized
from jax_cutlass._formats.compressed import CompressedArray
from jax_cutlass._formats.format import FLOAT, FLOATS, PLAIN_FP8, WIDE_FLOAT, Format
from jax_cutlass._formats.fp4 import Fp4Array
from jax_cutlass._formats.fp8 import FP8_DTYPES, Fp8Array
from jax_cutlass._formats.int4 import Int4Array
from jax_cutlass._formats.low_rank import LowRank, base_of, leaf_specs, logical_spec

Matrix = Array | Quantized
Halves = Array | tuple[Array, Array]
"""An array, or a (gate, up) pair that stands for its concatenation along the last axis."""

__all__ = [
    "FP8_DTYPES",
    "CompressedArray",
    "Format",
    "Fp4Array",
    "Fp8Array",
    "Halves",
    "Int4Array",
    "LowRank",
    "Matrix",
    "Quantized",
    "base_of",
    "float_dtype",
    "format_of",
    "halves",
    "is_float",
    "leaf_specs",
    "logical_spec",
    "needs_float_copy",
    "unless_kernels_take",
]


def format_of(operand: Any) -> Format:
    """Returns the format of an array, a quantized array, or a pair."""
    first = base_of(halves(operand)[0])
    if isinstance(first, Quantized):
        return first._format
    return PLAIN_FP8 if first.dtype in FP8_DTYPES else WIDE_FLOAT if first.dtype.itemsize > 2 else FLOAT


def is_float(operand: Any) -> bool:
    """Whether `operand` is a plain array of 16 bits or more, or a pair of them."""
    return format_of(operand) in FLOATS


def needs_float_copy(w: Any, transpose_w: bool) -> bool:
    """Whether a product is a gradient, which sums over the channels of a weight that cannot be stored that way."""
    axis = -1 if transpose_w else -2
    return any(
        isinstance(half, Quantized) and half.contract_axis != axis and not half._format.transposes for half in halves(w)
    )


def unless_kernels_take(weights: Any, element: DTypeLike) -> str | None:
    """Returns why no kernel multiplies some of a pytree's weights in the 16-bit type `element`, if none does."""
    leaves = jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Quantized))
    if element == jnp.float16 and any(isinstance(leaf, CompressedArray) for leaf in leaves):
        return "the kernels multiply compressed weights by bfloat16, not float16"
    return None


def float_dtype(x: Any) -> DTypeLike:
    """Returns the dtype of a product's result, unless another is asked for."""
    return x.dtype if is_float(x) else jnp.bfloat16


def halves(weight: Any) -> tuple[Any, ...]:
    """Returns the one or two arrays of a weight that may be a pair."""
    return weight if isinstance(weight, tuple) else (weight,)
