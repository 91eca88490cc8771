"""The launches of adapters. cpp/kernels/adapters/adapters.h states their layouts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, Result, call
from jax_cutlass._cuda.decode import Launches, Mlp, layer_obstacle
from jax_cutlass._cuda.dtypes import kernel_dtype, term_dtype
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._cuda.plans import adapters as plans
from jax_cutlass._cuda.plans.gpu import Gpu, this_gpu
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._cuda.products import PlannedProduct, plan_of, results_of, sizes_of
from jax_cutlass._cuda.routing import MAX_COUNTED_EXPERTS, combine_launch, route_launch
from jax_cutlass._product import Product, ProductOperands, Tokens

Factors = tuple[Array, Array] | None
"""An adapter's `[adapters, experts, k, r]` and `[adapters, experts, r, n]`, or None for a plain weight."""


def narrow_product(wide: Array, factor: Array, edges: Array, gather: Array | None, *, rank_first: bool) -> Array:
    """Returns each work row times its adapter's factor. The rank is a multiple of 8."""
    note("mma.sync, as narrow as the rank")
    note("fused gather", when=gather is not None)
    choices, factor = (len(edges) - 1) // factor.shape[1], pad(_matrices(factor), axes=2)
    out = ShapeDtypeStruct((len(wide if gather is None else gather), factor.shape[1 if rank_first else 2]), wide.dtype)
    operands = {"wide": pad(wide), "gather": gather, "edges": edges, "factor": factor}
    return call(
        Launch(
            "narrow_product",
            operands,
            {"out": out},
            {"choices": choices, "rank_first": rank_first},
        )
    )["out"]


