"""Describes a grouped GEMM and a layer, from the public function to the launch: the static options, and the arrays."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass._activations import Activation
from jax_cutlass._formats import Halves, format_of, halves, is_float, needs_float_copy
from jax_cutlass._formats.recipes import TF32, W4A8, W4A16, W8A16, W16A16, Quantization, Recipe, recipes_for
from jax_cutlass._formats.w4a8 import keeps_weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The options that a product's derivatives inherit."""

    out_dtype: jnp.dtype
    deterministic: bool = True
    quantize: Quantization = None
    """What float factors are quantized to, if anything. Derivatives pass straight through that."""
    keeps_x: bool = False
    """Whether a float `x` stays as it is against FP8 weights, as a higher `precision` asks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Arithmetic):
    """All of `grouped_matmul`, on one device, or else one of the two products that fuse an activation."""

    transpose_w: bool = False
    num_rows: int | None = None
    """The number of the result's rows, if there is a scatter."""
    unique_indices: bool = False
    skips_tail: bool = False
    """Whether, with no scatter, the results' rows that are in no group may hold anything instead of 0."""

    activation: Activation | None = None
    """With it, the results are `(activation(pre), pre)` for `pre = x[gather] @ w[group] + bias[group]`."""
    keep_preactivation: bool = False
    """Whether `pre` is stored. If not, it comes as None."""
    keep_activation: bool = True
    """Likewise for the activation, which a recomputation for the backward pass does not need."""
    derives: bool = False
    """Whether `x[gather] @ w[group]` is instead the gradient of `row_scale * activation(pre)`.

    The results are then the gradient of `pre`, that scaled activation, and the gradient of `row_scale`.
    """
    quantize_output: bool = False
    """Whether the activation comes as an `Fp8Array`, or that gradient as one too, in a fourth result.

    A gated gradient's halves are each padded to whole blocks, as is any FP8 `x` against two parts.
    """

    @property
    def has_halves(self) -> bool:
        """Whether the weight and the bias have a gate half and an up half, side by side or as a pair."""
        return self.activation is not None and self.activation.gated and not self.derives

    def recipes(self, operands: "ProductOperands") -> tuple[Recipe, ...]:
        """Returns the recipes that may run this product. The portable path takes the first."""
        if needs_float_copy(operands.w, self.transpose_w):
            return (W16A16,)
        if self.keeps_x and is_float(operands.x) and format_of(operands.w) in W8A16.weights:
            return (TF32,) if operands.x.dtype.itemsize > 2 else (W8A16, TF32)
        recipes = recipes_for(format_of(operands.x), format_of(operands.w), self.quantize)
        return (W4A8, W4A16) if W4A8 in recipes and keeps_weights(halves(operands.w)[0]) else recipes

    def is_w4a8(self, operands: "ProductOperands") -> bool:
        """Whether the factors are rounded as `_formats/w4a8.py` says, whichever recipe then runs."""
        return self.recipes(operands)[0] == W4A8

    def has_two_parts(self, w: Any) -> bool:
        """Whether `w` is a pair that stands for its concatenation along k."""
        return isinstance(w, tuple) and not self.has_halves

    def columns(self, w: Any) -> int:
        """Returns the width of the result."""
        n = halves(w)[0].shape[-2 if self.transpose_w else -1]
        return n // 2 if self.has_halves and not isinstance(w, tuple) else n


class ProductOperands(NamedTuple):
    """`grouped_matmul`'s arrays. Indices are int32, and scales have the accumulator's dtype.

    `x` and `w` may be quantized, and `w` may be a pair. No `group_sizes` makes the product dense:
    the groups share the rows equally, and there is no index, row scale or offset.
    """

    x: Any
    w: Any
    group_sizes: Any
    gather: Any = None
    scatter: Any = None
    row_scale: Any = None
    bias: Any = None
    alpha: Any = None
    c: Any = None
    beta: Any = None
    group_offset: Any = None
    pre: Any = None
    position: Any = None
    """The inverse of a layer's `gather`, `[rows, top_k]`, with which W4A8 reads each row of `x` only once."""

    @property
    def m(self) -> int:
        return (self.x if self.gather is None else self.gather).shape[0]

    @property
    def num_groups(self) -> int:
        return jax.tree.leaves(self.w)[0].shape[0]


class WeightGradientOperands(NamedTuple):
    """As `ProductOperands`, for the weight gradient.

    `c` has the shape of the result. A `beta` of None is 1, and one of 0 hides whatever `c` holds.
    """

    a: Any
    b: Any
    group_sizes: Any
    a_index: Any = None
    b_index: Any = None
    alpha: Any = None
    group_offset: Any = None
    c: Any = None
    beta: Any = None

    @property
    def m(self) -> int:
        return (self.a if self.a_index is None else self.a_index).shape[0]


class Tokens(NamedTuple):
    """`x` is `[..., h]`; `expert_ids`, which are int32, and `gates` are `[..., top_k]`."""

    x: Array
    expert_ids: Array
    gates: Array


class Experts(NamedTuple):
    """`moe`'s weights. `bias_in` is a pair exactly when `w_in` is."""

    w_in: Any
    w_out: Any
    bias_in: Halves | None
    bias_out: Array | None
    in_fp8: tuple[Any, ...] | None = None
    """For each half of `w_in` and for `w_out`, None or its `Fp8Array`s along the axes -2 and -1, if it has them."""
