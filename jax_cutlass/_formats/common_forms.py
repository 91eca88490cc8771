"""Brings quantized arrays of one class to a form in which their leaves can be joined, with no value changed.

A form is chosen outside `jit`, since some choices read the values, and is applied inside. `along` is the stored axis of
the join, `ROWS` or `K`, or None for a leading one.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cutlass._formats import nibbles
from jax_cutlass._formats.base import Quantized, ceil_div, static
from jax_cutlass._formats.compressed import CompressedArray, with_equal_lists, with_one_list
from jax_cutlass._formats.compressing import compress_quietly
from jax_cutlass._formats.fp4 import E8M0_BIAS, E8M0_NAN, Fp4Array
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, BLOCK, CHANNEL_BLOCK, E4M3, WEIGHT_BLOCK, Fp8Array
from jax_cutlass._formats.int4 import Int4Array
from jax_cutlass._formats.nibbles import DEPTH
from jax_cutlass._formats.split_array import ROWS, K, SplitArray

_E4M3_POWERS = range(-9, 9)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Int4Form:
    new_order: Any
    """`[..., k]`, if the parts' rows of `k` have to be stored in another order."""
    group_size: int | None = static()
    along_k: bool = static()

    @classmethod
    def of(cls, parts: Sequence[Int4Array], along: int | None) -> Self:
        _check_one_contract_axis(parts)
        ends = _inner_lengths(parts, K, DEPTH) if along == K else []
        size = math.gcd(*(part.group_size or 0 for part in parts), *ends) or None
        if along != ROWS or _are_equal([part.order_v1 for part in parts], "g_idx"):
            return cls(None, size, along == K)
        # A matrix has one order. Sorting by every part's groups finds one that suits all, if their groups nest.
        groups = np.stack([_groups_of_rows(part) for part in parts])
        order = np.lexsort(groups[::-1]).astype(np.int32)
        runs = np.take_along_axis(groups, order[None], -1)
        if size is None or (runs != runs[..., ::size].repeat(size, -1)[..., : order.shape[-1]]).any():
            raise _no_common_form("their g_idx differ, and all the channels of a matrix share one")
        return cls(order, size, False)

    def __call__(self, parts: Sequence[Int4Array]) -> list[Int4Array]:
        dtypes = {part.scales_v1.dtype for part in parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else jnp.float32
        has_zero_points = any(part.zero_points_v1 is not None for part in parts)
        has_order = any(part.order_v1 is not None for part in parts)
        joined, start = [], 0
        for part in parts:
            *leading, _, k = part._stored_shape()
            scales, order = part.scales_v1.astype(dtype), part.order_v1
            zero_points = part._zero_points() if has_zero_points else None
            if has_order:
                order = start + (np.arange(k, dtype=np.int32) if order is None else order)
                order = jnp.broadcast_to(order, (*leading, k))
            part = dataclasses.replace(part, scales_v1=scales, zero_points_v1=zero_points, order_v1=order)
            joined.append(self._regrouped(part) if self.new_order is None else self._reordered(part))
            start += k * self.along_k
        return joined

    def _regrouped(self, part: Int4Array) -> Int4Array:
        if self.group_size is None or part.group_size == self.group_size:
            return part
        n, k = part._stored_shape()[-2:]
        count = ceil_div(k, self.group_size)
        repeats = part.group_size // self.group_size if part.group_size else count
        scales, zero_points = jax.tree.map(
            lambda leaf: leaf.repeat(repeats, -2)[..., :count, :], (part.scales_v1, part.zero_points_v1)
        )
        part = dataclasses.replace(part, scales_v1=scales, zero_points_v1=zero_points, group_size=self.group_size)
        return part._with_lengths(n, k)

    def _reordered(self, part: Int4Array) -> Int4Array:
        places = jnp.take_along_axis(jnp.argsort(part.order_v1), self.new_order, -1)[..., None, :]
        groups = places[..., :: self.group_size] // (part.group_size or places.shape[-1])
        values, *per_group = part._stored_parts()
        scales, zero_points = jax.tree.map(lambda leaf: jnp.take_along_axis(leaf, groups, -1), per_group)
        part = dataclasses.replace(part, order_v1=self.new_order, group_size=self.group_size)
        return part._with_parts(jnp.take_along_axis(values, places, -1), scales, zero_points)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Fp4Form:
    is_nvfp4: bool = static()
    has_channel_scales: bool = static()

    @classmethod
    def of(cls, parts: Sequence[Fp4Array], along: int | None) -> Self:
        _check_one_contract_axis(parts)
        mxfp4 = [part for part in parts if part.format == "mxfp4"]
        is_mixed = 0 < len(mxfp4) < len(parts)
        if along == K:
            _inner_lengths(parts, K, parts[0].group_size)
            if is_mixed or not _are_equal([part.global_scale_v1 for part in parts], "global scales"):
                raise _no_common_form("their global scales differ, and one of those holds for all of k")
        if len(mxfp4) == len(parts):
            return cls(False, False)
        if not all(_known(_fits_nvfp4, part, what="MXFP4 scales") for part in mxfp4):
            raise _no_common_form(
                "MXFP4 joins NVFP4 only if a channel's scales lie within a factor of 2**17, as e4m3's powers of two "
                "do, and are at least 2**-125"
            )
        return cls(True, is_mixed or along == ROWS or any(part.global_scale_v1.shape[-1] != 1 for part in parts))

    def __call__(self, parts: Sequence[Fp4Array]) -> list[Fp4Array]:
        def converted(part: Fp4Array) -> Fp4Array:
            if self.is_nvfp4 and part.format == "mxfp4":
                return _as_nvfp4(part)
            overall = jnp.broadcast_to(part.global_scale_v1, part._stored_shape()[:-1])
            return dataclasses.replace(part, global_scale_v1=overall)

        return [converted(part) if self.has_channel_scales else part for part in parts]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Fp8Form:
    block: tuple[int, int | None] = static()
    contract_axis: int = static()

    @classmethod
    def of(cls, parts: Sequence[Fp8Array], along: int | None) -> Self:
        _check_one_contract_axis([part for part in parts if not part._format.transposes])
        axis = next((part for part in parts if not part._format.transposes), parts[0]).contract_axis
        if along is not None and axis != parts[0].contract_axis:
            along = ROWS + K - along
        shapes = [part.shape[-2:][:: 1 if axis == -1 else -1] for part in parts]
        is_cut = along is not None and any(shape[along] % BLOCK for shape in shapes[:-1])
        blocks = {part.block for part in parts}
        if blocks == {CHANNEL_BLOCK} and (along != K or _are_equal([part.scales_v1 for part in parts], "scales")):
            return cls(CHANNEL_BLOCK, axis)
        # Blocks of (1, 128) hold any of the others, but no kernel takes them as a weight.
        if ACTIVATION_BLOCK in blocks and not (is_cut and along == K):
            return cls(ACTIVATION_BLOCK, axis)
        if along != K and shapes[0][K] <= BLOCK and (is_cut or len(blocks) > 1):
            return cls(CHANNEL_BLOCK, axis)
        by_channel = [part.scales_v1 for part in parts if part.block == CHANNEL_BLOCK]
        if is_cut and blocks != {CHANNEL_BLOCK}:
            raise _no_common_form(f"each but the last must end where a block of {BLOCK} does, got {_listed(parts)}")
        if is_cut or not all(_known(_is_even_in_blocks, scales, what="scales") for scales in by_channel):
            raise _no_common_form(
                "their scales vary both from channel to channel and along k, and no FP8 kernel takes such a weight"
            )
        return cls(WEIGHT_BLOCK, axis)

    def __call__(self, parts: Sequence[Fp8Array]) -> list[Fp8Array]:
        turned = (part if part.contract_axis == self.contract_axis else part._along_other_axis() for part in parts)
        return [part if part.block == self.block else self._reblocked(part) for part in turned]

    def _reblocked(self, part: Fp8Array) -> Fp8Array:
        *leading, rows, k = part._stored_shape()
        values, scales = (part if self.contract_axis == -1 else part.mT).to_parts()
        scales = scales.repeat(part.block[0], -2)[..., : rows : self.block[0], :]
        if k == 0:
            scales = jnp.ones((*scales.shape[:-1], 1), scales.dtype)
        scales = jnp.broadcast_to(scales, (*leading, scales.shape[-2], ceil_div(k, BLOCK) if self.block[1] else 1))
        array = Fp8Array.from_parts(values, scales, block=self.block, contract_axis=-1)
        return array if self.contract_axis == -1 else array.mT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _CompressedForm:
    whole: CompressedArray | None
    """The result, if a part ends inside a block, which then has to be compressed anew."""
    shares_a_list: bool = static()

    @classmethod
    def of(cls, parts: Sequence[CompressedArray], along: int | None) -> Self:
        _check_one_contract_axis(parts)
        if along is None or not any(part.uneven_lengths[along] for part in parts[:-1]):
            return cls(None, along is not None)
        turned = parts[0].contract_axis == -1
        floats = [_known(lambda own: own.dequantize(jnp.bfloat16), part, what="values") for part in parts]
        joined = np.concatenate([each.mT if turned else each for each in floats], ROWS + K - along)
        with jax.core.eval_context():
            whole = compress_quietly(jnp.asarray(joined))
            return cls((whole.mT if turned else whole)._checked(), False)

    def __call__(self, parts: Sequence[CompressedArray]) -> list[CompressedArray]:
        if self.whole is not None:
            return [self.whole]
        return (with_one_list if self.shares_a_list else with_equal_lists)(parts)


_FORMS: dict[type[Quantized], Any] = {
    Int4Array: _Int4Form,
    Fp4Array: _Fp4Form,
    Fp8Array: _Fp8Form,
    CompressedArray: _CompressedForm,
}


def common_form(parts: Sequence[Quantized], along: int | None) -> Callable[[Sequence[Any]], list[Any]]:
    """A pytree that converts `parts`, or else an error that says why none can. `along` is an axis of the first."""
    if isinstance(parts[0], SplitArray):  # They are cut alike, and are joined along a leading axis.
        return jax.tree_util.Partial(list)
    return _FORMS[type(parts[0])].of(parts, along)


def regrouped(array: Int4Array, group_size: int) -> Int4Array:
    """The same values in shorter groups, whose length divides that of the array's own."""
    return _Int4Form(None, group_size, False)._regrouped(array)


def _no_common_form(reason: str) -> ValueError:
    return ValueError(
        f"these arrays cannot be joined without changing their values: {reason}. Multiply by each apart (moe takes "
        "a pair as w_in), or join their .dequantize() and quantize that."
    )


def _listed(parts: Sequence[Quantized]) -> str:
    return ", ".join(itertools.islice(dict.fromkeys(map(repr, parts)), 4))


def _check_one_contract_axis(parts: Sequence[Quantized]) -> None:
    if len({part.contract_axis for part in parts}) > 1:
        raise _no_common_form(
            f"their scales run along different axes, in {_listed(parts)} (pass .mT of any that is the wrong way round)"
        )


def _inner_lengths(parts: Sequence[Quantized], along: int, multiple: int) -> list[int]:
    """Those of all but the last part, if no group of scales would span two parts."""
    lengths = [part._stored_shape()[along] for part in parts[:-1]]
    if any(length % multiple for length in lengths):
        raise _no_common_form(f"each but the last must have a k that is a multiple of {multiple}, got {_listed(parts)}")
    return lengths


def _known(function: Callable[..., Any], *arrays: Any, what: str) -> np.ndarray:
    """`function(*arrays)`, now."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays)):
        raise TypeError(f"whether these arrays can be joined depends on their {what}: join them outside jit.")
    with jax.ensure_compile_time_eval():
        return np.asarray(function(*arrays))


def _are_equal(leaves: Sequence[Any], what: str) -> bool:
    """Whether they are all None, or all broadcast to the same numbers."""
    first = leaves[0]
    return all(
        leaf is first or (leaf is not None and first is not None and _known(_is_equal, leaf, first, what=what))
        for leaf in leaves
    )


@jax.jit
def _is_equal(a: Array, b: Array) -> Array:
    return ((a == b) | (jnp.isnan(a) & jnp.isnan(b))).all()


def _is_even_in_blocks(scales: Array) -> bool:
    """Whether each block of channels has one scale, as with one for the whole tensor."""
    host = np.asarray(scales)
    return np.array_equal(host, host[..., ::BLOCK].repeat(BLOCK, -1)[..., : host.shape[-1]], equal_nan=True)


def _groups_of_rows(part: Int4Array) -> np.ndarray:
    *leading, _, k = part._stored_shape()
    places = np.arange(k) if part.order_v1 is None else _known(np.asarray, part.order_v1, what="g_idx").argsort()
    return np.broadcast_to(places // (part.group_size or max(k, 1)), (*leading, k))


def _split_exponents(part: Fp4Array) -> tuple[Array, Array, Array]:
    """An MXFP4 array's scales, which of them matter, and for each channel the E8M0 byte that NVFP4 would factor out."""
    codes, scales = part._stored_parts()
    is_used = nibbles.in_groups((codes & 7).mT, scales.shape[-1], part.group_size).any(-2).mT & (scales != E8M0_NAN)
    scales = scales.astype(jnp.int32)
    return scales, is_used, jnp.maximum(jnp.where(is_used, scales, 0).max(-1, initial=0) - _E4M3_POWERS[-1], 1)


@jax.jit
def _fits_nvfp4(part: Fp4Array) -> Array:
    scales, is_used, common = _split_exponents(part)
    # Below byte 2, a value can be a subnormal float32, which NVFP4's multiplications may flush.
    return (~is_used | (scales >= jnp.maximum(common[..., None] + _E4M3_POWERS[0], 2))).all()


def _as_nvfp4(part: Fp4Array) -> Fp4Array:
    scales, _, common = _split_exponents(part)
    powers = jnp.clip(scales - common[..., None], _E4M3_POWERS[0], _E4M3_POWERS[-1])
    e4m3 = jnp.where(scales == E8M0_NAN, jnp.nan, _power_of_two(powers + E8M0_BIAS)).astype(E4M3)
    stored = nibbles.by_strip(e4m3.view(jnp.uint8).repeat(2, -1).mT, 2)
    return dataclasses.replace(part, scales_v1=stored, global_scale_v1=_power_of_two(common))


def _power_of_two(e8m0: Array) -> Array:
    return (e8m0 << 23).view(jnp.float32)
