"""Quantizes to FP8, and brings quantized factors into the forms that the kernels take."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import in_range, iota
from jax_cutlass._cuda.call import call
from jax_cutlass._cuda.operands import count_work_rows, pad
from jax_cutlass._formats import Fp8Array, Int4Array, Quantized, halves, is_float
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, BLOCK, E4M3, WEIGHT_BLOCK, along_other_axis, scales_shape


def quantize(a: Array, block: tuple[int, int], contract_axes: tuple[int, ...]) -> tuple[Fp8Array, ...]:
    """`a`, `[..., rows, columns]`, quantized along each of `contract_axes`, in one pass."""
    leading, (rows, columns) = a.shape[:-2], a.shape[-2:]
    matrices = pad(a.reshape(math.prod(leading), rows, columns), axes=2 if -2 in contract_axes else 1)
    prefixes, results = {-1: "", -2: "transposed_"}, {}
    for axis in contract_axes:
        stored = matrices.shape if axis == -1 else (len(matrices), *matrices.shape[:0:-1])
        results[f"{prefixes[axis]}values"] = ShapeDtypeStruct(stored, E4M3)
        results[f"{prefixes[axis]}scales"] = ShapeDtypeStruct(scales_shape(stored, block), jnp.float32)
    out = call("quantize", {"a": matrices}, results, block_rows=block[0])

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


def k_last(w: Any, transpose_w: bool, dtype: Any, *, parts_along_k: bool = False) -> Any:
    """A weight or a pair, as `[g, n, k]` in the order that the FP8 and INT4 kernels read.

    A float weight is quantized to FP8. One that only a gradient contracts this way may come back as floats of `dtype`.
    """
    parts, axis = halves(w), -1 if transpose_w else -2
    first = parts[0]
    uneven_parts = parts_along_k and len(parts) == 2 and first.shape[axis] % BLOCK
    if is_float(first):
        note("w quantized first")
        parts = (jnp.concatenate(parts, axis),) if uneven_parts else parts
        parts = tuple(quantize(part, WEIGHT_BLOCK, (axis,))[0] for part in parts)
    elif not isinstance(first, Quantized):
        note("on a transposed copy of w, since FP8 needs k last", when=not transpose_w)
    elif uneven_parts or (isinstance(first, Int4Array) and first.contract_axis != axis):
        note("on a dequantized copy of w")
        parts = tuple(part.dequantize(dtype) for part in parts)
    elif first.contract_axis != axis:
        note("on a transposed copy of w")
        parts = tuple(map(along_other_axis, parts))
    parts = parts if transpose_w else tuple(part.mT for part in parts)
    return parts if len(parts) == 2 else parts[0]


def in_stored_order(x: Array, w: Int4Array, edges: Array, gather: Array | None) -> tuple[Array, Array | None]:
    """The work rows of `x`, each with its columns in the order of its group's weight, and their new gather."""
    note("x permuted first, for g_idx")
    if w.shape[0] == 1:
        return x[:, w.order_v1[0]], gather
    work_rows = iota(count_work_rows(x, gather))
    rows, groups = work_rows if gather is None else gather, jnp.searchsorted(edges[1:-1], work_rows, side="right")
    permuted = x.at[rows[:, None], w.order_v1[groups]].get(mode="clip")
    return permuted, None if gather is None else jnp.where(in_range(gather, len(x)), work_rows, -1)
