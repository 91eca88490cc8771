"""Encodes one bfloat16 matrix in 12-bit floats and corrections, and decodes it. docs/storing.md has the layout.

All of it is integer arithmetic on the weights' bits, since XLA may flush a subnormal float or rewrite a NaN.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cutlass._formats.base import pad_to
from jax_cutlass._formats.packed import CHANNELS

DEPTH = 64
"""A block is so much of a strip of 16 channels: two units of 32."""
WORDS, HEADER_WORDS = 384, 8
"""A block's weights take so many words, and its header so many."""

_WEIGHTS, _UNIT_WEIGHTS = CHANNELS * DEPTH, CHANNELS * DEPTH // 2
_INLINE = HEADER_WORDS // 2
_OVERFLOWS = 0xC000
_BIAS = 127
_SPAN = 15  # A code's exponent is at most this.
_HIGH_BITS = 0x87
# Along k, a block's digits are (unit, slice, half of a slice, lane % 4, half of a register). A strip's channel is
# (half, lane / 4). They are stored as (strip, block, unit, lane, slice, register, half of a register).
_DEPTH_DIGITS, _CHANNEL_DIGITS = (2, 2, 2, 4, 2), (2, 8)
_STORED_ORDER = 6, 0, 1, 8, 4, 2, 3, 7, 5
_IN_BLOCK = (
    np.arange(_WEIGHTS, dtype=np.int32).reshape(1, *_DEPTH_DIGITS, 1, *_CHANNEL_DIGITS).transpose(_STORED_ORDER).ravel()
)
"""Where each of a block's stored weights lies in its `[64, 16]`."""


def encode(bits: Array) -> tuple[Array, Array]:
    """Returns the words and the headers of uint16 `[k, n]`. Blocks that overflow still need `with_starts`."""
    scales, codes, corrections = _split(bits)
    codes = codes.reshape(*codes.shape[:2], 2, 1, 64, 8)
    low, high = codes & 255, codes >> 8
    planes = [
        _word(low[..., :4]),
        _word(low[..., 4:]),
        _word(high[..., :4]) | _rotated(_word(high[..., 4:]), 28),
    ]
    words = jnp.concatenate(planes, 3).reshape(*codes.shape[:2], WORDS)

    # Corrections differ in their places, so each round finds another.
    found = [corrections.max(-1, keepdims=True)]
    while len(found) < _INLINE:
        found.append(jnp.where(corrections < found[-1], corrections, 0).max(-1, keepdims=True))
    inline, count = jnp.concatenate(found, -1), (corrections > 0).sum(-1, jnp.uint32, keepdims=True)
    halves = jnp.concatenate([inline >> 16, inline & 0xFFFF], -1)
    halves = jnp.where(count > _INLINE, _in_half(0, count | _OVERFLOWS), halves)
    return words.view(jnp.int32), (scales | halves << 16).view(jnp.int32)


def overflow_list(bits: Array, headers: Array, length: int) -> Array:
    """Returns the corrections that `headers` point to, in a list that is otherwise 0."""
    corrections, (starts, counts) = _split(bits)[2], overflow_runs(headers)
    is_listed = (corrections > 0) & (counts[..., None] > 0)
    places = starts[..., None] + jnp.cumsum(is_listed, -1, jnp.uint32) - 1
    listed = jnp.zeros(length, jnp.uint32).at[jnp.where(is_listed, places, np.uint32(length))]
    return listed.set(corrections, mode="drop").view(jnp.int32)


def overflow_runs(headers: Array) -> tuple[Array, Array]:
    """Returns where each block's corrections start in the overflow list, and how many it has there."""
    halves = headers.view(jnp.uint32) >> 16
    count = jnp.where(halves[..., 0] >= _OVERFLOWS, halves[..., 0] - _OVERFLOWS, 0)
    return halves[..., _INLINE] | halves[..., _INLINE + 1] << 16, count


def with_starts(headers: Array, starts: Array) -> Array:
    """Returns `headers` with those that overflow pointing to `starts`, which are uint32."""
    count, starts, words = overflow_runs(headers)[1][..., None], starts[..., None], headers.view(jnp.uint32)
    halves = _in_half(0, count | _OVERFLOWS) | _in_half(_INLINE, starts & 0xFFFF) | _in_half(_INLINE + 1, starts >> 16)
    return jnp.where(count > 0, words & 0xFFFF | halves << 16, words).view(jnp.int32)


