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
from jax_cutlass._core.rows import in_range, iota
from jax_cutlass._cuda.call import call
from jax_cutlass._product import Experts, ProductOperands, Tokens
from jax_cutlass._rules.moe.adapted import adapted, has_adapters
from jax_cutlass._rules.moe.backward import LayerTangent, TangentOperands
from jax_cutlass._rules.moe.forward import Options, down_product, fused, unfused, up_product
from jax_cutlass._rules.moe.merging import LayerOperands, mergeable
from jax_cutlass._rules.products.batching import stacked


def run_experts(options: Options, tokens: Tokens, experts: Experts, max_rows: int | None = None) -> Array:
    """Returns `moe` on validated, unsharded arrays, with `gates` in the accumulator's dtype."""
    shape, options = tokens.x.shape, options._replace(max_rows=max_rows)
    tokens = Tokens._make(array.reshape(math.prod(shape[:-1]), array.shape[-1]) for array in tokens)
    tokens, experts = vary_together((tokens, experts))
    if has_adapters(experts):
        return adapted(options, tokens, experts).reshape(shape)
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
