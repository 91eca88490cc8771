"""The grouped product and its weight gradient, on Hopper's large kernels or the tiled ones."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda import hopper_plan, tiled_plan
from jax_cutlass._cuda.call import call
from jax_cutlass._cuda.factors import element_of, format_of, quantized_factors
from jax_cutlass._cuda.operands import (
    aligned,
    as_kernel_dtype,
    count_work_rows,
    kernel_dtype,
    pad,
    pad_halves,
    scaled_addend,
)
from jax_cutlass._cuda.routing import scatter_in_order, term_dtype
from jax_cutlass._formats import halves

Plan = hopper_plan.Plan | tiled_plan.Plan


def grouped_product(
    plan: Plan,
    x: Any,
    w: Any,
    group_sizes: Array,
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
    transpose_w: bool = False,
    out_dtype: DTypeLike,
) -> Array:
    """All of `grouped_matmul`. A pair `w` stands for its two equal halves' concatenation along k.

    FP8 and INT4 weights have `k` last, and FP8 ones need an FP8 `x`.
    """
    first, element = halves(w)[0], element_of(x, out_dtype)
    m, n = count_work_rows(x, gather), first.shape[1 if transpose_w else 2]
    multiple = plan.multiple
    note(plan)
    if format_of(x, w):
        factors, attributes = quantized_factors(x, w)
    else:
        second = pad(w[1], multiple, axes=2) if isinstance(w, tuple) else None
        x = pad(x, multiple) if second is None else pad_halves(x, multiple)
        factors, attributes = {"x": x, "w": pad(first, multiple, axes=2), "second_w": second}, {}
    operands = factors | {
        "group_sizes": group_sizes,
        "group_offset": group_offset,
        "gather": gather,
        "row_scale": row_scale,
        "bias": pad(as_kernel_dtype(bias, element), multiple),
        "alpha": alpha,
    }
    c = pad(as_kernel_dtype(c, element), multiple)
    out = ShapeDtypeStruct((m if scatter is None else num_rows, aligned(n, multiple)), kernel_dtype(out_dtype, element))

    def multiply(out: ShapeDtypeStruct, written: ShapeDtypeStruct | None = None, **more: Array | None) -> Array:
        addend = more.get("c")
        return call(
            "grouped_product",
            operands | more,
            {"out": out, **plan.scratch, "written": written},
            in_place={"c": "out"} if addend is not None and addend.dtype == out.dtype else None,
            transpose_w=transpose_w,
            **plan.attributes | attributes,
        )["out"]

    if plan.splits > 1:
        note(f"k split {plan.splits} ways")
        result = multiply(ShapeDtypeStruct((plan.splits, *out.shape), jnp.float32)).sum(0)
        result += 0 if c is None else scaled_addend(c, beta)
    elif scatter is None:
        result = multiply(out, c=c, beta=beta)
    elif unique_indices:
        result = multiply(out, ShapeDtypeStruct((num_rows,), jnp.uint8), scatter=scatter, c=c, beta=beta)
    elif deterministic:
        rows = multiply(ShapeDtypeStruct((m, out.shape[1]), term_dtype(out.dtype)))
        result = scatter_in_order(rows, scatter, c, beta, out)
    else:
        result = multiply(ShapeDtypeStruct(out.shape, jnp.float32), scatter=scatter, c=c, beta=beta)
    return result[:, :n].astype(out_dtype)


def weight_gradient(
    plan: Plan,
    a: Array,
    b: Array,
    group_sizes: Array,
    *,
    num_groups: int,
    a_index: Array | None = None,
    b_index: Array | None = None,
    alpha: Array | None = None,
    group_offset: Array | None = None,
    b_columns: tuple[int, int] | None = None,
    out_dtype: DTypeLike,
) -> Array:
    """`out[j] = alpha * a[a_index].T @ b[b_index, b_columns]` over group `j`'s rows, less those with a bad index."""
    start, stop = b_columns or (0, b.shape[1])
    k, n, multiple = a.shape[1], stop - start, plan.multiple
    note(plan)
    note("ragged k, in 16 bits")
    note("fused gather", when=a_index is not None or b_index is not None)
    operands = {
        "a": pad(a, multiple),
        "b": pad(b, multiple),
        "group_sizes": group_sizes,
        "group_offset": group_offset,
        "a_index": a_index,
        "b_index": b_index,
        "alpha": alpha,
    }
    out = ShapeDtypeStruct((num_groups, k, aligned(n, multiple)), kernel_dtype(out_dtype, a.dtype))
    results = {"out": out, **plan.scratch}
    gradient = call("weight_gradient", operands, results, in_place=None, first_b_column=start, **plan.attributes)["out"]
    return gradient[:, :, :n].astype(out_dtype)
