"""Copies arrays from a device to the host, in two steps, of which the second may run in any thread."""

from typing import Any

import jax
import numpy as np

_PINNED = "pinned_host"
_MOST_PINNED_BYTES = 256 << 20
"""JAX never frees pinned memory, so only arrays up to this size pass through it."""


def start_copy(array: Any) -> Any:
    """Returns a short-lived copy, since an array keeps what it has sent to the host for as long as it lives."""
    if not isinstance(array, jax.Array) or [device.platform for device in array.devices()] == ["cpu"]:
        return array
    # A copy into pageable memory is several times slower, and holds up every other.
    place = array.sharding.with_memory_kind(_PINNED) if array.nbytes <= _MOST_PINNED_BYTES else array.sharding
    with jax.set_mesh(None):
        return jax.device_put(array, place, may_alias=False)


def finish_copy(array: Any) -> np.ndarray:
    is_pinned = isinstance(array, jax.Array) and array.sharding.memory_kind == _PINNED
    return np.asarray(array).copy() if is_pinned else np.asarray(array)
