"""Reads and edits a serialized `HloModuleProto`, as XLA hands one to a compiler pass.

jaxlib has no Python classes for that message. Only the fields that a pass needs are declared here, and protobuf keeps
all the others as they came.
"""

import dataclasses
import graphlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

F32 = 11

# Each field has its number in xla/service/hlo.proto or xla/xla_data.proto, and its type, in a list if it repeats.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Shape": {"element_type": (2, "int32"), "dimensions": (3, ["int64"]), "tuple_shapes": (4, ["Shape"])},
    "Signature": {"parameters": (1, ["Shape"]), "result": (2, "Shape")},
    "Literal": {"s32s": (4, ["int32"]), "s64s": (5, ["int64"])},
    "Metadata": {"op_name": (2, "string")},
    "Alias": {"output_shape_index": (1, ["int64"]), "operand_index": (2, "int64")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "literal": (8, "Literal"),
        "parameter_number": (9, "int64"),
        "tuple_index": (13, "int64"),
        "dynamic_slice_sizes": (20, ["int64"]),
        "custom_call_target": (28, "string"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "control_predecessor_ids": (37, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
        "backend_config": (43, "bytes"),
        "operand_shapes_with_layout": (57, ["Shape"]),
        "comparison_direction": (63, "string"),
        "output_operand_aliasing": (74, ["Alias"]),
    },
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, ["Instruction"]),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "Module": {
        "computations": (3, ["Computation"]),
        "host_program_shape": (4, "Signature"),
        "entry_computation_id": (6, "int64"),
    },
}


def _declare_module() -> Any:
    file, field = descriptor_pb2.FileDescriptorProto(name="hlo", syntax="proto3"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for own, (number, kind) in fields.items():
            label, kind = (field.LABEL_REPEATED, kind[0]) if isinstance(kind, list) else (field.LABEL_OPTIONAL, kind)
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=own, number=number, label=label, **typed)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())["Module"]


_Module = _declare_module()


@dataclasses.dataclass(eq=False, repr=False)
class Instruction:
    proto: Any
    computation: "Computation"
    operands: Sequence["Instruction"] = ()
    control_predecessors: Sequence["Instruction"] = ()
    users: list["Instruction"] = dataclasses.field(default_factory=list)
    """A user appears once for each of its operands that this is."""

    @property
    def opcode(self) -> str:
        return self.proto.opcode

    @property
    def dimensions(self) -> list[int]:
        return list(self.proto.shape.dimensions)

    @property
    def has_one_use(self) -> bool:
        return len(self.users) + (self is self.computation.root) == 1

    def set_operands(self, operands: Sequence["Instruction"]) -> None:
        for operand in self.operands:
            operand.users.remove(self)
        for operand in operands:
            operand.users.append(self)
        self.operands = operands

    def set_operand(self, place: int, operand: "Instruction") -> None:
        self.set_operands([*self.operands[:place], operand, *self.operands[place + 1 :]])

    def become(self, opcode: str, operand: "Instruction") -> None:
        """Turns into another operation of the same shape, which its users then read instead."""
        self.proto.opcode = opcode
        self.set_operands([operand])

    def reads_of(self, index: int) -> list["Instruction"]:
        """Returns the users that see this tuple's element."""
        return [use for use in self.users if use.opcode != "get-tuple-element" or use.proto.tuple_index == index]

    def depends_on(self, other: "Instruction") -> bool:
        seen, pending = {self}, [self]
        while pending and other not in seen:
            last = pending.pop()
            earlier = {*last.operands, *last.control_predecessors} - seen
            seen |= earlier
            pending += earlier
        return other in seen


class Computation:
    def __init__(self, proto: Any) -> None:
        self._proto, self._last_id = proto, max(own.id for own in proto.instructions)
        by_id = {own.id: Instruction(own, self) for own in proto.instructions}
        self.instructions, self.root = list(by_id.values()), by_id[proto.root_id]
        for instruction in self.instructions:
            instruction.set_operands([by_id[i] for i in instruction.proto.operand_ids])
            instruction.control_predecessors = [by_id[i] for i in instruction.proto.control_predecessor_ids]

    def all(self, opcode: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.opcode == opcode]

    def add(self, opcode: str, shape: Any, operands: Sequence[Instruction], **fields: Any) -> Instruction:
        self._last_id += 1
        name = f"jax_cutlass_{self._proto.id}_{self._last_id}"
        proto = self._proto.instructions.add(name=name, opcode=opcode, shape=shape, id=self._last_id, **fields)
        self.instructions.append(instruction := Instruction(proto, self))
        instruction.set_operands(operands)
        return instruction

    def store(self) -> None:
        """Writes the edits to the message, where an instruction must follow all that it depends on."""
        for instruction in self.instructions:
            instruction.proto.operand_ids[:] = [operand.proto.id for operand in instruction.operands]
        earlier = {
            own.proto.id: [*own.proto.operand_ids, *own.proto.control_predecessor_ids] for own in self.instructions
        }
        places = {i: place for place, i in enumerate(graphlib.TopologicalSorter(earlier).static_order())}
        self._proto.instructions.sort(key=lambda own: places[own.id])


class Module:
    def __init__(self, serialized: bytes) -> None:
        self._proto = _Module.FromString(serialized)
        self.computations = {own.id: Computation(own) for own in self._proto.computations}
        self._callers = Counter(
            callee for own in self._proto.computations for i in own.instructions for callee in i.called_computation_ids
        )

    @property
    def has_own_layouts(self) -> bool:
        """Whether an argument or a result has a layout or a memory space that its instruction does not show."""
        entry, signature = self.computations[self._proto.entry_computation_id], self._proto.host_program_shape
        parameters = sorted(entry.all("parameter"), key=lambda own: own.proto.parameter_number)
        return [*signature.parameters, signature.result] != [own.proto.shape for own in (*parameters, entry.root)]

    def called_by(self, instruction: Instruction) -> list[Computation]:
        return [self.computations[i] for i in instruction.proto.called_computation_ids]

    def is_only_caller(self, instruction: Instruction) -> bool:
        return all(self._callers[i] == 1 for i in instruction.proto.called_computation_ids)

    def unshare_callees(self, instruction: Instruction) -> None:
        """Gives it a copy of each computation that another instruction calls too."""
        callees = instruction.proto.called_computation_ids
        for place, old in enumerate(list(callees)):
            if self._callers[old] == 1:
                continue
            self.computations[old].store()
            proto = self._proto.computations.add()
            proto.CopyFrom(self.computations[old]._proto)
            callees[place] = proto.id = max(self.computations) + 1
            for each in proto, *proto.instructions:  # XLA renumbers the instructions itself.
                each.name += f"_of_{proto.id}"
            self.computations[proto.id] = Computation(proto)
            self._callers.update([proto.id, *(i for own in proto.instructions for i in own.called_computation_ids)])
            self._callers[old] -= 1

    def serialize(self) -> bytes:
        for computation in self.computations.values():
            computation.store()
        callees = {
            own.id: [i for each in own.instructions for i in each.called_computation_ids]
            for own in self._proto.computations
        }
        places = {i: place for place, i in enumerate(graphlib.TopologicalSorter(callees).static_order())}
        self._proto.computations.sort(key=lambda own: places[own.id])  # A copy must precede its caller too.
        return self._proto.SerializeToString()
