"""INT4 weights."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cutlass._core import Implementation
from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import MeshAxes
from jax_cutlass._formats import nibbles, stand_ins
from jax_cutlass._formats.base import WHOLE_CHANNEL, ceil_div, exponent_above, static
from jax_cutlass._formats.conversions import Conversion, ConversionOperands
from jax_cutlass._formats.format import INT4
from jax_cutlass._formats.gradients import without_gradient
from jax_cutlass._formats.nibbles import DEPTH, HOLD_BYTES, WIDE_INTEGERS, Nibbles
from jax_cutlass._formats.packed import CHANNELS, MIDDLE
from jax_cutlass._formats.reciprocal import reciprocal

_MADE_FROM_PARTS = "packed_v1", "scales_v1", "zero_points_v1", "uneven_lengths"


@stand_ins.register
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Int4Array(Nibbles):
    """4-bit integers, with a scale for each group along `k`. Make one with `quantize_int4` or `from_parts`."""

    _format = INT4
    _tagged_leaf = "order_v1"

    zero_points_v1: Any
    order_v1: Any
    group_size: int | None = static()
    """The length of a group along `k`, or None if a channel is one group."""

    @classmethod
    def from_parts(
        cls,
        values: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        *,
        group_size: int | None,
        g_idx: ArrayLike | None = None,
    ) -> Self:
        """The weight `(values - zero_points) * scales`.

        Args:
            values: `[..., k, n]` integers from 0 to 15.
            scales: `[..., ceil(k / group_size), n]` floats. They keep their dtype.
            zero_points: Integers from 0 to 15, shaped like `scales`. By default they are all 8.
            group_size: A multiple of 32. None, -1 or `k` makes each channel one group.
            g_idx: `[k]` or `[..., k]`: each row's group, where they are not in order. Groups keep their sizes.
        """
        values, scales = _nibbles("values", values), check.float_array("scales", scales)
        if values.ndim < 2:
            raise ValueError(f"values must have shape [..., k, n], got {values.shape}.")
        *leading, k, n = values.shape
        size = _group_size(group_size, k)
        shape, meaning = (*leading, ceil_div(k, size) if size else 1, n), f"[..., groups, n] for {group_size=}"
        scales = check.with_shape("scales", scales, shape, meaning)
        if zero_points is not None:
            zero_points = check.with_shape("zero_points", _nibbles("zero_points", zero_points), shape, meaning)
        order = None if g_idx is None else row_order(g_idx, (*leading, k), size or k)
        return _packed(values, scales, zero_points, order, size)

    def to_parts(self) -> tuple[Array, Array, Array | None]:
        """`(values, scales, zero_points)`, as `from_parts` takes them with this array's `group_size` and `g_idx`.

        If `k` is this array's last axis, it is theirs too.
        """
        array = self._checked()
        values, scales, zero_points = array._stored_parts()
        zero_points = None if zero_points is None else self._oriented(zero_points)
        return self._oriented(array._unsorted(values)), self._oriented(scales), zero_points

    @property
    def g_idx(self) -> Array | None:
        """`[..., k]`: each row's group, or None if they are in order."""
        self._check_stand_ins()
        order = self._restored("order_v1", jnp.int32, WIDE_INTEGERS)
        return None if order is None else jnp.argsort(order).astype(jnp.int32) // self._blocks()[1]

    def _reconciled(self, trusted: bool) -> Self:
        eights = self._stand_ins.get("zero_points_v1")
        if not trusted and stand_ins.is_unread(self.order_v1, self.group_size):
            self._check_groups_of_order()
        stand_ins.mark_read(self.order_v1, self.group_size)
        if not trusted and stand_ins.is_unread(eights, MIDDLE) and self._would_change_values(eights):
            array = copy.copy(self)
            vars(array).update(zero_points_v1=eights, _stand_ins=dict(self._stand_ins))
            del array._stand_ins["zero_points_v1"]
            return array
        stand_ins.mark_read(eights, MIDDLE)
        return self

    def _check_groups_of_order(self) -> None:
        """An order leaves no room for a tag. But rows ascend within a group, so it falls only where a group ends."""
        rows = stand_ins.local_rows(self.order_v1)
        spacing = int(np.gcd.reduce(np.flatnonzero((rows[:, 1:] < rows[:, :-1]).any(0)) + 1))
        if self.group_size and spacing % DEPTH == 0 and spacing % self.group_size:
            raise self._foreign_leaves(f"order_v1 has groups that end at multiples of {spacing}")

    def _would_change_values(self, zero_points: Any) -> bool:
        """Whether some differ from 8 where it matters. It does not under a scale of 0, as after `jnp.zeros_like`."""
        differs = stand_ins.local_rows(zero_points) != MIDDLE
        if not differs.any() or not stand_ins.has_numbers(self.scales_v1):
            return False
        scales = stand_ins.local_rows(self.scales_v1)
        return scales.shape != differs.shape or bool(scales[differs].any())

    def _stored_parts(self) -> tuple[Array, Array, Array | None]:
        self._check_whole_blocks()
        n, k = self._stored_shape()[-2:]
        zero_points = None if self.zero_points_v1 is None else nibbles.by_channel(self.zero_points_v1, n)
        return nibbles.unpack(self.packed_v1, n, k), nibbles.by_channel(self.scales_v1, n), zero_points

    def _with_parts(self, *parts: Any) -> Self:
        values, scales, zero_points = jax.tree.map(jnp.matrix_transpose, parts)
        packed = _packed(values, scales, zero_points, None, self.group_size)
        return dataclasses.replace(self, **{name: getattr(packed, name) for name in _MADE_FROM_PARTS})

    def _zero_points(self) -> Array:
        """The leaf of zero points, which is all eights if the array is symmetric."""
        if self.zero_points_v1 is not None:
            return self.zero_points_v1
        eights = jnp.full((1, self._stored_shape()[-2]), MIDDLE, jnp.uint8)
        return jnp.broadcast_to(nibbles.by_strip(eights), self.scales_v1.shape)

    def _unsorted(self, stored: Array) -> Array:
        if self.order_v1 is None:
            return stored
        return jnp.take_along_axis(stored, jnp.argsort(self.order_v1)[..., None, :], -1)

    def _dequantize_stored(self) -> Array:
        values, scales, zero_points = self._stored_parts()
        k = values.shape[-1]

        def spread(per_group: Array) -> Array:
            return jnp.repeat(per_group.astype(jnp.float32), self.group_size or k, -1)[..., :k]

        centred = values.astype(jnp.float32) - (MIDDLE if zero_points is None else spread(zero_points))
        return self._unsorted(centred * spread(scales))

    def _nearest_codes(self, w: Array) -> Array:
        if self.order_v1 is not None:
            w = jnp.take_along_axis(w, self.order_v1[..., None], -2, mode="promise_in_bounds")
        units, per_group = self.packed_v1.shape[-2], jax.tree.leaves((reciprocal(self.scales_v1), self.zero_points_v1))
        repeats = self.group_size // DEPTH if self.group_size else units
        return nibbles.pack_encoded(
            _nearest_level, w, *(leaf.repeat(repeats, -2)[..., :units, :] for leaf in per_group)
        )

    def _exponent(self) -> Array:
        return exponent_above(self.scales_v1) + 4

    def _times_power_of_two(self, exponent: Array) -> Self:
        return dataclasses.replace(self, scales_v1=jnp.ldexp(self.scales_v1.astype(jnp.float32), exponent))

    def _k_order(self) -> Array | None:
        return self.order_v1

    def _with_k_order(self, order: Array) -> Self:
        """This array, which was made from rows in `row_order`, with that order. Unlike `g_idx`, it may be traced."""
        return dataclasses.replace(self, order_v1=order)

    def _buffers(self) -> tuple[Array, dict[str, Array | None]]:
        packed, scales, zero_points = jax.tree.map(
            lambda leaf: lax.collapse(leaf, 2), (self.packed_v1, self.scales_v1, self.zero_points_v1)
        )
        return packed, {"scales": scales, "zero_points": zero_points}

    def _attributes(self) -> dict[str, int]:
        return {"group_size": self.group_size or WHOLE_CHANNEL}

    def _in_stored_dtypes(self) -> Self:
        scale_dtype = self.scales_v1.dtype if self.scales_v1.dtype in (jnp.bfloat16, jnp.float16) else jnp.float32
        return dataclasses.replace(
            self,
            packed_v1=self._restored("packed_v1", jnp.int32, WIDE_INTEGERS),
            scales_v1=self._restored("scales_v1", scale_dtype, check.FLOATS),
            zero_points_v1=self._restored("zero_points_v1", jnp.uint8, HOLD_BYTES),
            order_v1=self._restored("order_v1", jnp.int32, WIDE_INTEGERS),
        )

    def _blocks(self) -> tuple[int, int]:
        return CHANNELS, self.group_size or DEPTH

    def _check_whole_blocks(self) -> None:
        super()._check_whole_blocks()
        k, remedy = self._stored_shape()[-1], "shard it with .partition_spec()"
        expected = (*self.packed_v1.shape[:-2], ceil_div(k, self.group_size) if self.group_size else 1, CHANNELS)
        for leaf in jax.tree.leaves((self.scales_v1, self.zero_points_v1)):
            check.with_shape("an Int4Array's scales and zero points", leaf, expected, remedy)
        if self.order_v1 is not None:
            check.with_shape("an Int4Array's order", self.order_v1, (*self._leading(), k), remedy)

    def _check_splits_k(self) -> None:
        if self.order_v1 is not None:
            raise ValueError(
                f"{self!r} cannot be split along k: with g_idx, a shard's groups hold rows from all over that axis. "
                "Split n or the leading axes."
            )

    def _leaf_specs(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        scales = spec(rows, k if self.group_size else (), ())
        return dataclasses.replace(
            self,
            packed_v1=spec(rows, k, ()),
            scales_v1=scales,
            zero_points_v1=None if self.zero_points_v1 is None else scales,
            order_v1=None if self.order_v1 is None else spec(k),
        )

    def _options(self) -> str:
        return f"group_size={self.group_size}"


def quantize_int4(
    w: ArrayLike, *, group_size: int | None = 128, symmetric: bool = True, implementation: Implementation = None
) -> Int4Array:
    """Rounds a weight, `[..., k, n]`, to the nearest of 16 levels in each group along `k`.

    `group_size` is a multiple of 32; None, -1 or `k` makes each channel one group. A `symmetric` group's levels run
    from -8 to 7 times its scale. Otherwise they span its range, and it has a zero point. Scales have the dtype of `w`.
    `implementation` is as in `grouped_matmul`. Both give the same bits.
    """
    w, symmetric = check.float_array("w", w), check.flag("symmetric", symmetric)
    if w.ndim < 2:
        raise ValueError(f"w must have shape [..., k, n], got {w.shape}.")
    size = _group_size(group_size, w.shape[-2])
    op = QuantizeInt4(implementation=implementation, group_size=size, symmetric=symmetric)
    return nibbles.quantize_shards(op, without_gradient("quantize_int4", w), splits_k=size is not None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeInt4(Conversion):
    name = "quantize_int4"

    group_size: int | None
    symmetric: bool

    def portable(self, operands: ConversionOperands) -> Int4Array:
        return dataclasses.replace(_quantize(operands.w, self.group_size, self.symmetric), _is_bare=True)


@functools.partial(jax.jit, static_argnames=("size", "symmetric"))
def _quantize(w: Array, size: int | None, symmetric: bool) -> Int4Array:
    k = w.shape[-2]
    groups = nibbles.in_groups(w, ceil_div(k, size) if size else 1, size or max(k, 1))
    low, high = groups.min(-2, initial=0), groups.max(-2, initial=0)
    if symmetric:  # The scale's sign gives the extra level, -8, to the side that reaches further.
        step = jnp.abs(jnp.maximum(jnp.maximum(high, -low) / 8, jnp.minimum(high, -low) * (1 / 7)))
        scales = jnp.where(high > -low, -step, step)
    else:  # Halves are exact, so the bits are the same whether or not a compiler fuses them with the subtraction.
        scales = jnp.abs(high / 2 - low / 2) * (2 / 15)
    scales = jnp.where(jnp.isfinite(groups).all(-2), scales, jnp.nan)
    # The levels are chosen for the scales as they will be stored. A pair of casts could be optimised away.
    stored = scales.astype(w.dtype)
    divisors = lax.optimization_barrier(stored).astype(jnp.float32)
    inverses = reciprocal(jnp.where(divisors == 0, 1, divisors))

    def level(real: Array) -> Array:
        return jnp.clip(jnp.round(jnp.nan_to_num(real)), 0, 15)

    middle = jnp.full_like(low, MIDDLE) if symmetric else level(-low * inverses)
    values = level(jnp.round(groups * inverses[..., None, :]) + middle[..., None, :]).astype(jnp.uint8)
    return _packed(nibbles.ungrouped(values, k), stored, None if symmetric else middle.astype(jnp.uint8), None, size)


def _nearest_level(w: Array, inverses: Array, zero_points: ArrayLike = MIDDLE) -> Array:
    steps = jnp.round(w * inverses)
    return jnp.clip(jnp.where(jnp.isnan(steps), 0, steps) + jnp.asarray(zero_points, jnp.float32), 0, 15)


@functools.partial(jax.jit, static_argnums=4)
def _packed(values: Array, scales: Array, zero_points: Array | None, order: Array | None, size: int | None) -> Any:
    k, n = values.shape[-2:]
    if order is not None:
        values = jnp.take_along_axis(values, order[..., None], -2)
    return Int4Array(
        packed_v1=nibbles.pack(values),
        scales_v1=nibbles.by_strip(scales.astype(jnp.float32) if scales.dtype.itemsize > 4 else scales),
        zero_points_v1=None if zero_points is None else nibbles.by_strip(zero_points),
        order_v1=order,
        group_size=size,
        contract_axis=-2,
        uneven_lengths=(n if n % CHANNELS else None, k if k % (size or DEPTH) else None),
    )


def _group_size(group_size: Any, k: int) -> int | None:
    if group_size is None or (isinstance(group_size, int | np.integer) and group_size == -1):
        return None
    size = check.count("group_size", group_size)
    if size > 0 and size % DEPTH == 0:
        return None if 0 < k < size else size
    if size >= max(k, 1):
        return None
    raise ValueError(f"group_size must be a multiple of {DEPTH}, or None for one group in each channel, got {size}.")


def _nibbles(name: str, value: Any) -> Array:
    return nibbles.as_nibbles(name, value, "quantize_int4", "add 8 to signed integers")


def row_order(g_idx: Any, shape: tuple[int, ...], size: int) -> np.ndarray | None:
    """The rows of `k`, sorted by group, or None if they are already."""
    if isinstance(g_idx, jax.core.Tracer):
        raise TypeError("g_idx must be known while tracing, since it is checked: build the Int4Array outside jit.")
    groups, in_order = np.asarray(g_idx), np.arange(shape[-1]) // max(size, 1)
    if groups.dtype.kind not in "iu" or groups.shape not in (shape, shape[-1:]):
        raise ValueError(f"g_idx must be integers of shape {shape[-1:]} or {shape}, got {groups.dtype}{groups.shape}.")
    if not (np.sort(groups) == in_order).all():
        raise ValueError(f"g_idx must put group_size ({size}) rows in each group, and the rest in the last.")
    if (groups == in_order).all():
        return None
    return np.broadcast_to(np.argsort(groups, kind="stable").astype(np.int32), shape)
