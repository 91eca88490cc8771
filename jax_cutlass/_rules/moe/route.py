"""Sorting slots by expert, and summing their results back into tokens. A slot is one (token, choice) pair."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cutlass import _cuda
from jax_cutlass._core import Op, unless_16_bit
from jax_cutlass._core.derivative import jvp_through
from jax_cutlass._core.invariance import sum_in_order
from jax_cutlass._core.rows import in_range, iota, take_rows
from jax_cutlass._rules.products.portable import accumulator


class RouteOperands(NamedTuple):
    expert_ids: Array
    """int32 `[tokens, top_k]`."""


class Routes(NamedTuple):
    """All int32. The work rows are the slots sorted by expert, stably, with invalid ids last."""

    order: Array
    """`[slots]`: each work row's slot."""
    tokens: Array
    """`[slots]`: each work row's token."""
    position: Array
    """`[tokens, top_k]`: each slot's work row, or -1 if its id is invalid."""
    group_sizes: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Route(Op[RouteOperands]):
    name = "route"

    num_experts: int

    def results(self, operands: RouteOperands) -> Routes:
        shape, slots = operands.expert_ids.shape, (operands.expert_ids.size,)
        return Routes._make(ShapeDtypeStruct(shape, jnp.int32) for shape in (slots, slots, shape, (self.num_experts,)))

    def portable(self, operands: RouteOperands) -> Routes:
        ids = operands.expert_ids.ravel()
        valid, rows = in_range(ids, self.num_experts), iota(ids.size)
        ids = jnp.where(valid, ids, self.num_experts)
        _, order = lax.sort_key_val(ids, rows, is_stable=True)
        position = jnp.where(valid, rows.at[order].set(rows, unique_indices=True), -1)
        sizes = jax.ops.segment_sum(jnp.ones_like(rows), ids, self.num_experts + 1)[:-1]
        return Routes(order, order // _top_k(operands), position.reshape(operands.expert_ids.shape), sizes)

    def cuda(self, operands: RouteOperands) -> Routes:
        return Routes(*_cuda.route(operands.expert_ids, self.num_experts, _top_k(operands)))


def _top_k(operands: RouteOperands) -> int:
    return max(operands.expert_ids.shape[1], 1)  # It is a divisor, even where there are no slots.


class CombineOperands(NamedTuple):
    rows: Array
    position: Array
    gates: Array | None = None
    residual: Array | None = None
    shared: Array | None = None
    """One more row for each token, which `shared_gates`, `[tokens, 1]`, multiply if they are given."""
    shared_gates: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Combine(Op[CombineOperands]):
    """`out[t] = sum over j of gates[t, j] * rows[position[t, j]]`. A position of -1 adds nothing, whatever its gate."""

    name = "combine"

    out_dtype: jnp.dtype

    def results(self, operands: CombineOperands) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((operands.position.shape[0], operands.rows.shape[1]), self.out_dtype)

    def unsupported(self, operands: CombineOperands) -> str | None:
        return None if self.out_dtype == jnp.float32 else unless_16_bit(self.out_dtype)

    def portable(self, operands: CombineOperands) -> Array:
        rows, position, gates, residual, shared, shared_gates = operands
        terms = take_rows(rows.astype(accumulator(rows.dtype)), position.ravel()).reshape(
            *position.shape, rows.shape[1]
        )
        if gates is not None:
            terms *= jnp.where(position >= 0, gates, 0)[:, :, None]
        # The order of XLA's reductions depends on their shapes.
        total = sum_in_order(terms, 1) if self.batch_invariant else terms.sum(1)
        if shared is not None:
            total += shared.astype(total.dtype) * (1 if shared_gates is None else shared_gates)
        return (total if residual is None else total + residual.astype(total.dtype)).astype(self.out_dtype)

    def cuda(self, operands: CombineOperands) -> Array:
        rows, position, gates, residual, shared, shared_gates = operands
        if residual is None and shared is None and _cuda.is_sparse(rows, position):
            return _cuda.combine_sparse(rows, position, gates, out_dtype=self.out_dtype)
        addends = {"residual": residual, "shared": shared, "shared_gates": shared_gates}
        return _cuda.combine(rows, position, gates, out_dtype=self.out_dtype, **addends)

    def jvp(self, operands: CombineOperands, tangents: CombineOperands) -> Array:
        return jvp_through(self.portable, operands, tangents)
