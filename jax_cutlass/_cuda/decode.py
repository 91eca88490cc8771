"""Lists the launches of a layer of few tokens, which are one custom call.

They are the sort, the two grouped GEMMs with whatever their recipes quantize first, and the combine. Where the card has
PDL, each starts before the one ahead has ended, and waits only where it needs that one's results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note, taking_notes
from jax_cutlass._cuda.call import Launch, Overlap, Result
from jax_cutlass._cuda.dtypes import kernel_dtype
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._cuda.plans.sizes import ALIGNMENT
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.prepare import Quantizer, factor_buffers, fuses_activation, has_row_order, prepare
from jax_cutlass._cuda.products import PlannedProduct, plan_of
from jax_cutlass._cuda.quantize import quantize_launch, quantized_arrays
from jax_cutlass._cuda.routing import combine_launch, route_launch
from jax_cutlass._formats import Fp8Array
from jax_cutlass._formats.fp8 import Block
from jax_cutlass._product import Experts, Product, ProductOperands, Tokens

_MAX_UNSORTED_SLOTS = 32  # A warp keeps one slot's expert in each lane.
_ROWS = {"x", "x_scales", "a", "rows", "shared"}  # The operands that `Overlap.ALL_BUT_ROWS` waits for
_PREFETCHED = "w_scales", "w_up_scales", "w", "w_up"  # The operands of a shared expert that are worth prefetching


class Step(NamedTuple):
    """One of a layer's products, with shapes for its indices and hidden rows."""

    product: Product
    operands: ProductOperands
    plan: Plan
    shared: Any = None
    """The weights of a shared expert that is one more group of this product."""


class Mlp(NamedTuple):
    """Holds the two products of the routed experts, or of the shared one, with their weights."""

    up: Product
    down: Product
    experts: Experts

    @property
    def inner(self) -> int:
        return self.up.columns(self.experts.w_in)

    def planned(self, x: Any, slots: int | None, gpu: Gpu) -> list[Step]:
        """Returns both products. With no `slots` they are dense."""
        w_in, w_out, bias_in, bias_out, *_ = self.experts
        sizes, gather = (None if slots is None else ShapeDtypeStruct((n,), jnp.int32) for n in (w_out.shape[0], slots))
        first = ProductOperands(x, w_in, sizes, gather, bias=bias_in)
        second = ProductOperands(ShapeDtypeStruct((first.m, self.inner), x.dtype), w_out, sizes, bias=bias_out)
        return [Step(op, own, plan_of(op, own, gpu)) for op, own in ((self.up, first), (self.down, second))]


class Addends(NamedTuple):
    """What a block adds to its layer."""

    residual: Array | None = None
    shared: Mlp | None = None
    shared_gates: Any = None


def decode_launches(
    routed: Mlp, tokens: Tokens, out_dtype: DTypeLike, gpu: Gpu, addends: Addends | None = None
) -> list[Launch] | str:
    """Returns the layer's launches, or the reason why they cannot be one call."""
    addends = addends or Addends()
    if reason := layer_obstacle(tokens.x, tokens.expert_ids.size, routed, addends.shared, gpu):
        return reason
    launches = Launches(gpu)
    launches.add_layer(routed, tokens, addends, out_dtype)
    return launches.in_order


def is_unsorted(expert_ids: Any) -> bool:
    return expert_ids.shape[0] == 1 and expert_ids.shape[1] <= _MAX_UNSORTED_SLOTS


def planned_layer(x: Array, slots: int, routed: Mlp, shared: Mlp | None, gpu: Gpu) -> list[list[Step]]:
    """Returns the routed experts' products, and then the shared expert's unless it can be more slots of those."""
    if not shared:
        return [routed.planned(x, slots, gpu)]
    if gpu.has_wgmma and x.dtype == jnp.bfloat16 and routed.up.skips_tail and _form(routed) == _form(shared):
        steps = routed.planned(x, slots + x.shape[0], gpu)
        if all(isinstance(step.plan, StreamerPlan) and step.plan.takes_shared_expert for step in steps):
            return [[step._replace(shared=w) for step, w in zip(steps, shared.experts[:2], strict=True)]]
    return [routed.planned(x, slots, gpu), shared.planned(x, None, gpu)]


def _form(mlp: Mlp) -> Any:
    """Returns all that a kernel knows of an expert, but for its biases and its values."""
    leaves, structure = jax.tree.flatten(mlp.experts[:2])
    return mlp.up, mlp.down, structure, [(leaf.dtype, leaf.shape[1:]) for leaf in leaves]


def layer_obstacle(x: Array, slots: int, routed: Mlp, shared: Mlp | None, gpu: Gpu) -> str | None:
    own, *others = (_obstacle(*steps) for steps in planned_layer(x, slots, routed, shared, gpu))
    return own or next((f"in the shared expert, {reason}" for reason in others if reason), None)


def _obstacle(*steps: Step) -> str | None:
    (up, _), (first, second), plans, _ = zip(*steps, strict=True)
    if any(plan.family != "streamer" for plan in plans):
        return "a product runs on a large kernel, beside which a call costs little"
    if has_row_order(first.w) or has_row_order(second.w):
        return "XLA permutes the rows for weights with g_idx"
    if not fuses_activation(up, first.w):
        return "XLA applies the activation, which the kernels cannot fuse with these weights"
    # XLA would have to pad a row that one launch writes and the next one reads.
    h_multiple = plans[0].recipe.row_multiple if plans[0].recipe.x_block else ALIGNMENT
    for name, length, multiple in (
        ("h", first.x.shape[1], h_multiple),
        ("i", second.x.shape[1], plans[1].recipe.row_multiple),
    ):
        if length % multiple:
            return f"{name} is no multiple of {multiple}, so XLA pads the rows"
    return None


