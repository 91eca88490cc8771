"""Copies pieces of stored tensors into host buffers, on several threads."""

import itertools
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm.auto import tqdm

from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.transfer.sources import Part

PIECE_BYTES = 4 << 20
"""About what one thread copies at a time."""
MAPPED_BYTES = 32 << 20
"""What is copied before the files' pages are unmapped. That stops every thread, so it is not done for each piece."""
QUIET_SECONDS, QUIET_BYTES = 2, 64 << 20
_THREADS_PER_SHARE, _MOST_THREADS = 4, 8

Copies = list[Future[int]]


class Piece(NamedTuple):
    out: np.ndarray
    values: np.ndarray


class Copier:
    """Shows its progress once a read has proved to be long."""

    def __init__(self, label: str, nbytes: int, shares: int = 1) -> None:
        threads = min(_THREADS_PER_SHARE * shares, _MOST_THREADS, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(threads, "jax_cutlass read")
        options = {"unit": "B", "unit_scale": True, "leave": False, "delay": QUIET_SECONDS}
        self._bar = tqdm(desc=label, total=nbytes, **options) if nbytes > QUIET_BYTES else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._bar is not None:
            self._bar.close()

    def start(self, pieces: Iterable[Piece]) -> Copies:
        mappings: set[mmap.mmap | None] = set()
        copies, mapped_bytes = [], 0
        for task, nbytes in _tasks(pieces):
            copies.append(self._pool.submit(copy, task))
            mappings.update(_mapping_of(piece.values) for piece in task)
            if (mapped_bytes := mapped_bytes + nbytes) >= MAPPED_BYTES:
                self._pool.submit(_unmap, mappings)
                mappings, mapped_bytes = set(), 0
        self._pool.submit(_unmap, mappings)
        return copies

    def finish(self, copies: Copies) -> None:
        for future in copies:
            nbytes = future.result()
            if self._bar is not None:
                self._bar.update(nbytes)


def view_of(data: Tensor | np.ndarray) -> np.ndarray:
    return data.mapped() if isinstance(data, Tensor) else data


def window_pieces(out: np.ndarray, part: Part, matrix: tuple[int, ...], window: tuple[slice, slice]) -> Iterator[Piece]:
    """For a window on one of a part's matrices. Where that passes its edge, `out` is left as it was."""
    rows, columns = window
    stored = view_of(part.data)[matrix][:, columns]
    start, stop, _ = rows.indices(len(stored))
    for run in (stored[::2], stored[1::2]) if part.interleaved else (stored,):
        values = run[max(start, 0) : max(stop, 0)]
        yield Piece(out[: len(values), : values.shape[1]], values)
        out, start, stop = out[len(values) :], start - len(run), stop - len(run)


def copy(pieces: list[Piece]) -> int:
    """Returns the bytes copied."""
    for out, values in pieces:
        raw = f"u{out.itemsize}"  # NumPy copies its own dtypes fastest.
        np.copyto(out.view(raw), values.view(raw))
    return sum(piece.out.nbytes for piece in pieces)


def _mapping_of(values: Any) -> mmap.mmap | None:
    while isinstance(values, np.ndarray):
        values = values.base
    return values if isinstance(values, mmap.mmap) else None


def _unmap(mappings: set[mmap.mmap | None]) -> None:
    """Pages that have been read count as the process's memory until they are unmapped. They stay in the page cache.

    A thread that is still copying maps its own again.
    """
    for pages in mappings:
        if pages is not None and sys.platform != "win32":
            pages.madvise(mmap.MADV_DONTNEED)


def _tasks(pieces: Iterable[Piece]) -> Iterator[tuple[list[Piece], int]]:
    """Large pieces cut up and small ones gathered, with their bytes."""
    task, nbytes = [], 0
    for piece in itertools.chain.from_iterable(map(_cut, pieces)):
        task.append(piece)
        if (nbytes := nbytes + piece.out.nbytes) >= PIECE_BYTES // 2:
            yield task, nbytes
            task, nbytes = [], 0
    if task:
        yield task, nbytes


def _cut(piece: Piece) -> Iterator[Piece]:
    """Along its first axes."""
    out, values = piece
    if out.nbytes <= PIECE_BYTES:
        yield piece
    elif count := PIECE_BYTES * len(out) // out.nbytes:
        yield from (Piece(out[at : at + count], values[at : at + count]) for at in range(0, len(out), count))
    else:
        yield from (small for row in map(Piece, out, values) for small in _cut(row))
