"""Quantizes to FP8, and widens weights again."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.conversions import quantize_columns
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._formats import Fp8Array, Quantized
from jax_cutlass._formats.fp8 import CHANNEL_BLOCK, E4M3, Block, scales_shape
from jax_cutlass._formats.recipes import W4A16, W12A16


def quantize(a: Array, block: Block, contract_axes: tuple[int, ...]) -> tuple[Fp8Array, ...]:
    """Returns `a`, `[..., rows, columns]`, quantized along each of `contract_axes`, in one pass."""
    if block == CHANNEL_BLOCK:
        return tuple(_quantize_channels(a, axis) for axis in contract_axes)
    launch = quantize_launch(a, block, contract_axes)
    return quantized_arrays(a.shape, call(launch), block, contract_axes)


_PREFIXES = {-1: "", -2: "transposed_"}


def quantize_launch(a: Any, block: Block, contract_axes: tuple[int, ...]) -> Launch:
    """Returns the launch that quantizes `a` in blocks of 128."""
    matrices = pad(a.reshape((math.prod(a.shape[:-2]), *a.shape[-2:])), axes=2 if -2 in contract_axes else 1)
    results = {}
    for axis in contract_axes:
        stored = _stored(matrices.shape, axis)
        results[f"{_PREFIXES[axis]}values"] = ShapeDtypeStruct(stored, E4M3)
        results[f"{_PREFIXES[axis]}scales"] = ShapeDtypeStruct(scales_shape(stored, block), jnp.float32)
    return Launch("quantize", {"a": matrices}, results, {"block_rows": block[0]})


def quantized_arrays(
    shape: tuple[int, ...], results: Any, block: Block, contract_axes: tuple[int, ...]
) -> tuple[Fp8Array, ...]:
    """Makes the arrays from that launch's `results`. If nothing was padded, those may be the launch itself."""

    def unpadded(leaf: Any, shape: tuple[int, ...]) -> Any:
        return (leaf if leaf.shape[1:] == shape[-2:] else leaf[:, : shape[-2], : shape[-1]]).reshape(shape)

    def array(axis: int) -> Fp8Array:
        stored, prefix = _stored(shape, axis), _PREFIXES[axis]
        values = unpadded(results[f"{prefix}values"], stored)
        scales = unpadded(results[f"{prefix}scales"], scales_shape(stored, block))
        return Fp8Array._from_stored(values, scales, block, axis)

    return tuple(map(array, contract_axes))


def _stored(shape: tuple[int, ...], contract_axis: int) -> tuple[int, ...]:
    return shape if contract_axis == -1 else (*shape[:-2], shape[-1], shape[-2])


def _quantize_channels(a: Array, contract_axis: int) -> Fp8Array:
    if contract_axis == -2 and a.size:
        return quantize_columns(a)
    stored = a if contract_axis == -1 else a.mT
    *leading, rows, k = stored.shape
    matrices = pad(stored.reshape(math.prod(leading), rows, k))
    results = {
        "values": ShapeDtypeStruct(matrices.shape, E4M3),
        "scales": ShapeDtypeStruct(scales_shape(matrices.shape, CHANNEL_BLOCK), jnp.float32),
    }
    out = call(Launch("quantize_rows", {"a": matrices}, results))
    values, scales = out["values"][..., :k].reshape(stored.shape), out["scales"].reshape(*leading, 1, rows)
    return Fp8Array._from_stored(values, scales, CHANNEL_BLOCK, contract_axis)


def dequantize(w: Quantized, dtype: DTypeLike) -> Array:
    """Returns a stack of weights as 16-bit `[g, n, k]`. XLA widens FP8 as fast as a kernel would."""
    stored = w if w.contract_axis == -1 else w.mT
    if w._format not in (*W4A16.weights, *W12A16.weights) or w._k_order() is not None:
        return stored.dequantize(dtype, implementation="xla")
    (groups, n, k), (values, others) = stored.shape, w._buffers()
    operands = {"w": values} | {f"w_{name}": array for name, array in others.items()}
    attributes: dict[str, int | str] = {"w_format": w._format.call_name, "w_group_size": w._attributes()["group_size"]}
    out = ShapeDtypeStruct((groups, n, aligned(k, 8)), dtype)
    return call(Launch("dequantize", operands, {"out": out}, attributes))["out"][..., :k]
