"""A block on one device: the layer with what is added to it, and the norm and the router before that."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass import _cuda
from jax_cutlass._core import Composite, bind
from jax_cutlass._core.derivative import value_and_jvp
from jax_cutlass._cuda.call import call
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.moe.backward import LayerTangent, TangentOperands
from jax_cutlass._rules.moe.forward import Options, Residuals, fused
from jax_cutlass._rules.moe.layer import Layer, kernel_products
from jax_cutlass._rules.moe.merging import LayerOperands, mergeable
from jax_cutlass._rules.moe.route import Combine, CombineOperands
from jax_cutlass._rules.products.batching import stacked
from jax_cutlass._rules.products.portable import accumulator


class Front(Protocol):
    """A pytree that holds the norm, the router and the shared expert's gate."""

    def __call__(self, x: Array) -> tuple[Tokens, Array | None]:
        """Returns the normalized tokens with their experts, and the shared expert's `[..., 1]` gates."""

    def for_kernels(self) -> _cuda.Gating | str:
        """Returns what the kernels need to do the same, or why they may not."""


def sum_dtype(x: Any, residual: Any) -> jnp.dtype:
    return x.dtype if residual is None or residual.dtype.itemsize <= x.dtype.itemsize else residual.dtype


def added_up(x: Array, terms: list[Array], residual: Array | None) -> Array:
    """Returns a block's result from its parts, in a pass of XLA's."""
    dtype = sum_dtype(x, residual)
    wide = [term.astype(accumulator(dtype)) for term in (*terms, residual) if term is not None]
    return functools.reduce(operator.add, wide).astype(dtype)


def on_shared_expert(x: Array, gates: Array | None) -> Tokens:
    """Returns the tokens of the layer whose only expert is the shared one."""
    ids = jnp.zeros_like(x.sum(-1, keepdims=True), jnp.int32)
    return Tokens(x, ids, jnp.ones_like(ids, accumulator(x.dtype)) if gates is None else gates)


class Rows(NamedTuple):
    """Holds `Tokens`, with two more optional arrays that have a row for each token."""

    x: Array
    expert_ids: Array
    gates: Array
    shared_gates: Array | None
    residual: Array | None


def _for_kernels(options: Options, x: Array, experts: Any, residual: Any) -> tuple[_cuda.Mlp, _cuda.Addends] | str:
    if any(each and each.in_fp8 for each in experts):
        return "its weights were quantized before they were gathered"
    tokens = Tokens(x, None, None)  # type: ignore[arg-type]
    routed, shared = (each and kernel_products(options, tokens, each) for each in experts)
    if isinstance(routed, str) or isinstance(shared, str):
        return routed if isinstance(routed, str) else str(shared)
    return routed, _cuda.Addends(residual, shared)


