"""MXFP4 and NVFP4 weights."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cutlass._core import Implementation
from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import MeshAxes, spec_of
from jax_cutlass._formats import nibbles, stand_ins
from jax_cutlass._formats.base import ceil_div, dtypes, exponent_above
from jax_cutlass._formats.conversions import Conversion, ConversionOperands
from jax_cutlass._formats.format import MXFP4, NVFP4, Format
from jax_cutlass._formats.fp8 import E4M3, LARGEST_E4M3, SMALLEST_SCALE
from jax_cutlass._formats.gradients import without_gradient
from jax_cutlass._formats.nibbles import DEPTH, HOLD_BYTES, WIDE_INTEGERS, Nibbles
from jax_cutlass._formats.packed import CHANNELS
from jax_cutlass._formats.reciprocal import reciprocal

E8M0 = jnp.dtype(jnp.float8_e8m0fnu)

_MX_GROUP, _NV_GROUP = 32, 16
_LARGEST = 6
_SIGN = 8
E8M0_BIAS, E8M0_NAN = 127, 255
_STORED_BITS = ((0, 1, 2, 9), (4, 5, 6, 13), (10, 11, 12, 19), (14, 7, 8, 15))
"""Where the bits of each of a half-word's four codes are stored, counting from the start of that half and wrapping."""


