"""What the layers hold and compute. The NNX and Linen classes only declare arguments and create parameters.

Both kinds of module expose their options, parameters and sublayers as attributes, which is all that `layer` means here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_cutlass import choose_experts, dot_general, grouped_matmul, matmul, moe
from jax_cutlass._activations import ActivationLike, as_activation
from jax_cutlass._api.factors import is_master_weight
from jax_cutlass._api.router_logits import router_logits
from jax_cutlass._formats import Quantized
from jax_cutlass._rules.sharding.moe import AxisName, bound_axes
from jax_cutlass.flax._initializers import EXPERTS, FEATURES, HIDDEN, Initializer, per_matrix, with_axes
from jax_cutlass.flax._kernel_format import check_format


class MoEAux(NamedTuple):
    """What `MoE` returns beside its output. With `axis_name`, both fields cover the tokens of all shards."""

    balance_loss: jax.Array
    """A float32 scalar, num_experts * sum(share of slots * mean router probability), which is 1 for an even load."""
    group_sizes: jax.Array
    """How many slots each expert got, as int32 [num_experts]."""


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
    """Sets `router`, `gate`, `up`, `down` and `shared`. Checkpoints store these names, so they never change."""
    if not 1 <= layer.top_k <= layer.num_experts:
        raise ValueError(f"top_k is {layer.top_k}, but must be from 1 to num_experts ({layer.num_experts}).")
    if layer.shared_features < 0:
        raise ValueError(f"shared_features is {layer.shared_features}, but must be a width, or 0 for no shared expert.")
    # Bad options of the router are refused now, not at the first call.
    jax.eval_shape(lambda: _choose(layer, jnp.zeros((1, layer.num_experts), jnp.float32), None))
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


def apply_moe(
    layer: Any, x: jax.Array, selection_bias: jax.Array | None, axis_name: AxisName | None, return_aux: bool
) -> jax.Array | tuple[jax.Array, MoEAux]:
    if x.shape[-1:] != (layer.features,):
        raise ValueError(f"x has shape {x.shape}, but its last axis must be features ({layer.features}).")
    held, shards = _parameters(layer.up)[0].shape[0], jax.lax.axis_size(bound_axes(axis_name))
    if held * shards != layer.num_experts:
        raise ValueError(
            f"num_experts is {layer.num_experts}, but the parameters hold {held} experts on each of {shards} shards. "
            f"Split the first axis of gate, up and down over axis_name ({axis_name!r}) and nothing else."
        )

    logits = layer.router(x)
    gates, expert_ids = _choose(layer, logits, selection_bias)
    y = _apply_experts(layer, x, _projections(layer), expert_ids, gates, axis_name)
    if layer.shared is not None:
        # As one expert that every token picks, it gets the fused activation and the same sharding rules.
        stacked = jax.tree.map(lambda parameter: parameter[None], _projections(layer.shared))
        y += _apply_experts(layer, x, stacked, jnp.zeros_like(expert_ids[..., :1]), jnp.ones_like(gates[..., :1]), None)
    if not return_aux:
        return y
    # Sigmoid scores are shares of their sum here, as in DeepSeek-V3's loss.
    probabilities = jax.nn.softmax(logits if layer.score == "softmax" else jax.nn.log_sigmoid(logits))
    return y, _load_statistics(probabilities, expert_ids, axis_name)


def _choose(layer: Any, logits: jax.Array, selection_bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    return choose_experts(
        logits,
        layer.top_k,
        score=layer.score,
        bias=selection_bias,
        num_groups=layer.num_groups,
        top_groups=layer.top_groups,
        normalize=bool(layer.normalize_gates),
        scale=layer.gate_scale,
        # "cutlass" is about the experts: a layer with more of them than the router's kernel takes must still run.
        implementation="xla" if layer.implementation == "xla" else None,
    )


def _apply_experts(
    layer: Any, x: jax.Array, projections: Any, expert_ids: jax.Array, gates: jax.Array, axis_name: AxisName | None
) -> jax.Array:
    kernels, biases = projections
    x, (w_in, w_out), (bias_in, bias_out) = _promoted(layer, x, kernels, biases)
    options = {"activation": layer.activation, "axis_name": axis_name, **_kernel_options(layer)}
    options |= {"exchange": layer.exchange, "capacity_factor": layer.capacity_factor}
    return moe(x, w_in, w_out, expert_ids, gates, bias_in=bias_in, bias_out=bias_out, **options)


def _load_statistics(probabilities: jax.Array, expert_ids: jax.Array, axis_name: AxisName | None) -> MoEAux:
    num_experts, top_k = probabilities.shape[-1], expert_ids.shape[-1]
    group_sizes = jax.nn.one_hot(expert_ids, num_experts, dtype=jnp.int32).sum(range(expert_ids.ndim), dtype=jnp.int32)
    probability_sums = probabilities.sum(range(probabilities.ndim - 1))
    if axis_name is not None:
        group_sizes, probability_sums = jax.lax.psum((group_sizes, probability_sums), axis_name)
    counts = group_sizes.astype(jnp.float32)
    slots = jnp.maximum(counts.sum(), 1)
    return MoEAux(num_experts * jnp.sum(counts / slots * probability_sums / (slots / top_k)), group_sizes)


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
    return kernel, bias


def _promoted(layer: Any, x: jax.Array, kernels: Any, biases: Any, masters: bool = True) -> Any:
    """Casts the operands to the layer's dtype, by Flax's rules. Beside a quantized weight, `x` sets the default.

    Quantized weights stay as they are. So do float32 `masters`, which the products round themselves.
    """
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
