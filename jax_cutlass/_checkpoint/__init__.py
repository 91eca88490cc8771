"""`load_checkpoint`."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_cutlass._checkpoint.config import read_scheme
from jax_cutlass._checkpoint.files import find_tensors
from jax_cutlass._checkpoint.layers import find_layers
from jax_cutlass._formats import Matrix


class Checkpoint(Mapping[str, Matrix]):
    """Reads a tensor each time that it is looked up, and keeps none."""

    def __init__(self, folder: Path, readers: dict[str, Callable[[], Matrix]]) -> None:
        self._folder, self._readers = folder, readers

    def __getitem__(self, name: str) -> Matrix:
        # A copy in flight holds its host buffer, so a loop that ran ahead would hold many tensors at once.
        matrix: Matrix = jax.block_until_ready(self._readers[name]())
        return matrix

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"<checkpoint of {len(self)} tensors in {self._folder}>"


def load_checkpoint(path: str | os.PathLike[str]) -> Mapping[str, Matrix]:
    """Opens a local Hugging Face folder of safetensors files: plain, GPTQ, AWQ, compressed-tensors or blockwise FP8.

    It checks every header at once, and reads a tensor when it is looked up. Each linear layer comes under
    `"<layer>.weight"` as `[n, k]`: an array, an `Int4Array` or an `Fp8Array`, with the stored numbers.
    """
    folder = Path(path)
    if not folder.is_dir():
        raise FileNotFoundError(f"path must be a local folder, got {str(folder)!r}: download the model first.")
    tensors = find_tensors(folder)
    readers: dict[str, Callable[[], Matrix]] = {}
    for layer in find_layers(tensors, read_scheme(folder)):
        readers[f"{layer.name}.weight"] = layer.read
        for part in layer.parts:
            del tensors[part]
    for name, tensor in tensors.items():
        readers[name] = lambda tensor=tensor: jnp.asarray(tensor.read())  # type: ignore[misc]
    return Checkpoint(folder, dict(sorted(readers.items())))