def decode(words: Array, headers: Array, overflow: Array) -> Array:
    """Returns the uint16 `[k, n]` of whole blocks."""
    strips, blocks = words.shape[:2]
    if words.size == 0:
        return jnp.zeros_like(words, jnp.uint16, (blocks * DEPTH, strips * CHANNELS))
    # Moving whole words first leaves the decoding to loops that run along the channels, which a CPU needs.
    planes = words.view(jnp.uint32).reshape(strips, blocks, 2, 3, 8, 4, 2).transpose(3, 1, 2, 6, 5, 0, 4)
    planes = lax.optimization_barrier(planes.reshape(3, blocks, 4, 1, 4, 1, strips, 1, 8))
    shape = blocks, 4, 2, 4, 2, strips, *_CHANNEL_DIGITS
    is_later, half, channel_half = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (2, 4, 6))
    byte = 16 * channel_half + 8 * half
    low = jnp.where(is_later == 1, planes[1], planes[0]) >> byte & 255
    high = jnp.where(is_later == 1, _rotated(planes[2], 4), planes[2]) >> byte & _HIGH_BITS
    scales = headers.view(jnp.uint32).swapaxes(0, 1).reshape(blocks, 1, 1, 1, 1, strips, 1, 8) >> 8 * channel_half & 255

    # A subnormal code moves up until it is normal, as far as its scale allows.
    magnitude, power = (high & 7) << 8 | low, jnp.maximum(scales, _BIAS) - _BIAS
    length = (magnitude.astype(jnp.int32).astype(jnp.float32).view(jnp.uint32) >> 23) - (_BIAS - 1)
    shift = jnp.minimum(8 - jnp.minimum(length, 8), power)
    magnitude = jnp.where(magnitude == 0, 0, (magnitude << shift) + (power - shift << 7))
    bits = (high >> 7 << 15 | magnitude).astype(jnp.uint16).reshape(blocks * DEPTH, strips * CHANNELS)

    owners, corrections = _corrections(headers.reshape(-1, HEADER_WORDS), overflow)
    places = (corrections >> 31) * _UNIT_WEIGHTS + (corrections >> 16) % _UNIT_WEIGHTS
    row, channel = jnp.divmod(jnp.asarray(_IN_BLOCK)[places], CHANNELS)
    row = jnp.where(corrections > 0, owners % blocks * DEPTH + row, len(bits))
    return bits.at[row, owners // blocks * CHANNELS + channel].set(corrections.astype(jnp.uint16), mode="drop")


def _corrections(headers: Array, overflow: Array) -> tuple[Array, Array]:
    """Returns the index of a block for each of some corrections, of which those that are 0 do not count."""
    halves, (starts, counts) = headers.view(jnp.uint32) >> 16, overflow_runs(headers)
    inline = jnp.where(counts[:, None] > 0, 0, halves[:, :_INLINE] << 16 | halves[:, _INLINE:])
    blocks, places = jnp.arange(len(headers), dtype=jnp.int32), jnp.arange(len(overflow), dtype=jnp.uint32)
    # An entry belongs to the last run that starts by its place. A shard's list also has other shards' runs.
    starters = (
        jnp.full_like(overflow, -1).at[jnp.where(counts > 0, starts, np.uint32(len(overflow)))].set(blocks, mode="drop")
    )
    owners = starters[lax.cummax(jnp.where(starters >= 0, places, 0))]
    listed = jnp.where((owners >= 0) & (places - starts[owners] < counts[owners]), overflow.view(jnp.uint32), 0)
    return jnp.concatenate([blocks.repeat(_INLINE), owners]), jnp.concatenate([inline.ravel(), listed])


def _split(bits: Array) -> tuple[Array, Array, Array]:
    """Returns each block's pairs of scales, and for each of its weights a code and a correction, which may be 0.

    A code has its sign in bit 15, so that it is also a small bfloat16.
    """
    bits = pad_to(bits, DEPTH, CHANNELS)
    blocks, strips = bits.shape[0] // DEPTH, bits.shape[1] // CHANNELS
    bits = bits.reshape(blocks, *_DEPTH_DIGITS, strips, *_CHANNEL_DIGITS)
    # A scale is at most 2**127, so larger weights are all corrections, and take no part in choosing it.
    exponents = bits >> 7 & 255
    top = jnp.where(exponents > _SPAN + _BIAS, 0, exponents).max((1, 2, 3, 4, 5), initial=_SPAN, keepdims=True)
    bits, power = (array.transpose(_STORED_ORDER).astype(jnp.uint32) for array in (bits, top - _SPAN))

    magnitude, exponent = bits & 0x7FFF, bits >> 7 & 255
    significand = jnp.where(exponent > 0, bits & 127 | 128, bits & 127)
    shift = jnp.minimum(power + 1 - jnp.clip(exponent, 1, power + 1), 8)
    codes = jnp.where(shift > 0, significand >> shift, magnitude - (power << 7))
    is_wrong = (exponent > power + _SPAN) | (significand >> shift << shift != significand)
    codes, is_wrong, bits = (
        array.reshape(strips, blocks, _WEIGHTS) for array in (codes | bits & 0x8000, is_wrong, bits)
    )
    place = lax.broadcasted_iota(jnp.uint32, bits.shape, 2)
    corrections = (place // _UNIT_WEIGHTS + 1) << 30 | place % _UNIT_WEIGHTS << 16 | bits
    scales = _word(power.reshape(strips, blocks, HEADER_WORDS, 2) + _BIAS)
    return scales, jnp.where(is_wrong, 0, codes), jnp.where(is_wrong, corrections, 0)


def _word(bytes_: Array) -> Array:
    return functools.reduce(operator.or_, (bytes_[..., i] << 8 * i for i in range(bytes_.shape[-1])))


def _rotated(words: Array, left: int) -> Array:
    return words << left | words >> 32 - left


def _in_half(index: int, value: Array) -> Array:
    """Returns the upper halves of a header's words, in which only one has a value."""
    return jnp.where(
        lax.broadcasted_iota(jnp.int32, (*value.shape[:-1], HEADER_WORDS), value.ndim - 1) == index, value, 0
    )
