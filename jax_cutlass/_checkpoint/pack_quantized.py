"""Reads compressed-tensors's `pack-quantized` layers."""

import numpy as np

from jax_cutlass._checkpoint import int4
from jax_cutlass._checkpoint.layers import Layer, Reader
from jax_cutlass._checkpoint.settings import Settings
from jax_cutlass._formats import Matrix
from jax_cutlass._formats.base import ceil_div

_FORMATS = ("pack-quantized",)


def open_pack_quantized(layer: Layer) -> Reader:
    words = layer.codes
    if len(words.shape) != 2 or not layer.config.fitting(layer.module, _is_packed):
        raise layer.foreign()
    n, k = layer.claim("_shape", (2,), "integer").read().tolist()
    scales = layer.need("_scale")
    if scales.shape in ((), (1,)):
        raise layer.unreadable("has one scale for the whole tensor")
    fitting, settings = int4.fitting_settings(layer, _FORMATS, _fits, n, k, words.shape, scales.shape)
    if k < 0 or words.shape != (n, ceil_div(k, 8)):
        raise words.error(f"has shape {list(words.shape)}, which is not 4 bits for each of the {n} x {k} weights")
    groups, why = int4.count_groups(k, settings.group_size), int4.blame(layer, k, settings)
    layer.claim("_scale", (n, groups), "floating", why)
    zeros = layer.optional("_zero_point")
    packed_zeros = zeros is not None and zeros.kind == "I32"
    if zeros:
        layer.claim("_zero_point", (ceil_div(n, 8) if packed_zeros else n, groups), "integer", why)
    if layer.optional("_g_idx"):
        layer.claim("_g_idx", (k,), "integer")

    def zero_points() -> np.ndarray | None:
        if zeros:  # Packed numbers are stored with 8 added. Old releases left the zero points signed, and unpacked.
            return int4.nibbles(zeros.read(), 0)[:n].T if packed_zeros else zeros.read().T.astype(np.int64) + 8
        if not layer.decide(fitting, "symmetric"):
            raise layer.missing("_zero_point", f", since {layer.config.file.name} says that it is not symmetric")
        return None

    def read() -> Matrix:
        size = int4.decide_group_size(layer, fitting, k, groups)
        order = int4.read_order(layer, fitting, "_g_idx", groups)
        values = int4.nibbles(words.read(), 1)[:, :k].T
        return int4.int4_array(layer, values, scales.read().T, zero_points(), size, order)

    return read


def _is_packed(settings: Settings) -> bool:
    return settings.format in _FORMATS


def _fits(settings: Settings, n: int, k: int, words: tuple[int, ...], scales: tuple[int, ...]) -> bool:
    if not int4.is_integer_format(settings, _FORMATS):
        return False
    # Values straddle words, except in old releases.
    lengths = ceil_div(k * settings.bits, 32), ceil_div(k, max(32 // settings.bits, 1))
    return words[0] == n and words[1] in lengths and scales == (n, int4.count_groups(k, settings.group_size))
