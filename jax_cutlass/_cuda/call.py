"""Emits the custom call that `cpp/ffi/call.h` reads, which enqueues one launch or several."""

import contextvars
import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cutlass._cuda.fences import UNSEEN, fences, own_operand, own_result

TARGET = "jax_cutlass_launches_v2"

Attributes = Mapping[str, int | float | str]


class Overlap(enum.IntEnum):
    """What of a launch may run before the last one has ended: `Overlap` in `cpp/kernels/common/types.h`."""

    SETUP = 1
    ALL_BUT_ROWS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """Buffers that are None are left out. An operand may be a result of an earlier launch of the same call.

    `out` takes the place of an operand `c` of its shape and dtype.
    """

    operation: str
    operands: Mapping[str, "Array | Result | None"]
    results: Mapping[str, ShapeDtypeStruct | None]
    attributes: Attributes = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> "Result":
        return Result(self, name)

    def having(self, **attributes: int) -> "Launch":
        return dataclasses.replace(self, attributes={**self.attributes, **attributes})


@dataclasses.dataclass(frozen=True)
class Result:
    """What a launch will have written."""

    launch: Launch
    name: str


recorder: contextvars.ContextVar[Callable[[Launch], dict[str, Array]] | None]
recorder = contextvars.ContextVar("recorder", default=None)
"""If there is one, it stands in for `call`."""


def call(*launches: Launch) -> dict[str, Array]:
    """Enqueues the launches in order, and returns the last one's results. The others' are scratch."""
    if record := recorder.get():
        return record(*launches)
    return _enqueue(launches, launches[-1:])[0]


def call_together(*launches: Launch) -> list[dict[str, Array]]:
    """Enqueues launches of which none can write over what another reads, and returns each one's results."""
    return _enqueue(launches, launches)


def _enqueue(launches: Sequence[Launch], shown: Sequence[Launch]) -> list[dict[str, Array]]:
    last = launches[-1]
    operands = {
        (launch, name): operand
        for launch in launches
        for name, operand in launch.operands.items()
        if operand is not None and not isinstance(operand, Result)
    }
    results = {
        launch[name]: shape for launch in launches for name, shape in launch.results.items() if shape is not None
    }
    places = {key: place for place, key in enumerate([*operands, *results])}

    fenced = set()
    for launch in shown:
        seen = {key: shape for key, shape in results.items() if key.launch is launch and key.name not in UNSEEN}
        read = {key: array for key, array in operands.items() if key[0] is launch or key[0] not in shown}
        fenced |= fences(launch.operation, read, seen)
    aliases = {}
    c, out = operands.get((last, "c")), results.get(last["out"])
    if c is not None and out is not None and (c.shape, c.dtype) == (out.shape, out.dtype):
        aliases[places[last, "c"]] = places[last["out"]] - len(operands)
        fenced.add((last, "c"))

    arrays = jax.ffi.ffi_call(TARGET, list(results.values()), input_output_aliases=aliases)(
        *(own_operand(array) if key in fenced else array for key, array in operands.items()),
        **{f"launch{i}": _description(launch, places) for i, launch in enumerate(launches)},
    )
    written = {key: own_result(array) if key in fenced else array for key, array in zip(results, arrays, strict=True)}
    return [{key.name: array for key, array in written.items() if key.launch is launch} for launch in shown]


def _description(launch: Launch, places: Mapping[Any, int]) -> dict[str, Any]:
    reads = {
        name: operand if isinstance(operand, Result) else (launch, name) for name, operand in launch.operands.items()
    }
    writes = {name: launch[name] for name in launch.results}

    def listed(keys: Mapping[str, Any]) -> str:
        return " ".join(f"{name}:{places[key]}" for name, key in keys.items() if key in places)

    def typed(value: int | float | str) -> Any:
        return value if isinstance(value, str) else np.float32(value) if isinstance(value, float) else np.int64(value)

    own = {name: typed(value) for name, value in launch.attributes.items()}
    return {"operation": launch.operation, "reads": listed(reads), "writes": listed(writes), **own}
