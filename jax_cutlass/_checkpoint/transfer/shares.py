"""Works out which part of a result each of this process's devices holds, and runs one program on them all."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jax_cutlass._checkpoint.transfer.sources import Shape

Box = tuple[range, ...]
"""A share is given by its indices along each axis."""

_EACH = PartitionSpec("devices")


def as_sharding(sharding: Any) -> NamedSharding | None:
    """Puts a user's argument on a mesh that has devices. Under `jax.set_mesh`, the default is a copy on each."""
    if sharding is None:
        try:
            mesh = jax.sharding.get_mesh()
        except ValueError:  # It raises inside shard_map or a named vmap.
            return None
        return None if mesh.empty else NamedSharding(mesh, PartitionSpec())
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return sharding
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        raise TypeError(f"sharding must be a NamedSharding or a PartitionSpec, got {type(sharding).__name__}.")
    spec, mesh = sharding.spec if isinstance(sharding, NamedSharding) else sharding, jax.sharding.get_mesh()
    if mesh.empty:
        raise ValueError(
            f"sharding {spec} names no devices: read under jax.set_mesh, or pass a NamedSharding of a Mesh."
        )
    return NamedSharding(mesh, spec)


class Shares:
    """With no sharding there is one share, wherever JAX puts new arrays.

    With one, the devices' values are joined along their first axis, on a mesh of this process's devices alone. So a
    program is compiled once for all of them, and no process waits for another.
    """

    def __init__(self, shape: Shape, sharding: NamedSharding | None) -> None:
        self.sharding, self.shape, self.mesh = sharding, shape, None
        self._held: dict[Any, Box] = {None: tuple(map(range, shape))}
        if sharding is not None:
            self.shape = _share_shape(shape, sharding)
            indices = sharding.addressable_devices_indices_map(shape)
            self._held = {
                device: tuple(range(length)[part] for part, length in zip(indices[device] or (), shape, strict=True))
                for device in sharding.mesh.local_devices
            }
            if self._held:
                self.mesh = Mesh(np.array(list(self._held)), ("devices",), axis_types=(AxisType.Explicit,))
        self.boxes = list(dict.fromkeys(self._held.values()))
        """These are the distinct shares. Devices that hold the same share read it once."""

    def devices_of(self, box: Box) -> list[Any]:
        return [device for device, held in self._held.items() if held == box]

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def put(self, values: Mapping[Box, Any]) -> Any:
        """Sends each share's pytree of NumPy arrays to its devices, for `on_each`."""
        if self.mesh is None:
            return jax.device_put(values[self.boxes[0]])
        sharding = NamedSharding(self.mesh, _EACH)

        def joined(*leaves: np.ndarray) -> jax.Array:
            shape = len(leaves) * len(leaves[0]), *leaves[0].shape[1:]
            arrays = jax.device_put(list(leaves), list(self._held))
            return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

        return jax.tree.map(joined, *(values[box] for box in self._held.values()))

    def assemble(self, shards: list[jax.Array], whole: jax.ShapeDtypeStruct) -> jax.Array:
        """Makes the array of the shape and sharding of `whole`, from each device's share. It copies nothing."""
        sharding = whole.sharding
        on_devices = NamedSharding(sharding.mesh, sharding.spec)
        array = jax.make_array_from_single_device_arrays(whole.shape, on_devices, shards, dtype=whole.dtype)
        return array if sharding.memory_kind == on_devices.memory_kind else jax.device_put(array, sharding)


def on_each(mesh: Mesh | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Maps a function over the devices of a `Shares.mesh`."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=_EACH, out_specs=_EACH, check_vma=False)


def _share_shape(shape: Shape, sharding: NamedSharding) -> Shape:
    spec = sharding.spec
    if len(spec) > len(shape) or spec.unreduced or PartitionSpec.UNCONSTRAINED in spec.partitions:
        raise ValueError(
            f"sharding must name mesh axes, or None, for at most the {len(shape)} axes of {shape}, got {spec}."
        )
    try:
        return tuple(sharding.shard_shape(shape))
    except Exception as error:
        raise ValueError(f"sharding {spec} does not divide the result's shape, {shape}, evenly: {error}") from None
