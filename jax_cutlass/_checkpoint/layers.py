"""Turns the tensors of a quantized layer into an `Int4Array` or an `Fp8Array`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cutlass._checkpoint.config import Scheme
from jax_cutlass._checkpoint.files import Tensor
from jax_cutlass._formats import Fp8Array, Int4Array, Matrix
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.fp8 import BLOCK, E4M3
from jax_cutlass._formats.int4 import DEPTH

_SCALES = ("weight_scale_inv", "weight_scale")  # Both multiply.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's 8 columns lies


class Layer(NamedTuple):
    name: str
    parts: list[str]
    """The tensors that it is made of."""
    read: Callable[[], Matrix]


class _Parts:
    """A layer's tensors, checked as they are claimed."""

    def __init__(self, tensors: dict[str, Tensor], main: Tensor) -> None:
        self.layer, self.main, self._tensors, self.claimed = main.name.rpartition(".")[0], main, tensors, [main.name]

    def find(self, suffix: str) -> Tensor | None:
        return self._tensors.get(f"{self.layer}.{suffix}")

    def claim(self, suffix: str, shape: tuple[int, ...], kind: Any, reason: str = "") -> Tensor:
        tensor = self.find(suffix)
        if tensor is None:
            raise self.main.error(f"needs {self.layer}.{suffix} beside it, which is missing")
        if tensor.shape != shape or not jnp.issubdtype(tensor.dtype, kind):
            raise tensor.error(
                f"is {tensor.dtype}{list(tensor.shape)}, but must be {kind.__name__}{list(shape)}{reason}"
            )
        self.claimed.append(tensor.name)
        return tensor


def find_layers(tensors: dict[str, Tensor], scheme: Scheme) -> list[Layer]:
    """The quantized layers. It reads headers only, but for the shapes that compressed-tensors stores as data."""
    layers = []
    for parts, kind in _candidates(tensors):
        if scheme.refusal:
            raise parts.main.error(scheme.refusal)
        if kind == "weight" and scheme.layout in ("fp8", "compressed-tensors"):
            read = _fp8(parts)
        elif kind == "weight_packed" and scheme.layout == "compressed-tensors":
            read = _compressed_tensors(parts, scheme)
        elif kind == "qweight" and scheme.layout in ("gptq", "gptq_v2", "awq"):
            read = _gptq_or_awq(parts, scheme)
        else:
            raise parts.main.error(f"does not belong to the format {scheme.layout}, which {scheme.file.name} names")
        layers.append(Layer(parts.layer, parts.claimed, read))
    if scheme.config and not layers:
        first = next((tensor for tensor in tensors.values() if tensor.dtype.kind in "iu"), None)
        if scheme.refusal and first:
            raise first.error(scheme.refusal)
    return layers


def _candidates(tensors: dict[str, Tensor]) -> Iterator[tuple[_Parts, str]]:
    for name, tensor in tensors.items():
        kind = name.rpartition(".")[2]
        packed = kind in ("qweight", "weight_packed", "B") and tensor.dtype.kind in "iu"  # B is Marlin's.
        if packed or (kind == "weight" and tensor.dtype.itemsize == 1):
            yield _Parts(tensors, tensor), kind


def _fp8(parts: _Parts) -> Callable[[], Matrix]:
    values = parts.main
    if values.dtype != E4M3 or len(values.shape) < 2:
        raise values.error(f"is {values.dtype}{list(values.shape)}, but an 8-bit weight must be a float8_e4m3fn matrix")
    shape = (*values.shape[:-2], *(ceil_div(length, BLOCK) for length in values.shape[-2:]))
    suffix = next((suffix for suffix in _SCALES if parts.find(suffix)), _SCALES[0])
    scales = parts.claim(suffix, shape, jnp.floating, ", for blocks of 128x128")
    return lambda: Fp8Array.from_parts(values.read(), scales.read().astype(np.float32), contract_axis=-1)


def _gptq_or_awq(parts: _Parts, scheme: Scheme) -> Callable[[], Matrix]:
    words, awq = _words(parts.main, scheme), scheme.layout == "awq"
    k, n = (words.shape[0], 8 * words.shape[1]) if awq else (8 * words.shape[0], words.shape[1])
    size, groups, reason = _grouping(parts, scheme, k, lambda count: (count, n), "scales")
    scales = parts.claim("scales", (groups, n), jnp.floating, reason)
    zeros = parts.claim("qzeros", (groups, ceil_div(n, 8)), jnp.int32, reason)
    g_idx = parts.claim("g_idx", (k,), jnp.integer) if parts.find("g_idx") else None

    def read() -> Matrix:
        zero_words = zeros.read().view(np.uint32)
        if scheme.layout == "gptq":
            if (_nibbles(zero_words, 1) == 15).any():
                warnings.warn(
                    f"{zeros.file}: tensor {zeros.name} has zero points of 0, which GPTQ v1 stores ambiguously. They "
                    "are read as GPTQModel writes them; files from AutoGPTQ have lost those beside them.",
                    stacklevel=3,
                )
            zero_words = zero_words + np.uint32(0x11111111)  # It was subtracted from the whole word, with borrows.
        order = _AWQ_NIBBLES if awq else None
        values, zero_points = _nibbles(words.read(), int(awq), order), _nibbles(zero_words, 1, order)[:, :n]
        return _int4(values, scales.read(), zero_points, size, g_idx)

    return read


