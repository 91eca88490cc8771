"""Reads bfloat16 matrices and compresses them, so that a device holds only a few in 16 bits at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._checkpoint.transfer.matrices import read_matrices
from jax_cutlass._checkpoint.transfer.shares import Shares
from jax_cutlass._checkpoint.transfer.sources import Source
from jax_cutlass._formats import CompressedArray
from jax_cutlass._formats.compressed import padded_list
from jax_cutlass._formats.compressing import compress_quietly, on_mesh_of, warn_if_no_smaller

PLAIN_BYTES = 1 << 30
"""A device holds at most so many in 16 bits, or else its share of one tensor."""


def read_compressed(
    label: str, sources: Sequence[Source], stacked: bool, transpose: bool, sharding: NamedSharding | None
) -> CompressedArray:
    """Does what `read_matrices` does, for sources that give bfloat16."""
    *leading, n, k = sources[0].shape
    shape = *[len(sources)] * stacked, *leading, *((k, n) if transpose else (n, k))
    share, whole = Shares(shape, sharding).shape, CompressedArray.abstract((*shape[:-2], k, n))
    wanted = with_k_first = None
    if sharding is not None:
        wanted = (whole if transpose else whole.mT).partition_spec(sharding)  # type: ignore[arg-type]
        spec = [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]
        with_k_first = NamedSharding(sharding.mesh, PartitionSpec(*(spec if transpose else spec[:-2] + spec[:-3:-1])))

    # Each turn reads the same few places of every device's share of the stack.
    own = share[0] if stacked else 1
    most = max(1, PLAIN_BYTES * own // max(2 * math.prod(share), 1))
    count = max(size for size in range(1, min(most, own) + 1) if own % size == 0)
    leaves: tuple[Array, ...] = ()
    with on_mesh_of(sharding):
        for start in range(0, own, count):
            turn = [source for place, source in enumerate(sources) if start <= place % own < start + count]
            floats: Any = read_matrices(label, turn, stacked, True, with_k_first)
            part: Any = compress_quietly(floats)._leaves()
            del floats
            specs = None if sharding is None else tuple(leaf.sharding.spec for leaf in part)
            if count < own:
                part = jax.block_until_ready(_placed(leaves[:-1], leaves[-1:], part, start, own, specs))
            leaves = part
        result = CompressedArray._of(k, n, *leaves)
        result = result if transpose else result.mT
    warn_if_no_smaller(label, result)
    return result if wanted is None else jax.device_put(result, wanted)


@functools.partial(jax.jit, static_argnums=(4, 5), donate_argnums=0)
def _placed(
    blocks: Any, lists: Any, part: tuple[Array, ...], start: Array, length: int, specs: Any
) -> tuple[Array, ...]:
    """Writes a part's leaves into each device's share of the whole's, which the first turn makes.

    The whole's `blocks` are written in place, and its `lists` may have to grow.
    """
    leaves = *blocks, *lists

    def local(leaves: Any, part: tuple[Array, ...], start: Array) -> tuple[Array, ...]:
        leaves = leaves or [jnp.zeros_like(leaf, shape=(length, *leaf.shape[1:])) for leaf in part]
        longest = max(leaves[-1].shape[-1], part[-1].shape[-1])
        whole, own = ((*each[:-1], padded_list(each[-1], longest)) for each in (leaves, part))
        return tuple(lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(whole, own, strict=True))

    if specs is None:
        return local(leaves, part, start)
    in_specs = leaves and specs, specs, PartitionSpec()
    return jax.shard_map(local, in_specs=in_specs, out_specs=specs, check_vma=False)(leaves, part, start)
