"""Joins short launches that feed each other into one custom call, in which each overlaps the end of the last."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, Var

from jax_cutlass._core import inlined
from jax_cutlass._cuda.call import Launch, Overlap, call, recorder
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.routing import needs_no_sort

_ROWS = {"x", "x_scales", "a", "rows"}
_SORTED = {"group_sizes", "gather", "position"}
_VIEWS = {"reshape", "squeeze", "slice", "name"}

_Source = tuple[int, str]
"""A launch's number, and the name of one of its results."""


class _Link(NamedTuple):
    launch: Launch
    sources: dict[str, _Source]
    """Of the operands that earlier launches write."""


def in_one_call(steps: Callable[[Any], Array], operands: Any) -> Array:
    """`steps(operands)`. It is one call if its products are the streamer's, and XLA has nothing to do between them."""
    launches: list[Launch] = []
    stand_ins: list[dict[str, Array]] = []

    def record(launch: Launch) -> dict[str, Array]:
        launches.append(launch)
        stand_ins.append({name: jnp.zeros(a.shape, a.dtype) for name, a in launch.results.items() if a is not None})
        return stand_ins[-1]

    def recorded(operands: Any) -> Any:
        token = recorder.set(record)
        try:
            return inlined(steps, operands), [dict(launch.operands) for launch in launches], stand_ins
        finally:
            recorder.reset(token)

    traced, shapes = jax.make_jaxpr(recorded, return_shape=True)(operands)
    tree: Any = jax.tree.structure(shapes)
    result, reads, writes = tree.unflatten(traced.jaxpr.outvars)
    sources = _follow(traced.jaxpr, {var: (i, name) for i, own in enumerate(writes) for name, var in own.items()})

    def source(var: Any) -> _Source | None:
        return sources.get(var) if isinstance(var, Var) else None

    is_short = all(launch.attributes.get("family", "streamer") == "streamer" for launch in launches)
    if not is_short or source(result) != (len(launches) - 1, "out"):
        return steps(operands)

    # What is left of the trace prepares the other operands. Nothing uses the stand-ins.
    _, arrays, _ = tree.unflatten(jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(operands)))
    links = [
        _Link(
            dataclasses.replace(launch, operands=own), {name: at for name, var in read.items() if (at := source(var))}
        )
        for launch, read, own in zip(launches, reads, arrays, strict=True)
    ]
    return call(*_joined(_without_needless_sort(links)))["out"].reshape(result.aval.shape)


def _without_needless_sort(links: list[_Link]) -> list[_Link]:
    """One token's slots can stay in their order. The other launches then read the experts' ids themselves."""
    sort = links[0].launch
    position, sizes = sort.results.get("position"), sort.results.get("group_sizes")
    if position is None or sizes is None or not needs_no_sort(position.shape):
        return links
    if any(i == 0 and name not in _SORTED for link in links for name, (i, _) in link.sources.items()):
        return links
    ids: Any = sort.operands["expert_ids"]

    def unsorted(link: _Link) -> _Link:
        launch, operands = link.launch, dict(link.launch.operands)
        if launch.operation == "product":
            gather = ids if "gather" in link.sources else None  # Only its length counts.
            operands |= {"group_sizes": None, "row_groups": ids, "gather": gather}
        elif launch.operation == "combine":
            launch, operands["position"] = launch.having(unsorted_experts=sizes.size), ids.reshape(position.shape)
        sources = {name: (i - 1, written) for name, (i, written) in link.sources.items() if i > 0}
        return _Link(dataclasses.replace(launch, operands=operands), sources)

    return [unsorted(link) for link in links[1:]]


def _joined(links: list[_Link]) -> list[Launch]:
    chain: list[Launch] = []
    for launch, sources in links:
        if chain and this_gpu().runs_hopper_code:
            from_last = {name for name, (i, _) in sources.items() if i == len(chain) - 1}
            launch = launch.having(overlap=Overlap.ALL_BUT_ROWS if from_last <= _ROWS else Overlap.SETUP)
            if launch.operation == "quantize" and not from_last:
                launch = launch.having(runs_beside=True)
        earlier = {name: chain[i][written] for name, (i, written) in sources.items()}
        chain.append(dataclasses.replace(launch, operands={**launch.operands, **earlier}))
    return chain


def _follow(jaxpr: Jaxpr, results: dict[Var, _Source]) -> dict[Var, _Source]:
    """The results and their other names, or nothing if XLA computes with one."""
    sources = dict(results)
    for equation in jaxpr.eqns:
        for var in (var for var in equation.invars if isinstance(var, Var) and var in sources):
            if equation.primitive.name not in _VIEWS or _sides(var) != _sides(equation.outvars[0]):
                return {}
            sources[equation.outvars[0]] = sources[var]
    return sources


def _sides(var: Any) -> tuple[int, ...]:
    """A kernel takes the leading axes that an array lacks to have length 1."""
    return (1, 1, 1, *var.aval.shape)[-3:]
