"""Runs the equations of a jaxpr again, in ways that the supported versions of JAX share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import partial_eval

from jax_cutlass._core.primitive import op_p

Values = list[Any]


class Program(NamedTuple):
    """A jaxpr whose first arguments are the values that its function closed over."""

    jaxpr: Any
    constants: Values

    def __call__(self, *arguments: Any) -> Values:
        return jax.core.eval_jaxpr(self.jaxpr, [], *self.constants, *arguments)


def traced(function: Callable[..., Any], *arguments: Any) -> Program:
    """Traces a function of arrays, and drops its dead code, which would count as a use of a value."""
    closed = jax.make_jaxpr(function)(*arguments)
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    return Program(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], list(closed.consts))


def body_of(equation: JaxprEqn) -> Any:
    """Returns the one jaxpr of a call, a loop or a map."""
    return next(equation.params[name] for name in ("jaxpr", "call_jaxpr", "body") if name in equation.params)


def opened(body: Any) -> Any:
    """Returns the `Jaxpr` in what may be a `ClosedJaxpr`."""
    return getattr(body, "jaxpr", body)


def bindings(body: Any, arguments: Sequence[Any]) -> dict[Any, Any]:
    jaxpr = opened(body)
    return dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(body, "consts", ()), *arguments], strict=True))


def read(values: Mapping[Any, Any], atoms: Sequence[Any]) -> Values:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """Restores the equation's mesh and settings, and its names for profiles."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with source_info_util.user_context(equation.source_info.traceback, name_stack=names), equation.ctx.manager:
        yield


def apply(equation: JaxprEqn, arguments: Sequence[Any], **changes: Any) -> Values:
    """Binds the equation's primitive, with its parameters but for `changes`."""
    primitive = equation.primitive
    results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def calls_library(equation: JaxprEqn) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive is op_p or any(map(calls_library, inner))


class Scan(NamedTuple):
    """Tells a scan's constants, carries and stacks apart by their ranks, since its parameters vary with JAX."""

    equation: JaxprEqn
    num_constants: int
    num_carries: int

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Scan":
        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            ranks = ([getattr(atom.aval, "ndim", 0) for atom in atoms] for atoms in (outer, inner))
            return sum(a == b for a, b in zip(*ranks, strict=True))

        body = opened(body_of(equation))
        carries = unstacked(equation.outvars, body.outvars)
        return cls(equation, unstacked(equation.invars, body.invars) - carries, carries)

    def split(self, arguments: Sequence[Any]) -> tuple[Values, Values, Values]:
        first, second = self.num_constants, self.num_constants + self.num_carries
        return list(arguments[:first]), list(arguments[first:second]), list(arguments[second:])

    def run(self, step: Callable[[jax.Array, Any, Any], Any], carry: Any, stacks: Any) -> Any:
        """Scans `step(index, carry, slices)`. XLA takes the index for the loop's own, and so copies no slice at it."""
        options = {name: self.equation.params[name] for name in ("length", "reverse", "unroll")}

        def counted(state: Any, slices: Any) -> Any:
            count, carry = state
            carry, outputs = step(options["length"] - 1 - count if options["reverse"] else count, carry, slices)
            return (count + 1, carry), outputs

        (_, carry), outputs = lax.scan(counted, (jnp.int32(0), carry), stacks, **options)
        return carry, outputs


def map_again(equation: JaxprEqn, local: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Returns a `shard_map` over the same axes as the equation's."""
    mesh, axes, checks = (equation.params[name] for name in ("mesh", "newly_manual_axes", "check_vma"))
    return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=checks)


def swapped(entries: Sequence[Any], when: bool = True) -> tuple[Any, ...]:
    """Returns a shape, an index or a spec with its last two entries swapped."""
    return (*entries[:-2], entries[-1], entries[-2]) if when else tuple(entries)


def full_spec(spec: Any, rank: int) -> tuple[Any, ...]:
    return (*spec.partitions, *[None] * (rank - len(spec.partitions)))
