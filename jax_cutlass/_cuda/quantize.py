"""Quantizes to FP8."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.padding import pad
from jax_cutlass._formats import Fp8Array, is_float
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, E4M3, scales_shape


def quantize(a: Array, block: tuple[int, int], contract_axes: tuple[int, ...]) -> tuple[Fp8Array, ...]:
    """`a`, `[..., rows, columns]`, quantized along each of `contract_axes`, in one pass."""
    leading, (rows, columns) = a.shape[:-2], a.shape[-2:]
    matrices = pad(a.reshape(math.prod(leading), rows, columns), axes=2 if -2 in contract_axes else 1)
    prefixes, results = {-1: "", -2: "transposed_"}, {}
    for axis in contract_axes:
        stored = matrices.shape if axis == -1 else (len(matrices), *matrices.shape[:0:-1])
        results[f"{prefixes[axis]}values"] = ShapeDtypeStruct(stored, E4M3)
        results[f"{prefixes[axis]}scales"] = ShapeDtypeStruct(scales_shape(stored, block), jnp.float32)
    out = call(Launch("quantize", {"a": matrices}, results, {"block_rows": block[0]}))

    def array(axis: int) -> Fp8Array:
        stored = (*leading, rows, columns) if axis == -1 else (*leading, columns, rows)
        values, scales = (
            out[prefixes[axis] + name][:, : shape[-2], : shape[-1]].reshape(shape)
            for name, shape in (("values", stored), ("scales", scales_shape(stored, block)))
        )
        return Fp8Array._from_stored(values, scales, block, axis)

    return tuple(map(array, contract_axes))


def as_fp8(x: Any) -> Any:
    """An activation, quantized unless it is already."""
    if not is_float(x):
        return x
    note("x quantized first")
    return quantize(x, ACTIVATION_BLOCK, (-1,))[0]
