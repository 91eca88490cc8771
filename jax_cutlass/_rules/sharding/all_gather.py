"""The exchange that sends each token once to each shard, so that its traffic does not depend on the routing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._core.collectives import all_gather, psum_scatter
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.sharding.transport import RECEIVED, Layer, Transport, beyond, local_ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class AllGather(Transport):
    """A shard works on `capacity` of its own slots in a round. Further rounds send nothing."""

    def run(self, layer: Layer, tokens: Tokens, experts: Experts) -> Array:
        ids, gates = (checkpoint_name(array, RECEIVED) for array in self._gather(tokens[1:]))
        gathered = Tokens(self.send_rows(self._gather, tokens.x), local_ids(ids, self.held, self.expert_axes), gates)
        y = layer(gathered, experts) if self.capacity == ids.size else self.in_buffers(layer, gathered, experts)
        return psum_scatter(y.reshape(jax.lax.axis_size(self.token_axes), *tokens.x.shape), self.token_axes, 0)[0]

    def further_rounds(self, expert_ids: Array) -> Array:
        _, starts, ends = self._overflow(local_ids(self._gather(expert_ids), self.held, self.expert_axes))
        return self.rounds_for(ends - starts)

    def _gather(self, rows: Any) -> Any:
        return jax.tree.map(lambda array: jax.lax.collapse(all_gather(array[None], self.token_axes, 0), 0, 2), rows)

    def _overflow(self, ids: Array) -> tuple[Array, Array, Array]:
        """Returns each slot's rank among this shard's, and the ranks at which each part's overflow starts and ends."""
        routes = self.sort(ids // (self.held // self.parts), self.parts)
        return routes.position, *beyond(routes.group_sizes, self.capacity)

    def in_buffers(self, layer: Layer, tokens: Tokens, experts: Experts) -> Array:
        """Returns what this shard's experts add to the gathered tokens, whose ids are local."""
        ranks, starts, ends = self._overflow(tokens.expert_ids)

        def on_slots(taken: Array, tokens: Tokens, experts: Experts, rows: int, first_expert: Any = 0) -> Array:
            ids = jnp.where(taken, tokens.expert_ids - first_expert, -1)
            return layer(tokens._replace(expert_ids=ids), experts, rows)

        def first(shared: Any, experts: Experts) -> Array:
            tokens, ranks, _ = shared
            return on_slots(ranks < self.capacity, tokens, experts, self.capacity)

        def further(part: Array, i: Array, shared: Any, experts: Experts) -> Array:
            tokens, ranks, starts = shared  # The slots of other parts name no expert here.
            taken = (ranks - starts[part]) // self.further_capacity == i
            return on_slots(taken, tokens, experts, self.further_capacity, part * (self.held // self.parts))

        return self.in_rounds(first, further, self.rounds_for(ends - starts), (tokens, ranks, starts), experts)
