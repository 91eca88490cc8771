"""Compiled programs turn batches of stored matrices into a device's share of a result, in place."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jax_cutlass._checkpoint.transfer.shares import on_each
from jax_cutlass._checkpoint.transfer.sources import Decoder, Layout, Shape, Source
from jax_cutlass._formats import Matrix
from jax_cutlass._formats.joining import stack
from jax_cutlass._formats.split_array import ROWS, K
from jax_cutlass._formats.splitting import Cut, share_of

NOWHERE = np.iinfo(np.int32).max


class PartForm(NamedTuple):
    name: str
    dtype: np.dtype
    sides: Shape
    layout: Layout


class Form(NamedTuple):
    """Holds all that a program must know of a stored matrix, so that matrices of one form share a program."""

    decoder: Decoder
    parts: tuple[PartForm, ...]

    @classmethod
    def of(cls, source: Source) -> "Form":
        parts = (PartForm(name, p.data.dtype, p.data.shape[-2:], p.layout) for name, p in source.parts.items())
        return cls(source.decoder, tuple(parts))

    def windows(self, n: int, k: int) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of the parts that are sent to a device for `[n, k]` weights."""

        def shape(part: PartForm) -> Shape:
            sides = zip(part.layout.window(range(n), range(k)), part.sides, strict=True)
            return tuple(length if side.stop is None else side.stop for side, length in sides)

        return {part.name: jax.ShapeDtypeStruct(shape(part), part.dtype) for part in self.parts}


class Program(NamedTuple):
    form: Form
    forms: tuple[Form, ...]
    """The forms of all the matrices in the result, which is brought to a form common to them."""
    window: Shape
    """The `[n, k]` weights that are decoded. Only for floats, or with a `cut`, may that be more than the share."""
    share: Shape
    transpose: bool
    cut: Cut | None = None


class Batch(NamedTuple):
    """Holds the stored matrices that one device repacks in one call."""

    parts: dict[str, Any]
    places: Any
    """Each row says where a matrix goes in the share. One that only fills the batch goes `NOWHERE`."""
    corner: Any
    """These two indices say where the share starts in the window."""


def matrix_type(program: Program) -> Any:
    """Returns the shapes of the leaves of one matrix's share."""
    corner = jax.ShapeDtypeStruct((2,), np.int32)
    return jax.eval_shape(functools.partial(_matrix, program), program.form.windows(*program.window), corner)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def allocate(mesh: Mesh | None, program: Program, leading: Shape) -> Any:
    def empty() -> Any:
        matrix = matrix_type(program)
        return jax.tree.map(
            lambda leaf: lax.empty((*leading, *leaf.shape), _held_as(leaf.dtype, leaf is matrix)), matrix
        )

    return on_each(mesh, empty)()


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def repack(mesh: Mesh | None, program: Program, result: Any, batch: Batch) -> Any:
    """Puts a batch into `result`, a matrix at a time. With no result, the batch's only matrix is the result."""

    def local(result: Any, batch: Batch) -> Any:
        if result is None:
            return _matrix(program, {name: part[0] for name, part in batch.parts.items()}, batch.corner)

        def place(result: Any, one: tuple[dict[str, Array], Array]) -> tuple[Any, None]:
            matrix, where = _matrix(program, one[0], batch.corner), tuple(one[1])
            return jax.tree.map(
                lambda whole, leaf: whole.at[where].set(leaf.view(whole.dtype), mode="drop"), result, matrix
            ), None

        # With a traced length, the host would wait for a GPU after every matrix.
        return lax.scan(place, result, (batch.parts, batch.places))[0]

    return on_each(mesh, local)(result, batch)


def finish(program: Program, result: Any) -> Any:
    """Gives the leaves that `allocate` made as integers their own dtypes."""
    return jax.tree.map(
        lambda leaf, own: leaf if leaf.dtype == own.dtype else _viewed(leaf, own.dtype), result, matrix_type(program)
    )


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def _viewed(leaf: Array, dtype: np.dtype) -> Array:
    return leaf.view(dtype)


def _held_as(dtype: np.dtype, is_plain: bool) -> np.dtype:
    """FP8 and plain 16-bit weights are filled in as integers. XLA's CPU compiler would widen the whole stack, and
    change its NaNs.
    """
    is_narrow = dtype.itemsize <= (2 if is_plain else 1) and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(f"u{dtype.itemsize}") if is_narrow else dtype


def _decoded(form: Form, window: Shape, parts: dict[str, Array]) -> Matrix:
    oriented = {part.name: parts[part.name].mT if part.layout.transposed else parts[part.name] for part in form.parts}
    return form.decoder(oriented, *window)


@functools.partial(jax.jit, static_argnums=0)
def _matrix(program: Program, parts: dict[str, Array], corner: Array) -> Matrix:
    matrix: Any = _decoded(program.form, program.window, parts)
    if isinstance(matrix, Array) and program.window != program.share:
        matrix = lax.dynamic_slice(matrix, corner, program.share)
    if len(program.forms) > 1 and not isinstance(matrix, Array):
        # Stacking finds the common form. The others only stand in, and the compiler drops them.
        matrices = [matrix if form == program.form else _stand_in(form, program.window) for form in program.forms]
        matrix = stack(matrices)[program.forms.index(program.form)]
    cut = program.cut
    if not cut and matrix.shape != program.share:  # It was stored in longer INT4 groups than the common form has.
        cut = Cut(K, 1, program.share[K], matrix.group_size)
    if cut:
        matrix = share_of(matrix, cut, corner[cut.axis if matrix.contract_axis == -1 else ROWS + K - cut.axis])
    return matrix.mT if program.transpose else matrix


def _stand_in(form: Form, window: Shape) -> Matrix:
    return _decoded(form, window, {name: jnp.zeros(a.shape, a.dtype) for name, a in form.windows(*window).items()})
