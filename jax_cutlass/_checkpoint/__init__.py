"""`load_checkpoint`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.files import find_tensors
from jax_cutlass._checkpoint.folder.layers import find_layers, module_of
from jax_cutlass._checkpoint.folder.rotations import Rotations
from jax_cutlass._checkpoint.folder.safetensors import Tensor, sharing_mappings
from jax_cutlass._checkpoint.models.experts import gate_half_first, is_interleaved
from jax_cutlass._checkpoint.schemes import check_layer, decoders, reader_of
from jax_cutlass._checkpoint.transfer.matrices import read_matrices
from jax_cutlass._checkpoint.transfer.plain import narrowed, read_plain
from jax_cutlass._checkpoint.transfer.shares import as_sharding
from jax_cutlass._checkpoint.transfer.sources import Part, Source
from jax_cutlass._core import arguments as check
from jax_cutlass._formats import Matrix

_TRANSPOSED_ON_HOST = 1 << 16
"""Matrices with fewer elements are not worth a compiled program."""


class Checkpoint(Mapping[str, Matrix]):
    """Reads a tensor each time that it is looked up, and keeps none."""

    def __init__(self, folder: Path) -> None:
        tensors, unlisted = find_tensors(folder)
        modules = {name.rpartition(".")[0] for name in tensors}
        self._folder, self._config = folder, Config(folder, modules)
        self._rotations = Rotations(self._config, modules)
        self._tensors = dict(tensors)
        self._quantized = {layer.name: layer for layer in find_layers(tensors, unlisted, self._config)}
        for layer in self._quantized.values():
            for role in check_layer(layer):
                self._tensors.pop(layer.parts[role].name, None)
            self._tensors[layer.name] = layer.codes
        self._names = sorted(self._tensors)

    def read(
        self,
        names: str | Sequence[str],
        *,
        transpose: bool = False,
        sharding: NamedSharding | PartitionSpec | None = None,
        dequantize: bool = False,
    ) -> Matrix:
        """A tensor, or several that are stacked along a new first axis.

        Args:
            names: One name, or a sequence of the names of tensors of one shape.
            transpose: Swaps the result's last two axes, so that a linear layer is `[k, n]`.
            sharding: On the result's logical axes. Each process reads only what its own devices hold.
            dequantize: Gives quantized layers in bfloat16, those in formats that have no kernel too.
        """
        stacked, listed = not isinstance(names, str), _listed(names)
        transpose, dequantize = check.flag("transpose", transpose), check.flag("dequantize", dequantize)
        label = f"{listed[0]} and {len(listed) - 1} more" if len(listed) > 1 else listed[0]
        with sharing_mappings(), jax.core.eval_context():  # Inside jit too, the result is a constant.
            stored = [self._stored(name, dequantize) for name in listed]
            _check_alike(listed, stored, "shape", lambda one: one.shape)
            shape, options = stored[0].shape, (stacked, transpose, as_sharding(sharding))
            if transpose and stacked + len(shape) < 2:
                raise ValueError(f"transpose needs two axes, and {label} has shape {shape}.")
            plain = [one for one in stored if not isinstance(one, Source)]
            if len(plain) == len(stored):
                _check_alike(listed, plain, "dtype", lambda one: one.dtype.name)
                if not transpose or len(shape) < 2 or shape[-2] * shape[-1] < _TRANSPOSED_ON_HOST:
                    return read_plain(label, plain, *options)
                dtype = plain[0].dtype
            else:
                dtype = decoders.DEQUANTIZED
                remedy = " Read them with dequantize=True, or read them apart and see whether jc.stack joins them."
                _check_alike(listed, stored, "format", _format, remedy)
            sources = [
                one if isinstance(one, Source) else Source(shape, decoders.Plain(dtype), {"codes": Part(one)})
                for one in stored
            ]
            return read_matrices(label, sources, *options)

    def shape(self, name: str) -> tuple[int, ...]:
        """That of `checkpoint[name]`, without reading it."""
        if not isinstance(name, str):
            raise TypeError(f"name must be one string, got {name!r:.80}.")
        layer = self._quantized.get(name)
        return reader_of(layer).shape() if layer else self._tensors[name].shape

    def __getitem__(self, name: str) -> Matrix:
        if not isinstance(name, str):
            raise KeyError(name)
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<checkpoint of {len(self)} tensors in {self._folder}>"

    def _stored(self, name: str, dequantize: bool) -> Source | Tensor | np.ndarray:
        tensor, layer, weight = self._tensors[name], self._quantized.get(name), name.removesuffix("_bias")
        if layer or len(tensor.shape) >= 2:
            self._rotations.check(tensor, module_of(name), quantized=layer is not None)
        if layer:
            return reader_of(layer).source(dequantize)
        plain = narrowed(tensor)
        if tensor.shape and weight in self._quantized and is_interleaved(self._config, weight):
            return gate_half_first(plain.read() if isinstance(plain, Tensor) else plain)
        return plain


def _listed(names: Any) -> list[str]:
    listed = [names] if isinstance(names, str) else names
    if isinstance(listed, Iterator | np.ndarray):
        listed = list(listed)
    if not isinstance(listed, Sequence) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"names must be a string, or a sequence of them in the order to stack, got {names!r:.80}.")
    if not listed:
        raise ValueError("names is empty: there must be at least one tensor to stack.")
    return list(listed)


def _format(stored: Source | Tensor | np.ndarray) -> str:
    if isinstance(stored, Source):
        return stored.decoder.gives
    return decoders.FLOATS if jnp.issubdtype(stored.dtype, jnp.floating) else stored.dtype.name


def _check_alike(
    names: list[str], stored: Sequence[Any], what: str, of: Callable[[Any], object], remedy: str = ""
) -> None:
    for name, other in zip(names, stored, strict=True):
        if of(other) != of(stored[0]):
            raise ValueError(
                f"tensors that are stacked must have one {what}, but {names[0]} has {of(stored[0])} and {name} has "
                f"{of(other)}.{remedy}"
            )


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a local Hugging Face folder of safetensors files: plain, or in INT4, FP8, MXFP4 or NVFP4.

    It checks every header at once, and returns a mapping that reads a tensor when it is looked up. Each linear layer
    comes under `"<layer>.weight"` as `[n, k]`: an array, or a quantized one with the stored numbers. A layer that no
    kernel takes is listed, and raises `ValueError` when it is looked up.

    The mapping's `read(names, *, transpose=False, sharding=None, dequantize=False)` also stacks tensors, puts them
    straight onto a mesh, and gives quantized layers in bfloat16. Its `shape(name)` reads nothing.
    """
    folder = Path(path).absolute()  # The working directory may change before a lookup.
    if folder.is_file():
        raise FileNotFoundError(
            f"path must be a local folder, got the file {str(path)!r}: pass its folder, {str(folder.parent)!r}."
        )
    if not folder.is_dir():
        raise FileNotFoundError(f"path must be a local folder, got {str(path)!r}: download the model first.")
    return Checkpoint(folder)
