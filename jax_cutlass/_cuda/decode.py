"""Lists the launches of a layer of few tokens, which are one custom call.

They are the sort, the two grouped GEMMs with whatever their recipes quantize first, and the combine. Where the card has
PDL, each starts before the one ahead has ended, and waits only where it needs that one's results.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct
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
_ROWS = {"x", "x_scales", "a", "rows"}  # The operands that `Overlap.ALL_BUT_ROWS` waits for


def decode_launches(
    up: Product, down: Product, tokens: Tokens, experts: Experts, out_dtype: DTypeLike, gpu: Gpu
) -> list[Launch] | str:
    """Returns the launches of the layer with these two products, or the reason why they cannot be one call."""
    (x, ids, gates), num_experts = tokens, experts.w_out.shape[0]
    sizes, gather = ShapeDtypeStruct((num_experts,), jnp.int32), ShapeDtypeStruct((ids.size,), jnp.int32)
    activated = ShapeDtypeStruct((ids.size, up.columns(experts.w_in)), x.dtype)
    first = ProductOperands(x, experts.w_in, sizes, gather, bias=experts.bias_in)
    second = ProductOperands(activated, experts.w_out, sizes, bias=experts.bias_out)
    up_plan, down_plan = plan_of(up, first, gpu), plan_of(down, second, gpu)
    if reason := _obstacle(up, first, second, up_plan, down_plan):
        return reason

    launches = _Launches(gpu)
    if len(ids) == 1 and ids.size <= _MAX_UNSORTED_SLOTS:
        # One token's slots share no weights, so each is a tile of its own, and the kernels read the experts' ids.
        # They take only the length of this gather.
        groups: dict[str, Any] = {"group_sizes": None, "row_groups": ids.ravel()}
        rows: Any = groups["row_groups"]
        position: Any = ids
        unsorted = {"unsorted_experts": num_experts}
    else:
        sort = launches.add("route", lambda: route_launch(ids, num_experts, ids.shape[1]))
        groups, rows, position, unsorted = {"group_sizes": sort["group_sizes"]}, sort["tokens"], sort["position"], {}

    hidden = launches.add_product("activated_product", up, first._replace(gather=rows), up_plan, groups)
    outputs = launches.add_product("grouped_product", down, second._replace(x=hidden), down_plan, groups)
    launches.add("combine", lambda: combine_launch(outputs, position, gates, out_dtype).having(**unsorted))
    return launches.in_order


def _obstacle(up: Product, first: ProductOperands, second: ProductOperands, *plans: Plan) -> str | None:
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


class _Launches:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.in_order: list[Launch] = []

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

    def add_product(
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

        return quantized_arrays(a.shape, self.add("quantize", make), block, axes)
