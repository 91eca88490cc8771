"""Finds, at lowering, the operands that are slices at an odd address, and has XLA copy them.

The handler copies any that this cannot see, as beyond a `jit` boundary. But a CUDA graph must keep its shape, so the
handler cannot copy a slice in some steps of a loop and not in others.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
"""The `inline` option for a public function's own `jit`, which must not hide the caller's slices from lowering."""

_ALIGNMENT = 16
_VIEWS = {f"stablehlo.{name}" for name in ("reshape", "broadcast_in_dim", "bitcast_convert", "slice", "dynamic_slice")}


def copied_if_odd(value: Any, itemsize: int) -> Any:
    """Returns the MLIR value, behind a barrier if it is a slice that may start off a multiple of 16 bytes."""
    *slices, _ = _sources(value)
    return _copied(value) if any(_may_be_odd(each.owner.operation, itemsize) for each in slices) else value


def apart_from_their_wholes(values: Sequence[Any]) -> list[Any]:
    """Returns one call's MLIR operands, with a barrier on any that is a slice of another.

    If that other is itself a slice, as in a scan, XLA's compiler fails on the call.
    """
    sources = [list(_sources(value)) for value in values]
    wholes = {own[0] for own in sources}
    return [value if wholes.isdisjoint(own[1:]) else _copied(value) for value, own in zip(values, sources, strict=True)]


def _copied(value: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def _sources(value: Any) -> Iterator[Any]:
    """Yields the array that `value` is a reshape of, and then each array that the last one is a slice of."""
    while isinstance(value, ir.OpResult) and (operation := value.owner.operation).name in _VIEWS:
        if "slice" in operation.name:
            yield value
        value = operation.operands[0]
    yield value


def _may_be_odd(operation: Any, itemsize: int) -> bool:
    whole, part = (ir.RankedTensorType(value.type).shape for value in (operation.operands[0], operation.result))
    cut = [axis for axis, length in enumerate(whole) if part[axis] != length]
    if not cut:
        return False
    stride = math.prod(whole[cut[-1] + 1 :]) * itemsize
    is_static = operation.name == "stablehlo.slice"
    start = ir.DenseI64ArrayAttr(operation.attributes["start_indices"])[cut[-1]] if is_static else 1
    # A scan may step through a stack of such arrays, so their whole length counts too.
    return any(steps * stride % _ALIGNMENT for steps in (start, whole[cut[-1]]))
