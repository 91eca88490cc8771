"""Lists the launches of a layer of few tokens, which are one custom call.

They are the sort, the two grouped GEMMs with whatever their recipes quantize first, and the combine. Where the card has
PDL, each starts before the one ahead has ended, and waits only where it needs that one's results.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note, taking_notes
from jax_cutlass._cuda.call import Launch, Overlap, Result
from jax_cutlass._cuda.dtypes import kernel_dtype
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._cuda.plans.sizes import ALIGNMENT
from jax_cutlass._cuda.prepare import fuses_activation, has_row_order
from jax_cutlass._cuda.products import PlannedProduct, plan_of
from jax_cutlass._cuda.quantize import quantize_launch, quantized_arrays
from jax_cutlass._cuda.routing import combine_launch, route_launch
from jax_cutlass._formats import Fp8Array
from jax_cutlass._formats.fp8 import Block
from jax_cutlass._product import Experts, Product, ProductOperands, Tokens

_MAX_UNSORTED_SLOTS = 32  # A warp keeps one slot's expert in each lane.
_ROWS = {"x", "x_scales", "a", "rows", "shared"}  # The operands that `Overlap.ALL_BUT_ROWS` waits for


class Mlp(NamedTuple):
    """Holds the two products of the routed experts, or of the shared one, with their weights."""

    up: Product
    down: Product
    experts: Experts

    @property
    def inner(self) -> int:
        return self.up.columns(self.experts.w_in)

    def planned(self, x: Any, slots: int | None, gpu: Gpu) -> list[tuple[Product, ProductOperands, Plan]]:
        """Returns both products, with shapes for their indices and hidden rows. With no `slots` they are dense."""
        w_in, w_out, bias_in, bias_out, *_ = self.experts
        sizes, gather = (None if slots is None else ShapeDtypeStruct((n,), jnp.int32) for n in (w_out.shape[0], slots))
        first = ProductOperands(x, w_in, sizes, gather, bias=bias_in)
        second = ProductOperands(ShapeDtypeStruct((first.m, self.inner), x.dtype), w_out, sizes, bias=bias_out)
        return [(product, own, plan_of(product, own, gpu)) for product, own in ((self.up, first), (self.down, second))]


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


def layer_obstacle(x: Array, slots: int, routed: Mlp, shared: Mlp | None, gpu: Gpu) -> str | None:
    if reason := _obstacle(*routed.planned(x, slots, gpu)):
        return reason
    reason = _obstacle(*shared.planned(x, None, gpu)) if shared else None
    return reason and f"in the shared expert, {reason}"


def _obstacle(*planned: tuple[Product, ProductOperands, Plan]) -> str | None:
    (up, _), (first, second), plans = zip(*planned, strict=True)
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

    def add(self, op: str, make: Callable[[], Launch]) -> Launch:
        """Appends a launch, with as much overlap as its operands allow."""
        with taking_notes() as notes:
            launch = make()
        if self.in_order and self.gpu.has_pdl:
            results = {name: read for name, read in launch.operands.items() if isinstance(read, Result)}
            awaited = {name for name, result in results.items() if result.launch is self.in_order[-1]}
            launch = launch.having(overlap=Overlap.ALL_BUT_ROWS if awaited <= _ROWS else Overlap.SETUP)
            if launch.operation == "quantize" and not awaited:
                launch = launch.having(runs_beside=True)
        self.in_order.append(dataclasses.replace(launch, label=(op, ", ".join(notes))))
        return self.in_order[-1]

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
            unsorted = {"unsorted_experts": num_experts}
        else:
            sort = sort or self.add("route", lambda: route_launch(ids, num_experts, ids.shape[1]))
            groups, rows, position, unsorted = (
                {"group_sizes": sort["group_sizes"]},
                sort["tokens"],
                sort["position"],
                {},
            )

        # The shared expert goes first, since its weights can load while the experts are still being chosen.
        shared = self._add_mlp(addends.shared, x, None, None, {}) if addends.shared else None
        terms = self._add_mlp(routed, x, slots, rows, groups)
        more = {"residual": addends.residual, "shared": shared, "shared_gates": addends.shared_gates}
        self.add("combine", lambda: combine_launch(terms, position, gates, out_dtype, **more).having(**unsorted))

    def _add_mlp(self, mlp: Mlp, x: Array, slots: int | None, gather: Any, groups: dict[str, Any]) -> Result:
        (up, first, up_plan), (down, second, down_plan) = mlp.planned(x, slots, self.gpu)
        act = self._add_product("activated_product", up, first._replace(gather=gather), up_plan, groups)
        return self._add_product("grouped_product", down, second._replace(x=act), down_plan, groups)

    def _add_product(
        self, op: str, product: Product, operands: ProductOperands, plan: Plan, groups: dict[str, Any]
    ) -> Result:
        """Appends a product, after the launches that quantize its factors."""

        def make() -> Launch:
            run = PlannedProduct.of(product, operands, plan, self.gpu, self._quantize)
            return run.describe({"out": run.matrix(operands.m, kernel_dtype(product.out_dtype, run.element))}, **groups)

        return self.add(op, make)["out"]

    def _quantize(self, a: Any, block: Block, axes: tuple[int, ...]) -> tuple[Fp8Array, ...]:
        def make() -> Launch:
            note(f"{block[0]}x{block[1]} blocks")
            return quantize_launch(a, block, axes)

        done = next((launch for rows, launch in self.quantized if rows is a), None)
        return quantized_arrays(a.shape, done or self.add("quantize", make), block, axes)
