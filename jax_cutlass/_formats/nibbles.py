"""What the 4-bit formats share: codes packed in the order in which the tensor cores take them."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import on_shards, partition_spec, spec_of
from jax_cutlass._formats.base import ceil_div, dtypes, pad_to
from jax_cutlass._formats.conversions import Conversion
from jax_cutlass._formats.packed import CHANNELS, Packed

DEPTH = 32
"""A unit is so much of a strip of 16 channels, and is 64 words."""

WIDE_INTEGERS = dtypes(jnp.int32, jnp.uint32, jnp.int64, jnp.uint64)
HOLD_BYTES = (*dtypes(jnp.int8, jnp.int16, jnp.uint16), *WIDE_INTEGERS, *check.FLOATS)

_WORDS = 64
# A unit's channel is (half, lane / 4) and its k is (word, half, lane % 4, pair). A lane has two words, and a word's
# nibbles go (pair, half of k, half of the channels), from the low end.
_CHANNEL_DIGITS, _DEPTH_DIGITS = (2, 8), (2, 2, 4, 2)
_PACKED_ORDER = (0, 3, 2, 6, 4, 7, 5, 1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Nibbles(Packed):
    """A weight of 4-bit codes."""

    _depth = DEPTH
    _words = _WORDS
    _has_conversion_kernels = True

    @abc.abstractmethod
    def _stored_parts(self) -> tuple[Any, ...]:
        """The codes, `[..., n, k]` in stored order, and what each group has, `[..., n, groups]`."""

    @abc.abstractmethod
    def _with_parts(self, *parts: Any) -> Self:
        """This array with other `_stored_parts`."""


def pack(codes: Array) -> Array:
    """`[..., k, n]` codes as `[..., strips, units, 64]` words."""
    *leading, k, n = codes.shape
    strips, units = ceil_div(n, CHANNELS), ceil_div(k, DEPTH)
    digits = pad_to(codes.mT, CHANNELS, DEPTH).reshape(*leading, strips, *_CHANNEL_DIGITS, units, *_DEPTH_DIGITS)
    nibbles = _transposed(digits, _PACKED_ORDER).reshape(*leading, strips, units, _WORDS, 8)
    return (nibbles.astype(jnp.int32) << _shifts(nibbles.ndim)).sum(-1, dtype=jnp.int32)


def pack_encoded(encode: Callable[..., Array], w: Array, *per_unit: Array) -> Array:
    """Returns the words of `encode(w, *per_unit)`, for `[..., k, n]` floats and leaves that `by_nibble` takes.

    Each word gathers its own eight floats, so XLA makes one kernel of it all. A transpose would be a pass of its own.
    """
    *leading, k, n = w.shape
    shape = ceil_div(n, CHANNELS), ceil_div(k, DEPTH), _WORDS
    if w.size == 0:
        return jnp.zeros_like(w, jnp.int32, (*leading, *shape))
    strip, unit, place = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    first_row, first_column = DEPTH * unit + 16 * (place & 1) + (place & 6), CHANNELS * strip + (place >> 3)
    spread = [by_nibble(leaf) for leaf in per_unit]

    def nibble(i: int) -> Array:
        row, column = first_row + 8 * (i >> 1 & 1) + (i >> 2), first_column + 8 * (i & 1)
        own = w.at[..., row, column].get(mode="clip", wrap_negative_indices=False).astype(jnp.float32)
        codes = encode(own, *(leaf[..., i] for leaf in spread)).astype(jnp.int32)
        if k % DEPTH or n % CHANNELS:
            codes = jnp.where(lax.broadcast((row < k) & (column < n), leading), codes, 0)
        return codes << 4 * i

    return functools.reduce(operator.or_, map(nibble, range(8)))


def unpack(words: Array, n: int, k: int) -> Array:
    """The codes of `pack`, as `[..., n, k]`."""
    return as_matrix((words[..., None] >> _shifts(words.ndim + 1) & 15).astype(jnp.uint8), n, k)


def as_matrix(nibbles: Array, n: int, k: int) -> Array:
    """`[..., strips, units, 64, 8]`, with an entry for each nibble of each word, as `[..., n, k]`."""
    *leading, strips, units, _, _ = nibbles.shape
    sides = np.take((strips, *_CHANNEL_DIGITS, units, *_DEPTH_DIGITS), _PACKED_ORDER).tolist()
    digits = _transposed(nibbles.reshape(*leading, *sides), np.argsort(_PACKED_ORDER).tolist())
    return digits.reshape(*leading, strips * CHANNELS, units * DEPTH)[..., :n, :k]


def by_strip(per_group: Array, together: int = 1) -> Array:
    """`[..., groups, n]` as `[..., strips, groups / together, 16 * together]`, with each lane's entries adjacent."""
    *leading, groups, n = (padded := pad_to(per_group, together, CHANNELS)).shape
    strips, runs = n // CHANNELS, groups // together
    digits = padded.reshape(*leading, runs, together, strips, *_CHANNEL_DIGITS)
    return _transposed(digits, (2, 0, 4, 1, 3)).reshape(*leading, strips, runs, CHANNELS * together)


