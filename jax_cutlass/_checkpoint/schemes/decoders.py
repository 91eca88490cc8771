"""Turns one matrix's stored parts into an array, on a device."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cutlass._checkpoint.schemes.bits import Packing
from jax_cutlass._checkpoint.transfer.sources import Decoder
from jax_cutlass._formats import Fp4Array, Fp8Array, Int4Array, Matrix
from jax_cutlass._formats.fp8 import E4M3, Block

DEQUANTIZED = jnp.dtype(jnp.bfloat16)
FLOATS = "floats"


@dataclasses.dataclass(frozen=True)
class Plain:
    dtype: np.dtype
    gives = FLOATS

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        return parts["codes"][:n, :k].astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Scaled:
    """Computes `(codes - zero_points) * scales` as floats, for any width and any blocks."""

    block: tuple[int | None, int | None]
    """A side of None is the whole axis."""
    packing: Packing | None = None
    middle: int = 0
    """This is the zero point, if none is stored."""
    gives = FLOATS

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        def spread(per_block: Array) -> Array:
            rows = _repeated(per_block.astype(jnp.float32), self.block[0], n, 0)
            return rows[:, parts["g_idx"][0, :k]] if "g_idx" in parts else _repeated(rows, self.block[1], k, 1)

        codes = self.packing.unpack(parts["codes"]) if self.packing else parts["codes"]
        zero_points = spread(parts["zero_points"]) if "zero_points" in parts else self.middle
        return ((codes[:n, :k].astype(jnp.float32) - zero_points) * spread(parts["scales"])).astype(DEQUANTIZED)


@dataclasses.dataclass(frozen=True)
class Int4:
    packing: Packing
    group_size: int
    gives = "INT4"

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        codes = self.packing.unpack(parts["codes"])[:n, :k]
        order = parts["order"][0] if "order" in parts else None
        zero_points = parts["zero_points"].mT if "zero_points" in parts else None
        values = codes.mT if order is None else codes.mT[order]
        array = Int4Array.from_parts(values, parts["scales"].mT, zero_points, group_size=self.group_size).mT
        return array if order is None else array._with_k_order(order)


@dataclasses.dataclass(frozen=True)
class Fp4:
    scale_dtype: Any
    dequantize: bool
    along_n: bool = False
    """Whether the groups run along the output channels."""

    @property
    def gives(self) -> str:
        return FLOATS if self.dequantize else "NVFP4" if self.scale_dtype == E4M3 else "MXFP4"

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        if self.along_n:
            swapped = {name: part.mT for name, part in parts.items()}
            return Fp4(self.scale_dtype, self.dequantize)(swapped, k, n).mT
        codes = Packing(4).unpack(parts["codes"])[:n, :k]
        overall = parts["global_scale"][:, 0] if "global_scale" in parts else None
        array = Fp4Array.from_parts(codes.mT, parts["scales"].view(self.scale_dtype).mT, overall).mT
        return array.dequantize(DEQUANTIZED) if self.dequantize else array


@dataclasses.dataclass(frozen=True)
class Fp8:
    block: Block

    @property
    def gives(self) -> str:
        return "FP8 in blocks" if self.block[1] else "FP8 by channel"

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        return Fp8Array.from_parts(parts["codes"], parts["scales"], block=self.block, contract_axis=-1)


@dataclasses.dataclass(frozen=True)
class Deinterleaved:
    """Puts the even rows of a dequantized matrix before the odd ones. It must be given all the rows."""

    inner: Decoder
    gives = FLOATS

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        rows: Any = self.inner(parts, n, k)
        return jnp.concatenate([rows[::2], rows[1::2]])


@dataclasses.dataclass(frozen=True)
class Half:
    """Keeps the first (0) or the second (1) half of a dequantized matrix's rows. It must be given all the rows."""

    inner: Decoder
    half: int
    gives = FLOATS

    def __call__(self, parts: dict[str, Array], n: int, k: int) -> Matrix:
        rows: Any = self.inner(parts, 2 * n, k)
        return rows[self.half * n :][:n]


def _repeated(per_block: Array, side: int | None, length: int, axis: int) -> Array:
    """Along a whole axis, one value is left to broadcast."""
    if side is None:
        return per_block
    return jnp.repeat(per_block, side, axis)[(slice(None),) * axis + (slice(length),)]
