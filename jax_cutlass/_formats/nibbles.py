"""What the 4-bit formats share: codes packed in the order in which the tensor cores take them."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import MeshAxes, on_shards, partition_spec, spec_of
from jax_cutlass._formats import flax_state, stand_ins
from jax_cutlass._formats.base import Quantized, ceil_div, dtypes, pad_to

CHANNELS, DEPTH = 16, 32
"""The sides of a unit, which is 64 words. A strip is the units of 16 channels."""

WIDE_INTEGERS = dtypes(jnp.int32, jnp.uint32, jnp.int64, jnp.uint64)
HOLD_BYTES = (*dtypes(jnp.int8, jnp.int16, jnp.uint16), *WIDE_INTEGERS, *check.FLOATS)

MIDDLE = 8
"""The zero point of a symmetric INT4 array."""

_WORDS = 64
_UNLISTED = {"static": False}
"""The metadata of a field that is neither a leaf nor one of the static fields."""
# A unit's channel is (half, lane / 4) and its k is (word, half, lane % 4, pair). A lane has two words, and a word's
# nibbles go (pair, half of k, half of the channels), from the low end.
_CHANNEL_DIGITS, _DEPTH_DIGITS = (2, 8), (2, 2, 4, 2)
_PACKED_ORDER = (0, 3, 2, 6, 4, 7, 5, 1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Nibbles(Quantized):
    """A weight of 4-bit codes, with scales for groups along `k`."""

    _tagged_leaf: ClassVar[str]
    """The optional leaf whose stand-in is the tag: a few bytes whose shape spells out the static fields."""

    packed_v1: Any
    scales_v1: Any
    _is_bare: bool = dataclasses.field(default=False, repr=False, metadata=_UNLISTED)
    """Whether a leaf that is None flattens to None, and not to a stand-in."""
    _stand_ins: dict[str, Any] = dataclasses.field(default_factory=dict, init=False, repr=False, metadata=_UNLISTED)

    def __post_init__(self) -> None:
        self._stand_ins.update(dict.fromkeys(self._lacking()))
        self._add_stand_ins()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 1 has no stand-ins."""
        vars(self).update({"_stand_ins": {}} | state)
        if "_stand_ins" not in state:
            self.__post_init__()

    @property
    def nbytes(self) -> int:
        """The size of all the leaves, in bytes, leaving out the few of a tag."""
        tag = self._stand_ins.get(self._tagged_leaf)
        return super().nbytes - (0 if tag is None else tag.size * tag.dtype.itemsize)

    @property
    def mT(self) -> Self:
        """The same values and scales, with the last two logical axes swapped."""
        self._check_stand_ins()
        turned = dataclasses.replace(self, contract_axis=-3 - self.contract_axis, _is_bare=True)
        vars(turned).update(_is_bare=self._is_bare, _stand_ins=dict(self._stand_ins))
        if self._holds_arrays():
            turned._stand_ins.pop(self._tagged_leaf, None)
        turned._add_stand_ins()
        return turned

    def _holds_arrays(self) -> bool:
        """Whether the leaves are arrays with their axes, and not specs or what else a `jax.tree.map` can give."""
        arrays = isinstance(self.packed_v1, stand_ins.ARRAYS) and isinstance(self.scales_v1, stand_ins.ARRAYS)
        return arrays and self._has_its_axes() and self.scales_v1.ndim == self.packed_v1.ndim

    def _add_stand_ins(self) -> None:
        """Makes the stand-ins that are missing, while the array is being built."""
        flax_state.register_if_imported(type(self))
        missing = [name for name in self._lacking() if self._stand_ins.get(name) is None]
        for name in missing if missing and self._holds_arrays() else ():
            like, leading = self.scales_v1, self._leading()
            if name == self._tagged_leaf:
                self._stand_ins[name] = stand_ins.filled(0, (*leading, *self._tag_shape()), like, len(leading))
            else:
                self._stand_ins[name] = stand_ins.filled(MIDDLE, like.shape, like, like.ndim)

    def _lacking(self) -> list[str]:
        names = () if self._is_bare else (self._tagged_leaf, "zero_points_v1")
        return [name for name in names if getattr(self, name, ()) is None]

    def _tag_shape(self) -> tuple[int, ...]:
        """The other leaves' shapes give the lengths in units, so this adds only what is left over."""
        rows, k = (length or 0 for length in self.uneven_lengths)
        return -self.contract_axis, 1 + rows % CHANNELS, 1 + k % DEPTH, self._blocks()[1] // DEPTH

    def _check_stand_ins(self) -> None:
        """Orbax compares no shapes where its target holds NumPy arrays, or has no `restore_args`."""
        tag = self._stand_ins.get(self._tagged_leaf)
        if tag is not None and self._holds_arrays() and np.shape(tag) != (*self._leading(), *self._tag_shape()):
            raise self._foreign_leaves(f"{self._tagged_leaf} has the shape {np.shape(tag)}")

    def _foreign_leaves(self, evidence: str) -> ValueError:
        return ValueError(
            f"the leaves of {self!r} were reshaped, or are those of an array with another format, group size, shape, "
            f"orientation or g_idx: {evidence}. Restore into a target that is quantized as the saved one was."
        )

    def _reconciled(self, trusted: bool) -> Self:
        """This array, made right or refused if its leaves' values show that they were saved from another kind."""
        return self

    def _checked(self) -> Self:
        self._check_whole_blocks()
        self._check_stand_ins()
        return dataclasses.replace(self, _is_bare=True)._in_stored_dtypes()

    def _with_stand_ins(self) -> Self:
        return dataclasses.replace(self, _is_bare=False)

    def _specs_with_stand_ins(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        specs = self._leaf_specs(spec, rows, k)
        for name in self._stand_ins:
            specs._stand_ins[name] = spec((), (), (), ()) if name == self._tagged_leaf else specs.scales_v1
        return specs

    @abc.abstractmethod
    def _stored_parts(self) -> tuple[Any, ...]:
        """The codes, `[..., n, k]` in stored order, and what each group has, `[..., n, groups]`."""

    @abc.abstractmethod
    def _with_parts(self, *parts: Any) -> Self:
        """This array with other `_stored_parts`."""

    def _leading(self) -> tuple[int, ...]:
        return self.packed_v1.shape[:-3]

    def _padded_lengths(self) -> tuple[int, int]:
        return self.packed_v1.shape[-3] * CHANNELS, self.packed_v1.shape[-2] * DEPTH

    def _padding(self) -> tuple[int, int]:
        return CHANNELS, DEPTH

    def _has_its_axes(self) -> bool:
        return len(self.packed_v1.shape) >= 3 and self.packed_v1.shape[-1] == _WORDS


def pack(codes: Array) -> Array:
    """`[..., k, n]` codes as `[..., strips, units, 64]` words."""
    *leading, k, n = codes.shape
    strips, units = ceil_div(n, CHANNELS), ceil_div(k, DEPTH)
    digits = pad_to(codes.mT, CHANNELS, DEPTH).reshape(*leading, strips, *_CHANNEL_DIGITS, units, *_DEPTH_DIGITS)
    nibbles = _transposed(digits, _PACKED_ORDER).reshape(*leading, strips, units, _WORDS, 8)
    return (nibbles.astype(jnp.int32) << _shifts(nibbles.ndim)).sum(-1, dtype=jnp.int32)


def pack_encoded(encode: Callable[..., Array], w: Array, *per_unit: Array) -> Array:
    """Returns the words of `encode(w, *per_unit)`, for `[..., k, n]` floats and leaves that `by_nibble` takes.

    Each word gathers its own eight floats, so XLA makes one kernel of it all. A transpose would be a pass of its own.
    """
    *leading, k, n = w.shape
    shape = ceil_div(n, CHANNELS), ceil_div(k, DEPTH), _WORDS
    if w.size == 0:
        return jnp.zeros_like(w, jnp.int32, (*leading, *shape))
    strip, unit, place = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    first_row, first_column = DEPTH * unit + 16 * (place & 1) + (place & 6), CHANNELS * strip + (place >> 3)
    spread = [by_nibble(leaf) for leaf in per_unit]

    def nibble(i: int) -> Array:
        row, column = first_row + 8 * (i >> 1 & 1) + (i >> 2), first_column + 8 * (i & 1)
        own = w.at[..., row, column].get(mode="clip", wrap_negative_indices=False).astype(jnp.float32)
        codes = encode(own, *(leaf[..., i] for leaf in spread)).astype(jnp.int32)
        if k % DEPTH or n % CHANNELS:
            codes = jnp.where(lax.broadcast((row < k) & (column < n), leading), codes, 0)
        return codes << 4 * i

    return functools.reduce(operator.or_, map(nibble, range(8)))


def unpack(words: Array, n: int, k: int) -> Array:
    """The codes of `pack`, as `[..., n, k]`."""
    return as_matrix((words[..., None] >> _shifts(words.ndim + 1) & 15).astype(jnp.uint8), n, k)


def as_matrix(nibbles: Array, n: int, k: int) -> Array:
    """`[..., strips, units, 64, 8]`, with an entry for each nibble of each word, as `[..., n, k]`."""
    *leading, strips, units, _, _ = nibbles.shape
    sides = np.take((strips, *_CHANNEL_DIGITS, units, *_DEPTH_DIGITS), _PACKED_ORDER).tolist()
    digits = _transposed(nibbles.reshape(*leading, *sides), np.argsort(_PACKED_ORDER).tolist())
    return digits.reshape(*leading, strips * CHANNELS, units * DEPTH)[..., :n, :k]


def by_strip(per_group: Array, together: int = 1) -> Array:
    """`[..., groups, n]` as `[..., strips, groups / together, 16 * together]`, with each lane's entries adjacent."""
    *leading, groups, n = (padded := pad_to(per_group, together, CHANNELS)).shape
    strips, runs = n // CHANNELS, groups // together
    digits = padded.reshape(*leading, runs, together, strips, *_CHANNEL_DIGITS)
    return _transposed(digits, (2, 0, 4, 1, 3)).reshape(*leading, strips, runs, CHANNELS * together)


def by_channel(stored: Array, n: int) -> Array:
    """The entries of `by_strip`, as `[..., n, groups]`."""
    *leading, strips, runs, width = stored.shape
    together = width // CHANNELS
    digits = _transposed(stored.reshape(*leading, strips, runs, 8, together, 2), (0, 4, 2, 1, 3))
    return digits.reshape(*leading, strips * CHANNELS, runs * together)[..., :n, :]


def by_nibble(stored: Array) -> Array:
    """The entries of `by_strip`, with a run for each unit, repeated for each nibble: `[..., strips, units, 64, 8]`."""
    *units, width = stored.shape
    digits = stored.reshape(*units, 8, 1, width // CHANNELS, 1, 2)
    return jnp.broadcast_to(digits, (*units, 8, 4, 2, 4, 2)).reshape(*units, _WORDS, 8)


def as_nibbles(name: str, value: Any, quantizer: str, if_signed: str) -> Array:
    """Integers from 0 to 15, as uint8. The last two arguments are for the errors' remedies."""
    array = value if isinstance(value, Array | np.ndarray) else np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}: use {quantizer} for a float array.")
    if isinstance(array, jax.core.Tracer):  # It cannot be checked, but it must not reach into its neighbours' bits.
        return jnp.clip(array.astype(jnp.int32), 0, 15).astype(jnp.uint8)
    if array.size and not 0 <= int(array.min()) <= int(array.max()) <= 15:
        raise ValueError(f"{name} must be from 0 to 15, got {int(array.min())} to {int(array.max())}: {if_signed}.")
    return jnp.asarray(array.astype(np.uint8))


def in_groups(w: Array, count: int, length: int) -> Array:
    """`[..., k, n]` in float32, padded with zeros to `[..., count, length, n]`."""
    *leading, k, n = w.shape
    padded = jnp.pad(w, [*[(0, 0)] * len(leading), (0, count * length - k), (0, 0)])
    return padded.astype(jnp.float32).reshape(*leading, count, length, n)


def ungrouped(groups: Array, k: int) -> Array:
    *leading, count, length, n = groups.shape
    return groups.reshape(*leading, count * length, n)[..., :k, :]


@functools.partial(jax.jit, static_argnames=("quantize", "options", "splits_k"), inline=True)
def quantize_shards(
    quantize: Callable[..., Any], w: Array, *per_matrix: Array, options: tuple[Any, ...] = (), splits_k: bool = True
) -> Any:
    """Calls `quantize(w, *per_matrix, *options)` on each device's share. The other arrays have only leading axes."""

    def local(*shares: Array) -> Any:
        return quantize(*shares, *options)

    *leading, k, n = spec_of(w)
    if not any((*leading, k, n)):
        return local(w, *per_matrix)
    whole = jax.eval_shape(local, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (w, *per_matrix)))
    spec = partition_spec(*leading, k if splits_k else (), n)
    specs = [spec, *[partition_spec(*leading)] * len(per_matrix)]
    return on_shards(local, [w, *per_matrix], specs, whole._specs_on(jax.typeof(w).sharding.mesh, spec))


def _shifts(rank: int) -> Array:
    return jnp.arange(0, 32, 4, dtype=jnp.int32).reshape(*[1] * (rank - 1), 8)


def _transposed(array: Array, order: Any) -> Array:
    """Permutes the last axes."""
    leading = array.ndim - len(order)
    return array.transpose(*range(leading), *(leading + axis for axis in order))
