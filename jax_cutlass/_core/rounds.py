"""A sum over a number of rounds that is known only on the device, and that costs nothing where it is 0.

A `while_loop` has no gradient, and a `scan` of `cond`s would fill and add a gradient for every operand even when no
round runs. So this is a primitive, which maps `(totals, operands)` to `(totals + sum of terms(operands), operands)`.
Its transpose has the same form with the two swapped: a loop that adds, in place, to the cotangents that the operands'
later users gave. Derivatives keep nothing of a round, and run it again.

Some arrays are cut into equal parts along one axis, and each part has its own number of rounds. A round then reads only
its part of the weights, and adds to only that part of their gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_cutlass._core.derivative import with_derivative_of
from jax_cutlass._core.sharding import mesh_of

SCOPE = "jax_cutlass_rounds"
"""The compiler pass knows the loops by this name."""

rounds_p = Primitive(SCOPE)
rounds_p.multiple_results = True

Arrays = Sequence[Any]
Cuts = Sequence[int | None]
"""For each total and operand, the axis along which it is cut into parts, if any."""


def sum_over_rounds(
    first: Callable[[Any, Any], Array], further: Callable[..., Array], counts: Array, whole: Any, cut: Any
) -> Array:
    """Returns `first(whole, cut)` plus `further(part, i, whole, that part of cut)` for each `i` below `counts[part]`.

    The arrays of `cut` are cut along their first axis. A term must be 0 from its count on: `vmap` runs as many rounds
    as any element needs. Devices that meet in a term's collectives must agree on `counts`.
    """
    leaves, tree = jax.tree.flatten((whole, cut))
    cuts = [None] * len(jax.tree.leaves(whole)) + [0 if len(counts) > 1 else None] * len(jax.tree.leaves(cut))
    traced = _traced(lambda i, leaves: further(i[0], i[1], *jax.tree.unflatten(tree, leaves)), counts, leaves, cuts)
    if any(jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact) for value in traced.consts):
        # The gradient of a value that the term closes over is summed, in each round, over all devices that share it.
        varying = tuple(sorted(jax.typeof(counts).manual_axis_type.varying, key=str))
        counts = lax.pcast(lax.pmax(counts, varying), varying, to="varying") if varying else counts

    def terms(i: Array, operands: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(traced.jaxpr, operands[len(leaves) :], i, *operands[: len(leaves)])

    # To add in place, the loop must follow the first term in each pass. So one before it serves only the derivatives.
    operands, cuts = [*leaves, *traced.consts], [None, *cuts, *[None] * len(traced.consts)]
    (rest,), passed = bind_rounds(
        terms, counts, [ad.Zero(traced.out_avals[0])], operands, cuts, len(leaves), runs=False
    )
    start = first(*jax.tree.unflatten(tree, passed))
    (total,), _ = bind_rounds(terms, counts, *lax.stop_gradient(([start], operands)), cuts, 0)
    return with_derivative_of(total, start + rest)


def _traced(terms: Callable[[Array, Arrays], Any], counts: Array, operands: Arrays, cuts: Cuts) -> Any:
    def of_part(aval: Any, axis: int | None) -> Any:
        return aval.update(shape=[n // len(counts) if d == axis else n for d, n in enumerate(aval.shape)])

    parts = [of_part(jax.typeof(operand), axis) for operand, axis in zip(operands, cuts, strict=True)]
    return jax.make_jaxpr(terms)(jax.typeof(counts).update(shape=(2,)), parts)


def bind_rounds(
    terms: Callable[[Array, Arrays], Arrays],
    counts: Array,
    totals: Arrays,
    operands: Arrays,
    cuts: Cuts,
    num_passed: int,
    runs: bool = True,
) -> Any:
    """`terms([part, i], operands)` closes over no tracer. The results are the new totals, and the first operands."""
    body = _traced(terms, counts, operands, cuts[len(totals) :])
    totals = [ad.instantiate_zeros(total) for total in totals]
    results = rounds_p.bind(counts, *totals, *operands, body=body, cuts=tuple(cuts), num_passed=num_passed, runs=runs)
    return results[: len(totals)], results[len(totals) :]


def _split(values: Arrays, body: Any) -> tuple[list[Any], list[Any]]:
    """Returns the entries of the totals, and those of the body's operands, which start with those that are passed."""
    return list(values[: len(body.out_avals)]), list(values[len(body.out_avals) :])


