"""The numbers that W4A8 multiplies."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cutlass._formats.format import INT4, MXFP4
from jax_cutlass._formats.fp8 import E4M3

_STAGE = 128
_FLOAT16_BITS, _E4M3_BITS = 11, 4
_LEAST_EXPONENT = 10  # With this biased exponent, a scale times e4m3's least number is still a normal float32.


def rounded_rows(x: Array) -> Array:
    """Returns `[rows, k]` in float32, rounded to e4m3 with one scale for each row.

    The scale is the least power of two that brings the row within 448, so 16 bits hold the result exactly. A row with
    infinity or NaN becomes NaN. cpp/kernels/quantize/round_rows.cu must give the same numbers.
    """
    limit = jnp.float32(1.875 * 2.0 ** (15 if x.dtype == jnp.float16 else 127))  # No number may round up to infinity.
    x = x.astype(jnp.float32)
    largest = (x.view(jnp.int32) & 0x7FFFFFFF).max(-1, keepdims=True, initial=0)
    exponent = jnp.maximum(((jnp.minimum(largest, limit.view(jnp.int32)) + 0x1FFFFF) >> 23) - 8, _LEAST_EXPONENT)
    scale, inverse = ((biased << 23).view(jnp.float32) for biased in (exponent, 254 - exponent))
    # A pair of casts could be optimised away.
    values = lax.optimization_barrier((jnp.clip(x, -limit, limit) * inverse).astype(E4M3))
    return values.astype(jnp.float32) * jnp.where(jnp.isfinite(largest.view(jnp.float32)), scale, jnp.nan)


def keeps_weights(w: Any) -> bool:
    """Whether W4A8 multiplies this weight exactly. INT4's scales multiply the sums if its groups are long enough."""
    return w._format == MXFP4 or (w._format == INT4 and (w.group_size or _STAGE) % _STAGE == 0)


def rounded_weights(w: Any) -> Array:
    """Returns 4-bit weights in float32, each exact or else rounded to four significant bits, whatever its exponent.

    INT4's are scaled in float16's precision first. NVFP4's are rounded in units of 1.5 times the global scale, which
    keeps the codes 1.5, 3 and 6 exact. cpp/kernels/formats/rounded.cuh must give the same numbers.
    """
    if keeps_weights(w):
        return w.dequantize(jnp.float32)
    if w._format == INT4:
        scales = w.scales_v1.astype(jnp.float32)
        short = _rounded(scales, _FLOAT16_BITS)
        exact = dataclasses.replace(w, scales_v1=jnp.where(jnp.isinf(short), scales, short)).dequantize(jnp.float32)
        return _rounded(_rounded(exact, _FLOAT16_BITS), _E4M3_BITS)
    unscaled = dataclasses.replace(w, global_scale_v1=jnp.ones_like(w.global_scale_v1)).dequantize(jnp.float32)
    overall = jnp.expand_dims(w.global_scale_v1, w.contract_axis)
    return _rounded(unscaled / 1.5, _E4M3_BITS) * 1.5 * overall


def _rounded(numbers: Array, significant_bits: int) -> Array:
    return lax.reduce_precision(numbers, exponent_bits=8, mantissa_bits=significant_bits - 1)
