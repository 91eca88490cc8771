"""Finds the tensors in a folder's safetensors files, and reads its JSON files."""

import json
import os
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_cutlass._checkpoint.folder.safetensors import Tensor, read_header

MAX_INDEX_BYTES = 256_000_000


def read_json(file: Path, max_bytes: int) -> dict[str, Any]:
    if (size := file.stat().st_size) > max_bytes:
        raise ValueError(f"{file}: it has {size:,} bytes, and the limit for such a file is {max_bytes:,}.")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: its JSON is damaged ({error}). Correct it, or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file}: its JSON must be an object, got {type(content).__name__}.")
    return content


def find_tensors(folder: Path) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Those that the folder's index lists or, with no index, those of all its files. Then those that it leaves out."""
    if indices := _files(folder, "*.safetensors.index.json"):
        return _indexed_tensors(min(indices, key=lambda file: not file.name.startswith("model.")))
    files = _files(folder, "*.safetensors")
    if not files:
        raise FileNotFoundError(
            f"{folder} has no .safetensors file. Pickles, such as .bin and .pt files, are never loaded: convert them."
        )
    series = Counter(map(_shard_count, files))
    tensors: dict[str, Tensor] = {}
    for file in files:
        if series[_shard_count(file)] < _shard_count(file):
            raise FileNotFoundError(f"{file}: other shards of its series are missing from {folder}. Download them.")
        for name, tensor in read_header(file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise tensor.error(f"is also in {tensors[name].file.name}: remove one of the files")
    return tensors, []


def _files(folder: Path, pattern: str) -> list[Path]:
    # A Mac keeps a file's attributes in "._<name>", on disks and in archives that have no place for them.
    files = sorted(file for file in folder.glob(pattern) if not file.name.startswith("._"))
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file}: it is a broken link, or is not a file. Download it again, or remove it.")
    return files


def _shard_count(file: Path) -> int:
    _, marker, count = file.stem.rpartition("-of-")
    return int(count) if marker and count.isdecimal() else 1


def _indexed_tensors(index: Path) -> tuple[dict[str, Tensor], list[Tensor]]:
    places = read_json(index, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index}: it has no weight_map, so it is no index of shards.")
    headers: dict[Path, dict[str, Tensor]] = {}
    shards: dict[str, tuple[Path, dict[str, Tensor]]] = {}  # One file may be spelled in many ways.
    tensors = {}
    for name, place in places.items():
        if not isinstance(place, str) or place not in shards:
            if (file := _shard(index, name, place)) not in headers:
                headers[file] = read_header(file)
            shards[place] = file, headers[file]
        file, header = shards[place]
        if name not in header:
            raise ValueError(f"{file}: tensor {name} is not there, though {index.name} says so.")
        tensors[name] = header[name]
    return tensors, [tensor for header in headers.values() for name, tensor in header.items() if name not in tensors]


def _shard(index: Path, name: str, place: Any) -> Path:
    # The name is checked, and not where it leads, because the hub's cache fills a folder with links.
    parts = PureWindowsPath(place) if isinstance(place, str) else None  # It knows both separators, and drives.
    if parts is None or parts.anchor or ".." in parts.parts or parts.suffix != ".safetensors":
        raise ValueError(f"{index}: tensor {name} must be in a .safetensors file inside the folder, not {place!r}.")
    file = index.parent / place
    if not os.path.isfile(file):  # Unlike Path.is_file, it takes a name that is too long.
        raise FileNotFoundError(f"{file}: this shard is missing, and holds tensor {name}. Download it.")
    return file
