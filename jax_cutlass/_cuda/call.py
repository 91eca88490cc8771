"""Emits the custom call that `cpp/ffi/call.h` reads, which enqueues one launch or several."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cutlass._cuda.alias_barriers import UNSEEN, alias_barriers, own_operand, own_result

TARGET = "jax_cutlass_launches_v2"

Attributes = Mapping[str, int | float | str]


class Overlap(enum.IntEnum):
    """Says how much of a launch may run before the one ahead has ended: see cpp/kernels/arch/pdl.cuh."""

    SETUP = 1
    ALL_BUT_ROWS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """One operation of a call.

    Buffers that are None are left out. An operand may be a `Result` of an earlier launch of the same call.
    `out` takes the place of an operand `c` of its shape and dtype.
    """

    operation: str
    operands: Mapping[str, "Array | Result | None"]
    results: Mapping[str, ShapeDtypeStruct | None]
    attributes: Attributes = dataclasses.field(default_factory=dict)
    label: tuple[str, str] = ("", "")
    """The `op` and `kernel` of its row in `explain`, if it is one of a layer's list."""
    prefetched: list[tuple["Launch", str]] = dataclasses.field(default_factory=list)
    """The operands of later launches that it brings into L2, which are listed once those launches are made."""

    def __getitem__(self, name: str) -> "Result":
        written = self.results[name]
        assert written is not None, name
        return Result(self, name, written.shape, written.dtype)

    def having(self, **attributes: int) -> "Launch":
        return dataclasses.replace(self, attributes={**self.attributes, **attributes})


@dataclasses.dataclass(frozen=True)
class Result:
    """Stands for the array that a launch will have written, as an operand of a later launch of the same call."""

    launch: Launch
    name: str
    shape: tuple[int, ...] = dataclasses.field(compare=False)
    dtype: np.dtype = dataclasses.field(compare=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "Result":
        """Only leading axes of length 1 may come or go, since the launches see the shape as it was written."""
        assert (1, 1, 1, *shape)[-3:] == (1, 1, 1, *self.shape)[-3:], (shape, self.shape)
        return dataclasses.replace(self, shape=shape)


def call(*launches: Launch) -> dict[str, Array]:
    """Enqueues the launches in order, and returns the last one's results. The others' results are scratch."""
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
        (launch, name): shape for launch in launches for name, shape in launch.results.items() if shape is not None
    }
    places = {("read", *key): place for place, key in enumerate(operands)}
    places |= {("written", *key): place for place, key in enumerate(results, len(operands))}

    aliases = {}
    c, out = operands.get((last, "c")), results.get((last, "out"))
    if c is not None and out is not None and (c.shape, c.dtype) == (out.shape, out.dtype):
        aliases[places["read", last, "c"]] = places["written", last, "out"] - len(operands)

    guarded_operands: set[Any] = set()
    guarded_results: set[Any] = set()
    for launch in shown:
        seen = {key: shape for key, shape in results.items() if key[0] is launch and key[1] not in UNSEEN}
        read = {key: array for key, array in operands.items() if key[0] is launch or key[0] not in shown}
        aliased = (last, "c") if aliases and launch is last else None
        on_operands, on_results = alias_barriers(launch.operation, read, seen, aliased)
        guarded_operands |= on_operands
        guarded_results |= on_results

    arrays = jax.ffi.ffi_call(TARGET, list(results.values()), input_output_aliases=aliases)(
        *(own_operand(array) if key in guarded_operands else array for key, array in operands.items()),
        **{f"launch{i}": _description(launch, places) for i, launch in enumerate(launches)},
    )
    written = {key: own_result(a) if key in guarded_results else a for key, a in zip(results, arrays, strict=True)}
    return [{name: array for (owner, name), array in written.items() if owner is launch} for launch in shown]


def _description(launch: Launch, places: Mapping[Any, int]) -> dict[str, Any]:
    reads = {
        name: ("written", operand.launch, operand.name) if isinstance(operand, Result) else ("read", launch, name)
        for name, operand in launch.operands.items()
    }
    reads |= {f"prefetched{i}": ("read", *operand) for i, operand in enumerate(launch.prefetched)}
    writes = {name: ("written", launch, name) for name in launch.results}

    def listed(keys: Mapping[str, Any]) -> str:
        return " ".join(f"{name}:{places[key]}" for name, key in keys.items() if key in places)

    def typed(value: int | float | str) -> Any:
        return value if isinstance(value, str) else np.float32(value) if isinstance(value, float) else np.int64(value)

    own = {name: typed(value) for name, value in launch.attributes.items()}
    return {"operation": launch.operation, "reads": listed(reads), "writes": listed(writes), **own}
