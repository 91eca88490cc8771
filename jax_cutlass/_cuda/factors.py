"""Hands a product's factors, of any format, to a custom call."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_cutlass._cuda.operands import pad
from jax_cutlass._formats import FP8_DTYPES, Fp8Array, Int4Array, halves

_WHOLE_CHANNEL = 2**30  # A group size that no k reaches


def quantized_factors(x: Any, w: Any) -> tuple[dict[str, Array | None], dict[str, int]]:
    """The operands and attributes for an FP8 or INT4 weight, or a pair of them, with `k` last."""
    operands: dict[str, Array | None] = {"x": pad(x.values_v1 if isinstance(x, Fp8Array) else x)}
    attributes = {}
    if isinstance(x, Fp8Array):
        operands["x_scales"], attributes["x_block_rows"] = x.scales_v1, x.block[0]
    for name, half in zip(("w", "second_w"), halves(w), strict=False):
        if isinstance(half, Int4Array):
            leaves = {"": half.packed_v1, "_scales": half.scales_v1, "_zero_points": half.zero_points_v1}
            operands |= {name + suffix: _as_matrices(leaf) for suffix, leaf in leaves.items()}
            attributes["group_size"] = half.group_size or _WHOLE_CHANNEL
        elif isinstance(half, Fp8Array):
            operands |= {name: pad(half.values_v1), f"{name}_scales": half.scales_v1}
        else:
            operands[name] = pad(half)
    if not isinstance(halves(w)[0], Int4Array):  # A 16-bit x must be as long as the weights' padded rows.
        operands["x"] = pad(operands["x"], multiple=16)
    return operands, attributes


def format_of(x: Any, w: Any) -> str | None:
    """The name of a quantized format in the streamer's table, or "plain fp8", or None for 16 bits."""
    first = halves(w)[0]
    if isinstance(first, Int4Array):
        return "int4"
    if isinstance(first, Fp8Array):
        return "fp8 both" if isinstance(x, Fp8Array) else "fp8"
    return "plain fp8" if first.dtype in FP8_DTYPES else None


def element_of(x: Any, out_dtype: DTypeLike) -> jnp.dtype:
    """The 16-bit type of a kernel's bias, addend and result. With FP8 factors, the result decides."""
    if not isinstance(x, Fp8Array) and x.dtype.itemsize == 2:
        return x.dtype
    return jnp.dtype(jnp.float16 if out_dtype == jnp.float16 else jnp.bfloat16)


def _as_matrices(leaf: Array | None) -> Array | None:
    return None if leaf is None else leaf.reshape(*leaf.shape[:2], leaf.shape[2] * leaf.shape[3])
