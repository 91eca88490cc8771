"""Opens a Hugging Face folder as a mapping of arrays. The subpackages do the work, and this module joins them."""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.files import find_tensors
from jax_cutlass._checkpoint.folder.layers import NoKernel, find_layers, module_of
from jax_cutlass._checkpoint.folder.nearest import nearest
from jax_cutlass._checkpoint.folder.neighbours import Neighbours
from jax_cutlass._checkpoint.folder.reading import OpenFiles
from jax_cutlass._checkpoint.folder.rotations import Rotations
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.models import gpt_oss
from jax_cutlass._checkpoint.models.block import read_block
from jax_cutlass._checkpoint.models.experts import has_k_first
from jax_cutlass._checkpoint.schemes import check_layer, decoders, reader_of
from jax_cutlass._checkpoint.schemes.interleaved import deinterleaved, one_half
from jax_cutlass._checkpoint.transfer.compressed import read_compressed
from jax_cutlass._checkpoint.transfer.matrices import read_matrices
from jax_cutlass._checkpoint.transfer.plain import narrowed, read_plain
from jax_cutlass._checkpoint.transfer.shares import as_sharding
from jax_cutlass._checkpoint.transfer.sources import Layout, Part, Source
from jax_cutlass._core import arguments as check
from jax_cutlass._formats import Matrix

_ARRANGED_ON_HOST = 1 << 16
"""Matrices with fewer elements are not worth a compiled program."""


