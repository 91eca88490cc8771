"""The sweep's arguments. Each is a shape until it is timed, and is then filled from a few random samples."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc

QUANTIZERS: dict[str, Callable[[jax.Array], Any]] = {
    "fp8": jc.quantize_fp8,
    "fp8 by channel": functools.partial(jc.quantize_fp8, block=(1, None)),
    "int4": jc.quantize_int4,
    "int4 with zero points": functools.partial(jc.quantize_int4, group_size=64, symmetric=False),
    "mxfp4": jc.quantize_fp4,
    "nvfp4": functools.partial(jc.quantize_fp4, format="nvfp4"),
    "compressed": jc.compress,
}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A random array, in a format of `QUANTIZERS` or in none."""

    shape: tuple[int, ...]
    dtype: Any
    format: str | None = None
    share_read: float = 1

    def stacked(self, count: int) -> "Operand":
        return dataclasses.replace(self, shape=(count, *self.shape))

    @property
    def nbytes(self) -> float:
        """Scales are left out."""
        packed = 1.5 if self.format == "compressed" else 1 if "fp8" in (self.format or "") else 0.5
        itemsize = packed if self.format else jnp.dtype(self.dtype).itemsize
        return math.prod(self.shape) * itemsize

    def abstract(self) -> Any:
        if self.format == "compressed":
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self.on_host())
        floats = jax.ShapeDtypeStruct(self.shape, self.dtype)
        return jax.eval_shape(QUANTIZERS[self.format], floats) if self.format else floats

    def on_host(self) -> Any:
        if self.format == "compressed":  # Its shapes depend on its values, so one real matrix is repeated.
            one = _compressed(self.shape[-2:])
            return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (*self.shape[:-2], *leaf.shape)), one)
        shapes, tree = jax.tree.flatten(self.abstract())
        pool = functools.partial(_pool, self.format, jnp.dtype(self.dtype))
        return tree.unflatten(pool(i, s.size.bit_length())[: s.size].reshape(s.shape) for i, s in enumerate(shapes))


@functools.lru_cache(4)
def _compressed(shape: tuple[int, ...]) -> Any:
    return jax.device_get(jc.compress(Operand(shape, jnp.bfloat16).on_host()))


@functools.cache
def _sample(format: str | None, dtype: np.dtype) -> list[np.ndarray]:
    floats = (np.random.default_rng(0).standard_normal((1, 1024, 1024), np.float32) / 16).astype(dtype)
    return [np.asarray(leaf).ravel() for leaf in jax.tree.leaves(QUANTIZERS[format](floats) if format else floats)]


@functools.cache
def _pool(format: str | None, dtype: np.dtype, leaf: int, bits: int) -> np.ndarray:
    """Returns a leaf of a small random weight, repeated to at least `2**bits` elements."""
    sample = _sample(format, dtype)[leaf]
    return np.tile(sample, -(-(2**bits) // sample.size))
