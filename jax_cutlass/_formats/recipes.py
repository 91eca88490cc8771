"""The table of recipes, which say how each kind of `x` and `w` is multiplied. cpp/kernels/formats has the same names.

`recipes_for` lists those that a product permits. The planner picks one of them, and the portable path takes the first.
"""

import dataclasses
from typing import Literal

from jax_cutlass._formats.format import (
    BLOCK_FP8,
    CHANNEL_FP8,
    COMPRESSED,
    FLOAT,
    FLOATS,
    INT4,
    MXFP4,
    NVFP4,
    ORDERED_FP8,
    PLAIN_FP8,
    ROUNDED,
    ROW_FP8,
    WIDE_FLOAT,
    Format,
)
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, WEIGHT_BLOCK, Block

Quantization = Literal["fp8"] | None
"""The values of the public option `quantize`."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    name: str
    x: tuple[Format, ...]
    """The formats in which the kernels read `x`. Any other is first converted to the first of these."""
    weights: tuple[Format, ...]
    """The formats in which they read `w`, likewise."""
    mma: Literal["tf32", "16-bit", "fp8"]
    """The tensor cores' input type."""
    row_multiple: int
    """The rows of `x` and `w` are padded to a multiple of this many elements. With 1, the plan decides."""
    x_block: Block | None = None
    """The blocks in which a float `x` is quantized first, if it is."""
    w_block: Block | None = None
    """The blocks in which `quantize` has a float `w` quantized first, if it can."""

    @property
    def needs_k_last(self) -> bool:
        """Whether the kernels read `w` only as `[groups, n, k]`, as they do all but float weights."""
        return self.weights[0] not in FLOATS

    def stored_as(self, w: Format) -> Format:
        """Returns the format in which the kernels read a weight that comes as `w`."""
        return w if w in self.weights else self.weights[0]

    def __repr__(self) -> str:
        return self.name


_SCALED_FP8 = BLOCK_FP8, CHANNEL_FP8

TF32 = Recipe("tf32", (WIDE_FLOAT,), (WIDE_FLOAT,), "tf32", row_multiple=4)
W16A16 = Recipe("w16a16", (FLOAT,), (FLOAT,), "16-bit", row_multiple=1)
W8A16 = Recipe("w8a16", (FLOAT,), _SCALED_FP8, "16-bit", row_multiple=16)
W8A8 = Recipe("w8a8", (ROW_FP8, *_SCALED_FP8), _SCALED_FP8, "fp8", 16, x_block=ACTIVATION_BLOCK, w_block=WEIGHT_BLOCK)
PLAIN_W8A8 = Recipe("plain w8a8", (PLAIN_FP8,), (PLAIN_FP8,), "fp8", row_multiple=16)
W4A16 = Recipe("w4a16", (FLOAT,), (INT4, MXFP4, NVFP4), "16-bit", row_multiple=8)
W12A16 = Recipe("w12a16", (FLOAT,), (COMPRESSED,), "16-bit", row_multiple=8)
W4A8 = Recipe("w4a8", (ORDERED_FP8,), W4A16.weights, "fp8", row_multiple=8)
WIDENED_W4A8 = Recipe("widened w4a8", (ROUNDED,), (INT4, NVFP4), "16-bit", row_multiple=8)
"""Gives W4A8's numbers on the 16-bit tensor cores. For weights that it keeps exact, W4A16 does that instead."""

RECIPES = {recipe.name: recipe for recipe in (TF32, W16A16, W8A16, W8A8, PLAIN_W8A8, W4A16, W12A16, W4A8, WIDENED_W4A8)}


def recipes_for(x: Format, w: Format, quantize: Quantization) -> tuple[Recipe, ...]:
    """Returns the recipes that may multiply these formats, and none if they cannot be multiplied."""
    if x not in FLOATS:
        own = tuple(recipe for recipe in RECIPES.values() if x in recipe.x and w in recipe.weights)
        return own + (W16A16,) * (x == w == PLAIN_FP8)  # Sixteen bits hold plain FP8 exactly.
    if quantize and w in W4A8.weights:
        return W4A8, WIDENED_W4A8
    quantizing = tuple(
        recipe
        for recipe in RECIPES.values()
        if recipe.x_block and (w in recipe.weights or (quantize and recipe.w_block and w in FLOATS))
    )
    if quantizing and (quantize or x == WIDE_FLOAT):
        return quantizing
    if x == w == WIDE_FLOAT:
        return (TF32,)
    w = FLOAT if w in FLOATS else w  # A master weight is rounded first.
    return quantizing + tuple(recipe for recipe in RECIPES.values() if FLOAT in recipe.x and w in recipe.weights)


def applicable(quantize: Quantization, w: Format) -> Quantization:
    """Returns `quantize` if it has any effect on a product with such a weight, and otherwise None."""
    return quantize if any(recipe.mma == "fp8" for recipe in recipes_for(FLOAT, w, quantize)) else None
