"""`matmul` and `dot_general`."""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._api import adapters
from jax_cutlass._api.dimensions import (
    Labels,
    as_rows,
    as_weights,
    check_quantized,
    has_k_last,
    label_operands,
    labels_of,
    of_kind,
    result_labels,
)
from jax_cutlass._api.factors import check_contraction, check_quantize, factor
from jax_cutlass._api.lax_rules import lax_operand, like_lax
from jax_cutlass._core import Implementation, bind
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._formats import LowRank, float_dtype, format_of, logical_spec
from jax_cutlass._formats.recipes import applicable
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.sharding.products import Layout, OutSharding, canonical_sharding


def matmul(
    x: Any,
    w: Any,
    *,
    bias: ArrayLike | None = None,
    alpha: ArrayLike = 1.0,
    c: ArrayLike | None = None,
    beta: ArrayLike = 1.0,
    transpose_w: bool = False,
    quantize: str | None = None,
    out_dtype: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """Returns `alpha * (x @ w + bias) + beta * c`, summed in float32.

    `x` is `[..., k]`, `w` is `[k, n]` (`[n, k]` with `transpose_w`), `bias` is `[n]`, and `c` and the result are
    `[..., n]`. The other arguments are as in `grouped_matmul`. Under `jax.vmap`, mapped weights become the groups of
    one launch.
    """
    transpose_w = check.flag("transpose_w", transpose_w)
    x, w = factor("x", x), factor("w", w)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., k], got a scalar.")
    check.with_rank("w", w, 2, f"{'[n, k]' if transpose_w else '[k, n]'} (use jax.vmap for a batch of weights)")
    quantization = applicable(check_quantize(quantize), format_of(w))
    n, scale_dtype = check_contraction(x, w, transpose_w), accumulator(float_dtype(x))
    if isinstance(w, LowRank):
        shared = {"alpha": alpha, "transpose_w": transpose_w, "out_dtype": out_dtype, "out_sharding": out_sharding}
        return adapters.matmul(matmul, x, w, bias, quantize, c, beta, **shared, implementation=implementation)
    if bias is not None:
        bias = check.with_shape("bias", check.float_array("bias", bias), (n,), "[n]")
    if c is not None:
        c = check.with_shape("c", check.float_array("c", c), (*x.shape[:-1], n), "that of the result")
    scales = check.scalar_unless_one("alpha", alpha, scale_dtype), check.scalar_unless_one("beta", beta, scale_dtype)
    operands = ProductOperands(x, w, None, bias=bias, alpha=scales[0], c=c, beta=None if c is None else scales[1])
    op = GroupedProduct(
        implementation=implementation,
        out_dtype=check.result_dtype(out_dtype, float_dtype(x)),
        quantize=quantization,
    )
    labels = labels_of(x.ndim, (x.ndim - 1,), (), "m"), labels_of(2, (int(transpose_w),), (), "n")
    return _dense(*labels, canonical_sharding(out_sharding, x.ndim, x, w), op, operands)


def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """A replacement for `jax.lax.dot_general`, with its dtype rules. Flax's layers take it as `dot_general=`.

    `dimension_numbers` is `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`, and the result has the batch
    dimensions, then the others of `lhs`, then the others of `rhs`. The batch becomes the groups of one launch.

    `rhs` may be quantized, as in `ragged_dot`, if all but its last two dimensions are batch dimensions.
    """
    lhs, rhs = lax_operand("lhs", lhs), lax_operand("rhs", rhs)
    x_labels, w_labels = label_operands(dimension_numbers, lhs, rhs)
    if isinstance(rhs, LowRank):

        def with_factor(x: Any, w: Any, is_second: bool, out_sharding: OutSharding = out_sharding) -> Array:
            numbers = adapters.after_first_factor(dimension_numbers, x.ndim) if is_second else dimension_numbers
            options: dict[str, Any] = {"out_sharding": out_sharding, "implementation": implementation}
            return dot_general(x, w, numbers, precision, preferred_element_type, **options)

        return adapters.lax_product(with_factor, lhs, rhs, w_labels)
    check_quantized(lhs, x_labels, rhs, w_labels)
    sharding = canonical_sharding(out_sharding, len(result_labels(x_labels, w_labels)), lhs, rhs)
    product = functools.partial(_dense, x_labels, w_labels, sharding)
    return like_lax(product, ProductOperands(lhs, rhs, None), precision, preferred_element_type, implementation)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=WHILE_TRACING)
def _dense(
    x_labels: Labels,
    w_labels: Labels,
    out_sharding: NamedSharding | None,
    op: GroupedProduct,
    operands: ProductOperands,
) -> Array:
    out_labels = result_labels(x_labels, w_labels)
    x_axes = dict(zip(x_labels, logical_spec(operands.x), strict=True))
    w_axes = dict(zip(w_labels, logical_spec(operands.w), strict=True))
    layout = Layout(out_labels, out_sharding)
    for label in of_kind(x_labels, "k"):
        layout.split_contraction(label, x_axes[label], w_axes[label])
    layout.split_like_result(*out_labels)
    for axes in (x_axes, w_axes):
        for label in out_labels:
            layout.split(label, axes.get(label, ()))

    def local(op: GroupedProduct, share: ProductOperands) -> Array:
        transpose_w = has_k_last(w_labels)
        x, w = as_rows(share.x, x_labels, ("batch", "m"), "k"), as_weights(share.w, w_labels, ("batch",))
        rows, n = x.shape[0], w.shape[1 if transpose_w else 2]
        merged = share._replace(
            x=x,
            w=w,
            bias=None if share.bias is None else share.bias[None],
            c=None if share.c is None else share.c.reshape(rows, n),
        )
        sizes = dict(zip(x_labels + w_labels, share.x.shape + share.w.shape, strict=True))
        out = bind(dataclasses.replace(op, transpose_w=transpose_w), merged)
        return out.reshape([sizes[label] for label in out_labels])

    labels = ProductOperands(x_labels, w_labels, None, bias=of_kind(w_labels, "n"), c=out_labels)
    return layout.run(local, op, operands, labels)
