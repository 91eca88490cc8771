"""Reads and writes MXFP4 and NVFP4 layers, whose E2M1 codes lie two to a byte."""

import math

import jax
import numpy as np

from jax_cutlass._checkpoint.folder.layers import Layer, Unreadable
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.folder.settings import Settings
from jax_cutlass._checkpoint.models import deepseek, gpt_oss
from jax_cutlass._checkpoint.models.experts import is_stored_transposed
from jax_cutlass._checkpoint.schemes import decoders
from jax_cutlass._checkpoint.schemes.bits import pack_nibbles
from jax_cutlass._checkpoint.schemes.fp8 import SCALES, has_halves, reciprocals
from jax_cutlass._checkpoint.schemes.writing import Scheme, Written, by_matrix, check_k_last
from jax_cutlass._checkpoint.transfer.sources import (
    Layout,
    Part,
    Reader,
    Shape,
    Source,
    Step,
    count_blocks,
    per_channel,
)
from jax_cutlass._formats.fp4 import E8M0, Fp4Array
from jax_cutlass._formats.fp8 import E4M3

_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}
_GLOBAL_SCALES = ("_scale_2", "_weight_scale_2", "_global_scale", "_weight_global_scale")


class Fp4Reader(Reader):
    def __init__(self, layer: Layer) -> None:
        layer.fault = Unreadable
        formats = fp4_formats(layer)
        self._layer, self._codes = layer, _bytes(layer)
        if not formats or len(self._codes.shape) < 2:
            raise layer.foreign()
        self._scales = scales = layer.need_one_of(("_scales",) if layer.role == "_blocks" else ("_scale", *SCALES))
        self._format = "nvfp4" if scales.kind == "F8_E4M3" else "mxfp4"
        if self._format not in formats or not (scales.is_float or scales.kind == "U8"):
            raise layer.unreadable(f"has the scales {scales.name}, {scales.type}, which are not {min(formats)}'s")
        layer.fitting = layer.config.fitting(layer.module, _has_format, self._format)
        self._size = size = _GROUP_SIZES[self._format]
        *leading, rows, columns = self._codes.shape
        wanted = count_blocks((*leading, rows, 2 * columns), (1, size))
        # ModelOpt keeps the axes of the fused experts of Llama 4 and gpt-oss, which have k first. It packs NVFP4 along
        # k all the same, but MXFP4 along the last axis, which is n.
        self._packed_first, self._transposed = scales.shape != wanted, is_stored_transposed(layer)
        if self._packed_first and (
            not leading or scales.shape != count_blocks((*leading, 2 * rows, columns), (size, 1))
        ):
            cause = f"is {scales.type}, but must have shape {list(wanted)}, for {self._format}'s groups of {size}"
            raise scales.error(cause, Unreadable)
        self._global_scale = layer.need_one_of(_GLOBAL_SCALES) if self._format == "nvfp4" else None
        if "_shape" in layer.parts and layer.claim("_shape", (len(wanted),), "integer").read().tolist() != [
            *self.shape()
        ]:
            raise layer.unreadable(f"has the shape {list(self.shape())}, and {layer.parts['_shape'].name} disagrees")
        self._zeros = layer.optional("_zero_point")

    def shape(self) -> Shape:
        *leading, rows, columns = self._codes.shape
        rows, columns = (2 * rows, columns) if self._packed_first else (rows, 2 * columns)
        return (*leading, columns, rows) if self._transposed else (*leading, rows, columns)

    def source(self, dequantize: bool) -> Source:
        layer, along_n = self._layer, self._packed_first != self._transposed
        gpt_oss.check_order_is_known(layer)
        if self._zeros and self._zeros.read().any():
            raise layer.unreadable(f"has the zero points {self._zeros.name}")
        if along_n and not dequantize:
            raise layer.no_kernel("has its groups along the output channels")

        def layout(step: Step) -> Layout:
            return Layout(step, Step(), self._transposed) if along_n else Layout(Step(), step, self._transposed)

        parts = {
            "codes": Part(self._codes, layout(Step(2))),
            "scales": Part(self._scale_bytes(), layout(Step(self._size))),
        }
        if self._global_scale:
            parts["global_scale"] = self._overall(self._global_scale, along_n)
        return Source(self.shape(), decoders.Fp4(E4M3 if self._global_scale else E8M0, dequantize, along_n), parts)

    def _scale_bytes(self) -> Tensor | np.ndarray:
        scales = self._scales
        if scales.kind in ("U8", "F8_E8M0", "F8_E4M3"):
            return scales.view("U8")
        floats = scales.read().astype(np.float32)
        if not np.array_equal((exponents := floats.astype(E8M0)).astype(np.float32), floats):
            raise scales.error("holds a number that is no power of two, as MXFP4's scales must be")
        return exponents.view(np.uint8)

    def _overall(self, stored: Tensor, along_n: bool) -> Part:
        *leading, n, _ = self.shape()
        count, matrices = math.prod(stored.shape), math.prod(leading)
        halves = has_halves(self._layer, n) and not along_n
        by_matrix = list(stored.shape[: len(leading)]) == leading and count in (matrices, matrices * (1 + halves))
        by_channel = stored.shape == (*leading, n, 1) and not along_n
        if not stored.is_float or not (count == 1 or by_matrix or by_channel):
            raise stored.error(f"is {stored.type}, but must be one float for the tensor, or for each expert")
        factors = stored.read().astype(np.float64)
        if stored.name.endswith("_global_scale"):
            factors = reciprocals(stored, factors, "compressed-tensors")
        factors = factors.astype(np.float32)
        if count in (1, matrices):
            return Part(per_channel(factors, tuple(leading), 1), Layout(None, None))
        return Part(per_channel(factors, tuple(leading), n), Layout(k=None))


