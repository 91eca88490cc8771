"""FP8 and NVFP4 weights whose shards end inside a stored block. `splitting.py` makes them.

Each shard is a *segment*: an ordinary array of its own, which the kernels read in place. NVFP4's only needs padding.
An FP8 segment may start inside a block, but the kernels take a partial block only at the end. So it stores its `width`
rows in another order, and with zeros between two partial blocks. `places_in_segments` gives that order.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike

from jax_cutlass._core import Implementation
from jax_cutlass._core import arguments as check
from jax_cutlass._core.rows import iota
from jax_cutlass._core.sharding import MeshAxes, mesh_axes, on_shards, partition_spec
from jax_cutlass._formats.base import Quantized, ceil_div, leaf_specs, logical_spec, pad_to, static
from jax_cutlass._formats.format import Format
from jax_cutlass._formats.fp4 import Fp4Array
from jax_cutlass._formats.fp8 import BLOCK, E4M3, WEIGHT_BLOCK, Fp8Array
from jax_cutlass._formats.nibbles import WIDE_INTEGERS

ROWS, K = -2, -1


def places_in_segments(starts: Any, width: int, xp: Any = jnp) -> Any:
    """`[segments, width]`: where each row is stored. `starts` are the rows of their first blocks at which they start.

    The shorter of two partial blocks comes last, and the other is filled up with zeros.
    """
    rows, head = xp.arange(width, dtype="int32")[None], xp.minimum(-starts[:, None] % BLOCK, width)
    tail = (width - head) % BLOCK
    head_first = xp.where(rows < head, rows, BLOCK + rows - head)
    head_last = xp.where(rows < head, ceil_div(width - head, BLOCK) * BLOCK + rows, rows - head)
    return xp.where((tail > 0) & (tail < head), head_first, head_last)


def inverse(places: Array, length: int) -> Array:
    """Returns which row is in each of `length` places, or -1."""
    return jnp.full(length, -1, jnp.int32).at[places].set(iota(len(places)))


def taken(array: Array, index: Array, axis: int) -> Array:
    """Returns `jnp.take`, with zeros where the index is -1."""
    return array.at[(slice(None),) * (axis % array.ndim) + (index,)].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SplitArray(Quantized):
    """It passes for the class that it was made from. Products take `_merged` of each device's share."""

    segments_v1: Any
    """`[..., segments, rows, k]`, with `k` last."""
    starts_v1: Any
    """int32 `[..., segments]`, the same for every matrix. They are 0 for NVFP4."""
    axis: int = static()
    """The stored axis that is split, `ROWS` or `K`."""
    width: int = static()
    count: int = static()
    """The number of segments on all devices together."""

    def to_parts(self) -> Any:
        """The parts of the array that this was made from. Each device gets all the segments."""
        return self._whole().to_parts()

    def requantize(self, w: ArrayLike, *, implementation: Implementation = None) -> Self:
        """The floats `w`, rounded to the nearest codes on this array's own scales."""
        w = check.with_shape("w", check.float_array("w", w), self.shape, "that of the quantized array")
        return _requantized(self._checked(), w, implementation)

    @property
    def _logical_axis(self) -> int:
        return self.axis if self.contract_axis == -1 else ROWS + K - self.axis

    def _places(self) -> Array:
        starts = self.starts_v1.reshape(-1, self.starts_v1.shape[-1]).max(0, initial=0)
        return places_in_segments(starts, self.width)

    def _merged(self) -> tuple[Any, Array | None]:
        """Returns this device's segments as one ordinary array, and each row's place in it unless they are in order."""
        segments = self.segments_v1
        places: Any = self._places()
        merged = jax.tree.map(lambda leaf: lax.index_in_dim(leaf, 0, len(self._leading()), False), segments)
        if isinstance(segments, Fp4Array):
            if len(places) > 1:
                merged = merged._with_parts(*(self._joined(part) for part in segments._stored_parts()))
            places = None
        elif len(places) > 1:
            sides = (1, BLOCK) if self.axis == K else (BLOCK, 1)
            values = self._joined(pad_to(segments.values_v1.view(jnp.uint8), *sides))
            scales = self._joined(segments.scales_v1)
            places += iota(len(places))[:, None] * (values.shape[self.axis] // len(places))
            if len(places) == self.count:
                values = taken(values, places.ravel(), self.axis)
                scales, places = taken(scales, places.ravel()[::BLOCK] // BLOCK, self.axis), None
            merged = Fp8Array._from_stored(values.view(E4M3), scales, WEIGHT_BLOCK, -1)
        return merged if self.contract_axis == -1 else merged.mT, None if places is None else places.ravel()

    def _joined(self, by_segment: Array) -> Array:
        rank = by_segment.ndim
        return lax.collapse(jnp.moveaxis(by_segment, -3, self.axis - 1), rank + self.axis - 1, rank + self.axis + 1)

    def _whole(self) -> Any:
        """Returns the ordinary array that this was made from."""
        if self.starts_v1.shape[-1] != self.count:
            raise ValueError(f"{self!r} is one device's share, cut inside a block: use its .dequantize() instead.")
        return _whole(self._checked())._with_stand_ins()

    def _logical_spec(self) -> tuple[MeshAxes, ...]:
        *leading, segments, rows, k = logical_spec(self.segments_v1)
        return *leading, *self._logical(*((rows, segments) if self.axis == K else (segments, k)))

    def _specs_on(self, mesh: AbstractMesh, spec: PartitionSpec) -> Self:
        if not isinstance(spec, PartitionSpec) or len(spec) > self.ndim:
            raise ValueError(f"spec must be a PartitionSpec of at most {self.ndim} entries, got {spec!r}.")
        entries: list[MeshAxes] = [*map(mesh_axes, spec), *[()] * (self.ndim - len(spec))]
        *leading, first, second = entries
        sides = list(self._logical(first, second))
        axes, sides[self.axis] = sides[self.axis], ()
        if self.starts_v1.shape[-1] % (shards := math.prod(mesh.shape.get(axis, 1) for axis in axes)):
            raise ValueError(f"{self!r} cannot be split {shards} ways: use jc.shard, which cuts it anew.")
        segments = self.segments_v1._specs_on(mesh, partition_spec(*leading, axes, *sides))
        return dataclasses.replace(self, segments_v1=segments, starts_v1=partition_spec(*leading, axes))

    def _dequantize_stored(self) -> Array:
        in_order = jax.vmap(lambda floats, places: taken(floats, places, self.axis), (-3, 0), -3)
        return self._joined(in_order(self.segments_v1._dequantize_stored(), self._places()))

    def _checked(self) -> Self:
        self._check_axes()
        starts = self._restored("starts_v1", jnp.int32, WIDE_INTEGERS)
        check.with_shape("its starts", starts, self.segments_v1.shape[:-2], "shard it with .partition_spec()")
        return dataclasses.replace(self, segments_v1=self.segments_v1._checked(), starts_v1=starts)

    @property
    def _format(self) -> Format:
        return self.segments_v1._format

    def _leading(self) -> tuple[int, ...]:
        return self.segments_v1.shape[:-3]

    def _padded_lengths(self) -> tuple[int, int]:
        segments, rows, k = self.segments_v1.shape[-3:]
        return (rows, segments * self.width) if self.axis == K else (segments * self.width, k)

    def _has_its_axes(self) -> bool:
        return self.segments_v1._has_its_axes() and self.segments_v1.ndim >= 3

    def _options(self) -> str:
        return f"{self.segments_v1._options()}, split every {self.width} along axis {self._logical_axis}"

    def _only_for_merged(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self!r} is cut inside its blocks, and can only be a product's weight.")

    _exponent = _times_power_of_two = _buffers = _attributes = _only_for_merged
    _padding = _in_stored_dtypes = _blocks = _leaf_specs = _only_for_merged


@Fp8Array.register
@jax.tree_util.register_dataclass
class SplitFp8Array(SplitArray):
    block = WEIGHT_BLOCK


@Fp4Array.register
@jax.tree_util.register_dataclass
class SplitFp4Array(SplitArray):
    format, group_size, g_idx = "nvfp4", 16, None


def on_own_shares(function: Callable[..., Any], array: Quantized, spec: PartitionSpec) -> Any:
    """Applies a function that keeps only the leading axes of every leaf, where the matrices lie."""
    leading = PartitionSpec(*spec[: array.ndim - 2])
    return on_shards(function, [array], [leaf_specs(array, leading)], leading)


@functools.partial(jax.jit, inline=True)
def _whole(array: SplitArray) -> Any:
    return on_own_shares(lambda share: share._merged()[0], array, partition_spec(*logical_spec(array)))


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _requantized(array: SplitArray, w: Array, implementation: Implementation) -> Any:
    def local(share: SplitArray, w: Array) -> SplitArray:
        places, length = share._places(), share.segments_v1.shape[share.axis]
        pieces = jnp.split(share._oriented(w), len(places), share.axis)
        stored = [taken(piece, inverse(own, length), share.axis) for piece, own in zip(pieces, places, strict=True)]
        segments = share.segments_v1.requantize(jnp.stack(stored, -3), implementation=implementation)
        return dataclasses.replace(share, segments_v1=segments)

    spec = partition_spec(*logical_spec(array))
    return on_shards(local, [array, w], [leaf_specs(array, spec), spec], leaf_specs(array, spec))
