"""Checks that a loss uses its marked leaves only as weights of the library's products."""

from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jax_cutlass._core.weight_uses import weight_p
from jax_cutlass._rules.accumulate.jaxprs import Scan, opened
from jax_cutlass._rules.accumulate.views import VIEWS

Names = list[str | None]
"""For each value, the marked leaf that it is a view or a cast of, if any."""


def check_uses(jaxpr: Any, names: Names) -> None:
    for name in filter(None, _follow(jaxpr, names)):
        raise _refusal(name, "returns it")


def _follow(body: Any, arguments: Sequence[str | None]) -> Names:
    jaxpr = opened(body)
    names = dict(zip(jaxpr.invars, arguments, strict=True))

    def of(atoms: Sequence[Any]) -> Names:
        return [None if isinstance(atom, Literal) else names.get(atom) for atom in atoms]

    for equation in jaxpr.eqns:
        if any(taken := of(equation.invars)) and equation.primitive is not weight_p:
            names |= zip(equation.outvars, _through(equation, taken), strict=True)
    return of(jaxpr.outvars)


def _through(equation: JaxprEqn, names: Names) -> Names:
    kind, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if (kind in VIEWS or kind == "convert_element_type") and not any(names[1:]):
        return names[:1] * len(equation.outvars)
    if kind == "optimization_barrier":
        return names
    if kind == "cond":
        branches = [_follow(branch, names[1:]) for branch in bodies]
        return [next(filter(None, each), None) for each in zip(*branches, strict=True)]
    if len(bodies) == 1 and len(bodies[0].invars) == len(names) and len(bodies[0].outvars) == len(equation.outvars):
        results = _follow(bodies[0], names)
        if kind == "scan":  # What one step leaves in the carry, the next one may use.
            constants, carries, stacks = Scan.of(equation).split(names)
            later = [old or new for old, new in zip(carries, results, strict=False)]
            return results if later == carries else _through(equation, constants + later + stacks)
        return results
    place = source_info_util.summarize(equation.source_info)
    raise _refusal(next(filter(None, names)), f"passes it to {kind}" + (f" at {place}" if place else ""))


def _refusal(name: str, use: str) -> TypeError:
    return TypeError(
        f"`where` marks {name} as a weight of jax_cutlass's products, but the loss {use}. A marked leaf may only be "
        "cast, transposed, indexed, scanned over or resharded on its way to them. Leave this one unmarked, or move the "
        "other use, such as weight decay, out of the loss."
    )
