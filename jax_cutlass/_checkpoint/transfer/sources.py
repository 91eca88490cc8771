"""Defines what every scheme's reader gives: a weight that is still in its files, and how a device decodes it."""

import abc
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._formats import Matrix
from jax_cutlass._formats.base import ceil_div

Shape = tuple[int, ...]


class Step(NamedTuple):
    """Along one axis, each run of `weights` has `elements` of a part to itself."""

    weights: int = 1
    elements: int = 1


class Layout(NamedTuple):
    """Says how a part's last two axes cover a weight's. With no step, every share needs that whole axis."""

    n: Step | None = Step()
    k: Step | None = Step()
    transposed: bool = False
    """Whether `k` comes first."""

    @classmethod
    def of_blocks(cls, block: tuple[int | None, int | None]) -> "Layout":
        """Returns the layout of a part with one element for each block. A side of None is the whole axis."""
        n, k = (None if side is None else Step(side) for side in block)
        return cls(n, k)

    def window(self, n: range, k: range) -> tuple[slice, slice]:
        """Returns the slices, in stored order, that cover these weights. They must start where a run does."""
        rows, columns = _covering(n, self.n), _covering(k, self.k)
        return (columns, rows) if self.transposed else (rows, columns)


class Part(NamedTuple):
    """Codes, scales or the like, with the weight's leading axes."""

    data: Tensor | np.ndarray
    layout: Layout = Layout()
    interleaved: bool = False
    """Whether its channels alternate between the two halves of `n`."""
    half: int | None = None
    """If the weight is only the gate half (0) or the up half (1) of the part's channels, this says which."""


class Decoder(Protocol):
    """Decodes one matrix's parts on a device. It is hashable, and equal decoders share a compiled program."""

    @property
    def gives(self) -> str:
        """Names the kind of array that it makes. Arrays of one kind can be stacked, whatever their values."""

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        """Makes an `[n, k]` matrix from its parts with `k` last. They may be longer than it needs."""


class Source(NamedTuple):
    """A weight of shape `[..., n, k]` that is still in its files."""

    shape: Shape
    decoder: Decoder
    parts: dict[str, Part]


class Reader(abc.ABC):
    """Reads one layer in one scheme. Making it checks the layer's headers and claims its parts, and runs no pattern."""

    @abc.abstractmethod
    def shape(self) -> Shape:
        """Gives the weight's shape as `[..., n, k]`."""

    @abc.abstractmethod
    def source(self, dequantize: bool) -> Source:
        """Reads no more than the small parts whose values decide the array's form, or whether it can be read at all.

        It reads those whole, so that all processes agree.
        """


def count_blocks(shape: Shape, block: Shape) -> Shape:
    """Counts the last two axes of `shape` in blocks."""
    return *shape[:-2], *map(ceil_div, shape[-2:], block)


def per_channel(scales: np.ndarray, leading: Shape, n: int) -> np.ndarray:
    """Spreads one scale for the tensor, or each matrix's scales for equal runs of its channels, to `[..., n, 1]`."""
    if scales.size <= 1:
        return np.broadcast_to(scales.reshape(-1).sum(dtype=scales.dtype), (*leading, n, 1))
    runs = scales.reshape(*leading, -1, 1)
    return runs.repeat(n // runs.shape[-2], -2)


def floats(scales: Tensor | np.ndarray) -> Tensor | np.ndarray:
    """Gives scales in 16 or 32 bits, whether or not JAX has 64."""
    if scales.dtype.itemsize in (2, 4):
        return scales
    return (scales.read() if isinstance(scales, Tensor) else scales).astype(np.float32)


def _covering(weights: range, step: Step | None) -> slice:
    if step is None:
        return slice(0, None)
    start = weights.start // step.weights * step.elements
    return slice(start, start + ceil_div(len(weights) * step.elements, step.weights))
