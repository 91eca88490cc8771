"""Copies tokens' rows into an exchange's buffers, and sums them back. Each is the other's transpose."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass import _cuda
from jax_cutlass._core import Op, bind, unless_16_bit
from jax_cutlass._core.rows import iota
from jax_cutlass._rules.moe.route import Combine, CombineOperands
from jax_cutlass._rules.products.batching import stacked


class MoveOperands(NamedTuple):
    """The two indices list the same pairs of rows, from either end, and are filled up with -1."""

    rows: Array
    sources: Array
    """For each row of the result, the `rows` that it sums."""
    targets: Array
    """For each of `rows`, the rows of the result that it is added to."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoveRows(Op[MoveOperands]):
    """With both indices at hand, neither it nor its gradient needs a scatter."""

    name = "move_rows"
    is_worth_saving = False

    def results(self, operands: MoveOperands) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((operands.sources.shape[0], operands.rows.shape[1]), operands.rows.dtype)

    def unsupported(self, operands: MoveOperands) -> str | None:
        return None if operands.rows.dtype == jnp.float32 else unless_16_bit(operands.rows.dtype)

    def portable(self, operands: MoveOperands) -> Array:
        combine = Combine(implementation="xla", out_dtype=operands.rows.dtype)
        return combine.portable(CombineOperands(operands.rows, operands.sources))

    def cuda(self, operands: MoveOperands) -> Array:
        return _cuda.combine(operands.rows, operands.sources, None, out_dtype=operands.rows.dtype)

    def jvp(self, operands: MoveOperands, tangents: MoveOperands) -> Array:
        return bind(self, operands._replace(rows=tangents.rows))

    def transpose(self, operands: MoveOperands, cotangents: Array) -> MoveOperands:
        d_rows = bind(self, MoveOperands(cotangents, operands.targets, operands.sources))
        return MoveOperands(d_rows, None, None)  # type: ignore[arg-type]

    def batch(self, operands: MoveOperands, mapped: Any, size: int) -> Array:
        stack: Any = functools.partial(stacked, size=size)
        num_results, num_rows = operands.sources.shape[-2], operands.targets.shape[-2]

        def merged(index: Array, is_mapped: bool, length: int) -> Array:
            index = index if is_mapped else index[None]
            return stack(jnp.where(index < 0, -1, index + length * iota(size)[:, None, None]), True)

        sources = merged(operands.sources, mapped.sources, num_rows)
        targets = merged(operands.targets, mapped.targets, num_results)
        moved = bind(self, MoveOperands(stack(operands.rows, mapped.rows), sources, targets))
        return moved.reshape(size, num_results, operands.rows.shape[-1])
