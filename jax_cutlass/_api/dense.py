"""`matmul` and `dot_general`."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._api.factors import check_contraction, factor, wants_fp8
from jax_cutlass._api.lax_rules import like_lax
from jax_cutlass._core import Implementation, launch
from jax_cutlass._core import arguments as check
from jax_cutlass._formats import Fp8Array, Quantized, float_dtype, is_float, logical_spec
from jax_cutlass._formats.fp8 import as_matrix
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.grouped import GroupedProduct
from jax_cutlass._rules.layout import Layout, OutSharding, canonical_sharding
from jax_cutlass._rules.portable import accumulator

Label = tuple[str, int]
"""A dimension's kind, which is "batch", "m", "k" or "n", and its place among those of that kind."""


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
    """`alpha * (x @ w + bias) + beta * c`, summed in float32.

    `x` is `[..., k]`, `w` is `[k, n]` (`[n, k]` with `transpose_w`), `bias` is `[n]`, and `c` and the result are
    `[..., n]`. The other arguments are as in `grouped_matmul`. Under `jax.vmap`, mapped weights become the groups of
    one launch.
    """
    transpose_w = check.flag("transpose_w", transpose_w)
    x, w = factor("x", x), factor("w", w)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., k], got a scalar.")
    check.with_rank("w", w, 2, f"{'[n, k]' if transpose_w else '[k, n]'} (use jax.vmap for a batch of weights)")
    n, scale_dtype = check_contraction(x, w, transpose_w), accumulator(float_dtype(x))
    if bias is not None:
        bias = check.with_shape("bias", check.float_array("bias", bias), (n,), "[n]")
    if c is not None:
        c = check.with_shape("c", check.float_array("c", c), (*x.shape[:-1], n), "that of the result")
    scales = check.scalar_unless_one("alpha", alpha, scale_dtype), check.scalar_unless_one("beta", beta, scale_dtype)
    operands = ProductOperands(x, w, None, bias=bias, alpha=scales[0], c=c, beta=None if c is None else scales[1])
    kernel = GroupedProduct(
        implementation=implementation,
        out_dtype=check.result_dtype(out_dtype, float_dtype(x)),
        quantize=wants_fp8(quantize) and is_float(w),
    )
    labels = _labels(x.ndim, (x.ndim - 1,), (), "m"), _labels(2, (int(transpose_w),), (), "n")
    return _dense(kernel, *labels, canonical_sharding(out_sharding, x.ndim, x, w), operands)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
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
    """
    lhs, rhs = check.as_array("lhs", lhs), check.as_array("rhs", rhs)
    contracting, batch = _dimension_numbers(dimension_numbers, lhs, rhs)
    labels = _labels(lhs.ndim, contracting[0], batch[0], "m"), _labels(rhs.ndim, contracting[1], batch[1], "n")
    kernel, lhs, rhs = like_lax(lhs, rhs, precision, preferred_element_type, implementation)
    sharding = canonical_sharding(out_sharding, len(_result_labels(*labels)), lhs, rhs)
    return _dense(kernel, *labels, sharding, ProductOperands(lhs, rhs, None))


def _dimension_numbers(numbers: Any, lhs: Array, rhs: Array) -> list[list[tuple[int, ...]]]:
    try:
        pairs = contracting, batch = [[tuple(map(operator.index, side)) for side in (a, b)] for a, b in numbers]
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch)), got {numbers!r}."
        ) from error
    for side, (name, array) in enumerate((("lhs", lhs), ("rhs", rhs))):
        named = contracting[side] + batch[side]
        if len(set(named) & set(range(array.ndim))) != len(named):
            raise TypeError(
                f"dimension_numbers must name distinct dimensions of {name}, from 0 to {array.ndim - 1}, got {named}."
            )
    for kind, (in_lhs, in_rhs) in zip(("contracting", "batch"), pairs, strict=True):
        if [lhs.shape[i] for i in in_lhs] != [rhs.shape[i] for i in in_rhs]:
            raise TypeError(
                f"dimension_numbers must pair {kind} dimensions of equal sizes, "
                f"got {in_lhs} of lhs {lhs.shape} and {in_rhs} of rhs {rhs.shape}."
            )
    return pairs


def _labels(rank: int, contracting: tuple[int, ...], batch: tuple[int, ...], others: str) -> tuple[Label, ...]:
    named = {d: ("k", i) for i, d in enumerate(contracting)} | {d: ("batch", i) for i, d in enumerate(batch)}
    return tuple(named.get(dimension, (others, dimension)) for dimension in range(rank))


def _of_kind(labels: tuple[Label, ...], *kinds: str) -> tuple[Label, ...]:
    return tuple(label for kind in kinds for label in sorted(labels) if label[0] == kind)


def _result_labels(x_labels: tuple[Label, ...], w_labels: tuple[Label, ...]) -> tuple[Label, ...]:
    return _of_kind(x_labels, "batch", "m") + _of_kind(w_labels, "n")


def _merged(array: Array, labels: tuple[Label, ...], *kinds: str) -> Array:
    """`array` with one dimension for each of `kinds`, in that order."""
    sizes = dict(zip(labels, array.shape, strict=True))
    array = array.transpose([labels.index(label) for label in _of_kind(labels, *kinds)])
    return array.reshape([math.prod(sizes[label] for label in _of_kind(labels, kind)) for kind in kinds])


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _dense(
    kernel: GroupedProduct,
    x_labels: tuple[Label, ...],
    w_labels: tuple[Label, ...],
    out_sharding: NamedSharding | None,
    operands: ProductOperands,
) -> Array:
    out_labels = _result_labels(x_labels, w_labels)
    x_axes = dict(zip(x_labels, logical_spec(operands.x), strict=True))
    w_axes = dict(zip(w_labels, logical_spec(operands.w), strict=True))
    layout = Layout(out_labels, out_sharding)
    for label in _of_kind(x_labels, "k"):
        layout.split_contraction(label, x_axes[label], w_axes[label])
    layout.split_like_result(*out_labels)
    for axes in (x_axes, w_axes):
        for label in out_labels:
            layout.split(label, axes.get(label, ()))

    def local(kernel: GroupedProduct, share: ProductOperands) -> Array:
        transpose_w = bool(w_labels) and w_labels[-1][0] == "k"  # Whichever order spares w a copy.
        x: Any
        if isinstance(share.x, Fp8Array):  # Only `matmul` takes quantized arrays, so their axes are in order.
            x = as_matrix(share.x)
        else:
            x = lax.collapse(_merged(share.x, x_labels, "batch", "m", "k"), 0, 2)
        if isinstance(share.w, Quantized):
            w = jax.tree.map(lambda leaf: leaf[None], share.w)
        else:
            w = _merged(share.w, w_labels, "batch", *("nk" if transpose_w else "kn"))
        rows, n = x.shape[0], w.shape[1 if transpose_w else 2]
        merged = share._replace(
            x=x,
            w=w,
            bias=None if share.bias is None else share.bias[None],
            c=None if share.c is None else share.c.reshape(rows, n),
        )
        sizes = dict(zip(x_labels + w_labels, share.x.shape + share.w.shape, strict=True))
        out = launch(dataclasses.replace(kernel, transpose_w=transpose_w), merged)
        return out.reshape([sizes[label] for label in out_labels])

    labels = ProductOperands(x_labels, w_labels, None, bias=_of_kind(w_labels, "n"), c=out_labels)
    return layout.run(local, kernel, operands, labels)
