"""Rounds each shard of a weight before it is gathered, to the 16 or 8 bits in which the products will read it.

The weight itself goes into the `shard_map` too, but only for its gradient, so XLA drops its all-gather.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_cutlass._core import Implementation, bind, on_shards, spec_of, vary_together
from jax_cutlass._core.derivative import with_derivative_of
from jax_cutlass._core.sharding import MeshAxes, has_auto_axes, mesh_axes, mesh_of, partition_spec, reshard
from jax_cutlass._formats import is_float
from jax_cutlass._formats.fp8 import BLOCK, WEIGHT_BLOCK
from jax_cutlass._formats.recipes import Quantization
from jax_cutlass._rules.products.quantize import Quantize, QuantizeOperands


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Says how a call rounds its float weights."""

    element: jnp.dtype
    quantize: Quantization
    implementation: Implementation

    def copy_to_gather(self, w: Any, wanted: PartitionSpec) -> Any:
        """Returns `w` as 16-bit words, or in FP8 along the axes -2 and -1, or None if nothing would be gained."""
        if not isinstance(w, Array) or not is_float(w) or self.element not in (jnp.bfloat16, jnp.float16):
            return None
        mesh, own = mesh_of(jax.typeof(w)), spec_of(w)
        gathered = [
            tuple(axis for axis in axes if axis not in mesh_axes(entry) and mesh.shape[axis] > 1)
            for axes, entry in zip(own, wanted, strict=True)
        ]
        # Tracing cannot see whether `Auto` axes split a master weight. XLA rounds it wherever it lies.
        may_be_gathered = any(gathered) or (has_auto_axes(mesh) and w.dtype == jnp.float32)
        if w.dtype not in (self.element, jnp.float32) or not may_be_gathered:
            return None
        w = lax.stop_gradient(w)
        if jax.typeof(w).sharding.spec.reduced:
            w = reshard(w, mesh, partition_spec(*own))
        # If a shard ends inside a block, the devices may trade their shards for whole matrices.
        kept = [tuple(a for a in axes if a not in extra) for axes, extra in zip(own[1:], gathered[1:], strict=True)]
        for axes in (own, (own[0] + sum(gathered[1:], ()), *kept)) if self.quantize and w.ndim >= 2 else ():
            if _has_whole_blocks(w, axes):
                return self._in_fp8(w, partition_spec(*axes))
        # As integers, it is gathered inside the map even where a bfloat16 gradient is not scattered there.
        return w.astype(self.element).view(jnp.uint16)

    def from_copy(self, x: Any, w: Any, copy: Any) -> Any:
        """Returns `w`, with its values read from its gathered `copy`.

        It varies as `x` does at once, since each further cast would sum and round its gradient again.
        """
        if copy is None:
            return w
        floats = copy[0].dequantize(w.dtype) if isinstance(copy, tuple) else copy.view(self.element).astype(w.dtype)
        return with_derivative_of(*vary_together((floats, w, x))[:2])

    def _in_fp8(self, w: Array, spec: PartitionSpec) -> Any:
        mesh = mesh_of(jax.typeof(w))
        implementation = "xla" if has_auto_axes(mesh) else self.implementation  # XLA cannot partition a kernel.
        op = Quantize(implementation=implementation, block=WEIGHT_BLOCK, contract_axes=(-2, -1))
        shapes = op.results(QuantizeOperands(jax.ShapeDtypeStruct(w.shape, w.dtype)))  # type: ignore[arg-type]
        specs = tuple(shape._specs_on(mesh, spec) for shape in shapes)
        return on_shards(lambda share: bind(op, QuantizeOperands(share)), [w], [spec], specs)


def _has_whole_blocks(w: Array, axes: tuple[MeshAxes, ...]) -> bool:
    mesh = mesh_of(jax.typeof(w))
    shards = [math.prod(mesh.shape[axis] for axis in each) for each in axes]
    blocks = *[1] * (w.ndim - 2), BLOCK, BLOCK
    return all(n == 1 or length % (n * block) == 0 for length, n, block in zip(w.shape, shards, blocks, strict=True))
