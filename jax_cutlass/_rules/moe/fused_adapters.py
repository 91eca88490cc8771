"""The forward and backward pass of a layer with adapters and many rows, whose activation stays fused.

`x @ a` is a narrow product, and `@ b` is more steps along k of the weight's own. With several adapters, those steps run
over all their ranks side by side, and a row is 0 outside its own adapter's columns.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass import _cuda
from jax_cutlass._core import bind
from jax_cutlass._core.derivative import jvp_through
from jax_cutlass._core.rows import iota, take_rows
from jax_cutlass._cuda import Factors
from jax_cutlass._formats import LowRank, halves
from jax_cutlass._formats.base import pad_to
from jax_cutlass._product import Experts, ProductOperands, Tokens
from jax_cutlass._rules.moe.adapted import adapted, choices_of, factors_of, without_adapters
from jax_cutlass._rules.moe.backward import LayerTangent, TangentOperands, backward, of_perturbed
from jax_cutlass._rules.moe.forward import (
    Options,
    Residuals,
    down_product,
    for_each_pass,
    route,
    up_operands,
    up_product,
)
from jax_cutlass._rules.moe.route import Combine, CombineOperands
from jax_cutlass._rules.products.adapters import (
    FactorGradients,
    GradientOperands,
    GradientRows,
    NarrowOperands,
    NarrowProduct,
    UpdatedOperands,
    UpdatedProduct,
)

_RANK_MULTIPLE = 8  # A narrow row is then a multiple of 16 bytes.


def joined_factors(options: Options, experts: Experts) -> list[Factors]:
    """Returns one adapter for each of the two products, with a padded rank. A pair's `b` is block-diagonal."""
    (gate, *up), down = factors_of(options, experts)
    if up and (gate or up[0]):
        parts = [(*own, side) for own, side in ((gate, (0, 1)), (up[0], (1, 0))) if own]
        bs = [jnp.pad(b, [(0, 0)] * 3 + [tuple(b.shape[3] * end for end in side)]) for _, b, side in parts]
        gate = jnp.concatenate([a for a, *_ in parts], 3), jnp.concatenate(bs, 2)
    return [own and (pad_to(own[0], _RANK_MULTIPLE), pad_to(own[1], _RANK_MULTIPLE, 1)) for own in (gate, down)]


class _Sorting(NamedTuple):
    edges: Array
    ids: Array | None
    """Each work row's id, which names its expert and its adapter, if there is a choice of adapters."""

    def narrow(self, options: Options, operands: ProductOperands, factor: Array, *, rank_first: bool) -> Array:
        op = NarrowProduct(**options.of_product(), out_dtype=operands.x.dtype, rank_first=rank_first)
        return bind(op, NarrowOperands(operands.x, factor.astype(operands.x.dtype), self.edges, operands.gather))

    def updated(self, product: Any, operands: ProductOperands, narrow: Array, factor: Array) -> Any:
        """Runs `product` with the update `narrow @ factor`, whose factor has its rank first."""
        factor, (count, experts, rank, n) = factor.astype(narrow.dtype), factor.shape
        if self.ids is not None:
            # 0 times another adapter's NaN would be NaN. So a matrix that is not finite is left out, and its own rows
            # are made NaN.
            is_finite = jnp.isfinite(factor).all((2, 3))
            factor = jnp.where(is_finite[:, :, None, None], factor, 0)
            expert, adapter = jnp.divmod(self.ids, count + 1)
            is_sound = take_rows(is_finite.ravel(), adapter * experts + expert, True)
            own = jnp.where(is_sound[:, None], narrow, jnp.nan)
            narrow = jnp.where((adapter[:, None] == iota(count)[None])[:, :, None], own[:, None], 0)
        update = narrow.reshape(len(narrow), count * rank), factor.swapaxes(0, 1).reshape(experts, count * rank, n)
        op = UpdatedProduct(implementation=product.implementation, product=product)
        return bind(op, UpdatedOperands(operands, *update))


class AdaptedResiduals(NamedTuple):
    plain: Residuals
    """Its `experts` are those that the layer was given, adapters and all."""
    sorting: _Sorting
    narrow: list[Array | None]
    """`x @ a`, for each product."""


