"""Replaces each cast or quantization of a marked weight by a view of one copy, which is made before the loop."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cutlass._core import Concurrent, Implementation, bind, on_shards
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.primitive import op_p
from jax_cutlass._core.rounds import bind_rounds, rounds_p
from jax_cutlass._core.sharding import has_auto_axes, mesh_of
from jax_cutlass._formats import Fp8Array, halves
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK
from jax_cutlass._rules.accumulate import jaxprs
from jax_cutlass._rules.accumulate.jaxprs import Scan, Values, apply, body_of, full_spec
from jax_cutlass._rules.accumulate.views import IDENTITIES, VIEWS, has_whole_blocks, stored_spec, view_in_fp8
from jax_cutlass._rules.moe.block import Block
from jax_cutlass._rules.moe.layer import Layer
from jax_cutlass._rules.products.grouped import GroupedProduct
from jax_cutlass._rules.products.quantize import Quantize, QuantizeOperands

_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}


class Form(NamedTuple):
    """A leaf after these casts and then, perhaps, in FP8 for both passes."""

    casts: tuple[str, ...]
    quantizer: str = ""
    """The `implementation` that quantizes it, with "any" for None."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A view of a marked leaf, beside the same view of each of that leaf's copies."""

    value: Any
    copies: dict[Form, Any]
    leaf: int = dataclasses.field(metadata={"static": True})
    casts: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})


def with_copies(jaxpr: Any, arguments: Values, marked: Sequence[int], later: Values) -> Values:
    """Returns `arguments`, with a `Weight` at each `marked` place that holds the copies that `jaxpr` would make.

    `later` has the types of its other arguments.
    """
    wanted: dict[int, set[Form]] = defaultdict(set)

    def rehearse(*arguments: Any) -> None:
        _Run(wanted).jaxpr(jaxpr, [Weight(a, {}, i) if i in marked else a for i, a in enumerate(arguments)])

    jax.make_jaxpr(rehearse)(*arguments, *later)
    return [Weight(a, _copies(a, wanted[i]), i) if i in marked else a for i, a in enumerate(arguments)]


def run_on_copies(jaxpr: Any, arguments: Values) -> Values:
    """Evaluates `jaxpr`. Its calls that hold a product are inlined, so that a `Plan` finds fewer kinds of equation."""
    return _plain(_Run(defaultdict(set)).jaxpr(jaxpr, arguments))


def _copies(leaf: Array, forms: set[Form]) -> dict[Form, Any]:
    copies = {}
    for form in sorted(forms):
        cast = functools.reduce(lax.convert_element_type, form.casts, leaf)
        copies[form] = _in_fp8(cast, None if form.quantizer == "any" else form.quantizer) if form.quantizer else cast
    return {form: copy for form, copy in copies.items() if copy is not None}


def _in_fp8(w: Array, implementation: Any) -> tuple[Fp8Array, ...] | None:
    aval = jax.typeof(w)
    mesh, spec = mesh_of(aval), aval.sharding.spec
    if w.ndim < 2 or spec.reduced or not has_whole_blocks(w.shape, mesh, full_spec(spec, w.ndim)):
        return None
    # XLA partitions the portable path, where it would gather the whole stack for a kernel.
    op = Quantize(
        implementation="xla" if has_auto_axes(mesh) else implementation, block=WEIGHT_BLOCK, contract_axes=(-2, -1)
    )
    shapes = op.results(QuantizeOperands(jax.ShapeDtypeStruct(w.shape, w.dtype)))  # type: ignore[arg-type]
    specs = tuple(stored_spec(copy, mesh, spec, w.ndim) for copy in shapes)
    return on_shards(lambda share: bind(op, QuantizeOperands(share)), [w], [spec], specs)


def _is_weight(value: Any) -> bool:
    return isinstance(value, Weight)


