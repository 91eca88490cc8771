"""What the layers hold and compute. The NNX and Linen classes only declare arguments and create parameters.

Both kinds of module expose their options, parameters and sublayers as attributes, which is all that `layer` means here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_cutlass import Router, choose_experts, dot_general, grouped_matmul, matmul, moe_block
from jax_cutlass._activations import ActivationLike, as_activation
from jax_cutlass._api.factors import is_master_weight
from jax_cutlass._api.router_logits import in_floats, router_logits
from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import placed_like
from jax_cutlass._formats import LowRank, Quantized, base_of
from jax_cutlass._rules.sharding.moe import AxisName, bound_axes
from jax_cutlass.flax._auto_mesh import annotation_of, moe_in_place
from jax_cutlass.flax._initializers import EXPERTS, FEATURES, HIDDEN, Initializer, per_matrix, with_axes
from jax_cutlass.flax._kernel_format import check_format


class MoEAux(NamedTuple):
    """What `MoE` returns beside its output. With `axis_name`, the first two fields cover all shards' tokens."""

    balance_loss: jax.Array
    """A float32 scalar, num_experts * sum(share of slots * mean router probability), which is 1 for an even load."""
    group_sizes: jax.Array
    """How many slots each expert got, as int32 [num_experts]."""
    expert_ids: jax.Array
    """Each token's experts, as int32 [..., top_k]. A masked token has -1."""
    logits: jax.Array
    """The router's logits, as float32 [..., num_experts]. A masked token has 0."""


class RouterLayer:
    """Marks the sublayers that `apply_router` runs."""


def apply_linear(layer: Any, x: jax.Array, out_sharding: Any) -> jax.Array:
    x, kernel, bias = _promoted(layer, x, *_parameters(layer))
    return matmul(x, kernel, bias=bias, out_sharding=out_sharding, **_kernel_options(layer))


def apply_converted_linear(layer: Any, x: jax.Array, out_sharding: Any) -> jax.Array:
    """Multiplies and then adds the bias, as `nnx.Linear` does, so that the result has the same dtype."""
    x, kernel, bias = _promoted(layer, x, *_parameters(layer), masters=False)
    dimensions, options = (((x.ndim - 1,), (0,)), ((), ())), (layer.precision, layer.preferred_element_type)
    y = dot_general(x, kernel, dimensions, *options, out_sharding=out_sharding, implementation=layer.implementation)
    return _with_bias(y, bias)


def apply_router(layer: Any, x: jax.Array, out_sharding: Any) -> jax.Array:
    kernel, bias = _parameters(layer)
    logits = router_logits(x, kernel, out_sharding=out_sharding)
    return _with_bias(logits, None if bias is None else bias.astype(logits.dtype))


def _with_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))


def apply_grouped_linear(layer: Any, x: jax.Array, group_sizes: jax.Array, options: dict[str, Any]) -> jax.Array:
    options = _kernel_options(layer) | options
    x, kernel, bias = _promoted(layer, x, *_parameters(layer))
    return grouped_matmul(x, kernel, group_sizes, bias=bias, **options)


