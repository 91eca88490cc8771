"""Brings a product's factors, of any format, into the forms that the kernels take."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import group_edges, in_range, iota, run_of, sizes_or_equal
from jax_cutlass._cuda.dtypes import element_of
from jax_cutlass._cuda.padding import pad, pad_halves
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.quantize import dequantize, quantize
from jax_cutlass._formats import Fp8Array, Quantized, format_of, halves, is_float, needs_float_copy
from jax_cutlass._formats.format import FLOAT, PLAIN_FP8, ROUNDED
from jax_cutlass._formats.fp8 import BLOCK, CHANNEL_BLOCK, E4M3, WEIGHT_BLOCK, Block, scales_shape
from jax_cutlass._formats.recipes import W8A8, WIDENED_W4A8, Recipe, recipes_for
from jax_cutlass._product import Product, ProductOperands

_TRANSPOSED = "on a transposed copy of w, since FP8 needs k last"

Quantizer = Callable[[Any, Block, tuple[int, ...]], tuple[Fp8Array, ...]]


def prepare(
    product: Product, operands: ProductOperands, recipe: Recipe, gpu: Gpu, quantizer: Quantizer = quantize
) -> tuple[Product, ProductOperands]:
    """Returns the same product, with its factors converted to the formats that `recipe` reads."""
    x, w = operands.x, operands.w
    if needs_float_copy(w, product.transpose_w):
        note("on a dequantized copy of w")
        w, alpha = dequantized(w, operands.alpha, x.dtype)
        operands = operands._replace(alpha=alpha)
        product = dataclasses.replace(product, transpose_w=False)
    elif recipe.needs_k_last:
        w, product = _k_last(product, w, recipe, quantizer), dataclasses.replace(product, transpose_w=True)
    elif isinstance(w, Quantized):
        note("on a dequantized copy of w")
        x, w = x.astype(jnp.float32), w.dequantize(jnp.float32)
    elif not is_float(w):
        note("on copies widened to 16 bits")
        x, w = (factor.astype(element_of(x, product.out_dtype)) for factor in (x, w))
    if format_of(w) in W8A8.weights and product.has_two_parts(w):
        x = pad_halves(x, BLOCK) if is_float(x) else x
        w = _joined_along_k(w) if joins_parts(recipe, gpu) else w
    if recipe.x_block and is_float(x):
        note("x quantized first")
        (x,) = quantizer(x, recipe.x_block, (-1,))
    operands = operands._replace(x=x, w=w)
    if has_row_order(w) and 0 not in (operands.num_groups, *x.shape):
        operands = _in_stored_order(operands)
    return product, operands


def with_unit_scales(product: Product, operands: ProductOperands, gpu: Gpu) -> ProductOperands:
    """Gives a dense product's plain e4m3 factors scales of 1, since Hopper's loops for scaled FP8 are the faster."""
    x, w = operands.x, operands.w
    is_plain = format_of(x) == format_of(w) == PLAIN_FP8 and not isinstance(w, tuple) and x.dtype == w.dtype == E4M3
    if not (is_plain and gpu.has_wgmma and operands.group_sizes is None):
        return operands

    def scaled(values: Array, axis: int) -> Fp8Array:
        stored = values if axis == -1 else values.mT
        scales = jnp.ones(scales_shape(stored.shape, CHANNEL_BLOCK), jnp.float32)
        return Fp8Array._from_stored(stored, scales, CHANNEL_BLOCK, axis)

    note(_TRANSPOSED, when=not product.transpose_w)
    return operands._replace(x=scaled(x, -1), w=scaled(w, -1 if product.transpose_w else -2))


def with_used_weights(operands: ProductOperands) -> ProductOperands:
    """Makes each of a few rows a group, with a copy of its weight, where otherwise all the weights would be padded."""
    m, groups, first = operands.m, operands.num_groups, halves(operands.w)[0]
    is_padded = isinstance(first, Fp8Array) and first.values_v1.shape[-1] % W8A8.row_multiple
    if not (is_padded and operands.group_sizes is not None and 0 < 2 * m <= groups):
        return operands
    note("on copies of the weights that have rows")
    edges = group_edges(operands.group_sizes, operands.group_offset, groups, m)
    rows = edges[0] + iota(m)
    used = (edges[None, 1:-1] <= rows[:, None]).sum(1, dtype=jnp.int32)
    w, bias = jax.tree.map(lambda leaf: leaf.at[used].get(mode="clip"), (operands.w, operands.bias))
    sizes, offset = (rows < edges[-1]).astype(jnp.int32), None
    if operands.group_offset is not None:  # The first entry has the rows before those of the local groups.
        sizes, offset = jnp.concatenate([edges[:1], sizes]), jnp.int32(1)
    return operands._replace(w=w, bias=bias, group_sizes=sizes, group_offset=offset)


def joins_parts(recipe: Recipe, gpu: Gpu) -> bool:
    """Whether a pair of weights along k is copied into one. Only the persistent kernel takes FP8 ones apart."""
    return recipe.weights == W8A8.weights and not gpu.has_wgmma


def has_row_order(w: Any) -> bool:
    """Whether a weight, or either of a pair, stores its rows out of order, as with `g_idx`."""
    return any(isinstance(half, Quantized) and half._k_order() is not None for half in halves(w))


def fuses_activation(product: Product, w: Any) -> bool:
    """Whether the kernels can apply the product's activation, given this weight or pair."""
    if has_row_order(w):
        return False
    if isinstance(w, tuple):  # One kernel reads both halves in one way.
        kinds = [(jax.tree.structure(half), [leaf.dtype for leaf in jax.tree.leaves(half)]) for half in w]
        return is_float(w) or kinds[0] == kinds[1]
    stored = recipes_for(FLOAT, format_of(w), product.quantize)[0].stored_as(format_of(w))
    return not product.has_halves or product.columns(w) % stored.half_multiple == 0


