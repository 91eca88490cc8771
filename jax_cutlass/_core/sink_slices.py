"""A compiler pass that hands the rounds' loops a scan's whole stacks, and has their bodies take the slices.

Our calls read a scanned weight in place, but XLA copies a slice that is a loop's operand, even if the loop never runs.
Neither tracing nor lowering can see the stack from inside a scan's body, so this edits XLA's own program. XLA verifies
the result, and a program that is compiled without the pass is only slower.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import importlib
import itertools
from collections.abc import Iterator

import jax

from jax_cutlass._core.protobuf import Message

SCOPE = "jax_cutlass_rounds"
"""This names the pass, and marks the loops that it may change."""

# These are field numbers in XLA's hlo.proto and xla_data.proto.
_COMPUTATIONS = 3
_INSTRUCTIONS, _SIGNATURE, _COMPUTATION_ID, _ROOT = 2, 4, 5, 6
_NAME, _OPCODE, _SHAPE, _METADATA, _TUPLE_INDEX, _ID, _OPERANDS, _AFTER, _CALLEES = 1, 2, 3, 7, 13, 35, 36, 37, 38
_SHARDING, _ORIGINAL_VALUE = 40, 88
_TUPLE_SHAPES = 4

_VIEWS = b"reshape", b"bitcast-convert"
_ID_BITS = 32  # An instruction's id has its computation's above these.


@functools.cache
def register() -> None:
    """Adds the pass to XLA's GPU compiler. Before JAX 0.11.2, XLA copies the slices for our calls too."""
    if jax.__version_info__ >= (0, 11, 2):
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # There is no CUDA plugin.
            xla = importlib.import_module("jax.extend.xla")
            xla.register_hlo_module_transformation(sink_slices, name=SCOPE, platforms="cuda")


@dataclasses.dataclass(eq=False)
class _Instruction:
    fields: Message
    operands: list["_Instruction"] = dataclasses.field(default_factory=list)

    @property
    def opcode(self) -> bytes:
        return self.fields.string(_OPCODE)

    @property
    def shape(self) -> bytes:
        return self.fields.string(_SHAPE)

    def set_shape(self, shape: bytes) -> None:
        self.fields.set_strings(_SHAPE, [shape])
        for number in _SHARDING, _ORIGINAL_VALUE:
            self.fields.set_strings(number, [])

    def index_in(self, whole: "_Instruction") -> int | None:
        """Returns which element of the tuple `whole` this is, if any."""
        is_element = self.opcode == b"get-tuple-element" and self.operands[0] is whole
        return self.fields.integer(_TUPLE_INDEX) if is_element else None


def _element(whole: _Instruction, index: int) -> _Instruction:
    element = _Instruction(Message(), [whole])
    element.fields.set_strings(_OPCODE, [b"get-tuple-element"])
    element.fields.set_integer(_TUPLE_INDEX, index)
    element.set_shape(Message(whole.shape).strings(_TUPLE_SHAPES)[index])
    return element


class _Computation:
    def __init__(self, data: bytes) -> None:
        self.fields = Message(data)
        self.instructions = [_Instruction(Message(each)) for each in self.fields.strings(_INSTRUCTIONS)]
        by_id = {each.fields.integer(_ID): each for each in self.instructions}
        self.users: dict[_Instruction, list[_Instruction]] = collections.defaultdict(list)
        for each in self.instructions:
            each.operands = [by_id[operand] for operand in each.fields.integers(_OPERANDS)]
            for operand in each.operands:
                self.users[operand].append(each)
        self.root = by_id[self.fields.integer(_ROOT)]
        self.state = next((each for each in self.instructions if each.opcode == b"parameter"), self.root)
        self.has_order = any(each.fields.integers(_AFTER) for each in self.instructions)

    def keeps(self, array: _Instruction) -> bool:
        """Whether `array` is an element of a loop's state that this body passes on unchanged."""
        index = array.index_in(self.state)
        return index is not None and self.root.opcode == b"tuple" and self.root.operands[index : index + 1] == [array]

    def reads(self, whole: _Instruction, index: int) -> list[_Instruction]:
        """Returns the users of `whole` that may see its element `index`."""
        return [user for user in self.users[whole] if user.index_in(whole) in (index, None)]

    def serialized(self, own_id: int) -> bytes:
        """Instructions get new ids and names, which no other computation has."""
        ids = {each: own_id << _ID_BITS | place for place, each in enumerate(self.instructions)}
        for each, number in ids.items():
            stem = each.fields.string(_NAME) or each.opcode
            each.fields.set_strings(_NAME, [b"%s_sunk.%d" % (stem, number)])
            each.fields.set_integer(_ID, number)
            each.fields.set_integers(_OPERANDS, (ids[operand] for operand in each.operands))
        self.fields.set_strings(_INSTRUCTIONS, (bytes(each.fields) for each in self.instructions))
        self.fields.set_strings(_NAME, [b"%s_sunk.%d" % (self.fields.string(_NAME), own_id)])
        self.fields.set_strings(_SIGNATURE, [])  # XLA derives it from the instructions.
        self.fields.set_integer(_COMPUTATION_ID, own_id)
        self.fields.set_integer(_ROOT, ids[self.root])
        return bytes(self.fields)


