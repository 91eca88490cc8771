"""`grouped_matmul` and `ragged_dot`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._api import adapters
from jax_cutlass._api.factors import check_contraction, check_kinds, check_quantize, factor
from jax_cutlass._api.lax_rules import lax_operand, like_lax
from jax_cutlass._core import Implementation, bind
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.rows import group_edges
from jax_cutlass._formats import LowRank, Quantized, float_dtype, format_of, logical_spec
from jax_cutlass._formats.recipes import applicable
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.sharding.products import Layout, OutSharding, canonical_sharding


def grouped_matmul(
    x: Any,
    w: Any,
    group_sizes: ArrayLike,
    *,
    gather: ArrayLike | None = None,
    scatter: ArrayLike | None = None,
    num_rows: int | None = None,
    unique_indices: bool = False,
    deterministic: bool = True,
    row_scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alpha: ArrayLike = 1.0,
    c: ArrayLike | None = None,
    beta: ArrayLike = 1.0,
    group_offset: ArrayLike | None = None,
    transpose_w: bool = False,
    quantize: str | None = None,
    out_dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """Multiplies each group of rows by its own weight.

    There are `m = len(gather)` work rows, or `len(x)` without a gather, and `group_sizes` deals them out in order::

        t[i] = alpha * row_scale[i] * (x[gather[i]] @ w[group(i)] + bias[group(i)])
        out  = t, or with scatter: zeros([num_rows, n]).at[scatter].add(t)
        out += beta * c

    A work row that is in no group, or has an index out of range (negative ones included), gives `t[i] = 0` and
    neither takes nor gives a gradient. Sums are float32. Sizes, indices, scales and the offset may be traced.

    Args:
        x: `[rows, k]`: floats, or FP8 if `w` is.
        w: `[g, k, n]`, or `[g, n, k]` with `transpose_w`, in the dtype of `x`; or a quantized array. Beside a
            16-bit `x` it may be a float32 master weight, which is rounded to that dtype and gets a float32 gradient.
        group_sizes: `[g]` integers. A negative size counts as 0, and groups are cut off at `m`.
        gather: `[m]` integers: the row of `x` that each work row reads.
        scatter: `[m]` integers: the row of the result that each work row is added to.
        num_rows: The result's rows. `scatter` needs it, unless `c` gives it.
        unique_indices: Promises that no scatter index repeats, which saves a pass over memory.
        deterministic: If False, rows may be summed by atomic adds, and so in any order.
        row_scale: `[m]`.
        bias: `[g, n]`.
        alpha: A scalar.
        c: Shaped like the result. If it is donated, it is updated in place.
        beta: A scalar. If it is 0, `c` has no effect even if it holds NaN.
        group_offset: A scalar or `[1]`. With it, `group_sizes` covers all groups, while `w` and `bias` hold groups
            `[offset, offset + g)`. The rows of the others keep their places and are in no group.
        transpose_w: Whether `w` has `k` last. Neither order is copied.
        quantize: `"fp8"` quantizes float factors on the fly, at every batch size and for the gradient of `x` too.
            With 4-bit weights it is W4A8, whose gradient stays in 16 bits.
        out_dtype: By default the dtype of `x`, or bfloat16 if that is FP8.
        out_sharding: The result's sharding on an explicit mesh, as in `jnp.dot`.
        implementation: `"cutlass"` runs the kernels or raises, `"xla"` runs the portable path, and None takes the
            fastest that can run.

    Returns:
        `[m, n]`, or `[num_rows, n]` with `scatter`.
    """
    transpose_w = check.flag("transpose_w", transpose_w)
    x = check.with_rank("x", factor("x", x), 2, "[rows, k]")
    w = check.with_rank("w", factor("w", w), 3, "[g, n, k]" if transpose_w else "[g, k, n]")
    quantization = applicable(check_quantize(quantize), format_of(w))
    g, n, scale_dtype = w.shape[0], check_contraction(x, w, transpose_w), accumulator(float_dtype(x))
    group_sizes, group_offset = _groups(group_sizes, group_offset, "w", g)

    if gather is not None:
        gather = check.with_rank("gather", check.index_array("gather", gather), 1, "[m]")
    m, per_row = (x.shape[0], "one for each row of x") if gather is None else (gather.shape[0], "that of gather")
    if scatter is not None:
        scatter = check.with_shape("scatter", check.index_array("scatter", scatter), (m,), per_row)
    if row_scale is not None:
        row_scale = check.with_shape("row_scale", check.scale_array("row_scale", row_scale, scale_dtype), (m,), per_row)
    if bias is not None:
        bias = check.with_shape("bias", check.float_array("bias", bias), (g, n), "[g, n]")
    if c is not None:
        c = check.with_rank("c", check.float_array("c", c), 2, "[rows of the result, n]")
    num_rows = _result_rows(num_rows, m, scatter, c)
    if c is not None:
        check.with_shape("c", c, (num_rows, n), "that of the result")
    if isinstance(w, LowRank):
        shared: dict[str, Any] = {"group_sizes": group_sizes, "group_offset": group_offset}
        shared |= {"scatter": scatter, "num_rows": num_rows, "implementation": implementation}
        shared |= {"unique_indices": unique_indices, "deterministic": deterministic, "transpose_w": transpose_w}
        shared |= {"row_scale": row_scale, "alpha": alpha, "out_dtype": out_dtype, "out_sharding": out_sharding}
        return adapters.grouped_matmul(grouped_matmul, x, w, gather, bias, quantize, c, beta, **shared)

    op = GroupedProduct(
        implementation=implementation,
        out_dtype=check.result_dtype(out_dtype, float_dtype(x)),
        quantize=quantization,
        num_rows=None if scatter is None else num_rows,
        unique_indices=check.flag("unique_indices", unique_indices),
        deterministic=check.flag("deterministic", deterministic),
        transpose_w=transpose_w,
    )
    scales = check.scalar_unless_one("alpha", alpha, scale_dtype), check.scalar_unless_one("beta", beta, scale_dtype)
    operands = ProductOperands(
        x,
        w,
        group_sizes,
        gather,
        scatter,
        row_scale,
        bias,
        scales[0],
        c,
        None if c is None else scales[1],
        group_offset,
    )
    return _grouped(canonical_sharding(out_sharding, 2, x, w), op, operands)


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """A replacement for `jax.lax.ragged_dot`, with its dtype rules: `[m, k]` by `[g, k, n]` gives `[m, n]`.

    `group_sizes`, `group_offset`, `out_sharding` and `implementation` are as in `grouped_matmul`. Rows beyond the last
    group are 0. Float32 operands run in TF32 where `jnp.dot`'s would, and at `"highest"` take the portable path.

    `rhs` may be quantized, and then counts as having the dtype of `lhs`. Two FP8 operands run on the FP8 kernels,
    and a float `lhs` may be quantized to meet an `Fp8Array`, unless `precision` asks for more.
    """
    lhs = check.with_rank("lhs", lax_operand("lhs", lhs), 2, "[m, k]")
    rhs = check.with_rank("rhs", lax_operand("rhs", rhs), 3, "[g, k, n]")
    if lhs.shape[1] != rhs.shape[1]:
        raise ValueError(f"lhs [m, k] and rhs [g, k, n] must agree on k, got shapes {lhs.shape} and {rhs.shape}.")
    if isinstance(rhs, LowRank):

        def with_factor(x: Any, w: Any, _: bool, out_sharding: OutSharding = out_sharding) -> Array:
            options = precision, preferred_element_type, group_offset, out_sharding
            return ragged_dot(x, w, group_sizes, *options, implementation=implementation)

        return adapters.lax_product(with_factor, lhs, rhs, ("g", "k", "n"))
    if isinstance(lhs, Quantized) or isinstance(rhs, Quantized):
        check_kinds(lhs, "rhs", rhs, x_name="lhs")
    group_sizes, group_offset = _groups(group_sizes, group_offset, "rhs", rhs.shape[0])
    product = functools.partial(_grouped, canonical_sharding(out_sharding, 2, lhs, rhs))
    operands = ProductOperands(lhs, rhs, group_sizes, group_offset=group_offset)
    return like_lax(product, operands, precision, preferred_element_type, implementation)


def _groups(group_sizes: Any, group_offset: Any, weight: str, g: int) -> tuple[Array, Array | None]:
    sizes = check.with_rank("group_sizes", check.index_array("group_sizes", group_sizes), 1, "[g]")
    if group_offset is None:
        meaning = f"one for each group of {weight}, unless group_offset is given"
        return check.with_shape("group_sizes", sizes, (g,), meaning), None
    return sizes, checked_offset(group_offset)


def checked_offset(group_offset: Any) -> Array | None:
    if group_offset is None:
        return None
    offset = check.index_array("group_offset", group_offset)
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must have shape () or (1,), got {offset.shape}.")
    return offset.reshape(())


def _result_rows(num_rows: Any, m: int, scatter: Array | None, c: Array | None) -> int:
    if num_rows is not None:
        num_rows = check.count("num_rows", num_rows)
        if scatter is None and num_rows != m:
            raise ValueError(f"num_rows={num_rows} needs scatter: without one, the result has the {m} work rows.")
        return num_rows
    if scatter is None:
        return m
    if c is None:
        raise ValueError("scatter needs num_rows, the number of rows of the result, unless c gives it.")
    return c.shape[0]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=WHILE_TRACING)
def _grouped(out_sharding: NamedSharding | None, op: GroupedProduct, operands: ProductOperands) -> Array:
    # Indices are global, so the rows that they point into ("x rows" and "out rows") are whole on every device.
    out_labels = ("m" if operands.scatter is None else "out rows", "n")
    labels = ProductOperands(
        x=("m" if operands.gather is None else "x rows", "k"),
        w=("g", "n", "k") if op.transpose_w else ("g", "k", "n"),
        group_sizes=("all groups",),
        gather=("m",),
        scatter=("m",),
        row_scale=("m",),
        bias=("g", "n"),
        c=out_labels,
    )
    w_axes = dict(zip(labels.w, logical_spec(operands.w), strict=True))
    row_axes = logical_spec(operands.x if operands.gather is None else operands.gather)[0]
    layout = Layout(out_labels, out_sharding)
    layout.split_contraction("k", logical_spec(operands.x)[1], w_axes["k"])
    layout.split("g", tuple(axis for axis in w_axes["g"] if axis not in row_axes))
    layout.split_like_result("m", "n")
    layout.split("m", row_axes)
    layout.split("n", w_axes["n"])

    def local(op: GroupedProduct, share: ProductOperands) -> Array:
        sizes, offset = share.group_sizes, share.group_offset
        if layout["m"]:
            edges = group_edges(sizes, None, len(sizes), operands.m) - lax.axis_index(layout["m"]) * share.m
            sizes = jnp.diff(jnp.clip(edges, 0, share.m))
        if layout["g"]:
            first = 0 if offset is None else jnp.clip(offset, -operands.num_groups, len(sizes))
            offset = first + lax.axis_index(layout["g"]) * share.num_groups
        return bind(op, share._replace(group_sizes=sizes, group_offset=offset))

    return layout.run(local, op, operands, labels, rows="m")
