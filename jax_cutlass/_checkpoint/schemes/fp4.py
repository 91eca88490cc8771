"""Reads MXFP4 and NVFP4 layers, as gpt-oss, DeepSeek-V4, ModelOpt and compressed-tensors store them."""

import math

import numpy as np

from jax_cutlass._checkpoint.folder.layers import Layer, Unreadable
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.folder.settings import Settings
from jax_cutlass._checkpoint.models.experts import is_interleaved, per_channel
from jax_cutlass._checkpoint.schemes import decoders
from jax_cutlass._checkpoint.schemes.fp8 import SCALES, reciprocals
from jax_cutlass._checkpoint.transfer.sources import Layout, Part, Reader, Shape, Source, Step, count_blocks
from jax_cutlass._formats.fp4 import E8M0
from jax_cutlass._formats.fp8 import E4M3

_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}
_GLOBAL_SCALES = ("_scale_2", "_weight_scale_2", "_global_scale", "_weight_global_scale")


class Fp4Reader(Reader):
    def __init__(self, layer: Layer) -> None:
        layer.fault = Unreadable
        formats = {settings.format for settings in layer.config.fitting(layer.module, is_fp4)}
        self._layer, self._codes = layer, _bytes(layer)
        if not formats or len(self._codes.shape) < 2:
            raise layer.foreign()
        self._scales = scales = layer.need_one_of(("_scales",) if layer.role == "_blocks" else ("_scale", *SCALES))
        self._format = "nvfp4" if scales.kind == "F8_E4M3" else "mxfp4"
        if self._format not in formats or not (scales.is_float or scales.kind == "U8"):
            raise layer.unreadable(f"has the scales {scales.name}, {scales.type}, which are not {min(formats)}'s")
        self._size = size = _GROUP_SIZES[self._format]
        *leading, rows, columns = self._codes.shape
        wanted = count_blocks((*leading, rows, 2 * columns), (1, size))
        # ModelOpt keeps the axes of the fused experts of Llama 4 and gpt-oss, which have k first.
        self._transposed = scales.shape != wanted
        if self._transposed and (not leading or scales.shape != count_blocks((*leading, 2 * rows, columns), (size, 1))):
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
        return (*leading, columns, 2 * rows) if self._transposed else (*leading, rows, 2 * columns)

    def source(self, dequantize: bool) -> Source:
        layer, interleaved = self._layer, is_interleaved(self._layer.config, self._layer.name)
        if self._zeros and self._zeros.read().any():
            raise layer.unreadable(f"has the zero points {self._zeros.name}")
        if interleaved and (self._transposed or self.shape()[-2] % 2):
            raise layer.unreadable(f"is {layer.codes.type}, so its rows cannot alternate between gate and up")
        parts = {
            "codes": Part(self._codes, Layout(k=Step(2), transposed=self._transposed), interleaved),
            "scales": Part(self._scale_bytes(), Layout(k=Step(self._size), transposed=self._transposed), interleaved),
        }
        if self._global_scale:
            parts["global_scale"] = self._overall(self._global_scale)
        return Source(self.shape(), decoders.Fp4(E4M3 if self._global_scale else E8M0, dequantize), parts)

    def _scale_bytes(self) -> Tensor | np.ndarray:
        scales = self._scales
        if scales.kind in ("U8", "F8_E8M0", "F8_E4M3"):
            return scales.view("U8")
        floats = scales.read().astype(np.float32)
        if not np.array_equal((exponents := floats.astype(E8M0)).astype(np.float32), floats):
            raise scales.error("holds a number that is no power of two, as MXFP4's scales must be")
        return exponents.view(np.uint8)

    def _overall(self, stored: Tensor) -> Part:
        *leading, n, _ = self.shape()
        count, matrices = math.prod(stored.shape), math.prod(leading)
        halves = self._layer.name.endswith("gate_up_proj") and n % 2 == 0
        by_matrix = list(stored.shape[: len(leading)]) == leading and count in (matrices, matrices * (1 + halves))
        if not stored.is_float or not (count == 1 or by_matrix):
            raise stored.error(f"is {stored.type}, but must be one float for the tensor, or for each expert")
        factors = stored.read().astype(np.float32)
        if stored.name.endswith("_global_scale"):
            factors = reciprocals(stored, factors, "compressed-tensors")
        if count in (1, matrices):
            return Part(per_channel(factors, tuple(leading), 1), Layout(None, None))
        return Part(per_channel(factors, tuple(leading), n), Layout(k=None))


def is_fp4(settings: Settings) -> bool:
    return settings.format in _GROUP_SIZES


def _bytes(layer: Layer) -> Tensor:
    """The codes, with two in each byte of the last axis."""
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
