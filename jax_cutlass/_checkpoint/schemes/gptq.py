"""Reads GPTQ's layers, and AWQ's, which have the same tensors in another order."""

import re

import numpy as np

from jax_cutlass._checkpoint.folder.config import names
from jax_cutlass._checkpoint.folder.layers import Layer, Unreadable
from jax_cutlass._checkpoint.folder.settings import Settings
from jax_cutlass._checkpoint.schemes import integers
from jax_cutlass._checkpoint.schemes.bits import Packing
from jax_cutlass._checkpoint.transfer.sources import Reader, Shape, Source
from jax_cutlass._formats.base import ceil_div

_WIDTHS = {"gptq": (2, 3, 4, 8), "gptq_v2": (2, 3, 4, 8), "awq": (4,)}
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_LAST_KNOWN_GPTQMODEL = (7, 7)


class GptqReader(Reader):
    def __init__(self, layer: Layer) -> None:
        words, file = layer.codes, layer.config.file.name
        if len(words.shape) != 2:
            raise layer.foreign()
        zeros, g_idx = layer.optional("qzeros"), layer.optional("g_idx")
        shapes = [part and part.shape for part in (words, layer.parts.get("scales"), zeros, g_idx)]
        fitting, settings = integers.fitting_settings(layer, tuple(_WIDTHS), _fits, *shapes)
        self._layer, self._fitting, self._zeros, self._awq = layer, fitting, zeros, settings.format == "awq"
        self._check_width(settings)
        if not fitting and (bits := _width(*shapes[1:3])) in (2, 3, 8) and bits != settings.bits:
            raise layer.unreadable(f"has {bits} bits, by its shapes, though {file} does not say so")
        n, k = _sides(settings, words.shape)
        groups, why = integers.count_groups(k, settings.group_size), integers.blame(layer, k, settings)
        self._scales = layer.claim("scales", (groups, n), "floating", why)
        if zeros and layer.claim("qzeros", (groups, ceil_div(n * settings.bits, 32)), "integer", why).kind != "I32":
            raise zeros.error(f"is {zeros.type}, but must be int32", layer.fault)
        if g_idx:
            layer.claim("g_idx", (k,), "integer")

    def shape(self) -> Shape:
        return _sides(integers.decide_bits(self._layer, self._fitting)[1][0], self._layer.codes.shape)

    def source(self, dequantize: bool) -> Source:
        layer, groups = self._layer, self._scales.shape[0]
        bits, fitting = integers.decide_bits(layer, self._fitting)
        _, k = shape = _sides(fitting[0], layer.codes.shape)
        self._check_width(fitting[0])
        packing = Packing(bits, -2, _AWQ_PLACES) if self._awq else Packing(bits, straddles=True)
        return integers.integer_source(
            layer,
            shape,
            packing,
            integers.decide_group_size(layer, fitting, k, groups),
            g_idx=integers.read_g_idx(layer, fitting, "g_idx", groups),
            scales=self._scales,
            zero_points=self._zero_points(fitting, packing._replace(axis=-1)),
            transposed=True,
            dequantize=dequantize,
        )

    def _check_width(self, settings: Settings) -> None:
        if settings.bits not in _WIDTHS[settings.format]:
            file = self._layer.config.file.name
            raise self._layer.unreadable(f"has {settings.bits} bits in the format {settings.format!r}, as {file} says")

    def _zero_points(self, fitting: list[Settings], packing: Packing) -> np.ndarray | None:
        """Returns None if all are the middle. GPTQ's tools take a config that does not say as symmetric."""
        layer, zeros, n, middle = self._layer, self._zeros, self._scales.shape[1], 2 ** (packing.bits - 1)
        if zeros is None:
            symmetric = layer.decide(fitting, "symmetric")
            if symmetric or (symmetric is None and "qzeros" in layer.parts):
                return None
            raise layer.missing("qzeros", f", since {layer.config.file.name} does not say that it is symmetric")
        words, kind = zeros.read().view(np.uint32), layer.decide(fitting, "format")
        usual = ((middle - (kind == "gptq")) * _ones(packing)).to_bytes(4, "little") * words.size
        if packing.step.elements == 1 and words.tobytes() == usual:  # Most layers are symmetric, and unpacking is slow.
            return None
        stored = packing.unpack(words)[:, :n]
        # v1 stores the middle less 1. Some folders, Qwen3.5's among them, have the other version's label.
        mislabelled = kind != "awq" and (stored == (middle if kind == "gptq" else middle - 1)).all()
        if mislabelled and layer.decide(fitting, "symmetric") is not False:
            return None
        if kind == "gptq":
            if self._has_lost_zeros(stored, packing):
                raise zeros.error(
                    "has zero points of 0, which GPTQ v1 cannot store: its writer overwrote or changed the zero points "
                    "beside them. Quantize the model again, symmetrically or in the format gptq_v2",
                    Unreadable,
                )
            stored = _plus_one(words, packing)[:, :n]
        return stored

    def _has_lost_zeros(self, stored: np.ndarray, packing: Packing) -> bool:
        """v1 stores a zero point of 0 as -1, and each writer spills that differently into the rest of the word.

        GPTQModel borrows from the next number, which `_plus_one` undoes. AutoGPTQ sets every later bit, for good.
        """
        full, count = stored == 2**packing.bits - 1, packing.step.weights
        if not full.any():
            return False
        runs = np.pad(full, [(0, 0), (0, -full.shape[1] % count)], constant_values=True).reshape(-1, count)
        spills = np.arange(full.shape[1]) % count < count - 1  # A word's last number has nothing after it.
        if not full[:, spills].any():
            return False
        meta = self._layer.config.quantization.get("meta")
        writers = " ".join(names(meta, "quantizer")) if isinstance(meta, dict) else ""
        if version := re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", writers):
            return tuple(map(int, version.groups())) > _LAST_KNOWN_GPTQMODEL
        return packing.step.elements > 1 or bool((runs[:, 1:] >= runs[:, :-1]).all())


def _ones(packing: Packing) -> int:
    """Returns the word whose numbers are all 1, if none straddles words."""
    return 0xFFFFFFFF // (2**packing.bits - 1)


def _plus_one(words: np.ndarray, packing: Packing) -> np.ndarray:
    """v1 subtracts 1 from every number in a word at once, with borrows. Where they straddle words, it does not."""
    if packing.step.elements > 1:
        return packing.unpack(words) + 1 & 2**packing.bits - 1
    return packing.unpack(words + np.uint32(_ones(packing)))


def _sides(settings: Settings, words: Shape) -> Shape:
    rows, columns = words
    return (32 * columns // settings.bits, rows) if settings.format == "awq" else (columns, 32 * rows // settings.bits)


def _fits(settings: Settings, words: Shape, scales: Shape | None, zeros: Shape | None, g_idx: Shape | None) -> bool:
    if not integers.is_integer_format(settings, tuple(_WIDTHS)):
        return False
    n, k = _sides(settings, words)
    groups = integers.count_groups(k, settings.group_size)
    return (
        scales == (groups, n) and zeros in (None, (groups, ceil_div(n * settings.bits, 32))) and g_idx in (None, (k,))
    )


def _width(scales: Shape | None, zeros: Shape | None) -> float | None:
    return 32 * zeros[-1] // scales[-1] if scales and zeros and scales[-1] >= 8 else None
