"""What the rest of the package knows of a factor's format. cpp/kernels/formats/format.h has the same names."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    bits: int
    half_multiple: int = 1
    """The kernels take a gate half and an up half side by side only if each is a multiple of this wide."""
    transposes: bool = True
    """Whether a gradient can sum over the other axis in this format. If not, it takes a dequantized copy."""
    fits_float16: bool = True
    """Whether its scaled weights do. If not, only the kernels that scale float32 sums take float16 tokens."""

    @property
    def is_fp8(self) -> bool:
        """Whether such a weight runs on the FP8 tensor cores, against tokens of the same format."""
        return self.bits == 8


FLOAT = Format("float", bits=16)
PLAIN_FP8 = Format("plain fp8", bits=8)
FP8 = Format("fp8", bits=8, half_multiple=64)
INT4 = Format("int4", bits=4, half_multiple=16, transposes=False)
FP4 = Format("fp4", bits=4, half_multiple=16, transposes=False, fits_float16=False)

FORMATS = {format.name: format for format in (FLOAT, PLAIN_FP8, FP8, INT4, FP4)}
