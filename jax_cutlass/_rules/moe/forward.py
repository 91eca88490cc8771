"""The launches of a mixture-of-experts layer's forward pass, on one device and on flat tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._core import ConcurrentOperands, Implementation, bind
from jax_cutlass._core.rows import take_rows
from jax_cutlass._cuda import always_quantizes_x, fuses_activation, is_busy, term_dtype
from jax_cutlass._formats import format_of, halves, is_float
from jax_cutlass._formats.format import INT4
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK
from jax_cutlass._formats.recipes import Quantization, applicable, recipes_for
from jax_cutlass._formats.w4a8 import keeps_weights
from jax_cutlass._product import Experts, ProductOperands, Tokens
from jax_cutlass._rules.moe.route import Combine, CombineOperands, Route, RouteOperands, Routes
from jax_cutlass._rules.products.activated import ActivatedProduct, ProductWhileQuantizing, preactivation
from jax_cutlass._rules.products.float16 import rounded
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.products.precision import unless_multiplied
from jax_cutlass._rules.products.prequantized import multiply_activation
from jax_cutlass._rules.products.quantize import Quantize, QuantizeOperands


class Options(NamedTuple):
    activation: Any
    """An `Activation`, or a function."""
    quantize: Quantization
    transpose_w: bool
    """Whether float weights have their last two axes swapped. Quantized ones never do, since theirs swap for free."""
    implementation: Implementation
    precision: Any
    """JAX's default when the layer was called: a `jax.default_matmul_precision` block ends before lowering."""
    checks_values: bool = False
    """Whether JAX's checks for NaN or infinity were on when the layer was called. They look at every row."""
    widened: bool = False
    """Whether `x` and the weights are float32 copies of float16 ones. The result and the gradients are then float32."""
    max_rows: int | None = None
    """A promise that no more slots name an expert. It sizes the work buffers, which otherwise hold every slot."""

    def for_merged(self, size: int) -> "Options":
        """Returns the options of one layer that takes the tokens of `size` such layers."""
        return self._replace(max_rows=self.max_rows and size * self.max_rows)

    def element(self, x: Any) -> jnp.dtype:
        """Returns the dtype in which the layer multiplies."""
        return jnp.dtype(jnp.float16 if self.widened else x.dtype)

    def unsupported(self, x: Any, *layers: Experts | None) -> str | None:
        """Serves as `Op.unsupported` for the layers that multiply `x`."""
        weights = [w for experts in layers if experts for w in experts[:2]]
        return unless_multiplied(self.element(x), weights, self.precision, self.quantize)

    def summand(self, array: Any) -> jnp.dtype:
        """Returns the dtype of this device's part of `array`'s gradient or, for `x`, of the result too."""
        return accumulator(array.dtype) if self.widened else array.dtype

    def narrow(self, tokens: Tokens, experts: Experts) -> tuple[Tokens, Experts]:
        """Returns `widened` operands and master weights in 16 bits. Weights that are to be quantized stay float32."""
        dtype = self.element(tokens.x)
        if not self.quantize:
            experts = experts._replace(w_in=rounded(experts.w_in, dtype), w_out=rounded(experts.w_out, dtype))
        return tokens._replace(x=tokens.x.astype(dtype)), experts

    def skips_tail(self, x: Any) -> bool:
        """Whether products may leave the masked slots' rows unwritten, which no product and no `Combine` uses.

        Rescaling float16 looks at every row.
        """
        return self.element(x) in (jnp.bfloat16, jnp.float32) and not self.checks_values

    def is_transposed(self, w: Any) -> bool:
        return self.transpose_w and is_float(w)

    def quantize_for(self, w: Any) -> Quantization:
        return applicable(self.quantize, format_of(w))

    def for_w_out(self, w: Any) -> "Options":
        """Returns the options of the second product. With rounded INT4 weights in both, a layer would be 6.5% off."""
        return self._replace(quantize=None) if format_of(w) == INT4 and not keeps_weights(w) else self

    def of_product(self) -> dict[str, Any]:
        return {"implementation": self.implementation, "precision": self.precision}


