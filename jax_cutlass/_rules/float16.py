"""Keeps intermediate values from overflowing or vanishing in float16. Bfloat16 has float32's range, and needs none."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

_LARGEST_EXPONENT = 15


def narrowed(values: Array, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """`values / unit` in `dtype`, and the power of two `unit` that makes them fit. It is None if a cast will do."""
    if dtype != jnp.float16 or values.dtype.itemsize == 1 or values.dtype == dtype:
        return values.astype(dtype), None
    values = values.astype(jnp.float32)
    exponent = _exponent(values)
    unit = jnp.ldexp(jnp.float32(1), exponent - jnp.clip(exponent, 0, _LARGEST_EXPONENT))
    return (values / unit).astype(dtype), unit


def _exponent(values: Array) -> Array:
    """That of the least power of two above every finite magnitude in `values`."""
    values = jnp.abs(lax.stop_gradient(values))
    return jnp.clip(jnp.frexp(jnp.where(jnp.isfinite(values), values, 0).max(initial=0))[1], -100, 127)
