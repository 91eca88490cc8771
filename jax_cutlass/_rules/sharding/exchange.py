"""Chooses and sizes the exchange, which takes sharded tokens to sharded experts on manual mesh axes."""

import dataclasses
import math
import numbers
from fractions import Fraction
from typing import Any, Literal

import jax
from jax import Array, lax

from jax_cutlass import _cuda
from jax_cutlass._core import bind
from jax_cutlass._core.annotation import Annotation, AnnotationOperands
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.sharding import MeshAxes
from jax_cutlass._formats import format_of
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.format import FLOAT
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, BLOCK
from jax_cutlass._formats.low_rank import ForEachAdapter
from jax_cutlass._formats.recipes import recipes_for
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.sharding.all_gather import AllGather
from jax_cutlass._rules.sharding.all_to_all import AllToAll
from jax_cutlass._rules.sharding.fsdp import Rounding
from jax_cutlass._rules.sharding.links import Traffic, peers_on_host
from jax_cutlass._rules.sharding.transport import Layer, Transport, local_ids

ExchangeName = Literal["all_gather", "all_to_all"] | None

_GATHER_ROOM = 2
"""An all-gather's buffers are so many times an all-to-all's, since their spare rows are never sent."""
_FEW_SLOTS = 4096
"""An all-gather's buffers are sized as if for at least so many, so that decoding has no loop to wait for."""
_MAX_GATHERED_BYTES = 4 << 30
"""The default gathers no more rows than this. A backward pass holds about five times as much."""
_MAX_PARTS = 8


@dataclasses.dataclass(frozen=True)
class Exchange:
    """`moe`'s options for the exchange."""

    name: ExchangeName
    capacity_factor: float
    rounding: Rounding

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
            ids = local_ids(tokens.expert_ids, experts.w_out.shape[0], expert_axes)
            return layer(tokens._replace(expert_ids=ids), experts)
        flat = _flat(tokens)
        transport, row = self._plan(flat, experts, token_axes, expert_axes)
        flat = flat._replace(expert_ids=bind(row, AnnotationOperands(flat.expert_ids)))
        return transport.run(layer, flat, experts).reshape(tokens.x.shape)

    def count_rounds(
        self, tokens: Tokens, experts: Experts, token_axes: MeshAxes, expert_axes: MeshAxes
    ) -> Array | int:
        """Returns how many rounds `run` takes on this shard."""
        if not token_axes or not tokens.expert_ids.size or not experts.w_out.shape[0]:
            return 1
        flat = _flat(tokens)
        return 1 + self._plan(flat, experts, token_axes, expert_axes)[0].further_rounds(flat.expert_ids).sum(dtype="i4")

    def _plan(
        self, tokens: Tokens, experts: Experts, token_axes: MeshAxes, expert_axes: MeshAxes
    ) -> tuple[Transport, "_Row"]:
        (count, h), top_k, held = tokens.x.shape, tokens.expert_ids.shape[1], experts.w_out.shape[0]
        peers, shards, slots = lax.axis_size(token_axes), lax.axis_size(expert_axes), count * top_k
        factor = Fraction(str(float(self.capacity_factor)))  # As it was written: 1.1 * 10 is 11.
        capacity = min(math.ceil(factor * slots / shards), slots)

        # A row goes out and comes back. Its ids and gates only go out. XLA may send a `widened` row out in float16.
        in_fp8, whole_row = self._sends_fp8(tokens.x, experts), h * tokens.x.dtype.itemsize
        row, slot = whole_row + (h + 4 * ceil_div(h, BLOCK) if in_fp8 else whole_row), 4 + tokens.gates.dtype.itemsize
        name, reason = self.name, "requested"
        if name is None and is_batch_invariant.value:
            name = "all_to_all" if factor * top_k < shards else "all_gather"
            reason = "batch-invariant, so chosen by the rows that each token sends"
        elif name is None:
            sizes = {"tokens": count, "top_k": top_k, "row_bytes": row, "held": held, "expert_shards": shards}
            traffic = Traffic(**sizes, peers=peers, peers_on_host=peers_on_host(token_axes))
            name, reason = _default(traffic, capacity, peers * count * whole_row)

        if name == "all_gather":
            share = max(Fraction(peers * slots, shards), Fraction(_FEW_SLOTS))
            capacity = min(math.ceil(_GATHER_ROOM * factor * share), peers * slots)
            if is_batch_invariant.value or not held:  # A token's neighbours would decide which slots are summed first.
                capacity = peers * slots
            elif self.name is None and peers * slots * whole_row <= 2 * _weight_bytes(experts):
                capacity = peers * slots  # This spares the wait for a loop, and in a scan a copy of the gradients.
            kind, rows, sent = AllGather, count, count * (row + top_k * slot)
            text = f"all_gather among {peers} shards, works on {capacity} rows in a round, sends {{}} bytes forward"
        else:
            kind, rows, sent = AllToAll, capacity, capacity * (row + slot)  # type: ignore[assignment]
            text = f"all_to_all of {capacity} rows to each of {peers} shards, sends {{}} bytes forward in a round"
        transport = kind(
            token_axes=token_axes,
            expert_axes=expert_axes,
            held=held,
            capacity=capacity,
            parts=_count_parts(experts, peers * rows * whole_row),
            rounding=self.rounding,
            in_fp8=in_fp8,
        )
        return transport, _Row(text=text + ", with x in FP8" * in_fp8, bytes_sent=(peers - 1) * sent, reason=reason)

    def _sends_fp8(self, x: Array, experts: Experts) -> bool:
        """Whether the first product would round these bfloat16 rows to FP8 anyway."""
        recipes = recipes_for(FLOAT, format_of(experts.w_in), self.rounding.quantize)
        return bool(self.rounding.quantize) and x.dtype == "bfloat16" and recipes[0].x_block == ACTIVATION_BLOCK


def _flat(tokens: Tokens) -> Tokens:
    return Tokens._make(array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) for array in tokens)


def _default(traffic: Traffic, capacity: int, gathered_bytes: int) -> tuple[ExchangeName, str]:
    if gathered_bytes > _MAX_GATHERED_BYTES:
        return "all_to_all", f"an all_gather would hold {gathered_bytes / 2**30:.1f} GiB of rows"
    gather, swap = traffic.all_gather_seconds(), traffic.all_to_all_seconds(capacity)
    times = f"all_gather {gather * 1e6:.0f} us, all_to_all {swap * 1e6:.0f} us"
    reason = f"modelled as faster, with {traffic.peers_on_host} of the shards on each host: {times}"
    return "all_to_all" if swap < gather else "all_gather", reason


def _weight_bytes(experts: Experts) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((experts.w_in, experts.w_out)))


def _count_parts(experts: Experts, row_bytes: int) -> int:
    """Each round passes over its weights and over all the rows, so a part's weights are about as large as those."""
    if isinstance(experts.w_out, ForEachAdapter):  # Its leaves do not all have the experts first.
        return 1
    even = max(_weight_bytes(experts) / max(row_bytes, 1), 1)
    divisors = (parts for parts in range(1, _MAX_PARTS + 1) if experts.w_out.shape[0] % parts == 0)
    return min(divisors, key=lambda parts: max(parts / even, even / parts))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Row(Annotation):
    """Says which exchange runs. It rides on the ids, for `explain` and lowering to find."""

    name = "exchange"

    text: str
    bytes_sent: int
    reason: str

    def lowered_into(self, program: Any) -> None:
        _cuda.compiler_pass.watch(program)

    def row(self) -> tuple[str, str]:
        return self.text.format(self.elements * self.bytes_sent), self.reason
