"""The one JAX primitive behind every operation. A `Op` record supplies each of its rules."""

import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jax_cutlass._core.choice import FallbackWarning, choose
from jax_cutlass._core.collectives import vary_together
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.odd_slices import apart_from_their_wholes, copied_if_odd
from jax_cutlass._core.op import Composite, Concurrent, Op, Operands
from jax_cutlass._core.sharding import has_auto_axes, mesh_of, on_shards, spec_of

op_p = Primitive("jax_cutlass")
op_p.multiple_results = True
# It has only lowerings, which JAX caches. Those of `op_p` look at the operands' sources first, and so cannot be cached.
body_p = Primitive("jax_cutlass_body")
body_p.multiple_results = True

_UNSEEN_MESH = (
    "jax_cutlass saw no mesh while this program was traced, so XLA all-gathers the operands of its calls and every "
    "device repeats their work. Trace it under jax.set_mesh, and see jax.sharding.explicit_axes for sharded weights."
)

# The warnings given so far, by the MLIR module that is being lowered. JAX shares a context between programs.
_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def bind(op: Op[Operands], operands: Operands) -> Any:
    """Runs `op` under any JAX transformation. No operand may be sharded over an explicit mesh axis."""
    leaves, tree = jax.tree.flatten(vary_together(operands))
    shapes = abstract_operands(tree, leaves)
    if op.implementation == "cutlass" and (reason := op.refusal(shapes)):
        raise ValueError(f'implementation="cutlass" cannot run {op.name}: {reason}.')
    return jax.tree.unflatten(jax.tree.structure(op.results(shapes)), op_p.bind(*leaves, op=op, tree=tree))


