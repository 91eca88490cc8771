"""The launches of a mixture-of-experts layer's forward pass, on one device and on flat tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._core import Implementation, PairOperands, launch
from jax_cutlass._core.rows import take_rows
from jax_cutlass._cuda import fuses_activation, rounds_x, sizes_of, spare_clusters, term_dtype, this_gpu
from jax_cutlass._formats import Fp8Array, Halves, halves, is_float, meets_fp8
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.activated import ActivatedProduct, preactivation
from jax_cutlass._rules.beside import ProductBesideQuantize
from jax_cutlass._rules.float16 import unwidened
from jax_cutlass._rules.grouped import GroupedProduct
from jax_cutlass._rules.portable import accumulator
from jax_cutlass._rules.quantize import Quantize, QuantizeOperands
from jax_cutlass._rules.rounded import multiply_rounded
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
    """An `Activation`, or a function."""
    quantize: bool
    """Whether float weights, and what they or FP8 ones multiply, are rounded to FP8."""
    transpose_w: bool
    """Whether float weights have their last two axes swapped. Quantized ones never do, since theirs swap for free."""
    implementation: Implementation
    precision: Any
    """JAX's default when the layer was called: a `jax.default_matmul_precision` block ends before lowering."""
    widened: bool = False
    """Whether `x` and the weights are float32 copies of float16 ones. The result and the gradients are then float32."""

    def element(self, x: Any) -> jnp.dtype:
        """The dtype in which the layer multiplies."""
        return jnp.dtype(jnp.float16 if self.widened else x.dtype)

    def summand(self, array: Any) -> jnp.dtype:
        """The dtype of this device's part of `array`'s gradient or, for `x`, of the result too."""
        return accumulator(array.dtype) if self.widened else array.dtype

    def narrow(self, tokens: Tokens, experts: Experts) -> tuple[Tokens, Experts]:
        """`widened` operands in float16 again. Weights that are to be quantized may be truly float32, and stay so."""
        if self.widened and not self.quantize:
            experts = experts._replace(w_in=unwidened(experts.w_in), w_out=unwidened(experts.w_out))
        return tokens._replace(x=tokens.x.astype(self.element(tokens.x))), experts

    def is_transposed(self, w: Any) -> bool:
        return self.transpose_w and is_float(w)

    def rounds_for(self, w: Any) -> bool:
        return self.quantize and meets_fp8(w)

    def of_product(self) -> dict[str, Any]:
        return {"implementation": self.implementation, "precision": self.precision}


def route(options: Options, tokens: Tokens, experts: Experts) -> Routes:
    kernel = Route(implementation=options.implementation, num_experts=experts.w_out.shape[0])
    routes = launch(kernel, RouteOperands(tokens.expert_ids))
    return jax.tree.map(lambda array: checkpoint_name(array, "moe_routing"), routes)


def skips_tail(dtype: Any) -> bool:
    """Whether products may leave the masked slots' rows unwritten. Products and `Combine` never use those rows.

    Rescaling float16 looks at every row, and so do JAX's checks for NaN.
    """
    return dtype == jnp.bfloat16 and not (jax.debug_nans.value or jax.debug_infs.value)


def takes_rounded_rows(options: Options, tokens: Tokens, w: Any) -> bool:
    """Whether the product before the one with this weight should round the rows between them to FP8."""
    first, slots = halves(w)[0], tokens.expert_ids.size
    has_blocks = first.block == WEIGHT_BLOCK if isinstance(first, Fp8Array) else options.quantize and is_float(first)
    if not (has_blocks and tokens.x.dtype == jnp.bfloat16):
        return False
    return options.quantize or (has_static_sizes(tokens.expert_ids) and rounds_x(slots, first.shape[0]))


def product_with(options: Options, w: Any, dtype: Any, **more: Any) -> GroupedProduct:
    more |= {"quantize": options.rounds_for(w), "transpose_w": options.is_transposed(w), "widened": options.widened}
    return GroupedProduct(**options.of_product(), out_dtype=dtype, **more)


