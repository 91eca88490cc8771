"""Emits a custom call in the form that `cpp/ffi/call.h` reads."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cutlass._cuda.fences import fences, own_operand, own_result

_VERSIONS = {
    "grouped_product": 1,
    "activated_product": 1,
    "activation_gradient": 1,
    "weight_gradient": 1,
    "multi_product": 1,
    "streamed_product": 1,
    "quantize": 1,
    "route": 1,
    "combine": 1,
}


def _target(name: str) -> str:
    return f"jax_cutlass_{name}_v{_VERSIONS[name]}"


TARGETS = tuple(map(_target, _VERSIONS))


def call(
    name: str,
    operands: Mapping[str, Array | None],
    results: Mapping[str, ShapeDtypeStruct | None],
    *,
    in_place: Mapping[str, str] | None = None,
    **attributes: Any,
) -> dict[str, Array]:
    """The results by name. Buffers that are None are left out. `in_place` maps operands to results that reuse them."""
    inputs = {key: array for key, array in operands.items() if array is not None}
    outputs = {key: shape for key, shape in results.items() if shape is not None}
    aliases = {list(inputs).index(source): list(outputs).index(result) for source, result in (in_place or {}).items()}
    fenced = fences(name, inputs, outputs) | set(in_place or {})
    arrays = jax.ffi.ffi_call(_target(name), list(outputs.values()), input_output_aliases=aliases)(
        *(own_operand(array) if key in fenced else array for key, array in inputs.items()),
        operands=" ".join(inputs),
        results=" ".join(outputs),
        **{key: np.int64(value) for key, value in attributes.items()},
    )
    return {key: own_result(array) if key in fenced else array for key, array in zip(outputs, arrays, strict=True)}
