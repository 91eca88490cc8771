"""Runs a jaxpr by its `Plan`, adding each term of a gradient to its part of a float32 sum.

A sum has one more axis than its leaf, in front, with an entry for each device along the axes that it defers.
"""

import dataclasses
import functools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._core import bind, on_shards, vary_together
from jax_cutlass._core.rounds import run_rounds
from jax_cutlass._core.sharding import MeshAxes, has_auto_axes, mesh_axes
from jax_cutlass._rules.accumulate import jaxprs
from jax_cutlass._rules.accumulate.jaxprs import Scan, Values, full_spec
from jax_cutlass._rules.accumulate.places import Key, Place
from jax_cutlass._rules.accumulate.plan import Plan

Sums = dict[Key, Array]


def sum_dtype(aval: Any) -> jnp.dtype:
    return jnp.dtype(jnp.float32 if aval.dtype.itemsize < 4 else aval.dtype)


def overwritten(plan: Plan) -> frozenset[Key]:
    """Returns the sums that have one term, which fills them. The first microbatch writes those, and reads nothing."""
    places: dict[Key, list[Place]] = {}
    for place in plan.places():
        places.setdefault(place.key, []).append(place)
    return frozenset(key for key, (first, *others) in places.items() if first.is_whole and not others)


def new_sum(aval: Any, deferred: MeshAxes, mesh: Any, *, cleared: bool) -> Array:
    """Returns room for a sum of gradients of type `aval`."""
    explicit = tuple(axis for axis in deferred if axis not in mesh.manual_axes)
    spec = PartitionSpec(explicit or None, *aval.sharding.spec.partitions)
    shape = [
        length // math.prod(mesh.shape[axis] for axis in mesh_axes(entry))
        for length, entry in zip(aval.shape, full_spec(aval.sharding.spec, aval.ndim), strict=True)
    ]
    # XLA would allocate all of an empty array on each device, so each allocates its own share where that is known.
    allocate = jnp.zeros if cleared or has_auto_axes(mesh) else lax.empty

    def share() -> Array:
        own = None if mesh.empty else NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
        return allocate((1, *shape), sum_dtype(aval), out_sharding=own)

    room = on_shards(share, [], [], spec)
    varying = aval.manual_axis_type.varying | (set(deferred) - set(explicit))
    return lax.pcast(room, tuple(sorted(varying, key=str)), to="varying") if varying else room


def finished(total: Array, deferred: MeshAxes, mesh: Any) -> Array:
    """Returns the gradient, with the step's one all-reduce."""
    manual = tuple(axis for axis in deferred if axis in mesh.manual_axes)
    total = total.sum(0) if len(manual) < len(deferred) else lax.squeeze(total, (0,))
    return lax.psum(total, manual) if manual else total


