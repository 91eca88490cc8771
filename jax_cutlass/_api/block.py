"""`moe_block`."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_cutlass._api.block_front import BlockFront
from jax_cutlass._api.factors import factor
from jax_cutlass._api.moe import checked_experts, checked_options, moe
from jax_cutlass._api.router import Router
from jax_cutlass._core import arguments as check
from jax_cutlass._core import bind, spec_of
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import placed_like
from jax_cutlass._formats import LowRank, Quantized, halves
from jax_cutlass._formats.split_array import SplitArray
from jax_cutlass._product import Experts
from jax_cutlass._rules.moe.block import Block, BlockOperands, added_up, on_shared_expert, sum_dtype
from jax_cutlass._rules.moe.forward import Options
from jax_cutlass._rules.products.float16 import needs_widening
from jax_cutlass._rules.sharding.exchange import Exchange
from jax_cutlass._rules.sharding.fsdp import Rounding
from jax_cutlass._rules.sharding.moe import bound_axes, from_copies, on_token_shards

_OF_ANY_EXPERT = "activation", "quantize", "transpose_w", "implementation"


def moe_block(
    x: ArrayLike,
    router: Router,
    w_in: ArrayLike | Quantized | LowRank | Sequence[ArrayLike | Quantized | LowRank],
    w_out: ArrayLike | Quantized | LowRank,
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

    For few tokens and no adapter, all of this is one custom call. Gradients reach every float but the router's `bias`.

    Args:
      x: `[..., h]`. The result has its shape and sharding, and its dtype unless `residual` has a wider one.
      router: a `Router`.
      w_in: as in `moe`.
      w_out: as in `moe`.
      norm: `[h]`, the weight of an RMS norm. Without it, `h` is `x`.
      epsilon: the norm's, a Python number.
      shared: `(w_in, w_out)` of one expert that every token takes. They have no expert axis, and any width and format.
        The expert has the layer's activation, `transpose_w`, `quantize` and `adapter_ids`, and no biases.
      shared_gate: `[h]`. Without it, the shared expert's weight is 1.
      residual: shaped like `x`, and usually `x` itself.
      **options: those of `moe`. Its `implementation` also serves a router that names none.
    """
    defaults = moe.__kwdefaults__ or {}
    if unknown := sorted(options.keys() - defaults.keys()):
        raise TypeError(f"moe_block has no option {unknown[0]!r}: beside its own, it takes {', '.join(defaults)}.")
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
    options = defaults | options
    of_any_expert = {name: options[name] for name in _OF_ANY_EXPERT}
    settings, axes = checked_options(**of_any_expert), bound_axes(options["axis_name"])
    Exchange(options["exchange"], options["capacity_factor"], Rounding(x.dtype, None, None))  # This checks them.
    experts = checked_experts(x, w_in, w_out, options["bias_in"], options["bias_out"], settings)
    router = router._checked(x.shape[-1], settings.implementation)
    # The layer would silently skip the ids that a router with too many columns chooses.
    if router.weight.shape[1] != (count := experts.w_out.shape[0] * lax.axis_size(axes)):
        raise ValueError(
            f"the router's weight must have shape [h, e], with a column for each of the {count} experts, got "
            f"{router.weight.shape}. To run only some of a router's experts, pass its results to moe."
        )
    one_expert = None if shared is None else _as_one_expert(shared)
    try:
        shared_experts = None if one_expert is None else checked_experts(x, *one_expert, None, None, settings)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in shared, taken as a layer with e = 1: {error}") from None
    front = BlockFront(router, norm, shared_gate, float(epsilon))
    operands = BlockOperands(x, residual, front, (experts, shared_experts))
    weights = jax.tree.leaves((w_in, w_out, shared), is_leaf=lambda w: isinstance(w, LowRank))
    has_adapters = options["adapter_ids"] is not None or any(isinstance(w, LowRank) for w in weights)
    is_plain = not (axes or callable(settings.activation) or has_adapters) and router.expert_ids is None
    if is_plain and _is_local(operands):
        return _local_block(settings, operands)

    (h, ids, gates), shared_gates = front(x)
    terms = [moe(h, w_in, w_out, ids, gates, **options)]
    if one_expert is not None:
        only = on_shared_expert(h, shared_gates)[1:]
        terms.append(moe(h, *one_expert, *only, adapter_ids=options["adapter_ids"], **of_any_expert))
    terms, residual = jax.tree.map(lambda term: placed_like(term, x), (terms, residual))
    return added_up(x, terms, residual)


def _is_local(operands: BlockOperands) -> bool:
    """Whether each device runs all of its own tokens' block, perhaps after gathering weights as FSDP does."""
    x, residual, _, experts = operands
    *token_axes, feature_axes = spec_of(x)
    if feature_axes or needs_widening(x, operands):
        return False
    if residual is not None and residual.dtype.itemsize > 4:
        return False
    if any(isinstance(w, SplitArray) for each in experts if each for w in (*halves(each.w_in), each.w_out)):
        return False
    specs, gathered = [spec_of(leaf) for leaf in jax.tree.leaves(experts)], set(sum(token_axes, ()))
    return all(not of_experts and gathered.issuperset(sum(others, ())) for of_experts, *others in specs)


@functools.partial(jax.jit, static_argnums=0, inline=WHILE_TRACING)
def _local_block(options: Options, operands: BlockOperands) -> Array:
    x, residual, front, experts = operands
    rounding = Rounding(x.dtype, options.quantize, options.implementation)

    def with_copies(own: Experts) -> tuple[Experts, list[Any]]:
        whole = PartitionSpec(None, None, None)
        return own, [rounding.copy_to_gather(w, whole) for w in (*halves(own.w_in), own.w_out)]

    def local(rows: tuple[Array, Array | None], weights: tuple[Any, Any]) -> Array:
        shape, (front, experts) = rows[0].shape, weights
        experts = tuple(each and from_copies(rounding, rows[0], *each) for each in experts)
        x, residual = jax.tree.map(lambda array: array.reshape(math.prod(shape[:-1]), shape[-1]), rows)
        block = Block(implementation=options.implementation, options=options)
        return bind(block, BlockOperands(x, residual, front, experts)).reshape(shape)

    # The combine reads no 16-bit type but x's own.
    rows = x, residual if residual is None or residual.dtype == x.dtype else residual.astype(jnp.float32)
    y = on_token_shards(local, rows, (front, tuple(each and with_copies(each) for each in experts)), PartitionSpec())
    return y.astype(sum_dtype(x, residual))


def _floats(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> Array | None:
    return None if value is None else check.with_shape(name, check.float_array(name, value), shape, meaning)


def _as_one_expert(shared: Any) -> tuple[Any, Any]:
    if not isinstance(shared, tuple | list) or len(shared) != 2:
        raise TypeError("shared must be the pair (w_in, w_out), where w_in may itself be the pair (w_gate, w_up).")

    def stacked(weight: Any) -> Any:
        weight = factor("shared", weight)
        check.with_rank("each weight of shared", weight, 2, "[k, n], with no expert axis")
        if isinstance(weight, LowRank):
            return LowRank(weight.w[None], weight.a[..., None, :, :], weight.b[..., None, :, :])
        return weight[None]

    w_in, w_out = shared
    return tuple(map(stacked, w_in)) if isinstance(w_in, tuple | list) else stacked(w_in), stacked(w_out)
