"""`choose_experts`."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_cutlass._core import Implementation, on_shards, spec_of, vary_together
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import partition_spec
from jax_cutlass._rules.moe.top_k import GROUP_RANKS, SCORES, ChooseExperts, ChooseOperands, choose


def choose_experts(
    logits: ArrayLike,
    top_k: int,
    *,
    score: str = "softmax",
    bias: ArrayLike | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_rank: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    expert_ids: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Scores and ranks a router's logits in one launch, and returns float32 `gates` and int32 `expert_ids`.

    Both are `[..., top_k]`. Experts come best first, and a tie goes to the lower id. Without a `bias`, they rank as
    their logits do. The ids are distinct and in range whatever the logits hold. For finite logits, the gates and their
    gradients are finite and right, however small the scores are.

    Args:
        logits: Floats, `[..., e]`.
        top_k: How many experts each token takes.
        score: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`, which is `sqrt(softplus(logits))`. It is taken in float32.
        bias: `[e]`. Experts are ranked by their score plus this. It is no part of a gate, and has no gradient.
        num_groups: Into how many equal runs the experts are divided, as in DeepSeek-V3.
        top_groups: How many of those groups take part.
        group_rank: `"top2"` ranks a group by the sum of its two best experts, and `"max"` by its best (DeepSeek-V2).
        normalize: Whether the chosen scores are divided by their sum.
        scale: A Python number that multiplies the gates.
        expert_ids: `[..., top_k]`. With these nothing is chosen, and the gates are those of the given experts. An id
            that names no expert has the gate 0, and takes no part in normalizing.
        implementation: As in `grouped_matmul`.
    """
    logits = check.float_array("logits", logits)
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., e], got a scalar.")
    experts = logits.shape[-1]
    if bias is not None:
        bias = lax.stop_gradient(
            check.with_shape("bias", check.scale_array("bias", bias, jnp.float32), (experts,), "[e]")
        )
    if score not in SCORES:
        raise ValueError(f'score must be "softmax", "sigmoid" or "sqrtsoftplus", got {score!r}.')
    if group_rank not in GROUP_RANKS:
        raise ValueError(f'group_rank must be "top2" or "max", got {group_rank!r}.')
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a Python number, got {scale!r}: to trace it, multiply the gates yourself.")
    op = ChooseExperts(
        implementation=implementation,
        top_k=check.count("top_k", top_k),
        score=score,
        num_groups=check.count("num_groups", num_groups),
        top_groups=check.count("top_groups", top_groups),
        group_rank=group_rank,
        normalize=check.flag("normalize", normalize),
        scale=float(scale),
    )
    _check_counts(op, experts)
    if expert_ids is not None:
        shape = *logits.shape[:-1], op.top_k
        expert_ids = check.with_shape("expert_ids", check.index_array("expert_ids", expert_ids), shape, "[..., top_k]")
    return _choose(op, logits, bias, expert_ids)


@functools.partial(jax.jit, static_argnums=0, inline=WHILE_TRACING)
def _choose(op: ChooseExperts, logits: Array, bias: Array | None, expert_ids: Array | None) -> tuple[Array, Array]:
    def local(logits: Array, bias: Array | None, given: Array | None) -> tuple[Array, Array]:
        leading = logits.shape[:-1]
        logits, given = jax.tree.map(lambda array: array.reshape(math.prod(leading), array.shape[-1]), (logits, given))
        operands = ChooseOperands(logits.astype(jnp.float32) if logits.itemsize > 4 else logits, bias, given)
        gates, ids = choose(op, vary_together(operands))
        return gates.reshape(*leading, op.top_k), ids.reshape(*leading, op.top_k)

    spec = partition_spec(*spec_of(logits)[:-1], ())
    specs = [spec, None if bias is None else PartitionSpec(), None if expert_ids is None else spec]
    return on_shards(local, [logits, bias, expert_ids], specs, spec)


def _check_counts(op: ChooseExperts, experts: int) -> None:
    groups, top_groups = op.num_groups, op.top_groups
    if groups == 0 or experts % groups:
        raise ValueError(f"num_groups must divide the {experts} experts into equal runs, got {groups}.")
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups must be from 1 to num_groups, {groups}, got {top_groups}.")
    if op.top_k > (eligible := experts // groups * top_groups):
        raise ValueError(f"top_k must be at most the {eligible} experts that take part, got {op.top_k}.")