def unfused(options: Options, tokens: Tokens, experts: Experts) -> Array:
    """The layer, for an activation that is a function."""
    routes = route(options, tokens, experts)
    product = product_with(options, experts.w_in, options.element(tokens.x))
    pre = preactivation(product, up_operands(tokens, experts, routes))
    act = options.activation(_with_stand_ins(checkpoint_name(pre, "moe_preactivation"), routes))
    shape = len(pre), experts.w_out.shape[1 + options.is_transposed(experts.w_out)]
    if getattr(act, "shape", None) != shape:
        raise ValueError(
            f"activation must map the projection {pre.shape} to an array of shape {shape}, whose width is "
            f"the i of w_out, but it gave {getattr(act, 'shape', type(act))}."
        )
    return down(options, act.astype(pre.dtype), tokens, experts, routes)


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
    options: Options, act: Any, tokens: Tokens, experts: Experts, routes: Routes, rounded: Fp8Array | None = None
) -> Array:
    dtype = options.element(tokens.x)
    operands = ProductOperands(act, experts.w_out, routes.group_sizes, bias=experts.bias_out)
    product = product_with(options, experts.w_out, term_dtype(dtype), skips_tail=skips_tail(dtype))
    rows = multiply_rounded(product, operands, rounded)
    combine = Combine(implementation=options.implementation, out_dtype=options.summand(tokens.x))
    return launch(combine, CombineOperands(rows, routes.position, tokens.gates))


def _quantizer(options: Options, keep: bool) -> Quantize:
    """It reads a weight once, for the forward pass (-2) and, if there is to be one, the backward pass (-1)."""
    axes = tuple(-3 - axis if options.transpose_w else axis for axis in (-2, -1)[: 1 + keep])
    return Quantize(implementation=options.implementation, block=WEIGHT_BLOCK, contract_axes=axes)


def _for_each_pass(options: Options, w: Any, keep: bool, stored: Any = None) -> list[Any]:
    """A weight as each pass multiplies by it. `stored` may hold the quantizer's results already."""
    if isinstance(w, tuple):
        return list(zip(*(_for_each_pass(options, half, keep) for half in w), strict=True))
    if not (options.quantize and is_float(w)):
        return [w] * (1 + keep)
    stored = stored or launch(_quantizer(options, keep), QuantizeOperands(w))
    return [version.mT if options.transpose_w else version for version in stored]


def has_static_sizes(*arrays: Any) -> bool:
    return all(isinstance(size, int) for leaf in jax.tree.leaves(arrays) for size in leaf.shape)


def _quantizes_beside(up: ActivatedProduct, operands: ProductOperands, experts: Experts) -> bool:
    """Whether `w_out` should be rounded during the first product, whose FP8 factors must be temporaries."""
    weights = *halves(experts.w_in), experts.w_out
    if not (up.quantize and up.keep_preactivation and has_static_sizes(operands, weights)):
        return False
    if not all(is_float(w) and w.dtype.itemsize <= 4 for w in weights):
        return False
    return spare_clusters(sizes_of(up, operands), experts.w_out.size, this_gpu()) > 0


class Residuals(NamedTuple):
    tokens: Tokens
    experts: Experts
    """As they were given, but never `widened`."""
    factors: Experts
    """As the backward pass multiplies by them."""
    routes: Routes
    pre: Any


def fused(options: Options, tokens: Tokens, experts: Experts, *, keep: bool) -> tuple[Array, Residuals]:
    """The layer, and, if it is to `keep` them, what its derivatives need."""
    tokens, experts = options.narrow(tokens, experts)
    routes, w_in = route(options, tokens, experts), _for_each_pass(options, experts.w_in, keep)
    operands = up_operands(tokens, experts._replace(w_in=w_in[0]), routes)
    fuses = fuses_activation(operands.w, options.activation)
    up = ActivatedProduct(
        **options.of_product(),
        out_dtype=tokens.x.dtype,
        quantize=options.rounds_for(operands.w),
        transpose_w=options.is_transposed(operands.w),
        activation=options.activation,
        keep_preactivation=keep,
        rounds=fuses and takes_rounded_rows(options, tokens, experts.w_out),
        skips_tail=skips_tail(tokens.x.dtype),
    )
    if fuses and _quantizes_beside(up, operands, experts):
        pair = ProductBesideQuantize(implementation=options.implementation, first=up, second=_quantizer(options, keep))
        (act, pre), stored = launch(pair, PairOperands(operands, QuantizeOperands(experts.w_out)))
    else:
        (act, pre), stored = launch(up, operands) if fuses else up.unfused(operands), None
    w_out = _for_each_pass(options, experts.w_out, keep, stored)
    passes = [experts._replace(w_in=first, w_out=second) for first, second in zip(w_in, w_out, strict=True)]
    pre = checkpoint_name(pre, "moe_preactivation") if keep else None
    rounded = None
    if up.rounds and pre is not None:  # A second derivative needs the floats. XLA drops them from any other program.
        act, rounded = options.activation.apply(pre.astype(jnp.float32)).astype(pre.dtype), act
    return down(options, act, tokens, passes[0], routes, rounded), Residuals(tokens, experts, passes[-1], routes, pre)
