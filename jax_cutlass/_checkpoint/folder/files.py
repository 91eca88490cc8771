"""Finds the tensors in a folder's safetensors files."""

import os
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_cutlass._checkpoint.folder.reading import check_is_file, read_json
from jax_cutlass._checkpoint.folder.safetensors import Tensor, read_header

MAX_INDEX_BYTES = 128_000_000
_WHOLE = "model.safetensors"


def find_tensors(folder: Path) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Returns the folder's tensors by name, and then those that its shards hold but its index leaves out.

    Saving a model as one file leaves an earlier save's index or shards behind. As in Transformers, that file wins.
    """
    whole = _files(folder, _WHOLE)
    if indices := _files(folder, "*.safetensors.index.json"):
        index = min(indices, key=lambda file: not file.name.startswith("model."))
        places = read_json(index, MAX_INDEX_BYTES).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise ValueError(f"{index}: it has no weight_map, so it is no index of shards.")
        if not whole:
            return _indexed_tensors(index, places)
        own = read_header(whole[0])
        if not any(map(_is_whole, places.values())):
            return own, []
        # Some tools add a file of extra tensors to a model of one file, and list both in an index.
        extra = {name: place for name, place in places.items() if name not in own and not _is_whole(place)}
        others, unlisted = _indexed_tensors(index, extra)
        return others | own, [tensor for tensor in unlisted if tensor.name not in own]
    stale = set(folder.glob("model-*-of-*.safetensors")) if whole else set()
    files = [file for file in _files(folder, "*.safetensors") if file not in stale]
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


def _is_whole(place: Any) -> bool:
    return isinstance(place, str) and place.endswith(_WHOLE) and os.path.normpath(place) == _WHOLE


def _files(folder: Path, pattern: str) -> list[Path]:
    # A Mac keeps a file's attributes in "._<name>", on disks and in archives that have no place for them.
    files = sorted(file for file in folder.iterdir() if file.match(pattern) and not file.name.startswith("._"))
    for file in files:
        check_is_file(file)
    return files


def _shard_count(file: Path) -> int:
    _, marker, count = file.stem.rpartition("-of-")
    return int(count) if marker and count.isdecimal() else 1


def _indexed_tensors(index: Path, places: dict[str, Any]) -> tuple[dict[str, Tensor], list[Tensor]]:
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