def _mapped_over(function: Any, operands: Any, mapped: Any) -> Array:
    return jax.vmap(function, [jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)])(operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SummedLayer(Layer):
    """The layer, whose combine also adds the residual and the shared expert's rows.

    Its tokens are `Rows`, and its experts are a pair: the routed ones, and the shared one or None.
    """

    name = "moe_block"

    def results(self, operands: LayerOperands) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(operands.tokens.x.shape, sum_dtype(operands.tokens.x, operands.tokens.residual))

    def unsupported(self, operands: LayerOperands) -> str | None:
        return self.options.unsupported(operands.tokens.x, *operands.experts)

    def steps(self, operands: LayerOperands) -> Array:
        return self._forward(operands, keep=False)[0]

    def launches(self, operands: LayerOperands) -> list[Any] | str | None:
        rows, experts = operands
        if self.implementation == "xla":
            return None
        if self.batch_invariant and experts[1]:
            return "under batch_invariant, a shared expert is a grouped GEMM at every size"
        if isinstance(found := _for_kernels(self.options, rows.x, experts, rows.residual), str):
            return found
        routed, addends = found[0], found[1]._replace(shared_gates=rows.shared_gates)
        return _cuda.decode_launches(routed, Tokens(*rows[:3]), self.results(operands).dtype, _cuda.this_gpu(), addends)

    def value_and_jvp(self, operands: LayerOperands, tangents: LayerOperands) -> tuple[Array, Array]:
        (y, *residuals), (rows, experts) = self._forward(operands, keep=True), tangents
        tangent = LayerTangent(implementation=self.implementation, options=self.options)
        if not jax.tree.leaves(experts):
            y, tangent = mergeable(self, y, *operands), dataclasses.replace(tangent, frozen_layer=self._plain())
        tokens = Tokens(*rows[:3]), Tokens(rows.x, rows.expert_ids, rows.shared_gates)
        layers = zip(residuals, zip(tokens, experts, strict=True), strict=True)
        terms = [bind(tangent, TangentOperands(kept, own)) for kept, own in layers if kept and jax.tree.leaves(own)]
        return y, added_up(y, terms, rows.residual)

    def batch(self, operands: LayerOperands, mapped: LayerOperands, size: int) -> Array:
        if any(jax.tree.leaves(mapped.experts)):
            return _mapped_over(self._apart, operands, mapped)
        rows = jax.tree.map(functools.partial(stacked, size=size), operands.tokens, mapped.tokens)
        return bind(self, operands._replace(tokens=rows)).reshape(size, *operands.tokens.x.shape[-2:])

    def _plain(self) -> Layer:
        return Layer(implementation=self.implementation, options=self.options)

    def _forward(self, operands: LayerOperands, *, keep: bool) -> tuple[Array, Residuals, Residuals | None]:
        rows, (routed, shared) = operands
        outputs = of_shared = None
        if shared:  # Its slots are in the tokens' order, and so are its rows.
            own = on_shared_expert(rows.x, rows.shared_gates)
            outputs, of_shared = fused(self.options, own, shared, keep=keep, combine=lambda _, slots: slots.rows)

        def combine(op: Combine, slots: CombineOperands) -> Array:
            op = dataclasses.replace(op, out_dtype=self.results(operands).dtype)
            return bind(op, slots._replace(residual=rows.residual, shared=outputs, shared_gates=rows.shared_gates))

        return *fused(self.options, Tokens(*rows[:3]), routed, keep=keep, combine=combine), of_shared

    def _apart(self, operands: LayerOperands) -> Array:
        """Returns the sum of plain layers, which can merge mapped weights into more experts."""
        rows, experts = operands
        layers = zip((Tokens(*rows[:3]), on_shared_expert(rows.x, rows.shared_gates)), experts, strict=True)
        terms = [bind(self._plain(), LayerOperands(tokens, own)) for tokens, own in layers if own]
        return added_up(rows.x, terms, rows.residual)


class BlockOperands(NamedTuple):
    x: Array
    residual: Array | None
    front: Front
    experts: tuple[Experts, Experts | None]
    """The routed experts, and the shared one."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block(Composite[BlockOperands]):
    """All of `moe_block`, so that few tokens can be one call."""

    name = "moe_block"

    options: Options

    def results(self, operands: BlockOperands) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(operands.x.shape, sum_dtype(operands.x, operands.residual))

    def unsupported(self, operands: BlockOperands) -> str | None:
        return self.options.unsupported(operands.x, *operands.experts)

    def steps(self, operands: BlockOperands) -> Array:
        tokens, shared_gates = operands.front(operands.x)
        layer = SummedLayer(implementation=self.implementation, options=self.options)
        return bind(layer, LayerOperands(Rows(*tokens, shared_gates, operands.residual), operands.experts))

    def launches(self, operands: BlockOperands) -> list[Any] | str | None:
        x, residual, front, experts = operands
        if self.implementation == "xla":
            return None
        if self.batch_invariant:
            return "under batch_invariant, the norm and the router run alike at every size"
        if isinstance(found := _for_kernels(self.options, x, experts, residual), str):
            return found
        if isinstance(gating := front.for_kernels(), str):
            return gating
        return _cuda.block_launches(x, gating, *found, self.results(operands).dtype, _cuda.this_gpu())

    def cuda(self, operands: BlockOperands) -> Array:
        launches = self.launches(operands)
        return call(*launches)["out"] if isinstance(launches, list) else self.steps(operands)

    def value_and_jvp(self, operands: BlockOperands, tangents: BlockOperands) -> tuple[Array, Array]:
        return value_and_jvp(self.steps, operands, tangents)

    def batch(self, operands: BlockOperands, mapped: BlockOperands, size: int) -> Array:
        if any(jax.tree.leaves(mapped[2:])):
            return _mapped_over(self.steps, operands, mapped)
        x, residual = jax.tree.map(functools.partial(stacked, size=size), operands[:2], mapped[:2])
        return bind(self, operands._replace(x=x, residual=residual)).reshape(size, *operands.x.shape[-2:])
