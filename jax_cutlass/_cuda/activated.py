"""The grouped products that have an activation, or its derivative, in their epilogue."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import call
from jax_cutlass._cuda.factors import format_of, quantized_factors
from jax_cutlass._cuda.grouped import Plan
from jax_cutlass._cuda.operands import aligned, as_kernel_dtype, count_work_rows, pad, pad_halves, unpad_halves
from jax_cutlass._formats import Halves, halves

# The values of `Activation` in cpp/kernels/common/types.h.
FUNCTIONS = {"silu": 0, "swiglu": 0, "gelu": 1, "geglu": 1, "relu": 2}
GATED = ("swiglu", "geglu")


def activated_product(
    plan: Plan,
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
    gated, multiple = activation in GATED, plan.multiple
    first, format = halves(w_in)[0], format_of(x, w_in)
    m, width = count_work_rows(x, gather), first.shape[1 if format else 2] * len(halves(w_in))
    n = width // 2 if gated else width
    if format:
        factors, attributes = quantized_factors(x, w_in)
    else:
        w, second_w = (pad(half, multiple, axes=2) for half in _padded_halves(w_in, gated, multiple))
        factors, attributes = {"x": pad(x, multiple), "w": w, "second_w": second_w}, {}
    bias, second_bias = _padded_halves(bias, gated, multiple)
    operands = factors | {
        "group_sizes": group_sizes,
        "gather": gather,
        "bias": as_kernel_dtype(bias, dtype),
        "second_bias": as_kernel_dtype(second_bias, dtype),
    }
    note(plan)
    results = {
        "out": ShapeDtypeStruct((m, aligned(n, multiple)), dtype),
        "pre": ShapeDtypeStruct((m, aligned(n, multiple) * (1 + gated)), dtype) if keep_preactivation else None,
        **plan.scratch,
    }
    options = {"transpose_w": bool(format), "activation": FUNCTIONS[activation], "gated": gated}
    out = call("activated_product", operands, results, in_place=None, **options | attributes | plan.attributes)
    return out["out"][:, :n], _unpadded(out["pre"], n, gated) if keep_preactivation else None


def activation_gradient(
    plan: Plan,
    dy: Any,
    w_out: Any,
    group_sizes: Array,
    pre: Array,
    *,
    gather: Array | None,
    row_scale: Array,
    activation: str,
) -> tuple[Array, Array, Array]:
    """Takes `dy[gather]` back through `row_scale * activation(pre) @ w_out[group]`.

    Returns the gradient of `pre`, `row_scale * activation(pre)` and the gradient of `row_scale`.
    """
    gated, multiple = activation in GATED, plan.multiple
    m, n = len(pre), w_out.shape[1]
    pre = pad_halves(pre, multiple) if gated else pad(pre, multiple)
    if format_of(dy, w_out):
        factors, attributes = quantized_factors(dy, w_out)
    else:
        factors, attributes = {"x": pad(dy, multiple), "w": pad(w_out, multiple, axes=2)}, {}
    operands = factors | {
        "group_sizes": group_sizes,
        "gather": gather,
        "pre": pre,
        "row_scale": row_scale,
    }
    note(plan)
    results = {
        "d_pre": ShapeDtypeStruct(pre.shape, pre.dtype),
        "scaled_activation": ShapeDtypeStruct((m, aligned(n, multiple)), pre.dtype),
        "row_dots": ShapeDtypeStruct((plan.row_dot_parts(n), m), jnp.float32),
        **plan.scratch,
    }
    options = {"transpose_w": True, "activation": FUNCTIONS[activation], "gated": gated}
    out = call("activation_gradient", operands, results, in_place=None, **options | attributes | plan.attributes)
    return _unpadded(out["d_pre"], n, gated), out["scaled_activation"][:, :n], out["row_dots"].sum(0)


def _padded_halves(array: Halves | None, gated: bool, multiple: int) -> tuple[Array | None, Array | None]:
    if isinstance(array, tuple):
        return pad(array[0], multiple), pad(array[1], multiple)
    return pad_halves(array, multiple) if gated and array is not None else pad(array, multiple), None


def _unpadded(pre: Array, n: int, gated: bool) -> Array:
    return unpad_halves(pre, n) if gated else pre[:, :n]
