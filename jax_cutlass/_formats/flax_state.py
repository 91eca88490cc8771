"""Lets `flax.serialization` store quantized arrays, and refuse a target that would give them another meaning."""

import dataclasses
import functools
import json
import sys
from typing import Any


def register_if_imported(kind: type) -> None:
    """Flax is optional and slow to import, so a class is registered only once the program has imported it."""
    if "flax.serialization" in sys.modules:
        register(kind)


@functools.cache
def register(kind: type) -> None:
    from flax import serialization

    if not serialization.is_serializable(kind):  # A program's own handlers must go on reading what they wrote.
        serialization.register_serialization_state(kind, _to_state, _from_state)


def _description(array: Any) -> str:
    """Everything but the leaves' values that gives an array its meaning. Stored states hold this, so it is fixed."""
    settings = {name: getattr(array, name) for name in ("format", "group_size", "block") if hasattr(array, name)}
    common = {"class": type(array).__name__, "shape": array.shape, "contract_axis": array.contract_axis}
    return json.dumps(common | settings)


def _leaf_names(array: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(array) if not field.metadata]


def _to_state(array: Any) -> dict[str, Any]:
    from flax import serialization

    array._check_stand_ins()
    leaves = {name: serialization.to_state_dict(getattr(array, name)) for name in _leaf_names(array)}
    return {"description_v1": _description(array)} | leaves


def _from_state(target: Any, state: Any) -> Any:
    from flax import serialization

    stored, wanted = state.get("description_v1") if isinstance(state, dict) else None, _description(target)
    if stored != wanted:
        raise ValueError(
            f"the state at {serialization.current_path()} holds {stored or 'no quantized array'}, but its target is "
            f"{wanted}. Restore into a target that is quantized as the saved one was."
        )
    leaves = {name: serialization.from_state_dict(getattr(target, name), state[name]) for name in _leaf_names(target)}
    return dataclasses.replace(target, **leaves)
