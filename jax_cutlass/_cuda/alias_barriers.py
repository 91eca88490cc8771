"""Keeps XLA from giving a custom call a result that overlaps one of its operands.

XLA fuses a call with the slices that feed it and with the updates that take its results, and hands the handler pointers
into the larger buffers. That spares scanned weights a copy. But it never compares what the call writes with what it
reads, and it may misplace or lose an alias. An optimization barrier keeps an array out of that fusion, at the price of
a copy if the array is a slice or is stacked, so barriers go only where they are needed.
"""

from collections.abc import Mapping
from typing import Any

from jax import Array, ShapeDtypeStruct, lax

# No caller sees these results, so none can write them over an operand. A scan stacks `pre` for its backward pass.
UNSEEN = {"pre", "counter", "edges", "written", "partials", "histograms", "row_dots", "extents"}

# A scan often stacks these operations' results, and none of their operands is a weight that must stay uncopied.
_MAY_COPY_OPERANDS = {"weight_gradient", "quantize", "quantize_rows", "round_rows", "route", "choose_experts"}


def alias_barriers(
    operation: str, operands: Mapping[Any, Array], results: Mapping[Any, ShapeDtypeStruct], aliased: Any = None
) -> tuple[set[Any], set[Any]]:
    """Returns the operands and the results that need a barrier.

    Each result gets one or, where that copies less, the operands that it could land on do. `aliased` names the operand
    whose place a result takes, if any.
    """
    # A gradient's sum is as large as a weight, and often a slice of a stack. With no barrier on either side, XLA passes
    # that slice as both `c` and `out`. The kernel is right whether or not they are one buffer.
    adds_in_place = aliased is not None and operation == "weight_gradient"
    on_operands: set[Any] = set() if aliased is None else {aliased}
    on_results = set()
    for name, result in results.items():
        # Slices and bitcasts keep the width of an element.
        rivals = {key: array for key, array in operands.items() if array.dtype.itemsize == result.dtype.itemsize}
        is_cheaper = operation in _MAY_COPY_OPERANDS and sum(array.size for array in rivals.values()) <= result.size
        if is_cheaper or adds_in_place:
            on_operands |= rivals.keys()
        else:
            on_results.add(name)
    return on_operands - {aliased} if adds_in_place else on_operands, on_results


def own_operand(array: Array) -> Array:
    """Returns `array`, whole and distinct from every other operand.

    A barrier on it alone could merge with a caller's.
    """
    return lax.optimization_barrier((array, array))[1]


def own_result(array: Array) -> Array:
    return lax.optimization_barrier(array)