def route(options: Options, tokens: Tokens, experts: Experts) -> Routes:
    op = Route(implementation=options.implementation, num_experts=experts.w_out.shape[0])
    routes = bind(op, RouteOperands(tokens.expert_ids))
    if options.max_rows is not None:
        routes = routes._replace(order=routes.order[: options.max_rows], tokens=routes.tokens[: options.max_rows])
    return jax.tree.map(lambda array: checkpoint_name(array, "moe_routing"), routes)


def takes_prequantized_rows(options: Options, tokens: Tokens, w: Any) -> bool:
    """Whether the product before the one with this weight should quantize the rows between them in its epilogue."""
    recipes, slots = recipes_for(format_of(tokens.x), format_of(w), options.quantize), tokens.expert_ids.size
    # The backward pass multiplies by a dequantized copy of any other weight.
    if tokens.x.dtype != jnp.bfloat16 or not format_of(w).transposes:
        return False
    return always_quantizes_x(recipes, slots if isinstance(slots, int) else 0, jax.tree.leaves(w)[0].shape[0])


def product_with(options: Options, w: Any, dtype: Any, **more: Any) -> GroupedProduct:
    more |= {"quantize": options.quantize_for(w), "transpose_w": options.is_transposed(w), "widened": options.widened}
    return GroupedProduct(**options.of_product(), out_dtype=dtype, **more)


def up_product(options: Options, tokens: Tokens, w_in: Any, **more: bool) -> ActivatedProduct:
    return ActivatedProduct(
        **options.of_product(),
        out_dtype=tokens.x.dtype,
        quantize=options.quantize_for(w_in),
        transpose_w=options.is_transposed(w_in),
        activation=options.activation,
        skips_tail=options.skips_tail(tokens.x),
        **more,  # type: ignore[arg-type]
    )


def down_product(options: Options, tokens: Tokens, w_out: Any) -> GroupedProduct:
    dtype = options.element(tokens.x)
    return product_with(options.for_w_out(w_out), w_out, term_dtype(dtype), skips_tail=options.skips_tail(tokens.x))


def unfused(options: Options, tokens: Tokens, experts: Experts) -> Array:
    """Returns the layer, for an activation that is a function."""
    routes = route(options, tokens, experts)
    product = product_with(options, experts.w_in, options.element(tokens.x))
    pre = preactivation(product, up_operands(tokens, experts, routes))
    act = activated_by_function(options, checkpoint_name(pre, "moe_preactivation"), experts, routes)
    return down(options, act.astype(pre.dtype), tokens, experts, routes)


def activated_by_function(options: Options, pre: Array, experts: Experts, routes: Routes) -> Array:
    act = options.activation(_with_stand_ins(pre, routes))
    shape = pre.shape[0], experts.w_out.shape[1 + options.is_transposed(experts.w_out)]
    if getattr(act, "shape", None) != shape:
        raise ValueError(
            f"activation must map the projection {pre.shape} to an array of shape {shape}, whose width is "
            f"the i of w_out, but it gave {getattr(act, 'shape', type(act))}."
        )
    return act


def _with_stand_ins(pre: Array, routes: Routes) -> Array:
    """Fills the masked slots' rows of `pre`, which are 0, with values on which the activation should be finite.

    Their cotangent is 0, but 0 times NaN would reach whatever the activation closes over. They take the first row,
    which is a valid slot's if there is any, or else distinct positive numbers.
    """
    valid = (take_rows(routes.position.ravel(), routes.order) >= 0)[:, None]
    plain = jnp.linspace(0.25, 0.75, pre.shape[1], dtype=jnp.float32).astype(pre.dtype)[None]
    return jnp.where(valid, pre, jnp.where(valid[:1], lax.stop_gradient(pre[:1]), plain))


def up_operands(tokens: Tokens, experts: Experts, routes: Routes) -> ProductOperands:
    return ProductOperands(tokens.x, experts.w_in, routes.group_sizes, routes.tokens, bias=experts.bias_in)


