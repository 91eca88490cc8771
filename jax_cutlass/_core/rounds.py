"""A sum over a number of rounds that is known only on the device, and that costs nothing where it is 0.

A `while_loop` has no gradient, and a `scan` of `cond`s would fill and add a gradient for every operand even when no
round runs. So this is a primitive, which maps `(totals, operands)` to `(totals + sum of terms(operands), operands)`.
Its transpose has the same form with the two swapped: a loop that adds, in place, to the cotangents that the operands'
later users gave. Derivatives keep nothing of a round, and run it again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_cutlass._core.sharding import mesh_of

rounds_p = Primitive("jax_cutlass_rounds")
rounds_p.multiple_results = True

Arrays = Sequence[Any]


def sum_over_rounds(term: Callable[[Array, Any], Array], count: Array, operands: Any) -> tuple[Array, Any]:
    """Returns the sum of `term(i, operands)` for `i` below `count`, and `operands`, which later code should take from
    here.

    A term must be 0 from `count` on: `vmap` runs as many rounds as any element needs. Devices that meet in a term's
    collectives must agree on `count`.
    """
    leaves, tree = jax.tree.flatten(operands)
    traced = jax.make_jaxpr(lambda i, leaves: term(i, jax.tree.unflatten(tree, leaves)))(jnp.int32(0), leaves)
    if any(jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact) for value in traced.consts):
        # The gradient of a value that the term closes over is summed, in each round, over all devices that share it.
        count = lax.pmax(count, tuple(sorted(jax.typeof(count).manual_axis_type.varying, key=str)))

    def terms(i: Array, leaves: Arrays, closed_over: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(traced.jaxpr, closed_over, i, *leaves)

    (total,), leaves = _bind(terms, count, [ad.Zero(traced.out_avals[0])], leaves, traced.consts)
    return total, jax.tree.unflatten(tree, leaves)


def _bind(terms: Callable[..., Arrays], count: Array, totals: Arrays, passed: Arrays, others: Arrays) -> Any:
    """`terms(i, passed, others)` closes over no tracer. The results are the new totals, and `passed`."""
    body = jax.make_jaxpr(terms)(jnp.int32(0), list(passed), list(others))
    totals = [ad.instantiate_zeros(total) for total in totals]
    results = rounds_p.bind(count, *totals, *passed, *others, body=body, num_passed=len(passed))
    return results[: len(totals)], results[len(totals) :]


def _split(values: Arrays, body: Any) -> tuple[Any, list[Any], list[Any]]:
    """Returns the count, the totals, and the body's operands, which start with those that are passed on."""
    count, *rest = values
    return count, rest[: len(body.out_avals)], rest[len(body.out_avals) :]


