"""The loop over the microbatches."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jax_cutlass._core.sharding import mesh_of
from jax_cutlass._rules.accumulate.copies import run_on_copies, with_copies
from jax_cutlass._rules.accumulate.jaxprs import Values, traced
from jax_cutlass._rules.accumulate.plan import plan_of
from jax_cutlass._rules.accumulate.sums import Adder, finished, new_sum, overwritten, sum_dtype


def accumulate(
    jaxpr: Any, num_leaves: int, marked: Sequence[int], shared: Values, stacks: Values
) -> tuple[Values, Values]:
    """Returns the sums of the first `num_leaves` results of `jaxpr`, which are gradients, and the others stacked.

    Its arguments are `shared`, which have weights at the `marked` places, and a slice of each of `stacks`.
    """
    count, mesh = len(stacks[0]), mesh_of(*(atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars)))
    avals = [atom.aval for atom in jaxpr.outvars[:num_leaves]]
    one = [variable.aval for variable in jaxpr.invars[len(shared) :]]
    with jax.sharding.use_abstract_mesh(mesh):
        shared = with_copies(jaxpr, shared, marked, one)
        program = traced(lambda *slices: run_on_copies(jaxpr, [*shared, *slices]), *one)
        # The caller has asked, by a `reduced` type, to all-reduce these gradients itself.
        unreduced = [
            i for i, aval in enumerate(avals) if aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced
        ]
        plan = plan_of(program.jaxpr, [i for i in range(num_leaves) if i not in unreduced], mesh)
        uncleared = overwritten(plan) if count else frozenset()

        def step(state: Any, slices: Values) -> tuple[Any, Values]:
            beta, sums, others = state
            adder = Adder(dict(sums), beta, uncleared)
            results = adder.run(plan, [*program.constants, *slices])
            others = {i: total + results[i].astype(total.dtype) for i, total in others.items()}
            return (jnp.ones_like(beta), adder.sums, others), results[num_leaves:]

        keys = sorted({place.key for place in plan.places()})
        sums = {key: new_sum(avals[key[0]], key[1], mesh, cleared=key not in uncleared) for key in keys}
        start = jnp.float32(0), sums, {i: _zeros(avals[i]) for i in unreduced}
        (_, sums, gradients), stacked = lax.scan(step, start, stacks)
        for (leaf, deferred), total in sums.items():
            term = finished(total, deferred, mesh)
            gradients[leaf] = gradients[leaf] + term if leaf in gradients else term
        return [gradients[i] if i in gradients else _zeros(aval) for i, aval in enumerate(avals)], stacked


def _zeros(aval: Any) -> Array:
    return ad.instantiate_zeros(ad.Zero(aval.update(dtype=sum_dtype(aval), weak_type=False)))