def factor_buffers(product: Product, x: Any, w: Any, recipe: Recipe, multiple: int) -> dict[str, Array | None]:
    """Returns a launch's operands for prepared factors. 16-bit ones are padded to `multiple`."""
    has_two_parts = product.has_two_parts(w)
    weights = dict(zip(("w", "w_rest" if has_two_parts else "w_up"), halves(w), strict=False))
    if not recipe.needs_k_last:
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
        buffers[name] = pad(values, recipe.row_multiple)
        # 4-bit weights are stored with the channels of a padded result, but for those channels' own scales.
        if (
            recipe.weights[0].bits == 4
            and (overall := others.get("channel_scales")) is not None
            and overall.shape[1] > 1
        ):
            others["channel_scales"] = pad(overall, multiple)
        buffers |= {f"{name}_{leaf}": array for leaf, array in others.items()}
    return buffers


def factor_attributes(x: Any, w: Any, recipe: Recipe) -> dict[str, int | str]:
    attributes: dict[str, int | str] = {}
    for role, factor in (("x", x), ("w", halves(w)[0])):
        own = factor._attributes() if isinstance(factor, Quantized) else {}
        attributes[f"{role}_format"] = format_of(factor).call_name
        attributes |= {f"{role}_{name}": value for name, value in own.items()}
    return attributes | ({"x_format": ROUNDED.call_name} if recipe == WIDENED_W4A8 else {})


def dequantized(w: Any, alpha: Array | None, dtype: jnp.dtype) -> tuple[Any, Array | None]:
    """Returns a weight or a pair as floats. In float16 they are brought into range, and the new `alpha` undoes that."""
    parts = halves(w)
    if dtype == jnp.float16:
        shift = jnp.clip(15 - jnp.stack([part._exponent() for part in parts]).max(), -120, 120)
        parts = tuple(part._times_power_of_two(shift) for part in parts)
        alpha = jnp.ldexp(jnp.float32(1) if alpha is None else alpha, -shift)
    floats = tuple(dequantize(part, dtype) for part in parts)
    return floats if isinstance(w, tuple) else floats[0], alpha


def _k_last(product: Product, w: Any, recipe: Recipe, quantizer: Quantizer) -> Any:
    """Returns a weight or a pair as `[g, n, k]`, which the quantized kernels read. It quantizes a float one."""
    parts, axis = halves(w), -1 if product.transpose_w else -2
    first = parts[0]
    if recipe.w_block and is_float(first):
        note("w quantized first")
        parts = tuple(quantizer(part, recipe.w_block, (axis,))[0] for part in parts)
    elif not isinstance(first, Quantized):
        note(_TRANSPOSED, when=not product.transpose_w)
    elif first.contract_axis != axis:
        note("on a transposed copy of w")
        parts = tuple(part._along_other_axis() for part in parts)
    parts = parts if product.transpose_w else tuple(part.mT for part in parts)
    return parts if len(parts) == 2 else parts[0]


def _joined_along_k(parts: tuple[Fp8Array, ...]) -> Fp8Array:
    """Joins the parts, each padded to whole blocks."""
    note("on a joined copy of w")
    values = jnp.concatenate([pad(part.values_v1, BLOCK) for part in parts], -1)
    return Fp8Array._from_stored(values, jnp.concatenate([part.scales_v1 for part in parts], -1), WEIGHT_BLOCK, -1)


def _in_stored_order(operands: ProductOperands) -> ProductOperands:
    """Gathers the work rows of `x`, with each one's columns in the order of its group's weight."""
    note("x permuted first, for g_idx")
    x, gather, order, groups = operands.x, operands.gather, operands.w._k_order(), operands.num_groups
    if groups == 1:
        return operands._replace(x=x[:, order[0]])
    sizes = sizes_or_equal(operands.group_sizes, groups, operands.m)
    edges, work_rows = group_edges(sizes, operands.group_offset, groups, operands.m), iota(operands.m)
    rows = work_rows if gather is None else gather
    permuted = x.at[rows[:, None], order[run_of(edges[1:-1], work_rows)]].get(mode="clip")
    gather = None if gather is None else jnp.where(in_range(gather, len(x)), work_rows, -1)
    return operands._replace(x=permuted, gather=gather)
