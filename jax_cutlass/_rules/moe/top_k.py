"""A router's scores and its top-k."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cutlass import _cuda
from jax_cutlass._core import Op, bind
from jax_cutlass._core.rows import in_range
from jax_cutlass._rules.products.batching import stacked


def _log_sqrt_softplus(logits: Array) -> Array:
    """Below -20 a softplus equals its logit's exponential, which may underflow."""
    return jnp.where(logits < -20, logits, jnp.log(jax.nn.softplus(jnp.maximum(logits, -21)))) / 2


class _Score(NamedTuple):
    value: Callable[[Array], Array]
    logarithm: Callable[[Array], Array]
    """The logarithm of one expert's score, up to a term that is the same for all of a token's experts."""


_SCORES = {
    "softmax": _Score(jax.nn.softmax, lambda logits: logits),
    "sigmoid": _Score(jax.nn.sigmoid, jax.nn.log_sigmoid),
    "sqrtsoftplus": _Score(lambda logits: jnp.exp(_log_sqrt_softplus(logits)), _log_sqrt_softplus),
}
SCORES = tuple(_SCORES)
GROUP_RANKS = "top2", "max"


class ChooseOperands(NamedTuple):
    logits: Any
    """`[tokens, experts]`."""
    bias: Any
    """float32 `[experts]`, or None."""
    expert_ids: Any
    """int32 `[tokens, top_k]`, or None. With them, nothing is chosen."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChooseExperts(Op[ChooseOperands]):
    """`(gates, expert_ids)`, by the rules of `choose_experts`. Differentiate it through `choose`."""

    name = "choose_experts"

    top_k: int
    score: str
    num_groups: int
    top_groups: int
    group_rank: str
    normalize: bool
    scale: float

    def results(self, operands: ChooseOperands) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
        shape = (operands.logits.shape[0], self.top_k)
        return ShapeDtypeStruct(shape, jnp.float32), ShapeDtypeStruct(shape, jnp.int32)

    def unsupported(self, operands: ChooseOperands) -> str | None:
        if (experts := operands.logits.shape[1]) > _cuda.MAX_RANKED_EXPERTS:
            return f"the router's kernel takes up to {_cuda.MAX_RANKED_EXPERTS} experts, not {experts}"
        return None

    def is_dense(self, operands: ChooseOperands) -> bool:
        return True

    def portable(self, operands: ChooseOperands) -> tuple[Array, Array]:
        logits, bias, ids = operands
        ids = self._best(logits.astype(jnp.float32), bias) if ids is None else ids
        return self.gates(logits, ids), ids

    def cuda(self, operands: ChooseOperands) -> tuple[Array, Array]:
        return _cuda.choose_experts(*operands, self.top_k, **self.attributes)

    @property
    def attributes(self) -> dict[str, Any]:
        """The rule, as a launch's attributes."""
        options = {name: getattr(self, name) for name in ("num_groups", "top_groups", "normalize", "scale")}
        options |= {"is_softmax": self.score == "softmax", "groups_rank_by_best": self.group_rank == "max"}
        return options | ({"is_sqrt_softplus": True} if self.score == "sqrtsoftplus" else {})

    def batch(self, operands: ChooseOperands, mapped: ChooseOperands, size: int) -> Any:
        if mapped.bias:
            return NotImplemented
        logits, ids = jax.tree.map(functools.partial(stacked, size=size), operands[::2], mapped[::2])
        results = bind(self, ChooseOperands(logits, operands.bias, ids))
        return tuple(result.reshape(size, operands.logits.shape[-2], self.top_k) for result in results)

    def gates(self, logits: Array, ids: Array) -> Array:
        """The gates come from logarithms, so that they and their derivatives hold where the scores underflow."""
        logits, exists = logits.astype(jnp.float32), in_range(ids, logits.shape[1])
        logs = _SCORES[self.score].logarithm(jnp.take_along_axis(logits, ids, 1, mode="clip"))
        logs = jnp.where(exists, logs, -jnp.inf)
        if self.normalize or self.score == "softmax":
            return self.scale * _shares(logs, logs if self.normalize else logits)
        return self.scale * jnp.exp(logs)

    def _best(self, logits: Array, bias: Array | None) -> Array:
        """Scores can round to one float where their logits differ, so they rank only what logits cannot."""
        scores = _SCORES[self.score].value(logits)
        ranks = scores if bias is None else scores + bias[None]
        keys = _keys(logits if bias is None else ranks)
        if self.top_groups < self.num_groups:
            size = logits.shape[1] // self.num_groups
            in_groups = jnp.where(jnp.isnan(ranks), jnp.inf, ranks).reshape(logits.shape[0], self.num_groups, size)
            counted = min(2 if self.group_rank == "top2" else 1, size)
            best = lax.top_k(_keys(lax.top_k(in_groups, counted)[0].sum(2)), self.top_groups)[1]
            groups = jnp.arange(logits.shape[1], dtype=best.dtype) // size
            keys = jnp.where((best[:, :, None] == groups[None, None]).any(1), keys, jnp.iinfo(jnp.int32).min)
        return lax.top_k(keys, self.top_k)[1].astype(jnp.int32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def choose(op: ChooseExperts, operands: ChooseOperands) -> tuple[Array, Array]:
    return bind(op, operands)


@choose.defjvp
def _choose_jvp(op: ChooseExperts, primals: Any, tangents: Any) -> Any:
    gates, ids = choose(op, *primals)
    _, d_gates = jax.jvp(lambda logits: op.gates(logits, ids), (primals[0].logits,), (tangents[0].logits,))
    return (gates, ids), (d_gates, jax.custom_derivatives.zero_from_primal(ids))


def _shares(logs: Array, among: Array) -> Array:
    """Returns `exp(logs)` over each row's sum of `exp(among)`, or 0 where that sum is empty."""
    largest = lax.stop_gradient(among).max(1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
    total = jnp.exp(among - largest).sum(1, keepdims=True)
    return jnp.exp(logs - largest) / jnp.where(total == 0, 1, total)


def _keys(ranks: Array) -> Array:
    """Returns integers in the order of `ranks`, with NaN as infinity, -0 as 0, and room below for what is barred."""
    bits = jnp.where(jnp.isnan(ranks), jnp.inf, ranks).view(jnp.int32)
    return jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
