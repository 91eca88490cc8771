"""Quantized arrays, and what lets other code treat them like plain ones."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_cutlass._formats.base import Quantized, leaf_specs, logical_spec
from jax_cutlass._formats.fp8 import FP8_DTYPES, Fp8Array
from jax_cutlass._formats.int4 import Int4Array

Matrix = Array | Fp8Array | Int4Array
Halves = Array | tuple[Array, Array]
"""An array, or a (gate, up) pair that stands for its concatenation along the last axis."""

__all__ = [
    "FP8_DTYPES",
    "Fp8Array",
    "Halves",
    "Int4Array",
    "Matrix",
    "Quantized",
    "float_dtype",
    "halves",
    "is_float",
    "leaf_specs",
    "logical_spec",
]


def is_float(operand: Any) -> bool:
    """Whether `operand` is a plain array of 16 bits or more."""
    return not isinstance(operand, Quantized) and operand.dtype not in FP8_DTYPES


def float_dtype(x: Any) -> DTypeLike:
    """The dtype of a product's result, unless another is asked for."""
    return x.dtype if is_float(x) else jnp.bfloat16


def halves(weight: Any) -> tuple[Any, ...]:
    """The one or two arrays of a weight that may be a pair."""
    return weight if isinstance(weight, tuple) else (weight,)
