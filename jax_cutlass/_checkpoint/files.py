"""Finds and reads the tensors in a folder's safetensors files. The safetensors package cannot give NumPy an FP8 one."""

import dataclasses
import json
import math
from pathlib import Path, PureWindowsPath
from typing import Any

import jax.numpy as jnp
import numpy as np

_DTYPES = {
    "BOOL": np.bool_,
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.file}: tensor {self.name} {cause}.")

    def read(self) -> np.ndarray:
        size = math.prod(self.shape) * self.dtype.itemsize
        data = np.fromfile(self.file, np.uint8, size, offset=self.offset)
        if len(data) < size:
            raise self.error("is cut short: the file has changed since it was opened")
        return data.view(self.dtype).reshape(self.shape)


def read_json(file: Path, text: bytes | None = None) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes() if text is None else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: its JSON is damaged ({error}). Download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file}: its JSON must be an object, got {type(content).__name__}.")
    return content


def find_tensors(folder: Path) -> dict[str, Tensor]:
    """Those that the folder's index lists or, with no index, those of all its files."""
    indices = sorted(folder.glob("*.safetensors.index.json"), key=lambda file: not file.name.startswith("model."))
    if indices:
        return _indexed_tensors(indices[0])
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise FileNotFoundError(
            f"{folder} has no .safetensors file. Pickles, such as .bin and .pt files, are never loaded: convert them."
        )
    tensors: dict[str, Tensor] = {}
    for file in files:
        if "-of-" in file.name and not _all_shards(file):
            raise FileNotFoundError(f"{file}: other shards of its series are missing from {folder}. Download them.")
        for name, tensor in _read_header(file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise tensor.error(f"is also in {tensors[name].file.name}: remove one of the files")
    return tensors


def _all_shards(file: Path) -> bool:
    count = file.stem.rpartition("-of-")[2]
    return not count.isdecimal() or len(list(file.parent.glob(f"*-of-{count}.safetensors"))) >= int(count)


def _indexed_tensors(index: Path) -> dict[str, Tensor]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(f"{index}: it has no weight_map, so it is no index of shards.")
    headers, tensors = {}, {}
    for name, place in places.items():
        # The name is checked, and not where it leads, because the hub's cache fills a folder with links.
        parts = PureWindowsPath(place) if isinstance(place, str) else None  # It knows both separators, and drives.
        if parts is None or parts.anchor or ".." in parts.parts or parts.suffix != ".safetensors":
            raise ValueError(f"{index}: tensor {name} must be in a .safetensors file inside the folder, not {place!r}.")
        file = index.parent / place
        if place not in headers:
            if not file.is_file():
                raise FileNotFoundError(f"{file}: this shard is missing, and holds tensor {name}. Download it.")
            headers[place] = _read_header(file)
        if name not in headers[place]:
            raise ValueError(f"{file}: tensor {name} is not there, though {index.name} says so.")
        tensors[name] = headers[place][name]
    return tensors


def _read_header(file: Path) -> dict[str, Tensor]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError(f"{file}: it is truncated, or is a Git LFS pointer and no safetensors file. Download it.")
        header = read_json(file, stream.read(length))
    header.pop("__metadata__", None)
    return {name: _tensor(file, name, entry, 8 + length, size) for name, entry in header.items()}


def _tensor(file: Path, name: str, entry: Any, data_start: int, file_size: int) -> Tensor:
    where = f"{file}: tensor {name}"
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if all(
            isinstance(number, int) and number >= 0 for number in (*shape, begin)
        ):
            if kind not in _DTYPES:
                raise ValueError(f"{where} has the dtype {kind}, which cannot be read.")
            tensor = Tensor(file, name, np.dtype(_DTYPES[kind]), tuple(shape), data_start + begin)  # type: ignore[call-overload]
        case _:
            raise ValueError(f"{where} has a damaged header entry. Download the file again.")
    if end - begin != math.prod(shape) * tensor.dtype.itemsize:
        raise tensor.error(f"has {end - begin} bytes, which does not fit {kind} of shape {tensor.shape}")
    if data_start + end > file_size:
        raise tensor.error("ends after the file does: the file is truncated, so download it again")
    return tensor
