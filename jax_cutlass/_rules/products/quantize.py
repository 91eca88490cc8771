"""Quantizing to FP8."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass import _cuda
from jax_cutlass._core import Op, bind
from jax_cutlass._core.notes import note
from jax_cutlass._formats.fp8 import Block, Fp8Array, quantize_blocks


class QuantizeOperands(NamedTuple):
    a: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(Op[QuantizeOperands]):
    """`a` as an `Fp8Array` for each of `contract_axes`."""

    name = "quantize"
    is_worth_saving = False  # It is one pass over memory, and a weight's copy is as large as many activations.

    block: Block
    contract_axes: tuple[int, ...]

    def results(self, operands: QuantizeOperands) -> tuple[Fp8Array, ...]:
        shapes = jax.eval_shape(self.portable, operands)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)

    def portable(self, operands: QuantizeOperands) -> tuple[Fp8Array, ...]:
        return tuple(quantize_blocks(operands.a, self.block, axis) for axis in self.contract_axes)

    def cuda(self, operands: QuantizeOperands) -> tuple[Fp8Array, ...]:
        a = operands.a.astype(jnp.float32) if operands.a.dtype.itemsize > 4 else operands.a
        note(f"{self.block[0]}x{self.block[1] or 'k'} blocks")
        note("both orientations", when=len(self.contract_axes) == 2)
        return _cuda.quantize(a, self.block, self.contract_axes)

    def pruned(self, used: tuple[Any, ...]) -> tuple["Quantize", Any]:
        kept = tuple(any(jax.tree.leaves(version)) for version in used)
        return dataclasses.replace(self, contract_axes=tuple(itertools.compress(self.contract_axes, kept))), kept

    def batch(self, operands: QuantizeOperands, mapped: QuantizeOperands, size: int) -> tuple[Fp8Array, ...]:
        return bind(self, operands)

    def jvp(self, operands: QuantizeOperands, tangents: QuantizeOperands) -> Any:
        raise NotImplementedError('moe has no second derivatives with quantize="fp8": leave quantize out.')
