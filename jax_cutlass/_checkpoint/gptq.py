"""Reads GPTQ's layers, and AWQ's, which have the same tensors in another order."""

import warnings

import numpy as np

from jax_cutlass._checkpoint import int4
from jax_cutlass._checkpoint.layers import Layer, Reader
from jax_cutlass._checkpoint.safetensors import Tensor
from jax_cutlass._checkpoint.settings import Settings
from jax_cutlass._formats import Matrix
from jax_cutlass._formats.base import ceil_div

_FORMATS = ("gptq", "gptq_v2", "awq")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's 8 columns lies

Shape = tuple[int, ...]


def open_gptq_or_awq(layer: Layer) -> Reader:
    words = layer.codes
    if len(words.shape) != 2:
        raise layer.foreign()
    zeros, g_idx = layer.optional("qzeros"), layer.optional("g_idx")
    shapes = [part and part.shape for part in (words, layer.parts.get("scales"), zeros, g_idx)]
    fitting, settings = int4.fitting_settings(layer, _FORMATS, _fits, *shapes)
    awq = settings.format == "awq"
    k, n = _sides(settings, words.shape)
    if not fitting and (bits := _width(*shapes[1:3])) in (2, 3, 8):
        raise layer.unreadable(f"has {bits} bits, by its shapes, though {layer.config.file.name} does not say so")
    groups, why = int4.count_groups(k, settings.group_size), int4.blame(layer, k, settings)
    scales = layer.claim("scales", (groups, n), "floating", why)
    if zeros:
        int4.check_words(layer.claim("qzeros", (groups, ceil_div(n, 8)), "integer", why))
    if g_idx:
        layer.claim("g_idx", (k,), "integer")

    def read() -> Matrix:
        size, order = (
            int4.decide_group_size(layer, fitting, k, groups),
            int4.read_order(layer, fitting, "g_idx", groups),
        )
        values = int4.nibbles(words.read(), int(awq), _AWQ_NIBBLES if awq else None)
        return int4.int4_array(layer, values, scales.read(), _zero_points(layer, fitting, zeros, n), size, order)

    return read


def _sides(settings: Settings, words: Shape) -> tuple[int, int]:
    rows, columns = words
    return (rows, 32 * columns // settings.bits) if settings.format == "awq" else (32 * rows // settings.bits, columns)


def _fits(settings: Settings, words: Shape, scales: Shape | None, zeros: Shape | None, g_idx: Shape | None) -> bool:
    if not int4.is_integer_format(settings, _FORMATS):
        return False
    k, n = _sides(settings, words)
    groups = int4.count_groups(k, settings.group_size)
    return (
        scales == (groups, n) and zeros in (None, (groups, ceil_div(n * settings.bits, 32))) and g_idx in (None, (k,))
    )


def _width(scales: Shape | None, zeros: Shape | None) -> float | None:
    return 32 * zeros[-1] // scales[-1] if scales and zeros and scales[-1] >= 8 else None


def _zero_points(layer: Layer, fitting: list[Settings], zeros: Tensor | None, n: int) -> np.ndarray | None:
    """None stands for 8. GPTQ's tools take a config that does not say as symmetric."""
    if zeros is None:
        symmetric = layer.decide(fitting, "symmetric")
        if symmetric or (symmetric is None and "qzeros" in layer.parts):
            return None
        raise layer.missing("qzeros", f", since {layer.config.file.name} does not say that it is symmetric")
    words, kind = zeros.read().view(np.uint32), layer.decide(fitting, "format")
    stored = int4.nibbles(words, 1, _AWQ_NIBBLES if kind == "awq" else None)[:, :n]
    # A symmetric layer's are 8, which v1 stores as 7. Some folders, Qwen3.5's among them, have the other's label.
    mislabelled = kind != "awq" and (stored == (8 if kind == "gptq" else 7)).all()
    if mislabelled and layer.decide(fitting, "symmetric") is not False:
        return None
    if kind != "gptq":
        return stored
    if (stored == 15).any():
        warnings.warn(
            f"{zeros.file}: tensor {zeros.name} has zero points of 0, which GPTQ v1 stores ambiguously. They are read "
            "as GPTQModel writes them; files from AutoGPTQ have lost those beside them.",
            stacklevel=4,
        )
    return int4.nibbles(words + np.uint32(0x11111111), 1)[:, :n]  # It was subtracted from the word, with borrows.
