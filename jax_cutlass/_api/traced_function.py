"""Recognises an activation function that computes what an earlier one did, so that eager calls share a program.

A function's identity would not do: it may close over values that change between calls, and a lambda is new each time.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function that equals any other with the same jaxpr and constants."""

    key: Hashable
    function: Callable[[jax.Array], jax.Array] = dataclasses.field(compare=False)
    jaxpr: Any = dataclasses.field(compare=False)
    """This keeps alive the arrays that the key names by their `id`."""

    def __call__(self, argument: jax.Array) -> jax.Array:
        return self.function(argument)


def traced(function: Callable[..., Any], argument: Any, *, may_differentiate: bool) -> TracedFunction | None:
    """Returns None if the function closes over a tracer, or has an effect."""
    jaxpr, constants = jax.make_jaxpr(lambda a: function(a))(argument), []

    def of_value(value: Any) -> Hashable:
        constants.append(value)
        return id(value) if isinstance(value, jax.Array) else (jax.typeof(value), np.asarray(value).tobytes())

    def of_parameter(value: Any) -> Hashable:
        if isinstance(value, ClosedJaxpr):
            return of_jaxpr(value.jaxpr), *map(of_value, value.consts)
        if isinstance(value, tuple):
            return tuple(map(of_parameter, value))
        return of_jaxpr(value) if isinstance(value, Jaxpr) else value

    def of_equation(equation: Any) -> Hashable:
        # A custom rule is not traced yet and never equals another, so it counts only where it could run.
        skips_rule = equation.primitive.name in _CUSTOM_RULES and not may_differentiate
        parameters = {"call_jaxpr": equation.params["call_jaxpr"]} if skips_rule else equation.params
        return equation.primitive, of_parameter(tuple(parameters.items()))

    def of_jaxpr(inner: Any) -> Hashable:
        made = [*inner.constvars, *inner.invars, *(result for equation in inner.eqns for result in equation.outvars)]
        places = {variable: place for place, variable in enumerate(made)}
        reads = [*(operand for equation in inner.eqns for operand in equation.invars), *inner.outvars]
        return (
            tuple(variable.aval for variable in made),
            tuple(of_value(read.val) if isinstance(read, Literal) else (places[read],) for read in reads),
            tuple((of_equation(equation), len(equation.invars)) for equation in inner.eqns),
        )

    key = of_parameter(jaxpr)
    is_fixed = not (jaxpr.effects or any(isinstance(value, jax.core.Tracer) for value in constants))
    return TracedFunction(key, function, jaxpr) if is_fixed else None
