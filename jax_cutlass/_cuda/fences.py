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


def fences(operation: str, operands: Mapping[Any, Array], results: Mapping[Any, ShapeDtypeStruct]) -> set[Any]:
    """The buffers to fence: each result, or else, where that copies less, the operands that it could land on."""
    fenced: set[Any] = set()
    for name, result in results.items():
        # Slices and bitcasts keep the width of an element.
        rivals = {key: array for key, array in operands.items() if array.dtype.itemsize == result.dtype.itemsize}
        is_cheaper = operation in _MAY_COPY_OPERANDS and sum(array.size for array in rivals.values()) <= result.size
        fenced |= rivals.keys() if is_cheaper else {name}
    return fenced


def own_operand(array: Array) -> Array:
    """`array`, whole and distinct from every other operand. A barrier on it alone could merge with a caller's."""
    return lax.optimization_barrier((array, array))[1]


def own_result(array: Array) -> Array:
    return lax.optimization_barrier(array)
