"""The dtypes that a kernel reads and writes: float32, and one type of up to 32 bits, its element."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_cutlass._cuda.padding import MaybeArray
from jax_cutlass._formats import is_float


def element_of(x: Any, out_dtype: DTypeLike) -> jnp.dtype:
    """Returns the element of a product: the dtype of a float `x`, or else the one that suits the result."""
    if x is not None and is_float(x) and x.dtype.itemsize > 1:
        return x.dtype
    return jnp.dtype(jnp.float16 if out_dtype == jnp.float16 else jnp.bfloat16)


def kernel_dtype(dtype: DTypeLike, element: DTypeLike) -> jnp.dtype:
    """Returns what stands for `dtype` in a kernel that multiplies `element`s. It reads and writes those and float32."""
    return jnp.dtype(element if dtype == element else jnp.float32)


def term_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype for rows whose sum has `dtype`. In float16 a row can overflow or vanish, and the sum not."""
    return jnp.dtype(jnp.float32 if dtype == jnp.float16 else dtype)


def as_kernel_dtype(array: MaybeArray, element: DTypeLike) -> MaybeArray:
    return None if array is None else array.astype(kernel_dtype(array.dtype, element))


def truncated(a: Array) -> Array:
    """Returns the bits of float32 that bfloat16 holds. XLA would drop two casts, and rounding up could overflow."""
    return (a.view(jnp.int32) & -0x10000).view(jnp.float32)


def scaled_addend(c: Array, beta: Array | None) -> Array:
    """Returns `beta * c` in float32, for what the kernels cannot fuse. With a `beta` of 0, NaN in `c` does not show."""
    c = c.astype(jnp.float32)
    return c if beta is None else jnp.where(beta == 0, 0, beta * c)
