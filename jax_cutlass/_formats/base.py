"""What the quantized arrays share."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._core import Implementation
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import MeshAxes, mesh_axes, mesh_of, on_shards, partition_spec, spec_of
from jax_cutlass._formats import flax_state
from jax_cutlass._formats.conversions import Dequantize, Requantize
from jax_cutlass._formats.format import Format
from jax_cutlass._formats.gradients import without_gradient
from jax_cutlass._formats.indexing import leading_key, take_of_each

WHOLE_CHANNEL = 2**30
"""A group size that no k reaches."""


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that belongs to the pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


def dtypes(*kinds: DTypeLike) -> tuple[jnp.dtype, ...]:
    return tuple(map(jnp.dtype, kinds))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def exponent_above(values: Array) -> Array:
    """Returns the exponent of the least power of two above every finite magnitude in `values`."""
    values = jnp.abs(values.astype(jnp.float32))
    return jnp.frexp(jnp.where(jnp.isfinite(values), values, 0).max(initial=0))[1]


def pad_to(array: Array, *multiples: int, value: int = 0) -> Array:
    """Pads the last axes to these multiples."""
    extra = [0] * (array.ndim - len(multiples))
    extra += [-length % multiple for length, multiple in zip(array.shape[len(extra) :], multiples, strict=True)]
    return jnp.pad(array, [(0, n) for n in extra], constant_values=value) if any(extra) else array


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantized(abc.ABC):
    """Matrices that are stored as `[..., rows, k]`, whichever of the two axes is logically last.

    Lengths come from the leaves, so that they are local inside `shard_map`.
    """

    _codes_leaf: ClassVar[str] = "packed_v1"
    _has_conversion_kernels: ClassVar[bool] = False

    contract_axis: int = static()
    """Which logical axis is `k`: -1 or -2."""
    uneven_lengths: tuple[int | None, int | None] = static()
    """The lengths of the rows and of `k`, where they end in a partial block. Such an axis cannot be split."""

    def __post_init__(self) -> None:
        flax_state.register_if_imported(type(self))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the float array."""
        *leading, rows, k = self._stored_shape()
        return (*leading, *self._logical(rows, k))

    @property
    def ndim(self) -> int:
        """The rank of the float array."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all the leaves, in bytes."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def mT(self) -> Self:
        """The same leaves, with the last two logical axes swapped."""
        return dataclasses.replace(self, contract_axis=-3 - self.contract_axis)

    def dequantize(self, dtype: DTypeLike = jnp.float32, *, implementation: Implementation = None) -> Array:
        """The float array. It is computed in float32, and then rounded to `dtype`.

        `implementation` is as in `grouped_matmul`. Both give the same bits.
        """
        return _dequantized(self._checked(), Dequantize(implementation=implementation, dtype=jnp.dtype(dtype)))

    def requantize(self, w: ArrayLike, *, implementation: Implementation = None) -> Self:
        """The floats `w`, rounded to the nearest codes on this array's own scales, zero points and row order.

        A weight beyond its group's range takes the last code. NaN stays in FP8, and 4 bits store it as 0.
        `implementation` is as in `dequantize`.
        """
        w = check.with_shape("w", check.float_array("w", w), self.shape, "that of the quantized array")
        codes = _requantized(
            self._checked(), without_gradient("requantize", w), Requantize(implementation=implementation)
        )
        return dataclasses.replace(self, **{self._codes_leaf: codes})

    def partition_spec(self, spec: PartitionSpec) -> Self:
        """A `PartitionSpec` for each leaf, from one for the logical axes. A `NamedSharding` gives `NamedSharding`s.

        Under `jax.set_mesh`, or given a `NamedSharding`, it raises `ValueError` if a shard would end inside a block.
        """
        if isinstance(spec, NamedSharding):
            specs = self._specs_on(spec.mesh.abstract_mesh, spec.spec)
            return jax.tree.map(lambda leaf: spec.update(spec=leaf), specs)
        return self._specs_on(jax.sharding.get_abstract_mesh(), spec)

    def __getitem__(self, key: Any) -> Self:
        """Indexes the leading axes, as in a JAX array. Indices may be traced."""
        self._check_axes()
        key = leading_key(key, self.shape, repr(self))
        return take_of_each(self, key) if key else self

    __iter__ = None  # Code that walks a model's containers must not take this for one.

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(self) or [None]) or not self._has_its_axes():
            names = (field.name for field in dataclasses.fields(self) if field.repr)
            fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
            return f"{type(self).__name__}({fields})"
        return f"{type(self).__name__}(shape={self.shape}, {self._options()}, contract_axis={self.contract_axis})"

    def _logical_spec(self) -> tuple[MeshAxes, ...]:
        *leading, rows, k = spec_of(jax.tree.leaves(self)[0])[: self.ndim]
        return (*leading, *self._logical(rows, k))

    def _specs_on(self, mesh: AbstractMesh, spec: PartitionSpec) -> Self:
        if not isinstance(spec, PartitionSpec) or len(spec) > self.ndim:
            raise ValueError(f"spec must be a PartitionSpec of at most {self.ndim} entries, got {spec!r}.")
        entries: list[MeshAxes] = [*map(mesh_axes, spec), *[()] * (self.ndim - len(spec))]
        *leading, first, second = entries
        rows, k = self._logical(first, second)
        if any(mesh.shape.get(axis) != 1 for axis in k):
            self._check_splits_k()
        for axes, length, block in zip((rows, k), self._stored_shape()[-2:], self._blocks(), strict=True):
            shards = math.prod(mesh.shape.get(axis, 1) for axis in axes)
            if shards > 1 and length % (shards * block):
                raise ValueError(
                    f"{self!r} cannot be split {shards} ways along its axis of length {length}: a shard would end "
                    f"inside a block of {block}. jc.shard splits block FP8 and INT4 every 32, and NVFP4 every 16, "
                    "along one axis. Otherwise split another axis, or quantize after splitting."
                )
        return self._specs_with_stand_ins(lambda *last: partition_spec(*leading, *last), rows, k)

    def _specs_with_stand_ins(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        return self._leaf_specs(spec, rows, k)

    def _check_stand_ins(self) -> None:  # noqa: B027
        """Raises if the leaves say that they were saved from an array of another structure."""

    def _with_stand_ins(self) -> Self:
        """This array as users get it. `_checked` leaves the stand-ins out, since no kernel reads them."""
        return self

    def _check_splits_k(self) -> None:  # noqa: B027
        """Raises if `k` cannot be split at all."""

    def _with_lengths(self, rows: int, k: int) -> Self:
        """This array with the `uneven_lengths` that go with these lengths."""
        rows_block, k_block = self._blocks()
        return dataclasses.replace(
            self, uneven_lengths=(rows if rows % rows_block else None, k if k % k_block else None)
        )

    def _checked(self) -> Self:
        """This array with leaves as the kernels read them, whatever a `jax.tree.map` has done to them, or an error."""
        self._check_whole_blocks()
        return self._in_stored_dtypes()

    def _restored(self, field: str, dtype: DTypeLike, harmless: Collection[jnp.dtype]) -> Any:
        """A leaf in `dtype`, if it has that or one of the `harmless` dtypes, a cast to which keeps its meaning."""
        leaf = getattr(self, field)
        if leaf is None or leaf.dtype == dtype:
            return leaf
        if leaf.dtype not in harmless:
            kind = type(self).__name__
            raise TypeError(
                f"this {kind}'s leaf {field} has been cast from {jnp.dtype(dtype)} to {leaf.dtype}, which cannot hold "
                f"its values. Leave it out of the cast: give jax.tree.map is_leaf=lambda a: isinstance(a, jc.{kind})."
            )
        return leaf.astype(dtype)

    def _check_axes(self) -> None:
        if not self._has_its_axes():
            raise ValueError(
                f"this {type(self).__name__}'s leaves have been reshaped, to "
                f"{[leaf.shape for leaf in jax.tree.leaves(self)]}. Index, stack or reshape only their leading axes."
            )

    def _check_whole_blocks(self) -> None:
        """A split that cuts a block can leave leaves of matching shapes, but with the wrong scales."""
        self._check_axes()
        axes = zip(self._padded_lengths(), self.uneven_lengths, self._blocks(), self._padding(), strict=True)
        for length, uneven, block, padding in axes:
            if length % block if uneven is None else length != ceil_div(uneven, padding) * padding:
                raise ValueError(
                    f"this {type(self).__name__} has been cut inside a block of {block}, so its values and scales no "
                    "longer match. Shard it with .partition_spec(), and slice only its leading axes."
                )

    def _stored_shape(self) -> tuple[int, ...]:
        self._check_axes()
        lengths = (uneven or n for uneven, n in zip(self.uneven_lengths, self._padded_lengths(), strict=True))
        return (*self._leading(), *lengths)

    def _logical(self, rows: Any, k: Any) -> tuple[Any, Any]:
        """Puts a pair from stored order into logical order, or back."""
        return (rows, k) if self.contract_axis == -1 else (k, rows)

    def _oriented(self, array: Array) -> Array:
        """Puts an array's last two axes from stored order into logical order, or back."""
        return array if self.contract_axis == -1 else array.mT

    def _dequantize_share(self, dtype: jnp.dtype) -> Array:
        return self._oriented(self._dequantize_stored()).astype(dtype)

    def _k_order(self) -> Array | None:
        """`[..., k]`: the logical row of `k` in each stored place, or None if they are in order."""
        return None

    @property
    @abc.abstractmethod
    def _format(self) -> Format: ...

    def _exponent(self) -> Array:
        """Returns an integer `e` for which the scales show that every finite weight is under `2**e`."""
        raise NotImplementedError(f"no kernel multiplies {self._format.name} weights in float16.")

    def _times_power_of_two(self, exponent: Array) -> Self:
        """Returns these weights times `2**exponent`, by changing only their scales."""
        raise NotImplementedError(f"{self._format.name} weights cannot be rescaled.")

    def _nearest_codes(self, w: Array) -> Array:
        """Returns the leaf of codes that comes nearest to `[..., k, rows]` floats."""
        raise TypeError(f"a {type(self).__name__} has no scales to requantize on.")

    def _along_other_axis(self) -> Self:
        """A copy that is stored for summing over the other axis, if its format `transposes`."""
        raise NotImplementedError(f"{self._format.name} weights cannot be transposed.")

    @abc.abstractmethod
    def _buffers(self) -> tuple[Array, dict[str, Array | None]]:
        """The values, and the other tensors of a `Factor` in C++."""

    def _weight_buffers(self) -> tuple[Array, dict[str, Array | None]]:
        """What `_buffers` gives, when this array is a stack of weights."""
        return self._buffers()

    @abc.abstractmethod
    def _attributes(self) -> dict[str, int]:
        """The integers of a `Factor` in C++."""

    @abc.abstractmethod
    def _leading(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _padded_lengths(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def _padding(self) -> tuple[int, int]:
        """The multiples that the rows and `k` are padded to."""

    @abc.abstractmethod
    def _has_its_axes(self) -> bool:
        """Whether the first leaf still ends in the axes that give the lengths."""

    @abc.abstractmethod
    def _in_stored_dtypes(self) -> Self: ...

    @abc.abstractmethod
    def _blocks(self) -> tuple[int, int]:
        """What a shard's rows and `k` must be multiples of."""

    @abc.abstractmethod
    def _leaf_specs(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        """`spec(*axes)` gives the spec of a leaf whose last dimensions are split over `axes`."""

    @abc.abstractmethod
    def _dequantize_stored(self) -> Array: ...

    @abc.abstractmethod
    def _options(self) -> str: ...


@functools.partial(jax.jit, static_argnums=1, inline=WHILE_TRACING)
def _dequantized(array: Quantized, op: Dequantize) -> Array:
    spec = partition_spec(*logical_spec(array))
    return on_shards(lambda share: op(array=share), [array], [leaf_specs(array, spec)], spec)


@functools.partial(jax.jit, static_argnums=2, inline=WHILE_TRACING)
def _requantized(array: Quantized, w: Array, op: Requantize) -> Array:
    spec = partition_spec(*logical_spec(array))
    specs = leaf_specs(array, spec)
    return on_shards(
        lambda share, w: op(array=share, w=w),
        [jax.lax.stop_gradient(array), w],
        [specs, spec],
        getattr(specs, array._codes_leaf),
    )


def logical_spec(operand: Any) -> tuple[MeshAxes, ...]:
    """`spec_of`, for a plain or quantized array."""
    return operand._logical_spec() if isinstance(operand, Quantized) else spec_of(operand)


def leaf_specs(operand: Any, spec: PartitionSpec) -> Any:
    """What stands for `spec` in `on_shards`, for a plain array, a quantized one, a pair or None."""
    if isinstance(operand, tuple):
        return tuple(leaf_specs(half, spec) for half in operand)
    if isinstance(operand, Quantized):
        return operand._specs_on(mesh_of(*map(jax.typeof, jax.tree.leaves(operand))), spec)
    return None if operand is None else spec
