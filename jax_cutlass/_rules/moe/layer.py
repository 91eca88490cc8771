"""The mixture-of-experts layer on one device."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass import _cuda
from jax_cutlass._core import Composite, bind, vary_together
from jax_cutlass._core.choice import choose
from jax_cutlass._core.derivative import value_and_jvp
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.rows import in_range, iota
from jax_cutlass._cuda.call import call
from jax_cutlass._cuda.plans import adapters as plans
from jax_cutlass._product import Experts, ProductOperands, Tokens
from jax_cutlass._rules.moe.adapted import adapted, choices_of, factors_of, has_adapters, without_adapters
from jax_cutlass._rules.moe.backward import LayerTangent, TangentOperands
from jax_cutlass._rules.moe.forward import Options, down_product, fused, unfused, up_product
from jax_cutlass._rules.moe.fused_adapters import AdaptedTangent, forward, joined_factors
from jax_cutlass._rules.moe.merging import LayerOperands, mergeable
from jax_cutlass._rules.products.batching import stacked


def run_experts(options: Options, tokens: Tokens, experts: Experts, max_rows: int | None = None) -> Array:
    """Returns `moe` on validated, unsharded arrays, with `gates` in the accumulator's dtype."""
    shape, options = tokens.x.shape, options._replace(max_rows=max_rows)
    tokens = Tokens._make(array.reshape(math.prod(shape[:-1]), array.shape[-1]) for array in tokens)
    tokens, experts = vary_together((tokens, experts))
    if has_adapters(experts):
        return AdaptedLayer.run(options, tokens, experts).reshape(shape)
    if callable(options.activation):
        return unfused(options, tokens, experts).reshape(shape)
    layer = Layer(implementation=options.implementation, options=options)
    return bind(layer, LayerOperands(tokens, experts)).reshape(shape)


