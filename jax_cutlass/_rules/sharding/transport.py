"""What the two exchanges share: sending tokens, and running the rounds that a fixed buffer makes necessary."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._core import bind, vary_together
from jax_cutlass._core.derivative import with_derivative_of
from jax_cutlass._core.rounds import sum_over_rounds
from jax_cutlass._core.sharding import MeshAxes
from jax_cutlass._formats import format_of
from jax_cutlass._formats.format import WIDE_FLOAT
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, BLOCK, E4M3
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.moe.route import Route, RouteOperands, Routes
from jax_cutlass._rules.products.float16 import read_from, rounded
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.products.quantize import Quantize, QuantizeOperands
from jax_cutlass._rules.sharding.fsdp import Rounding

Layer = Callable[..., Array]
"""It takes `Tokens`, `Experts` and, optionally, a bound on the number of slots that name an expert."""

RECEIVED = "moe_received"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transport(abc.ABC):
    """One way of taking flat tokens to the experts along `token_axes`, which are some of `expert_axes`."""

    token_axes: MeshAxes
    expert_axes: MeshAxes
    held: int
    """The number of experts on each shard."""
    capacity: int
    """The rows of the first round's buffer."""
    parts: int
    """A further round works on one of so many runs of a shard's experts."""
    rounding: Rounding
    in_fp8: bool

    @property
    def further_capacity(self) -> int:
        """A further round also holds a term of each gradient. With half the rows, it needs little more memory."""
        return -(-self.capacity // 2)

    def rounds_for(self, rows: Array) -> Array:
        return -(-rows // self.further_capacity)

    @abc.abstractmethod
    def run(self, layer: Layer, tokens: Tokens, experts: Experts) -> Array:
        """Returns what the experts add to this shard's tokens."""

    @abc.abstractmethod
    def further_rounds(self, expert_ids: Array) -> Array:
        """Returns how many rounds follow the first on this shard, for each part."""

    def sort(self, keys: Array, num_keys: int) -> Routes:
        routes = bind(Route(implementation=self.rounding.implementation, num_experts=num_keys), RouteOperands(keys))
        return Routes._make(checkpoint_name(array, "moe_routing") for array in routes)

    def send_rows(self, send: Callable[[Any], Any], x: Array) -> Array:
        """Returns `send(x)`, where `send` moves the rows of a pytree's arrays. Gradients always travel in 16 bits."""
        if not self.in_fp8:
            return checkpoint_name(send(x), RECEIVED)
        op = Quantize(implementation=self.rounding.implementation, block=ACTIVATION_BLOCK, contract_axes=(-1,))
        values, scales = bind(op, QuantizeOperands(lax.stop_gradient(x)))[0].to_parts()
        values, scales = (checkpoint_name(part, RECEIVED) for part in send((values.view(jnp.uint8), scales)))
        # A block's largest value comes back exactly, so the layer's own quantizing finds these values and scales again.
        rows = values.view(E4M3).astype(jnp.float32) * scales.repeat(BLOCK, 1)[:, : x.shape[1]]
        return with_derivative_of(rows.astype(x.dtype), send(x))

    def in_rounds(
        self, first: Callable[..., Array], further: Callable[..., Array], counts: Array, shared: Any, experts: Experts
    ) -> Array:
        """Returns the sum of `first(shared, experts)` and of each `further(part, i, shared, that part's experts)`."""
        # The biases are small, so their gradients can afford float32 through the rounds and between devices.
        biases = {"bias_in": experts.bias_in, "bias_out": experts.bias_out}
        experts = experts._replace(**jax.tree.map(lambda bias: bias.astype(accumulator(bias.dtype)), biases))
        # Cast here, a replicated weight's gradient is summed once and not in each round.
        shared, experts = vary_together((shared, experts))
        weights, narrow = (experts.w_in, experts.w_out), None
        is_wide = any(format_of(w) == WIDE_FLOAT for w in weights)
        if is_wide and self.rounding.element.itemsize == 2 and not self.rounding.quantize:
            narrow = lax.stop_gradient(rounded(weights, self.rounding.element))

        def on_part(part: Array, i: Array, shared: Any, weights: Any) -> Array:
            experts, narrow = weights
            if narrow is not None:  # If the loop read the float32 copies, XLA would make them though no round runs.
                w_in, w_out = read_from(narrow, (experts.w_in, experts.w_out))
                experts = experts._replace(w_in=w_in, w_out=w_out)
            return further(part, i, shared, experts)

        counts = checkpoint_name(counts, "moe_routing")
        return sum_over_rounds(lambda shared, cut: first(shared, cut[0]), on_part, counts, shared, (experts, narrow))


def local_ids(expert_ids: Array, held: int, expert_axes: MeshAxes) -> Array:
    """The slots of other shards' experts get ids that name no expert, and so cost no products."""
    # An id that wraps around here lands near the int32 maximum, and so stays invalid.
    return expert_ids - lax.axis_index(expert_axes) * held


def beyond(sizes: Array, capacity: int) -> tuple[Array, Array]:
    """Returns where the rows that miss the first round start and end, for runs of these `sizes` along the last axis."""
    ends = jnp.cumsum(sizes, -1, dtype=jnp.int32)
    return jnp.clip(capacity, ends - sizes, ends), ends