def products_saveable(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps the results of this library's products and of XLA's own dots."""
    if primitive is op_p:
        return params["op"].is_worth_saving
    policies = jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.save_only_these_names("moe_preactivation")
    return any(policy(primitive, *args, **params) for policy in policies)


def abstract_operands(tree: PyTreeDef, leaves: Sequence[Any]) -> Any:
    """Returns the operands with a `jax.ShapeDtypeStruct` for each leaf."""
    return tree.unflatten([jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves])


def _with_own_setting(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Rules run long after `batch_invariant` has ended, and the ops that they make must inherit it."""

    @functools.wraps(rule)
    def wrapped(*args: Any, op: Op, **params: Any) -> Any:
        with is_batch_invariant(op.batch_invariant):
            return rule(*args, op=op, **params)

    return wrapped


def _abstract_eval(*avals: ShapedArray, op: Op, tree: PyTreeDef) -> list[ShapedArray]:
    if any(axis is not None for aval in avals for axis in aval.sharding.spec.partitions):
        raise ValueError(f"{op.name} takes unsharded operands, got {avals}: call it inside jax.shard_map.")
    sharding = NamedSharding(mesh_of(*avals), PartitionSpec())
    varying = ManualAxisType(varying=frozenset().union(*(aval.manual_axis_type.varying for aval in avals)))
    return [
        ShapedArray(result.shape, result.dtype, sharding=sharding, manual_axis_type=varying)
        for result in jax.tree.leaves(op.results(abstract_operands(tree, avals)))
    ]


def _lower_operands(ctx: mlir.LoweringRuleContext, *values: Any, op: Op, tree: PyTreeDef) -> Any:
    if op.implementation != "xla" and "cuda" in ctx.module_context.platforms:
        avals: Sequence[Any] = ctx.avals_in
        values = tuple(apart_from_their_wholes(values))
        values = tuple(copied_if_odd(value, aval.dtype.itemsize) for value, aval in zip(values, avals, strict=True))
    with jax.sharding.use_abstract_mesh(mesh_of(*ctx.avals_in)):
        return mlir.lower_fun(functools.partial(body_p.bind, op=op, tree=tree))(ctx, *values)


@_with_own_setting
def _lower(ctx: mlir.LoweringRuleContext, *values: Any, op: Op, tree: PyTreeDef, on_cuda: bool) -> Any:
    if op.exports_portably and op.implementation is None and ctx.module_context.lowering_parameters.for_export:
        op = dataclasses.replace(op, implementation="xla")
    mesh = mesh_of(*ctx.avals_in)
    auto_sharded = _count_partitions(ctx) > 1 if mesh.empty else has_auto_axes(mesh)
    choice = choose(op, abstract_operands(tree, ctx.avals_in), on_cuda=on_cuda, auto_sharded=auto_sharded)
    if choice.obstacle and choice.implementation == "cutlass":
        raise RuntimeError(f'implementation="cutlass" cannot run {op.name}: {choice.reason}.')
    if choice.obstacle:
        remedy = 'Pass implementation="xla" to accept that.'
        _warn_once_per_program(
            ctx, FallbackWarning(f"jax_cutlass takes its slower portable path: {choice.reason}. {remedy}")
        )
    if op.warning:
        _warn_once_per_program(ctx, UserWarning(op.warning))
    if auto_sharded and mesh.empty and choice.implementation == "cutlass":
        _warn_once_per_program(ctx, UserWarning(_UNSEEN_MESH))
    if on_cuda and (choice.implementation == "cutlass" or isinstance(op, Composite)):
        op.lowered_into(ctx.module_context.module)
    joins_steps = isinstance(op, Composite) and on_cuda and not auto_sharded
    body: Callable[[Any], Any] = op.cuda if choice.implementation == "cutlass" or joins_steps else op.portable
    if op.batch_invariant and choice.implementation == "xla" and not isinstance(op, Composite):
        body = _fenced(body)
    # The body is local to a device. Hiding which manual axes vary spares its loops from casting their carries.
    ctx = ctx.replace(avals_in=[aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in])
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(lambda *leaves: jax.tree.leaves(body(tree.unflatten(leaves))))(ctx, *values)


def _fenced(body: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keeps XLA from fusing a portable path with its surroundings, which may skip or merge roundings."""
    return lambda operands: lax.optimization_barrier(body(lax.optimization_barrier(operands)))


def _count_partitions(ctx: mlir.LoweringRuleContext) -> int:
    return ctx.module_context.module.operation.attributes["mhlo.num_partitions"].value  # type: ignore[attr-defined]


def _warn_once_per_program(ctx: mlir.LoweringRuleContext, warning: Warning) -> None:
    seen = _warned.setdefault(ctx.module_context.module, set())
    if str(warning) not in seen:
        seen.add(str(warning))
        warnings.warn(warning, stacklevel=1)


@_with_own_setting
def _batch(_: Any, leaves: Sequence[Any], axes: Sequence[int | None], *, op: Op, tree: PyTreeDef) -> Any:
    mapped = [axis is not None for axis in axes]
    if not any(mapped):
        results = op_p.bind(*leaves, op=op, tree=tree)
        return results, [None] * len(results)
    if isinstance(op, Concurrent):
        return _apart(functools.partial(_batch, _), op, tree, leaves, axes)
    leaves = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes, strict=True)]
    first = mapped.index(True)

    def element(leaves: Sequence[jax.Array], index: jax.Array) -> Any:
        return bind(op, tree.unflatten(a[index] if axis else a for a, axis in zip(leaves, mapped, strict=True)))

    def local(*leaves: jax.Array) -> list[jax.Array]:
        if len(leaves[first]) == 0:  # There is no element to run, nor to take one's operands from.
            one = (jax.ShapeDtypeStruct(a.shape[axis:], a.dtype) for a, axis in zip(leaves, mapped, strict=True))
            shapes = jax.tree.leaves(op.results(tree.unflatten(one)))
            return [jnp.zeros_like(leaves[first], each.dtype, (0, *each.shape)) for each in shapes]
        results = op.batch(tree.unflatten(leaves), tree.unflatten(mapped), len(leaves[first]))
        if results is NotImplemented:
            results = lax.map(functools.partial(element, leaves), jnp.arange(len(leaves[first])))
        return jax.tree.leaves(results)

    # vmap hides the sharding of its axis from the operation, so it first shows here.
    spec = PartitionSpec(spec_of(leaves[first])[0])
    results = on_shards(local, leaves, [spec if is_mapped else PartitionSpec() for is_mapped in mapped], spec)
    return results, [0] * len(results)


@_with_own_setting
def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, op: Op, tree: PyTreeDef) -> Any:
    if isinstance(op, Concurrent):
        return _apart(_jvp, op, tree, leaves, tangents)
    if all(isinstance(tangent, ad.Zero) for tangent in tangents):  # One of two concurrent ops may have none.
        results = op_p.bind(*leaves, op=op, tree=tree)
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    operands = tree.unflatten(map(jnp.asarray, leaves))
    perturbed = tree.unflatten([None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents])
    if isinstance(op, Composite):
        return tuple(map(jax.tree.leaves, op.value_and_jvp(operands, perturbed)))
    return op_p.bind(*leaves, op=op, tree=tree), jax.tree.leaves(op.jvp(operands, perturbed))


def _transpose(cotangents: Sequence[Any], *leaves: Any, op: Op, tree: PyTreeDef) -> list[Any]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(leaves)
    operands = tree.unflatten(
        jax.ShapeDtypeStruct(leaf.aval.shape, leaf.aval.dtype) if ad.is_undefined_primal(leaf) else jnp.asarray(leaf)
        for leaf in leaves
    )
    results = jax.tree.unflatten(jax.tree.structure(op.results(operands)), map(ad.instantiate_zeros, cotangents))
    with is_batch_invariant(False):  # Gradients are not invariant, and so take the fastest plans.
        fields = dataclasses.replace(op, batch_invariant=False).transpose(operands, results)
    return [
        cotangent
        for field, operand in zip(fields, operands, strict=True)
        for cotangent in (field if isinstance(field, tuple) else [field] * len(jax.tree.leaves(operand)))
    ]


def _sides(pair: Concurrent, tree: PyTreeDef) -> list[tuple[slice, dict[str, Any]]]:
    """Returns, for each of its ops, which leaves are its operands, and the primitive's parameters."""
    first, second = tree.children()
    return [
        (slice(first.num_leaves), {"op": pair.first, "tree": first}),
        (slice(first.num_leaves, None), {"op": pair.second, "tree": second}),
    ]


def _apart(
    rule: Callable[..., Any], pair: Concurrent, tree: PyTreeDef, *by_leaf: Sequence[Any]
) -> tuple[list[Any], ...]:
    """Applies a rule to each of the ops, with its own part of every list, and joins the lists that they return."""
    sides = [rule(*(entries[own] for entries in by_leaf), **params) for own, params in _sides(pair, tree)]
    return tuple([*first, *second] for first, second in zip(*sides, strict=True))


def _drop_unused(used: list[bool], *arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = arguments[-1]  # Later versions of JAX pass more before it.
    op, tree, count = equation.params["op"], equation.params["tree"], len(equation.invars)
    if not any(used):
        return [False] * count, None
    operands = abstract_operands(tree, [variable.aval for variable in equation.invars])
    if isinstance(op, Concurrent):
        split = len(jax.tree.leaves(op.first.results(operands.first)))
        for (reads, params), writes in zip(_sides(op, tree), (slice(split), slice(split, None)), strict=True):
            if sum(used[writes]) == sum(used):
                alone = equation.replace(invars=equation.invars[reads], outvars=equation.outvars[writes], params=params)
                return [i in range(count)[reads] for i in range(count)], _drop_unused(used[writes], alone)[1]
    if all(used):
        return [True] * count, equation
    by_result = jax.tree.unflatten(jax.tree.structure(op.results(operands)), used)
    op, kept = op.pruned(by_result)
    outvars = list(itertools.compress(equation.outvars, jax.tree.leaves(jax.tree.broadcast(kept, by_result))))
    return [True] * count, equation.replace(outvars=outvars, params={"op": op, "tree": tree})


op_p.def_impl(functools.partial(xla.apply_primitive, op_p))
op_p.def_abstract_eval(_abstract_eval)
body_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(op_p, _lower_operands, cacheable=False)
mlir.register_lowering(body_p, functools.partial(_lower, on_cuda=False))
mlir.register_lowering(body_p, functools.partial(_lower, on_cuda=True), platform="cuda")
batching.fancy_primitive_batchers[op_p] = _batch
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
partial_eval.dce_rules[op_p] = _drop_unused
