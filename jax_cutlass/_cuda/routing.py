"""Chooses experts, sorts slots by expert, and sums rows back into their tokens."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._formats.base import ceil_div

MAX_COUNTED_EXPERTS = 1408
"""The most experts whose counts fit in the routing kernel's shared memory."""

MAX_RANKED_EXPERTS = 2048
"""The same for the router's kernel."""

_MAX_RECOUNTED_SLOTS = 2**14  # With no more, it is quicker for every block to count them all than to launch twice.
_SLOTS_PER_BLOCK = 512
_SLOTS_PER_SPARSE_ROW = 8
_MAX_BLOCKS = 128  # Every block reads every block's histogram.


def choose_experts(
    logits: Array, bias: Array | None, ids: Array | None, top_k: int, **options: float
) -> tuple[Array, Array]:
    """Returns `(gates, ids)`. The options are those of `ChooseExperts` in cpp/kernels/routing/routing.h."""
    note("scores and top-k, a warp for each token")
    shape = (len(logits), top_k)
    results = {"gates": ShapeDtypeStruct(shape, jnp.float32), "ids": ShapeDtypeStruct(shape, jnp.int32)}
    out = call(Launch("choose_experts", {"logits": logits, "bias": bias, "given_ids": ids}, results, options))
    return out["gates"], out["ids"]


def route_blocks(num_slots: int) -> int:
    """Returns how many blocks leave a histogram for a second launch, or 1 if the counting sort is one launch."""
    return 1 if num_slots <= _MAX_RECOUNTED_SLOTS else min(ceil_div(num_slots, _SLOTS_PER_BLOCK), _MAX_BLOCKS)


def route(expert_ids: Array, num_experts: int, top_k: int) -> tuple[Array, Array, Array, Array]:
    """Returns `(order, tokens, position, group_sizes)`.

    `position` is shaped like the ids, and is -1 for one of no expert.
    """
    if num_experts <= MAX_COUNTED_EXPERTS:
        out = call(route_launch(expert_ids, num_experts, top_k))
        return out["order"], out["tokens"], out["position"], out["group_sizes"]
    note(f"XLA's sort, for more than {MAX_COUNTED_EXPERTS} experts")
    keys = jnp.where((expert_ids >= 0) & (expert_ids < num_experts), expert_ids, num_experts).ravel()
    places = jnp.arange(len(keys), dtype=jnp.int32)
    keys, order = lax.sort_key_val(keys, places, is_stable=True)
    experts = jnp.arange(num_experts + 1, dtype=jnp.int32)
    edges = jnp.searchsorted(keys, experts, method="scan_unrolled").astype(jnp.int32)
    position = places.at[order].set(jnp.where(places < edges[-1], places, -1), unique_indices=True)
    return order, order // top_k, position.reshape(expert_ids.shape), jnp.diff(edges)


def route_launch(expert_ids: Array, num_experts: int, top_k: int) -> Launch:
    slots = ShapeDtypeStruct((math.prod(expert_ids.shape),), jnp.int32)
    blocks = route_blocks(slots.size)
    note(f"counting sort, {'one launch' if blocks == 1 else 'two launches'}")
    shapes = {
        "order": slots,
        "tokens": slots,
        "position": ShapeDtypeStruct(expert_ids.shape, jnp.int32),
        "group_sizes": ShapeDtypeStruct((num_experts,), jnp.int32),
        "histograms": ShapeDtypeStruct((blocks, num_experts + 1), jnp.int32),
    }
    return Launch("route", {"expert_ids": expert_ids}, shapes, {"top_k": top_k})


def combine(rows: Array, position: Array, gates: Array | None, *, out_dtype: DTypeLike, **addends: Any) -> Array:
    """Returns `out[t] = sum over j of gates[t, j] * rows[position[t, j]]`. A position out of range adds nothing."""
    return call(combine_launch(rows, position, gates, out_dtype, **addends))["out"][:, : rows.shape[1]]


def is_sparse(rows: Array, position: Array) -> bool:
    """Whether so few slots have a row that `combine` would spend most of its time on reading the others."""
    return isinstance(position.size, int) and 0 < _SLOTS_PER_SPARSE_ROW * len(rows) <= position.size


def combine_sparse(rows: Array, position: Array, gates: Array | None, *, out_dtype: DTypeLike) -> Array:
    """Returns the bits of `combine`, if no row has two slots. The kernel gets a list of only the slots with a row."""
    note("ordered row sum, of the listed slots")
    counts = jnp.cumsum(position >= 0, 1, dtype=jnp.int32)
    edges = jnp.pad(jnp.cumsum(counts[:, -1], dtype=jnp.int32), (1, 0))
    places = jnp.where(position >= 0, edges[:-1, None] + counts - 1, len(rows))

    def listed(values: Array) -> Array:
        return jnp.zeros(len(rows), values.dtype).at[places].set(values, mode="drop")

    operands = {
        "rows": pad(rows),
        "position": listed(position),
        "segments": edges,
        "gates": jax.tree.map(listed, gates),
    }
    out = ShapeDtypeStruct((len(position), aligned(rows.shape[1])), out_dtype)
    return call(Launch("combine", operands, {"out": out}))["out"][:, : rows.shape[1]]


def combine_launch(
    rows: Any,
    position: Any,
    gates: Array | None,
    out_dtype: DTypeLike,
    residual: Any = None,
    shared: Any = None,
    shared_gates: Any = None,
) -> Launch:
    note("ordered row sum")
    note("fused residual", when=residual is not None)
    note("fused shared expert", when=shared is not None)
    addends = {"residual": pad(residual), "shared": pad(shared), "shared_gates": shared_gates}
    out = ShapeDtypeStruct((position.shape[0], aligned(rows.shape[1])), out_dtype)
    return Launch("combine", {"rows": pad(rows), "position": position, "gates": gates, **addends}, {"out": out})
