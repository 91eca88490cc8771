"""Takes sharded tokens to sharded experts and brings the results home, on manual mesh axes."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._core import Implementation, bind, vary_together
from jax_cutlass._core.annotation import Annotation, AnnotationOperands
from jax_cutlass._core.collectives import all_gather, psum_scatter
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.rounds import sum_over_rounds
from jax_cutlass._core.rows import in_range, iota, take_rows
from jax_cutlass._core.sharding import MeshAxes
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.moe.move_rows import MoveOperands, MoveRows
from jax_cutlass._rules.moe.route import Route, RouteOperands, Routes
from jax_cutlass._rules.products.float16 import read_from, unwidened
from jax_cutlass._rules.products.portable import accumulator

Layer = Callable[[Tokens, Experts], Array]
ExchangeName = Literal["all_gather", "all_to_all"] | None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """`moe`'s options for the exchange."""

    name: ExchangeName
    capacity_factor: float
    implementation: Implementation
    widened: bool = False
    """Whether the float32 weights are copies of float16 ones."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None) or self.name not in ("all_gather", "all_to_all", None):
            raise ValueError(f'exchange must be "all_gather", "all_to_all" or None, got {self.name!r}.')
        factor = self.capacity_factor
        if isinstance(factor, bool) or not isinstance(factor, numbers.Real):
            raise TypeError(
                f"capacity_factor must be a Python number, got {factor!r}. Under jax.jit, make it a static argument."
            )
        if not 0 < factor < math.inf:
            raise ValueError(f"capacity_factor must be positive and finite, got {factor}. No value drops a token.")

    def run(self, layer: Layer, tokens: Tokens, experts: Experts, token_axes: MeshAxes, expert_axes: MeshAxes) -> Array:
        """Returns what the experts along `token_axes`, which are some of `expert_axes`, add to this shard's tokens."""
        if not token_axes:
            return _on_own_experts(layer, tokens, experts, expert_axes)
        shape = tokens.x.shape
        tokens = Tokens._make(array.reshape(math.prod(shape[:-1]), array.shape[-1]) for array in tokens)
        plan = self._plan(tokens, lax.axis_size(token_axes), lax.axis_size(expert_axes))
        tokens = tokens._replace(expert_ids=bind(plan, AnnotationOperands(tokens.expert_ids)))
        if plan.capacity is None:
            return _by_all_gather(layer, tokens, experts, token_axes, expert_axes).reshape(shape)
        exchange = _AllToAll(layer, token_axes, expert_axes, plan.capacity, self.implementation, self.widened)
        return (exchange.run_by_slots if plan.batch_invariant else exchange.run)(tokens, experts).reshape(shape)

    def _plan(self, tokens: Tokens, peers: int, expert_shards: int) -> "_Plan":
        (count, h), top_k = tokens.x.shape, tokens.expert_ids.shape[1]
        factor = Fraction(str(float(self.capacity_factor)))  # As it was written: 1.1 * 10 is 11.
        capacity = min(math.ceil(factor * count * top_k / expert_shards), count * top_k)

        # A row goes out and comes back. Its ids and gates only go out. XLA may send a `widened` row out in float16.
        row, slot = 2 * h * tokens.x.dtype.itemsize, 4 + tokens.gates.dtype.itemsize
        sent = {"all_gather": count * (row + top_k * slot), "all_to_all": capacity * (row + slot)}
        if self.name is not None:
            name, reason = self.name, "requested"
        elif is_batch_invariant.value:
            name = "all_to_all" if factor * top_k < expert_shards else "all_gather"
            reason = "batch-invariant, so chosen by the rows that each token sends"
        else:
            name = "all_to_all" if sent["all_to_all"] < sent["all_gather"] else "all_gather"
            reason = "the other moves no fewer bytes"
        return _Plan(
            capacity=capacity if name == "all_to_all" else None,
            peers=peers,
            bytes_sent=(peers - 1) * sent[name],
            reason=reason,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan(Annotation):
    """Which exchange runs. It rides on the ids, for `explain` to find."""

    name = "exchange"

    capacity: int | None
    """The rows that one shard sends another in a round, or None for an all-gather."""
    peers: int
    bytes_sent: int
    reason: str

    def row(self) -> tuple[str, str]:
        sent = f"sends {self.elements * self.bytes_sent} bytes forward"
        if self.capacity is None:
            op = f"all_gather among {self.peers} shards, {sent}"
        else:
            op = f"all_to_all of {self.capacity} rows to each of {self.peers} shards, {sent} in a round"
        return op, self.reason


def _on_own_experts(layer: Layer, tokens: Tokens, experts: Experts, expert_axes: MeshAxes) -> Array:
    """The slots of other shards' experts get ids that name no expert, and so cost no products."""
    # An id that wraps around here lands near the int32 maximum, and so stays invalid.
    local_ids = tokens.expert_ids - lax.axis_index(expert_axes) * experts.w_out.shape[0]
    return layer(tokens._replace(expert_ids=local_ids), experts)


def _by_all_gather(
    layer: Layer, tokens: Tokens, experts: Experts, token_axes: MeshAxes, expert_axes: MeshAxes
) -> Array:
    """Sends each token once to each shard, so that neither its time nor its buffers depend on the routing."""
    tokens = Tokens._make(all_gather(array[None], token_axes, 0) for array in tokens)
    return psum_scatter(_on_own_experts(layer, tokens, experts, expert_axes), token_axes, 0)[0]


@dataclasses.dataclass(frozen=True)
class _AllToAll:
    """Sends each slot to its expert's shard, as a token with one choice. A round takes `capacity` to each shard."""

    layer: Layer
    token_axes: MeshAxes
    expert_axes: MeshAxes
    capacity: int
    implementation: Implementation
    widened: bool

    def run(self, tokens: Tokens, experts: Experts) -> Array:
        held = experts.w_out.shape[0]
        peer = self._peer_of(tokens.expert_ids, held)
        route = Route(implementation=self.implementation, num_experts=lax.axis_size(self.token_axes))
        routes = Routes._make(checkpoint_name(array, "moe_routing") for array in bind(route, RouteOperands(peer)))
        tokens = tokens._replace(expert_ids=tokens.expert_ids % max(held, 1))
        # The biases are small, so their gradients can afford float32 through the rounds and between devices.
        biases = {"bias_in": experts.bias_in, "bias_out": experts.bias_out}
        experts = experts._replace(**jax.tree.map(lambda bias: bias.astype(accumulator(bias.dtype)), biases))
        # Cast here, a replicated weight's gradient is summed once and not in each round.
        operands = vary_together((tokens, experts, peer, routes))
        if self.capacity == peer.size:
            return self._round(0, *operands)

        fullest = lax.pmax(routes.group_sizes.max(), self.token_axes)
        further = checkpoint_name((fullest - 1) // self.capacity, "moe_routing")
        weights = operands[1].w_in, operands[1].w_out
        narrow = lax.stop_gradient(unwidened(weights)) if self.widened else None

        def further_round(i: Array, operands: Any) -> Array:
            (tokens, experts, *routing), narrow = operands
            if narrow is not None:  # If the loop read the float32 copies, XLA would make them though no round runs.
                w_in, w_out = read_from(narrow, (experts.w_in, experts.w_out))
                experts = experts._replace(w_in=w_in, w_out=w_out)
            return self._round(i + 1, tokens, experts, *routing)

        rest, (operands, _) = sum_over_rounds(further_round, further, (operands, narrow))
        return self._round(0, *operands) + rest

    def run_by_slots(self, tokens: Tokens, experts: Experts) -> Array:
        """Sums a token's slots after all the rounds, since its neighbours decide which round takes each."""
        count, top_k = tokens.expert_ids.shape
        slots, move = iota(count * top_k), MoveRows(implementation=self.implementation)
        owners, slots = slots[:, None] // max(top_k, 1), slots.reshape(count, top_k)
        x = bind(move, MoveOperands(tokens.x, owners, slots))
        rows = self.run(Tokens(x, tokens.expert_ids.ravel()[:, None], tokens.gates.ravel()[:, None]), experts)
        return bind(move, MoveOperands(rows, slots, owners))

    def _peer_of(self, expert_ids: Array, held: int) -> Array:
        """Returns the place along `token_axes` of each expert's shard, or -1 if none of those shards holds it."""
        reachable = in_range(expert_ids, held * lax.axis_size(self.expert_axes))
        shard, peer, stride = expert_ids // max(held, 1), jnp.zeros_like(expert_ids), 1
        for axis in reversed(self.expert_axes):
            shard, place = jnp.divmod(shard, lax.axis_size(axis))
            if axis in self.token_axes:
                peer, stride = peer + place * stride, stride * lax.axis_size(axis)
            else:
                reachable &= place == lax.axis_index(axis)
        return jnp.where(reachable, peer, -1)

    def _round(self, number: Any, tokens: Tokens, experts: Experts, peer: Array, routes: Routes) -> Array:
        slots, places = self._pairs(number * self.capacity, peer, routes)
        owners = jnp.where(slots < 0, -1, slots // max(peer.shape[1], 1))[:, None]
        move = MoveRows(implementation=self.implementation)
        gates = MoveOperands(tokens.gates.ravel()[:, None], slots[:, None], places.ravel()[:, None])
        sent = Tokens(
            x=bind(move, MoveOperands(tokens.x, owners, places)),
            expert_ids=take_rows(tokens.expert_ids.ravel(), slots, fill=-1)[:, None],
            gates=bind(MoveRows(implementation="xla"), gates),
        )
        results = self.layer(Tokens._make(map(self._swap, sent)), experts)
        return bind(move, MoveOperands(self._swap(results), places, owners))

    def _pairs(self, first: Any, peer: Array, routes: Routes) -> tuple[Array, Array]:
        """Returns each buffer row's slot and each slot's buffer row, or -1.

        Each peer is sent its slots from `first` on.
        """
        sizes = routes.group_sizes
        starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
        ranks = first + iota(self.capacity)[None]
        sorted_rows = jnp.where(ranks < sizes[:, None], starts[:, None] + ranks, -1)
        rank = routes.position - take_rows(starts, peer.ravel()).reshape(peer.shape) - first
        places = jnp.where((peer >= 0) & in_range(rank, self.capacity), peer * self.capacity + rank, -1)
        return take_rows(routes.order, sorted_rows.ravel(), fill=-1), places

    def _swap(self, rows: Array) -> Array:
        by_peer = rows.reshape(lax.axis_size(self.token_axes), self.capacity, rows.shape[1])
        return lax.all_to_all(by_peer, self.token_axes, 0, 0).reshape(rows.shape)
