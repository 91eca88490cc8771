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
UNSEEN = {"pre", "counter", "edges", "written", "partials", "histograms", "row_dots"}

# A scan often stacks these operations' results, and none of their operands is a weight that must stay uncopied.
_MAY_COPY_OPERANDS = {"weight_gradient", "quantize", "quantize_rows", "route", "choose_experts"}


def alias_barriers(
    operation: str, operands: Mapping[Any, Array], results: Mapping[Any, ShapeDtypeStruct]
) -> tuple[set[Any], set[Any]]:
    """Returns the operands and the results that need a barrier.

    Each result gets one or, where that copies less, the operands that it could land on do.
    """
    on_operands: set[Any] = set()
    on_results = set()
    for name, result in results.items():
        # Slices and bitcasts keep the width of an element.
        rivals = {key: array for key, array in operands.items() if array.dtype.itemsize == result.dtype.itemsize}
        if operation in _MAY_COPY_OPERANDS and sum(array.size for array in rivals.values()) <= result.size:
            on_operands |= rivals.keys()
        else:
            on_results.add(name)
    return on_operands, on_results


def own_operand(array: Array) -> Array:
    """Returns `array`, whole and distinct from every other operand.

    A barrier on it alone could merge with a caller's.
    """
    return lax.optimization_barrier((array, array))[1]


def own_result(array: Array) -> Array:
    return lax.optimization_barrier(array)
