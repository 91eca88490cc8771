"""Quantizes to FP8, and widens weights again."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._formats import Fp8Array, Quantized, is_float
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, CHANNEL_BLOCK, E4M3, Block, scales_shape


def quantize(a: Array, block: Block, contract_axes: tuple[int, ...]) -> tuple[Fp8Array, ...]:
    """`a`, `[..., rows, columns]`, quantized along each of `contract_axes`, in one pass."""
    if block == CHANNEL_BLOCK:
        return tuple(_quantize_rows(a if axis == -1 else a.mT, axis) for axis in contract_axes)
    launch, read = quantizing(a, block, contract_axes)
    return read(call(launch))


def quantizing(
    a: Array, block: Block, contract_axes: tuple[int, ...]
) -> tuple[Launch, Callable[[dict[str, Array]], tuple[Fp8Array, ...]]]:
    """The launch for blocks of 128, and the function that makes the arrays from its results."""
    leading, (rows, columns) = a.shape[:-2], a.shape[-2:]
    matrices = pad(a.reshape(math.prod(leading), rows, columns), axes=2 if -2 in contract_axes else 1)
    prefixes, results = {-1: "", -2: "transposed_"}, {}
    for axis in contract_axes:
        stored = matrices.shape if axis == -1 else (len(matrices), *matrices.shape[:0:-1])
        results[f"{prefixes[axis]}values"] = ShapeDtypeStruct(stored, E4M3)
        results[f"{prefixes[axis]}scales"] = ShapeDtypeStruct(scales_shape(stored, block), jnp.float32)

    def array(out: dict[str, Array], axis: int) -> Fp8Array:
        stored = (*leading, rows, columns) if axis == -1 else (*leading, columns, rows)
        values, scales = (
            out[prefixes[axis] + name][:, : shape[-2], : shape[-1]].reshape(shape)
            for name, shape in (("values", stored), ("scales", scales_shape(stored, block)))
        )
        return Fp8Array._from_stored(values, scales, block, axis)

    launch = Launch("quantize", {"a": matrices}, results, {"block_rows": block[0]})
    return launch, lambda out: tuple(array(out, axis) for axis in contract_axes)


def _quantize_rows(stored: Array, contract_axis: int) -> Fp8Array:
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
    """A stack of weights as 16-bit `[g, n, k]`. XLA widens FP8 as fast as a kernel would."""
    stored = w if w.contract_axis == -1 else w.mT
    if w._format.bits != 4 or w._k_order() is not None:
        return stored.dequantize(dtype)
    (groups, n, k), (values, others) = stored.shape, w._buffers()
    operands = {"w": values} | {f"w_{name}": array for name, array in others.items()}
    attributes: dict[str, int | str] = {"w_format": w._format.name, "w_group_size": w._attributes()["group_size"]}
    out = ShapeDtypeStruct((groups, n, aligned(k, 8)), dtype)
    return call(Launch("dequantize", operands, {"out": out}, attributes))["out"][..., :k]


def as_fp8(x: Any) -> Any:
    """An activation, quantized unless it is already."""
    if not is_float(x):
        return x
    note("x quantized first")
    return quantize(x, ACTIVATION_BLOCK, (-1,))[0]
