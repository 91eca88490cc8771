"""Bfloat16 weights in about 12 bits, with every bit kept."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import MeshAxes
from jax_cutlass._formats import float12, stand_ins
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.float12 import DEPTH, HEADER_WORDS, WORDS
from jax_cutlass._formats.format import COMPRESSED
from jax_cutlass._formats.nibbles import WIDE_INTEGERS
from jax_cutlass._formats.packed import CHANNELS, Packed

_LEAVES = "packed_v1", "scales_v1", "overflow_v1"


@stand_ins.register
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompressedArray(Packed):
    """Bfloat16 weights in about 12 bits each. Make one with `compress`.

    `dequantize(jnp.bfloat16)` gives back the very bits that were compressed.
    """

    _format = COMPRESSED
    _depth = DEPTH
    _words = WORDS
    _tagged_leaf = "tag_v1"

    overflow_v1: Any
    tag_v1: Any = None

    @classmethod
    def abstract(cls, shape: Sequence[int], *, overflow: int | None = None) -> Self:
        """What `compress` gives for a weight of `shape`, with `jax.ShapeDtypeStruct`s as its leaves.

        It serves as a checkpoint's target, or to compile ahead. `overflow` is the length of each matrix's list of
        further corrections, which an array's `repr` shows. The default is the least, which most trained weights have.
        """
        if len(shape) < 2:
            raise ValueError(f"shape must be [..., k, n], got {tuple(shape)}.")
        *leading, k, n = shape
        blocks = *leading, ceil_div(n, CHANNELS), ceil_div(k, DEPTH)
        length = least_overflow(k, n) if overflow is None else check.count("overflow", overflow)
        shapes = (*blocks, WORDS), (*blocks, HEADER_WORDS), (*leading, length)
        return cls._of(k, n, *(jax.ShapeDtypeStruct(own, jnp.int32) for own in shapes))

    @classmethod
    def _of(cls, k: int, n: int, *leaves: Any) -> Self:
        lengths = n if n % CHANNELS else None, k if k % DEPTH else None
        return cls(**dict(zip(_LEAVES, leaves, strict=True)), contract_axis=-2, uneven_lengths=lengths)

    def _leaves(self) -> tuple[Array, ...]:
        return tuple(getattr(self, name) for name in _LEAVES)

    def _dequantize_stored(self) -> Array:
        return (self if self.contract_axis == -1 else self.mT)._dequantize_share(jnp.dtype(jnp.float32))

    def _dequantize_share(self, dtype: jnp.dtype) -> Array:
        decode = float12.decode
        for _ in self._leading():
            decode = jax.vmap(decode)
        n, k = self._stored_shape()[-2:]
        bits = decode(self.packed_v1, self.scales_v1, self.overflow_v1)[..., :k, :n]
        bits = bits if self.contract_axis == -2 else bits.mT
        if dtype == jnp.bfloat16:
            return bits.view(dtype)
        return (bits.astype(jnp.uint32) << 16).view(jnp.float32).astype(dtype)

    def _with_overflow(self, overflow: Array, moved: int = 0) -> Self:
        """This array with another list, in which its corrections come `moved` places later."""
        headers = self.scales_v1
        if moved:
            headers = float12.with_starts(headers, float12.overflow_runs(headers)[0] + jnp.uint32(moved))
        return dataclasses.replace(self, scales_v1=headers, overflow_v1=overflow)

    def _buffers(self) -> tuple[Array, dict[str, Array | None]]:
        return lax.collapse(self.packed_v1, 2), {
            "scales": lax.collapse(self.scales_v1, 2),
            "overflow": self.overflow_v1,
        }

    def _attributes(self) -> dict[str, int]:
        return {"group_size": DEPTH}

    def _in_stored_dtypes(self) -> Self:
        return dataclasses.replace(self, **{name: self._restored(name, jnp.int32, WIDE_INTEGERS) for name in _LEAVES})

    def _blocks(self) -> tuple[int, int]:
        return CHANNELS, DEPTH

    def _check_whole_blocks(self) -> None:
        super()._check_whole_blocks()
        remedy = "shard it with .partition_spec()"
        check.with_shape(
            "a CompressedArray's scales", self.scales_v1, (*self.packed_v1.shape[:-1], HEADER_WORDS), remedy
        )
        lists = *self._leading(), *self.overflow_v1.shape[-1:]
        check.with_shape("a CompressedArray's overflow", self.overflow_v1, lists, remedy)

    def _leaf_specs(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        return dataclasses.replace(self, packed_v1=spec(rows, k, ()), scales_v1=spec(rows, k, ()), overflow_v1=spec(()))

    def _options(self) -> str:
        return f"overflow={self.overflow_v1.shape[-1]}"


def with_equal_lists(parts: Sequence[CompressedArray]) -> list[CompressedArray]:
    """Pads the overflow lists to the longest, for a join along a leading axis."""
    longest = max(part.overflow_v1.shape[-1] for part in parts)
    return [part._with_overflow(padded_list(part.overflow_v1, longest)) for part in parts]


def with_one_list(parts: Sequence[CompressedArray]) -> list[CompressedArray]:
    """Gives each part all their overflow lists, one after another, for a join along `k` or `n`."""
    joined, lengths = (
        jnp.concatenate([part.overflow_v1 for part in parts], -1),
        [p.overflow_v1.shape[-1] for p in parts],
    )
    return [part._with_overflow(joined, sum(lengths[:place])) for place, part in enumerate(parts)]


def padded_list(overflow: Array, length: int) -> Array:
    return jnp.pad(overflow, [*[(0, 0)] * (overflow.ndim - 1), (0, length - overflow.shape[-1])])


def least_overflow(k: int, n: int) -> int:
    """Returns room for the few blocks that overflow in trained weights, so that most layers have one shape."""
    return 1 << max((ceil_div(k, DEPTH) * ceil_div(n, CHANNELS)).bit_length() - 3, 2)
