"""The small-M products. Unlike the large ones, they take 16-bit weights of any size without a padded copy."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import call
from jax_cutlass._cuda.factors import element_of, format_of, quantized_factors
from jax_cutlass._cuda.operands import (
    as_kernel_dtype,
    count_work_rows,
    kernel_dtype,
    scaled_addend,
)
from jax_cutlass._cuda.routing import scatter_in_order, term_dtype
from jax_cutlass._cuda.streamer_variants import Plan
from jax_cutlass._formats import Halves, halves

MAX_SEARCHED_ROWS = 2048
"""The most work rows that the kernel searches for each row of a scatter's result, to find those that it misses."""

_NO_ACTIVATION = -1


def streamed_product(
    plan: Plan,
    x: Any,
    w: Any,
    group_sizes: Array | None,
    *,
    gather: Array | None = None,
    scatter: Array | None = None,
    num_rows: int | None = None,
    unique_indices: bool = False,
    deterministic: bool = True,
    row_scale: Array | None = None,
    bias: Array | None = None,
    alpha: Array | None = None,
    c: Array | None = None,
    beta: Array | None = None,
    group_offset: Array | None = None,
    out_dtype: DTypeLike,
) -> Array:
    """`grouped_product`, with the weights' layout in `plan`. Without `group_sizes`, the groups are equal."""
    m, n, element = count_work_rows(x, gather), _columns(plan, w), element_of(x, out_dtype)
    operands = {
        "group_sizes": group_sizes,
        "group_offset": group_offset,
        "gather": gather,
        "row_scale": row_scale,
        "bias": as_kernel_dtype(bias, element),
        "alpha": alpha,
    }
    c = as_kernel_dtype(c, element)
    out = ShapeDtypeStruct((m if scatter is None else num_rows, n), kernel_dtype(out_dtype, element))

    if scatter is None or (unique_indices and m <= MAX_SEARCHED_ROWS):
        reused = "c" if c is not None and c.dtype == out.dtype else None
        result = _launch(plan, x, w, operands | {"scatter": scatter, "c": c, "beta": beta}, out, reused=reused)["out"]
    elif deterministic and not unique_indices:
        rows = _launch(plan, x, w, operands, ShapeDtypeStruct((m, n), term_dtype(out.dtype)))["out"]
        result = scatter_in_order(rows, scatter, c, beta, out)
    else:
        total = jnp.zeros(out.shape, jnp.float32) if c is None else scaled_addend(c, beta)
        out = ShapeDtypeStruct(total.shape, total.dtype)
        result = _launch(plan, x, w, operands | {"scatter": scatter, "total": total}, out, reused="total")["out"]
    return result.astype(out_dtype)


def streamed_activation(
    plan: Plan,
    x: Any,
    w_in: Any,
    group_sizes: Array,
    *,
    gather: Array | None,
    bias: Halves | None,
    function: int,
    gated: bool,
    keep_preactivation: bool,
    dtype: DTypeLike,
) -> tuple[Array, Array | None]:
    """`activated_product`, for the `Activation` whose value is `function`."""
    biases = [as_kernel_dtype(half, dtype) for half in halves(bias)]
    operands = {"group_sizes": group_sizes, "gather": gather} | dict(zip(("bias", "second_bias"), biases, strict=False))
    m, width = count_work_rows(x, gather), _columns(plan, halves(w_in)[0]) * len(halves(w_in))
    out = ShapeDtypeStruct((m, width // 2 if gated else width), dtype)
    pre = ShapeDtypeStruct((m, width), dtype) if keep_preactivation else None
    results = _launch(plan, x, w_in, operands, out, pre, activation=function, gated=gated)
    return results["out"], results.get("pre")


def _launch(
    plan: Plan,
    x: Any,
    w: Any,
    operands: dict[str, Array | None],
    out: ShapeDtypeStruct,
    pre: ShapeDtypeStruct | None = None,
    *,
    reused: str | None = None,
    activation: int = _NO_ACTIVATION,
    gated: bool = False,
) -> dict[str, Array]:
    results = {"out": out, "pre": pre, "partials": plan.partials}
    in_place = {reused: "out"} if reused else None
    note(plan)
    if format_of(x, w):
        factors, attributes = quantized_factors(x, w)
    else:
        factors, attributes = dict(zip(("x", "w", "second_w"), (x, *halves(w)), strict=False)), {}
    attributes |= plan.attributes | {"activation": activation, "gated": gated}
    return call("streamed_product", factors | operands, results, in_place=in_place, **attributes)


def _columns(plan: Plan, w: Any) -> int:
    return w.shape[2 if plan.variant.format == "kn" else 1]
