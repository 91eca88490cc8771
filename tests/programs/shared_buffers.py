"""Finds, in a compiled program's text, where XLA lets a call's buffers overlap or drops its alias.

XLA fuses a call with the slices that feed it and the updates that take its results, and passes pointers into the large
arrays. It then decides what to copy from the fusion's parameters alone.
"""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = .*? ([a-z-]+)\((.*?)\)(.*)$", re.MULTILINE)
_SLICES = ("slice", "dynamic-slice")


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def is_our_call(self):
        return 'custom_call_target="jax_cutlass_' in self.attributes


def _computations(text):
    """The instructions of each, by name."""
    return {
        name: {
            result: Instruction(opcode, re.findall(r"%([\w.-]+)", operands), attributes)
            for result, opcode, operands, attributes in _INSTRUCTION.findall(body)
        }
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    }


def count_calls(text):
    return sum(each.is_our_call for body in _computations(text).values() for each in body.values())


def unsafe_sharing(text):
    """A sentence for each fault."""
    computations, fused = _computations(text), re.findall(r"kind=kCustom, calls=%([\w.-]+)", text)
    return [
        f"{fault}, in {fusion}"
        for fusion in dict.fromkeys(fused)
        for name, instruction in computations[fusion].items()
        if instruction.is_our_call
        for fault in _faults(computations[fusion], name)
    ]


def _chain(body, name):
    """`name`, what it is a view of, and so on."""
    is_view = body[name].opcode in ("bitcast", "reshape", "get-tuple-element", *_SLICES)
    return [name, *(_chain(body, body[name].operands[0]) if is_view else [])]


def _faults(body, call):
    chains = [_chain(body, operand) for operand in body[call].operands]
    sources = [chain[-1] for chain in chains]
    updated = {}  # The array that each result is written into, by the result's index
    for update in (each for each in body.values() if each.opcode == "dynamic-update-slice"):
        *views, source = _chain(body, update.operands[1])
        if source == call:
            index = re.findall(r"index=(\d+)", body[views[-1]].attributes) if views else []
            updated["".join(index)] = _chain(body, update.operands[0])[-1]

    # A weight gradient is right whether or not its `c` and `out` are one buffer.
    sums = re.findall(r'operation = .?"weight_gradient.?", reads = .?"[^"]*?\bc:(\d+)', body[call].attributes)
    for result, operand in re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", body[call].attributes):
        chain = chains[int(operand)]
        if sources.count(chain[-1]) > 1:
            yield f"operand {operand} is overwritten, and is another operand too"
        if operand in sums:
            continue
        if any(body[name].opcode in _SLICES for name in chain):
            yield f"operand {operand} loses its alias, because it is a slice"
        if result in updated:
            yield f"operand {operand} loses its alias, because its result is an update"
    for operand, source in enumerate(sources):
        if source in updated.values() and str(operand) not in sums:
            yield f"a result is written into the array that operand {operand} is read from"
