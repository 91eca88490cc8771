"""Reports what each call in a function would run."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import AbstractMesh, NamedSharding

from jax_cutlass._core import extension
from jax_cutlass._core.annotation import Annotation, AutoSplit
from jax_cutlass._core.choice import choose
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.notes import describe
from jax_cutlass._core.op import Composite
from jax_cutlass._core.primitive import abstract_operands, op_p
from jax_cutlass._core.rounds import rounds_p
from jax_cutlass._core.sharding import has_auto_axes

_AUTO_SHARDED = (
    "auto-sharded, so XLA will all-gather the operands: use jax.sharding.explicit_axes, an explicit mesh or shard_map"
)
_AUTO_SPLIT = (
    "auto-sharded, so its rows are split and XLA will all-gather sharded weights: use jax.sharding.explicit_axes, an "
    "explicit mesh or shard_map to keep them in place"
)


@dataclasses.dataclass(frozen=True)
class Call:
    """One row of `explain`."""

    op: str
    shapes: str
    implementation: str
    kernel: str
    reason: str


class Explanation(list[Call]):
    """A list of calls that prints as a table."""

    def __repr__(self) -> str:
        rows = [[field.name for field in dataclasses.fields(Call)], *map(dataclasses.astuple, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Lists the calls into this library that `fn(*args, **kwargs)` makes, without running anything.

    Arguments that are arrays or `jax.ShapeDtypeStruct`s are traced, and the others are passed as they are. Each record
    has `op`, `shapes` (one device's share), `implementation`, `kernel` and `reason`. The list prints as a table.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and not isinstance(leaf, type)}

    def traced(arrays: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    on_cuda = _runs_on_cuda(leaves)
    equations = list(_equations(jax.make_jaxpr(traced)(arrays).jaxpr))
    # Types do not record automatic sharding: it shows in the arguments, in constraints and in jit's options.
    hints = jax.tree.leaves([[getattr(a, "sharding", None) for a in leaves], [eqn.params for eqn in equations]])
    meshes = [hint.mesh.abstract_mesh for hint in hints if isinstance(hint, NamedSharding)]
    split = {id(inner) for eqn in equations for inner in _split_over_auto_axes(eqn)}
    return Explanation(
        dataclasses.replace(record, reason=f"{record.reason}; {_AUTO_SPLIT}") if id(eqn) in split else record
        for eqn in equations
        if eqn.primitive is op_p
        for record in _records(eqn, on_cuda, _is_auto_sharded(eqn, meshes))
    )


def _runs_on_cuda(arguments: list[Any]) -> bool:
    concrete = [a for a in arguments if isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer)]
    placed = [device for array in concrete if array.committed for device in array.devices()]
    device = placed[0] if placed else jax.default_device.value or jax.default_backend()
    return bool(extension.cuda_devices()) and getattr(device, "platform", device) in ("gpu", "cuda")


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive is rounds_p:  # An exchange's further rounds repeat its first, and seldom run.
            continue
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _split_over_auto_axes(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    for jaxpr in jaxprs_in_params(equation.params):
        if any(isinstance(inner.params.get("op"), AutoSplit) for inner in jaxpr.eqns):
            yield from _equations(jaxpr)


def _is_auto_sharded(equation: JaxprEqn, meshes: list[AbstractMesh]) -> bool:
    own_mesh = equation.outvars[0].aval.sharding.mesh  # type: ignore[attr-defined]
    return any(map(has_auto_axes, meshes if own_mesh.empty else [own_mesh]))


def _shapes(operands: Any) -> str:
    return " ".join(
        f"{jax.tree_util.keystr(path, simple=True, separator='.')}={leaf.dtype}[{','.join(map(str, leaf.shape))}]"
        for path, leaf in jax.tree.leaves_with_path(operands)
    )


def _steps(op: Composite, operands: Any, on_cuda: bool, auto_sharded: bool) -> list[Call]:
    """Lists the launches of a composite's one call, or else its steps, with the reason why they are apart."""
    found: list[Any] = []
    if on_cuda and not auto_sharded:
        jax.eval_shape(lambda operands: found.append(op.launches(operands)), operands)
    launches = found[0] if found else None
    if launches and not isinstance(launches, str):
        return [
            Call(launch.label[0], _shapes(OrderedDict(launch.operands)), "cutlass", launch.label[1], reason)
            for i, launch in enumerate(launches, 1)
            for reason in [f"launch {i} of {len(launches)} in the layer's one call"]
        ]
    steps = [eqn for eqn in _equations(jax.make_jaxpr(op.steps)(operands).jaxpr) if eqn.primitive is op_p]
    records = [record for step in steps for record in _records(step, on_cuda, auto_sharded)]
    if launches:
        records[0] = dataclasses.replace(
            records[0], reason=f"{records[0].reason}; the layer is several calls: {launches}"
        )
    return records


def _records(equation: JaxprEqn, on_cuda: bool, auto_sharded: bool) -> list[Call]:
    with is_batch_invariant(equation.params["op"].batch_invariant):
        return _calls(equation, on_cuda, auto_sharded)


def _calls(equation: JaxprEqn, on_cuda: bool, auto_sharded: bool) -> list[Call]:
    op = equation.params["op"]
    operands = abstract_operands(equation.params["tree"], [variable.aval for variable in equation.invars])
    shapes = _shapes(operands)
    if isinstance(op, Annotation) and (row := op.row()):
        return [Call(op.name, shapes, "xla", *row)]
    if isinstance(op, Composite):
        return _steps(op, operands, on_cuda, auto_sharded)
    choice = choose(op, operands, on_cuda=on_cuda, auto_sharded=auto_sharded)
    reason = choice.reason
    if choice.obstacle and choice.implementation == "cutlass":
        reason = f"will raise: {reason}"
    if auto_sharded and not (choice.implementation == "xla" and op.is_dense(operands)):
        reason = f"{reason}; {_AUTO_SHARDED}"
    launched = "portable"
    if choice.implementation == "cutlass":
        launched = "none" if choice.obstacle and op.refusal(operands) else describe(op.cuda, operands)
    return [Call(op.name, shapes, choice.implementation, launched, reason)]
