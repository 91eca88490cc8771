"""Checks the factors of a product, which may be quantized."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_cutlass._core import arguments as check
from jax_cutlass._core.weight_uses import as_weight
from jax_cutlass._formats import FP8_DTYPES, Fp8Array, LowRank, Quantized, base_of, format_of, is_float
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK
from jax_cutlass._formats.recipes import Quantization, recipes_for


def factor(name: str, value: Any) -> Any:
    """Returns a float array, a plain FP8 one, or a quantized one, which takes no gradient."""
    if isinstance(value, Quantized):
        return lax.stop_gradient(value._checked())
    if isinstance(value, LowRank) and name not in ("x", "lhs"):
        return LowRank(factor(name, value.w), value.a, value.b)
    array = as_weight(check.as_array(name, value))
    return array if array.dtype in FP8_DTYPES else check.float_array(name, array)


def check_quantize(quantize: Any) -> Quantization:
    if quantize not in (None, "fp8"):
        raise ValueError(
            f'quantize must be "fp8" or None, got {quantize!r}. For 4 bits, pass quantize_int4(w) or '
            "quantize_fp4(w) as w."
        )
    return quantize


def is_master_weight(x: Any, w: Any) -> bool:
    """Whether `w` is float32 beside a 16-bit `x`."""
    return w.dtype == jnp.float32 and x.dtype in (jnp.bfloat16, jnp.float16)


def check_kinds(x: Any, name: str, w: Any, transpose_w: bool = False, *, x_name: str = "x") -> None:
    """Checks that some kernel multiplies these kinds of array."""
    w = base_of(w)
    if isinstance(x, Quantized) and not isinstance(x, Fp8Array):
        raise TypeError(
            f"{x_name} cannot be an {type(x).__name__}, which is for weights: pass {x_name}.dequantize(jnp.bfloat16)."
        )
    if isinstance(x, Fp8Array) and x.contract_axis != -1:
        raise ValueError(
            f"{x_name} is quantized along its rows, but k is its last axis: quantize it with contract_axis=-1."
        )
    if isinstance(w, Quantized):
        _check_quantized_weight(x_name, x, name, w, transpose_w)
    elif isinstance(x, Fp8Array):
        raise TypeError(
            f"{x_name} is an Fp8Array, so {name} must be one too, got {w.dtype}: pass quantize_fp8({name})."
        )
    elif x.dtype != w.dtype and (is_float(x) or is_float(w)) and not is_master_weight(x, w):
        # Promoting silently would take the product off the tensor cores.
        raise TypeError(
            f"{x_name} and {name} must share a dtype, got {x.dtype} and {w.dtype}: "
            f"cast one of them, as in {name}.astype({x_name}.dtype)."
        )


def check_contraction(x: Any, w: Any, transpose_w: bool) -> int:
    """Checks that `x` and `w` can be multiplied, and returns the result's width `n`."""
    k, n = w.shape[:-3:-1] if transpose_w else w.shape[-2:]
    if x.shape[-1] != k:
        hint = f" Did you mean transpose_w={not transpose_w}?" if x.shape[-1] == n else ""
        raise ValueError(
            f"x and w must agree on k, but x {x.shape} has k={x.shape[-1]} and w {w.shape} has k={k} "
            f"with transpose_w={transpose_w}.{hint}"
        )
    check_kinds(x, "w", w, transpose_w)
    return n


def _check_quantized_weight(x_name: str, x: Any, name: str, w: Quantized, transpose_w: bool) -> None:
    if isinstance(w, Fp8Array) and w.block == ACTIVATION_BLOCK:
        raise ValueError(
            f"{name} has block={w.block}, which is for activations: quantize it with block=(128, 128) or (1, None)."
        )
    if not recipes_for(format_of(x), format_of(w), None):
        kind = "an Fp8Array" if isinstance(x, Fp8Array) else x.dtype
        raise TypeError(
            f"{name} is an {type(w).__name__}, which cannot multiply {x_name} as {kind}: pass {x_name} in 16 bits."
        )
    if w.contract_axis != (-1 if transpose_w else -2):
        raise ValueError(
            f"{name} is quantized along axis {w.contract_axis}, but this product sums over its other axis. Pass "
            f"{name}.mT if it is the wrong way round; if not, quantize the float weight as [k, n]."
        )
