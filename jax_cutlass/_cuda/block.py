"""Lists the launches of a whole block of few tokens, which are one custom call.

One launch runs the norm and the router, and another chooses and sorts. A layer's usual list follows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, Result
from jax_cutlass._cuda.decode import Addends, Launches, Mlp, is_unsorted, layer_obstacle, planned_layer
from jax_cutlass._cuda.dtypes import as_kernel_dtype
from jax_cutlass._cuda.plans import block as plans
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, E4M3, scales_shape
from jax_cutlass._product import Tokens

_ROUTER_DEPTH = 512  # So many rows of the router's weight make one part of the logits.


class Gating(NamedTuple):
    """Describes the norm and the router. Any array but `weight` may be None."""

    norm: Array | None
    epsilon: float
    weight: Array
    logit_bias: Array | None
    bias: Array | None
    shared_gate: Array | None
    top_k: int
    rule: Mapping[str, Any]
    """The attributes of a `ChoiceRule` in cpp/kernels/routing/routing.h."""


def block_launches(
    x: Array, gating: Gating, routed: Mlp, addends: Addends, out_dtype: DTypeLike, gpu: Gpu
) -> list[Launch] | str:
    """Returns the block's launches, or the reason why the norm and the router cannot be in the experts' call."""
    (tokens, h), experts = x.shape, gating.weight.shape[1]
    if 0 in (tokens, h, gating.top_k) or tokens > plans.MAX_ROUTED_TOKENS:
        return f"XLA runs the norm and the router, which join the call for 1 to {plans.MAX_ROUTED_TOKENS} tokens"
    if x.dtype == jnp.float32:
        return "XLA runs the norm and the router, which join the call for a 16-bit x"
    if experts > plans.MAX_EXPERTS or gating.rule["num_groups"] > plans.MAX_GROUPS:
        return f"a block's router takes up to {plans.MAX_EXPERTS} experts, in up to {plans.MAX_GROUPS} groups"
    if gating.top_k > plans.MAX_TOP_K:
        return f"a block's router chooses up to {plans.MAX_TOP_K} experts"
    if reason := layer_obstacle(x, tokens * gating.top_k, routed, addends.shared, gpu):
        return reason

    layer = planned_layer(x, tokens * gating.top_k, routed, addends.shared, gpu)
    in_fp8 = any(up.plan.recipe.x_block for up, _ in layer)
    launches = Launches(gpu)
    router = launches.add("norm_and_router", lambda: _router_launch(x, gating, in_fp8))
    rows: Any = x if gating.norm is None else router["normalized"]
    if in_fp8:
        launches.quantized.append((rows, router))
    chosen = launches.add("choose_experts", lambda: _choice_launch(router["logit_parts"], gating))
    addends = addends._replace(shared_gates=None if gating.shared_gate is None else chosen["shared_gates"])
    slots: Any = rows, chosen["ids"], chosen["gates"]
    launches.add_layer(routed, Tokens(*slots), addends, out_dtype, chosen if "position" in chosen.results else None)
    router.prefetched.extend(launches.shared_weights)
    return launches.in_order


def _router_launch(x: Array, gating: Gating, in_fp8: bool) -> Launch:
    note("RMS norm", when=gating.norm is not None)
    note("fused quantizing to FP8", when=in_fp8)
    note("logits in float32")
    (tokens, h), columns = x.shape, gating.weight.shape[1] + (gating.shared_gate is not None)
    floats = {name: getattr(gating, name) for name in ("weight", "norm", "logit_bias", "shared_gate")}
    results = {
        "normalized": None if gating.norm is None else ShapeDtypeStruct(x.shape, x.dtype),
        "logit_parts": ShapeDtypeStruct((ceil_div(h, _ROUTER_DEPTH), tokens, columns), jnp.float32),
    }
    if in_fp8:
        results["values"] = ShapeDtypeStruct((1, *x.shape), E4M3)
        results["scales"] = ShapeDtypeStruct(scales_shape((1, *x.shape), ACTIVATION_BLOCK), jnp.float32)
    operands = {"x": x} | {name: as_kernel_dtype(array, x.dtype) for name, array in floats.items()}
    return Launch("norm_and_router", operands, results, {"epsilon": gating.epsilon})


def _choice_launch(logit_parts: Result, gating: Gating) -> Launch:
    note("scores and top-k, a warp for each token")
    tokens = logit_parts.shape[1]
    ids = ShapeDtypeStruct((tokens, gating.top_k), jnp.int32)
    results = {"ids": ids, "gates": ShapeDtypeStruct(ids.shape, jnp.float32)}
    if gating.shared_gate is not None:
        results["shared_gates"] = ShapeDtypeStruct((tokens, 1), jnp.float32)
    if not is_unsorted(ids):
        note("and the sort")
        lengths = {"tokens": ids.size, "group_sizes": gating.weight.shape[1]}
        results |= {"position": ids} | {name: ShapeDtypeStruct((n,), jnp.int32) for name, n in lengths.items()}
    # The next launch is a product, or quantizes a product's weights, and so reads only weights before its wait.
    return Launch("choose_and_sort", {"logit_parts": logit_parts, "bias": gating.bias}, results, {**gating.rule})
