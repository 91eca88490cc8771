"""The static facts about a product from which its kernel is chosen."""

import math
from typing import Literal, NamedTuple

from jax_cutlass._formats import FLOAT, FORMATS, FP8, Format

ALIGNMENT = 8
"""Rows of a multiple of this many elements start on 16-byte boundaries, for TMA and for vector loads."""


class Sizes(NamedTuple):
    m: int
    k: int
    n: int
    """The columns of the weights: of both halves, if they are gated."""
    groups: int = 1
    num_sizes: int | None = None
    """The length of `group_sizes`, which covers other devices' groups too. None if the groups are equal."""
    w: Format = FLOAT
    x: Format = FLOAT
    transpose_w: bool = False
    role: Literal["linear", "activated", "derivative", "weight gradient"] = "linear"
    """What the epilogue does. In a weight gradient the weights are the result, summed over the rows."""
    gated: bool = False
    has_two_parts: bool = False
    """Whether the weights come as a pair along k."""
    gathers: bool = False
    scatter_rows: int | None = None
    """The result's rows, if there is a scatter."""
    has_unique_scatter: bool = False
    has_c: bool = False
    has_float32_out: bool = False
    is_float16: bool = False

    @property
    def pairing(self) -> str:
        """As the tables of variants spell it."""
        if self.w == FLOAT:
            return "nk" if self.transpose_w else "kn"
        return "nibbles" if self.w.bits == 4 else "fp8 both" if self.x == FP8 else self.w.name

    def with_pairing(self, pairing: str) -> "Sizes":
        """It may be a 4-bit format's name too. "nibbles" stands for INT4."""
        w = FORMATS.get(pairing.removesuffix(" both").replace("nibbles", "int4"), FLOAT)
        return self._replace(w=w, x=w if pairing.endswith(" both") else FLOAT, transpose_w=pairing != "kn")

    @property
    def is_quantized(self) -> bool:
        return self.w != FLOAT

    @property
    def suits_wgmma(self) -> bool:
        """Hopper's kernels scale 4-bit weights before they multiply them."""
        return self.w.fits_float16 or not self.is_float16

    @property
    def is_ragged(self) -> bool:
        return self.num_sizes is not None

    @property
    def mean_rows(self) -> float:
        return self.m / (self.num_sizes or self.groups or 1)

    @property
    def is_uneven(self) -> bool:
        return self.is_ragged and self.groups > 1

    @property
    def busy_groups(self) -> float:
        """How many groups have a row, if rows fall at random."""
        return self.groups * (-math.expm1(-self.mean_rows) if self.is_uneven else 1)

    @property
    def weight_bytes_read(self) -> float:
        return self.busy_groups * self.k * self.n * self.w.bits / 8

    @property
    def is_aligned(self) -> bool:
        """Whether the factors' rows start on 16-byte boundaries."""
        if self.is_quantized:  # Such operands are padded.
            return True
        row_lengths = [self.k] if self.transpose_w else [self.k, self.n // 2 if self.gated else self.n]
        return not any(length % ALIGNMENT for length in row_lengths)