def _plain(tree: Any) -> Any:
    return jax.tree.map(lambda value: value.value if _is_weight(value) else value, tree, is_leaf=_is_weight)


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
        kind, params, takes_weight = equation.primitive.name, equation.params, any(map(_is_weight, arguments))
        if kind in _CALLS | {"scan", "shard_map"} and (takes_weight or jaxprs.calls_library(equation)):
            return {"scan": self._scan, "shard_map": self._shard_map}.get(kind, self._call)(equation, arguments)
        if takes_weight and equation.primitive is op_p:
            return jax.tree.leaves(self._op(params["op"], params["tree"].unflatten(arguments)))
        if takes_weight and equation.primitive is rounds_p:
            return self._rounds(equation, arguments)
        if takes_weight and _is_weight(w := arguments[0]):
            if kind == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.floating):
                return [self._cast(w, params["new_dtype"])]
            if kind in VIEWS:
                return [w] if kind in IDENTITIES else _view(equation, w, arguments[1:])
        return apply(equation, _plain(arguments))

    def _cast(self, w: Weight, dtype: Any) -> Weight:
        if w.value.dtype == dtype:
            return w
        casts = *w.casts, jnp.dtype(dtype).name
        form = Form(casts[:-2] if casts[-3:-1] == (casts[-1], "float32") else casts)  # Float32 holds it exactly.
        self.wanted[w.leaf].add(form)
        return Weight(w.copies[form] if form in w.copies else w.value.astype(dtype), w.copies, w.leaf, form.casts)

    def _quantized(self, w: Weight, implementation: Implementation) -> Mapping[int, Fp8Array]:
        form = Form(w.casts, implementation or "any")
        self.wanted[w.leaf].add(form)
        return {copy.contract_axis: copy for copy in w.copies.get(form, ())}

    def _op(self, op: Any, operands: Any) -> Any:
        if isinstance(op, Concurrent) and isinstance(op.second, Quantize) and _is_weight(operands.second.a):
            if self._quantized(operands.second.a, op.second.implementation):
                return self._op(op.first, operands.first), self._op(op.second, operands.second)
        elif isinstance(op, Quantize) and op.block == WEIGHT_BLOCK:
            if copies := self._quantized(operands.a, op.implementation):
                return [copies[axis] for axis in op.contract_axes]
        elif isinstance(op, GroupedProduct) and all(map(_is_weight, halves(operands.w))):
            parts = tuple(self._factor(op, _plain(operands), half) for half in halves(operands.w))
            if all(part is not None for part in parts):
                operands = operands._replace(w=parts if isinstance(operands.w, tuple) else parts[0])
        elif isinstance(op, Layer | Block):
            # A layer that nothing differentiates would prepare its weights at lowering.
            with is_batch_invariant(op.batch_invariant):
                steps = jax.make_jaxpr(op.steps)(_plain(operands))
            return _plain(self.jaxpr(steps, jax.tree.leaves(operands, is_leaf=_is_weight)))
        return bind(op, _plain(operands))

    def _factor(self, op: GroupedProduct, operands: Any, w: Weight) -> Any:
        """Returns what the product would make of `w` at lowering, or None if there is no such copy."""
        if op.quantize:
            return self._quantized(w, op.implementation).get(-1 if op.transpose_w else -2)
        return self._cast(w, jax.eval_shape(op._narrow, operands._replace(w=w.value)).w.dtype)

    def _call(self, equation: JaxprEqn, arguments: Values) -> Values:
        params = equation.params
        shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
        if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
            return apply(equation, _plain(arguments))
        if params.get("differentiated"):  # The barrier of `checkpoint` would copy a weight that is a slice.
            guards = params["prevent_cse"]
            guards = guards if isinstance(guards, tuple) else [guards] * len(arguments)
            guarded = {i: a for i, a in enumerate(arguments) if guards[i] and isinstance(a, Array)}
            guarded = lax.optimization_barrier(guarded) if guarded else {}
            arguments = [guarded.get(i, argument) for i, argument in enumerate(arguments)]
        return self.jaxpr(body_of(equation), arguments)

    def _scan(self, equation: JaxprEqn, arguments: Values) -> Values:
        scan = Scan.of(equation)
        constants, carries, stacks = scan.split(arguments)

        def step(carries: Values, slices: Values) -> tuple[Values, Values]:
            results = self.jaxpr(body_of(equation), [*constants, *carries, *slices])
            return _plain(results[: scan.num_carries]), results[scan.num_carries :]

        stacks = [_keeping_fp8(a, a.value.ndim > 2) if _is_weight(a) else a for a in stacks]
        carries, stacks = scan.run(step, _plain(carries), stacks)
        return [*carries, *stacks]

    def _shard_map(self, equation: JaxprEqn, arguments: Values) -> Values:
        mesh, in_specs, out_specs = (equation.params[name] for name in ("mesh", "in_specs", "out_specs"))

        def entering(w: Weight, spec: Any) -> tuple[Weight, Weight]:
            w = _keeping_fp8(w, has_whole_blocks(w.value.shape, mesh, full_spec(spec, max(w.value.ndim, 2))))
            specs = {
                form: tuple(stored_spec(each, mesh, spec, each.ndim) for each in copy) if form.quantizer else spec
                for form, copy in w.copies.items()
            }
            return w, Weight(spec, specs, w.leaf, w.casts)

        def leaving(w: Weight, spec: Any) -> Weight:
            return _keeping_fp8(w, not any(full_spec(spec, w.value.ndim)[-2:]))  # One spec then fits every leaf.

        def local(*shares: Any) -> tuple[Any, ...]:
            results = zip(self.jaxpr(body_of(equation), shares), out_specs, strict=True)
            return tuple(leaving(a, spec) if _is_weight(a) else a for a, spec in results)

        pairs = [entering(a, spec) if _is_weight(a) else (a, spec) for a, spec in zip(arguments, in_specs, strict=True)]
        run = jaxprs.map_again(equation, local, tuple(spec for _, spec in pairs), tuple(out_specs))
        return list(run(*(a for a, _ in pairs)))

    def _rounds(self, equation: JaxprEqn, arguments: Values) -> Values:
        params, body = equation.params, body_of(equation)
        count = len(body.out_avals)
        counts, totals, operands = arguments[0], _plain(arguments[1 : 1 + count]), arguments[1 + count :]
        if params["runs"]:
            cuts = params["cuts"][count:]
            operands = [
                _keeping_fp8(a, cut is None or cut < a.value.ndim - 2) if _is_weight(a) else a
                for a, cut in zip(operands, cuts, strict=True)
            ]
            leaves, tree = jax.tree.flatten(operands)
            cuts = [cut for a, cut in zip(operands, cuts, strict=True) for _ in jax.tree.leaves(a)]

            def terms(i: Array, leaves: Sequence[Any]) -> Values:
                return _plain(self.jaxpr(body, [i, *tree.unflatten(leaves)]))

            totals, _ = bind_rounds(terms, counts, totals, leaves, [*params["cuts"][:count], *cuts], 0)
        return [*totals, *operands[: params["num_passed"]]]


def _keeping_fp8(w: Weight, fits: bool) -> Weight:
    copies = {form: copy for form, copy in w.copies.items() if fits or not form.quantizer}
    return dataclasses.replace(w, copies=copies)


def _view(equation: JaxprEqn, w: Weight, indices: Values) -> Values:
    viewed: dict[Form, Any] = {}
    for form, copy in w.copies.items():
        if not form.quantizer:
            viewed[form] = apply(equation, [copy, *indices])
        elif all(both := [view_in_fp8(equation, each, indices) for each in copy]):
            viewed[form] = list(zip(*both, strict=True))
    return [
        Weight(value, {form: results[i] for form, results in viewed.items()}, w.leaf, w.casts)
        for i, value in enumerate(apply(equation, [w.value, *indices]))
    ]
