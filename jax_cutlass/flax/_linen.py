"""The Linen layers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from jax_cutlass._activations import ActivationLike
from jax_cutlass._core import Implementation
from jax_cutlass._formats import Quantized
from jax_cutlass._rules.sharding.exchange import ExchangeName
from jax_cutlass._rules.sharding.moe import AxisName, bound_axes
from jax_cutlass.flax import _layers
from jax_cutlass.flax._initializers import DEFAULT_BIAS_INIT, DEFAULT_KERNEL_INIT, Initializer, per_matrix


class _Layer(linen.Module):
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = DEFAULT_KERNEL_INIT
    bias_init: Initializer = DEFAULT_BIAS_INIT
    quantize: str | None = None
    implementation: Implementation = None

    @linen.nowrap
    def _add_parameters(self, shape: tuple[int, ...], kernel_init: Initializer) -> None:
        given = linen.meta.unbox(self.get_variable("params", "kernel"))
        if not isinstance(given, Quantized):
            self.kernel = self.param("kernel", kernel_init, shape, self.param_dtype)
        elif given.shape == shape:  # Linen's own check would compare its leaves with the float shape.
            self.kernel = given
        else:
            raise ValueError(f"kernel has shape {given.shape}, but the layer {'/'.join(self.path)!r} needs {shape}.")
        bias_shape = (*shape[:-2], shape[-1])
        self.bias = self.param("bias", self.bias_init, bias_shape, self.param_dtype) if self.use_bias else None


class Linear(_Layer):
    """The Linen twin of `jax_cutlass.flax.Linear`. Its parameters are those of `linen.Dense`."""

    in_features: int
    out_features: int

    def setup(self) -> None:
        self._add_parameters((self.in_features, self.out_features), self.kernel_init)

    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        """[..., in_features] to [..., out_features]."""
        return _layers.apply_linear(self, x, out_sharding)


class _Router(Linear, _layers.RouterLayer):
    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _layers.apply_router(self, x, out_sharding)


class GroupedLinear(_Layer):
    """The Linen twin of `jax_cutlass.flax.GroupedLinear`."""

    num_groups: int
    in_features: int
    out_features: int

    def setup(self) -> None:
        self._add_parameters((self.num_groups, self.in_features, self.out_features), per_matrix(self.kernel_init))

    def __call__(self, x: jax.Array, group_sizes: jax.Array, **options: Any) -> jax.Array:
        """[rows, in_features] to [rows, out_features]. `options` are `grouped_matmul`'s, such as `gather`."""
        return _layers.apply_grouped_linear(self, x, group_sizes, options)


class _SharedExpert(linen.Module):
    add_sublayers: Callable[[linen.Module], None]

    def setup(self) -> None:
        self.add_sublayers(self)


class MoE(_Layer):
    """The Linen twin of `jax_cutlass.flax.MoE`. `init` ignores `axis_name` and makes every expert.

    `selection_bias` is in the collection `batch_stats`.
    """

    features: int
    hidden_features: int
    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    activation: ActivationLike = "swiglu"
    normalize_gates: bool = True
    score: str = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    group_rank: str = "top2"
    gate_scale: float = 1.0
    use_selection_bias: bool = False
    shared_features: int = 0
    use_shared_gate: bool = False
    axis_name: AxisName | None = None
    exchange: ExchangeName = None
    capacity_factor: float = 1.25
    use_bias: bool = False

    def setup(self) -> None:
        # Linen checks each parameter against its declared shape, which inside shard_map must be the local one.
        shards = jax.lax.axis_size(bound_axes(self._active_axis_name()))
        _layers.add_moe_sublayers(
            self,
            router=_Router,
            linear=Linear,
            grouped_linear=GroupedLinear,
            container=_SharedExpert,
            num_held_experts=self.num_experts // shards,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
        )
        if self.use_selection_bias:
            self.selection_bias = self.variable(
                "batch_stats", "selection_bias", jnp.zeros, self.num_experts, jnp.float32
            )

    def __call__(
        self,
        x: jax.Array,
        *,
        expert_ids: jax.Array | None = None,
        mask: jax.Array | None = None,
        return_aux: bool = False,
    ) -> Any:
        """Maps [..., features] to the same shape. The options are those of the NNX twin."""
        selection_bias = self.selection_bias.value if self.use_selection_bias else None
        return _layers.apply_moe(self, x, selection_bias, self._active_axis_name(), expert_ids, mask, return_aux)

    @linen.nowrap
    def _active_axis_name(self) -> AxisName | None:
        return None if self.is_initializing() else self.axis_name
