"""Lists the launches of a whole block of few tokens, which are one custom call.

The first is the norm with the router. For the fewest tokens, two launches of the decoding kernel do all the rest.
Otherwise one launch chooses and sorts, and a layer's usual list follows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, Result
from jax_cutlass._cuda.decode import Addends, Launches, Mlp, layer_obstacle
from jax_cutlass._cuda.dtypes import as_kernel_dtype
from jax_cutlass._cuda.plans import block as plans
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.sizes import ALIGNMENT
from jax_cutlass._cuda.prepare import factor_attributes, factor_buffers, fuses_activation, has_row_order, prepare
from jax_cutlass._formats import format_of, halves, is_float
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.recipes import W4A16, W8A16, W16A16, Recipe
from jax_cutlass._product import Product, ProductOperands, Tokens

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
    if 0 in (tokens, h, gating.top_k) or not plans.routes_in_call(tokens):
        return f"XLA runs the norm and the router, which join the call for 1 to {plans.MAX_ROUTED_TOKENS} tokens"
    if experts > plans.MAX_EXPERTS or gating.rule["num_groups"] > plans.MAX_GROUPS:
        return f"a block's router takes up to {plans.MAX_EXPERTS} experts, in up to {plans.MAX_GROUPS} groups"
    plan = _decode_plan(x, gating.top_k, routed, addends.shared, gpu)
    if not plan and (reason := layer_obstacle(x, tokens * gating.top_k, routed, addends.shared, gpu)):
        return reason

    launches = Launches(gpu)
    router = launches.add("norm_and_router", lambda: _router_launch(x, gating))
    rows: Any = x if gating.norm is None else router["normalized"]
    choice = Launch(
        "",
        {"logit_parts": router["logit_parts"], "rank_bias": gating.bias},
        {},
        {"top_k": gating.top_k, "has_shared_gate": gating.shared_gate is not None, **gating.rule},
    )
    if plan:
        _add_decoding(launches, rows, choice, routed, addends, ShapeDtypeStruct(x.shape, out_dtype), plan)
        return launches.in_order
    chosen = launches.add("choose_experts", lambda: _choice_launch(choice, tokens, gating))
    addends = addends._replace(shared_gates=None if gating.shared_gate is None else chosen["shared_gates"])
    slots: Any = rows, chosen["ids"], chosen["gates"]
    launches.add_layer(routed, Tokens(*slots), addends, out_dtype, chosen if "position" in chosen.results else None)
    return launches.in_order


def _router_launch(x: Array, gating: Gating) -> Launch:
    note("RMS norm", when=gating.norm is not None)
    note("logits in float32")
    (tokens, h), columns = x.shape, gating.weight.shape[1] + (gating.shared_gate is not None)
    floats = {name: getattr(gating, name) for name in ("weight", "norm", "logit_bias", "shared_gate")}
    results = {
        "normalized": None if gating.norm is None else ShapeDtypeStruct(x.shape, x.dtype),
        "logit_parts": ShapeDtypeStruct((ceil_div(h, _ROUTER_DEPTH), tokens, columns), jnp.float32),
    }
    operands = {"x": x} | {name: as_kernel_dtype(array, x.dtype) for name, array in floats.items()}
    return Launch("norm_and_router", operands, results, {"epsilon": gating.epsilon})


def _choice_launch(choice: Launch, tokens: int, gating: Gating) -> Launch:
    note("scores and top-k, a warp for each token")
    ids = ShapeDtypeStruct((tokens, gating.top_k), jnp.int32)
    results = {"ids": ids, "gates": ShapeDtypeStruct(ids.shape, jnp.float32)}
    if gating.shared_gate is not None:
        results["shared_gates"] = ShapeDtypeStruct((tokens, 1), jnp.float32)
    if 1 < tokens <= plans.MAX_SORTED_TOKENS:
        note("and the sort")
        lengths = {"tokens": ids.size, "group_sizes": gating.weight.shape[1]}
        results |= {"position": ids} | {name: ShapeDtypeStruct((n,), jnp.int32) for name, n in lengths.items()}
    return Launch("choose_and_sort", choice.operands, results, choice.attributes)


def _decode_plan(x: Array, top_k: int, routed: Mlp, shared: Mlp | None, gpu: Gpu) -> plans.DecodePlan | None:
    mlps = [mlp for mlp in (routed, shared) if mlp]
    if not all(_is_decodable(x, mlp) for mlp in mlps):
        return None
    w_in = routed.experts.w_in
    is_kn = is_float(w_in) and not routed.up.transpose_w
    return plans.decode_plan(len(x), len(x) * (top_k + bool(shared)), format_of(w_in).bits, is_kn, gpu)


def _is_decodable(x: Array, mlp: Mlp) -> bool:
    """Whether the decoding kernel reads these weights as they lie, and may leave `x` in 16 bits."""
    w_in, w_out, h = mlp.experts.w_in, mlp.experts.w_out, x.shape[1]
    if not (mlp.inner and fuses_activation(mlp.up, w_in)) or has_row_order(w_out):
        return False
    recipes = [(_exact_recipe(mlp.up, x, w_in), h), (_exact_recipe(mlp.down, x, w_out), mlp.inner)]
    return all(recipe and k % max(recipe.row_multiple, ALIGNMENT) == 0 for recipe, k in recipes)


def _exact_recipe(product: Product, x: Any, w: Any) -> Recipe | None:
    recipes = product.recipes(ProductOperands(x, w, None))
    return next((recipe for recipe in recipes if recipe in (W16A16, W8A16, W4A16)), None)


def _add_decoding(
    launches: Launches,
    rows: Array | Result,
    choice: Launch,
    routed: Mlp,
    addends: Addends,
    out: ShapeDtypeStruct,
    plan: plans.DecodePlan,
) -> None:
    mlps = {role: mlp for role, mlp in (("w", routed), ("shared", addends.shared)) if mlp}
    tokens, activation = rows.shape[0], routed.up.activation
    assert activation
    tiles = tokens * int(choice.attributes["top_k"]) + bool(addends.shared) * ceil_div(tokens, plan.tile_tokens)
    hidden = ShapeDtypeStruct((tiles * plan.tile_tokens, max(mlp.inner for mlp in mlps.values())), rows.dtype)

    def projection(x: Any, is_up: bool) -> Launch:
        residency = plan.up if is_up else plan.down
        note(f"decoding kernel, top-k, tiles of {plan.tile_tokens}")
        note("fused shared expert", when=addends.shared)
        note(f"fused {activation.name if is_up else 'combine'}")
        operands = {**choice.operands, "x": x, "residual": None if is_up else addends.residual}
        attributes = {**choice.attributes, "tile_tokens": plan.tile_tokens}
        attributes |= {"warps": residency.warps, "block_bytes": residency.shared_bytes}
        attributes |= activation.attributes if is_up else {}
        for role, mlp in mlps.items():
            w_in, w_out, bias_in, bias_out, *_ = mlp.experts
            own = (mlp.up, w_in, bias_in) if is_up else (mlp.down, w_out, bias_out)
            buffers, options = _weights(x, *own, launches.gpu)
            operands |= {role + name: buffer for name, buffer in buffers.items()}
            attributes |= {role + name: value for name, value in (options | {"_inner": mlp.inner}).items()}
        return Launch("decode_product", operands, {"out": hidden if is_up else out}, attributes)

    up = launches.add("activated_product", lambda: projection(rows, is_up=True))
    launches.add("grouped_product", lambda: projection(up["out"], is_up=False))


def _weights(x: Any, product: Product, w: Any, bias: Any, gpu: Gpu) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the buffers and the attributes of one product's weights, by the ends of their names."""
    recipe = _exact_recipe(product, x, w)
    assert recipe
    product, (_, w, *_) = prepare(product, ProductOperands(x, w, None), recipe, gpu)
    parts = factor_buffers(product, x, w, recipe, multiple=1), factor_attributes(x, w)
    buffers, attributes = ({name[1:]: value for name, value in part.items() if name[0] == "w"} for part in parts)
    biases = zip(("_bias", "_up_bias"), halves(bias), strict=False)
    buffers |= {name: as_kernel_dtype(half, x.dtype) for name, half in biases}
    return buffers, attributes | {"_is_transposed": product.transpose_w}
