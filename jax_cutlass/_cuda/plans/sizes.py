"""The static facts about a product from which its kernel is chosen."""

import math
from typing import Literal, NamedTuple

from jax_cutlass._formats.format import FLOAT, Format
from jax_cutlass._formats.recipes import TF32, W16A16, Recipe

ALIGNMENT = 8
"""Rows of a multiple of this many 16-bit elements start on 16-byte boundaries, for TMA and for vector loads."""


class Sizes(NamedTuple):
    m: int
    k: int
    n: int
    """The columns of the weights: of both halves, if they are gated."""
    groups: int = 1
    num_sizes: int | None = None
    """The length of `group_sizes`, which covers other devices' groups too. None if the groups are equal."""
    recipe: Recipe = W16A16
    w: Format = FLOAT
    """The format in which the kernel reads the weights, which is one of the recipe's."""
    transpose_w: bool = False
    role: Literal["linear", "activated", "derivative", "weight gradient"] = "linear"
    """What the epilogue does. In a weight gradient the weights are the result, summed over the rows."""
    gated: bool = False
    has_two_parts: bool = False
    """Whether the weights come as a pair along k."""
    gathers: bool = False
    scatter_rows: int | None = None
    """The number of the result's rows, if there is a scatter."""
    has_unique_scatter: bool = False
    has_ordered_scatter: bool = False
    has_c: bool = False
    has_float32_out: bool = False
    is_float16: bool = False

    def under(self, recipe: Recipe, w: Format | None = None) -> "Sizes":
        """Returns these sizes as `recipe` multiplies weights that come as `w`, by default its usual format."""
        w = recipe.stored_as(w or self.w)
        return self._replace(recipe=recipe, w=w, transpose_w=self.transpose_w or recipe.needs_k_last)

    @property
    def is_quantized(self) -> bool:
        return self.recipe not in (TF32, W16A16)

    @property
    def alignment(self) -> int:
        """How many of a float factor's elements make 16 bytes."""
        return TF32.row_multiple if self.recipe == TF32 else ALIGNMENT

    @property
    def is_fp4_in_float16(self) -> bool:
        """Only some of Hopper's kernels are compiled for this."""
        return self.is_float16 and not self.w.fits_float16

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
        return not any(length % self.alignment for length in row_lengths)