def kernel_products(options: Options, tokens: Tokens, experts: Experts) -> _cuda.Mlp | str:
    """Returns the layer's products for a list of launches, or the reason why it has none."""
    tokens, experts = options.narrow(tokens, experts)
    up, down = up_product(options, tokens, experts.w_in), down_product(options, tokens, experts.w_out)
    sizes = ShapeDtypeStruct(experts.w_out.shape[:1], jnp.int32)
    choices = [
        choose(product, own, on_cuda=True, auto_sharded=False)
        for product, own in [
            (up, ProductOperands(tokens.x, experts.w_in, sizes)),
            (down, ProductOperands(tokens.x, experts.w_out, sizes)),
        ]
    ]
    if any(choice.implementation != "cutlass" or choice.obstacle for choice in choices):
        return "a product takes the portable path"
    return _cuda.Mlp(up, down, experts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(Composite[LayerOperands]):
    """The layer with a fused activation."""

    name = "moe"

    options: Options

    def results(self, operands: LayerOperands) -> ShapeDtypeStruct:
        return operands.tokens.x

    def unsupported(self, operands: LayerOperands) -> str | None:
        return self.options.unsupported(operands.tokens.x, operands.experts)

    def steps(self, operands: LayerOperands) -> Array:
        return fused(self.options, *operands, keep=False)[0]

    def launches(self, operands: LayerOperands) -> list[Any] | str | None:
        if self.implementation == "xla" or operands.experts.in_fp8:
            return None
        if isinstance(routed := kernel_products(self.options, *operands), str):
            return routed
        tokens = self.options.narrow(*operands)[0]
        return _cuda.decode_launches(routed, tokens, operands.tokens.x.dtype, _cuda.this_gpu())

    def cuda(self, operands: LayerOperands) -> Array:
        launches = self.launches(operands)
        return call(*launches)["out"] if isinstance(launches, list) else self.steps(operands)

    def value_and_jvp(self, operands: LayerOperands, tangents: LayerOperands) -> tuple[Array, Array]:
        y, residuals = fused(self.options, *operands, keep=True)
        tangent = LayerTangent(implementation=self.implementation, options=self.options)
        if not (jax.tree.leaves(tangents.experts) or self.options.widened):
            y, tangent = mergeable(self, y, *operands), dataclasses.replace(tangent, frozen_layer=self)
        return y, bind(tangent, TangentOperands(residuals, tuple(tangents)))

    def batch(self, operands: LayerOperands, mapped: LayerOperands, size: int) -> Any:
        """Runs one layer with more tokens, and with mapped weights more experts too."""
        (tokens, experts), stack = operands, functools.partial(stacked, size=size)
        if any(jax.tree.leaves(mapped.experts)):
            if not all(jax.tree.leaves((mapped.experts.w_in, mapped.experts.w_out))):
                return NotImplemented  # Merging would copy a shared weight for each element.
            count = experts.w_out.shape[1]
            ids = tokens.expert_ids if mapped.tokens.expert_ids else tokens.expert_ids[None]
            tokens = tokens._replace(
                expert_ids=jnp.where(in_range(ids, count), ids + count * iota(size)[:, None, None], -1)
            )
            mapped = mapped._replace(tokens=mapped.tokens._replace(expert_ids=True))
            experts = jax.tree.map(stack, experts, mapped.experts)
        merged = LayerOperands(jax.tree.map(stack, tokens, mapped.tokens), experts)
        layer = dataclasses.replace(self, options=self.options.for_merged(size))
        return bind(layer, merged).reshape(size, *tokens.x.shape[-2:])


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptedLayer(Layer):
    """The layer with adapters and a fused activation."""

    @classmethod
    def run(cls, options: Options, tokens: Tokens, experts: Experts) -> Array:
        """Under `batch_invariant` every batch takes the plain products, since the fused forms round in other places."""
        is_usual = options.element(tokens.x).itemsize == 2 and not (callable(options.activation) or options.widened)
        sizes = [length for leaf in jax.tree.leaves((tokens, experts)) for length in leaf.shape]
        if is_batch_invariant.value or not (is_usual and all(isinstance(size, int) and size for size in sizes)):
            return adapted(options, tokens, experts)
        return bind(cls(implementation=options.implementation, options=options), LayerOperands(tokens, experts))

    def _has_few_rows(self, operands: LayerOperands) -> bool:
        choices = choices_of(operands.experts)
        matrices = operands.experts.w_out.shape[0] // choices * max(choices - 1, 1)
        return (self.options.max_rows or operands.tokens.expert_ids.size) <= plans.MAX_ROWS_APART * matrices

    def _fuses_updates(self, operands: LayerOperands) -> bool:
        """Float16's gradients need rescaling between the products."""
        factors = jax.eval_shape(functools.partial(joined_factors, self.options), operands.experts)
        depth = max((a.shape[0] * a.shape[3] for a, _ in filter(None, factors)), default=0)
        return operands.tokens.x.dtype == jnp.bfloat16 and depth <= plans.MAX_DEPTH and not self._has_few_rows(operands)

    def steps(self, operands: LayerOperands) -> Array:
        if self._fuses_updates(operands):
            return forward(self.options, *operands, keep=False)[0]
        return adapted(self.options, *operands)

    def launches(self, operands: LayerOperands) -> list[Any] | str | None:
        (tokens, experts), options = operands, self.options
        if self.implementation == "xla" or experts.in_fp8 or not self._has_few_rows(operands):
            return None
        if isinstance(routed := kernel_products(options, tokens, without_adapters(experts)), str):
            return routed
        factors = jax.tree.map(lambda factor: factor.astype(tokens.x.dtype), factors_of(options, experts))
        return _cuda.adapted_launches(routed, factors, tokens, choices_of(experts), _cuda.this_gpu())

    def value_and_jvp(self, operands: LayerOperands, tangents: LayerOperands) -> tuple[Array, Array]:
        if not self._fuses_updates(operands):
            return value_and_jvp(self.steps, operands, tangents)
        y, residuals = forward(self.options, *operands, keep=True)
        tangent = AdaptedTangent(implementation=self.implementation, options=self.options)
        return y, bind(tangent, TangentOperands(residuals, tuple(tangents)))

    def batch(self, operands: LayerOperands, mapped: LayerOperands, size: int) -> Any:
        if not any(jax.tree.leaves(mapped.experts)):
            return super().batch(operands, mapped, size)
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)
        return jax.vmap(functools.partial(adapted, self.options), tuple(axes))(*operands)