def run_rounds(
    counts: Array, *values: Array, body: Any, cuts: Cuts, num_passed: int, runs: bool, adders: Any = None
) -> list[Array]:
    """Runs the primitive. `adders` may give a float32 total, by its place, a function `(total, term, axis, start)`."""
    (totals, operands), (total_cuts, operand_cuts) = _split(values, body), _split(cuts, body)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    def part_of(array: Array, axis: int | None, part: Any) -> Array:
        if axis is None:
            return array
        length = array.shape[axis] // len(counts)
        return lax.dynamic_slice_in_dim(array, part * length, length, axis, allow_negative_indices=False)

    def add_round(number: Array, sums: list[tuple[Array, Any]]) -> list[tuple[Array, Any]]:
        part = jnp.sum(ends <= number, dtype=jnp.int32)
        i = number - (ends - counts)[part]

        def added(place: int, so_far: tuple[Array, Any], axis: int | None, term: Array) -> tuple[Array, Any]:
            total, remainder = so_far
            if place in (adders or ()):
                return adders[place](total, term, axis, part * term.shape[axis or 0]), None
            if axis is None:
                return _add(total, remainder, term)
            remainder = None if remainder is None else remainder * (i > 0).astype(jnp.int8)
            new, remainder = _add(part_of(total, axis, part), remainder, term)
            start = part * term.shape[axis]
            return lax.dynamic_update_slice_in_dim(total, new, start, axis, allow_negative_indices=False), remainder

        parts = (part_of(operand, axis, part) for operand, axis in zip(operands, operand_cuts, strict=True))
        return list(map(added, range(len(sums)), sums, total_cuts, jaxpr_as_fun(body)(jnp.stack([part, i]), *parts)))

    def add_rounds(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        count, totals = state
        sums = [
            (total, jnp.zeros_like(part_of(total, axis, 0), jnp.int8) if total.dtype == jnp.bfloat16 else None)
            for total, axis in zip(totals, total_cuts, strict=True)
        ]
        return jnp.zeros_like(count), [total for total, _ in lax.fori_loop(jnp.int32(0), count, add_round, sums)]

    if runs:
        # This loop runs once or never. Unlike a `cond` it copies no total, and it clears remainders only if it runs.
        with jax.named_scope(SCOPE):
            _, totals = lax.while_loop(lambda state: state[0] > 0, add_rounds, (ends[-1], totals))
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


def _abstract_eval(counts: Any, *avals: Any, body: Any, num_passed: int, **_: Any) -> Any:
    return avals[: len(body.out_avals) + num_passed], body.effects


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    with jax.sharding.use_abstract_mesh(mesh_of(*ctx.avals_in)):
        return mlir.lower_fun(functools.partial(run_rounds, **params))(ctx, *values)


def _replaced(values: Arrays, places: Sequence[int], new: Arrays) -> list[Any]:
    by_place = dict(zip(places, new, strict=True))
    return [by_place.get(place, value) for place, value in enumerate(values)]


def _picked(values: Arrays, places: Sequence[int]) -> list[Any]:
    return [values[place] for place in places]


def _jvp(values: Arrays, tangents: Arrays, *, body: Any, cuts: Cuts, num_passed: int, runs: bool) -> Any:
    (totals, operands), (total_cuts, operand_cuts) = _split(values[1:], body), _split(cuts, body)
    d_totals, d_operands = _split(tangents[1:], body)
    perturbed = [
        place for place, d in enumerate(d_operands) if not isinstance(d, ad.Zero) and d.dtype != jax.dtypes.float0
    ]
    passed = [place for place in perturbed if place < num_passed]

    def d_terms(i: Array, both: Arrays) -> Arrays:
        directions, primals = both[: len(perturbed)], both[len(perturbed) :]

        def terms(*varied: Array) -> Arrays:
            return jaxpr_as_fun(body)(i, *_replaced(primals, perturbed, varied))

        return jax.jvp(terms, _picked(primals, perturbed), list(directions))[1]

    both, d_cuts = [*_picked(d_operands, perturbed), *operands], [*_picked(operand_cuts, perturbed), *operand_cuts]
    d_totals, d_passed = bind_rounds(d_terms, values[0], d_totals, both, [*total_cuts, *d_cuts], len(passed))
    if runs:
        totals = rounds_p.bind(*values, body=body, cuts=cuts, num_passed=num_passed, runs=runs)[: len(totals)]
    # The operands themselves, so that JAX does not keep a copy of one as a residual.
    return [*totals, *operands[:num_passed]], [*d_totals, *_replaced(d_operands[:num_passed], passed, d_passed)]


def _transpose(cotangents: Arrays, counts: Array, *values: Any, body: Any, cuts: Cuts, **params: Any) -> list[Any]:
    (totals, operands), (total_cuts, operand_cuts) = _split(values, body), _split(cuts, body)
    linear = [place for place, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    fixed = [place for place in range(len(operands)) if place not in linear]
    blank = [None] * len(operands)

    def transposed_terms(i: Array, both: Arrays) -> Arrays:
        def terms(*varied: Array) -> Arrays:
            return jaxpr_as_fun(body)(i, *_replaced(_replaced(blank, fixed, both[len(totals) :]), linear, varied))

        zeros = (ad.instantiate_zeros(ad.Zero(aval)) for aval in _picked(body.in_avals[1:], linear))
        return jax.linear_transpose(terms, *zeros)(list(both[: len(totals)]))

    so_far = [
        cotangents[len(totals) + place] if place < params["num_passed"] else ad.Zero(operands[place].aval)
        for place in linear
    ]
    both = [*map(ad.instantiate_zeros, cotangents[: len(totals)]), *_picked(operands, fixed)]
    new_cuts = [*_picked(operand_cuts, linear), *total_cuts, *_picked(operand_cuts, fixed)]
    d_linear, d_totals = bind_rounds(transposed_terms, counts, so_far, both, new_cuts, len(totals), params["runs"])
    d_totals = [d if ad.is_undefined_primal(total) else None for total, d in zip(totals, d_totals, strict=True)]
    return [None, *d_totals, *_replaced(blank, linear, d_linear)]


def _batch(axis: Any, values: Arrays, dimensions: Cuts, **params: Any) -> Any:
    body, num_passed = params["body"], params["num_passed"]
    named = axis.name in {getattr(effect, "name", None) for effect in body.effects}
    if not named and all(dimension is None for dimension in dimensions):
        results = rounds_p.bind(*values, **params)
        return results, [None] * len(results)
    totals, operands = _split(values[1:], body)
    total_dimensions, operand_dimensions = _split(dimensions[1:], body)
    vmap = functools.partial(jax.vmap, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def terms(i: Array, operands: Arrays) -> Arrays:
        return vmap(jaxpr_as_fun(body), (None, *operand_dimensions))(i, *operands)

    # Mapped beside the operands, a total that is broadcast gets their sharding.
    totals = vmap(lambda totals, _: totals, (total_dimensions, operand_dimensions))(totals, operands)
    counts = values[0] if dimensions[0] is None else jnp.max(values[0], dimensions[0], initial=0)
    mapped = [*[0] * len(totals), *operand_dimensions]
    cuts = [
        cut if cut is None or d is None else cut + (d <= cut) for cut, d in zip(params["cuts"], mapped, strict=True)
    ]
    totals, passed = bind_rounds(terms, counts, totals, operands, cuts, num_passed, params["runs"])
    return [*totals, *passed], mapped[: len(totals) + num_passed]


rounds_p.def_impl(run_rounds)
# JAX asks for this when the body has primitives that it rewrites before lowering, as it does after differentiation.
rounds_p.to_lojax = run_rounds  # type: ignore[method-assign]
rounds_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(rounds_p, _lower)
batching.fancy_primitive_batchers[rounds_p] = _batch
ad.primitive_jvps[rounds_p] = _jvp
ad.primitive_transposes[rounds_p] = _transpose
