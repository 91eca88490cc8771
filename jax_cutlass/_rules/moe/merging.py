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
from jax_cutlass._core.derivative import value_and_jvp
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
            merged = bind(
                _Remade(implementation=self.implementation, layer=layer), _Inputs(tokens, dy, operands.experts)
            )
            if dy is not None:
                merged = Tokens._make(
                    one if one is None else rows for one, rows in zip(operands.value, merged, strict=True)
                )
        return jax.tree.map(lambda one, rows: rows.reshape(size, *one.shape[-2:]), operands.value, merged)


class _Inputs(NamedTuple):
    tokens: Any
    dy: Any
    experts: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Remade(Composite[_Inputs]):
    """The layer's result or, given `dy`, its gradients.

    Inside one op JAX prunes no result, so both begin with the very same calls, and XLA makes those once.
    """

    name = "merged_moe"

    layer: Any

    def results(self, operands: _Inputs) -> Any:
        tokens, dy, experts = operands
        return self.layer.results(LayerOperands(tokens, experts)) if dy is None else tokens._replace(expert_ids=None)

    def steps(self, operands: _Inputs) -> Any:
        tokens, dy, experts = operands

        def run(x: Array, gates: Array) -> Array:
            return bind(self.layer, LayerOperands(tokens._replace(x=x, gates=gates), experts))

        y, pull = jax.vjp(run, tokens.x, tokens.gates)
        if dy is None:
            return y
        dx, d_gates = pull(dy)
        return tokens._replace(x=dx, expert_ids=None, gates=d_gates)

    def value_and_jvp(self, operands: _Inputs, tangents: _Inputs) -> tuple[Any, Any]:
        return value_and_jvp(self.steps, operands, tangents)

    def batch(self, operands: _Inputs, mapped: _Inputs, size: int) -> Any:
        return jax.vmap(self.steps, [jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)])(operands)
