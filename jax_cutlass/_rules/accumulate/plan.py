"""Follows each gradient back from a jaxpr's results to the equations that compute its terms.

The equations on the way only add, stack, pad, transpose or cast. A `Place` records them, so that each term can be added
to its own part of a sum and they need not run.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._core.rounds import rounds_p
from jax_cutlass._core.sharding import MeshAxes, has_auto_axes, mesh_axes
from jax_cutlass._rules.accumulate.jaxprs import Scan, body_of, full_spec, opened, swapped
from jax_cutlass._rules.accumulate.places import Place, Spec
from jax_cutlass._rules.accumulate.views import IDENTITIES
from jax_cutlass._rules.products.grouped import WeightGradient

_SUMS = "add", "add_any"
_RESHAPES = "reshape", "squeeze", "broadcast_in_dim", "reduce_sum"
_ALL_REDUCES = "psum", "psum_invariant"
_BEFORE_ALL_REDUCE = "reduce_scatter", "all_to_all", "convert_element_type", "reshape", "transpose"


class Plan:
    """Says what becomes of each equation of a jaxpr, by its position, once some results are added to their places."""

    def __init__(self, body: Any) -> None:
        self.body, self.jaxpr = body, opened(body)
        self.results: dict[int, Place] = {}
        self.skipped: set[int] = set()
        self.bypassed: set[int] = set()
        """These all-reduces pass their operand on."""
        self.added: dict[int, list[tuple[Any, Place]]] = defaultdict(list)
        """XLA adds these values, before the equation at that position."""
        self.kernels: dict[int, Place] = {}
        self.contractions: dict[int, tuple[Place, MeshAxes]] = {}
        """These sum over explicit axes. Each device runs its share, and keeps the result."""
        self.inner: dict[int, Plan] = {}
        self.specs: dict[int, Spec] = {}
        """If this is a `shard_map`'s body, how that splits each leaf's sums."""
        self.rounds: dict[int, dict[int, Place]] = defaultdict(dict)
        """The places of an exchange's totals. Its further rounds add to them too."""
        self.zeros: set[Var] = set()
        """These arguments are sums that have moved out of a scan's carry."""
        self._delays: dict[int, float] = {}
        self._makers = {variable: i for i, equation in enumerate(self.jaxpr.eqns) for variable in equation.outvars}
        atoms = [*(atom for equation in self.jaxpr.eqns for atom in equation.invars), *self.jaxpr.outvars]
        self._uses = Counter(atom for atom in atoms if not isinstance(atom, Literal))

    def send(self, result: int, place: Place) -> None:
        self.results[result] = place
        self._follow(self.jaxpr.outvars[result], place, len(self.jaxpr.eqns))

    def order(self) -> list[int]:
        """Returns the positions of the equations, in the order in which they are to run."""
        return sorted(range(len(self.jaxpr.eqns)), key=lambda position: self._delays.get(position, position))

    def places(self) -> Iterator[Place]:
        """Yields the place of every term."""
        yield from (place for terms in self.added.values() for _, place in terms)
        yield from self.kernels.values()
        yield from (place for place, _ in self.contractions.values())
        yield from (place for plan in self.inner.values() for place in plan.places())

    def _maker(self, atom: Any) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) or atom not in self._makers else self.jaxpr.eqns[self._makers[atom]]

    def _is_private(self, atom: Any) -> bool:
        return self._maker(atom) is not None and self._uses[atom] == 1

    def _is_zero(self, atom: Any) -> bool:
        if isinstance(atom, Literal):
            return jnp.shape(atom.val) == () and atom.val == 0
        maker = self._maker(atom)
        fills = maker is not None and maker.primitive.name in ("broadcast_in_dim", "pvary", "convert_element_type")
        return atom in self.zeros or (fills and self._is_zero(maker.invars[0]))  # type: ignore[union-attr]

    def _follow(self, atom: Any, place: Place, user: int) -> None:
        if self._is_zero(atom):
            return
        known = max((self._makers.get(index, -1) for index in place.indices), default=-1)
        if not (self._is_private(atom) and self._makers[atom] > known and self._take_over(atom, place)):
            self.added[user].append((atom, self._past_all_reduce(atom, place)))

    def _take_over(self, atom: Any, place: Place) -> bool:
        """Has the equation that makes `atom` add it to `place`, if it can."""
        position = self._makers[atom]
        equation = self.jaxpr.eqns[position]
        kind, result = equation.primitive.name, equation.outvars.index(atom)
        if type(equation.params.get("op")) is WeightGradient:
            if equation.params["tree"].unflatten(equation.invars).c is not None or atom.aval.dtype.itemsize > 4:
                return False
            self.kernels[position] = place
        elif kind == "scan":
            return self._enter_scan(position, result, place)
        elif kind == "shard_map":
            return self._enter_map(position, result, place)
        elif equation.primitive is rounds_p:
            return self._enter_rounds(position, result, place)
        elif terms := self._terms(equation, place):
            self.skipped.add(position)
            for operand, its_place in terms:
                self._follow(operand, its_place, position)
        elif (axes := _contracted_axes(equation)) and (deferring := place.deferring(axes)):
            self.contractions[position] = deferring, axes
        else:
            return False
        return True

    def _terms(self, equation: Any, place: Place) -> list[tuple[Any, Place]]:
        """Returns the operands whose sum an equation's result is, each with its place, or none if it is no such sum."""
        kind, params, operands = equation.primitive.name, equation.params, equation.invars
        if len(equation.outvars) != 1 or not operands or not jnp.issubdtype(operands[0].aval.dtype, jnp.floating):
            return []
        first, before, after = operands[0], operands[0].aval, equation.outvars[0].aval
        if kind in (*_SUMS, *IDENTITIES, "convert_element_type", "reshard"):
            return [(each, place) for each in operands] if all(_are_alike(a.aval, after) for a in operands) else []
        if kind in _ALL_REDUCES:
            deferring = _deferring(equation, place)
            return [(first, deferring)] if deferring else []
        if kind == "transpose" and params["permutation"] == swapped(range(after.ndim), after.ndim > 1):
            return [(first, dataclasses.replace(place, is_swapped=place.is_swapped ^ (after.ndim > 1)))]
        if kind in _RESHAPES and before.size == after.size and _keeps_order(equation):
            return [(first, part)] if (part := place.part(after, before)) else []
        place = dataclasses.replace(place, is_whole=False)
        parts = [(operand, place.part(after, operand.aval, *box)) for operand, *box in self._boxes(equation)]
        return parts if all(part for _, part in parts) else []  # type: ignore[return-value]

    def _boxes(self, equation: Any) -> list[tuple[Any, Any, Any]]:
        """Returns the operands that an equation sets into zeros or joins, each with its starts and sizes."""
        kind, params, operands = equation.primitive.name, equation.params, equation.invars
        after = equation.outvars[0].aval
        boxes = []
        if kind == "pad" and self._is_zero(operands[1]):
            if all(low >= 0 and high >= 0 and not between for low, high, between in params["padding_config"]):
                boxes = [(operands[0], [int(low) for low, _, _ in params["padding_config"]], operands[0].aval.shape)]
        elif kind == "dynamic_update_slice" and self._is_zero(operands[0]):
            starts = [int(a.val) if isinstance(a, Literal) else a for a in operands[2:]]
            boxes = [(operands[1], starts, operands[1].aval.shape)]
        elif kind in ("concatenate", "stack"):
            axis, start = params.get("dimension", params.get("axis")), 0
            for operand in operands:
                length = 1 if kind == "stack" else operand.aval.shape[axis]
                sizes = [length if d == axis else n for d, n in enumerate(after.shape)]
                boxes.append((operand, [start * (d == axis) for d in range(after.ndim)], sizes))
                start += length
        return boxes

    def _past_all_reduce(self, atom: Any, place: Place) -> Place:
        """Defers an all-reduce that comes before equations which must run, as with FSDP beside data parallelism."""
        while self._is_private(atom) and len((equation := self.jaxpr.eqns[self._makers[atom]]).invars) == 1:
            if equation.primitive.name in _ALL_REDUCES and (deferring := _deferring(equation, place)):
                self.bypassed.add(self._makers[atom])
                return deferring
            if equation.primitive.name not in _BEFORE_ALL_REDUCE:
                break
            atom = equation.invars[0]
        return place

    def _enter_rounds(self, position: int, result: int, place: Place) -> bool:
        equation, taken, before = self.jaxpr.eqns[position], self.rounds[position], set(self.kernels)
        if result >= len(body_of(equation).out_avals) or self._is_zero(total := equation.invars[1 + result]):
            return False
        if any(other.leaf == place.leaf for other in taken.values()):
            return False
        # XLA lets a kernel write into a stack only if that update is the loop body's last, so the first round's waits.
        is_stacked = any(step.starts for step in place.steps)
        taken[result] = place
        self._follow(total, dataclasses.replace(place, is_whole=place.is_whole and not is_stacked), position)
        if is_stacked:
            self._delays |= dict.fromkeys(self.kernels.keys() - before, position + 0.5)
        return True

    def _enter_scan(self, position: int, result: int, place: Place) -> bool:
        equation = self.jaxpr.eqns[position]
        scan, plan = Scan.of(equation), self.inner.get(position) or Plan(body_of(equation))
        outvar = plan.jaxpr.outvars[result]
        if result >= scan.num_carries:
            stack, rank = equation.outvars[result].aval, outvar.aval.ndim
            if not (part := place.part(stack, outvar.aval, (plan, *[0] * rank), (1, *outvar.aval.shape))):
                return False
            plan.send(result, part)
        else:  # A weight that all steps share has its gradient in the carry.
            carry, maker = plan.jaxpr.invars[scan.num_constants + result], plan._maker(outvar)
            adds = plan._is_private(outvar) and maker.primitive.name in _SUMS and carry in maker.invars  # type: ignore[union-attr]
            if not (adds and plan._uses[carry] == 1 and plan._terms(maker, place)):
                return False
            plan.zeros.add(carry)
            plan.send(result, dataclasses.replace(place, is_whole=False))
            self._follow(equation.invars[scan.num_constants + result], place, position)
        self.inner[position] = plan
        return True

    def _enter_map(self, position: int, result: int, place: Place) -> bool:
        equation = self.jaxpr.eqns[position]
        mesh, spec = equation.params["mesh"], equation.params["out_specs"][result]
        entries = full_spec(spec, equation.outvars[result].aval.ndim)
        entry = place.on_shards(entries, mesh, equation.params["newly_manual_axes"])
        plan = self.inner.get(position) or Plan(body_of(equation))
        if spec.unreduced or spec.reduced or not entry or plan.specs.get(place.leaf, entry[1]) != entry[1]:
            return False
        if has_auto_axes(mesh):  # The sum may be sharded more finely than the map's result, which only XLA knows.
            trial = Plan(body_of(equation))
            trial.send(result, entry[0])
            if trial._has_plain_terms():
                return False
        plan.send(result, entry[0])
        self.inner[position], plan.specs[place.leaf] = plan, entry[1]
        return True

    def _has_plain_terms(self) -> bool:
        return any(self.added.values()) or any(plan._has_plain_terms() for plan in self.inner.values())


