"""Streams stored matrices to the devices, in batches. While some are read, others are sent and repacked."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_cutlass._checkpoint.transfer.repacking import (
    NOWHERE,
    Batch,
    Form,
    Program,
    allocate,
    finish,
    matrix_type,
    repack,
)
from jax_cutlass._checkpoint.transfer.shares import Box, Shares
from jax_cutlass._checkpoint.transfer.sources import Shape, Source
from jax_cutlass._checkpoint.transfer.staging import Copier, Copies, Piece, window_pieces
from jax_cutlass._formats import Matrix
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.splitting import Cut, cut_for, splittable

BATCH_BYTES = 32 << 20
"""This bounds one device's batch. A batch is also at most an eighth of the share, and at least one matrix."""
_FEWEST_BATCHES = 8
_READ_AHEAD, _SENT_AHEAD = 1, 1
"""JAX sends an array to a GPU through pinned memory, on one thread, and a program that takes it waits for that."""


class _Matrix(NamedTuple):
    source: Source
    origin: Shape
    """The matrix's index in the source's leading axes."""
    place: Shape
    """Its index in the share's leading axes."""


def read_matrices(
    label: str, sources: Sequence[Source], stacked: bool, transpose: bool, sharding: NamedSharding | None
) -> Matrix:
    """Reads sources that have one shape, and give floats of one dtype or quantized arrays of one class."""
    *leading, n, k = sources[0].shape
    shape = *[len(sources)] * stacked, *leading, *((k, n) if transpose else (n, k))
    shares, own_forms = Shares(shape, sharding), list(map(Form.of, sources))
    forms = tuple(dict.fromkeys(own_forms))
    whole, cut = (None, None) if sharding is None else _whole(forms, (n, k), shape[:-2], transpose, sharding)
    result = None
    if shares.boxes:
        # A result that is only partly filled may hold anything.
        with shares.running(), jax.debug_nans(False), jax.debug_infs(False):
            result = _Stream(shares, sources, own_forms, stacked, transpose, cut).run(label)
    if whole is None:
        return result  # type: ignore[return-value]
    leaves, tree = jax.tree.flatten(whole)
    shards = [[shard.data for shard in leaf.addressable_shards] for leaf in jax.tree.leaves(result)]
    return jax.tree.unflatten(tree, list(map(shares.assemble, shards or [[]] * len(leaves), leaves)))


def _whole(
    forms: tuple[Form, ...], sides: Shape, leading: Shape, transpose: bool, sharding: NamedSharding
) -> tuple[Any, Cut | None]:
    """Returns the result's sharded leaves, and where shares end inside blocks. Raises if no form allows that."""
    matrix = matrix_type(Program(forms[0], forms, sides, sides, transpose))
    array = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leading, *leaf.shape), leaf.dtype), matrix)
    if cut := cut_for(array, sharding):
        array = jax.eval_shape(lambda array: splittable(array, cut), array)
    shardings = sharding if isinstance(array, jax.ShapeDtypeStruct) else array.partition_spec(sharding)
    return jax.tree.map(lambda leaf, own: leaf.update(sharding=own), array, shardings), cut