def forward(options: Options, tokens: Tokens, experts: Experts, *, keep: bool) -> tuple[Array, AdaptedResiduals]:
    routes, choices = route(options, tokens, experts), choices_of(experts)
    ids = take_rows(tokens.expert_ids.ravel(), routes.order) if choices > 1 else None
    edges = checkpoint_name(jnp.pad(jnp.cumsum(routes.group_sizes, dtype=jnp.int32), (1, 0)), "moe_routing")
    if ids is not None:  # An id of -1 takes the last choice, which is no adapter.
        routes = routes._replace(group_sizes=jnp.diff(edges[::choices]))
        ids = jnp.where(iota(len(ids)) < edges[-1], ids, -1)
    sorting = _Sorting(edges, ids)
    narrow: list[Array | None] = []

    def multiply(product: Any, operands: ProductOperands, factors: Factors) -> Any:
        if factors is None:
            narrow.append(None)
            return bind(product, operands)
        rows = checkpoint_name(sorting.narrow(options, operands, factors[0], rank_first=False), "moe_preactivation")
        narrow.append(rows)
        return sorting.updated(product, operands, rows, factors[1])

    (first, second), bases = joined_factors(options, experts), options.narrow(tokens, without_adapters(experts))[1]
    w_in, w_out = (for_each_pass(options, w, keep) for w in bases[:2])
    up = up_product(options, tokens, w_in[0], keep_preactivation=keep)
    operands = up_operands(tokens, bases._replace(w_in=w_in[0]), routes)
    if first is None and not _cuda.fuses_activation(up, operands.w):
        narrow.append(None)
        act, pre = up.unfused(operands)
    else:
        act, pre = multiply(up, operands, first)
    operands = ProductOperands(act, w_out[0], routes.group_sizes, bias=bases.bias_out)
    rows = multiply(down_product(options, tokens, w_out[0]), operands, second)
    combine = Combine(implementation=options.implementation, out_dtype=tokens.x.dtype)
    y = bind(combine, CombineOperands(rows, routes.position, tokens.gates))
    pre = checkpoint_name(pre, "moe_preactivation") if keep else None
    plain = Residuals(tokens, experts, bases._replace(w_in=w_in[-1], w_out=w_out[-1]), routes, pre)
    return y, AdaptedResiduals(plain, sorting, narrow)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptedTangent(LayerTangent):
    """Forward mode runs the plain products' tangents, and reverse mode the fused backward pass."""

    def results(self, operands: TangentOperands) -> ShapeDtypeStruct:
        return operands.residuals.plain.tokens.x

    def steps(self, operands: TangentOperands) -> Array:
        given = tuple(operands.residuals.plain[:2])
        return jvp_through(lambda given: adapted(self.options, *given), given, operands.tangents)

    def transpose(self, operands: TangentOperands, cotangents: Array) -> TangentOperands:
        options, (plain, sorting, narrow) = self.options, operands.residuals
        experts, tokens = plain.experts, plain.routes.tokens
        # The adapters alone pass through `joined_factors`.
        weights = [dataclasses.replace(w, w=None) if isinstance(w, LowRank) else None for w in _weights(experts)]

        def joined(weights: list[Any]) -> list[Factors]:
            own = [
                dataclasses.replace(w, w=given.w) if w else given
                for w, given in zip(weights, _weights(experts), strict=True)
            ]
            return joined_factors(options, _with_weights(experts, own))

        factors, unjoin = jax.vjp(joined, weights)
        gradients: list[Factors] = [None, None]

        def multiply(product: Any, operands: ProductOperands) -> Any:
            index = int(product.derives)
            if (own := factors[index]) is None:
                return bind(product, operands)
            (a, b), rows = own, narrow[index]
            d_rows = sorting.narrow(options, operands, b, rank_first=True)
            results = sorting.updated(product, operands, d_rows, a.mT)
            inputs, gather = (results[1], None) if product.derives else (plain.tokens.x, tokens)
            if product.derives:  # The gates have scaled those inputs, and so must scale these rows.
                rows = (rows.astype(jnp.float32) * operands.row_scale[:, None]).astype(rows.dtype)
            parts = GradientRows(inputs, d_rows, gather), GradientRows(operands.x, rows, operands.gather)
            likes = tuple(ShapeDtypeStruct(factor.shape, factor.dtype) for factor in (a, b))
            op = FactorGradients(**options.of_product(), out_dtype=rows.dtype, likes=likes)
            gradients[index] = bind(op, GradientOperands(parts, sorting.edges))
            return results

        plain = plain._replace(tokens=plain.tokens._replace(expert_ids=plain.tokens.expert_ids // choices_of(experts)))
        d_tokens, d_experts = backward(options, plain._replace(experts=without_adapters(experts)), cotangents, multiply)
        (d_adapters,) = unjoin(gradients)
        d_weights = [
            dataclasses.replace(d, w=d_w) if d else d_w for d, d_w in zip(d_adapters, _weights(d_experts), strict=True)
        ]
        return of_perturbed(operands, d_tokens, _with_weights(d_experts, d_weights))


def _weights(experts: Experts) -> list[Any]:
    return [*halves(experts.w_in), experts.w_out]


def _with_weights(experts: Experts, weights: list[Any]) -> Experts:
    *w_in, w_out = weights
    return experts._replace(w_in=tuple(w_in) if len(w_in) == 2 else w_in[0], w_out=w_out)