def _compressed_tensors(parts: _Parts, scheme: Scheme) -> Callable[[], Matrix]:
    words = _words(parts.main, scheme)
    n, k = map(int, parts.claim("weight_shape", (2,), jnp.integer).read())
    if words.shape != (n, ceil_div(k, 8)):
        raise words.error(f"has shape {list(words.shape)}, which is not 4 bits for each of the {n} x {k} weights")
    size, groups, reason = _grouping(parts, scheme, k, lambda count: (n, count), "weight_scale")
    scales = parts.claim("weight_scale", (n, groups), jnp.floating, reason)
    zeros = parts.find("weight_zero_point")
    packed_zeros = zeros is not None and zeros.dtype == np.int32
    if zeros:
        parts.claim("weight_zero_point", (ceil_div(n, 8) if packed_zeros else n, groups), jnp.integer, reason)
    g_idx = parts.claim("weight_g_idx", (k,), jnp.integer) if parts.find("weight_g_idx") else None

    def read() -> Matrix:
        # Packed numbers are stored with 8 added. Old releases left the zero points signed, and unpacked.
        zero_points = None if not zeros else _nibbles(zeros.read(), 0)[:n].T if packed_zeros else zeros.read().T + 8
        return _int4(_nibbles(words.read(), 1)[:, :k].T, scales.read().T, zero_points, size, g_idx)

    return read


def _words(tensor: Tensor, scheme: Scheme) -> Tensor:
    widths = [bits for bits, _ in scheme.integers(tensor.name.rpartition(".")[0])]
    if 4 not in widths:
        raise tensor.error(
            f"has {' or '.join(map(str, widths)) or 'no integer'} bits, as {scheme.file.name} says. Only 4 can be read"
        )
    if tensor.dtype != np.int32 or len(tensor.shape) != 2:
        raise tensor.error(f"is {tensor.dtype}{list(tensor.shape)}, but packed weights must be an int32 matrix")
    return tensor


def _grouping(
    parts: _Parts, scheme: Scheme, k: int, shape_for: Callable[[int], tuple[int, int]], scales: str
) -> tuple[int, int, str]:
    """The group size, the number of groups, and the words that blame the config. It may offer several sizes."""
    sizes = [size for bits, size in scheme.integers(parts.layer) if bits == 4]
    for size in sizes:
        if not isinstance(size, int) or not (size == -1 or size >= k or (size > 0 and size % DEPTH == 0)):
            raise parts.main.error(
                f"has groups of {size}, as {scheme.file.name} says. They must be multiples of {DEPTH}"
            )
    counts = {size: 1 if size == -1 else ceil_div(k, size) for size in sizes}
    stored = getattr(parts.find(scales), "shape", None)
    size = next((size for size in sizes if shape_for(counts[size]) == stored), sizes[0])
    return size, counts[size], f", for k={k} and the group size {size} in {scheme.file.name}"


def _nibbles(words: np.ndarray, axis: int, order: list[int] | None = None) -> np.ndarray:
    """Each word of a matrix as 8 numbers along `axis`: its nibbles from the low end, or those that `order` lists."""
    shape = list(words.shape)
    shape[axis] *= 8
    return np.stack([(words >> 4 * i).astype(np.uint8) & 15 for i in order or range(8)], axis + 1).reshape(shape)


def _int4(values: np.ndarray, scales: np.ndarray, zero_points: Any, size: int, g_idx: Tensor | None) -> Int4Array:
    zero_points = None if zero_points is None or (zero_points == 8).all() else zero_points
    groups = None if g_idx is None else g_idx.read()
    if groups is not None and (groups == -1).all():  # compressed-tensors's mark for no reordering
        groups = None
    try:
        return Int4Array.from_parts(values, scales, zero_points, group_size=size, g_idx=groups).mT
    except ValueError as error:
        if g_idx is None:
            raise
        raise g_idx.error(f"cannot be used: {str(error).rstrip('.')}") from None