class _Stream:
    def __init__(
        self,
        shares: Shares,
        sources: Sequence[Source],
        forms: list[Form],
        stacked: bool,
        transpose: bool,
        cut: Cut | None,
    ) -> None:
        self._shares, self._transpose, self._sides = shares, transpose, sources[0].shape[-2:]
        self._forms, self._cut = tuple(dict.fromkeys(forms)), cut
        self._matrices: dict[Form, dict[Box, list[_Matrix]]] = {
            form: {box: [] for box in shares.boxes} for form in self._forms
        }
        for box in shares.boxes:
            for index, place in zip(itertools.product(*box[:-2]), np.ndindex(shares.shape[:-2]), strict=True):
                which = index[0] if stacked else 0
                self._matrices[forms[which]][box].append(_Matrix(sources[which], index[stacked:], place))

    def run(self, label: str) -> Any:
        shares, leading = self._shares, self._shares.shape[:-2]
        programs = [self._program(form) for form in self._forms]
        nbytes = sum(_matrix_bytes(p) * sum(map(len, self._matrices[p.form].values())) for p in programs)
        with Copier(label, nbytes, len(shares.boxes)) as copier:
            result = allocate(shares.mesh, programs[0], leading) if leading else None
            for program, batch in _ahead(self._sent(programs, copier), _SENT_AHEAD):
                jax.block_until_ready(result)  # The batch before this one is then done with its host buffers.
                result = repack(shares.mesh, program, result, batch)
        return jax.block_until_ready(finish(programs[0], result) if leading else result)

    def _sent(self, programs: list[Program], copier: Copier) -> Iterator[tuple[Program, Batch]]:
        batches = (batch for program in programs for batch in self._batches(program, copier))
        for program, batch, copies in _ahead(batches, _READ_AHEAD):
            copier.finish(copies)
            yield program, self._shares.put(batch)

    def _program(self, form: Form) -> Program:
        windows = [self._window(box) for box in self._shares.boxes]
        window = tuple(max(map(len, sides)) for sides in zip(*windows, strict=True))
        return Program(form, self._forms, window, self._stored(self._shares.shape), self._transpose, self._cut)

    def _stored(self, axes: Any) -> Any:
        """Returns the entries for `n` and `k`, out of one for each of the result's axes."""
        return axes[:-3:-1] if self._transpose else axes[-2:]

    def _window(self, box: Box) -> list[range]:
        """Returns the share's weights along `n` and `k`, widened to whole runs of every part of every form."""
        window, parts = [], [part for form in self._forms for part in form.parts]
        for axis, (held, length) in enumerate(zip(self._stored(box), self._sides, strict=True)):
            run = math.lcm(*(step.weights for part in parts if (step := part.layout[axis])))  # type: ignore[union-attr]
            window.append(range(held.start // run * run, min(ceil_div(held.stop, run) * run, length)))
        return window

    def _batches(self, program: Program, copier: Copier) -> Iterator[tuple[Program, dict[Box, Batch], Copies]]:
        """Starts to read each batch as it yields it. Batches take turns in a few sets of buffers."""
        matrices, total = self._matrices[program.form], math.prod(self._shares.shape[:-2])
        most = max(1, min(BATCH_BYTES // max(_matrix_bytes(program), 1), total // _FEWEST_BATCHES))
        size = ceil_div(total, ceil_div(total, most)) if total else 1  # A batch that is not full takes as long.
        starts = range(0, max(map(len, matrices.values())), size)
        in_use = _READ_AHEAD + _SENT_AHEAD + 2  # One more is being repacked, and one is next.
        buffers = [{box: self._empty_batch(program, box, size) for box in matrices} for _ in starts[:in_use]]
        for start, batches in zip(starts, itertools.cycle(buffers), strict=False):
            pieces = (
                piece
                for box, batch in batches.items()
                for piece in self._fill(batch, program.form, box, matrices[box][start : start + size])
            )
            yield program, batches, copier.start(pieces)

    def _fill(self, batch: Batch, form: Form, box: Box, matrices: list[_Matrix]) -> Iterator[Piece]:
        """Writes the matrices' places in the batch, and yields the pieces to copy there."""
        windows = {part.name: part.layout.window(*self._window(box)) for part in form.parts}
        batch.places[len(matrices) :] = NOWHERE
        for slot, (source, origin, place) in enumerate(matrices):
            batch.places[slot] = place
            for name, part in source.parts.items():
                yield from window_pieces(batch.parts[name][slot], part, origin, windows[name])

    def _empty_batch(self, program: Program, box: Box, size: int) -> Batch:
        parts = {name: np.empty((size, *a.shape), a.dtype) for name, a in program.form.windows(*program.window).items()}
        window = zip(self._stored(box), self._window(box), strict=True)
        corner = np.array([held.start - widened.start for held, widened in window], np.int32)
        return Batch(parts, np.zeros((size, len(box) - 2), np.int32), corner)


def _ahead(items: Iterable[Any], count: int) -> Iterator[Any]:
    """Yields each item once `count` more have been made."""
    waiting: collections.deque[Any] = collections.deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def _matrix_bytes(program: Program) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in program.form.windows(*program.window).values())
