"""`moe_block`."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cutlass._api.factors import factor
from jax_cutlass._api.moe import moe
from jax_cutlass._api.router import Router
from jax_cutlass._api.router_logits import router_logits
from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import placed_like
from jax_cutlass._formats import Quantized
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.sharding.moe import bound_axes

_OF_SHARED_EXPERT = "activation", "transpose_w", "quantize", "implementation"


def moe_block(
    x: ArrayLike,
    router: Router,
    w_in: ArrayLike | Quantized | Sequence[ArrayLike | Quantized],
    w_out: ArrayLike | Quantized,
    *,
    norm: ArrayLike | None = None,
    epsilon: float = 1e-6,
    shared: Sequence[Any] | None = None,
    shared_gate: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    **options: Any,
) -> Array:
    """The second half of a transformer layer: the norm, the router, the experts and the residual.

        h = x * rsqrt(mean(x ** 2) + epsilon) * norm        # in float32, rounded once to x's dtype
        gates, expert_ids = router(h)
        y = residual + moe(h, w_in, w_out, expert_ids, gates) + sigmoid(h @ shared_gate) * shared_expert(h)

    Gradients reach every float but the router's `bias`.

    Args:
      x: `[..., h]`. The result has its shape and sharding, and its dtype unless `residual` has a wider one.
      router: a `Router`.
      w_in: as in `moe`.
      w_out: as in `moe`.
      norm: `[h]`, the weight of an RMS norm. Without it, `h` is `x`.
      epsilon: the norm's, a Python number.
      shared: `(w_in, w_out)` of one expert that every token takes. They have no expert axis, and any width and format.
        The expert has the layer's activation, `transpose_w` and `quantize`, and no biases.
      shared_gate: `[h]`. Without it, the shared expert's weight is 1.
      residual: shaped like `x`, and usually `x` itself.
      **options: those of `moe`. Its `implementation` also serves a router that names none.
    """
    if unknown := sorted(options.keys() - (moe.__kwdefaults__ or {}).keys()):
        raise TypeError(
            f"moe_block has no option {unknown[0]!r}: beside its own, it takes {', '.join(moe.__kwdefaults__ or {})}."
        )
    if not isinstance(router, Router):
        raise TypeError(f"router must be a Router, got {type(router).__name__}: pass Router(weight, top_k).")
    x = check.float_array("x", x)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., h], got a scalar.")
    if isinstance(epsilon, bool) or not isinstance(epsilon, numbers.Real):
        raise TypeError(f"epsilon must be a Python number, got {epsilon!r}. Under jax.jit, make it a static argument.")
    if not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"epsilon must be finite and not negative, got {epsilon}.")
    if shared is None and shared_gate is not None:
        raise ValueError("shared_gate weighs a shared expert, but there is none: pass shared=(w_in, w_out).")
    norm, shared_gate = (
        _floats("norm", norm, x.shape[-1:], "[h]"),
        _floats("shared_gate", shared_gate, x.shape[-1:], "[h]"),
    )
    residual = _floats("residual", residual, x.shape, "that of x")
    _check_expert_count(router, factor("w_out", w_out), options.get("axis_name"))
    if router._op.implementation is None:
        op = dataclasses.replace(router._op, implementation=options.get("implementation"))
        router = Router.tree_unflatten(op, [array for _, array in router.tree_flatten_with_keys()[0]])

    h = x if norm is None else _rms_norm(x, norm, float(epsilon))
    gates, ids = router(h)
    terms = [moe(h, w_in, w_out, ids, gates, **options)]
    if shared is not None:
        weights = jnp.ones_like(gates, shape=(*x.shape[:-1], 1))
        if shared_gate is not None:
            weights = jax.nn.sigmoid(router_logits(h, shared_gate[:, None]))
        own = {name: options[name] for name in _OF_SHARED_EXPERT if name in options}
        stacked = _as_one_expert(shared)
        try:
            terms.append(moe(h, *stacked, jnp.zeros_like(weights, jnp.int32), weights, **own))
        except (TypeError, ValueError) as error:
            raise type(error)(f"in shared, taken as a layer with e = 1: {error}") from None
    if residual is not None:
        terms.append(placed_like(residual, x))
    dtype = x.dtype if residual is None else max(x.dtype, residual.dtype, key=lambda dtype: dtype.itemsize)
    return functools.reduce(jnp.add, [term.astype(accumulator(dtype)) for term in terms]).astype(dtype)


def _rms_norm(x: Array, norm: Array, epsilon: float) -> Array:
    wide = x.astype(accumulator(x.dtype))
    factor = lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + epsilon)
    return (wide * factor * placed_like(norm.astype(wide.dtype), x)).astype(x.dtype)


def _floats(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> Array | None:
    return None if value is None else check.with_shape(name, check.float_array(name, value), shape, meaning)


def _check_expert_count(router: Router, w_out: Any, axis_name: Any) -> None:
    """`moe` would silently skip the ids that a router with too many columns chooses."""
    if w_out.ndim != 3 or router.weight.ndim != 2:
        return  # `moe` and the router name these faults.
    experts = w_out.shape[0] * lax.axis_size(bound_axes(axis_name))
    if router.weight.shape[1] != experts:
        raise ValueError(
            f"the router's weight must have shape [h, e], with a column for each of the {experts} experts, got "
            f"{router.weight.shape}. To run only some of a router's experts, pass its results to moe."
        )


def _as_one_expert(shared: Any) -> tuple[Any, Any]:
    if not isinstance(shared, tuple | list) or len(shared) != 2:
        raise TypeError("shared must be the pair (w_in, w_out), where w_in may itself be the pair (w_gate, w_up).")

    def stacked(weight: Any) -> Any:
        weight = factor("shared", weight)
        return check.with_rank("each weight of shared", weight, 2, "[k, n], with no expert axis")[None]

    w_in, w_out = shared
    return tuple(map(stacked, w_in)) if isinstance(w_in, tuple | list) else stacked(w_in), stacked(w_out)
