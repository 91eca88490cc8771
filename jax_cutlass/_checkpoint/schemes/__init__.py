"""Each module here holds one quantization scheme's stored layout. This one chooses the scheme of each layer."""

from collections.abc import Callable, Iterable

from jax_cutlass._checkpoint.folder.layers import Layer, Unreadable
from jax_cutlass._checkpoint.schemes.fp4 import Fp4Reader, fp4_formats
from jax_cutlass._checkpoint.schemes.fp8 import Fp8Reader
from jax_cutlass._checkpoint.schemes.gptq import GptqReader
from jax_cutlass._checkpoint.schemes.int8 import Int8Reader
from jax_cutlass._checkpoint.schemes.pack_quantized import PackQuantizedReader
from jax_cutlass._checkpoint.transfer.sources import Reader


def _signed_bytes(layer: Layer) -> Reader:
    """DeepSeek-V4 stores its FP4 codes as int8."""
    holds_fp4 = fp4_formats(layer) and not Int8Reader.may_read(layer)
    return Fp4Reader(layer) if holds_fp4 else Int8Reader(layer)


_FORMATS: dict[tuple[str, str], Callable[[Layer], Reader]] = {
    ("qweight", "I32"): GptqReader,
    ("_packed", "I32"): PackQuantizedReader,
    ("", "I8"): _signed_bytes,
    **{("", kind): Fp8Reader for kind in ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")},
    **{(role, kind): Fp4Reader for role in ("", "_packed", "_blocks") for kind in ("U8", "F4")},
}
"""The role and the dtype of a layer's codes choose its reader."""


def check_layer(layer: Layer) -> Iterable[str]:
    """Returns the roles of the parts that a layer uses up. Damage raises, and a format with no reader does not."""
    if layer.role == "qweight" and not layer.config.quantization:
        raise ValueError(str(layer.foreign()))
    try:
        reader_of(layer)  # Keeping every layer's reader would have the garbage collector take a third of the time.
    except Unreadable:
        return layer.parts
    return layer.claimed


def reader_of(layer: Layer) -> Reader:
    make = _FORMATS.get((layer.role, layer.codes.kind))
    if make is None:
        raise layer.foreign()
    reader = make(layer)
    for role, part in layer.parts.items():
        if role not in layer.claimed and role not in layer.checked:
            raise layer.unreadable(f"has {part.name} beside it, which is no part of its format")
    return reader