def write_fp4(name: str, array: Fp4Array, interleaves: bool) -> Written:
    check_k_last(name, array)
    if array.shape[-1] % 2:
        raise ValueError(
            f"{name} has k={array.shape[-1]}, but files hold FP4 codes in pairs: pad it, or dequantize it."
        )
    parts = by_matrix(_repacked, array)
    overall = parts.pop("_global_scale", None)
    if overall is not None and (overall != overall[..., :1]).any():
        parts["_global_scale"], overall = _divisors(overall)[..., None], None
    if interleaves:
        parts = {role: gpt_oss.interleaved(part, -2) for role, part in parts.items()}
    if overall is not None:
        parts["_global_scale"] = _divisors(overall[..., :1])
    return Scheme(array.format, array.group_size), parts


@jax.jit
def _repacked(array: Fp4Array) -> dict[str, jax.Array]:
    codes, scales, overall = array.to_parts()
    parts = {"_packed": pack_nibbles(codes, np.uint8), "_scale": scales.view(np.uint8) if overall is None else scales}
    return parts if overall is None else parts | {"_global_scale": overall.reshape(-1)}


def _divisors(factors: np.ndarray) -> np.ndarray:
    """Returns reciprocals that give `factors` back exactly. Some float32 numbers are no other's reciprocal."""
    with np.errstate(divide="ignore", over="ignore"):
        narrow = 1 / factors
        return narrow if np.array_equal(1 / narrow, factors, equal_nan=True) else 1 / factors.astype(np.float64)


def fp4_formats(layer: Layer) -> set[str]:
    """Returns the FP4 formats that the config allows a layer."""
    formats = {settings.format for settings in layer.config.fitting(layer.module, _is_fp4)}
    return formats | {"mxfp4"} if deepseek.has_mxfp4_experts(layer.config) else formats


def _has_format(settings: Settings, name: str) -> bool:
    return settings.format == name


def _is_fp4(settings: Settings) -> bool:
    return settings.format in _GROUP_SIZES


def _bytes(layer: Layer) -> Tensor:
    """Views the codes with two in each byte of the last axis."""
    codes = layer.codes
    if codes.kind == "F4":  # Its shape counts nibbles.
        if not codes.shape or codes.shape[-1] % 2:
            raise layer.foreign()
        codes = codes.view("U8", (*codes.shape[:-1], codes.shape[-1] // 2))
    if layer.role != "_blocks":
        return codes.view("U8")
    if len(codes.shape) < 3 or codes.shape[-1] != 16:
        raise layer.foreign()
    return codes.view("U8", (*codes.shape[:-2], 16 * codes.shape[-2]))
