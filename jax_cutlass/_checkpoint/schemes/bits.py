"""Packs integers into words, and unpacks them."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from jax_cutlass._checkpoint.transfer.sources import Step

_WORD = 32


class Packing(NamedTuple):
    """Numbers of `bits` each, which fill a word from its low end."""

    bits: int
    axis: int = -1
    """The numbers run along this axis of a matrix."""
    places: tuple[int, ...] | None = None
    """A word's numbers lie at these places, if they are not in order."""
    straddles: bool = False
    """Whether a 32-bit word's spare bits hold the start of the next number."""

    @property
    def step(self) -> Step:
        """Says how many numbers fill how many 32-bit words."""
        common = math.gcd(self.bits, _WORD)
        return Step(_WORD // common, self.bits // common) if self.straddles else Step(_WORD // self.bits, 1)

    def unpack(self, words: Any) -> Any:
        """Unpacks a NumPy or JAX matrix of unsigned words into uint8 numbers. The last words' padding comes too."""
        xp = words.__array_namespace__()
        words = words if self.axis == -1 else words.mT
        if self.straddles and _WORD % self.bits:
            count, length = self.step
            words = xp.pad(words, [(0, 0), (0, -words.shape[1] % length)])
            runs = words.reshape(len(words), words.shape[1] // length, length)
            first, shifts = np.divmod(np.arange(count, dtype=np.uint32) * self.bits, _WORD)
            low, high = runs[..., first], runs[..., np.minimum(first + 1, length - 1)]
            numbers = low >> shifts[None, None] | high << 1 << (_WORD - 1 - shifts)[None, None]
        else:
            places = np.array(self.places or range(8 * words.dtype.itemsize // self.bits), words.dtype)
            numbers = words[..., None] >> (places * self.bits)[None, None]
        numbers = (numbers.astype(np.uint8) & 2**self.bits - 1).reshape(len(words), math.prod(numbers.shape[1:]))
        return numbers if self.axis == -1 else numbers.mT


def pack_nibbles(numbers: Any, dtype: Any) -> Any:
    """Packs the last axis of a NumPy or JAX array of 4-bit numbers into words, from their low end."""
    xp, count = numbers.__array_namespace__(), 2 * np.dtype(dtype).itemsize
    numbers = xp.pad(numbers, [*[(0, 0)] * (numbers.ndim - 1), (0, -numbers.shape[-1] % count)])
    runs = numbers.reshape(*numbers.shape[:-1], -1, count)
    return functools.reduce(operator.or_, (runs[..., i].astype(dtype) << 4 * i for i in range(count)))