def add_moe_sublayers(
    layer: Any,
    *,
    router: Callable[..., Any],
    linear: Callable[..., Any],
    grouped_linear: Callable[..., Any],
    container: Callable[..., Any],
    num_held_experts: int,
    kernel_init: Initializer,
    bias_init: Initializer,
) -> None:
    """Sets `router`, `gate`, `up`, `down`, `shared` and `shared_gate`. Checkpoints store these names."""
    if not 1 <= layer.top_k <= layer.num_experts:
        raise ValueError(f"top_k is {layer.top_k}, but must be from 1 to num_experts ({layer.num_experts}).")
    if layer.shared_features < 0:
        raise ValueError(f"shared_features is {layer.shared_features}, but must be a width, or 0 for no shared expert.")
    if layer.use_shared_gate and not layer.shared_features:
        raise ValueError("use_shared_gate weighs a shared expert, but there is none: set shared_features.")
    # Bad options of the router are refused now, not at the first call.
    jax.eval_shape(lambda: choose_experts(jnp.zeros((1, layer.num_experts)), layer.top_k, **_choice(layer)))
    gated = _is_gated(layer.activation, layer.hidden_features)

    def options(*axes: int | None) -> dict[str, Any]:
        return {
            "use_bias": layer.use_bias,
            "dtype": layer.dtype,
            "param_dtype": layer.param_dtype,
            "kernel_init": with_axes(kernel_init if EXPERTS in axes else per_matrix(kernel_init), axes, "kernel_init"),
            "bias_init": with_axes(bias_init, (*axes[:-2], axes[-1]), "bias_init"),
            **_kernel_options(layer),
        }

    def add_projections(owner: Any, make: Callable[..., Any], hidden: int, *leading: int) -> None:
        inward, outward = options(*leading, FEATURES, HIDDEN), options(*leading, HIDDEN, FEATURES)
        owner.gate = make(layer.features, hidden, **inward) if gated else None
        owner.up = make(layer.features, hidden, **inward)
        owner.down = make(hidden, layer.features, **outward)

    def experts(*features: int, **options: Any) -> Any:
        return grouped_linear(num_held_experts, *features, **options)

    # Rounded logits tie and flip choices, so the router works in float32, which is XLA's job.
    router_options = options(FEATURES, None) | {"dtype": jnp.float32, "quantize": None, "implementation": "xla"}
    layer.router = router(layer.features, layer.num_experts, **router_options)
    add_projections(layer, experts, layer.hidden_features, EXPERTS)
    layer.shared = (
        container(lambda owner: add_projections(owner, linear, layer.shared_features))
        if layer.shared_features
        else None
    )
    if layer.use_shared_gate:
        layer.shared_gate = router(layer.features, 1, **router_options | {"use_bias": False})


def apply_moe(
    layer: Any,
    x: jax.Array,
    selection_bias: jax.Array | None,
    axis_name: AxisName | None,
    expert_ids: jax.Array | None,
    mask: jax.Array | None,
    return_aux: bool,
) -> jax.Array | tuple[jax.Array, MoEAux]:
    if x.shape[-1:] != (layer.features,):
        raise ValueError(f"x has shape {x.shape}, but its last axis must be features ({layer.features}).")
    held, shards = _parameters(layer.up)[0].shape[0], jax.lax.axis_size(bound_axes(axis_name))
    if held * shards != layer.num_experts:
        raise ValueError(
            f"num_experts is {layer.num_experts}, but the parameters hold {held} experts on each of {shards} shards. "
            f"Split the first axis of gate, up and down over axis_name ({axis_name!r}) and nothing else."
        )
    choice: dict[str, Any] = _choice(layer) | {"bias": selection_bias, "expert_ids": expert_ids}
    annotation = annotation_of(layer, x)
    if mask is None and not return_aux and not annotation and (block := _as_block(layer, x, choice, axis_name)):
        return moe_block(**block)

    kept = None if mask is None else _token_mask(mask, x)

    def masked(array: jax.Array, fill: int = 0) -> jax.Array:
        return array if kept is None else jnp.where(kept, array, fill)

    x = masked(x)  # Padding may hold NaN, which would reach the gradients.
    logits = masked(layer.router(x))
    gates, ids = choose_experts(logits, layer.top_k, **choice)
    ids = masked(ids, -1)
    y = moe_in_place(
        annotation, **_moe_arguments(layer, x, _projections(layer), axis_name), expert_ids=ids, gates=gates
    )
    if layer.shared is not None:
        # As one expert that every token picks, it gets the fused activation and the same sharding rules.
        stacked = jax.tree.map(lambda parameter: parameter[None], _projections(layer.shared))
        gate = jax.nn.sigmoid(layer.shared_gate(x)) if layer.use_shared_gate else jnp.ones_like(gates[..., :1])
        only = masked(jnp.zeros_like(ids[..., :1]), -1)
        y += moe_in_place(annotation, **_moe_arguments(layer, x, stacked, None), expert_ids=only, gates=gate)
    if not return_aux:
        return y
    counted = masked(jnp.ones_like(logits[..., :1]))
    return y, MoEAux(*_load_statistics(_shares(logits, layer.score) * counted, counted, ids, axis_name), ids, logits)


