"""Writes a folder's files where no tool looks for them, and moves them into place once they are all whole."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

_DRAFT, _CONFIG, _INDEX = "unfinished-save", "config.json", "model.safetensors.index.json"


class Draft:
    """It lies inside the folder, which may be a mount point, or all that the user can write to."""

    def __init__(self, folder: Path, max_shard_bytes: int) -> None:
        self.folder, self.path, self._max_bytes = folder, folder / _DRAFT, max_shard_bytes
        self._pending: dict[str, np.ndarray] = {}
        self._shard_of: dict[str, int] = {}
        self._shards = self._pending_bytes = self._total_bytes = 0
        self._published: list[Path] = []

    def __enter__(self) -> Self:
        self._is_new = not self.folder.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        if held := sorted(path.name for path in self.folder.iterdir()):
            cause = "a save that was killed, or is still running" if _DRAFT in held else held[0]
            raise FileExistsError(f"{self.folder} already holds {cause}: save to a new folder, or empty this one.")
        self.path.mkdir()  # Of two saves that start together, one fails here.
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if failure:
            with contextlib.suppress(OSError):
                for file in reversed(self._published):
                    file.unlink(missing_ok=True)
                if self._is_new:
                    self.folder.rmdir()

    def write_config(self, config: Mapping[str, Any]) -> None:
        if config:
            self._write_json(_CONFIG, config)

    def add(self, parts: Mapping[str, np.ndarray]) -> None:
        """Adds one weight's tensors, which stay in one shard."""
        size = sum(part.nbytes for part in parts.values())
        if self._pending and self._pending_bytes + size > self._max_bytes:
            self._write_shard()
        if taken := parts.keys() & self._shard_of.keys():
            raise ValueError(f"{min(taken)} is both a tensor and a part of a quantized weight: leave the tensor out.")
        self._pending |= parts
        self._shard_of |= dict.fromkeys(parts, self._shards)
        self._pending_bytes += size

    def complete(self) -> None:
        """Gives the shards their names, which depend on their number."""
        self._write_shard()
        count = self._shards
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        if count == 1:
            names = ["model.safetensors"]
        else:
            places = {name: names[shard] for name, shard in self._shard_of.items()}
            self._write_json(_INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": places})
        for shard, name in enumerate(names):
            (self.path / f"{shard}.partial").rename(self.path / name)

    def publish(self) -> None:
        """The shards go last, so the folder lacks one of them until it is whole."""
        for file in sorted(self.path.iterdir(), key=lambda file: file.suffix == ".safetensors"):
            self._published.append(self.folder / file.name)
            file.rename(self._published[-1])

    def _write_shard(self) -> None:
        file = self.path / f"{self._shards}.partial"
        try:
            save_file(self._pending, file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"nothing was saved in {self.folder}, since a shard could not be written: {error}") from error
        file.chmod(self.path.stat().st_mode & 0o666)  # The package ignores the umask, and lets only the owner read.
        self._total_bytes += self._pending_bytes
        self._pending, self._pending_bytes, self._shards = {}, 0, self._shards + 1

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        (self.path / name).write_text(json.dumps(content, indent=2) + "\n")
