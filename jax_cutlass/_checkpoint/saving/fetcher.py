"""Fetches several arrays at once, since one small copy from a device is mostly waiting."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.saving.draft import Draft
from jax_cutlass._checkpoint.saving.tensors import Entry, stored

_THREADS = 4
_MOST_BYTES = 128 << 20


class Fetcher:
    """Adds arrays to a draft in the order given. Those in flight take at most `max_bytes`, beside the newest."""

    def __init__(self, draft: Draft, max_bytes: int) -> None:
        self.entries: dict[str, Entry] = {}
        self._draft, self._config, self._room = draft, Config(draft.path, ()), min(max_bytes, _MOST_BYTES)
        self._threads = ThreadPoolExecutor(_THREADS)
        self._in_flight: collections.deque[tuple[str, int, Future[tuple[Entry, dict[str, np.ndarray]]]]]
        self._in_flight = collections.deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        try:
            while self._in_flight and not failure:
                self._finish_oldest()
        finally:
            self._threads.shutdown(cancel_futures=True)

    def add(self, name: str, array: Any) -> None:
        self._in_flight.append((name, array.nbytes, self._threads.submit(stored, name, array, self._config)))
        self._room -= array.nbytes
        while self._room < 0:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        name, size, result = self._in_flight.popleft()
        self.entries[name], parts = result.result()
        self._draft.add(parts)
        self._room += size
