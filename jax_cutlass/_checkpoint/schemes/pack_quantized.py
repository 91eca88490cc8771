"""Reads and writes compressed-tensors's `pack-quantized` layers."""

import math

import jax
import numpy as np

from jax_cutlass._checkpoint.folder.layers import Layer, Unreadable
from jax_cutlass._checkpoint.folder.settings import Settings
from jax_cutlass._checkpoint.models import gpt_oss
from jax_cutlass._checkpoint.schemes import integers
from jax_cutlass._checkpoint.schemes.bits import Packing, pack_nibbles
from jax_cutlass._checkpoint.schemes.writing import Scheme, Written, by_matrix, check_k_last
from jax_cutlass._checkpoint.transfer.sources import Reader, Shape, Source
from jax_cutlass._formats import Int4Array
from jax_cutlass._formats.base import ceil_div

_FORMATS = ("pack-quantized",)
_ONE_VALUE = ((), (1,))


class PackQuantizedReader(Reader):
    def __init__(self, layer: Layer) -> None:
        words = layer.codes
        if len(words.shape) < 2 or not layer.config.fitting(layer.module, _is_packed):
            raise layer.foreign()
        *leading, n, k = layer.claim("_shape", (len(words.shape),), "integer").read().tolist()
        scales = layer.need("_scale")
        if whole := scales.shape in _ONE_VALUE:
            layer.fault = Unreadable
        shapes = n, k, words.shape[-2:], (n, 1) if whole else scales.shape[len(leading) :]
        fitting, settings = integers.fitting_settings(layer, _FORMATS, _fits, *shapes)
        if k < 0 or words.shape[:-1] != (*leading, n) or words.shape[-1] not in _lengths(k, settings.bits):
            cause = (
                f"has shape {list(words.shape)}, which is not {settings.bits} bits for each of the {n} x {k} weights"
            )
            raise words.error(cause, layer.fault)
        groups, why = integers.count_groups(k, settings.group_size), integers.blame(layer, k, settings)
        layer.claim("_scale", scales.shape if whole and groups == 1 else (*leading, n, groups), "floating", why)
        if zeros := layer.optional("_zero_point"):
            lengths = _lengths(n, settings.bits) if zeros.kind == "I32" else (n,)
            shape = (*leading, lengths[-1] if zeros.shape[-2:-1] == lengths[-1:] else lengths[0], groups)
            layer.claim("_zero_point", zeros.shape if whole and zeros.shape in _ONE_VALUE else shape, "integer", why)
        if layer.optional("_g_idx"):
            layer.claim("_g_idx", (*leading, k), "integer")
        self._layer, self._fitting, self._shape, self._groups = layer, fitting, (*leading, n, k), groups

    def shape(self) -> Shape:
        return self._shape

    def source(self, dequantize: bool) -> Source:
        layer, (*rows, k), scales = self._layer, self._shape, self._layer.parts["_scale"]
        bits, fitting = integers.decide_bits(layer, self._fitting)
        if bits > 8:
            raise layer.unreadable(f"has {bits} bits, as {layer.config.file.name} says")
        return integers.integer_source(
            layer,
            self._shape,
            _packing(bits, k, layer.codes.shape[-1], axis=-1),
            integers.decide_group_size(layer, fitting, k, self._groups),
            g_idx=integers.read_g_idx(layer, fitting, "_g_idx", self._groups),
            scales=np.broadcast_to(scales.read(), (*rows, 1)) if scales.shape in _ONE_VALUE else scales,
            zero_points=self._zero_points(fitting, bits),
            transposed=False,
            dequantize=dequantize,
        )

    def _zero_points(self, fitting: list[Settings], bits: int) -> np.ndarray | None:
        """Packed numbers are stored with the middle added. Old releases left the zero points signed, and unpacked."""
        layer, (*leading, n, _) = self._layer, self._shape
        zeros = layer.optional("_zero_point")
        if zeros is None:
            layer.check_symmetric(fitting)
            return None
        if zeros.kind == "I32" and len(zeros.shape) >= 2:
            words = zeros.view("U32").read().mT.reshape(math.prod(leading) * self._groups, zeros.shape[-2])
            numbers = _packing(bits, n, zeros.shape[-2], axis=-1).unpack(words)[:, :n]
            return np.ascontiguousarray(numbers.reshape(*leading, self._groups, n).mT)
        return np.broadcast_to(zeros.read().astype(np.int64) + 2 ** (bits - 1), (*leading, n, self._groups))


def write_int4(name: str, array: Int4Array, interleaves: bool) -> Written:
    check_k_last(name, array)
    parts = by_matrix(_repacked, array)
    if interleaves:
        parts |= {role: gpt_oss.interleaved(part, -2) for role, part in parts.items() if role != "_g_idx"}
    if "_zero_point" in parts:
        parts["_zero_point"] = pack_nibbles(parts["_zero_point"].mT, np.int32).mT
    scheme = Scheme("int4", array.group_size, is_symmetric="_zero_point" not in parts, is_reordered="_g_idx" in parts)
    return scheme, parts | {"_shape": np.array(array.shape, np.int64)}


@jax.jit
def _repacked(array: Int4Array) -> dict[str, jax.Array]:
    values, scales, zero_points = array.to_parts()
    parts = {
        "_packed": pack_nibbles(values, np.int32),
        "_scale": scales,
        "_zero_point": zero_points,
        "_g_idx": array.g_idx,
    }
    return {role: part for role, part in parts.items() if part is not None}


def _is_packed(settings: Settings) -> bool:
    return settings.format in _FORMATS


def _lengths(count: int, bits: int) -> Shape:
    """The words that hold `count` numbers. These straddle words, except in old releases."""
    return ceil_div(count * bits, 32), ceil_div(count, max(32 // bits, 1))


def _packing(bits: int, count: int, words: int, axis: int) -> Packing:
    return Packing(bits, axis, straddles=words == _lengths(count, bits)[0])


def _fits(settings: Settings, n: int, k: int, words: Shape, scales: Shape) -> bool:
    if not integers.is_integer_format(settings, _FORMATS):
        return False
    groups = integers.count_groups(k, settings.group_size)
    return words[0] == n and words[1] in _lengths(k, settings.bits) and scales == (n, groups)
