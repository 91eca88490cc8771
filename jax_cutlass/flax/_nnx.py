"""The NNX layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_cutlass._activations import ActivationLike
from jax_cutlass._core import Implementation
from jax_cutlass._rules.sharding.exchange import ExchangeName
from jax_cutlass._rules.sharding.moe import AxisName
from jax_cutlass.flax import _layers
from jax_cutlass.flax._initializers import DEFAULT_BIAS_INIT, DEFAULT_KERNEL_INIT, Initializer, per_matrix
from jax_cutlass.flax._kernel_format import KernelFormat, format_of


class _Layer(nnx.Module):
    _kernel_format: KernelFormat | None = None

    def __init__(
        self,
        use_bias: bool,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        quantize: str | None,
        implementation: Implementation,
    ) -> None:
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.quantize = quantize
        self.implementation = implementation

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "kernel":
            self._kernel_format = format_of(self.kernel)

    def _add_parameters(
        self, shape: tuple[int, ...], kernel_init: Initializer, bias_init: Initializer, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, self.param_dtype))
        self.bias = nnx.data(None)
        if self.use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), (*shape[:-2], shape[-1]), self.param_dtype))


class Linear(_Layer):
    """`nnx.Linear` on `matmul`, with the same parameters: `kernel` [in, out] and `bias` [out]."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        bias_init: Initializer = DEFAULT_BIAS_INIT,
        quantize: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(use_bias, dtype, param_dtype, quantize, implementation)
        self.in_features = in_features
        self.out_features = out_features
        self._add_parameters((in_features, out_features), kernel_init, bias_init, rngs)

    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        """[..., in_features] to [..., out_features]."""
        return _layers.apply_linear(self, x, out_sharding)


class ConvertedLinear(Linear):
    """What `quantize_model` makes of an `nnx.Linear` that has either of these settings."""

    precision: jax.lax.PrecisionLike = None
    preferred_element_type: DTypeLike | None = None

    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _layers.apply_converted_linear(self, x, out_sharding)


class _Router(Linear, _layers.RouterLayer):
    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _layers.apply_router(self, x, out_sharding)


class GroupedLinear(_Layer):
    """A linear map per group, on `grouped_matmul`: `kernel` [groups, in, out] and `bias` [groups, out].

    `kernel_init` draws each group's matrix on its own.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        bias_init: Initializer = DEFAULT_BIAS_INIT,
        quantize: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(use_bias, dtype, param_dtype, quantize, implementation)
        self.num_groups = num_groups
        self.in_features = in_features
        self.out_features = out_features
        self._add_parameters((num_groups, in_features, out_features), per_matrix(kernel_init), bias_init, rngs)

    def __call__(self, x: jax.Array, group_sizes: jax.Array, **options: Any) -> jax.Array:
        """[rows, in_features] to [rows, out_features]. `options` are `grouped_matmul`'s, such as `gather`."""
        return _layers.apply_grouped_linear(self, x, group_sizes, options)


class _SharedExpert(nnx.Module):
    def __init__(self, add_sublayers: Callable[[nnx.Module], None]) -> None:
        add_sublayers(self)


class MoE(_Layer):
    """A dropless mixture of experts: a `Router` and its experts, on `moe_block`.

    The sublayers are `router`, `gate` (for gated activations), `up`, `down` and `shared`, an expert of width
    `shared_features` that every token passes through. `use_shared_gate` weighs that by the sigmoid of one more
    sublayer, `shared_gate`. A callable `activation` is gated if it halves its input's width. `score`, `num_groups`,
    `top_groups`, `group_rank`, `normalize_gates` and `gate_scale` go to `choose_experts`. `use_selection_bias` adds its
    `bias`, as the `nnx.BatchStat` `selection_bias`, which starts at 0. With `axis_name`, call the layer inside
    `shard_map` with the tokens and the experts split over that axis. `exchange` and `capacity_factor` are `moe`'s.
    Sharding annotations on the initialisers name three axes: (num_experts, features, hidden_features).
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationLike = "swiglu",
        normalize_gates: bool = True,
        score: str = "softmax",
        num_groups: int = 1,
        top_groups: int = 1,
        group_rank: str = "top2",
        gate_scale: float = 1.0,
        use_selection_bias: bool = False,
        shared_features: int = 0,
        use_shared_gate: bool = False,
        axis_name: AxisName | None = None,
        exchange: ExchangeName = None,
        capacity_factor: float = 1.25,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        bias_init: Initializer = DEFAULT_BIAS_INIT,
        quantize: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(use_bias, dtype, param_dtype, quantize, implementation)
        self.features = features
        self.hidden_features = hidden_features
        self.num_experts = num_experts
        self.top_k = top_k
        self.activation = activation
        self.normalize_gates = normalize_gates
        self.score = score
        self.num_groups = num_groups
        self.top_groups = top_groups
        self.group_rank = group_rank
        self.gate_scale = gate_scale
        self.use_selection_bias = use_selection_bias
        if use_selection_bias:
            self.selection_bias = nnx.BatchStat(jnp.zeros(num_experts, jnp.float32))
        self.shared_features = shared_features
        self.use_shared_gate = use_shared_gate
        self.axis_name = axis_name
        self.exchange = exchange
        self.capacity_factor = capacity_factor
        _layers.add_moe_sublayers(
            self,
            router=functools.partial(_Router, rngs=rngs),
            linear=functools.partial(Linear, rngs=rngs),
            grouped_linear=functools.partial(GroupedLinear, rngs=rngs),
            container=_SharedExpert,
            num_held_experts=num_experts,
            kernel_init=kernel_init,
            bias_init=bias_init,
        )

    def __call__(
        self,
        x: jax.Array,
        *,
        expert_ids: jax.Array | None = None,
        mask: jax.Array | None = None,
        return_aux: bool = False,
    ) -> Any:
        """Maps [..., features] to the same shape.

        Args:
            x: The tokens.
            expert_ids: [..., top_k]. These experts run instead of the router's choice, with the router's gates.
            mask: [...]. A token for which it is false gives 0, and counts in no statistic.
            return_aux: Also returns a record of `balance_loss`, `group_sizes`, `expert_ids` and `logits`.
        """
        selection_bias = self.selection_bias.get_value() if self.use_selection_bias else None
        return _layers.apply_moe(self, x, selection_bias, self.axis_name, expert_ids, mask, return_aux)
