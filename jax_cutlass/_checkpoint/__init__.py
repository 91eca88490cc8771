"""`load_checkpoint`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._checkpoint.config import Config
from jax_cutlass._checkpoint.experts import gate_half_first
from jax_cutlass._checkpoint.files import find_tensors
from jax_cutlass._checkpoint.formats import check_layer, read_layer
from jax_cutlass._checkpoint.layers import find_layers, module_of
from jax_cutlass._checkpoint.rotations import Rotations
from jax_cutlass._checkpoint.safetensors import Tensor
from jax_cutlass._checkpoint.settings import method_of
from jax_cutlass._formats import Matrix


class Checkpoint(Mapping[str, Matrix]):
    """Reads a tensor each time that it is looked up, and keeps none."""

    def __init__(self, folder: Path) -> None:
        tensors, unlisted = find_tensors(folder)
        modules = {name.rpartition(".")[0] for name in tensors}
        config = Config(folder, modules)
        self._folder, self._rotations = folder, Rotations(config, modules)
        self._tensors = dict(tensors)
        self._quantized = {layer.name: layer for layer in find_layers(tensors, unlisted, config)}
        for layer in self._quantized.values():
            for role in check_layer(layer):
                self._tensors.pop(layer.parts[role].name, None)
            self._tensors[layer.name] = layer.codes
        self._names = sorted(self._tensors)
        self._is_gpt_oss = method_of(config.quantization) == "mxfp4"

    def __getitem__(self, name: str) -> Matrix:
        tensor, layer = self._tensors[name], self._quantized.get(name)
        if layer or len(tensor.shape) >= 2:
            self._rotations.check(tensor, module_of(name), quantized=layer is not None)
        # A copy in flight holds its host buffer, so a loop that ran ahead would hold many tensors at once.
        matrix: Matrix = jax.block_until_ready(read_layer(layer) if layer else self._read_plain(tensor))
        return matrix

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<checkpoint of {len(self)} tensors in {self._folder}>"

    def _read_plain(self, tensor: Tensor) -> jax.Array:
        stored, weight = tensor.read(), tensor.name.removesuffix("_bias")
        if self._is_gpt_oss and stored.ndim and weight.endswith("gate_up_proj") and weight in self._quantized:
            stored = gate_half_first(stored)
        return jnp.asarray(_narrowed(tensor, stored))


def _narrowed(tensor: Tensor, stored: np.ndarray) -> np.ndarray:
    """In the dtype that JAX will give it. JAX itself would wrap what does not fit, or make it infinite."""
    with np.errstate(over="ignore"):
        narrow = stored.astype(jax.dtypes.canonicalize_dtype(stored.dtype), copy=False)
    if narrow.dtype != stored.dtype:
        lost = narrow != stored if tensor.is_integer else np.isinf(narrow) & np.isfinite(stored)
        if lost.any():
            raise tensor.error(
                f"holds {stored[lost][0]}, which does not fit {narrow.dtype}: look it up under jax.enable_x64(True)"
            )
    return narrow


def load_checkpoint(path: str | os.PathLike[str]) -> Mapping[str, Matrix]:
    """Opens a local Hugging Face folder of safetensors files: plain, GPTQ, AWQ, compressed-tensors or blockwise FP8.

    It checks every header at once, and reads a tensor when it is looked up. Each linear layer comes under
    `"<layer>.weight"` as `[n, k]`: an array, an `Int4Array` or an `Fp8Array`, with the stored numbers. A layer in any
    other format is listed, and raises `ValueError` when it is looked up.
    """
    folder = Path(path).absolute()  # The working directory may change before a lookup.
    if folder.is_file():
        raise FileNotFoundError(
            f"path must be a local folder, got the file {str(path)!r}: pass its folder, {str(folder.parent)!r}."
        )
    if not folder.is_dir():
        raise FileNotFoundError(f"path must be a local folder, got {str(path)!r}: download the model first.")
    return Checkpoint(folder)