def down(
    options: Options,
    act: Any,
    tokens: Tokens,
    experts: Experts,
    routes: Routes,
    source: Any = None,
    combine: Any = bind,
) -> Array:
    """An FP8 `act` has a derivative if `source` holds the product, and its operands, that would give it in floats."""
    operands = ProductOperands(act, experts.w_out, routes.group_sizes, bias=experts.bias_out)
    product = down_product(options, tokens, experts.w_out)
    rows = bind(product, operands) if source is None else multiply_activation(product, operands, *source)
    op = Combine(implementation=options.implementation, out_dtype=options.summand(tokens.x))
    return combine(op, CombineOperands(rows, routes.position, tokens.gates))


def _quantizer(options: Options, keep: bool) -> Quantize:
    """Returns the op that reads a weight once, for the forward pass (-2) and, with `keep`, the backward pass (-1)."""
    axes = tuple(-3 - axis if options.transpose_w else axis for axis in (-2, -1)[: 1 + keep])
    return Quantize(implementation=options.implementation, block=WEIGHT_BLOCK, contract_axes=axes)


def for_each_pass(options: Options, w: Any, keep: bool, stored: Any = None) -> list[Any]:
    """Returns a weight as each pass multiplies by it. `stored` may hold the quantizer's results already."""
    if isinstance(w, tuple):
        parts = zip(w, stored or (None, None), strict=True)
        return list(zip(*(for_each_pass(options, half, keep, own) for half, own in parts), strict=True))
    if not (options.quantize and is_float(w)):
        return [w] * (1 + keep)
    stored = stored or bind(_quantizer(options, keep), QuantizeOperands(w))
    return [version.mT if options.transpose_w else version for version in stored]


def _may_quantize_concurrently(up: ActivatedProduct, operands: ProductOperands, experts: Experts) -> bool:
    """Whether a card may quantize `w_out` during the first product, whose FP8 factors must be temporaries."""
    are_floats = all(is_float(w) and w.dtype.itemsize <= 4 for w in (*halves(experts.w_in), experts.w_out))
    return bool(up.quantize) and up.keep_preactivation and are_floats and is_busy(operands.m, operands.num_groups)


class Residuals(NamedTuple):
    tokens: Tokens
    experts: Experts
    """The weights after `Options.narrow`."""
    factors: Experts
    """The weights as the backward pass multiplies by them."""
    routes: Routes
    pre: Any


def fused(
    options: Options, tokens: Tokens, experts: Experts, *, keep: bool, combine: Any = bind
) -> tuple[Array, Residuals]:
    """Returns the layer, and, if it is to `keep` them, what its derivatives need. `combine` runs the last op."""
    tokens, experts = options.narrow(tokens, experts)
    *given_in, given_out = (
        both and both[:: -1 if options.transpose_w else 1][: 1 + keep] for both in experts.in_fp8 or (None, None)
    )
    routes = route(options, tokens, experts)
    w_in = for_each_pass(options, experts.w_in, keep, given_in if len(given_in) == 2 else given_in[0])
    operands = up_operands(tokens, experts._replace(w_in=w_in[0]), routes)
    fuses = fuses_activation(up_product(options, tokens, operands.w), operands.w)
    quantize_output = fuses and takes_prequantized_rows(options, tokens, experts.w_out)
    up = up_product(options, tokens, operands.w, keep_preactivation=keep, quantize_output=quantize_output)
    if fuses and up.is_w4a8(operands):
        operands = operands._replace(position=routes.position)
    if fuses and not given_out and _may_quantize_concurrently(up, operands, experts):
        both = ProductWhileQuantizing(implementation=options.implementation, first=up, second=_quantizer(options, keep))
        (act, pre), stored = bind(both, ConcurrentOperands(operands, QuantizeOperands(experts.w_out)))
    else:
        (act, pre), stored = bind(up, operands) if fuses else up.unfused(operands), given_out
    w_out = for_each_pass(options, experts.w_out, keep, stored)
    passes = [experts._replace(w_in=first, w_out=second) for first, second in zip(w_in, w_out, strict=True)]
    pre = checkpoint_name(pre, "moe_preactivation") if keep else None
    source = (up_product(options, tokens, operands.w), operands) if quantize_output and keep else None
    y = down(options, act, tokens, passes[0], routes, source, combine)
    return y, Residuals(tokens, experts, passes[-1], routes, pre)
