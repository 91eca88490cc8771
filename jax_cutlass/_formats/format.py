"""How a factor of a product is stored. `recipes.py` says how each format is multiplied."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    bits: int
    call_name: str
    """The name in a custom call, from cpp/kernels/formats/format.h. Formats that share one differ in their scales."""
    half_multiple: int = 1
    """The kernels take a gate half and an up half side by side only if each is a multiple of this wide."""
    transposes: bool = True
    """Whether the gradient of `x` can sum over the other axis in this format. If not, it takes a dequantized copy."""
    fits_float16: bool = True
    """Whether scaled weights fit in float16. If not, a float16 `x` needs kernels of its own."""


FLOAT = Format("float", 16, "float")
WIDE_FLOAT = Format("wide float", 32, "float")
PLAIN_FP8 = Format("plain fp8", 8, "plain fp8")
BLOCK_FP8 = Format("block fp8", 8, "fp8", half_multiple=64)
ROW_FP8 = Format("row fp8", 8, "fp8", transposes=False)
CHANNEL_FP8 = Format("channel fp8", 8, "fp8", half_multiple=64, transposes=False)
# The kernels alone make these two: rows that are rounded for W4A8, in the weights' order along k or in 16 bits.
ORDERED_FP8 = Format("ordered fp8", 8, "fp8")
ROUNDED = Format("rounded", 16, "rounded")
INT4 = Format("int4", 4, "int4", half_multiple=16, transposes=False)
MXFP4 = Format("mxfp4", 4, "fp4", half_multiple=16, transposes=False, fits_float16=False)
NVFP4 = Format("nvfp4", 4, "fp4", half_multiple=16, transposes=False, fits_float16=False)
COMPRESSED = Format("compressed", 12, "compressed", half_multiple=16, transposes=False, fits_float16=False)

FLOATS = FLOAT, WIDE_FLOAT
