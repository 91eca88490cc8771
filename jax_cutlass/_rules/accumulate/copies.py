"""Replaces each cast or quantization of a marked weight by a view of one copy, which is made before the loop."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jax_cutlass._core import Concurrent, Implementation, bind
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.primitive import op_p
from jax_cutlass._core.rounds import bind_rounds, rounds_p
from jax_cutlass._formats import Fp8Array, halves
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK
from jax_cutlass._rules.accumulate import jaxprs
from jax_cutlass._rules.accumulate.jaxprs import Scan, Values, apply, body_of, full_spec
from jax_cutlass._rules.accumulate.views import IDENTITIES, VIEWS
from jax_cutlass._rules.accumulate.weights import Form, Weight, is_weight, plain, stacked_spec
from jax_cutlass._rules.moe.block import Block
from jax_cutlass._rules.moe.layer import Layer
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.products.quantize import Quantize

_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}


def with_copies(jaxpr: Any, arguments: Values, marked: Sequence[int], later: Values) -> Values:
    """Returns `arguments`, with a `Weight` at each `marked` place that holds the copies that `jaxpr` would make.

    `later` has the types of its other arguments.
    """
    wanted: dict[int, set[Form]] = defaultdict(set)

    def rehearse(*arguments: Any) -> None:
        _Run(wanted).jaxpr(jaxpr, [Weight.of(a, i) if i in marked else a for i, a in enumerate(arguments)])

    jax.make_jaxpr(rehearse)(*arguments, *later)
    return [Weight.of(a, i, wanted[i]) if i in marked else a for i, a in enumerate(arguments)]


def run_on_copies(jaxpr: Any, arguments: Values) -> Values:
    """Evaluates `jaxpr`. Its calls that hold a product are inlined, so that a `Plan` finds fewer kinds of equation."""
    return plain(_Run(defaultdict(set)).jaxpr(jaxpr, arguments))


@dataclasses.dataclass(frozen=True)
class _Run:
    wanted: dict[int, set[Form]]
    """Gains each form that an equation asks of a leaf. Where that copy is missing, the equation runs as it is."""

    def jaxpr(self, body: Any, arguments: Sequence[Any]) -> Values:
        values, jaxpr = jaxprs.bindings(body, arguments), jaxprs.opened(body)
        for equation in jaxpr.eqns:
            with jaxprs.context_of(equation):
                results = self._equation(equation, jaxprs.read(values, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return jaxprs.read(values, jaxpr.outvars)

    def _equation(self, equation: JaxprEqn, arguments: Values) -> Values:
        kind, params, takes_weight = equation.primitive.name, equation.params, any(map(is_weight, arguments))
        if kind in _CALLS | {"scan", "shard_map"} and (takes_weight or jaxprs.calls_library(equation)):
            return {"scan": self._scan, "shard_map": self._shard_map}.get(kind, self._call)(equation, arguments)
        if takes_weight and equation.primitive is op_p:
            return jax.tree.leaves(self._op(params["op"], params["tree"].unflatten(arguments)))
        if takes_weight and equation.primitive is rounds_p:
            return self._rounds(equation, arguments)
        if takes_weight and is_weight(w := arguments[0]):
            if kind == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.floating):
                return [self._cast(w, params["new_dtype"])]
            if kind in VIEWS:
                return [w] if kind in IDENTITIES else w.views(equation, arguments[1:])
        return apply(equation, plain(arguments))

    def _cast(self, w: Weight, dtype: Any) -> Weight:
        if w.value.dtype == dtype:
            return w
        casts = *w.casts, jnp.dtype(dtype).name
        form = Form(casts[:-2] if casts[-3:-1] == (casts[-1], "float32") else casts)  # Float32 holds it exactly.
        self.wanted[w.leaf].add(form)
        return w.cast(form)

    def _quantized(self, w: Weight, implementation: Implementation) -> Mapping[int, Fp8Array]:
        form = Form(w.casts, implementation or "any")
        self.wanted[w.leaf].add(form)
        return {copy.contract_axis: copy for copy in w.copies.get(form, ())}

    def _op(self, op: Any, operands: Any) -> Any:
        if isinstance(op, Concurrent) and isinstance(op.second, Quantize) and is_weight(operands.second.a):
            if self._quantized(operands.second.a, op.second.implementation):
                return self._op(op.first, operands.first), self._op(op.second, operands.second)
        elif isinstance(op, Quantize) and op.block == WEIGHT_BLOCK:
            if copies := self._quantized(operands.a, op.implementation):
                return [copies[axis] for axis in op.contract_axes]
        elif isinstance(op, GroupedProduct) and all(map(is_weight, halves(operands.w))):
            parts = tuple(self._factor(op, plain(operands), half) for half in halves(operands.w))
            if all(part is not None for part in parts):
                operands = operands._replace(w=parts if isinstance(operands.w, tuple) else parts[0])
        elif isinstance(op, Layer | Block):
            # A layer that nothing differentiates would prepare its weights at lowering.
            with is_batch_invariant(op.batch_invariant):
                steps = jax.make_jaxpr(op.steps)(plain(operands))
            return plain(self.jaxpr(steps, jax.tree.leaves(operands, is_leaf=is_weight)))
        return bind(op, plain(operands))

    def _factor(self, op: GroupedProduct, operands: Any, w: Weight) -> Any:
        """Returns what the product would make of `w` at lowering, or None if there is no such copy."""
        if op.quantize:
            return self._quantized(w, op.implementation).get(-1 if op.transpose_w else -2)
        return self._cast(w, jax.eval_shape(op._narrow, operands._replace(w=w.value)).w.dtype)

    def _call(self, equation: JaxprEqn, arguments: Values) -> Values:
        params = equation.params
        shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
        if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
            return apply(equation, plain(arguments))
        if params.get("differentiated"):  # The barrier of `checkpoint` would copy a weight that is a slice.
            guards = params["prevent_cse"]
            guards = guards if isinstance(guards, tuple) else [guards] * len(arguments)
            # Some versions of JAX make a barrier's operands vary alike, so each kind gets its own.
            kinds: dict[Any, dict[int, Array]] = defaultdict(dict)
            for i, argument in enumerate(arguments):
                if guards[i] and isinstance(argument, Array):
                    kinds[jax.typeof(argument).manual_axis_type][i] = argument
            guarded = {i: a for kind in kinds.values() for i, a in lax.optimization_barrier(kind).items()}
            arguments = [guarded.get(i, argument) for i, argument in enumerate(arguments)]
        return self.jaxpr(body_of(equation), arguments)

    def _scan(self, equation: JaxprEqn, arguments: Values) -> Values:
        scan = Scan.of(equation)
        constants, carries, stacks = scan.split(arguments)
        stacks = [a.alone(keeps_fp8=a.value.ndim > 2) if is_weight(a) else a for a in stacks]

        def step(index: Array, carries: Values, slices: Values) -> tuple[Values, Values]:
            pairs = zip(slices, stacks, strict=True)
            slices = [dataclasses.replace(a, origin=(stack, index)) if is_weight(a) else a for a, stack in pairs]
            results = self.jaxpr(body_of(equation), [*constants, *carries, *slices])
            outputs = [a.alone() if is_weight(a) else a for a in results[scan.num_carries :]]
            return plain(results[: scan.num_carries]), outputs

        carries, outputs = scan.run(step, plain(carries), stacks)
        return [*carries, *outputs]

    def _shard_map(self, equation: JaxprEqn, arguments: Values) -> Values:
        mesh, in_specs, out_specs = (equation.params[name] for name in ("mesh", "in_specs", "out_specs"))

        def leaving(value: Any, spec: Any) -> tuple[Any, Any]:
            if not is_weight(value):
                return value, (None, None)
            fits = not any(full_spec(spec, value.value.ndim)[-2:])  # One spec then serves every leaf.
            origin = (value.origin[0].alone(keeps_fp8=fits), value.origin[1]) if value.origin else (None, None)
            return value.alone(keeps_fp8=fits), origin

        def local(*shares: Any) -> Values:
            return list(map(leaving, self.jaxpr(body_of(equation), shares), out_specs))

        given = zip(arguments, in_specs, strict=True)
        pairs = [a.split_by(mesh, spec) if is_weight(a) else (a, spec) for a, spec in given]
        with_origins = [(spec, (stacked_spec(spec), PartitionSpec())) for spec in out_specs]
        run = jaxprs.map_again(equation, local, tuple(spec for _, spec in pairs), with_origins)
        results = run(*(a for a, _ in pairs))
        return [dataclasses.replace(a, origin=origin) if origin[0] else a for a, origin in results]

    def _rounds(self, equation: JaxprEqn, arguments: Values) -> Values:
        params, body = equation.params, body_of(equation)
        count = len(body.out_avals)
        counts, totals, operands = arguments[0], plain(arguments[1 : 1 + count]), arguments[1 + count :]
        passed, cuts, entering = operands[: params["num_passed"]], list(params["cuts"][:count]), []
        if not params["runs"]:
            return [*totals, *passed]
        for operand, cut in zip(operands, params["cuts"][count:], strict=True):
            whole, index = (is_weight(operand) and operand.origin) or (operand, None)
            cut = cut if cut is None or index is None else cut + 1
            whole = whole.alone(keeps_fp8=cut is None or cut < whole.value.ndim - 2) if is_weight(whole) else whole
            entering.append((whole, index))
            cuts += [cut] * len(jax.tree.leaves(whole)) + [None] * (index is not None)
        leaves, tree = jax.tree.flatten(entering)

        def terms(i: Array, leaves: Sequence[Any]) -> Values:
            return plain(self.jaxpr(body, [i, *itertools.starmap(_slice_of, jax.tree.unflatten(tree, leaves))]))

        return [*bind_rounds(terms, counts, totals, leaves, cuts, 0)[0], *passed]


def _slice_of(stack: Any, index: Array | None) -> Any:
    if index is None:
        return stack
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), stack)
