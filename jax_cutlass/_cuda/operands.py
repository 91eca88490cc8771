"""Brings arrays to the row lengths and dtypes that the kernels take. Arrays that already fit are not copied."""

from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._formats.base import ceil_div, pad_to

MaybeArray = TypeVar("MaybeArray", Array, Array | None)

ALIGNMENT = 8
"""Rows start on 16-byte boundaries, for TMA and for vector loads."""


def count_work_rows(x: Any, gather: Array | None) -> int:
    return (x if gather is None else gather).shape[0]


def aligned(length: int, multiple: int = ALIGNMENT) -> int:
    return ceil_div(length, multiple) * multiple


def pad(array: MaybeArray, multiple: int = ALIGNMENT, *, axes: int = 1) -> MaybeArray:
    """Pads the last `axes` axes with zeros to multiples of `multiple` and of 16 bytes, unless `multiple` is 1."""
    if array is None or multiple == 1:
        return array
    multiple = max(multiple, 16 // array.dtype.itemsize)
    padded = pad_to(array, *[multiple] * axes)
    note(f"on copies padded to multiples of {multiple}", when=padded is not array)
    return padded


def pad_halves(array: Array, multiple: int) -> Array:
    """Pads each half of the last axis."""
    if array.shape[-1] % (2 * multiple) == 0:
        return array
    return jnp.concatenate([pad(half, multiple) for half in jnp.split(array, 2, -1)], -1)


def unpad_halves(array: Array, half: int) -> Array:
    """Undoes `pad_halves` for halves of that length."""
    if array.shape[-1] == 2 * half:
        return array
    return jnp.concatenate([padded[..., :half] for padded in jnp.split(array, 2, -1)], -1)


def kernel_dtype(dtype: DTypeLike, element: DTypeLike) -> jnp.dtype:
    """What stands for `dtype` in a kernel that multiplies `element`s. It reads and writes those and float32."""
    return jnp.dtype(element if dtype == element else jnp.float32)


def as_kernel_dtype(array: MaybeArray, element: DTypeLike) -> MaybeArray:
    return None if array is None else array.astype(kernel_dtype(array.dtype, element))


def scaled_addend(c: Array, beta: Array | None) -> Array:
    """`beta * c` in float32, for what the kernels cannot fuse. With a `beta` of 0, NaN in `c` does not show."""
    c = c.astype(jnp.float32)
    return c if beta is None else jnp.where(beta == 0, 0, beta * c)
