"""Draws a tiny model's tensors from their names. The scripts in tests/data import it too, so it needs only NumPy."""

import zlib

import numpy as np


def draw(name, shape):
    """Every value is exact in bfloat16. A projection's are exact in INT4, FP8, MXFP4 and NVFP4 too."""
    integers = np.random.RandomState(zlib.crc32(name.encode())).randint  # NumPy keeps this generator's stream fixed.
    if name.endswith("bias"):
        return np.float32(integers(-64, 64, shape) / 256)
    if len(shape) == 1:
        return np.float32(integers(64, 192, shape) / 128)
    values = np.array([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6])[integers(0, 11, shape)]
    return np.float32(values * 2.0 ** integers(-6, -3, (*shape[:-1], 1)))


def tokens(hidden):
    """Their mean square is near a norm's epsilon, so that a wrong epsilon shows."""
    return np.float32(np.random.RandomState(0).randint(-127, 128, (12, hidden)) / 2**14)
