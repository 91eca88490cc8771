"""A compiler pass that spares a user's own training loops three passes over arrays the size of the weights.

JAX clears the stack in which a scan collects its layers' gradients, a loop over microbatches adds that stack to its
sum, and the barrier of `jax.checkpoint` copies each layer's weights. No rule of a primitive sees any of those, so this
pass edits the program inside XLA, after partitioning and before fusion. No value changes. `scanned_rounds.py` has one
more edit, for an exchange.
"""

import math
import re

from jax_cutlass._core.rounds import SCOPE
from jax_cutlass._cuda.call import TARGET
from jax_cutlass._cuda.compiler_pass.hlo import F32, Instruction, Module
from jax_cutlass._cuda.compiler_pass.loops import filling_update
from jax_cutlass._cuda.compiler_pass.scanned_rounds import sink_slices

LEAST_ELEMENTS = 2**20
"""A pass over a smaller gradient takes no longer than a launch."""

_OPERATION = b'operation = "weight_gradient"'
_READS, _WRITES = re.compile(rb'reads = "([^"]*)"'), re.compile(rb'writes = "out:[^"]*"')
# These are whole arrays in memory. XLA would compute any other addend inside the sum's own pass.
_STORED = {"parameter", "get-tuple-element", "opt-barrier"}


def rewrite(serialized: bytes) -> bytes | None:
    """Returns the edited module, or None if there is nothing to gain."""
    if _OPERATION not in serialized and SCOPE.encode() not in serialized:
        return None
    module = Module(serialized)
    if module.has_own_layouts:  # XLA would give an edited module those of its instructions instead.
        return None
    computations = module.computations.values()
    edits = [_add_in_kernel(module, add) for own in computations for add in own.all("add") if _is_large(add)]
    edits += [_bypass_checkpoint(barrier) for own in computations for barrier in own.all("opt-barrier")]
    if b"MoveToHost" not in serialized:  # XLA finds a stack that is to live on the host by its clearing.
        edits += [_leave_uncleared(module, loop) for own in computations for loop in own.all("while")]
    edits.append(sink_slices(module))
    return module.serialize() if any(edits) else None


def _add_in_kernel(module: Module, add: Instruction) -> bool:
    """Makes `total + gradient` the result of the gradient's own call, or of the loop that stacks it."""
    for total, term in (add.operands, add.operands[::-1]):
        if add.proto.shape.element_type != F32 or total.opcode not in _STORED or not total.has_one_use:
            continue
        if (call := _call_behind(term)) and not total.depends_on(call):
            _pass_as_c(call, total)
        elif not _add_in_loop(module, total, term):
            continue
        add.become("opt-barrier", term)  # That keeps later updates out of the call's fusion: see alias_barriers.py.
        return True
    return False


def _add_in_loop(module: Module, total: Instruction, term: Instruction) -> bool:
    """Starts the stack `term` as `total`, and has each turn of its loop add to its own slice."""
    if term.opcode != "get-tuple-element" or (loop := term.operands[0]).opcode != "while":
        return False
    place = term.proto.tuple_index
    if not (term.has_one_use and loop.reads_of(place) == [term] and loop is not loop.computation.root):
        return False
    update = filling_update(module, loop, place)
    if not (update and module.is_only_caller(loop) and (call := _call_behind(update.operands[1]))):
        return False
    if total.depends_on(loop):
        return False
    stack, part, *starts = update.operands
    old = call.computation.add("dynamic-slice", part.proto.shape, [stack, *starts], dynamic_slice_sizes=part.dimensions)
    _pass_as_c(call, old)
    loop.operands[0].set_operand(place, total)
    return True


def _leave_uncleared(module: Module, loop: Instruction) -> bool:
    """Gives fresh memory to each stack that a loop around our calls overwrites."""
    starts = loop.operands[0].operands
    cleared = [place for place, start in enumerate(starts) if start.opcode == "broadcast" and _is_large(start)]
    has_calls = any(map(_is_ours, module.called_by(loop)[0].instructions))
    places = [place for place in cleared if has_calls and filling_update(module, loop, place)]
    for place in places:
        fresh = loop.computation.add("custom-call", starts[place].proto.shape, [], custom_call_target="AllocateBuffer")
        loop.operands[0].set_operand(place, fresh)
    return bool(places)


