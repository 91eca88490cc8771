"""The exchange that sends each slot to its expert's shard alone, as a token with one choice."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._core import bind
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.rows import in_range, iota, take_rows
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.moe.move_rows import MoveOperands, MoveRows
from jax_cutlass._rules.moe.route import Routes
from jax_cutlass._rules.sharding.transport import RECEIVED, Layer, Transport, beyond

_LENGTHS = 4
"""A collective's size is static, so a further round has so many to choose from."""


class _Sorted(NamedTuple):
    """A shard's slots, sorted by peer, and then by the part of that peer's experts."""

    peer: Array
    routes: Routes
    firsts: Array
    """`[peers]`: each peer's first sorted row."""
    starts: Array
    ends: Array
    """`[peers, parts]`: the rows that miss the first round, counted from those."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AllToAll(Transport):
    """The first round takes `capacity` rows to each shard. Further ones take what the fullest pair has left."""

    def run(self, layer: Layer, tokens: Tokens, experts: Experts) -> Array:
        if not is_batch_invariant.value:
            return self._run(layer, tokens, experts)
        # A token's slots are summed after all the rounds, since its neighbours decide which round takes each.
        count, top_k = tokens.expert_ids.shape
        slots, move = iota(count * top_k), MoveRows(implementation=self.rounding.implementation)
        owners, slots = slots[:, None] // max(top_k, 1), slots.reshape(count, top_k)
        x = bind(move, MoveOperands(tokens.x, owners, slots))
        rows = self._run(layer, Tokens(x, tokens.expert_ids.ravel()[:, None], tokens.gates.ravel()[:, None]), experts)
        return bind(move, MoveOperands(rows, slots, owners))

    def _run(self, layer: Layer, tokens: Tokens, experts: Experts) -> Array:
        slots = self._sorted(tokens.expert_ids)

        def first(shared: Any, experts: Experts) -> Array:
            tokens, slots, *_ = shared
            pairs = self._pairs(slots, 0, slots.ends[:, -1], self.capacity)
            return self._round(layer, tokens, experts, *pairs, self._swap)

        def further(part: Array, i: Array, shared: Any, experts: Experts) -> Array:
            (tokens, slots, fullest), done = shared, i * self.further_capacity
            pairs = self._pairs(slots, slots.starts[:, part] + done, slots.ends[:, part], self.further_capacity)
            return self._round(layer, tokens, experts, *pairs, functools.partial(self._swap_some, fullest[part] - done))

        if self.capacity == tokens.expert_ids.size:
            return first((tokens, slots), experts)
        fullest = checkpoint_name(self._fullest(slots), "moe_routing")
        counts = self.rounds_for(fullest)
        return self.in_rounds(first, further, counts, (tokens, slots, fullest), experts)

    def further_rounds(self, expert_ids: Array) -> Array:
        return self.rounds_for(self._fullest(self._sorted(expert_ids)))

    def _fullest(self, slots: _Sorted) -> Array:
        """Returns, for each part, the most rows that any shard has left for any other after the first round."""
        return lax.pmax((slots.ends - slots.starts).max(0), self.token_axes)

    def _sorted(self, expert_ids: Array) -> _Sorted:
        peer, peers = self._peer_of(expert_ids), lax.axis_size(self.token_axes)
        part = expert_ids // max(self.held // self.parts, 1) % self.parts
        routes = self.sort(peer * self.parts + part, peers * self.parts)
        starts, ends = beyond(routes.group_sizes.reshape(peers, self.parts), self.capacity)
        return _Sorted(peer, routes, jnp.cumsum(ends[:, -1], dtype=jnp.int32) - ends[:, -1], starts, ends)

    def _peer_of(self, expert_ids: Array) -> Array:
        """Returns the place along `token_axes` of each expert's shard, or -1 if none of those shards holds it."""
        reachable = in_range(expert_ids, self.held * lax.axis_size(self.expert_axes))
        shard, peer, stride = expert_ids // max(self.held, 1), jnp.zeros_like(expert_ids), 1
        for axis in reversed(self.expert_axes):
            shard, place = jnp.divmod(shard, lax.axis_size(axis))
            if axis in self.token_axes:
                peer, stride = peer + place * stride, stride * lax.axis_size(axis)
            else:
                reachable &= place == lax.axis_index(axis)
        return jnp.where(reachable, peer, -1)

    def _pairs(self, slots: _Sorted, starts: Any, ends: Array, size: int) -> tuple[Array, Array]:
        """Returns each buffer row's slot and each slot's buffer row, or -1.

        Each peer is sent at most `size` of its rows, from `starts` up to `ends`.
        """
        peer, routes, lengths, starts = slots.peer, slots.routes, ends - starts, slots.firsts + starts

        def of_peer(values: Array) -> Array:
            return take_rows(values, peer.ravel()).reshape(peer.shape)

        sorted_rows = jnp.where(iota(size)[None] < lengths[:, None], starts[:, None] + iota(size)[None], -1)
        rank = routes.position - of_peer(starts)
        places = jnp.where(in_range(rank, size) & (rank < of_peer(lengths)), peer * size + rank, -1)
        return take_rows(routes.order, sorted_rows.ravel(), fill=-1), places

    def _round(
        self, layer: Layer, tokens: Tokens, experts: Experts, slots: Array, places: Array, swap: Callable[[Any], Any]
    ) -> Array:
        owners = jnp.where(slots < 0, -1, slots // max(places.shape[1], 1))[:, None]
        move = MoveRows(implementation=self.rounding.implementation)
        ids = take_rows(tokens.expert_ids.ravel() % max(experts.w_out.shape[0], 1), slots, fill=-1)[:, None]
        moved_gates = MoveOperands(tokens.gates.ravel()[:, None], slots[:, None], places.ravel()[:, None])
        ids, gates = self._swap((ids, bind(MoveRows(implementation="xla"), moved_gates)))
        x = self.send_rows(swap, bind(move, MoveOperands(tokens.x, owners, places)))
        results = layer(Tokens(x, checkpoint_name(ids, RECEIVED), checkpoint_name(gates, RECEIVED)), experts)
        return bind(move, MoveOperands(swap(results), places, owners))

    def _swap(self, rows: Any, length: int | None = None) -> Any:
        """Sends each peer its rows, or only the first `length` of them. The others arrive as zeros."""
        peers = lax.axis_size(self.token_axes)

        def swap(array: Array) -> Array:
            if not array.size:  # Under vmap, JAX gives an empty all-to-all the wrong shape.
                return array
            by_peer = array.reshape(peers, len(array) // peers, array.shape[1])
            swapped = lax.all_to_all(by_peer[:, :length], self.token_axes, 0, 0)
            return jnp.pad(swapped, [(0, 0), (0, by_peer.shape[1] - swapped.shape[1]), (0, 0)]).reshape(array.shape)

        return jax.tree.map(swap, rows)

    def _swap_some(self, count: Array, rows: Any) -> Any:
        """Sends each peer at least its first `count` rows, a number on which all the peers agree."""
        lengths = sorted({ceil_div(self.further_capacity * (i + 1), _LENGTHS) for i in range(_LENGTHS)})
        branches = [functools.partial(self._swap, length=length) for length in lengths]
        return lax.switch(sum((count > length).astype(jnp.int32) for length in lengths[:-1]), branches, rows)