def _run(*values: Array, body: Any, num_passed: int) -> list[Array]:
    count, totals, operands = _split(values, body)

    def add_round(i: Array, sums: list[tuple[Array, Any]]) -> list[tuple[Array, Any]]:
        return [_add(*so_far, term) for so_far, term in zip(sums, jaxpr_as_fun(body)(i, *operands), strict=True)]

    def add_rounds(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        sums = [(each, jnp.zeros_like(each, jnp.int8) if each.dtype == jnp.bfloat16 else None) for each in state[1]]
        return jnp.zeros_like(count), [total for total, _ in lax.fori_loop(jnp.int32(0), count, add_round, sums)]

    # This loop runs once or never. Unlike a `cond` it copies no total, and the remainders are cleared only if it runs.
    _, totals = lax.while_loop(lambda state: state[0] > 0, add_rounds, (count, totals))
    return [*totals, *operands[:num_passed]]


def _add(total: Array, remainder: Array | None, term: Array) -> tuple[Array, Array | None]:
    """Adds a term. A bfloat16 total has an int8 `remainder` with its next 8 bits, so that its error does not build up.

    A float32 total would take four times as much extra memory, and these totals are the weights' gradients.
    """
    if remainder is None:
        return total + term, None
    bits = total.astype(jnp.float32).view(jnp.int32) + (remainder.astype(jnp.int32) << 8)
    exact = bits.view(jnp.float32) + term.astype(jnp.float32)
    nearest = lax.reduce_precision(exact, 8, 7)  # XLA may skip a pair of casts.
    left = jnp.clip((exact.view(jnp.int32) - nearest.view(jnp.int32) + 128) >> 8, -128, 127)
    return nearest.astype(total.dtype), jnp.where(jnp.isfinite(nearest), left, 0).astype(jnp.int8)


def _abstract_eval(*avals: Any, body: Any, num_passed: int) -> Any:
    return avals[1 : 1 + len(body.out_avals) + num_passed], body.effects


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    with jax.sharding.use_abstract_mesh(mesh_of(*ctx.avals_in)):
        return mlir.lower_fun(functools.partial(_run, **params))(ctx, *values)


def _replaced(values: Arrays, places: Sequence[int], new: Arrays) -> list[Any]:
    by_place = dict(zip(places, new, strict=True))
    return [by_place.get(place, value) for place, value in enumerate(values)]


def _jvp(values: Arrays, tangents: Arrays, *, body: Any, num_passed: int) -> Any:
    count, totals, operands = _split(values, body)
    _, d_totals, d_operands = _split(tangents, body)
    perturbed = [
        place for place, d in enumerate(d_operands) if not isinstance(d, ad.Zero) and d.dtype != jax.dtypes.float0
    ]
    passed = [place for place in perturbed if place < num_passed]

    def d_terms(i: Array, d_passed: Arrays, others: Arrays) -> Arrays:
        primals, d_others = others[: len(operands)], others[len(operands) :]

        def terms(*varied: Array) -> Arrays:
            return jaxpr_as_fun(body)(i, *_replaced(primals, perturbed, varied))

        return jax.jvp(terms, [primals[place] for place in perturbed], [*d_passed, *d_others])[1]

    given = [d_operands[place] for place in perturbed]
    d_totals, d_passed = _bind(d_terms, count, d_totals, given[: len(passed)], [*operands, *given[len(passed) :]])
    totals = rounds_p.bind(*values, body=body, num_passed=num_passed)[: len(totals)]
    # The operands themselves, so that JAX does not keep a copy of one as a residual.
    return [*totals, *operands[:num_passed]], [*d_totals, *_replaced(d_operands[:num_passed], passed, d_passed)]


def _transpose(cotangents: Arrays, *values: Any, body: Any, num_passed: int) -> list[Any]:
    count, totals, operands = _split(values, body)
    linear = [place for place, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    fixed = [place for place in range(len(operands)) if place not in linear]
    avals = [operands[place].aval for place in linear]
    blank = [None] * len(operands)

    def transposed_terms(i: Array, d_totals: Arrays, known: Arrays) -> Arrays:
        def terms(*varied: Array) -> Arrays:
            return jaxpr_as_fun(body)(i, *_replaced(_replaced(blank, fixed, known), linear, varied))

        return jax.linear_transpose(terms, *(ad.instantiate_zeros(ad.Zero(aval)) for aval in avals))(list(d_totals))

    so_far = [
        cotangents[len(totals) + place] if place < num_passed else ad.Zero(aval)
        for place, aval in zip(linear, avals, strict=True)
    ]
    d_totals = [ad.instantiate_zeros(cotangent) for cotangent in cotangents[: len(totals)]]
    d_linear, d_totals = _bind(transposed_terms, count, so_far, d_totals, [operands[place] for place in fixed])
    d_totals = [d if ad.is_undefined_primal(total) else None for total, d in zip(totals, d_totals, strict=True)]
    return [None, *d_totals, *_replaced(blank, linear, d_linear)]


def _batch(axis: Any, values: Arrays, dimensions: Sequence[int | None], *, body: Any, num_passed: int) -> Any:
    named = axis.name in {getattr(effect, "name", None) for effect in body.effects}
    if not named and all(dimension is None for dimension in dimensions):
        results = rounds_p.bind(*values, body=body, num_passed=num_passed)
        return results, [None] * len(results)
    count, totals, operands = _split(values, body)
    _, total_dimensions, operand_dimensions = _split(dimensions, body)
    vmap = functools.partial(jax.vmap, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def terms(i: Array, passed: Arrays, others: Arrays) -> Arrays:
        return vmap(jaxpr_as_fun(body), (None, *operand_dimensions))(i, *passed, *others)

    # Mapped beside the operands, a total that is broadcast gets their sharding.
    totals = vmap(lambda totals, _: totals, (total_dimensions, operand_dimensions))(totals, operands)
    totals, passed = _bind(terms, jnp.max(count, initial=0), totals, operands[:num_passed], operands[num_passed:])
    return [*totals, *passed], [*[0] * len(totals), *operand_dimensions[:num_passed]]


rounds_p.def_impl(_run)
# JAX asks for this when the body has primitives that it rewrites before lowering, as it does after differentiation.
rounds_p.to_lojax = _run  # type: ignore[method-assign]
rounds_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(rounds_p, _lower)
batching.fancy_primitive_batchers[rounds_p] = _batch
ad.primitive_jvps[rounds_p] = _jvp
ad.primitive_transposes[rounds_p] = _transpose
