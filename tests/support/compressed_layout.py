"""The layout of a `CompressedArray` in NumPy, written from docs/storing.md and not from the library's code."""

import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc

UNIT, WORD, J = np.unravel_index(np.arange(1024), (2, 64, 8))
LANE, SLICE = WORD // 2, WORD % 2
CHANNEL = LANE // 4 + 8 * (J // 2 % 2)
ROW = 32 * UNIT + 16 * SLICE + 8 * (J // 4) + 2 * (LANE % 4) + J % 2
"""For each of a block's weights in stored order, its channel and its row of k."""

ALL_PATTERNS = np.arange(2**16, dtype=np.uint16)


def bits_of(floats):
    return np.asarray(floats).view(np.uint16)


def block_numbers(words, header, overflow):
    """The `[64, 16]` bits of one block."""
    planes = words.view(np.uint32).reshape(2, 3, 64).astype(np.int64)
    low = planes[UNIT, J // 4, WORD] >> 8 * (J % 4) & 255
    third = planes[UNIT, 2, WORD]
    high = np.where(J < 4, third, third << 4 | third >> 28) >> 8 * (J % 4) & 0x87
    small = (high << 8 | low).astype(np.uint16).view(jnp.bfloat16).astype(np.float64)
    scales = 2.0 ** (header.view(np.uint8).reshape(8, 4)[CHANNEL % 8, CHANNEL // 8] - 127.0)
    bits = bits_of((small * scales).astype(jnp.bfloat16)).copy()
    halves = header.view(np.uint16)[1::2].astype(np.int64)
    corrections = halves[:4] << 16 | halves[4:]
    if halves[0] >> 14 == 3:
        start = halves[4] + (halves[5] << 16)
        corrections = overflow.view(np.uint32)[start : start + halves[0] % 2**14]
    for correction in map(int, corrections[corrections != 0]):
        bits[512 * (correction >> 31) + (correction >> 16) % 512] = correction % 2**16
    block = np.empty((64, 16), np.uint16)
    block[ROW, CHANNEL] = bits
    return block


def numbers_of(array):
    """The `[..., k, n]` floats that an array's leaves stand for."""
    words, headers, overflow = map(np.array, (array.packed_v1, array.scales_v1, array.overflow_v1))
    *leading, strips, blocks, _ = words.shape
    bits = np.empty((*leading, blocks, 64, strips, 16), np.uint16)
    for *matrix, strip, block in np.ndindex(words.shape[:-1]):
        own = *matrix, strip, block
        bits[(*matrix, block, slice(None), strip)] = block_numbers(words[own], headers[own], overflow[*matrix])
    k, n = array.shape[-2:][:: 1 if array.contract_axis == -2 else -1]
    return bits.reshape(*leading, 64 * blocks, 16 * strips)[..., :k, :n].view(jnp.bfloat16)


def random_compressed(rng, like):
    """A `CompressedArray` shaped like `like`, with NaN where that has it, and its numbers.

    `compress` corrects only tiny weights, which no product shows. Here a correction replaces a weight by a large one,
    so that losing it spoils the result. Blocks have none, a few, or more than a warp reads at once.
    """
    *leading, k, n = like.shape
    strips, blocks = -(-n // 16), -(-k // 64)
    padded = np.pad(np.isnan(like) + 1, [*[(0, 0)] * len(leading), (0, -k % 64), (0, -n % 16)])
    kinds = np.moveaxis(padded.reshape(*leading, blocks, 64, strips, 16), -2, -4)[..., ROW, CHANNEL]
    codes = rng.integers(2, size=kinds.shape) << 15 | rng.integers(11 << 7, 16 << 7, kinds.shape)
    codes = np.where(rng.random(kinds.shape) < 0.1, codes & 0x807F, codes) * (kinds > 0)
    codes = codes.reshape(*leading, strips, blocks, 2, 64, 8)
    shifts = 8 * np.arange(4)
    low, high = ((part.reshape(*part.shape[:-1], 2, 4) << shifts).sum(-1) for part in (codes & 255, codes >> 8))
    planes = low[..., 0], low[..., 1], high[..., 0] | high[..., 1] >> 4 | high[..., 1] % 16 << 28
    words = np.stack(planes, -2).reshape(*leading, strips, blocks, 384)
    headers = (rng.integers(233, 237, (*leading, strips, blocks, 8, 2)) << shifts[:2]).sum(-1)

    lists = {matrix: [0] * 3 for matrix in np.ndindex(*leading)}
    for own in np.ndindex(headers.shape[:-1]):
        count = rng.choice([0, 0, 0, 1, 2, 4, 5, 33, 70], p=[0.2, 0.2, 0.2, 0.15, 0.1, 0.07, 0.04, 0.02, 0.02])
        places = np.union1d(rng.permutation(np.flatnonzero(kinds[own]))[:count], np.flatnonzero(kinds[own] == 2))
        values = rng.choice([-1, 1], len(places)) * rng.uniform(0.25, 0.5, len(places))
        values = bits_of(np.where(kinds[own][places] == 2, np.nan, values).astype(jnp.bfloat16))
        corrections = (places // 512 + 1) << 30 | places % 512 << 16 | values
        if len(places) > 4:
            start = len(lists[own[:-2]])
            halves = [0xC000 + len(places), 0, 0, 0, start % 2**16, start >> 16, 0, 0]
            lists[own[:-2]] += corrections.tolist()
        else:
            inline = np.pad(corrections, (0, 4 - len(places)))
            halves = [*inline >> 16, *inline % 2**16]
        headers[own] |= np.int64(halves) << 16
    length = max(map(len, lists.values()), default=3)
    overflow = np.int64([own + [0] * (length - len(own)) for own in lists.values()]).reshape(*leading, length)
    array = jc.CompressedArray(
        packed_v1=words.astype(np.int32),
        scales_v1=headers.astype(np.int32),
        overflow_v1=overflow.astype(np.int32),
        contract_axis=-2,
        uneven_lengths=(n if n % 16 else None, k if k % 64 else None),
    )
    return array, np.float64(numbers_of(array))


def awkward(rng, *shape):
    """Gaussian weights, among which are tiny rows of k, lone tiny weights, zeros and huge outliers."""
    w = rng.standard_normal(shape) * 0.02
    w[..., 5::97, :] *= 1e-12
    w *= rng.choice([1, 0, 1e-7, 1e5], shape, p=[0.99, 0.008, 0.0019, 0.0001])
    return w.astype(jnp.bfloat16)
