"""A router's scores and its top-k."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cutlass import _cuda
from jax_cutlass._core import Kernel, launch

_SCORES: dict[str, Any] = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}
SCORES = tuple(_SCORES)


class ChooseOperands(NamedTuple):
    logits: Any
    """`[tokens, experts]`."""
    bias: Any
    """float32 `[experts]`, or None."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChooseExperts(Kernel[ChooseOperands]):
    """`(gates, expert_ids)`, by the rules of `choose_experts`. Differentiate it through `choose`."""

    name = "choose_experts"

    top_k: int
    score: str
    num_groups: int
    top_groups: int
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
        logits, bias = operands
        ranks = self._scores(logits) if bias is None else self._scores(logits) + bias[None]
        keys = _keys(ranks)
        if self.top_groups < self.num_groups:
            size = logits.shape[1] // self.num_groups
            in_groups = jnp.where(jnp.isnan(ranks), jnp.inf, ranks).reshape(logits.shape[0], self.num_groups, size)
            best = lax.top_k(_keys(lax.top_k(in_groups, min(2, size))[0].sum(2)), self.top_groups)[1]
            groups = jnp.arange(logits.shape[1], dtype=best.dtype) // size
            keys = jnp.where((best[:, :, None] == groups[None, None]).any(1), keys, jnp.iinfo(jnp.int32).min)
        ids = lax.top_k(keys, self.top_k)[1].astype(jnp.int32)
        return self.gates(logits, ids), ids

    def cuda(self, operands: ChooseOperands) -> tuple[Array, Array]:
        options = {name: getattr(self, name) for name in ("num_groups", "top_groups", "normalize", "scale")}
        return _cuda.choose_experts(*operands, self.top_k, is_softmax=self.score == "softmax", **options)

    def batch(self, operands: ChooseOperands, mapped: ChooseOperands, size: int) -> Any:
        if mapped.bias:
            return NotImplemented
        results = launch(self, operands._replace(logits=lax.collapse(operands.logits, 0, 2)))
        return tuple(result.reshape(*operands.logits.shape[:2], self.top_k) for result in results)

    def gates(self, logits: Array, ids: Array) -> Array:
        chosen = jnp.take_along_axis(self._scores(logits), ids, 1, mode="promise_in_bounds")
        return self.scale * (chosen / chosen.sum(1, keepdims=True) if self.normalize else chosen)

    def _scores(self, logits: Array) -> Array:
        return _SCORES[self.score](logits.astype(jnp.float32))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def choose(kernel: ChooseExperts, logits: Array, bias: Array | None) -> tuple[Array, Array]:
    return launch(kernel, ChooseOperands(logits, bias))


@choose.defjvp
def _choose_jvp(kernel: ChooseExperts, primals: Any, tangents: Any) -> Any:
    gates, ids = choose(kernel, *primals)
    _, d_gates = jax.jvp(lambda logits: kernel.gates(logits, ids), primals[:1], tangents[:1])
    return (gates, ids), (d_gates, jax.custom_derivatives.zero_from_primal(ids))


def _keys(ranks: Array) -> Array:
    """Integers in the order of `ranks`, with NaN as infinity, and room below for what is barred."""
    bits = jnp.where(jnp.isnan(ranks), jnp.inf, ranks).view(jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
