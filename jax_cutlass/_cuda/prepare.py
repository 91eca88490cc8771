"""Brings a product's factors, of any format, into the forms that the kernels take."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass._activations import Activation
from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import group_edges, in_range, iota, sizes_or_equal
from jax_cutlass._cuda.dtypes import element_of
from jax_cutlass._cuda.padding import pad, pad_halves
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.quantize import as_fp8, dequantize, quantize
from jax_cutlass._formats import (
    FLOAT,
    FP8,
    PLAIN_FP8,
    Fp8Array,
    Quantized,
    format_of,
    halves,
    is_float,
    needs_float_copy,
)
from jax_cutlass._formats.fp8 import BLOCK, WEIGHT_BLOCK
from jax_cutlass._product import Product, ProductOperands


def prepare(product: Product, operands: ProductOperands, gpu: Gpu) -> tuple[Product, ProductOperands]:
    """The same product, with factors that some family on this card takes. Quantized weights then have k last."""
    x, w = operands.x, operands.w
    if format_of(w) == PLAIN_FP8 and not gpu.runs_hopper_code:
        note("on copies widened to 16 bits")
        x, w = (factor.astype(element_of(x, product.out_dtype)) for factor in (x, w))
    if needs_float_copy(w, product.transpose_w):
        note("on a dequantized copy of w")
        w = jax.tree.map(lambda part: dequantize(part, x.dtype), w, is_leaf=lambda part: isinstance(part, Quantized))
        product = dataclasses.replace(product, transpose_w=False)
    elif product.quantize or format_of(w) != FLOAT:
        w, product = _k_last(product, w), dataclasses.replace(product, transpose_w=True)
    if format_of(w) == FP8 and product.has_two_parts(w):
        x = pad_halves(x, BLOCK) if is_float(x) else x
        w = w if gpu.runs_hopper_code else _joined_along_k(w)
    if format_of(w) == FP8 and is_float(x) and (product.quantize or x.dtype.itemsize > 2):
        x = as_fp8(x)
    operands = operands._replace(x=x, w=w)
    if isinstance(w, Quantized) and w._k_order() is not None and 0 not in (operands.num_groups, *x.shape):
        operands = _in_stored_order(operands)
    return product, operands


def fuses_activation(w_in: Any, activation: Activation) -> bool:
    """Whether the kernels can apply the activation to a product with this weight, `[g, k, n]`, or this pair."""
    first = halves(w_in)[0]
    if not isinstance(first, Quantized):
        return True
    if any(half._k_order() is not None for half in halves(w_in)):
        return False
    if isinstance(w_in, tuple):  # One kernel reads both halves in one way.
        kinds = [(jax.tree.structure(half), [leaf.dtype for leaf in jax.tree.leaves(half)]) for half in w_in]
        return kinds[0] == kinds[1]
    return not activation.gated or first.shape[2] % (2 * format_of(first).half_multiple) == 0


def factor_buffers(product: Product, x: Any, w: Any, multiple: int) -> dict[str, Array | None]:
    """A launch's operands for prepared factors. 16-bit ones are padded to `multiple`."""
    has_two_parts = product.has_two_parts(w)
    weights = dict(zip(("w", "w_rest" if has_two_parts else "w_up"), halves(w), strict=False))
    if format_of(w) == FLOAT:
        if product.has_halves and not isinstance(w, tuple):
            weights = {"w": pad_halves(w, multiple, -2 if product.transpose_w else -1)}
        x = pad_halves(x, multiple) if has_two_parts else pad(x, multiple)
        return {"x": x} | {name: pad(weight, multiple, axes=2) for name, weight in weights.items()}

    buffers: dict[str, Array | None] = {}
    for name, factor in ({"x": x} | weights).items():
        values = factor
        others: dict[str, Array | None] = {}
        if isinstance(factor, Quantized):
            values, others = factor._buffers() if name == "x" else factor._weight_buffers()
        # A 16-bit x must be as long as the padded rows of FP8 weights.
        buffers[name] = pad(values, 16 if format_of(w).is_fp8 else 8)
        # 4-bit weights are stored with the channels of a padded result, but for those channels' own scales.
        if format_of(w).bits == 4 and (overall := others.get("channel_scales")) is not None and overall.shape[1] > 1:
            others["channel_scales"] = pad(overall, multiple)
        buffers |= {f"{name}_{leaf}": array for leaf, array in others.items()}
    return buffers


def factor_attributes(x: Any, w: Any) -> dict[str, int | str]:
    attributes: dict[str, int | str] = {}
    for role, factor in (("x", x), ("w", halves(w)[0])):
        own = factor._attributes() if isinstance(factor, Quantized) else {}
        attributes[f"{role}_format"] = format_of(factor).name
        attributes |= {f"{role}_{name}": value for name, value in own.items()}
    return attributes


def _k_last(product: Product, w: Any) -> Any:
    """A weight or a pair as `[g, n, k]`, in the order that the quantized kernels read.

    A float weight is quantized to FP8.
    """
    parts, axis = halves(w), -1 if product.transpose_w else -2
    first = parts[0]
    if is_float(first):
        note("w quantized first")
        parts = tuple(quantize(part, WEIGHT_BLOCK, (axis,))[0] for part in parts)
    elif not isinstance(first, Quantized):
        note("on a transposed copy of w, since FP8 needs k last", when=not product.transpose_w)
    elif first.contract_axis != axis:
        note("on a transposed copy of w")
        parts = tuple(part._along_other_axis() for part in parts)
    parts = parts if product.transpose_w else tuple(part.mT for part in parts)
    return parts if len(parts) == 2 else parts[0]


def _joined_along_k(parts: tuple[Fp8Array, ...]) -> Fp8Array:
    """With each part padded to whole blocks."""
    note("on a joined copy of w")
    values = jnp.concatenate([pad(part.values_v1, BLOCK) for part in parts], -1)
    return Fp8Array._from_stored(values, jnp.concatenate([part.scales_v1 for part in parts], -1), WEIGHT_BLOCK, -1)


def _in_stored_order(operands: ProductOperands) -> ProductOperands:
    """With the work rows of `x` gathered, and each one's columns in the order of its group's weight."""
    note("x permuted first, for g_idx")
    x, gather, order, groups = operands.x, operands.gather, operands.w._k_order(), operands.num_groups
    if groups == 1:
        return operands._replace(x=x[:, order[0]])
    sizes = sizes_or_equal(operands.group_sizes, groups, operands.m)
    edges, work_rows = group_edges(sizes, operands.group_offset, groups, operands.m), iota(operands.m)
    rows = work_rows if gather is None else gather
    permuted = x.at[rows[:, None], order[jnp.searchsorted(edges[1:-1], work_rows, side="right")]].get(mode="clip")
    gather = None if gather is None else jnp.where(in_range(gather, len(x)), work_rows, -1)
    return operands._replace(x=permuted, gather=gather)
