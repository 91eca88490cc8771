"""The two grouped products of a mixture-of-experts layer that have the activation in their epilogue."""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass import _cuda
from jax_cutlass._core import Kernel, launch, unless_16_bit
from jax_cutlass._core.kernel import Operands
from jax_cutlass._core.rows import iota
from jax_cutlass._formats import Halves, halves
from jax_cutlass._rules.activations import GATED, activate
from jax_cutlass._rules.derivative import jvp_through
from jax_cutlass._rules.grouped import GroupedProduct, ProductOperands
from jax_cutlass._rules.portable import accumulator


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ActivatedKernel(Kernel[Operands]):
    """Its group sizes come from `Route`."""

    activation: str

    @abc.abstractmethod
    def unfused(self, operands: Operands) -> Any:
        """The results, from plain grouped products. This serves the portable path and higher derivatives."""

    def portable(self, operands: Operands) -> Any:
        return dataclasses.replace(self, implementation="xla").unfused(operands)

    def jvp(self, operands: Operands, tangents: Operands) -> Any:
        return jvp_through(self.unfused, operands, tangents)

    def unsupported(self, operands: Any) -> str | None:
        return unless_16_bit(operands[0].dtype)


class ActivatedOperands(NamedTuple):
    x: Array
    w_in: Any
    """An array, a quantized one, or a pair of either."""
    group_sizes: Array
    gather: Array
    bias: Halves | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivatedProduct(_ActivatedKernel[ActivatedOperands]):
    """`(activation(pre), pre)` for `pre = x[gather] @ w_in[group] + bias[group]`. `pre` is None unless it is kept."""

    name = "activated_product"

    keep_preactivation: bool

    def results(self, operands: ActivatedOperands) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct | None]:
        m, dtype = operands.gather.shape[0], operands.x.dtype
        width = sum(half.shape[2] for half in halves(operands.w_in))
        act = ShapeDtypeStruct((m, width // 2 if self.activation in GATED else width), dtype)
        return act, ShapeDtypeStruct((m, width), dtype) if self.keep_preactivation else None

    def cuda(self, operands: ActivatedOperands) -> tuple[Array, Array | None]:
        options: dict[str, Any] = {"activation": self.activation, "keep_preactivation": self.keep_preactivation}
        return _cuda.activated_product(**operands._asdict() | options)

    def unfused(self, operands: ActivatedOperands) -> tuple[Array, Array | None]:
        dtype = operands.x.dtype
        pre = preactivation(GroupedProduct(implementation=self.implementation, out_dtype=accumulator(dtype)), operands)
        return activate(self.activation, pre).astype(dtype), pre.astype(dtype) if self.keep_preactivation else None


def preactivation(product: GroupedProduct, operands: ActivatedOperands) -> Array:
    """`x[gather] @ w_in[group] + bias[group]`, with the halves of a pair side by side."""
    x, w_in, group_sizes, gather, bias = operands
    weights = halves(w_in)
    parts = zip(weights, jax.tree.leaves(bias) or [None] * len(weights), strict=True)
    return jnp.concatenate([launch(product, ProductOperands(x, w, group_sizes, gather, bias=b)) for w, b in parts], 1)


class ActivationGradientOperands(NamedTuple):
    dy: Array
    w_out: Any
    group_sizes: Array
    pre: Array
    gather: Array
    row_scale: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationGradient(_ActivatedKernel[ActivationGradientOperands]):
    """Takes `dy` back through `row_scale * activation(pre) @ w_out[group]`.

    The results are the gradient of `pre`, `row_scale * activation(pre)`, and the gradient of `row_scale`.
    """

    name = "activation_gradient"

    def results(self, operands: Any) -> tuple[ShapeDtypeStruct, ...]:
        pre, i = operands.pre, operands.w_out.shape[1]
        return pre, ShapeDtypeStruct((pre.shape[0], i), pre.dtype), operands.row_scale

    def cuda(self, operands: ActivationGradientOperands) -> tuple[Array, Array, Array]:
        *arrays, gather, row_scale = operands
        return _cuda.activation_gradient(*arrays, gather=gather, row_scale=row_scale, activation=self.activation)

    def unfused(self, operands: ActivationGradientOperands) -> tuple[Array, Array, Array]:
        dy, w_out, group_sizes, pre, gather, row_scale = operands
        product = GroupedProduct(implementation=self.implementation, out_dtype=row_scale.dtype, transpose_w=True)
        d_act = launch(product, ProductOperands(dy, w_out, group_sizes, gather))
        scale = jnp.where(iota(len(pre)) < group_sizes.sum(dtype=jnp.int32), row_scale, 0)[:, None]
        act, pull = jax.vjp(functools.partial(activate, self.activation), pre.astype(scale.dtype))
        return pull(scale * d_act)[0].astype(pre.dtype), (scale * act).astype(pre.dtype), (d_act * act).sum(1)
