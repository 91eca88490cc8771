"""Converts whole weights between floats and a quantized format. Each kernel reads or writes either orientation."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._formats import Fp8Array, Quantized
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.conversions import ConversionOperands, Dequantize, Requantize, on_kernels
from jax_cutlass._formats.fp4 import QuantizeFp4
from jax_cutlass._formats.fp8 import CHANNEL_BLOCK, E4M3, scales_shape
from jax_cutlass._formats.int4 import QuantizeInt4

_PANEL, _TILE_DEPTH = 64, 128
"""These are the sides of a block's tile, as in cpp/kernels/quantize/convert.cuh."""


@on_kernels.register
def _dequantize(op: Dequantize, operands: ConversionOperands) -> Array:
    note("decoded in one pass")
    stack = _stack(operands.array)
    k_last = _has_k_last(stack)
    matrices, n, k = stack._stored_shape()
    rows, columns = (n, k) if k_last else (k, n)
    values, _ = stack._buffers()
    buffers = {"w": values, **_scale_buffers(stack)}
    result = ShapeDtypeStruct((matrices, rows, aligned(columns)), _kernel_dtype(op.dtype))
    floats = call(Launch("decode", buffers, {"floats": result}, _attributes(stack)))["floats"][..., :columns]
    return stack._oriented(floats if k_last else floats.mT).reshape(operands.array.shape).astype(op.dtype)


@on_kernels.register
def _requantize(op: Requantize, operands: ConversionOperands) -> Array:
    stack = _stack(operands.array)
    results = _encode(stack, operands.w, _scale_buffers(stack), {"values": _as_buffer(stack.packed_v1, 1)})
    return results["values"].reshape(operands.array.packed_v1.shape)


@on_kernels.register
def _quantize_int4(op: QuantizeInt4, operands: ConversionOperands) -> Any:
    k = operands.w.shape[-2]
    size = op.group_size or aligned(k, _TILE_DEPTH)
    spans_tiles = math.gcd(size, _TILE_DEPTH) < min(size, k)
    names = {"packed_v1": "values", "scales_v1": "scales", "zero_points_v1": "zero_points"}
    return _quantized(op.results(operands), operands.w, names, {}, ceil_div(k, size) if spans_tiles else 0)


@on_kernels.register
def _quantize_fp4(op: QuantizeFp4, operands: ConversionOperands) -> Any:
    like, names = op.results(operands), {"packed_v1": "values", "scales_v1": "scales"}
    if operands.global_scale is None:
        return _quantized(like, operands.w, names | {"global_scale_v1": "global_scale"}, {}, op.format == "nvfp4")
    array = _quantized(like, operands.w, names, {"w_channel_scales": operands.global_scale.reshape(-1, 1)}, 0)
    return dataclasses.replace(array, global_scale_v1=operands.global_scale[..., None])


def quantize_columns(w: Array) -> Fp8Array:
    """Returns `[..., k, n]` in FP8, with a scale for each channel."""
    *leading, k, n = w.shape
    stored = *leading, n, k
    values, scales = ShapeDtypeStruct(stored, E4M3), ShapeDtypeStruct(scales_shape(stored, CHANNEL_BLOCK), jnp.float32)
    like = Fp8Array._from_stored(values, scales, CHANNEL_BLOCK, -2)
    padded = values.update(shape=(*leading, n, aligned(k, 16)))
    results = _encode(
        like,
        w,
        {},
        {"values": _as_buffer(padded, len(leading)), "scales": _as_buffer(scales, len(leading)), **_extents(w, 1)},
    )
    return dataclasses.replace(
        like, values_v1=results["values"][..., :k].reshape(stored), scales_v1=results["scales"].reshape(scales.shape)
    )


def _quantized(like: Any, w: Array, names: dict[str, str], given: dict[str, Array], spanning_groups: int) -> Any:
    """Returns `w` as an array with the shapes of `like`. `names` has the result that each leaf comes from."""
    leaves = {field: leaf for field in names if (leaf := getattr(like, field)) is not None}
    shapes = {names[field]: _as_buffer(leaf, w.ndim - 2) for field, leaf in leaves.items()}
    results = _encode(like, w, given, shapes | _extents(w, spanning_groups))
    leaves = {field: results[names[field]].reshape(leaf.shape) for field, leaf in leaves.items()}
    return dataclasses.replace(like, **leaves)


def _encode(like: Any, w: Array, given: dict[str, Any], shapes: dict[str, ShapeDtypeStruct]) -> dict[str, Array]:
    note("encoded in two visits, through L2" if "extents" in shapes else "encoded in one pass")
    stored = like._oriented(w.reshape(-1, *w.shape[-2:])).astype(_kernel_dtype(w.dtype))
    floats = pad(stored if _has_k_last(like) else stored.mT)
    return call(Launch("encode", {"floats": floats, **given}, shapes, _attributes(like)))


def _extents(w: Array, spanning_groups: int) -> dict[str, ShapeDtypeStruct]:
    """Returns the scratch for a matrix with so many groups along k whose scales each depend on several tiles."""
    shape = math.prod(w.shape[:-2]), spanning_groups + 1, 2 * aligned(w.shape[-1], _PANEL)
    return {"extents": ShapeDtypeStruct(shape, jnp.int32)} if spanning_groups else {}


def _stack(array: Quantized) -> Any:
    rank = array.ndim - 2
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[rank:]), array)


def _as_buffer(leaf: Any, leading: int) -> ShapeDtypeStruct:
    """Returns a leaf's shape as the kernel sees it, with one leading axis and at most two others."""
    rows, *rest = leaf.shape[leading:]
    return ShapeDtypeStruct((math.prod(leaf.shape[:leading]), rows, *[math.prod(rest)] * bool(rest)), leaf.dtype)


def _has_k_last(array: Quantized) -> bool:
    """Whether the kernel's floats do. It follows a row order only where those rows are whole."""
    return array.contract_axis == -1 and array._k_order() is None


def _scale_buffers(stack: Quantized) -> dict[str, Array | None]:
    return {f"w_{name}": leaf for name, leaf in stack._buffers()[1].items()} | {"order": stack._k_order()}


def _attributes(array: Quantized) -> dict[str, int | str]:
    n, k = array._stored_shape()[-2:]
    of_format = {f"w_{name}": value for name, value in array._attributes().items()}
    return {"w_format": array._format.call_name, **of_format, "k_last": _has_k_last(array), "n": n, "k": k}


def _kernel_dtype(dtype: Any) -> jnp.dtype:
    return jnp.dtype(dtype if dtype in (jnp.bfloat16, jnp.float16) else jnp.float32)
