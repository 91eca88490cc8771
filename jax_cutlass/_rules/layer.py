"""The mixture-of-experts layer on one device, and its backward pass."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutlass._core import Implementation, launch, vary_together
from jax_cutlass._core.rows import take_rows
from jax_cutlass._cuda import fuses_activation, term_dtype
from jax_cutlass._formats import Halves, is_float
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK
from jax_cutlass._product import ProductOperands, WeightGradientOperands
from jax_cutlass._rules.activated import (
    ActivatedProduct,
    ActivationGradient,
    preactivation,
)
from jax_cutlass._rules.float16 import narrowed
from jax_cutlass._rules.grouped import GroupedProduct, WeightGradient
from jax_cutlass._rules.portable import accumulator
from jax_cutlass._rules.quantize import Quantize, QuantizeOperands
from jax_cutlass._rules.route import Combine, CombineOperands, Route, RouteOperands, Routes


class Tokens(NamedTuple):
    """`x` is `[..., h]`; `expert_ids`, which are int32, and `gates` are `[..., top_k]`."""

    x: Array
    expert_ids: Array
    gates: Array


class Experts(NamedTuple):
    """`moe`'s weights. `bias_in` is a pair exactly when `w_in` is."""

    w_in: Any
    w_out: Any
    bias_in: Halves | None
    bias_out: Array | None


class Options(NamedTuple):
    activation: Any
    quantize: bool
    """Whether float weights, and what they multiply, are rounded to FP8."""
    implementation: Implementation


def run_experts(options: Options, tokens: Tokens, experts: Experts) -> Array:
    """`moe` on validated, unsharded arrays."""
    shape = tokens.x.shape
    tokens = Tokens._make(array.reshape(math.prod(shape[:-1]), array.shape[-1]) for array in tokens)
    tokens = tokens._replace(gates=tokens.gates.astype(accumulator(tokens.x.dtype)))
    tokens, experts = vary_together((tokens, experts))
    route = Route(implementation=options.implementation, num_experts=experts.w_out.shape[0])
    routes = launch(route, RouteOperands(tokens.expert_ids))
    return (_unfused if callable(options.activation) else _fused)(options, tokens, experts, routes).reshape(shape)


def _product(options: Options, w: Any, dtype: Any, **more: Any) -> GroupedProduct:
    quantize = options.quantize and is_float(w)
    return GroupedProduct(implementation=options.implementation, out_dtype=dtype, quantize=quantize, **more)


def _unfused(options: Options, tokens: Tokens, experts: Experts, routes: Routes) -> Array:
    pre = preactivation(_product(options, experts.w_in, tokens.x.dtype), _up_operands(tokens, experts, routes))
    act, shape = options.activation(_with_stand_ins(pre, routes)), (len(pre), experts.w_out.shape[1])
    if getattr(act, "shape", None) != shape:
        raise ValueError(
            f"activation must map the projection {pre.shape} to an array of shape {shape}, whose width is "
            f"w_out.shape[1], but it gave {getattr(act, 'shape', type(act))}."
        )
    return _down(options, act.astype(pre.dtype), tokens, experts, routes)


def _with_stand_ins(pre: Array, routes: Routes) -> Array:
    """Fills the masked slots' rows of `pre`, which are 0, with values on which the activation should be finite.

    Their cotangent is 0, but 0 times NaN would reach whatever the activation closes over. They take the first row,
    which is a valid slot's if there is any, or else distinct positive numbers.
    """
    valid = (take_rows(routes.position.ravel(), routes.order) >= 0)[:, None]
    plain = jnp.linspace(0.25, 0.75, pre.shape[1], dtype=jnp.float32).astype(pre.dtype)[None]
    return jnp.where(valid, pre, jnp.where(valid[:1], lax.stop_gradient(pre[:1]), plain))


def _up_operands(tokens: Tokens, experts: Experts, routes: Routes) -> ProductOperands:
    return ProductOperands(tokens.x, experts.w_in, routes.group_sizes, routes.tokens, bias=experts.bias_in)


def _down(options: Options, act: Array, tokens: Tokens, experts: Experts, routes: Routes) -> Array:
    product = _product(options, experts.w_out, term_dtype(act.dtype))
    rows = launch(product, ProductOperands(act, experts.w_out, routes.group_sizes, bias=experts.bias_out))
    combine = Combine(implementation=options.implementation, out_dtype=act.dtype)
    return launch(combine, CombineOperands(rows, routes.position, tokens.gates))


def _for_each_pass(options: Options, experts: Experts, contract_axes: tuple[int, ...]) -> list[Experts]:
    """The experts as the forward pass (-2) and the backward one (-1) multiply by them. Quantizing reads them once."""
    kernel = Quantize(implementation=options.implementation, block=WEIGHT_BLOCK, contract_axes=contract_axes)

    def versions(w: Any) -> Any:
        if isinstance(w, tuple):
            return list(zip(*map(versions, w), strict=True))
        return launch(kernel, QuantizeOperands(w)) if options.quantize and is_float(w) else [w] * len(contract_axes)

    pairs = zip(versions(experts.w_in), versions(experts.w_out), strict=True)
    return [experts._replace(w_in=w_in, w_out=w_out) for w_in, w_out in pairs]


