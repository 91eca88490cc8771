"""Copies pieces of stored tensors into host buffers, on several threads."""

import os
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm.auto import tqdm

from jax_cutlass._checkpoint.folder.reading import OPEN_FILES
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.transfer.sources import Part

PIECE_BYTES = 2 << 20
"""One thread reads about this much at a time."""
QUIET_SECONDS, QUIET_BYTES = 2, 64 << 20
_THREADS_PER_SHARE, _MOST_THREADS = 4, 8

Copies = list[Future[int]]
Stored = Tensor | np.ndarray


class Piece(NamedTuple):
    """Stands for `out[...] = rows[:, *window]`. The rows lie together in their file, so one call reads them."""

    out: np.ndarray
    rows: Stored
    window: tuple[slice, ...]


class Copier:
    """A pool of threads that copy pieces. It shows its progress once a read has proved to be long."""

    def __init__(self, label: str, nbytes: int, shares: int = 1) -> None:
        threads = min(_THREADS_PER_SHARE * shares, _MOST_THREADS, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(threads, "jax_cutlass read", OPEN_FILES.set, (OPEN_FILES.get(),))
        options = {"unit": "B", "unit_scale": True, "leave": False, "delay": QUIET_SECONDS}
        self._bar = tqdm(desc=label, total=nbytes, **options) if nbytes > QUIET_BYTES else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._bar is not None:
            self._bar.close()

    def start(self, pieces: Iterable[Piece]) -> Copies:
        return [self._pool.submit(copy, task) for task in _tasks(pieces)]

    def finish(self, copies: Copies) -> None:
        for future in copies:
            nbytes = future.result()
            if self._bar is not None:
                self._bar.update(nbytes)


def pieces_of(out: np.ndarray, data: Stored, window: tuple[slice, ...]) -> Iterator[Piece]:
    """Cuts the copy of `data[window]` into pieces, along its first axes. The window has a slice for every axis."""
    if not out.size:
        return
    rows = _at(data, window[0]) if window else data
    if rows.nbytes <= PIECE_BYTES:
        yield Piece(out, rows, window[1:])
    elif count := PIECE_BYTES * len(out) // rows.nbytes:
        for start in range(0, len(out), count):
            yield Piece(out[start : start + count], _at(rows, slice(start, start + count)), window[1:])
    else:
        for index, row in enumerate(out):
            yield from pieces_of(row, _at(rows, index), window[1:])


def window_pieces(out: np.ndarray, part: Part, matrix: tuple[int, ...], window: tuple[slice, slice]) -> Iterator[Piece]:
    """Cuts a window on one of a part's matrices into pieces. Where it passes the edge, `out` is left alone."""
    data = part.data
    for index in matrix:
        data = _at(data, index)
    axis = int(part.layout.transposed)
    if part.half is not None:
        count = data.shape[axis] // 2
        held = range(part.half * count, (part.half + 1) * count)[window[axis]]
        window = (window[0], slice(held.start, held.stop)) if axis else (slice(held.start, held.stop), window[1])
    rows, columns = (range(length)[side] for length, side in zip(data.shape, window, strict=True))
    out = out[: len(rows), : len(columns)]
    if not part.interleaved:
        yield from pieces_of(out, data, window)
        return
    half, channels = data.shape[axis] // 2, (rows, columns)[axis]
    pairs = data.reshape((*data.shape[:axis], half, 2, *data.shape[axis + 1 :]))
    gates = len(range(channels.start, min(channels.stop, half)))
    for which, own in enumerate(np.split(out, [gates], axis)):
        start = max(channels.start - which * half, 0)
        sides = slice(start, start + own.shape[axis]), slice(which, which + 1)
        yield from pieces_of(np.expand_dims(own, axis + 1), pairs, (*window[:axis], *sides, *window[axis + 1 :]))


def copy(pieces: list[Piece]) -> int:
    """Returns the bytes copied. Neighbours that have the same rows share one read."""
    latest, values = None, np.empty(0)
    for out, rows, window in pieces:
        if not isinstance(rows, Tensor):
            latest, values = None, rows
        elif out.nbytes == rows.nbytes and out.flags.c_contiguous:
            rows.read_into(out)
            continue
        elif rows != latest:
            latest, values = rows, rows.read()
        raw = f"u{out.itemsize}"  # NumPy copies its own dtypes fastest.
        index: Any = ..., *window
        np.copyto(out.view(raw), values.view(raw)[index])
    return sum(piece.out.nbytes for piece in pieces)


def _at(data: Stored, index: int | slice) -> Stored:
    return data.at(index) if isinstance(data, Tensor) else data[index]


def _tasks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Gathers small pieces, and puts those with the same rows together, such as several devices' columns."""
    by_rows: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        by_rows.setdefault(piece.rows if isinstance(piece.rows, Tensor) else id(piece.rows), []).append(piece)
    task, nbytes = [], 0
    for alike in by_rows.values():
        task += alike
        if (nbytes := nbytes + alike[0].rows.nbytes) >= PIECE_BYTES:
            yield task
            task, nbytes = [], 0
    if task:
        yield task