def _bypass_checkpoint(barrier: Instruction) -> bool:
    """Has our calls read a scanned weight from its stack, and not from a copy behind the barrier of `jax.checkpoint`.

    That barrier keeps a recomputation apart from the forward pass, which here is in another loop anyway.
    """
    guarded, reads = barrier.operands[0], barrier.users
    enters_checkpoint = any(
        _count_checkpoints(use) > _count_checkpoints(barrier) for read in reads for use in read.users
    )
    if not (enters_checkpoint and guarded.opcode == "tuple" and guarded.has_one_use):
        return False
    if barrier is barrier.computation.root or any(read.opcode != "get-tuple-element" for read in reads):
        return False
    places = {read.proto.tuple_index for read in reads if _is_large(read) and _feeds_our_call(read)}
    slices = {place: found for place in sorted(places) if (found := _layer_behind(guarded.operands[place]))}
    for place, layer in slices.items():
        for read in barrier.reads_of(place):
            read.become("reshape", layer)
        guarded.set_operand(place, index := layer.operands[1])  # A scalar keeps the other elements in their places.
        for each in guarded, barrier:
            each.proto.shape.tuple_shapes[place].CopyFrom(index.proto.shape)
    return bool(slices)


def _count_checkpoints(instruction: Instruction) -> int:
    """Counts the recomputations that it is in. Only JAX's names tell their barriers from a user's."""
    return instruction.proto.metadata.op_name.count("/checkpoint/")


def _feeds_our_call(array: Instruction) -> bool:
    return any(_is_ours(use) or (use.opcode in ("reshape", "convert") and _feeds_our_call(use)) for use in array.users)


def _layer_behind(array: Instruction) -> Instruction | None:
    """Returns the slice, one long, that `array` is of a loop's stack, if nothing else reads that slice."""
    layer = _unreshaped(array)
    if layer.opcode != "dynamic-slice" or not layer.has_one_use:
        return None
    stack = layer.operands[0]
    return layer if stack.opcode == "get-tuple-element" and layer.dimensions == [1, *stack.dimensions[1:]] else None


def _unreshaped(array: Instruction) -> Instruction:
    while array.opcode == "reshape" and array.has_one_use:
        array = array.operands[0]
    return array


def _is_large(array: Instruction) -> bool:
    return math.prod(array.dimensions) >= LEAST_ELEMENTS


def _is_ours(call: Instruction) -> bool:
    return call.proto.custom_call_target == TARGET


def _call_behind(gradient: Instruction) -> Instruction | None:
    """Returns the call that writes `gradient`, if nothing else reads that, and if the call adds to nothing yet."""
    gradient = _unreshaped(gradient)
    call = gradient.operands[0] if gradient.opcode == "get-tuple-element" else gradient
    config = call.proto.backend_config
    if not (_is_ours(call) and _OPERATION in config and config.count(b"operation = ") == 1 and _WRITES.search(config)):
        return None
    is_alone = gradient.has_one_use and (call is gradient or call.reads_of(0) == [gradient])
    return call if is_alone and not call.proto.output_operand_aliasing else None


def _pass_as_c(call: Instruction, total: Instruction) -> None:
    """Makes the call what `weight_gradient` emits for a `c`. Its results are numbered after its operands."""
    proto, place = call.proto, len(call.operands)
    out = proto.shape.tuple_shapes[0] if proto.shape.tuple_shapes else proto.shape
    call.set_operands([*call.operands, call.computation.add("reshape", out, [total])])
    proto.operand_shapes_with_layout.append(out)
    proto.output_operand_aliasing.add(output_shape_index=[0] if proto.shape.tuple_shapes else [], operand_index=place)

    def renumbered(writes: re.Match[bytes]) -> bytes:
        return re.sub(rb"(?<=:)\d+", lambda number: b"%d" % (int(number[0]) + 1), writes[0])

    proto.backend_config = _WRITES.sub(renumbered, _READS.sub(rb'reads = "\1 c:%d"' % place, proto.backend_config))
