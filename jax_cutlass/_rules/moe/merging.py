"""Lets `vmap` of a gradient through shared, frozen experts run as one layer, which reads each weight once.

By the time that `vmap` meets a gradient, the layer has become its steps, and each element sorts its own rows. So the
layer's result and its gradients pass through an op that remembers how they were made. It does nothing unless it is
mapped. Then it makes them again from all the elements' tokens, and the steps before it are dropped as unused.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass._core import Composite, Op, bind
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.products.batching import stacked


class LayerOperands(NamedTuple):
    tokens: Any
    experts: Any


def mergeable(layer: Op, value: Any, tokens: Tokens, experts: Experts, dy: Array | None = None) -> Any:
    """Returns `value`, which is the layer's result or, given `dy`, a `Tokens` of some of its gradients."""
    return bind(_Mergeable(implementation=layer.implementation, layer=layer), _Operands(value, (tokens, dy), experts))


class _Operands(NamedTuple):
    value: Any
    rows: Any
    experts: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Mergeable(Composite[_Operands]):
    name = "mergeable_moe"
    is_worth_saving = False

    layer: Any

    def results(self, operands: _Operands) -> Any:
        return operands.value

    def steps(self, operands: _Operands) -> Any:
        return operands.value

    def value_and_jvp(self, operands: _Operands, tangents: _Operands) -> tuple[Any, Any]:
        filled = jax.tree.map(lambda a, d: jnp.zeros_like(a) if d is None else d, operands.value, tangents.value)
        return bind(self, operands), filled

    def batch(self, operands: _Operands, mapped: _Operands, size: int) -> Any:
        stack = functools.partial(stacked, size=size)
        if any(jax.tree.leaves(mapped.experts)):
            merged = jax.tree.map(stack, operands.value, mapped.value)
        else:
            tokens, dy = jax.tree.map(stack, operands.rows, mapped.rows)
            layer = dataclasses.replace(self.layer, options=self.layer.options.for_merged(size))
            merged = dataclasses.replace(self, layer=layer)._remade(operands.value, tokens, dy, operands.experts)
        return jax.tree.map(lambda one, rows: rows.reshape(size, *one.shape[-2:]), operands.value, merged)

    def _remade(self, like: Any, tokens: Tokens, dy: Array | None, experts: Experts) -> Any:
        def run(x: Array, gates: Array) -> Array:
            return bind(self.layer, LayerOperands(tokens._replace(x=x, gates=gates), experts))

        if dy is None:
            return run(tokens.x, tokens.gates)
        dx, d_gates = jax.vjp(run, tokens.x, tokens.gates)[1](dy)
        return like._replace(x=None if like.x is None else dx, gates=None if like.gates is None else d_gates)