class Checkpoint(Mapping[str, Matrix]):
    """A read-only mapping from the names of a folder's tensors to arrays, which `load_checkpoint` returns.

    `checkpoint[name]` reads one tensor onto the default device, or under `jax.set_mesh` onto each of the mesh's. The
    mapping keeps no tensor, so every lookup reads the files again. A linear layer is under `"<layer>.weight"` as
    `[n, k]`. If it is quantized, it comes as one `Int4Array`, `Fp8Array` or `Fp4Array` that holds its stored codes,
    scales and zero points.

    A lookup raises `ValueError` if the layer's format has no kernel, if a tensor or a setting that could change its
    values is not understood, or if its file has changed since the folder was opened. A name that is not in the folder
    raises a `KeyError` that gives the nearest one.
    """

    def __init__(self, folder: Path) -> None:
        tensors, unlisted = find_tensors(folder)
        modules = {name.rpartition(".")[0] for name in tensors}
        self._folder, self._config = folder, Config(folder, modules)
        self._rotations = Rotations(self._config, modules)
        self._tensors = dict(tensors)
        self._quantized = {layer.name: layer for layer in find_layers(tensors, unlisted, self._config)}
        self._neighbours = Neighbours(self._quantized.values(), {one.name: one for one in unlisted} | tensors)
        self._in_files = tensors
        with OpenFiles():
            for layer in self._quantized.values():
                for role in check_layer(layer):
                    self._tensors.pop(layer.parts[role].name, None)
                self._tensors[layer.name] = layer.codes
        self._names = sorted(self._tensors)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The folder's config.json, or an empty dict if it has none. Changing it does not change what is read."""
        return copy.deepcopy(self._config.model)

    def read(
        self,
        names: str | Sequence[str],
        *,
        transpose: bool = False,
        sharding: NamedSharding | PartitionSpec | None = None,
        dequantize: bool = False,
        compress: bool = False,
    ) -> Matrix:
        """Reads one tensor, or stacks several along a new first axis, such as a layer's experts.

        Args:
            names: One name, or a sequence of the names of tensors of one shape.
            transpose: Swaps the result's last two axes, so that a linear layer is `[k, n]`.
            sharding: Places the result on a mesh. It names the result's axes, after stacking and transposing. Each
                process reads only the rows that its own devices hold.
            dequantize: Gives quantized layers in bfloat16, including those whose format has no kernel.
            compress: Gives bfloat16 linear layers as a `CompressedArray`, and never holds more than 1 GiB of them, or
                one tensor, in 16 bits. Quantized layers stay as they are, and any other tensor raises `ValueError`.
                Every process of the mesh must make the call.
        """
        transpose, dequantize = check.flag("transpose", transpose), check.flag("dequantize", dequantize)
        return self._read(names, transpose, sharding, dequantize, compress=check.flag("compress", compress))

    def read_block(
        self,
        layer: int,
        *,
        sharding: NamedSharding | PartitionSpec | None = None,
        dtype: DTypeLike | None = None,
        compress: bool = False,
    ) -> dict[str, Any]:
        """Reads the keyword arguments of one layer's `moe_block`, as in `jc.moe_block(x, **block, residual=x)`.

        They are the norm before the MoE module, its router, its experts and any shared expert. The dict is a `Block`,
        a pytree whose leaves are its arrays, so it can be an argument of a jitted function. Quantized weights stay so,
        unless no kernel takes their format: they then come in bfloat16, as do the block's other float experts.

        It raises `ValueError` for a model that is not known, a dense or hash-routed layer, and a setting or a tensor
        that could change the result but is not understood.

        Args:
            layer: The layer's index.
            sharding: Places the block on a mesh. It names the axes `(experts, hidden, inner)`, and each weight takes
                the names of those that it has. The norm and the router are replicated.
            dtype: That of `x`, to which experts that are not quantized are cast. By default they come as stored.
            compress: Gives the experts that are not quantized, the shared one too, as `CompressedArray`s. They must
                be stored in bfloat16, or `dtype` must be that.
        """
        layer, compress = check.count("layer", layer), check.flag("compress", compress)
        with jax.core.eval_context():
            return read_block(self, self._config, layer, as_sharding(sharding), dtype, compress)

    def _read(
        self,
        names: Any,
        transpose: bool,
        sharding: Any,
        dequantize: bool,
        linear: bool = False,
        half: int | None = None,
        compress: bool = False,
        rounds: bool = False,
    ) -> Matrix:
        """A `linear` layer is `[n, k]` before `transpose`, however it is stored. `half` takes half of its channels.

        If it `rounds`, it compresses floats of any dtype.
        """
        stacked, listed = not isinstance(names, str), _listed(names)
        label = f"{listed[0]} and {len(listed) - 1} more" if len(listed) > 1 else listed[0]
        with OpenFiles(), jax.core.eval_context():  # Inside jit too, the result is a constant.
            stored = [self._stored(name, dequantize, linear) for name in listed]
            _check_alike(listed, stored, "shape", lambda one: one.shape)
            shape, placed = stored[0].shape, as_sharding(sharding)
            if transpose and stacked + len(shape) < 2:
                raise ValueError(f"transpose needs two axes, and {label} has shape {shape}.")
            plain = [one for one in stored if not isinstance(one, Source)]
            if self._quantized.keys().isdisjoint(listed):
                _check_alike(listed, stored, "dtype", lambda one: _unquantized_dtype(one).name)
                dtype = _unquantized_dtype(stored[0])
                # Devices that split the rows between them share each read if they are filled together, in batches.
                splits_rows = placed is not None and any(placed.spec[stacked + 1 :])
                large = len(shape) >= 2 and shape[-2] * shape[-1] >= _ARRANGED_ON_HOST
                if compress:
                    _check_compressible(label, shape, dtype, rounds)
                    dtype = decoders.DEQUANTIZED
                elif len(plain) == len(stored) and half is None and not (large and (transpose or splits_rows)):
                    return read_plain(label, plain, stacked, transpose, placed)
            else:
                dtype = decoders.DEQUANTIZED
                remedy = " Read them with dequantize=True, or read them apart and see whether jc.stack joins them."
                _check_alike(listed, stored, "format", _format, remedy, NoKernel)
                if not linear:
                    _check_alike(listed, listed, "order of axes", self._axes, " Read them apart.")
            sources = [_as_source(one, dtype) for one in stored]
            if half is not None:
                sources = [one_half(source, half, label) for source in sources]
            is_float = sources[0].decoder.gives == decoders.FLOATS
            return (read_compressed if compress and is_float else read_matrices)(
                label, sources, stacked, transpose, placed
            )

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape that `checkpoint[name]` would have, without reading the tensor."""
        if not isinstance(name, str):
            raise TypeError(f"name must be one string, got {name!r:.80}.")
        if layer := self._quantized.get(name):
            with OpenFiles():
                return reader_of(layer).shape()
        shape = self._tensor(name).shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._is_turned(name) else shape

    def __getitem__(self, name: str) -> Matrix:
        if not isinstance(name, str):
            raise KeyError(name)
        return self.read(name)

    def get(self, name: str, default: Any = None) -> Any:
        """Returns `checkpoint[name]`, or `default` if there is no such tensor."""
        return self[name] if name in self else default  # noqa: SIM401  (A KeyError would search for the nearest name.)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<checkpoint of {len(self)} tensors in {self._folder}>"

    @functools.cached_property
    def _own_names(self) -> list[str]:
        """The names that are no part of a quantized weight. The mapping also lists some parts, such as zeros of FP8."""
        parts = {part.name for layer in self._quantized.values() for part in layer.parts.values()}
        return [name for name in self._names if name in self._quantized or name not in parts]

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise KeyError(f"{name!r:.300} is not in {self._folder}.{nearest(name, self._names)}")
        return self._tensors[name]

    def _stored(self, name: str, dequantize: bool, linear: bool) -> Source | Tensor | np.ndarray:
        """Checks a tensor, and says how to read it."""
        tensor, layer = self._tensor(name), self._quantized.get(name)
        if layer or len(tensor.shape) >= 2:
            self._rotations.check(tensor, module_of(name), quantized=layer is not None)
        interleaved = bool(tensor.shape) and gpt_oss.is_interleaved(self._config, name)
        if layer:
            reader = reader_of(layer)
            layer.check_settings()
            self._neighbours.check(layer, reader.shape()[-1])
            source = reader.source(dequantize)
        else:
            plain, turned = narrowed(tensor), self._is_turned(name) or (linear and self._axes(name) == "[k, n]")
            if interleaved and name.endswith("bias"):
                return gpt_oss.gate_half_first(plain.read() if isinstance(plain, Tensor) else plain)
            if len(tensor.shape) < 2 or not (interleaved or turned):
                return plain
            codes = Part(plain, Layout(transposed=turned))
            shape = (*plain.shape[:-2], *plain.shape[:-3:-1]) if turned else plain.shape
            source = Source(shape, decoders.Plain(plain.dtype), {"codes": codes})
        return deinterleaved(source, tensor, layer) if interleaved else source

    def _is_turned(self, name: str) -> bool:
        """Says whether an unquantized tensor is transposed on loading. gpt-oss's experts come alike in every format."""
        return gpt_oss.is_gpt_oss(self._config) and has_k_first(name, self._in_files, self._config)

    def _axes(self, name: str) -> str:
        as_stored = name not in self._quantized and not self._is_turned(name)
        return "[k, n]" if as_stored and has_k_first(name, self._in_files, self._config) else "[n, k]"


