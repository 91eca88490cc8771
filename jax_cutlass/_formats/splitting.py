"""Recasts a quantized array, with no value changed, so that it can be split inside its blocks."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._core.sharding import mesh_axes, partition_spec
from jax_cutlass._formats.base import Quantized, logical_spec
from jax_cutlass._formats.common_forms import regrouped
from jax_cutlass._formats.format import BLOCK_FP8, INT4, NVFP4
from jax_cutlass._formats.fp8 import BLOCK, E4M3, WEIGHT_BLOCK, Fp8Array
from jax_cutlass._formats.nibbles import DEPTH
from jax_cutlass._formats.split_array import (
    ROWS,
    K,
    SplitArray,
    SplitFp4Array,
    SplitFp8Array,
    inverse,
    on_own_shares,
    places_in_segments,
    taken,
)

_FINEST = {BLOCK_FP8: {ROWS: 32, K: 32}, INT4: {K: DEPTH}, NVFP4: {K: 16}}
"""What a shard must be a multiple of along each stored axis, where that is less than a block."""


class Cut(NamedTuple):
    """A stored axis is split into `shards` that are `width` long, and end inside blocks."""

    axis: int
    shards: int
    width: int
    group_size: int | None
    """The length of INT4's finer groups."""


def shard(w: Any, sharding: NamedSharding | PartitionSpec) -> Any:
    """Places a weight on a mesh, as `jax.device_put` does. It may be plain or quantized, or a pair.

    `sharding` names the logical axes. Unlike `w.partition_spec`, this also splits a quantized array inside its blocks,
    with no value changed: block FP8 and INT4 every 32, and NVFP4 every 16.
    """
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        raise TypeError(f"sharding must be a NamedSharding or a PartitionSpec, got {type(sharding).__name__}.")
    if isinstance(w, tuple):
        return tuple(shard(half, sharding) for half in w)
    if not isinstance(w, Quantized):
        return jax.device_put(w, sharding)
    if isinstance(w, SplitArray) and _counts(w, sharding)[w.axis] != w.count:
        w = w._whole()
    w = splittable(w, cut_for(w, sharding))
    return jax.device_put(w, w.partition_spec(sharding))


def _counts(array: Quantized, sharding: NamedSharding | PartitionSpec) -> Sequence[int]:
    """Returns the number of shards along each stored axis."""
    named = sharding if isinstance(sharding, NamedSharding) else None
    mesh = named.mesh if named else jax.sharding.get_abstract_mesh()
    spec: Any = named.spec if named else sharding
    entries = [*spec, *[None] * array.ndim][array.ndim - 2 : array.ndim]
    return array._logical(*(math.prod(mesh.shape.get(axis, 1) for axis in mesh_axes(entry)) for entry in entries))


def cut_for(array: Any, sharding: NamedSharding | PartitionSpec) -> Cut | None:
    """Returns the cut that `sharding` needs, if it needs one and one serves. `partition_spec` refuses the rest."""
    if not isinstance(array, Quantized) or isinstance(array, SplitArray) or array._k_order() is not None:
        return None
    for axis, finest in _FINEST.get(array._format, {}).items():
        count, length, block = _counts(array, sharding)[axis], array._stored_shape()[axis], array._blocks()[axis]
        if count > 1 and length % (count * block) and length % (count * finest) == 0:
            return Cut(
                axis, count, length // count, math.gcd(block, length // count) if array._format == INT4 else None
            )
    return None


def splittable(array: Any, cut: Cut | None) -> Any:
    """Returns the whole array, in a form that `partition_spec` can split at `cut`."""
    return array if cut is None else _splittable(array._checked(), cut)._with_stand_ins()


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _splittable(array: Any, cut: Cut) -> Any:
    def local(share: Any) -> Any:
        if cut.group_size:
            return regrouped(share, cut.group_size)
        return _segments(share, cut, jnp.arange(cut.shards, dtype=jnp.int32) * cut.width)

    return on_own_shares(local, array, partition_spec(*logical_spec(array)))


def share_of(window: Any, cut: Cut, first: Array) -> Any:
    """Returns one shard of what `splittable` gives, from a `window` of whole blocks in which it starts at `first`."""
    window = window._checked()
    if not cut.group_size:
        return _segments(window, cut, first[None])

    def sliced(leaf: Array, run: Any) -> Array:
        return lax.dynamic_slice_in_dim(leaf, first // run, cut.width // run, -2)

    array = regrouped(window, cut.group_size)
    scales, zero_points = jax.tree.map(lambda a: sliced(a, cut.group_size), (array.scales_v1, array.zero_points_v1))
    array = dataclasses.replace(
        array, packed_v1=sliced(array.packed_v1, DEPTH), scales_v1=scales, zero_points_v1=zero_points
    )
    return array._with_lengths(window._stored_shape()[ROWS], cut.width)._with_stand_ins()


def _segments(array: Any, cut: Cut, firsts: Array) -> SplitArray:
    """Returns the segments that start at the rows `firsts`."""
    is_fp8, leading = isinstance(array, Fp8Array), array._leading()
    starts = firsts % BLOCK if is_fp8 else jnp.zeros_like(firsts)
    all_starts = np.arange(cut.shards) * cut.width % BLOCK * is_fp8
    length = int(places_in_segments(all_starts, cut.width, np).max()) + 1
    order = jax.vmap(lambda places: inverse(places, length))(places_in_segments(starts, cut.width))
    rows = jnp.where(order < 0, -1, firsts[:, None] + order)

    def by_segment(part: Array, run: int = 1) -> Array:
        return jnp.moveaxis(taken(part, rows[:, ::run] // run, cut.axis), cut.axis - 1, -3)

    if is_fp8:
        values, scales = by_segment(array.values_v1.view(jnp.uint8)).view(E4M3), by_segment(array.scales_v1, BLOCK)
        segments: Any = Fp8Array._from_stored(values, scales, WEIGHT_BLOCK, -1)
    else:
        (codes, scales), overall = array._stored_parts(), array.global_scale_v1[..., None, :].repeat(len(firsts), -2)
        segments = dataclasses.replace(array, global_scale_v1=overall, contract_axis=-1)
        segments = segments._with_parts(by_segment(codes), by_segment(scales, array.group_size))
    return (SplitFp8Array if is_fp8 else SplitFp4Array)(
        segments_v1=segments,
        starts_v1=jnp.broadcast_to(starts, (*leading, len(firsts))),
        axis=cut.axis,
        width=cut.width,
        count=cut.shards,
        contract_axis=array.contract_axis,
        uneven_lengths=(None, None),
    )
