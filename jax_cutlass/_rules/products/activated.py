"""The two grouped products of a mixture-of-experts layer that have the activation in their epilogue."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cutlass import _cuda
from jax_cutlass._activations import Activation
from jax_cutlass._core import Concurrent, ConcurrentOperands, bind
from jax_cutlass._core.derivative import jvp_through
from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import iota
from jax_cutlass._formats import Fp8Array, halves
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, BLOCK, quantize_blocks
from jax_cutlass._product import Product, ProductOperands
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.products.precision import DotOp, unless_multiplied
from jax_cutlass._rules.products.quantize import Quantize


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ActivatedOp(Product, DotOp[ProductOperands]):
    """Its group sizes and its gather come from `Route`, and `out_dtype` is that of `x`."""

    activation: Activation = dataclasses.field()  # Required, unlike a plain product's

    @abc.abstractmethod
    def unfused(self, operands: ProductOperands) -> Any:
        """Returns the results, from plain grouped products. This serves the portable path and higher derivatives."""

    def portable(self, operands: ProductOperands) -> Any:
        return dataclasses.replace(self, implementation="xla").unfused(operands)

    def cuda(self, operands: ProductOperands) -> Any:
        return _cuda.multiply(self, operands)

    def jvp(self, operands: ProductOperands, tangents: ProductOperands) -> Any:
        return jvp_through(self.unfused, operands, tangents)

    def unsupported(self, operands: ProductOperands) -> str | None:
        return unless_multiplied(operands.x.dtype, [operands.w], self.precision, self.quantize)

    def _in_fp8(self, rows: Array) -> Fp8Array:
        """Quantizes a result for the next product. That has no derivative: `multiply_prequantized` passes that by."""
        rows = lax.stop_gradient(rows)
        rows = _cuda.pad_halves(rows, BLOCK) if self.derives and self.activation.gated else rows
        return quantize_blocks(rows, ACTIVATION_BLOCK, -1)

    def _in_fp8_shapes(self, rows: ShapeDtypeStruct) -> Fp8Array:
        return jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape, leaf.dtype), jax.eval_shape(self._in_fp8, rows))

    def _plain(self) -> GroupedProduct:
        """Returns the product without its epilogue, with a result in the accumulator's dtype."""
        shared = {name: getattr(self, name) for name in ("implementation", "precision", "quantize", "transpose_w")}
        return GroupedProduct(out_dtype=accumulator(self.out_dtype), **shared)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivatedProduct(_ActivatedOp):
    name = "activated_product"

    def results(self, operands: ProductOperands) -> tuple[Any, ShapeDtypeStruct | None]:
        m, i = operands.m, self.columns(operands.w)
        act, pre = (ShapeDtypeStruct((m, n), self.out_dtype) for n in (i, i * (1 + self.has_halves)))
        return self._kept(self._in_fp8_shapes(act) if self.quantize_output else act, pre)

    def pruned(self, used: tuple[Any, bool | None]) -> tuple["ActivatedProduct", Any]:
        if used[1] is False:
            return dataclasses.replace(self, keep_preactivation=False), (True, False)
        if not any(jax.tree.leaves(used[0])):
            return dataclasses.replace(self, keep_activation=False, quantize_output=False), (False, True)
        return self, True

    def unfused(self, operands: ProductOperands) -> tuple[Any, Array | None]:
        pre = preactivation(self._plain(), operands._replace(position=None))
        act = self.activation.apply(pre).astype(self.out_dtype)
        return self._kept(self._in_fp8(act) if self.quantize_output else act, pre.astype(self.out_dtype))

    def _kept(self, act: Any, pre: Any) -> tuple[Any, Any]:
        return act if self.keep_activation else None, pre if self.keep_preactivation else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductWhileQuantizing(Concurrent):
    """Quantizes a layer's second weight during its first product: one waits for memory, and the other does not."""

    name = "activated_product"
    is_worth_saving = False  # That would keep the FP8 weight. The pre-activation is saved by its name.

    first: ActivatedProduct
    second: Quantize

    def cuda(self, operands: ConcurrentOperands) -> tuple[Any, Any]:
        return _cuda.activate_and_quantize(self.first, operands.first, operands.second.a, self.second.contract_axes)


def preactivation(product: GroupedProduct, operands: ProductOperands) -> Array:
    """Returns `x[gather] @ w[group] + bias[group] + c`, with the halves of a pair side by side."""
    weights = halves(operands.w)
    none = [None] * len(weights)
    addends = none if operands.c is None else jnp.split(operands.c, len(weights), 1)
    parts = zip(weights, jax.tree.leaves(operands.bias) or none, addends, strict=True)
    return jnp.concatenate([bind(product, operands._replace(w=w, bias=bias, c=c)) for w, bias, c in parts], 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationGradient(_ActivatedOp):
    """Takes a cotangent, `x`, back through `row_scale * activation(pre) @ w[group]`."""

    name = "activation_gradient"

    derives: bool = True
    transpose_w: bool = True

    def cuda(self, operands: ProductOperands) -> Any:
        """In float32 only the tiled kernels fuse this, and Hopper's gains more than XLA's further pass costs."""
        plain, gpu = self._plain(), _cuda.this_gpu()
        if operands.x.dtype == jnp.float32 and _cuda.plan_of(plain, operands, gpu).family == "persistent":
            d_act = _cuda.multiply(plain, operands._replace(pre=None, row_scale=None))
            note("XLA applies the activation's derivative")
            return self._from_product(d_act, operands)
        return super().cuda(operands)

    def results(self, operands: ProductOperands) -> tuple[Any, ...]:
        scaled = ShapeDtypeStruct((operands.m, self.columns(operands.w)), self.out_dtype)
        return (
            operands.pre,
            scaled,
            operands.row_scale,
            self._in_fp8_shapes(operands.pre) if self.quantize_output else None,
        )

    def unfused(self, operands: ProductOperands) -> tuple[Any, ...]:
        """The first two results have the dtype of `pre`."""
        return self._from_product(bind(self._plain(), operands._replace(pre=None, row_scale=None)), operands)

    def _from_product(self, d_act: Array, operands: ProductOperands) -> tuple[Any, ...]:
        pre, row_scale = operands.pre, operands.row_scale
        scale = jnp.where(iota(pre.shape[0]) < operands.group_sizes.sum(dtype=jnp.int32), row_scale, 0)[:, None]
        act, pull = jax.vjp(self.activation.apply, pre.astype(scale.dtype))
        d_pre = pull(scale * d_act)[0].astype(pre.dtype)
        in_fp8 = self._in_fp8(d_pre) if self.quantize_output else None
        return d_pre, (scale * act).astype(pre.dtype), (d_act * act).sum(1), in_fp8
