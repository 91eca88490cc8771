"""Reads a safetensors file, and holds it to that format's rules. The safetensors package cannot give NumPy FP8."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cutlass._checkpoint.folder.reading import OPEN_FILES, Stamp, changed, check_json_size

_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "C64": "<c8",
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_DTYPES = {kind: np.dtype(dtype) for kind, dtype in _TYPES.items()}
STORED_DTYPES = frozenset(_DTYPES.values())
_NAMES = {kind: dtype.name for kind, dtype in _DTYPES.items()}
_BITS = {kind: 8 * dtype.itemsize for kind, dtype in _DTYPES.items()} | {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.
_MAX_RANK, _MAX_ELEMENTS = 64, 2**56  # NumPy can describe no larger array, even an empty one.


class Tensor(NamedTuple):
    """A tensor that is still in its file. It can be read only inside `OpenFiles`."""

    file: Path
    name: str
    kind: str
    """The format's name for the dtype, such as "BF16"."""
    shape: tuple[int, ...]
    begin: int
    end: int
    stamp: Stamp
    """The version of the file whose header placed the tensor."""

    @property
    def dtype(self) -> np.dtype:
        if self.kind not in _DTYPES:
            raise self.error(f"has the dtype {self.kind}, which cannot be read")
        return _DTYPES[self.kind]

    @property
    def bits(self) -> int:
        return _BITS[self.kind]

    @property
    def is_integer(self) -> bool:
        return self.kind[0] in "IU"

    @property
    def is_float(self) -> bool:
        return "F" in self.kind

    @property
    def nbytes(self) -> int:
        return self.end - self.begin

    @property
    def is_empty(self) -> bool:
        return self.begin == self.end

    @property
    def type(self) -> str:
        return f"{_NAMES.get(self.kind, self.kind)}{list(self.shape)}"

    def error(self, cause: str, kind: Any = ValueError) -> ValueError:
        return kind(f"{self.file}: tensor {self.name} {cause}.")

    def view(self, kind: str | None = None, shape: tuple[int, ...] | None = None) -> "Tensor":
        """Gives the same bytes another dtype or shape."""
        return self._replace(kind=kind or self.kind, shape=self.shape if shape is None else shape)

    def reshape(self, shape: tuple[int, ...]) -> "Tensor":
        return self.view(shape=shape)

    def at(self, index: int | slice) -> "Tensor":
        """Indexes the first axis, with a step of 1."""
        rows, size = range(self.shape[0])[index], self.nbytes // max(self.shape[0], 1)
        first, leading = (rows, ()) if isinstance(rows, int) else (rows.start, (len(rows),))
        begin = self.begin + first * size
        end = begin + math.prod(leading) * size
        return Tensor(self.file, self.name, self.kind, (*leading, *self.shape[1:]), begin, end, self.stamp)

    def read(self) -> np.ndarray:
        self.read_into(out := np.empty(self.shape, self.dtype))
        return out

    def read_into(self, out: np.ndarray) -> None:
        OPEN_FILES.get().read_into(out, self.file, self.stamp, self.begin)


def read_header(file: Path) -> dict[str, Tensor]:
    with file.open("rb") as stream:
        stamp = Stamp.of(stream)
        stamp.settle()
        size = stamp.size
        length = int.from_bytes(stream.read(8), "little")
        if length > size - 8:
            raise ValueError(f"{file}: it is truncated, or is a Git LFS pointer and no safetensors file. Download it.")
        if length > MAX_HEADER_BYTES:
            raise _damaged(file, f"its header has {length:,} bytes, and the format allows {MAX_HEADER_BYTES:,}")
        text = stream.read(length)
        if Stamp.of(stream) != stamp:
            raise changed(file)
    check_json_size(file, text)
    try:
        header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header's JSON is damaged ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(file, f"its header must be a JSON object, got {type(header).__name__}")
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise _damaged(file, "its __metadata__ must be an object that holds only strings")
    tensors = {name: _tensor(file, name, entry, 8 + length, stamp) for name, entry in header.items()}
    _check_places(file, list(tensors.values()), 8 + length, size)
    return tensors


def _damaged(file: Path, cause: str) -> ValueError:
    return ValueError(f"{file}: {cause}. Download the file again.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise ValueError(f"the name {Counter(name for name, _ in pairs).most_common(1)[0][0]} is repeated")
    return content


def _tensor(file: Path, name: str, entry: Any, data_start: int, stamp: Stamp) -> Tensor:
    try:
        kind, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        numbers = [*shape, begin, end]
        well_formed = type(kind) is str and type(shape) is list and {*map(type, numbers)} == {int}
    except (KeyError, TypeError, ValueError):
        well_formed = False
    if not well_formed or min(numbers) < 0 or max(numbers) >= 2**64:
        raise _damaged(file, f"tensor {name} has a damaged header entry")
    tensor = Tensor(file, name, kind, tuple(shape), data_start + begin, data_start + end, stamp)
    if kind not in _BITS:
        raise tensor.error(f"has the dtype {kind}, which is not one of the safetensors format's")
    if len(shape) > _MAX_RANK or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise tensor.error("has a shape that no array can have")
    if 8 * (end - begin) != math.prod(shape) * _BITS[kind]:
        raise tensor.error(f"has {end - begin} bytes, which does not fit {kind} of shape {tensor.shape}")
    if tensor.end > stamp.size:
        raise tensor.error("ends after the file does: the file is truncated, so download it again")
    return tensor


def _check_places(file: Path, tensors: list[Tensor], position: int, file_size: int) -> None:
    """The tensors must fill the file exactly. Nothing else shows that its data has been shifted."""
    previous = "the header"
    for tensor in sorted(tensors, key=lambda tensor: (tensor.begin, tensor.end)):
        if tensor.begin != position:
            fault = "overlaps" if tensor.begin < position else "leaves a gap after"
            raise _damaged(file, f"tensor {tensor.name} {fault} {previous}")
        position, previous = tensor.end, tensor.name
    if position != file_size:
        raise _damaged(file, f"it is longer than its header says, by {file_size - position:,} bytes")
