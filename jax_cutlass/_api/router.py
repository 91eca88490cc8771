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
from jax_cutlass._core.sharding import partition_spec
from jax_cutlass._rules.choose import SCORES, ChooseExperts, choose


def choose_experts(
    logits: ArrayLike,
    top_k: int,
    *,
    score: str = "softmax",
    bias: ArrayLike | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """A router's scores and top-k in one launch: float32 `gates` and int32 `expert_ids`, both `[..., top_k]`.

    Experts come best first, and a tie goes to the lower id. The ids are distinct and in range whatever the logits
    hold. Gradients reach the logits.

    Args:
        logits: Floats, `[..., e]`.
        top_k: How many experts each token takes.
        score: `"softmax"` or `"sigmoid"`, which is taken in float32.
        bias: `[e]`. Experts are ranked by their score plus this. It is no part of a gate, and has no gradient.
        num_groups: Into how many equal runs the experts are divided, as in DeepSeek-V3.
        top_groups: How many of those take part: the ones with the largest sum of their two best ranks.
        normalize: Whether the chosen scores are divided by their sum.
        scale: A Python number that multiplies the gates.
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
        raise ValueError(f'score must be "softmax" or "sigmoid", got {score!r}.')
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a Python number, got {scale!r}: to trace it, multiply the gates yourself.")
    kernel = ChooseExperts(
        implementation=implementation,
        top_k=check.count("top_k", top_k),
        score=score,
        num_groups=check.count("num_groups", num_groups),
        top_groups=check.count("top_groups", top_groups),
        normalize=check.flag("normalize", normalize),
        scale=float(scale),
    )
    _check_counts(kernel, experts)
    return _choose(kernel, logits, bias)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _choose(kernel: ChooseExperts, logits: Array, bias: Array | None) -> tuple[Array, Array]:
    experts, top_k = logits.shape[-1], kernel.top_k

    def local(logits: Array, bias: Array | None) -> tuple[Array, Array]:
        leading = logits.shape[:-1]
        flat = logits.reshape(math.prod(leading), experts)
        gates, ids = choose(kernel, *vary_together((flat.astype(jnp.float32) if flat.itemsize > 4 else flat, bias)))
        return gates.reshape(*leading, top_k), ids.reshape(*leading, top_k)

    spec = partition_spec(*spec_of(logits)[:-1], ())
    return on_shards(local, [logits, bias], [spec, None if bias is None else PartitionSpec()], spec)


def _check_counts(kernel: ChooseExperts, experts: int) -> None:
    groups, top_groups = kernel.num_groups, kernel.top_groups
    if groups == 0 or experts % groups:
        raise ValueError(f"num_groups must divide the {experts} experts into equal runs, got {groups}.")
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups must be from 1 to num_groups, {groups}, got {top_groups}.")
    if kernel.top_k > (eligible := experts // groups * top_groups):
        raise ValueError(f"top_k must be at most the {eligible} experts that take part, got {kernel.top_k}.")