def _as_block(layer: Any, x: jax.Array, choice: dict[str, Any], axis_name: AxisName | None) -> dict[str, Any] | None:
    """Returns the arguments of `moe_block`, or None if that would not compute this layer."""
    routers = [layer.router, *([layer.shared_gate] if layer.use_shared_gate else [])]
    # A user may have replaced a router. And "cutlass" would force the router's kernel, which has a size limit.
    if not all(isinstance(one, RouterLayer) for one in routers) or layer.implementation == "cutlass":
        return None
    block = _moe_arguments(layer, x, _projections(layer), axis_name)
    if block["x"].dtype != x.dtype:  # The router must see x before it is rounded.
        return None
    if layer.shared is not None:
        shared_x, block["shared"], biases = _promoted(layer, x, *_projections(layer.shared))
        if jax.tree.leaves(biases) or shared_x.dtype != x.dtype:
            return None
    if layer.use_shared_gate:
        block["shared_gate"] = in_floats(_parameters(layer.shared_gate)[0])[:, 0]
    kernel, bias = _parameters(layer.router)
    return block | {"router": Router(kernel, layer.top_k, logit_bias=bias, **choice)}


def _choice(layer: Any) -> dict[str, Any]:
    options = {name: getattr(layer, name) for name in ("score", "num_groups", "top_groups", "group_rank")}
    # "cutlass" is about the experts: a layer with more of them than the router's kernel takes must still run.
    implementation = "xla" if layer.implementation == "xla" else None
    return options | {
        "normalize": bool(layer.normalize_gates),
        "scale": layer.gate_scale,
        "implementation": implementation,
    }


def _moe_arguments(layer: Any, x: jax.Array, projections: Any, axis_name: AxisName | None) -> dict[str, Any]:
    x, (w_in, w_out), (bias_in, bias_out) = _promoted(layer, x, *projections)
    arguments = {"x": x, "w_in": w_in, "w_out": w_out, "bias_in": bias_in, "bias_out": bias_out, "axis_name": axis_name}
    options = {name: getattr(layer, name) for name in ("activation", "exchange", "capacity_factor")}
    return arguments | options | _kernel_options(layer)


def _token_mask(mask: Any, x: jax.Array) -> jax.Array:
    """Returns the mask as `[..., 1]`. Integers serve too, as in a tokenizer's attention mask."""
    mask = check.with_shape("mask", check.as_array("mask", mask), x.shape[:-1], "one for each token")
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(f"mask must hold bools, got {mask.dtype}: pass a comparison that is true for the real tokens.")
    return placed_like(mask.astype(bool), x[..., 0])[..., None]


def _shares(logits: jax.Array, score: str) -> jax.Array:
    """Returns each score as a share of their sum, as in DeepSeek-V3's loss. Their logarithms do not underflow."""
    if score == "sqrtsoftplus":  # Below -20, softplus is exp in float32.
        return jax.nn.softmax(jnp.where(logits < -20, logits, jnp.log(jax.nn.softplus(jnp.maximum(logits, -21)))) / 2)
    return jax.nn.softmax(logits if score == "softmax" else jax.nn.log_sigmoid(logits))


