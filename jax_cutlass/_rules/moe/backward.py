"""The derivative of a mixture-of-experts layer: its tangent, whose transpose is the fused backward pass."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass._core import Composite, bind
from jax_cutlass._core.derivative import jvp_through, value_and_jvp
from jax_cutlass._core.rows import take_rows
from jax_cutlass._cuda import term_dtype
from jax_cutlass._formats import halves, is_float
from jax_cutlass._formats.fp8 import BLOCK
from jax_cutlass._product import Experts, ProductOperands, Tokens, WeightGradientOperands
from jax_cutlass._rules.moe.forward import (
    Options,
    Residuals,
    down,
    product_with,
    takes_prequantized_rows,
    up_operands,
)
from jax_cutlass._rules.moe.merging import mergeable
from jax_cutlass._rules.moe.route import Combine, CombineOperands
from jax_cutlass._rules.products.activated import ActivationGradient, preactivation
from jax_cutlass._rules.products.float16 import narrowed, widened
from jax_cutlass._rules.products.grouped import BiasGradient, GroupedProduct, WeightGradient
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.products.prequantized import multiply_prequantized


class TangentOperands(NamedTuple):
    residuals: Any
    tangents: Any
    """The tangents of the tokens and of the experts, with None for each leaf that is not perturbed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerTangent(Composite[TangentOperands]):
    """It is linear in the tangents. Forward mode runs its steps, and reverse mode only its transpose."""

    name = "moe_tangent"

    options: Options
    frozen_layer: Any = None
    """The layer itself, if no expert is perturbed, so that `vmap` may merge its gradients."""

    def results(self, operands: TangentOperands) -> ShapeDtypeStruct:
        x = operands.residuals.tokens.x
        return ShapeDtypeStruct(x.shape, self.options.summand(x))

    def steps(self, operands: TangentOperands) -> Array:
        (tokens, experts, _, routes, pre), options = operands.residuals, self.options
        dtype, wide = tokens.x.dtype, accumulator(tokens.x.dtype)
        if options.widened:  # The tangents are.
            tokens, experts = widened((tokens, experts))
        experts = jax.tree.map(lambda w, d: w if d is None else w.astype(d.dtype), experts, operands.tangents[1])

        def first(inputs: tuple[Tokens, Experts]) -> Array:
            return preactivation(product_with(options, experts.w_in, wide), up_operands(*inputs, routes))

        def second(inputs: tuple[Array, Tokens, Experts]) -> Array:
            return down(options, options.activation.apply(inputs[0]).astype(dtype), *inputs[1:], routes)

        d_pre = jvp_through(first, (tokens, experts), operands.tangents)
        return jvp_through(second, (pre.astype(wide), tokens, experts), (d_pre, *operands.tangents))

    def value_and_jvp(self, operands: TangentOperands, tangents: TangentOperands) -> tuple[Array, Array]:
        return value_and_jvp(self.steps, operands, tangents)

    def batch(self, operands: TangentOperands, mapped: TangentOperands, size: int) -> Array:
        return jax.vmap(self.steps, [jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)])(operands)

    def transpose(self, operands: TangentOperands, cotangents: Array) -> TangentOperands:
        # The residuals hold a master weight's rounded copy, and its tangent has the dtype that its gradient needs.
        experts = operands.residuals.experts
        like = jax.tree.map(lambda w, d: w if d is None else d, experts[:2], operands.tangents[1][:2])
        residuals = operands.residuals._replace(experts=Experts(*like, *experts[2:]))
        d_tokens, d_experts = backward(self.options, residuals, cotangents)
        if self.frozen_layer:
            wanted = Tokens._make(t if t is None else d for t, d in zip(operands.tangents[0], d_tokens, strict=True))
            d_tokens = mergeable(self.frozen_layer, wanted, residuals.tokens, experts, cotangents)
        return of_perturbed(operands, d_tokens, d_experts)


def of_perturbed(operands: TangentOperands, d_tokens: Tokens, d_experts: Experts) -> TangentOperands:
    """Returns the gradients of the leaves that have tangents, as `Op.transpose` must."""
    gradients = dict(jax.tree.leaves_with_path((d_tokens, d_experts)))
    return TangentOperands(None, tuple(gradients[path] for path, _ in jax.tree.leaves_with_path(operands.tangents)))


