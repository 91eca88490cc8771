"""The grouped products that have an activation, or its derivative, in their epilogue."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import call
from jax_cutlass._cuda.factors import format_of, quantized_factors
from jax_cutlass._cuda.operands import Halves, aligned, as_kernel_dtype, count_work_rows, pad, pad_halves, unpad_halves
from jax_cutlass._cuda.plan import plan_product
from jax_cutlass._formats import halves
from jax_cutlass._formats.base import ceil_div

# The values of `Activation` in cpp/kernels/common/types.h.
FUNCTIONS = {"silu": 0, "swiglu": 0, "gelu": 1, "geglu": 1, "relu": 2}
GATED = ("swiglu", "geglu")

# The kernel leaves a partial row dot for each of the 4 warps that share 128 columns.
_ROW_DOT_WARPS, _ROW_DOT_COLUMNS = 4, 128


def activated_product(
    x: Any,
    w_in: Any,
    group_sizes: Array,
    *,
    gather: Array | None,
    bias: Halves | None,
    activation: str,
    keep_preactivation: bool,
    dtype: DTypeLike,
) -> tuple[Array, Array | None]:
    """`(activation(pre), pre)` for `pre = x[gather] @ w_in[group] + bias[group]`. `pre` is None unless it is kept.

    Both have the 16-bit `dtype`. Quantized weights have `k` last, and FP8 ones need an FP8 `x`.
    """
    gated = activation in GATED
    first, format = halves(w_in)[0], format_of(x, w_in)
    m, width = count_work_rows(x, gather), first.shape[1 if format else 2] * len(halves(w_in))
    n = width // 2 if gated else width
    if format:
        factors, attributes = quantized_factors(x, w_in)
    else:
        w, second_w = _padded_halves(w_in, gated)
        factors, attributes = {"x": pad(x), "w": pad(w, axes=2), "second_w": pad(second_w, axes=2)}, {}
    bias, second_bias = _padded_halves(bias, gated)
    operands = factors | {
        "group_sizes": group_sizes,
        "gather": gather,
        "bias": as_kernel_dtype(bias, dtype),
        "second_bias": as_kernel_dtype(second_bias, dtype),
    }
    note(plan := plan_product(m, width, len(group_sizes), wide=True, format=format))
    results = {
        "out": ShapeDtypeStruct((m, aligned(n)), dtype),
        "pre": ShapeDtypeStruct((m, aligned(n) * (1 + gated)), dtype) if keep_preactivation else None,
        "counter": plan.counter,
    }
    options = {"transpose_w": bool(format), "activation": FUNCTIONS[activation], "gated": gated}
    out = call("activated_product", operands, results, in_place=None, **options | attributes | plan.attributes)
    return out["out"][:, :n], _unpadded(out["pre"], n, gated) if keep_preactivation else None


def activation_gradient(
    dy: Any, w_out: Any, group_sizes: Array, pre: Array, *, gather: Array | None, row_scale: Array, activation: str
) -> tuple[Array, Array, Array]:
    """Takes `dy[gather]` back through `row_scale * activation(pre) @ w_out[group]`.

    Returns the gradient of `pre`, `row_scale * activation(pre)` and the gradient of `row_scale`.
    """
    gated = activation in GATED
    m, n = len(pre), w_out.shape[1]
    pre = pad_halves(pre) if gated else pad(pre)
    format = format_of(dy, w_out)
    factors, attributes = quantized_factors(dy, w_out) if format else ({"x": pad(dy), "w": pad(w_out, axes=2)}, {})
    operands = factors | {
        "group_sizes": group_sizes,
        "gather": gather,
        "pre": pre,
        "row_scale": row_scale,
    }
    note(plan := plan_product(m, n, w_out.shape[0], wide=True, format=format))
    results = {
        "d_pre": ShapeDtypeStruct(pre.shape, pre.dtype),
        "scaled_activation": ShapeDtypeStruct((m, aligned(n)), pre.dtype),
        "row_dots": ShapeDtypeStruct((_ROW_DOT_WARPS * ceil_div(n, _ROW_DOT_COLUMNS), m), jnp.float32),
        "counter": plan.counter,
    }
    options = {"transpose_w": True, "activation": FUNCTIONS[activation], "gated": gated}
    out = call("activation_gradient", operands, results, in_place=None, **options | attributes | plan.attributes)
    return _unpadded(out["d_pre"], n, gated), out["scaled_activation"][:, :n], out["row_dots"].sum(0)


def _padded_halves(array: Halves | None, gated: bool) -> tuple[Array | None, Array | None]:
    if isinstance(array, tuple):
        return pad(array[0]), pad(array[1])
    return pad_halves(array) if gated and array is not None else pad(array), None


def _unpadded(pre: Array, n: int, gated: bool) -> Array:
    return unpad_halves(pre, n) if gated else pre[:, :n]
