"""Copies pieces of stored tensors into host buffers, on several threads."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from jax_cutlass._checkpoint.safetensors import Tensor
from jax_cutlass._checkpoint.sources import Part

PIECE_BYTES = 4 << 20
"""What one thread maps and copies at a time."""
QUIET_SECONDS, QUIET_BYTES = 2, 64 << 20
_THREADS = min(8, os.cpu_count() or 1)

Copies = list[Future[int]]


class Copier:
    """Shows its progress once a read has proved to be long."""

    def __init__(self, label: str, nbytes: int) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "jax_cutlass read")
        options = {"unit": "B", "unit_scale": True, "leave": False, "delay": QUIET_SECONDS}
        self._bar = tqdm(desc=label, total=nbytes, **options) if nbytes > QUIET_BYTES else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._bar is not None:
            self._bar.close()

    def start(self, out: np.ndarray, data: Tensor | np.ndarray, index: tuple[int | slice, ...]) -> Copies:
        """Starts `out[...] = data[index]`. The index has an entry for every axis."""
        if isinstance(data, np.ndarray):
            return [self._pool.submit(_assign, out, data[index])]
        return [self._pool.submit(data.copy_to, *piece) for piece in _pieces(out, data, index)]

    def start_window(self, out: np.ndarray, part: Part, matrix: tuple[int, ...], window: tuple[slice, slice]) -> Copies:
        """The same for a window on one of a part's matrices. Where that passes its edge, `out` is left as it was."""
        rows, columns = (range(length)[side] for length, side in zip(part.data.shape[-2:], window, strict=True))
        out = out[: len(rows), : len(columns)]
        if not part.interleaved:
            return self.start(out, part.data, (*matrix, *window))
        half = part.data.shape[-2] // 2
        gates = len(range(rows.start, min(rows.stop, half)))
        first_up = 2 * (rows.start + gates - half) + 1
        gate, up = slice(2 * rows.start, 2 * (rows.start + gates), 2), slice(first_up, 2 * (rows.stop - half), 2)
        copies = self.start(out[:gates], part.data, (*matrix, gate, window[1])) if gates else []
        return copies + (self.start(out[gates:], part.data, (*matrix, up, window[1])) if gates < len(rows) else [])

    def finish(self, copies: Copies) -> None:
        for copy in copies:
            nbytes = copy.result()
            if self._bar is not None:
                self._bar.update(nbytes)


def _assign(out: np.ndarray, values: np.ndarray) -> int:
    out[...] = values
    return out.nbytes


def _pieces(out: np.ndarray, tensor: Tensor, index: tuple[int | slice, ...]) -> Iterator[tuple[np.ndarray, Any]]:
    """Cuts a copy along its first sliced axes."""
    sliced = [(axis, entry) for axis, entry in enumerate(index) if isinstance(entry, slice)]
    if not sliced or out.nbytes <= PIECE_BYTES:
        yield out, index
        return
    axis, entry = sliced[0]
    indices, before, after = range(tensor.shape[axis])[entry], index[:axis], index[axis + 1 :]
    count = PIECE_BYTES // (math.prod(out.shape[1:]) * out.itemsize)
    for at in range(0, len(indices), max(count, 1)):
        if count:
            run = indices[at : at + count]
            yield out[at : at + count], (*before, slice(run.start, run.stop, run.step), *after)
        else:
            yield from _pieces(out[at], tensor, (*before, indices[at], *after))
