"""Reads tensors that need no repacking."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.transfer.shares import Box, Shares
from jax_cutlass._checkpoint.transfer.staging import Copier, pieces_of


def narrowed(tensor: Tensor) -> Tensor | np.ndarray:
    """Converts a tensor to the dtype that JAX will give it. JAX would wrap what does not fit, or make it infinite."""
    if (dtype := jax.dtypes.canonicalize_dtype(tensor.dtype)) == tensor.dtype:
        return tensor
    stored = tensor.read()
    with np.errstate(over="ignore"):
        narrow = stored.astype(dtype)
    lost = narrow != stored if tensor.is_integer else np.isinf(narrow) & np.isfinite(stored)
    if lost.any():
        raise tensor.error(
            f"holds {stored[lost][0]}, which does not fit {dtype}: look it up under jax.enable_x64(True)"
        )
    return narrow


def read_plain(
    label: str, tensors: Sequence[Tensor | np.ndarray], stacked: bool, transpose: bool, sharding: NamedSharding | None
) -> jax.Array:
    """Reads tensors of one shape and dtype. The host holds one share at a time."""
    dtype, stored = tensors[0].dtype, (*[len(tensors)] * stacked, *tensors[0].shape)
    shape = (*stored[:-2], stored[-1], stored[-2]) if transpose else stored
    shares = Shares(shape, sharding)

    def send(box: Box, copier: Copier) -> list[jax.Array]:
        share = np.empty(shares.shape, dtype)
        out, held = (share.mT, (*box[:-2], box[-1], box[-2])) if transpose else (share, box)
        window = tuple(slice(side.start, side.stop) for side in held[stacked:])
        pairs = [(out[at, ...], tensors[which]) for at, which in enumerate(held[0])] if stacked else [(out, tensors[0])]
        copier.finish(copier.start(piece for own, tensor in pairs for piece in pieces_of(own, tensor, window)))
        # A copy in flight holds its host buffer, so a loop that ran ahead would hold many at once.
        return jax.block_until_ready([jax.device_put(share, device) for device in shares.devices_of(box)])

    with Copier(label, len(shares.boxes) * math.prod(shares.shape) * dtype.itemsize) as copier:
        shards = [shard for box in shares.boxes for shard in send(box, copier)]
    return (
        shards[0]
        if sharding is None
        else shares.assemble(shards, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
    )
