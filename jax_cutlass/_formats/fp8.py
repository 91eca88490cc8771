"""FP8 values with a scale for each block."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import MeshAxes
from jax_cutlass._formats.base import WHOLE_CHANNEL, Quantized, ceil_div, dtypes, exponent_above, pad_to, static
from jax_cutlass._formats.format import BLOCK_FP8, CHANNEL_FP8, ROW_FP8, Format
from jax_cutlass._formats.reciprocal import reciprocal

Block = tuple[int, int | None]

BLOCK = 128
WEIGHT_BLOCK, ACTIVATION_BLOCK = (BLOCK, BLOCK), (1, BLOCK)
CHANNEL_BLOCK = (1, None)
"""This block spans all of k, so it is a weight's channel or an activation's token."""
E4M3 = jnp.dtype(jnp.float8_e4m3fn)
FP8_DTYPES = (E4M3, jnp.dtype(jnp.float8_e5m2))

LARGEST_E4M3 = 448
SMALLEST_SCALE = 2.0**-100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fp8Array(Quantized):
    """An array of e4m3 values, with a float32 scale for each block. Make one with `quantize_fp8` or `from_parts`."""

    _codes_leaf = "values_v1"

    values_v1: Any
    scales_v1: Any
    block: tuple[int, int | None] = static()
    """A block's length across `k` and along it, where None is all of `k`."""

    @classmethod
    def from_parts(
        cls,
        values: ArrayLike,
        scales: ArrayLike,
        *,
        block: Block = WEIGHT_BLOCK,
        contract_axis: int | None = None,
    ) -> Self:
        """The array `values * scales`. `values` is float8_e4m3fn, and `scales` has one float for each block.

        `block` and `contract_axis` are as in `quantize_fp8`. With `block=(1, None)`, `scales` may have length 1 on
        both of the last axes, for one scale in each matrix, or be a scalar.
        """
        values, scales = check.as_array("values", values), check.float_array("scales", scales)
        if values.dtype != E4M3:
            raise TypeError(f"values must be float8_e4m3fn, got {values.dtype}: use quantize_fp8 for a float array.")
        block, axis = check_blocks("values", values.shape, block, contract_axis)
        stored = values if axis == -1 else values.mT
        *leading, rows, k = stored.shape
        step = 1 if axis == -1 else -1
        blocks = (*leading, *(ceil_div(rows, block[0]), _blocks_along(k, block))[::step])
        if block == CHANNEL_BLOCK and scales.shape in ((), (*leading, 1, 1)):
            scales = jnp.broadcast_to(scales, blocks)
        sides = (block[0], block[1] or k)[::step]
        check.with_shape("scales", scales, blocks, f"one for each {sides[0]}x{sides[1]} block of {values.shape}")
        scales = _stored_scales(scales if axis == -1 else scales.mT, block)
        return cls._from_stored(stored, scales.astype(jnp.float32), block, axis)

    def to_parts(self) -> tuple[Array, Array]:
        """`(values, scales)`, as `from_parts` takes them."""
        array = self._checked()
        return self._oriented(array.values_v1), self._oriented(_stored_scales(array.scales_v1, self.block))

    @classmethod
    def _from_stored(cls, values: Any, scales: Any, block: Block, contract_axis: int) -> Self:
        sides = zip(values.shape[-2:], block, strict=True)
        rows, k = (length if side and length % side else None for length, side in sides)
        return cls(
            values_v1=values, scales_v1=scales, block=block, contract_axis=contract_axis, uneven_lengths=(rows, k)
        )

    @property
    def _format(self) -> Format:
        return {WEIGHT_BLOCK: BLOCK_FP8, ACTIVATION_BLOCK: ROW_FP8, CHANNEL_BLOCK: CHANNEL_FP8}[self.block]

    def _along_other_axis(self) -> Self:
        assert self._format.transposes, "only square blocks are the same along both axes"
        return self._from_stored(self.values_v1.mT, self.scales_v1.mT, self.block, -3 - self.contract_axis)

    def _buffers(self) -> tuple[Array, dict[str, Array | None]]:
        return self.values_v1, {"scales": self.scales_v1}

    def _weight_buffers(self) -> tuple[Array, dict[str, Array | None]]:
        return self._buffers() if self.block[1] else (self.values_v1, {"channel_scales": self.scales_v1[:, 0]})

    def _attributes(self) -> dict[str, int]:
        return {"block_rows": self.block[0]} | ({} if self.block[1] else {"group_size": WHOLE_CHANNEL})

    def _leading(self) -> tuple[int, ...]:
        return self.values_v1.shape[:-2]

    def _padded_lengths(self) -> tuple[int, int]:
        return self.values_v1.shape[-2:]

    def _padding(self) -> tuple[int, int]:
        return 1, 1

    def _has_its_axes(self) -> bool:
        return len(self.values_v1.shape) >= 2

    def _in_stored_dtypes(self) -> Self:
        # Bfloat16 rounds a scale as it would a weight. In float16 the scales of small weights vanish.
        return dataclasses.replace(
            self,
            values_v1=self._restored("values_v1", E4M3, check.FLOATS),
            scales_v1=self._restored("scales_v1", jnp.float32, dtypes(jnp.bfloat16, jnp.float64)),
        )

    def _blocks(self) -> tuple[int, int]:
        return self.block[0], self.block[1] or 1

    def _check_whole_blocks(self) -> None:
        super()._check_whole_blocks()
        expected = scales_shape(self.values_v1.shape, self.block)
        check.with_shape("an Fp8Array's scales", self.scales_v1, expected, "shard it with .partition_spec()")

    def _leaf_specs(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        scales = spec(rows, k) if self.block == WEIGHT_BLOCK else spec(k if self.block[1] else (), rows)
        return dataclasses.replace(self, values_v1=spec(rows, k), scales_v1=scales)

    def _exponent(self) -> Array:
        return exponent_above(self.scales_v1) + 9

    def _times_power_of_two(self, exponent: Array) -> Self:
        return dataclasses.replace(self, scales_v1=jnp.ldexp(self.scales_v1, exponent))

    def _dequantize_stored(self) -> Array:
        self._check_whole_blocks()
        return self.values_v1.astype(jnp.float32) * self._spread(self.scales_v1)

    def _nearest_codes(self, w: Array) -> Array:
        real = w.mT.astype(jnp.float32) * self._spread(reciprocal(jnp.where(self.scales_v1 == 0, 1, self.scales_v1)))
        return jnp.clip(real, -LARGEST_E4M3, LARGEST_E4M3).astype(E4M3)

    def _spread(self, per_block: Array) -> Array:
        rows, k = self.values_v1.shape[-2:]
        scales = _stored_scales(per_block, self.block).repeat(self.block[0], -2).repeat(self.block[1] or 1, -1)
        return scales[..., :rows, :k]

    def _options(self) -> str:
        return f"block={self.block}"


def check_blocks(name: str, shape: tuple[int, ...], block: Any, contract_axis: Any) -> tuple[Block, int]:
    """`block` as a tuple, and `contract_axis` as -1 or -2."""
    if len(shape) < 2:
        raise ValueError(f"{name} must have at least two axes, got shape {shape}: add one, as in {name}[None].")
    blocks = WEIGHT_BLOCK, ACTIVATION_BLOCK, CHANNEL_BLOCK
    if not isinstance(block, tuple | list) or tuple(block) not in blocks:
        raise ValueError(
            "block must be (128, 128), for a weight, or (1, 128), for an activation, or (1, None), for one scale in "
            f"each channel or token, got {block!r}."
        )
    block = blocks[blocks.index(tuple(block))]
    if contract_axis is None:
        return block, -1 if block == ACTIVATION_BLOCK else -2
    if contract_axis not in (-1, -2, len(shape) - 1, len(shape) - 2):
        raise ValueError(f"contract_axis must be one of the last two axes, -1 or -2, got {contract_axis!r}.")
    return block, int(contract_axis) % len(shape) - len(shape)


def scales_shape(stored: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The shape of the stored scales, for values of the `stored` shape."""
    *leading, rows, k = stored
    blocks = _blocks_along(k, block)
    return (*leading, ceil_div(rows, BLOCK), blocks) if block == WEIGHT_BLOCK else (*leading, blocks, rows)


def quantize_blocks(a: Array, block: Block, contract_axis: int) -> Fp8Array:
    """The portable path of `quantize_fp8`. cpp/kernels/quantize/quantize.cu must give the same bits."""
    a = a if contract_axis == -1 else a.mT
    blocks = _in_blocks(a.astype(jnp.float32), block)
    # Magnitudes are compared by their bits, so that NaN is the largest on every platform.
    largest = (blocks.view(jnp.int32) & 0x7FFFFFFF).max((-3, -1), initial=0).view(jnp.float32)
    scales = jnp.maximum(largest * jnp.float32(1 / LARGEST_E4M3), SMALLEST_SCALE)
    finite = jnp.isfinite(largest)
    inverses = jnp.where(finite, reciprocal(scales), jnp.nan)
    values = jnp.clip(blocks * inverses[..., None, :, None], -LARGEST_E4M3, LARGEST_E4M3).astype(E4M3)
    scales = _stored_scales(jnp.where(finite, scales, jnp.nan), block)
    return Fp8Array._from_stored(_unblocked(values, a.shape), scales, block, contract_axis)


def as_matrix(x: Fp8Array) -> Fp8Array:
    """An activation's leading axes, merged into its rows."""
    if x.ndim == 2:
        return x
    values, scales = x.to_parts()
    scales = jnp.repeat(scales, x.block[0], -2)[..., : x.shape[-2], :]
    values, scales = (part.reshape(math.prod(part.shape[:-1]), part.shape[-1]) for part in (values, scales))
    return Fp8Array.from_parts(values, scales, block=activation_block(x), contract_axis=-1)


def activation_block(operand: Any) -> Block:
    """The block of an activation that is as finely scaled along `k` as `operand` is, or will be once quantized."""
    return CHANNEL_BLOCK if isinstance(operand, Fp8Array) and operand.block == CHANNEL_BLOCK else ACTIVATION_BLOCK


def _stored_scales(scales: Array, block: Block) -> Array:
    """Turns `[..., row blocks, k blocks]` into the stored order, or back. An activation's loads then coalesce."""
    return scales if block == WEIGHT_BLOCK else scales.mT


def _blocks_along(k: int, block: Block) -> int:
    return 1 if block[1] is None else ceil_div(k, block[1])


def _in_blocks(stored: Array, block: Block) -> Array:
    if block[1] is None:
        return stored[..., None, None, :]
    *leading, rows, k = (padded := pad_to(stored, block[0], BLOCK)).shape
    return padded.reshape(*leading, rows // block[0], block[0], k // BLOCK, BLOCK)


def _unblocked(blocks: Array, shape: tuple[int, ...]) -> Array:
    padded = blocks.reshape(*shape[:-2], math.prod(blocks.shape[-4:-2]), math.prod(blocks.shape[-2:]))
    return padded[..., : shape[-2], : shape[-1]]