@stand_ins.register
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fp4Array(Nibbles):
    """E2M1 floats, with a scale for each group along `k`. Make one with `quantize_fp4` or `from_parts`."""

    _tagged_leaf = "global_scale_v1"

    global_scale_v1: Any

    @classmethod
    def from_parts(cls, values: ArrayLike, scales: ArrayLike, global_scale: ArrayLike | None = None) -> Self:
        """The weight `values * scales * global_scale`. The dtype of `scales` says which format it is.

        Args:
            values: `[..., k, n]`: float4_e2m1fn, or its codes as integers from 0 to 15.
            scales: For MXFP4, `[..., ceil(k / 32), n]` in float8_e8m0fnu. For NVFP4, `[..., ceil(k / 16), n]` in
                float8_e4m3fn.
            global_scale: For NVFP4 only: a float for each matrix, `[...]`, or for each channel, `[..., n]`.
                By default it is 1.
        """
        codes, scales = _as_codes(values), check.as_array("scales", scales)
        if codes.ndim < 2:
            raise ValueError(f"values must have shape [..., k, n], got {codes.shape}.")
        if scales.dtype not in (E8M0, E4M3):
            raise TypeError(
                f"scales must be float8_e8m0fnu, for MXFP4, or float8_e4m3fn, for NVFP4, got {scales.dtype}: "
                "for raw bytes, pass scales.view(that dtype)."
            )
        *leading, k, n = codes.shape
        size = _MX_GROUP if scales.dtype == E8M0 else _NV_GROUP
        meaning = f"[..., groups, n] for the groups of {size} that go with {scales.dtype}"
        check.with_shape("scales", scales, (*leading, ceil_div(k, size), n), meaning)
        if scales.dtype == E4M3:
            return _packed(codes, scales, _as_global_scale(global_scale, tuple(leading), n))
        if global_scale is not None:
            raise ValueError("MXFP4, which has float8_e8m0fnu scales, has no global_scale: leave it out.")
        return _packed(codes, scales, None)

    def to_parts(self) -> tuple[Array, Array, Array | None]:
        """`(values, scales, global_scale)`, as `from_parts` takes them. The values are uint8 codes.

        If `k` is this array's last axis, it is that of the first two too.
        """
        array = self._checked()
        codes, scales = array._stored_parts()
        scales = self._oriented(scales).view(E8M0 if self.format == "mxfp4" else E4M3)
        overall = array.global_scale_v1
        return self._oriented(codes), scales, overall if overall is None or overall.shape[-1] != 1 else overall[..., 0]

    @property
    def format(self) -> Literal["mxfp4", "nvfp4"]:
        """The name of the format, as `quantize_fp4` takes it."""
        return "mxfp4" if self.global_scale_v1 is None else "nvfp4"

    @property
    def _format(self) -> Format:
        return MXFP4 if self.format == "mxfp4" else NVFP4

    @property
    def group_size(self) -> int:
        """The length of a group along `k`: 32 for MXFP4, and 16 for NVFP4."""
        return _MX_GROUP if self.format == "mxfp4" else _NV_GROUP

    @property
    def g_idx(self) -> None:
        """This is always None, since the rows are in order."""
        return None

    def _stored_parts(self) -> tuple[Array, Array]:
        self._check_whole_blocks()
        n, k = self._stored_shape()[-2:]
        scales = nibbles.by_channel(self.scales_v1, n)[..., : ceil_div(k, self.group_size)]
        return nibbles.unpack(_move_bits(self.packed_v1, back=True), n, k), scales

    def _with_parts(self, *parts: Any) -> Self:
        codes, scales = parts
        packed = _packed(codes.mT, scales.mT, self.global_scale_v1)
        return dataclasses.replace(packed, contract_axis=self.contract_axis, _is_bare=self._is_bare)

    def _dequantize_stored(self) -> Array:
        self._check_whole_blocks()
        n, k = self._stored_shape()[-2:]
        # Decoding before the codes are put in order lets XLA make one kernel of it all, with no temporaries.
        codes, scales = _codes(self.packed_v1), nibbles.by_nibble(self.scales_v1)
        if self.format == "mxfp4":
            return nibbles.as_matrix(_decoded(codes, scales), n, k)
        scaled = _decoded(codes, E8M0_BIAS) * scales.view(E4M3).astype(jnp.float32)
        return nibbles.as_matrix(scaled, n, k) * self.global_scale_v1[..., None]

    def _nearest_codes(self, w: Array) -> Array:
        if self.format == "mxfp4":
            return _move_bits(nibbles.pack_encoded(_nearest_mxfp4, w, self.scales_v1))
        by_channel = jnp.broadcast_to(self.global_scale_v1[..., None, :], (*self._leading(), 1, w.shape[-1]))
        overall = nibbles.by_strip(by_channel.repeat(2, -2), together=2)
        inverses = reciprocal(self.scales_v1.view(E4M3).astype(jnp.float32) * overall)
        words = _move_bits(nibbles.pack_encoded(lambda w, inverses: _encoded(w * inverses), w, inverses))
        return lax.optimization_barrier(words)  # XLA would otherwise split the kernel to suit a later `dequantize`.

    def _exponent(self) -> Array:
        if self.format == "nvfp4":
            return exponent_above(self.global_scale_v1) + 12
        return jnp.where(self.scales_v1 == E8M0_NAN, 0, self.scales_v1).max(initial=0).astype(jnp.int32) - E8M0_BIAS + 3

    def _times_power_of_two(self, exponent: Array) -> Self:
        if self.format == "nvfp4":
            return dataclasses.replace(self, global_scale_v1=jnp.ldexp(self.global_scale_v1, exponent))
        shifted = jnp.clip(self.scales_v1.astype(jnp.int32) + exponent, 0, E8M0_NAN - 1).astype(jnp.uint8)
        return dataclasses.replace(self, scales_v1=jnp.where(self.scales_v1 == E8M0_NAN, self.scales_v1, shifted))

    def _buffers(self) -> tuple[Array, dict[str, Array | None]]:
        scales = {"scales": lax.collapse(self.scales_v1, 2), "channel_scales": self.global_scale_v1}
        return lax.collapse(self.packed_v1, 2), scales

    def _attributes(self) -> dict[str, int]:
        return {"group_size": self.group_size}

    def _in_stored_dtypes(self) -> Self:
        return dataclasses.replace(
            self,
            packed_v1=self._restored("packed_v1", jnp.int32, WIDE_INTEGERS),
            scales_v1=self._restored("scales_v1", jnp.uint8, HOLD_BYTES),
            global_scale_v1=self._restored("global_scale_v1", jnp.float32, dtypes(jnp.bfloat16, jnp.float64)),
        )

    def _blocks(self) -> tuple[int, int]:
        return CHANNELS, DEPTH

    def _check_whole_blocks(self) -> None:
        super()._check_whole_blocks()
        remedy = "shard it with .partition_spec()"
        expected = (*self.packed_v1.shape[:-1], CHANNELS * DEPTH // self.group_size)
        check.with_shape("an Fp4Array's scales", self.scales_v1, expected, remedy)
        if self.global_scale_v1 is not None and self.global_scale_v1.shape != (*self._leading(), 1):
            check.with_shape("an Fp4Array's global scale", self.global_scale_v1, self._stored_shape()[:-1], remedy)

    def _leaf_specs(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        overall = self.global_scale_v1
        if overall is not None:
            overall = spec(rows if overall.shape[-1] == self._stored_shape()[-2] else ())
        units = spec(rows, k, ())
        return dataclasses.replace(self, packed_v1=units, scales_v1=units, global_scale_v1=overall)

    def _options(self) -> str:
        return f"format={self.format!r}"


def quantize_fp4(
    w: ArrayLike, *, format: Literal["mxfp4", "nvfp4"] = "mxfp4", implementation: Implementation = None
) -> Fp4Array:
    """Rounds a weight, `[..., k, n]`, to the nearest E2M1 float in each group along `k`.

    In "mxfp4", 32 values share the least power of two that brings them within 6. In "nvfp4", 16 values share an e4m3
    scale, and each matrix has a float32 one. A group that holds NaN or infinity becomes NaN.
    `implementation` is as in `grouped_matmul`. Both give the same bits.
    """
    w = check.float_array("w", w)
    if w.ndim < 2:
        raise ValueError(f"w must have shape [..., k, n], got {w.shape}.")
    if format not in ("mxfp4", "nvfp4"):
        raise ValueError(f'format must be "mxfp4" or "nvfp4", got {format!r}.')
    w = without_gradient("quantize_fp4", w)
    spans_devices = format == "nvfp4" and any(spec_of(w)[-2:])
    op = QuantizeFp4(implementation=implementation, format=format)
    return nibbles.quantize_shards(op, w, _global_scale(w) if spans_devices else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeFp4(Conversion):
    """NVFP4's global scale is found too, unless it is given."""

    name = "quantize_fp4"

    format: str

    def portable(self, operands: ConversionOperands) -> Fp4Array:
        _, w, given = operands
        if self.format == "mxfp4":
            return dataclasses.replace(_quantize_mxfp4(w), _is_bare=True)
        return dataclasses.replace(_quantize_nvfp4(w, _global_scale(w) if given is None else given), _is_bare=True)


@jax.jit
def _quantize_mxfp4(w: Array) -> Fp4Array:
    k = w.shape[-2]
    groups = nibbles.in_groups(w, ceil_div(k, _MX_GROUP), _MX_GROUP)
    largest = (groups.view(jnp.int32) & 0x7FFFFFFF).max(-2, initial=0)
    # 6 is 1.5 * 2**2, so a significand over 1.5 takes the next power. Past 252, rounding up would overflow float32.
    exponents = jnp.clip(((largest + 0x3FFFFF) >> 23) - 2, 0, 252)
    finite = jnp.isfinite(largest.view(jnp.float32))
    inverses = jnp.where(finite, ((2 * E8M0_BIAS - exponents) << 23).view(jnp.float32), jnp.nan)
    scales = jnp.where(finite, exponents, E8M0_NAN).astype(jnp.uint8)
    return _packed(nibbles.ungrouped(_encoded(groups * inverses[..., None, :]), k), scales, None)


@jax.jit
def _global_scale(w: Array) -> Array:
    """The global scale that gives the largest group of each matrix the largest scale."""
    magnitudes = jnp.abs(w.astype(jnp.float32))
    largest = jnp.where(jnp.isfinite(magnitudes), magnitudes, 0).max((-2, -1), initial=0)
    return jnp.maximum(largest * (1 / (_LARGEST * LARGEST_E4M3)), SMALLEST_SCALE)


@jax.jit
def _quantize_nvfp4(w: Array, global_scale: Array) -> Fp4Array:
    k, overall = w.shape[-2], global_scale[..., None, None]
    groups = nibbles.in_groups(w, ceil_div(k, _NV_GROUP), _NV_GROUP)
    scales = jnp.abs(groups).max(-2, initial=0) * reciprocal(_LARGEST * overall)
    scales = jnp.clip(scales, float(jnp.finfo(E4M3).smallest_subnormal), LARGEST_E4M3)
    # The codes are chosen for the scales as they will be stored. A pair of casts could be optimised away.
    stored = lax.optimization_barrier(jnp.where(jnp.isfinite(groups).all(-2), scales, jnp.nan).astype(E4M3))
    codes = _encoded(groups * reciprocal(stored.astype(jnp.float32) * overall)[..., None, :])
    return _packed(nibbles.ungrouped(codes, k), stored, global_scale[..., None])


@jax.jit
def _packed(codes: Array, scales: Array, global_scale: Array | None) -> Any:
    k, n = codes.shape[-2:]
    return Fp4Array(
        packed_v1=_move_bits(nibbles.pack(codes)),
        scales_v1=nibbles.by_strip(scales.view(jnp.uint8), 1 if global_scale is None else DEPTH // _NV_GROUP),
        global_scale_v1=global_scale,
        contract_axis=-2,
        uneven_lengths=(n if n % CHANNELS else None, k if k % DEPTH else None),
    )


def _move_bits(words: Array, *, back: bool = False) -> Array:
    """Takes words from whole nibbles to `_STORED_BITS`, or back, with one rotation for each distance that bits move."""
    masks: dict[int, int] = collections.defaultdict(int)
    for half, (bit, place) in itertools.product((0, 16), enumerate(itertools.chain(*_STORED_BITS))):
        source, target = (place, bit) if back else (bit, place)
        masks[(target - source) % 32] |= 1 << (half + source) % 32
    parts = {distance: words.view(jnp.uint32) & np.uint32(mask) for distance, mask in masks.items()}
    rotated = (part << distance | part >> -distance % 32 for distance, part in parts.items())
    return functools.reduce(operator.or_, rotated).view(jnp.int32)


def _codes(words: Array) -> Array:
    """The eight codes of each word. Each is taken straight from its bits, so that XLA keeps no copy of the words."""
    places = np.concatenate([_STORED_BITS, np.add(_STORED_BITS, 16) % 32]).astype(np.int32).T
    bits = (words[..., None] >> np.expand_dims(place, tuple(range(words.ndim))) & 1 for place in places)
    return functools.reduce(operator.or_, (bit << place for place, bit in enumerate(bits)))


def _encoded(real: Array) -> Array:
    """The nearest codes. Ties go to the even one, and NaN to 0."""
    size = jnp.minimum(jnp.where(jnp.isnan(real), 0, jnp.abs(real)), _LARGEST)
    # The steps are 0.5 below 2, then 1 below 4, and then 2.
    codes = jnp.where(size < 2, jnp.round(2 * size), jnp.where(size < 4, jnp.round(size) + 2, jnp.round(size / 2) + 4))
    codes = codes.astype(jnp.uint8)
    return jnp.where(real < 0, codes + _SIGN, codes)


def _nearest_mxfp4(w: Array, e8m0: Array) -> Array:
    """Divides by the scale in two steps, since the extreme ones, or their inverses, are subnormal."""
    exponent = E8M0_BIAS - e8m0.astype(jnp.int32)
    first, second = (((part + E8M0_BIAS) << 23).view(jnp.float32) for part in (exponent >> 1, (exponent + 1) >> 1))
    return _encoded(jnp.where(e8m0 == E8M0_NAN, 0, w * first * second))


def _decoded(codes: Array, e8m0: ArrayLike) -> Array:
    """Codes times E8M0 bytes, in float32. It is put together from bits, since arithmetic may flush subnormals."""
    codes, scales = codes.astype(jnp.int32), jnp.asarray(e8m0, jnp.int32)
    magnitude = codes & 7
    exponent = (magnitude >> 1) - 1 + scales
    fraction = jnp.where(magnitude > 1, (magnitude & 1) << 22, 0)
    bits = jnp.where(exponent > 0, exponent << 23 | fraction, (0x800000 | fraction) >> jnp.maximum(1 - exponent, 0))
    bits = jnp.where(magnitude == 0, 0, jnp.where(exponent >= 255, 0x7F800000, bits))
    return jnp.where(scales == E8M0_NAN, 0x7FC00000, bits | (codes & _SIGN) << 28).view(jnp.float32)


def _as_codes(values: Any) -> Array:
    if getattr(values, "dtype", None) == jnp.float4_e2m1fn:
        return lax.bitcast_convert_type(values, jnp.uint4).astype(jnp.uint8)
    return nibbles.as_nibbles("values", values, "quantize_fp4", "unpack bytes to one code each, low nibble first")


def _as_global_scale(value: Any, leading: tuple[int, ...], n: int) -> Array:
    """The global scale in the shape in which it is stored, `[..., 1]` or `[..., n]`."""
    value = 1.0 if value is None else float(value) if isinstance(value, int) else value
    scale = check.float_array("global_scale", value).astype(jnp.float32)
    if scale.shape == leading:
        return scale[..., None]
    if scale.ndim == 0:
        return jnp.broadcast_to(scale, (*leading, 1))
    if scale.shape not in ((*leading, 1), (*leading, n)):
        raise ValueError(
            f"global_scale must have shape {leading}, one for each matrix, or {(*leading, n)}, one for each channel, "
            f"got {scale.shape}."
        )
    return scale
