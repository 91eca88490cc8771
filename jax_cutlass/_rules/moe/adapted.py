"""The mixture-of-experts layer with adapters, as plain products, which serve every dtype and activation.

An adapter is two narrow grouped products, whose result is the `c` of its weight's product.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._core import bind
from jax_cutlass._core.rows import in_range, take_rows
from jax_cutlass._cuda import Factors, term_dtype
from jax_cutlass._formats import halves
from jax_cutlass._formats.low_rank import ForEachAdapter, LowRank, base_of
from jax_cutlass._product import Experts, ProductOperands, Tokens
from jax_cutlass._rules.moe.forward import Options, activated_by_function, product_with, route
from jax_cutlass._rules.moe.move_rows import MoveOperands, MoveRows
from jax_cutlass._rules.moe.route import Route, RouteOperands


def has_adapters(experts: Experts) -> bool:
    return any(isinstance(weight, LowRank) for weight in (*halves(experts.w_in), experts.w_out))


def without_adapters(experts: Experts) -> Experts:
    return experts._replace(w_in=base_of(experts.w_in), w_out=base_of(experts.w_out))


def choices_of(experts: Experts) -> int:
    """Returns how many ids each expert has. Under `adapter_ids` that is one for each adapter, and one for none."""
    return experts.w_out.choices if isinstance(experts.w_out, ForEachAdapter) else 1


def factors_of(options: Options, experts: Experts) -> tuple[list[Factors], Factors]:
    """Returns the adapters of `w_in` or its halves, and of `w_out`."""

    def of(weight: Any) -> Factors:
        if not _adds_anything(weight):
            return None
        weight = weight.mT if options.is_transposed(weight) else weight
        return (weight.a, weight.b) if weight.a.ndim == 4 else (weight.a[None], weight.b[None])

    return list(map(of, halves(experts.w_in))), of(experts.w_out)


def _adds_anything(weight: Any) -> bool:
    return isinstance(weight, LowRank) and weight.a is not None and 0 not in (*weight.a.shape, *weight.b.shape)


def adapted(options: Options, tokens: Tokens, experts: Experts) -> Array:
    dtype, wide = options.element(tokens.x), tokens.gates.dtype
    choices, bases = choices_of(experts), without_adapters(experts)
    routes = route(options, tokens._replace(expert_ids=tokens.expert_ids // choices), bases)
    ids = take_rows(tokens.expert_ids.ravel(), routes.order)
    live = in_range(ids, experts.w_out.shape[0])
    rows = _Rows(options, dtype, routes.group_sizes, routes.group_sizes)
    if isinstance(experts.w_out, ForEachAdapter):
        rows = rows.by_adapter(jnp.where(live, ids, -1), choices)

    weights = halves(experts.w_in)
    biases = (None,) * len(weights) if experts.bias_in is None else halves(experts.bias_in)
    parts = [rows.times(tokens.x, w, gather=routes.tokens, bias=bias) for w, bias in zip(weights, biases, strict=True)]
    pre = checkpoint_name(jnp.concatenate(parts, 1), "moe_preactivation")
    if callable(options.activation):
        act = activated_by_function(options, pre.astype(dtype), bases, routes)
    else:
        act = options.activation.apply(pre.astype(wide))

    # Gates that scale the activation get their gradient with no further product. Float16 lacks the range for that.
    gates: Array | None = jnp.where(live, take_rows(tokens.gates.ravel(), routes.order), 0)
    if experts.bias_out is None and dtype != jnp.float16:
        act, gates = act.astype(wide) * gates[:, None], None  # type: ignore[index]
    rows = dataclasses.replace(rows, options=options.for_w_out(bases.w_out))
    terms = rows.times(act.astype(dtype), experts.w_out, bias=experts.bias_out, row_scale=gates)
    moved = MoveOperands(terms, routes.position, jnp.where(live, routes.tokens, -1)[:, None])
    return bind(MoveRows(implementation=options.implementation), moved).astype(options.summand(tokens.x))


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The work rows, which are sorted by expert, and how the adapters' products take them."""

    options: Options
    dtype: jnp.dtype
    group_sizes: Array
    adapter_sizes: Array
    """How many rows each matrix of `a` has."""
    order: Array | None = None
    """The work rows, sorted by adapter as `a` is, if there are several."""

    def by_adapter(self, ids: Array, choices: int) -> "_Rows":
        """A stable sort by adapter leaves each adapter's rows sorted by expert."""
        count, experts = choices - 1, len(self.group_sizes)
        expert, adapter = jnp.divmod(ids, choices)  # An id of -1 gives the last choice, which is no adapter.
        sort = Route(implementation=self.options.implementation, num_experts=count)
        order = checkpoint_name(bind(sort, RouteOperands(adapter[:, None])).order, "moe_routing")
        matrix = jnp.where(adapter < count, adapter * experts + expert, count * experts)
        sizes = jnp.zeros_like(ids, shape=count * experts).at[matrix].add(1, mode="drop")
        return dataclasses.replace(self, adapter_sizes=sizes, order=order)

    def times(self, x: Array, weight: Any, *, gather: Any = None, bias: Any = None, row_scale: Any = None) -> Array:
        """Returns the work rows of `x`, each times its weight."""
        w, update = base_of(weight), None
        if _adds_anything(weight):
            update = self._update(x, weight, gather, row_scale)
        operands = ProductOperands(x, w, self.group_sizes, gather, row_scale=row_scale, bias=bias, c=update)
        return bind(product_with(self.options, w, term_dtype(self.dtype)), operands)

    def _update(self, x: Array, weight: LowRank, gather: Any, row_scale: Any) -> Array:
        transposed, order = self.options.is_transposed(weight), self.order
        options = self.options._replace(quantize=None, transpose_w=transposed)
        first, second = (factor.reshape(-1, *factor.shape[-2:]) for factor in weight._in_order(transposed))
        placing = {}
        if order is not None:
            gather = order if gather is None else take_rows(gather, order)
            row_scale = None if row_scale is None else take_rows(row_scale, order)
            placing = {"num_rows": order.size, "unique_indices": True}
        narrow = bind(product_with(options, first, self.dtype), ProductOperands(x, first, self.adapter_sizes, gather))
        operands = ProductOperands(narrow, second, self.adapter_sizes, scatter=order, row_scale=row_scale)
        return bind(product_with(options, second, term_dtype(self.dtype), **placing), operands)
