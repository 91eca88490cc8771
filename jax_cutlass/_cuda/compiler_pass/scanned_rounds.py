"""Hands the loops of an exchange's further rounds a scan's whole stacks, and has their bodies take the slices.

Our calls read a scanned weight in place, but XLA copies a slice that is a loop's operand, even if the loop never runs.
"""

from jax_cutlass._core.rounds import SCOPE
from jax_cutlass._cuda.compiler_pass.hlo import Computation, Instruction, Module


def sink_slices(module: Module) -> bool:
    """Callers come first, so that a slice goes on into a loop within the loop."""
    return any([_sink_in(module, own) for own in reversed(list(module.computations.values()))])  # noqa: C419


def _sink_in(module: Module, caller: Computation) -> bool:
    loops = [loop for loop in caller.all("while") if SCOPE in loop.proto.metadata.op_name]
    changed = [loop for loop in loops if _sink(module, loop)]
    for loop in changed:
        _sink_in(module, module.called_by(loop)[0])
    return bool(changed)


def _state(body: Computation) -> Instruction:
    return body.all("parameter")[0]


def _is_kept(array: Instruction) -> bool:
    """Whether `array` is an element of a loop's state that the body passes on unchanged."""
    root, place = array.computation.root, array.proto.tuple_index
    is_element = array.opcode == "get-tuple-element" and array.operands[0].opcode == "parameter"
    return is_element and root.opcode == "tuple" and list(root.operands[place : place + 1]) == [array]


def _from_stack(array: Instruction) -> list[Instruction]:
    """Returns the slice and the views that make `array`, if they start from a stack that nothing writes."""
    if array.opcode in ("reshape", "bitcast-convert"):
        return (steps := _from_stack(array.operands[0])) and [*steps, array]
    return [array] if array.opcode == "dynamic-slice" and _is_kept(array.operands[0]) else []


def _scanned_operands(module: Module, loop: Instruction) -> dict[int, list[Instruction]]:
    """Returns, by their place in the state, the slices that only the loop's body reads."""
    (body, condition), start = module.called_by(loop), loop.operands[0]
    if not (start.opcode == body.root.opcode == "tuple" and start.has_one_use) or loop is loop.computation.root:
        return {}
    return {
        place: steps
        for place, kept in enumerate(body.root.operands)
        if (steps := _from_stack(start.operands[place]))
        and not (loop.reads_of(place) or _state(condition).reads_of(place))
        and _state(body).reads_of(place) == [kept]
        and _is_kept(kept)
    }


def _sink(module: Module, loop: Instruction) -> bool:
    """Puts each stack in its slice's place in the loop's state, and the slices' offsets at its end."""
    if not (sunk := _scanned_operands(module, loop)):
        return False
    module.unshare_callees(loop)
    (body, condition), start = module.called_by(loop), loop.operands[0]
    offsets = dict.fromkeys(offset for cut, *_ in sunk.values() for offset in cut.operands[1:])
    inside = {
        offset: body.add("get-tuple-element", offset.proto.shape, [_state(body)], tuple_index=place)
        for place, offset in enumerate(offsets, len(start.operands))
    }
    start.set_operands([*start.operands, *offsets])
    body.root.set_operands([*body.root.operands, *inside.values()])
    for place, (cut, *views) in sunk.items():
        stack = body.root.operands[place]
        readers = set(stack.users)
        stack.proto.shape.CopyFrom(cut.operands[0].proto.shape)
        operands = [stack, *(inside[offset] for offset in cut.operands[1:])]
        layer = body.add("dynamic-slice", cut.proto.shape, operands, dynamic_slice_sizes=cut.dimensions)
        for view in views:
            layer = body.add(view.opcode, view.proto.shape, [layer])
        for reader in readers:
            reader.set_operands([layer if operand is stack else operand for operand in reader.operands])
        body.root.set_operand(place, stack)
        start.set_operand(place, cut.operands[0])
    for each in start, loop, _state(body), body.root, _state(condition):
        del each.proto.shape.tuple_shapes[:]
        each.proto.shape.tuple_shapes.extend(operand.proto.shape for operand in start.operands)
    return True
