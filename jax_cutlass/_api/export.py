"""Support for `jax.export`."""

import json
from typing import Any

from jax.export import DisabledSafetyCheck, register_pytree_node_serialization

from jax_cutlass import _cuda
from jax_cutlass._api.router import Router
from jax_cutlass._formats import CompressedArray, Fp4Array, Fp8Array, Int4Array, LowRank
from jax_cutlass._formats.split_array import SplitFp4Array, SplitFp8Array


def export_checks() -> list[DisabledSafetyCheck]:
    """Returns the `disabled_checks` with which `jax.export.export` accepts this library's custom calls.

    The process that runs the exported function must import `jax_cutlass`, which registers them.
    """
    return [DisabledSafetyCheck.custom_call(_cuda.TARGET)]


def _static_fields(stored: bytes) -> tuple[Any, ...]:
    return tuple(tuple(field) if isinstance(field, list) else field for field in json.loads(stored))


# A stored program holds the structure of its arguments: these names, and the static fields in their order.
for _kind in (CompressedArray, Fp4Array, Fp8Array, Int4Array, LowRank, SplitFp4Array, SplitFp8Array):
    register_pytree_node_serialization(
        _kind,
        serialized_name=f"jax_cutlass.{_kind.__name__}.v1",
        serialize_auxdata=lambda fields: json.dumps(fields).encode(),
        deserialize_auxdata=_static_fields,
    )
register_pytree_node_serialization(
    Router,
    serialized_name="jax_cutlass.Router.v1",
    serialize_auxdata=lambda rule: json.dumps(rule).encode(),
    deserialize_auxdata=_static_fields,
)