def _unquantized_dtype(stored: Source | Tensor | np.ndarray) -> np.dtype:
    return stored.parts["codes"].data.dtype if isinstance(stored, Source) else stored.dtype


def _check_compressible(label: str, shape: tuple[int, ...], dtype: np.dtype, rounds: bool) -> None:
    if len(shape) < 2 or not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"only matrices of floats can be compressed, and {label} is {dtype}{list(shape)}: read it plain."
        )
    if dtype != jnp.bfloat16 and not rounds:
        raise ValueError(
            f"only bfloat16 can be compressed exactly, and {label} is {dtype}. If it may be rounded, give read_block "
            "dtype=jnp.bfloat16, or read it plain and call jc.compress(w.astype(jnp.bfloat16))."
        )


def _as_source(stored: Source | Tensor | np.ndarray, dtype: np.dtype) -> Source:
    """Unquantized tensors are converted to `dtype`, which is that of whatever they are stacked with."""
    if not isinstance(stored, Source):
        return Source(stored.shape, decoders.Plain(dtype), {"codes": Part(stored)})
    return stored._replace(decoder=decoders.Plain(dtype)) if isinstance(stored.decoder, decoders.Plain) else stored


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
    names: list[str],
    stored: Sequence[Any],
    what: str,
    of: Callable[[Any], object],
    remedy: str = "",
    kind: type[ValueError] = ValueError,
) -> None:
    for name, other in zip(names, stored, strict=True):
        if of(other) != of(stored[0]):
            raise kind(
                f"tensors that are stacked must have one {what}, but {names[0]} has {of(stored[0])} and {name} has "
                f"{of(other)}.{remedy}"
            )


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a local Hugging Face folder of safetensors files: plain, or in INT4, FP8, MXFP4 or NVFP4.

    It checks every header at once, and returns a `Checkpoint`: a mapping that reads a tensor when it is looked up.
    Each linear layer comes under `"<layer>.weight"` as `[n, k]`: an array, or a quantized one with the stored numbers.
    A damaged file raises here. A layer that cannot be read rightly is listed, and raises `ValueError` on lookup.
    """
    folder = Path(path).absolute()  # The working directory may change before a lookup.
    if folder.is_file():
        raise FileNotFoundError(
            f"path must be a local folder, got the file {str(path)!r}: pass its folder, {str(folder.parent)!r}."
        )
    if not folder.is_dir():
        raise FileNotFoundError(f"path must be a local folder, got {str(path)!r}: download the model first.")
    return Checkpoint(folder)
