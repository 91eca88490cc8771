"""Proves that a loop overwrites a stack, slice by slice, as `lax.scan` does with its results."""

from collections.abc import Sequence
from typing import Any

from jax_cutlass._cuda.compiler_pass.hlo import Computation, Instruction, Module


def filling_update(module: Module, loop: Instruction, place: int) -> Instruction | None:
    """Returns the update by which the loop writes all of its state's element `place`, if it never reads that."""
    body, condition = module.called_by(loop)
    (state,), (tested,), starts = body.all("parameter"), condition.all("parameter"), loop.operands[0]
    if not (starts.opcode == body.root.opcode == "tuple" and starts.has_one_use) or tested.reads_of(place):
        return None
    update = body.root.operands[place]
    if update.opcode != "dynamic-update-slice" or not update.has_one_use:
        return None
    stack, part, first, *_ = update.operands
    if state.reads_of(place) != [stack] or stack.opcode != "get-tuple-element" or not stack.has_one_use:
        return None
    # A part that spans the other axes starts them at 0, whatever their indices say.
    length, *others = stack.dimensions
    counter = _counter(starts.operands, body, condition, length)
    is_each_slice = counter is not None and _affine(first, counter) in ((1, 0), (-1, length - 1))
    return update if is_each_slice and part.dimensions == [1, *others] else None


def _counter(starts: Sequence[Instruction], body: Computation, condition: Computation, turns: int) -> int | None:
    """Returns the place of the loop's counter, if the loop counts exactly `range(turns)`."""
    test = condition.root
    if test.opcode != "compare" or test.proto.comparison_direction != "LT":
        return None
    place = test.operands[0].proto.tuple_index
    if [_affine(side, place) for side in test.operands] != [(1, 0), (0, turns)]:
        return None
    return (
        place if (_affine(starts[place], None), _affine(body.root.operands[place], place)) == ((0, 0), (1, 1)) else None
    )


def _affine(scalar: Instruction, counter: int | None, depth: int = 4) -> Any:
    """Returns `(a, b)` if `scalar` is plainly `a * state[counter] + b`, and otherwise None."""
    if scalar.opcode == "constant":
        values = [*scalar.proto.literal.s32s, *scalar.proto.literal.s64s]
        return (0, *values) if len(values) == 1 else None
    if scalar.opcode == "get-tuple-element":
        return (1, 0) if scalar.operands[0].opcode == "parameter" and scalar.proto.tuple_index == counter else None
    if scalar.opcode not in ("add", "subtract") or depth == 0:
        return None
    left, right = (_affine(side, counter, depth - 1) for side in scalar.operands)
    sign = 1 if scalar.opcode == "add" else -1
    return left and right and (left[0] + sign * right[0], left[1] + sign * right[1])
