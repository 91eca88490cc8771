"""`choose_experts` and `Router`."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_cutlass._api.router_logits import in_floats, router_logits
from jax_cutlass._core import Implementation, on_shards, spec_of, vary_together
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import partition_spec, placed_like
from jax_cutlass._core.weight_uses import as_weight
from jax_cutlass._formats import LowRank, Quantized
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
    op = _checked_op(
        logits.shape[-1], top_k, score, num_groups, top_groups, group_rank, normalize, scale, implementation
    )
    return _checked_choice(op, logits, bias, expert_ids)


@jax.tree_util.register_pytree_with_keys_class
class Router:
    """A router's weight with its rule for choosing experts. It is a pytree, whose leaves are its arrays.

    `gates, expert_ids = router(x)` is `choose_experts(router.logits(x), top_k, **choice)`.

    Args:
        weight: `[h, e]`, in 16 bits or float32.
        top_k: How many experts each token takes.
        logit_bias: `[e]`, added to the logits (gpt-oss). Unlike `bias`, it is part of the gates, and has a gradient.
        **choice: The options of `choose_experts`: `score`, `bias`, `num_groups`, `top_groups`, `group_rank`,
            `normalize`, `scale`, `expert_ids` and `implementation`.

    The arrays may have further leading axes, of layers, for `jax.lax.scan` or `jax.vmap` to take off.
    """

    _ARRAYS = "weight", "logit_bias", "bias", "expert_ids"

    def __init__(self, weight: Any, top_k: int, *, logit_bias: ArrayLike | None = None, **choice: Any) -> None:
        defaults = dict(choose_experts.__kwdefaults__ or {})
        if unknown := sorted(choice.keys() - defaults.keys()):
            raise TypeError(f"Router has no option {unknown[0]!r}: it takes logit_bias, {', '.join(defaults)}.")
        choice = defaults | choice
        if not isinstance(weight, Quantized | LowRank | jax.ShapeDtypeStruct):
            weight = check.float_array("the router's weight", weight)
        if weight.ndim < 2:
            raise ValueError(f"the router's weight must have shape [h, e], got {weight.shape}.")
        self.weight, self.logit_bias = weight, _unless_listed(logit_bias)
        self.bias, self.expert_ids = _unless_listed(choice.pop("bias")), _unless_listed(choice.pop("expert_ids"))
        op = _checked_op(weight.shape[-1], top_k, **choice)
        self._rule = tuple((name, getattr(op, name)) for name in ("top_k", *choice))

    @property
    def top_k(self) -> int:
        """How many experts each token takes."""
        return self._op().top_k

    def logits(self, x: ArrayLike) -> Array:
        """Returns `x @ weight + logit_bias` for an `x` of `[..., h]`, with float32's full precision on every device."""
        logits = router_logits(check.float_array("x", x), self.weight)
        if self.logit_bias is None:
            return logits
        return logits + placed_like(_per_expert("logit_bias", self.logit_bias, logits.shape[-1]), logits)

    def __call__(self, x: ArrayLike, expert_ids: ArrayLike | None = None) -> tuple[Array, Array]:
        """Returns `(gates, expert_ids)`, both `[..., top_k]`. With `expert_ids`, the gates are those experts'."""
        given = self.expert_ids if expert_ids is None else expert_ids
        return _checked_choice(self._op(), self.logits(x), self.bias, given)

    def _op(self) -> ChooseExperts:
        """Each call makes its own, which notes whether `batch_invariant` holds there."""
        return ChooseExperts(**dict(self._rule))

    def _checked(self, h: int, implementation: Implementation) -> "Router":
        """Returns this router with float arrays of the right shapes, and with `implementation` if it names none."""
        weight = as_weight(check.float_array("the router's weight", in_floats(self.weight)))
        if weight.ndim != 2 or len(weight) != h:
            raise ValueError(f"x is [..., {h}], so it needs the router's weight [h, e] to match, got {weight.shape}.")
        biases = [_per_expert(name, getattr(self, name), weight.shape[1]) for name in ("logit_bias", "bias")]
        if biases[0] is not None and getattr(self.logit_bias, "dtype", None) in check.FLOATS:
            biases[0] = self.logit_bias  # The kernels read it as it is.
        rule = dict(self._rule) | {"implementation": self._op().implementation or implementation}
        return self.tree_unflatten(tuple(rule.items()), (weight, *biases, self.expert_ids))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._ARRAYS], self._rule

    @classmethod
    def tree_unflatten(cls, rule: Any, arrays: Any) -> "Router":
        router = object.__new__(cls)  # JAX puts anything in the leaves, so they are not checked.
        vars(router).update(zip(cls._ARRAYS, arrays, strict=True), _rule=rule)
        return router

    def __repr__(self) -> str:
        arrays = {name: getattr(self, name) for name in self._ARRAYS}
        shown = {name: f"{a.dtype}{list(a.shape)}" if hasattr(a, "dtype") else a for name, a in arrays.items()}
        fields = shown | {name: repr(value) for name, value in self._rule if value is not None}
        return f"Router({', '.join(f'{name}={value}' for name, value in fields.items() if value is not None)})"


def _unless_listed(value: Any) -> Any:
    """Returns a list as an array, since a pytree would make a leaf of each of its numbers."""
    return np.asarray(value) if isinstance(value, list | tuple) else value


def _per_expert(name: str, value: Any, experts: int) -> Any:
    """Checks one of a router's optional biases, and returns it in float32."""
    if value is None:
        return None
    return check.with_shape(name, check.scale_array(name, value, jnp.float32), (experts,), "[e]")


def _checked_op(
    experts: int,
    top_k: int,
    score: str,
    num_groups: int,
    top_groups: int,
    group_rank: str,
    normalize: bool,
    scale: float,
    implementation: Implementation,
) -> ChooseExperts:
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
    return op


def _checked_choice(op: ChooseExperts, logits: Array, bias: Any, expert_ids: Any) -> tuple[Array, Array]:
    if bias is not None:
        bias = lax.stop_gradient(_per_expert("bias", bias, logits.shape[-1]))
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
