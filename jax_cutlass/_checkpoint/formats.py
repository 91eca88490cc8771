"""Chooses each quantized layer's reader."""

from collections.abc import Callable, Iterable

from jax_cutlass._checkpoint.fp8 import open_fp8
from jax_cutlass._checkpoint.gptq import open_gptq_or_awq
from jax_cutlass._checkpoint.layers import Layer, Reader, Unreadable
from jax_cutlass._checkpoint.pack_quantized import open_pack_quantized
from jax_cutlass._formats import Matrix

_FORMATS: dict[tuple[str, str], Callable[[Layer], Reader]] = {
    ("qweight", "I32"): open_gptq_or_awq,
    ("_packed", "I32"): open_pack_quantized,
    ("", "F8_E4M3"): open_fp8,
}
"""By the role and the dtype of a layer's codes. Each claims its parts, and runs no pattern until it reads."""


def check_layer(layer: Layer) -> Iterable[str]:
    """The roles of the parts that it uses up. Raises if it is damaged, but not if its format cannot be read."""
    if layer.role == "qweight" and not layer.config.quantization:
        raise ValueError(str(layer.foreign()))
    try:
        _open(layer)  # Keeping every layer's reader would have the garbage collector take a third of the time.
    except Unreadable:
        return layer.parts
    return layer.claimed


def read_layer(layer: Layer) -> Matrix:
    return _open(layer)()


def _open(layer: Layer) -> Reader:
    opener = _FORMATS.get((layer.role, layer.codes.kind))
    if opener is None:
        raise layer.foreign()
    reader = opener(layer)
    for role, part in layer.parts.items():
        if role not in layer.claimed and role not in layer.checked:
            raise layer.unreadable(f"has {part.name} beside it, which is no part of its format")
    return reader