def sink_slices(serialized: bytes) -> bytes | None:
    """Returns the changed `HloModuleProto`, or None if it has nothing to change."""
    if SCOPE.encode() not in serialized:
        return None
    module = Message(serialized)
    by_id = {Message(data).integer(_COMPUTATION_ID): data for data in module.strings(_COMPUTATIONS)}
    new_ids, computations = itertools.count(max(by_id) + 1), []
    for own_id, data in by_id.items():
        # Callees must come before their callers. Those that are no longer called are left for XLA to drop.
        caller = _Computation(data) if SCOPE.encode() in data else None
        callees = list(_new_callees(caller, by_id, new_ids)) if caller else []
        computations += [*callees, caller.serialized(own_id) if caller and callees else data]
    module.set_strings(_COMPUTATIONS, computations)
    return bytes(module) if len(computations) > len(by_id) else None


def _new_callees(caller: _Computation, by_id: dict[int, bytes], new_ids: Iterator[int]) -> Iterator[bytes]:
    """Changes the marked loops of `caller`, and theirs in turn. Two loops may share a body, so each gets a copy."""
    for loop in list(caller.instructions):
        if loop.opcode == b"while" and SCOPE.encode() in loop.fields.string(_METADATA):
            body, condition = (_Computation(by_id[each]) for each in loop.fields.integers(_CALLEES))
            if _sink(caller, loop, body, condition):
                yield from _new_callees(body, by_id, new_ids)
                ids = next(new_ids), next(new_ids)
                loop.fields.set_integers(_CALLEES, ids)
                yield from (body.serialized(ids[0]), condition.serialized(ids[1]))


def _from_stack(caller: _Computation, array: _Instruction) -> list[_Instruction]:
    """Returns the slice and the views that make `array`, if they start from a stack that nothing writes."""
    if array.opcode in _VIEWS:
        return (steps := _from_stack(caller, array.operands[0])) and [*steps, array]
    return [array] if array.opcode == b"dynamic-slice" and caller.keeps(array.operands[0]) else []


def _sink(caller: _Computation, loop: _Instruction, body: _Computation, condition: _Computation) -> bool:
    """Puts each stack in its slice's place in the loop's state, and the slices' indices at its end."""
    start = loop.operands[0]
    is_plain = (
        start.opcode == body.root.opcode == b"tuple" and caller.users[start] == [loop] and loop is not caller.root
    )
    if not is_plain or caller.has_order or body.has_order or condition.has_order:
        return False
    sunk = {}
    for index, (given, kept) in enumerate(zip(start.operands, body.root.operands, strict=True)):
        is_private = not caller.reads(loop, index) and not condition.reads(condition.state, index)
        if is_private and body.reads(body.state, index) == [kept] and body.keeps(kept):
            sunk[index] = _from_stack(caller, given)
    sunk = {index: steps for index, steps in sunk.items() if steps}
    if not sunk:
        return False

    for index, (cut, *_) in sunk.items():
        start.operands[index] = cut.operands[0]
    first = len(start.operands)
    start.operands += dict.fromkeys(offset for cut, *_ in sunk.values() for offset in cut.operands[1:])
    shape = Message(start.shape)
    shape.set_strings(_TUPLE_SHAPES, (operand.shape for operand in start.operands))
    for each in start, loop, body.state, body.root, condition.state:
        each.set_shape(bytes(shape))

    offsets = {offset: _element(body.state, index) for index, offset in enumerate(start.operands[first:], first)}
    body.root.operands += offsets.values()
    added = list(offsets.values())
    for index, (cut, *views) in sunk.items():
        kept, stack = body.root.operands[index], _element(body.state, index)
        added += [stack, _Instruction(copy.deepcopy(cut.fields), [stack, *map(offsets.__getitem__, cut.operands[1:])])]
        for view in views:
            added.append(_Instruction(copy.deepcopy(view.fields), added[-1:]))
        body.root.operands[index] = stack
        for user in body.users[kept]:
            user.operands = [added[-1] if operand is kept else operand for operand in user.operands]
        body.instructions.remove(kept)
    after = body.instructions.index(body.state) + 1
    body.instructions[after:after] = added
    return True