def factor_gradients(parts: Sequence[Any], edges: Array, likes: Sequence[ShapeDtypeStruct | None]) -> list[Any]:
    """Returns the gradients of `a` and `b`, each `like` its factor or None, from its `(wide, narrow, gather)`."""
    wanted: list[Any] = [
        (name, *part, like) for name, part, like in zip("ab", parts, likes, strict=True) if like is not None
    ]
    count, experts = wanted[0][-1].shape[:2]
    width = sum(wide.shape[1] for _, wide, *_ in wanted)
    splits = plans.gradient_splits(len(parts[0][1]), count * experts, width, this_gpu())
    note("mma.sync, as narrow as the rank")
    note(f"rows split {splits} ways", when=splits > 1)
    operands, shapes = {"edges": edges}, {}
    for name, wide, narrow, gather, like in wanted:
        operands |= {f"{name}_wide": pad(wide), f"{name}_narrow": narrow, f"{name}_gather": gather}
        dtype = kernel_dtype(like.dtype, wide.dtype) if splits == 1 else jnp.float32
        shapes[name] = ShapeDtypeStruct((splits * count * experts, *map(aligned, like.shape[2:])), dtype)
    attributes = {"choices": (len(edges) - 1) // experts, "splits": splits}
    results = call(Launch("factor_gradients", operands, shapes, attributes))

    def summed(stacks: Array, like: ShapeDtypeStruct) -> Array:
        stacks = stacks.reshape(splits, count, experts, *stacks.shape[1:])[..., : like.shape[2], : like.shape[3]]
        return (stacks.sum(0) if splits > 1 else stacks[0]).astype(like.dtype)

    return [None if like is None else summed(results[name], like) for name, like in zip("ab", likes, strict=True)]


def plan_with_update(product: Product, operands: ProductOperands) -> Plan | None:
    """Returns the plan with which a product can add an update itself, if there is one that is worth taking."""
    gpu = this_gpu()
    plan = plan_of(product, operands, gpu)
    return plans.with_update(plan, sizes_of(product, operands, plan.recipe, gpu), gpu)


def multiply_with_update(product: Product, operands: ProductOperands, plan: Plan, rows: Array, factor: Array) -> Any:
    """Returns what `multiply` does, with `rows @ factor[group]` added to the product of its factors."""
    run = PlannedProduct.of(product, operands, plan, this_gpu())
    note(f"fused update of depth {rows.shape[1]}")
    update = {"update_rows": rows, "update_factor": run.padded(factor, has_halves=product.has_halves)}
    return results_of(dataclasses.replace(run, more_operands=update))


def adapted_launches(
    mlp: Mlp, factors: tuple[list[Factors], Factors], tokens: Tokens, choices: int, gpu: Gpu
) -> list[Launch] | str:
    """Returns the launches of a layer of few tokens with adapters, or the reason why they cannot be one call.

    A launch after each product adds the adapters' part, and the first of them applies the activation.
    """
    (x, ids, gates), experts = tokens, mlp.experts.w_out.shape[0]
    if reason := layer_obstacle(x, ids.size, mlp, None, gpu):
        return reason
    if experts > MAX_COUNTED_EXPERTS:
        return "the kernels cannot sort so many experts"
    if any(a.shape[3] > plans.MAX_ROW_RANK for a, _ in filter(None, [*factors[0], factors[1]])):
        return f"an adapter's rank is over {plans.MAX_ROW_RANK}"
    (up, first, up_plan, *_), (down, second, down_plan, *_) = mlp.planned(x, ids.size, gpu)
    is_pair, (of_halves, of_down) = len(factors[0]) == 2, factors
    if is_pair and x.dtype == jnp.float16 and any(of_halves):
        return "float16 lacks the range for a pair's pre-activation"

    launches = Launches(gpu)
    sort = launches.add("route", lambda: route_launch(ids // choices, experts, ids.shape[1]))

    def multiplied(product: Product, operands: ProductOperands, plan: Plan) -> Result:
        def make() -> Launch:
            run = PlannedProduct.of(product, operands, plan, gpu, launches._quantize, launches._round)
            out = run.matrix(operands.m, kernel_dtype(product.out_dtype, run.element))
            pre = run.matrix(operands.m, run.element, 2) if product.keep_preactivation else None
            return run.describe({"out": out, "pre": pre}, group_sizes=sort["group_sizes"])

        launch = launches.add("activated_product" if product.activation else "grouped_product", make)
        return launch["pre" if product.keep_preactivation else "out"]

    def adapted(rows: Result, inputs: Mapping[str, Any], own: list[Factors], product: Product, width: int) -> Result:
        def make() -> Launch:
            note("a block for each row")
            note(f"fused {product.activation and product.activation.name}", when=bool(product.activation))
            operands = {"rows": rows, **inputs, "order": sort["order"], "ids": ids}
            for suffix, both in zip(("", "_up"), own, strict=False):
                operands |= {
                    name + suffix: _matrices(a) for name, a in zip(("first", "second"), both or (), strict=False)
                }
            attributes = {"experts": experts, "choices": choices, "is_pair": len(own) == 2}
            attributes |= product.activation.attributes if product.activation else {}
            out = ShapeDtypeStruct((ids.size, width), product.out_dtype)
            return Launch("adapt_rows", operands, {"out": out}, attributes)

        return launches.add("adapt_rows", make)["out"]

    first = first._replace(gather=sort["tokens"])
    if any(of_halves):
        # Only an activated product takes a pair.
        linear = dataclasses.replace(up, activation=None, out_dtype=term_dtype(x.dtype))
        product = dataclasses.replace(up, keep_preactivation=True) if is_pair else linear
        pre = multiplied(product, first, up_plan)
        act = adapted(pre, {"input": x, "gather": sort["tokens"]}, of_halves, up, mlp.inner)
    else:
        act = multiplied(up, first, up_plan)
    terms = multiplied(down, second._replace(x=act), down_plan)
    if of_down:
        terms = adapted(terms, {"input": act}, [of_down], down, x.shape[1])
    launches.add("combine", lambda: combine_launch(terms, sort["position"], gates, x.dtype))
    return launches.in_order


def _matrices(factor: Array) -> Array:
    return factor.reshape(factor.shape[0] * factor.shape[1], *factor.shape[2:])