def _axes(aval: Any) -> set[str]:
    return {axis for entry in aval.sharding.spec.partitions for axis in mesh_axes(entry)}


def _are_alike(a: Any, b: Any) -> bool:
    specs = [(full_spec(each.sharding.spec, each.ndim), each.sharding.spec.unreduced) for each in (a, b)]
    meshes = {each.sharding.mesh for each in (a, b) if not each.sharding.mesh.empty}  # `auto_axes` changes only that.
    return a.shape == b.shape and specs[0] == specs[1] and len(meshes) <= 1


def _keeps_order(equation: JaxprEqn) -> bool:
    params = equation.params
    order = list(params.get("broadcast_dimensions", ()))
    return order == sorted(order) and (equation.primitive.name != "reshape" or params["dimensions"] is None)


def _deferring(all_reduce: JaxprEqn, place: Place) -> Place | None:
    return None if all_reduce.params.get("axis_index_groups") else place.deferring(all_reduce.params["axes"])


def _contracted_axes(equation: Any) -> MeshAxes:
    """Returns the explicit axes that a dot or a sum contracts, if it needs no other collective."""
    kind, params = equation.primitive.name, equation.params
    if kind not in ("dot_general", "reduce_sum") or not math.prod(equation.outvars[0].aval.shape):
        return ()
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    *specs, wanted = (full_spec(aval.sharding.spec, aval.ndim) for aval in avals)
    contracted, batch = params["dimension_numbers"] if kind == "dot_general" else ((params["axes"],), ((),))

    def picked(dimensions: Any) -> set[tuple[Any, ...]]:
        return {tuple(spec[d] for d in own) for spec, own in zip(specs, dimensions, strict=True)}

    kept = [
        entry
        for spec, *named in zip(specs, contracted, batch, strict=True)
        for d, entry in enumerate(spec)
        if all(d not in own for own in named)
    ]
    is_plain = not any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals)
    if not is_plain or len(picked(contracted)) > 1 or [(*each, *kept) for each in picked(batch)] != [wanted]:
        return ()
    return tuple(axis for entry in picked(contracted).pop() for axis in mesh_axes(entry))


def plan_of(jaxpr: Any, results: Sequence[int], mesh: Any) -> Plan:
    """Plans to add each of these results to sums of its own."""
    plan = Plan(jaxpr)
    for result in results:
        aval = jaxpr.outvars[result].aval
        free = {*mesh.explicit_axes, *mesh.manual_axes} - _axes(aval) - aval.manual_axis_type.varying
        plan.send(result, Place(result, frozenset(free)))
    return plan