class Launches:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.in_order: list[Launch] = []
        self.quantized: list[tuple[Any, Launch]] = []  # Rows, with the launch that also leaves them in FP8
        self.shared_weights: list[tuple[Launch, str]] = []  # The operands that the router's launch can prefetch

    def add(self, op: str, make: Callable[[], Launch]) -> Launch:
        """Appends a launch, with as much overlap as its operands allow."""
        with taking_notes() as notes:
            launch = make()
        if self.in_order and self.gpu.has_pdl:
            results = {name: read for name, read in launch.operands.items() if isinstance(read, Result)}
            awaited = {name for name, result in results.items() if result.launch in self._running()}
            launch = launch.having(overlap=Overlap.ALL_BUT_ROWS if awaited <= _ROWS else Overlap.SETUP)
            if launch.operation == "quantize" and not awaited:
                launch = launch.having(runs_beside=True)
            if launch.operation == "round_rows":
                launch = launch.having(runs_beside=not results, releases_at_once=True)
        self.in_order.append(dataclasses.replace(launch, label=(op, ", ".join(notes))))
        return self.in_order[-1]

    def _running(self) -> list[Launch]:
        """Returns the launches that may not have ended when the next one starts."""
        return self.in_order[-2 if self.in_order[-1].attributes.get("releases_at_once") else -1 :]

    def add_layer(
        self, routed: Mlp, tokens: Tokens, addends: Addends, out_dtype: DTypeLike, sort: Launch | None = None
    ) -> None:
        """Appends a layer that has no `layer_obstacle`. An earlier launch may have done its `sort`."""
        (x, ids, gates), num_experts = tokens, routed.experts.w_out.shape[0]
        slots = math.prod(ids.shape)
        if is_unsorted(ids):
            # One token's slots share no weights, so each is a tile of its own, and the kernels read the experts' ids.
            # They take only the length of this gather.
            groups: dict[str, Any] = {"group_sizes": None, "row_groups": ids.reshape((slots,))}
            rows: Any = groups["row_groups"]
            position: Any = ids
            layout = {"unsorted_experts": num_experts}
        else:
            sort = sort or self.add("route", lambda: route_launch(ids, num_experts, ids.shape[1]))
            groups, rows, position, layout = {"group_sizes": sort["group_sizes"]}, sort["tokens"], sort["position"], {}

        # A shared expert with launches of its own goes first, since its weights can load while the others are chosen.
        steps, *of_shared = planned_layer(x, slots, routed, addends.shared, self.gpu)
        shared = self._add_mlp(of_shared[0], None, {}) if of_shared else None
        terms = self._add_mlp(steps, rows, groups)
        more = {"residual": addends.residual, "shared": shared, "shared_gates": addends.shared_gates}
        layout |= {} if steps[0].shared is None else {"rows_end_with_shared": True}
        self.add("combine", lambda: combine_launch(terms, position, gates, out_dtype, **more).having(**layout))

    def _add_mlp(self, steps: list[Step], gather: Any, groups: dict[str, Any]) -> Result:
        """Appends both products. With no `groups` they are a shared expert's own."""
        up, down = steps
        add = functools.partial(self._add_product, groups=groups, tokens=up.operands.x.shape[0])
        act = add("activated_product", up, {"gather": gather}, self._quantize)
        # The second product's blocks can take the first one's places as those end, if they are of the same size.
        quantize = functools.partial(self._quantize, releases=_resident_blocks(up) == _resident_blocks(down))
        return add("grouped_product", down, {"x": act}, quantize)

    def _add_product(
        self, op: str, step: Step, rows: dict[str, Any], quantize: Quantizer, groups: dict[str, Any], tokens: int
    ) -> Result:
        """Appends a product, after the launches that quantize its factors. `rows` take the place of its shapes."""
        product, operands, plan, shared = step

        def make() -> Launch:
            run = PlannedProduct.of(product, operands._replace(**rows), plan, self.gpu, quantize, self._round)
            out = {"out": run.matrix(operands.m, kernel_dtype(product.out_dtype, run.element))}
            if shared is None:
                return run.describe(out, **groups)
            note("the shared expert as more slots")
            with taking_notes():
                _, own = prepare(product, run.operands._replace(w=shared), plan.recipe, self.gpu, quantize)
            buffers = factor_buffers(run.product, own.x, own.w, plan.recipe, plan.multiple)
            weights: dict[str, Any] = {f"shared_{name}": a for name, a in buffers.items() if name.startswith("w")}
            return run.describe(out, **groups, **weights).having(shared_rows=tokens)

        launch = self.add(op, make)
        names = [f"shared_{name}" if groups else name for name in _PREFETCHED]
        self.shared_weights += [(launch, n) for n in names if not isinstance(launch.operands.get(n), Result | None)]
        return launch["out"]

    def _round(self, launch: Launch) -> Launch:
        def make() -> Launch:
            note("a scale for each row")
            return launch

        return self.add("quantize", make)

    def _quantize(self, a: Any, block: Block, axes: tuple[int, ...], releases: bool = False) -> tuple[Fp8Array, ...]:
        def make() -> Launch:
            note(f"{block[0]}x{block[1]} blocks")
            launch = quantize_launch(a, block, axes)
            follows_its_rows = isinstance(a, Result) and a.launch is self.in_order[-1]
            return launch.having(releases_at_once=True) if releases and follows_its_rows else launch

        done = next((launch for rows, launch in self.quantized if rows is a), None)
        return quantized_arrays(a.shape, done or self.add("quantize", make), block, axes)


def _resident_blocks(step: Step) -> int | None:
    return getattr(getattr(step.plan, "variant", None), "resident_blocks", None)