def backward(options: Options, residuals: Residuals, dy: Array, multiply: Any = bind) -> tuple[Tokens, Experts]:
    """Each gradient is a launch of its own, so that XLA drops those that nobody asked for.

    `multiply` runs the two products that take the gradient back through the weights.
    """
    (x, expert_ids, gates), (w_in, w_out, bias_in, bias_out, _), factors, routes, pre = residuals
    (order, tokens, position, group_sizes), shared = routes, options.of_product()
    dy, row_gates = dy.astype(x.dtype), take_rows(gates.ravel(), order)
    of_rows: dict[str, Any] = shared | {"skips_tail": options.skips_tail(x)}
    # The gradient is quantized half by half, so a joined weight's blocks must end where its halves do.
    has_own_blocks = isinstance(w_in, tuple) or not options.activation.gated or pre.shape[1] % (2 * BLOCK) == 0
    gradient = ActivationGradient(
        **of_rows,
        out_dtype=x.dtype,
        quantize=options.quantize_for(factors.w_out),
        transpose_w=not options.is_transposed(factors.w_out),
        activation=options.activation,
        quantize_output=multiply is bind
        and has_own_blocks
        and takes_prequantized_rows(options, residuals.tokens, factors.w_in),
    )
    operands = ProductOperands(dy, factors.w_out, group_sizes, tokens, row_scale=row_gates, pre=pre)
    if x.dtype == jnp.float16:  # The fused kernel would round its results before their range is known.
        d_pre, gated_act, d_row_gates, in_fp8 = gradient.unfused(operands._replace(pre=pre.astype(gates.dtype)))
        row_gates = take_rows(jnp.where(position >= 0, gates, 0).ravel(), order)
    else:
        d_pre, gated_act, d_row_gates, in_fp8 = multiply(gradient, operands)
    (d_pre, d_pre_unit), (gated_act, act_unit) = narrowed(d_pre, x.dtype), narrowed(gated_act, x.dtype)

    def gradient_of(parameter: Any, columns: tuple[int, int] | None = None, **rows: Any) -> Any:
        if not is_float(parameter):
            return None
        op = WeightGradient(
            **shared,
            out_dtype=options.summand(parameter),
            num_groups=len(parameter),
            b_columns=columns,
            may_copy_rows=True,
            transposed=options.transpose_w,
        )
        return bind(op, WeightGradientOperands(group_sizes=group_sizes, **rows))

    def gradient_of_halves(parameter: Any, **rows: Any) -> Any:
        rows |= {"b": d_pre, "alpha": d_pre_unit}
        if not isinstance(parameter, tuple):
            return gradient_of(parameter, None, **rows)
        (gate, up), i = parameter, d_pre.shape[1] // 2
        return gradient_of(gate, (0, i), **rows), gradient_of(up, (i, 2 * i), **rows)

    def gradient_of_bias(bias: Any, weights: Array | None = None, **rows: Any) -> Any:
        """One launch serves both halves of a pair."""
        if bias is None:
            return None
        like, weighted = halves(bias)[0], weights is not None
        op = BiasGradient(**shared, out_dtype=like.dtype, num_groups=len(like), weighted=weighted)
        a = jnp.ones((order.size, 1), x.dtype) if weights is None else weights
        sums = bind(op, WeightGradientOperands(a, group_sizes=group_sizes, **rows))[:, 0]
        return tuple(jnp.split(sums, 2, 1)) if isinstance(bias, tuple) else sums

    gate_column, gate_unit = narrowed(row_gates[:, None], x.dtype)
    d_experts = Experts(
        w_in=gradient_of_halves(w_in, a=x, a_index=tokens),
        w_out=gradient_of(w_out, a=gated_act, alpha=act_unit, b=dy, b_index=tokens),
        bias_in=gradient_of_bias(bias_in, b=d_pre, alpha=d_pre_unit),
        bias_out=gradient_of_bias(bias_out, gate_column, b=dy, b_index=tokens, alpha=gate_unit),
    )

    product = GroupedProduct(
        **of_rows,
        out_dtype=term_dtype(x.dtype),
        quantize=options.quantize_for(factors.w_in),
        transpose_w=not options.is_transposed(factors.w_in),
    )
    operands = ProductOperands(d_pre, factors.w_in, group_sizes, alpha=d_pre_unit)
    d_rows = multiply_prequantized(product, operands, in_fp8) if multiply is bind else multiply(product, operands)
    combine = Combine(implementation=options.implementation, out_dtype=options.summand(x))
    dx = bind(combine, CombineOperands(d_rows, position))

    d_gates = take_rows(d_row_gates, position.ravel()).reshape(gates.shape)
    if bias_out is not None and len(bias_out):
        dtype = dy.dtype if bias_out.dtype == dy.dtype else gates.dtype
        per_expert = jnp.einsum(
            "th,eh->te", dy.astype(dtype), bias_out.astype(dtype), preferred_element_type=gates.dtype
        )
        d_gates += jnp.where(position >= 0, jnp.take_along_axis(per_expert, expert_ids, 1, mode="clip"), 0)
    return Tokens(dx, None, d_gates), d_experts  # type: ignore[arg-type]
