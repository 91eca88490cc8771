"""Brings arrays to the row lengths that the kernels take. Arrays that already fit are not copied."""

from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.plans.sizes import ALIGNMENT
from jax_cutlass._formats.base import ceil_div, pad_to

MaybeArray = TypeVar("MaybeArray", Array, Array | None)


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


def pad_halves(array: Array, multiple: int, axis: int = -1) -> Array:
    """Pads each half of one of the last two axes."""
    if array.shape[axis] % (2 * multiple) == 0:
        return array
    return jnp.concatenate([pad(half, multiple, axes=-axis) for half in jnp.split(array, 2, axis)], axis)


def unpad_halves(array: Array, half: int) -> Array:
    """Undoes `pad_halves` for halves of that length."""
    if array.shape[-1] == 2 * half:
        return array
    return jnp.concatenate([padded[..., :half] for padded in jnp.split(array, 2, -1)], -1)