class Residuals(NamedTuple):
    tokens: Tokens
    experts: Experts
    """As they were given."""
    factors: Experts
    """As the backward pass multiplies by them."""
    routes: Routes
    pre: Any


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(options: Options, tokens: Tokens, experts: Experts, routes: Routes) -> Array:
    return _forward(options, tokens, experts, routes, keep=False)[0]


def _forward(
    options: Options, tokens: Tokens, experts: Experts, routes: Routes, keep: bool = True
) -> tuple[Array, Residuals]:
    passes = _for_each_pass(options, experts, (-2, -1) if keep else (-2,))
    up = ActivatedProduct(
        implementation=options.implementation,
        out_dtype=tokens.x.dtype,
        activation=options.activation,
        keep_preactivation=keep,
    )
    operands = _up_operands(tokens, passes[0], routes)
    act, pre = launch(up, operands) if fuses_activation(operands.w, up.activation) else up.unfused(operands)
    return _down(options, act, tokens, passes[0], routes), Residuals(tokens, experts, passes[-1], routes, pre)


def _backward(options: Options, residuals: Residuals, dy: Array) -> tuple[Tokens, Experts, None]:
    """Each gradient is a launch of its own, so that XLA drops those that nobody asked for."""
    (x, expert_ids, gates), (w_in, w_out, bias_in, bias_out), factors, routes, pre = residuals
    (order, tokens, position, group_sizes), (activation, _, implementation) = routes, options
    row_gates = take_rows(gates.ravel(), order)
    gradient = ActivationGradient(implementation=implementation, out_dtype=x.dtype, activation=activation)
    operands = ProductOperands(dy, factors.w_out, group_sizes, tokens, row_scale=row_gates, pre=pre)
    if x.dtype == jnp.float16:  # The fused kernel would round its results before their range is known.
        d_pre, gated_act, d_row_gates = gradient.unfused(operands._replace(pre=pre.astype(gates.dtype)))
        row_gates = take_rows(jnp.where(position >= 0, gates, 0).ravel(), order)
    else:
        d_pre, gated_act, d_row_gates = launch(gradient, operands)
    (d_pre, d_pre_unit), (gated_act, act_unit) = narrowed(d_pre, x.dtype), narrowed(gated_act, x.dtype)

    def gradient_of(parameter: Any, columns: tuple[int, int] | None = None, **rows: Any) -> Any:
        if not is_float(parameter):
            return None
        kernel = WeightGradient(
            implementation=implementation, out_dtype=parameter.dtype, num_groups=len(parameter), b_columns=columns
        )
        return launch(kernel, WeightGradientOperands(group_sizes=group_sizes, **rows)).reshape(parameter.shape)

    def gradient_of_halves(parameter: Any, **rows: Any) -> Any:
        rows |= {"b": d_pre, "alpha": d_pre_unit}
        if not isinstance(parameter, tuple):
            return gradient_of(parameter, None, **rows)
        (gate, up), i = parameter, parameter[0].shape[-1]
        return gradient_of(gate, (0, i), **rows), gradient_of(up, (i, 2 * i), **rows)

    # A bias is the weight of an input that is always 1.
    ones, (gated_ones, gate_unit) = jnp.ones((len(order), 1), x.dtype), narrowed(row_gates[:, None], x.dtype)
    d_experts = Experts(
        w_in=gradient_of_halves(w_in, a=x, a_index=tokens),
        w_out=gradient_of(w_out, a=gated_act, b=dy, b_index=tokens, alpha=act_unit),
        bias_in=None if bias_in is None else gradient_of_halves(bias_in, a=ones),
        bias_out=None
        if bias_out is None
        else gradient_of(bias_out, a=gated_ones, b=dy, b_index=tokens, alpha=gate_unit),
    )

    product = GroupedProduct(implementation=implementation, out_dtype=term_dtype(x.dtype), transpose_w=True)
    d_rows = launch(product, ProductOperands(d_pre, factors.w_in, group_sizes, alpha=d_pre_unit))
    dx = launch(Combine(implementation=implementation, out_dtype=x.dtype), CombineOperands(d_rows, position))

    d_gates = take_rows(d_row_gates, position.ravel()).reshape(gates.shape)
    if bias_out is not None and len(bias_out):
        dtype = dy.dtype if bias_out.dtype == dy.dtype else gates.dtype
        per_expert = jnp.einsum(
            "th,eh->te", dy.astype(dtype), bias_out.astype(dtype), preferred_element_type=gates.dtype
        )
        d_gates += jnp.where(position >= 0, jnp.take_along_axis(per_expert, expert_ids, 1, mode="clip"), 0)
    return Tokens(dx, None, d_gates), d_experts, None  # type: ignore[arg-type]


_fused.defvjp(_forward, _backward)