def _load_statistics(
    shares: jax.Array, counted: jax.Array, expert_ids: jax.Array, axis_name: AxisName | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the balance loss and the group sizes. `counted` is 1 for each token that counts."""
    num_experts = shares.shape[-1]
    group_sizes = jax.nn.one_hot(expert_ids, num_experts, dtype=jnp.int32).sum(range(expert_ids.ndim), dtype=jnp.int32)
    share_sums, tokens = shares.sum(range(shares.ndim - 1)), counted.sum()
    if axis_name is not None:
        group_sizes, share_sums, tokens = jax.lax.psum((group_sizes, share_sums, tokens), axis_name)
    counts = group_sizes.astype(jnp.float32)
    loss = num_experts * jnp.sum(counts / jnp.maximum(counts.sum(), 1) * share_sums / jnp.maximum(tokens, 1))
    return loss, group_sizes


def _is_gated(activation: ActivationLike, hidden: int) -> bool:
    function = as_activation(activation)
    if not callable(function):
        return function.gated
    return jax.eval_shape(function, jax.ShapeDtypeStruct((1, 2 * hidden), jnp.float32)).shape[-1] == hidden


def _projections(owner: Any) -> tuple[Any, Any]:
    """((w_in, w_out), (bias_in, bias_out)), in the forms that `moe` takes."""
    w_in, bias_in = _parameters(owner.up)
    if owner.gate is not None:
        w_gate, bias_gate = _parameters(owner.gate)
        w_in, bias_in = (w_gate, w_in), None if bias_in is None else (bias_gate, bias_in)
    w_out, bias_out = _parameters(owner.down)
    return (w_in, w_out), (bias_in, bias_out)


def _parameters(layer: Any) -> tuple[Any, Any]:
    if hasattr(layer, "_kernel_format"):
        check_format(layer)
    kernel, bias = (
        value.get_value() if isinstance(value, nnx.Variable) else value for value in (layer.kernel, layer.bias)
    )
    if hasattr(layer, "lora_scale"):
        a, b = layer.lora_a.get_value(), layer.lora_b.get_value()
        kernel = LowRank(kernel, a, b if layer.lora_scale == 1 else layer.lora_scale * b)
    return kernel, bias


def _promoted(layer: Any, x: jax.Array, kernels: Any, biases: Any, masters: bool = True) -> Any:
    """Casts the operands to the layer's dtype, by Flax's rules. Beside a quantized weight, `x` sets the default.

    Quantized weights stay as they are. So do float32 `masters`, which the products round themselves.
    """
    weights, tree = jax.tree.flatten(kernels, is_leaf=lambda leaf: isinstance(leaf, LowRank | Quantized))
    if any(isinstance(weight, LowRank) for weight in weights):  # Adapters have no say in the dtype.
        x, bases, biases = _promoted(layer, x, base_of(weights), biases, masters)
        pairs = zip(weights, bases, strict=True)
        adapted = [LowRank(w, own.a, own.b) if isinstance(own, LowRank) else w for own, w in pairs]
        return x, jax.tree.unflatten(tree, adapted), biases
    leaves, structure = jax.tree.flatten((x, kernels, biases), is_leaf=_is_quantized)
    floats = tuple(None if isinstance(leaf, Quantized) else leaf for leaf in leaves)
    quantized = any(leaf is None for leaf in floats)
    promoted = promote_dtype(floats, dtype=jnp.result_type(x) if quantized and layer.dtype is None else layer.dtype)
    x, cast_kernels, biases = jax.tree.unflatten(
        structure, [leaf if cast is None else cast for leaf, cast in zip(leaves, promoted, strict=True)]
    )

    def factor(kernel: Any, cast: Any) -> Any:
        return kernel if masters and not _is_quantized(kernel) and is_master_weight(x, kernel) else cast

    return x, jax.tree.map(factor, kernels, cast_kernels, is_leaf=_is_quantized), biases


def _is_quantized(leaf: Any) -> bool:
    return isinstance(leaf, Quantized)


def _kernel_options(layer: Any) -> dict[str, Any]:
    return {"quantize": layer.quantize, "implementation": layer.implementation}
