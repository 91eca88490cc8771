"""Reads and writes protocol buffers by field number. JAX hands compiler passes one, but ships no schema for it."""

import collections
from collections.abc import Iterable
from typing import Any

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


class Message:
    """A field that is not changed is written back as it was read, whatever it means."""

    def __init__(self, data: bytes = b"") -> None:
        self._fields: dict[tuple[int, int], list[Any]] = collections.defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _read_varint(data, at)
            kind = key & 7
            value: Any
            value, at = (_FIXED_BYTES[kind], at) if kind in _FIXED_BYTES else _read_varint(data, at)
            if kind != _VARINT:
                value, at = data[at : at + value], at + value
            self._fields[key >> 3, kind].append(value)

    def __bytes__(self) -> bytes:
        pieces = []
        for (number, kind), values in self._fields.items():
            for value in values:
                length = _varint(len(value)) if kind == _DELIMITED else b""
                pieces += [_varint(number << 3 | kind), length, _varint(value) if kind == _VARINT else value]
        return b"".join(pieces)

    def integer(self, number: int) -> int:
        return (self._fields[number, _VARINT] or [0])[-1]

    def integers(self, number: int) -> list[int]:
        packed, at, values = b"".join(self.strings(number)), 0, []
        while at < len(packed):
            value, at = _read_varint(packed, at)
            values.append(value)
        return values

    def strings(self, number: int) -> list[bytes]:
        """Nested messages are strings too."""
        return self._fields[number, _DELIMITED]

    def string(self, number: int) -> bytes:
        return (self.strings(number) or [b""])[-1]

    def set_integer(self, number: int, value: int) -> None:
        self._fields[number, _VARINT] = [value]

    def set_integers(self, number: int, values: Iterable[int]) -> None:
        self.set_strings(number, [b"".join(map(_varint, values))])

    def set_strings(self, number: int, values: Iterable[bytes]) -> None:
        self._fields[number, _DELIMITED] = list(values)