@dataclasses.dataclass
class Adder:
    sums: Sums
    beta: Array
    """It is 0 in the first microbatch, and then 1."""
    overwritten: frozenset[Key]
    values: ChainMap[Any, Any] = dataclasses.field(default_factory=ChainMap)

    def run(self, plan: Plan, arguments: Sequence[Any]) -> Values:
        """Returns the jaxpr's results, with None for those that have been added to `sums`."""
        self.values = self.values.new_child(jaxprs.bindings(plan.body, arguments))
        for position in (*plan.skipped, *plan.kernels):
            self.values.update(dict.fromkeys(plan.jaxpr.eqns[position].outvars))
        for position in plan.order():
            with jaxprs.context_of(equation := plan.jaxpr.eqns[position]):
                self._add_values(plan, position)
                if position not in plan.skipped:
                    results = self._equation(plan, position, jaxprs.read(self.values, equation.invars))
                    self.values.update(zip(equation.outvars, results, strict=True))
        self._add_values(plan, len(plan.jaxpr.eqns))
        outvars = enumerate(plan.jaxpr.outvars)
        return [None if i in plan.results else jaxprs.read(self.values, [atom])[0] for i, atom in outvars]

    def _equation(self, plan: Plan, position: int, arguments: Values) -> Values:
        equation = plan.jaxpr.eqns[position]
        if position in plan.bypassed:
            return arguments
        if position in plan.kernels:
            self._add_by_kernel(equation, arguments, plan.kernels[position])
        elif position in plan.contractions:
            place, axes = plan.contractions[position]
            self._add(_partial_sums(equation, arguments, axes), place)
        elif plan.rounds.get(position):
            return self._rounds(equation, plan.rounds[position], arguments)
        elif position not in plan.inner:
            return jaxprs.apply(equation, arguments)
        elif equation.primitive.name == "scan":
            return self._scan(Scan.of(equation), plan.inner[position], arguments)
        else:
            return self._shard_map(equation, plan.inner[position], arguments)
        return [None]

    def _open(self, place: Place) -> tuple[Array, Callable[[Array], None]]:
        """Returns the part of a sum that is at `place`, and the function that stores it again."""
        part, trail = self.sums[place.key], []
        for step in place.steps:
            box, starts = part, [jnp.int32(a if isinstance(a, int) else self.values[a]) for a in (0, *step.starts)]
            if step.starts:
                box = lax.dynamic_slice(part, starts, (len(part), *step.sizes), allow_negative_indices=False)
            trail.append((part, starts, box))
            part = _reshaped(box, (len(box), *step.shape), (_spec(box)[0], *step.spec))

        def store(new: Array) -> None:
            for whole, starts, box in reversed(trail):
                new = _reshaped(new, box.shape, _spec(box))
                if box is not whole:
                    new = lax.dynamic_update_slice(whole, new, starts, allow_negative_indices=False)
            self.sums[place.key] = new

        return part, store

    def _add_values(self, plan: Plan, position: int) -> None:
        for atom, place in plan.added.get(position, ()):
            self._add(lax.expand_dims(jaxprs.read(self.values, [atom])[0], (0,)), place)

    def _add(self, term: Array, place: Place) -> None:
        part, store = self._open(place)
        term = (term.mT if place.is_swapped else term).astype(part.dtype)
        store((jnp.where(self.beta == 0, 0, part) if place.key in self.overwritten else part) + term)

    def _add_by_kernel(self, equation: JaxprEqn, arguments: Values, place: Place) -> None:
        (part, store), op = self._open(place), equation.params["op"]
        op = dataclasses.replace(op, out_dtype=part.dtype, transposed=op.transposed != place.is_swapped)
        beta = self.beta if place.key in self.overwritten else None
        operands = equation.params["tree"].unflatten(arguments)._replace(c=lax.squeeze(part, (0,)), beta=beta)
        store(lax.expand_dims(bind(op, operands), (0,)))

    def _scan(self, scan: Scan, plan: Plan, arguments: Values) -> Values:
        constants, carries, stacks = scan.split(arguments)

        def step(index: Array, state: tuple[Sums, Values], slices: Values) -> tuple[Any, Values]:
            sums, carries = state
            inner = dataclasses.replace(self, sums=dict(sums), values=self.values.new_child({plan: index}))
            results = inner.run(plan, [*constants, *carries, *slices])
            return (inner.sums, results[: scan.num_carries]), results[scan.num_carries :]

        own = {place.key: self.sums[place.key] for place in plan.places()}
        carries = [None if i in plan.results else carry for i, carry in enumerate(carries)]
        (own, carries), stacks = scan.run(step, (own, carries), stacks)
        self.sums |= own
        return [*carries, *stacks]

    def _shard_map(self, equation: JaxprEqn, plan: Plan, arguments: Values) -> Values:
        manual, params = equation.params["newly_manual_axes"], equation.params
        specs = {
            place.key: PartitionSpec(tuple(a for a in place.key[1] if a in manual) or None, *plan.specs[place.leaf])
            for place in plan.places()
        }
        keys = [index for place in plan.results.values() for index in place.indices]

        def local(sums: Sums, beta: Array, indices: Values, shares: tuple[Any, ...]) -> tuple[Sums, Values]:
            inner = Adder(dict(sums), beta, self.overwritten, ChainMap(dict(zip(keys, indices, strict=True))))
            results = inner.run(plan, shares)
            return inner.sums, results

        in_specs = specs, PartitionSpec(), PartitionSpec(), tuple(params["in_specs"])
        kept = [None if i in plan.results else spec for i, spec in enumerate(params["out_specs"])]
        run = jaxprs.map_again(equation, local, in_specs, (specs, kept))
        own, results = run(
            {key: self.sums[key] for key in specs}, self.beta, [self.values[k] for k in keys], (*arguments,)
        )
        self.sums |= own
        return results

    def _rounds(self, equation: JaxprEqn, places: Mapping[int, Place], arguments: Values) -> Values:
        """The loop carries whole sums, since XLA would copy a part of one in and out."""

        def add(place: Place, total: Array, term: Array, axis: int | None, start: Array) -> Array:
            aval, inner = jax.typeof(term), Adder({place.key: total}, self.beta, frozenset(), self.values)
            if axis is not None:
                whole = [n * len(arguments[0]) if d == axis else n for d, n in enumerate(aval.shape)]
                starts = ["part" if d == axis else 0 for d in range(aval.ndim)]
                place = place.part(aval.update(shape=whole), aval, starts, aval.shape)  # type: ignore[assignment]
                inner.values = self.values.new_child({"part": start})
            inner._add(term[None], place)
            return inner.sums[place.key]

        counts, *values = arguments
        values = [self.sums[places[i].key] if i in places else value for i, value in enumerate(values)]
        adders = {i: functools.partial(add, place) for i, place in places.items()}
        results = run_rounds(counts, *values, **equation.params, adders=adders)
        self.sums |= {place.key: results[i] for i, place in places.items()}
        return results


def _spec(array: Array) -> tuple[Any, ...]:
    return full_spec(jax.typeof(array).sharding.spec, array.ndim)


def _reshaped(array: Array, shape: tuple[int, ...], spec: tuple[Any, ...]) -> Array:
    sharding = jax.typeof(array).sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None
    return lax.reshape(array, shape, out_sharding=sharding)


def _partial_sums(equation: Any, arguments: Values, axes: MeshAxes) -> Array:
    """Returns each device's share of a dot or a sum that contracts `axes`, along a new first axis."""

    def local(*shares: Array) -> Array:
        return jaxprs.apply(equation, vary_together(shares), out_sharding=None)[0][None]

    result = equation.outvars[0].aval
    out_spec = PartitionSpec(tuple(sorted(axes, key=str)), *result.sharding.spec.partitions)
    return on_shards(local, arguments, [PartitionSpec(*_spec(argument)) for argument in arguments], out_spec)
