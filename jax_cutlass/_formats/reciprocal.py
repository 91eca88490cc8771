"""Divides by a scale in a way that gives the same bits on every platform."""

import jax.numpy as jnp
from jax import Array, lax


def reciprocal(scales: Array) -> Array:
    """Returns `1 / scales` in float32, correctly rounded. Magnitudes are first clipped to 2**-126 and 2**125.

    XLA's division is a bit or two off on a GPU, and on a CPU it sometimes multiplies by a reciprocal itself.
    """
    scales = scales.astype(jnp.float32)
    bits = jnp.clip(jnp.abs(scales), 2.0**-126, 2.0**125).view(jnp.uint32)
    divisor = bits & 0x7FFFFF | 0x800000
    quotient, remainder = jnp.zeros_like(bits), jnp.full_like(bits, 0x800000)
    for _ in range(3):
        quotient, remainder = (quotient << 8) + lax.div(remainder << 8, divisor), lax.rem(remainder << 8, divisor)
    rounded = ((252 - (bits >> 23)) << 23) + quotient + (2 * remainder > divisor).astype(jnp.uint32)
    return jnp.where(jnp.isnan(scales), scales, jnp.copysign(rounded.view(jnp.float32), scales))
