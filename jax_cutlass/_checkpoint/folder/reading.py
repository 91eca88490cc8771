"""Reads bytes and JSON from files that another program may rewrite, truncate or remove at any time.

No file is memory-mapped, because touching a mapped page that has been truncated away kills the process.
"""

import contextlib
import io
import json
import os
import threading
import time
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

MAX_JSON_VALUES = 4_000_000
"""A parsed value takes some hundreds of bytes however short its text is, so a limit on bytes does not bound memory."""

_SECOND, _CLOCK_TICK = 10**9, 11 * 10**6


class Stamp(NamedTuple):
    """Identifies one version of a file. The change time moves even if a writer restores the modification time."""

    size: int
    inode: int
    modified: int
    changed: int

    @classmethod
    def of(cls, stream: io.IOBase) -> "Stamp":
        status = os.fstat(stream.fileno())
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    def settle(self) -> None:
        """Waits out the clock tick in which the file was written, since a second write in it would keep the stamp."""
        tick = _CLOCK_TICK if self.changed % _SECOND else 2 * _SECOND  # Some file systems count whole seconds.
        if 0 <= (age := time.time_ns() - self.changed) < tick:
            time.sleep((tick - age) / _SECOND)


class _Open(NamedTuple):
    file: Path
    stamp: Stamp
    stream: io.FileIO

    def close(self) -> None:
        with self.stream:
            if Stamp.of(self.stream) != self.stamp:
                raise changed(self.file)


class OpenFiles:
    """The context in which tensors are read. Leaving it raises if any file changed before its last byte was read.

    Each thread keeps its latest file open, because opening a file takes longer than reading a small tensor.
    """

    def __init__(self) -> None:
        self._by_thread: dict[int, _Open] = {}

    def __enter__(self) -> Self:
        self._token = OPEN_FILES.set(self)
        return self

    def __exit__(self, *_: Any) -> None:
        OPEN_FILES.reset(self._token)
        with contextlib.ExitStack() as stack:
            for held in self._by_thread.values():
                stack.callback(held.close)

    def read_into(self, out: np.ndarray, file: Path, stamp: Stamp, position: int) -> None:
        """Fills the contiguous array `out` with the file's bytes from `position` on."""
        stream, rest = self._stream(file, stamp), out.reshape(-1).view(np.uint8).data
        stream.seek(position)
        while rest:
            if not (count := stream.readinto(rest)):
                raise changed(file)
            rest = rest[count:]

    def _stream(self, file: Path, stamp: Stamp) -> io.FileIO:
        thread = threading.get_ident()
        if held := self._by_thread.get(thread):
            if held.file is file:
                return held.stream
            self._by_thread.pop(thread).close()
        try:
            held = self._by_thread[thread] = _Open(file, stamp, io.FileIO(file))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise changed(file) from None
        if Stamp.of(held.stream) != stamp:
            self._by_thread.pop(thread).close()
        return held.stream


OPEN_FILES: ContextVar[OpenFiles] = ContextVar("open_files")


def changed(file: Path) -> ValueError:
    return ValueError(f"{file}: the file has changed since it was opened. Open the folder again.")


def check_is_file(file: Path) -> None:
    if not file.is_file():
        raise FileNotFoundError(f"{file}: it is a broken link, or is not a file. Download it again, or remove it.")


def check_json_size(file: Path, text: bytes) -> None:
    """Counts the values without parsing them. Each but the first follows a comma or an opening bracket."""
    if len(text) > MAX_JSON_VALUES and (count := sum(map(text.count, (b",", b"[", b"{")))) > MAX_JSON_VALUES:
        raise ValueError(f"{file}: its JSON has about {count:,} values, and the limit is {MAX_JSON_VALUES:,}.")


def read_json(file: Path, max_bytes: int) -> dict[str, Any]:
    check_is_file(file)
    if (size := file.stat().st_size) > max_bytes:
        raise ValueError(f"{file}: it has {size:,} bytes, and the limit for such a file is {max_bytes:,}.")
    check_json_size(file, text := file.read_bytes())
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: its JSON is damaged ({error}). Correct it, or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file}: its JSON must be an object, got {type(content).__name__}.")
    return content