def by_channel(stored: Array, n: int) -> Array:
    """The entries of `by_strip`, as `[..., n, groups]`."""
    *leading, strips, runs, width = stored.shape
    together = width // CHANNELS
    digits = _transposed(stored.reshape(*leading, strips, runs, 8, together, 2), (0, 4, 2, 1, 3))
    return digits.reshape(*leading, strips * CHANNELS, runs * together)[..., :n, :]


def by_nibble(stored: Array) -> Array:
    """The entries of `by_strip`, with a run for each unit, repeated for each nibble: `[..., strips, units, 64, 8]`."""
    *units, width = stored.shape
    digits = stored.reshape(*units, 8, 1, width // CHANNELS, 1, 2)
    return jnp.broadcast_to(digits, (*units, 8, 4, 2, 4, 2)).reshape(*units, _WORDS, 8)


def as_nibbles(name: str, value: Any, quantizer: str, if_signed: str) -> Array:
    """Integers from 0 to 15, as uint8. The last two arguments are for the errors' remedies."""
    array = value if isinstance(value, Array | np.ndarray) else np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}: use {quantizer} for a float array.")
    if isinstance(array, jax.core.Tracer):  # It cannot be checked, but it must not reach into its neighbours' bits.
        return jnp.clip(array.astype(jnp.int32), 0, 15).astype(jnp.uint8)
    if array.size and not 0 <= int(array.min()) <= int(array.max()) <= 15:
        raise ValueError(f"{name} must be from 0 to 15, got {int(array.min())} to {int(array.max())}: {if_signed}.")
    return jnp.asarray(array.astype(np.uint8))


def in_groups(w: Array, count: int, length: int) -> Array:
    """`[..., k, n]` in float32, padded with zeros to `[..., count, length, n]`."""
    *leading, k, n = w.shape
    padded = jnp.pad(w, [*[(0, 0)] * len(leading), (0, count * length - k), (0, 0)])
    return padded.astype(jnp.float32).reshape(*leading, count, length, n)


def ungrouped(groups: Array, k: int) -> Array:
    *leading, count, length, n = groups.shape
    return groups.reshape(*leading, count * length, n)[..., :k, :]


@functools.partial(jax.jit, static_argnames=("op", "splits_k"), inline=WHILE_TRACING)
def quantize_shards(op: Conversion, w: Array, global_scale: Array | None = None, *, splits_k: bool = True) -> Any:
    """Quantizes each device's share of `w`. The op's result has no stand-ins, which would vary as `w` does."""

    def local(w: Array, global_scale: Array | None) -> Any:
        array = op(w=w, global_scale=global_scale)
        given = {} if global_scale is None else {"global_scale_v1": global_scale[..., None]}
        return dataclasses.replace(array, _is_bare=False, **given)

    *leading, k, n = spec_of(w)
    if not any((*leading, k, n)):
        return local(w, global_scale)
    whole = jax.eval_shape(local, *jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (w, global_scale)))
    spec = partition_spec(*leading, k if splits_k else (), n)
    specs = [spec, partition_spec(*leading)]
    return on_shards(local, [w, global_scale], specs, whole._specs_on(jax.typeof(w).sharding.mesh, spec))


def _shifts(rank: int) -> Array:
    return jnp.arange(0, 32, 4, dtype=jnp.int32).reshape(*[1] * (rank - 1), 8)


def _transposed(array: Array, order: Any) -> Array:
    """Permutes the last axes."""
    leading = array.ndim - len(order)
    return array.transpose(*range(leading), *(leading + axis for axis in order))
