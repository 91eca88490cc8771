"""`moe` and `route`."""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_cutlass._activations import Activation, ActivationLike, as_activation
from jax_cutlass._api.adapters import with_adapters
from jax_cutlass._api.factors import check_kinds, check_quantize, factor
from jax_cutlass._api.traced_function import TracedFunction, traced
from jax_cutlass._core import Implementation, bind, on_shards
from jax_cutlass._core.arguments import count, flag, float_array, index_array, with_shape
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import MeshAxes, has_auto_axes, mesh_of, spec_of
from jax_cutlass._formats import Halves, LowRank, Quantized, base_of, halves
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.moe.forward import Options
from jax_cutlass._rules.moe.layer import run_experts
from jax_cutlass._rules.moe.route import Route, RouteOperands
from jax_cutlass._rules.products.float16 import needs_widening, widened
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.sharding.exchange import Exchange, ExchangeName
from jax_cutlass._rules.sharding.fsdp import Rounding
from jax_cutlass._rules.sharding.moe import AxisName, bound_axes, run_sharded


class Routing(NamedTuple):
    """What `route` returns, all int32. A slot is one entry of the flattened `expert_ids`."""

    order: Array
    """`[slots]`: the slots sorted by expert, stably, with invalid ids last."""
    tokens: Array
    """`[slots]`: `order // top_k`, the token of each sorted slot."""
    group_sizes: Array
    """`[num_experts]`: how many slots name each expert."""


def route(expert_ids: ArrayLike, num_experts: int, *, implementation: Implementation = None) -> Routing:
    """Sorts the slots of `expert_ids`, `[..., top_k]`, by expert, for a layer built from `grouped_matmul`.

    `tokens` serves as its `gather` and `scatter`, and `gates.ravel()[order]` as its `row_scale`. An id outside
    `[0, num_experts)` is in no group. On an explicit mesh the sort is global and its results are replicated: call it
    inside `shard_map` to route each shard's tokens apart.
    """
    op = Route(implementation=implementation, num_experts=count("num_experts", num_experts))
    return _route(op, _expert_ids(expert_ids))


@functools.partial(jax.jit, static_argnums=0, inline=WHILE_TRACING)
def _route(op: Route, expert_ids: Array) -> Routing:
    def local(ids: Array) -> Routing:
        routes = bind(op, RouteOperands(ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])))
        return Routing(routes.order, routes.tokens, routes.group_sizes)

    return on_shards(local, [expert_ids], [PartitionSpec()], PartitionSpec())


def moe(
    x: ArrayLike,
    w_in: ArrayLike | Quantized | LowRank | Sequence[ArrayLike | Quantized | LowRank],
    w_out: ArrayLike | Quantized | LowRank,
    expert_ids: ArrayLike,
    gates: ArrayLike,
    *,
    activation: ActivationLike = "swiglu",
    bias_in: ArrayLike | Sequence[ArrayLike] | None = None,
    bias_out: ArrayLike | None = None,
    adapter_ids: ArrayLike | None = None,
    transpose_w: bool = False,
    axis_name: AxisName | None = None,
    exchange: ExchangeName = None,
    capacity_factor: float = 1.25,
    quantize: str | None = None,
    implementation: Implementation = None,
) -> Array:
    """A dropless mixture-of-experts layer. With `e = expert_ids[t, j]`,

        y[t] = sum over j of gates[t, j] * (activation(x[t] @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e])

    Args:
      x: `[..., h]`. The result has its shape, dtype and sharding.
      w_in: `[e, h, 2i]` with the gate half first, or the pair `(w_gate, w_up)`, for a gated activation.
        `[e, h, i]` for the others. Each weight has `x`'s dtype, or is a quantized array. Beside a 16-bit `x` it may
        be a float32 master weight, which is rounded to that dtype and gets a float32 gradient.
      w_out: `[e, i, h]`.
      expert_ids: integers, `[..., top_k]`. Ids may repeat. One that names no expert adds nothing.
      gates: floats, `[..., top_k]`.
      activation: "swiglu", "geglu" or a `SwiGLU`, which are gated; "gelu" (the tanh form), "relu", "relu2" (its square)
        or "silu"; or a function from the `[rows, w_in.shape[-1]]` projection to `[rows, i]`, which is not fused.
      bias_in: `[e, w_in.shape[-1]]`, or a pair.
      bias_out: `[e, h]`.
      adapter_ids: integers, `[...]`: each token's adapter. Any weight may be a `LowRank`, whose `a` and `b` then have a
        first axis of adapters. An id that names no adapter takes the weights alone.
      transpose_w: whether the weights have their last two axes swapped, as PyTorch stores them: `w_in` is then
        `[e, 2i, h]`, or a pair of `[e, i, h]`, and `w_out` is `[e, h, i]`. Neither is copied.
      axis_name: inside `shard_map`, the mesh axis (or axes) that both tokens and experts are split over. Ids are then
        global, and the layer exchanges the tokens.
      exchange: how sharded tokens reach sharded experts, with `axis_name` or on an explicit mesh. "all_gather" sends
        every token to every shard, "all_to_all" sends each shard only its own slots, and None takes the one that a
        model of the links finds faster.
      capacity_factor: the size of the exchange's buffers, over an even share of the slots, and twice that for
        "all_gather". Slots that do not fit go in further rounds, so it changes time and memory, and drops no token.
      quantize: "fp8" quantizes the float weights and the activations on the fly, at every batch size and for the
        gradient of `x` too. With 4-bit weights it is W4A8, whose gradient stays in 16 bits.
      implementation: "cutlass", "xla", or None for the fastest that can run.
    """
    options = checked_options(activation, quantize, transpose_w, implementation)
    function, tokens = options.activation, _tokens(x, expert_ids, gates)
    experts = checked_experts(tokens.x, w_in, w_out, bias_in, bias_out, options)
    tokens, experts = with_adapters(tokens, experts, (w_in, w_out), adapter_ids, transpose_w, bound_axes(axis_name))
    run: Callable[..., Array] = _cached_moe
    if callable(function) and not isinstance(function, jax.stages.Wrapped):
        known = _traced_on_mesh(options, tokens, experts)
        run, options = (_moe_with(known), options._replace(activation=known)) if known else (_moe, options)
    how = Exchange(exchange, capacity_factor, Rounding(tokens.x.dtype, options.quantize, implementation))
    return run(options, how, bound_axes(axis_name), _counts_rounds.get(), tokens, experts)


def checked_options(activation: Any, quantize: Any, transpose_w: Any, implementation: Implementation) -> Options:
    settings = jax.default_matmul_precision.value, jax.debug_nans.value or jax.debug_infs.value
    function, transpose_w = as_activation(activation), flag("transpose_w", transpose_w)
    return Options(function, check_quantize(quantize), transpose_w, implementation, *settings)


_counts_rounds = contextvars.ContextVar("counts_rounds", default=False)


def moe_rounds(x: ArrayLike, w_in: Any, w_out: Any, expert_ids: ArrayLike, gates: ArrayLike, **options: Any) -> Array:
    """Returns how many rounds the exchange of `moe` takes with these arguments, as an int32 scalar.

    It is 1 if every slot fits the first buffers, and otherwise that of the device with the most. Only the ids are read
    and sorted, so a training step can afford to log it. If it is often above 1, raise `capacity_factor`.
    """
    token = _counts_rounds.set(True)  # It takes `moe`'s own path, so that the two cannot size the buffers differently.
    try:
        return moe(x, w_in, w_out, expert_ids, gates, **options)
    finally:
        _counts_rounds.reset(token)


def _moe(
    options: Options, exchange: Exchange, manual_axes: MeshAxes, counts_rounds: bool, tokens: Tokens, experts: Experts
) -> Array:
    function, dtype = options.activation, tokens.x.dtype
    tokens = tokens._replace(gates=tokens.gates.astype(accumulator(dtype)))
    if needs_widening(tokens.x, tokens, experts) or (manual_axes and dtype == jnp.float16):
        options, (tokens, experts) = options._replace(widened=True), widened((tokens, experts))
    return run_sharded(
        functools.partial(run_experts, options),
        tokens,
        experts,
        exchange,
        manual_axes=manual_axes,
        elementwise=isinstance(function, Activation) and (not function.gated or isinstance(experts.w_in, tuple)),
        is_transposed=options.is_transposed,
        counts_rounds=counts_rounds,
    ).astype(jnp.int32 if counts_rounds else dtype)


def _jitted_moe() -> Callable[..., Array]:
    return jax.jit(functools.partial(_moe), static_argnums=(0, 1, 2, 3), inline=WHILE_TRACING)


_cached_moe = _jitted_moe()
# A function whose constants change in every call must not leave a program behind each time.
_moe_with = functools.lru_cache(8)(lambda _: _jitted_moe())


def _traced_on_mesh(options: Options, tokens: Tokens, experts: Experts) -> TracedFunction | None:
    """Traces the activation where the layer is one program, which each eager call would otherwise compile anew."""
    leaves = jax.tree.leaves((tokens, experts))
    mesh = mesh_of(*map(jax.typeof, leaves))
    if mesh.manual_axes or not (has_auto_axes(mesh) or any(any(spec_of(leaf)) for leaf in leaves)):
        return None
    width = sum(w.shape[1 if options.is_transposed(w) else 2] for w in halves(experts.w_in))
    projection = jax.ShapeDtypeStruct((tokens.expert_ids.size, width), tokens.x.dtype)
    return traced(options.activation, projection, may_differentiate=any(isinstance(a, jax.core.Tracer) for a in leaves))


def _expert_ids(expert_ids: ArrayLike) -> Array:
    ids = index_array("expert_ids", expert_ids)
    if ids.ndim == 0:
        raise ValueError("expert_ids must have shape [..., top_k], got a scalar: the top_k axis is missing.")
    return ids


def _tokens(x: ArrayLike, expert_ids: ArrayLike, gates: ArrayLike) -> Tokens:
    if isinstance(x, Quantized):
        raise TypeError(f"x is an {type(x).__name__}, but moe quantizes its tokens itself: pass x in 16 bits.")
    x, ids, gates = float_array("x", x), _expert_ids(expert_ids), float_array("gates", gates)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., h], got a scalar.")
    if ids.shape == x.shape[:-1]:
        raise ValueError(
            f"expert_ids must have shape [..., top_k], but {ids.shape} are the leading axes of x alone: the top_k axis "
            "is missing. For one expert to a token, pass expert_ids[..., None] and gates[..., None]."
        )
    if ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"expert_ids must have shape [..., top_k] with the leading axes of x, {x.shape[:-1]}, got {ids.shape}."
        )
    return Tokens(x, ids, with_shape("gates", gates, ids.shape, "that of expert_ids"))


def checked_experts(x: Array, w_in: Any, w_out: Any, bias_in: Any, bias_out: Any, options: Options) -> Experts:
    """Returns the weights without their adapters."""
    activation, transpose_w = options.activation, options.transpose_w
    w_in, w_out, h = _halves("w_in", base_of(w_in), factor), factor("w_out", base_of(w_out)), x.shape[-1]

    def stored(*axes: Any) -> tuple[Any, ...]:
        """Returns a weight's axes, from their usual order to the caller's, or back."""
        return (axes[0], axes[2], axes[1]) if transpose_w else axes

    def layout(*axes: str) -> str:
        return f"[{', '.join(stored(*axes))}]"

    if w_out.ndim != 3 or stored(*w_out.shape)[2] != h:
        raise ValueError(
            f"w_out must have shape {layout('e', 'i', 'h')} with h = x.shape[-1] = {h}, got {w_out.shape}."
        )
    e, i, _ = stored(*w_out.shape)

    paired, weights = isinstance(w_in, tuple), halves(w_in)
    if callable(activation):
        width, wanted = stored(*weights[0].shape)[2] if weights[0].ndim == 3 else 0, layout("e", "h", "width")
    elif paired and not activation.gated:
        one = layout("e", "h", "i")
        raise ValueError(f'w_in is a pair, but activation "{activation.name}" has no gate: pass one {one} array.')
    else:
        width, name = (2 * i, "2i") if activation.gated and not paired else (i, "i")
        wanted = f'{layout("e", "h", name)} for activation "{activation.name}"'
    for w in weights:
        meaning = f"{wanted}, as w_out is {layout('e', 'i', 'h')}"
        with_shape("each half of w_in" if paired else "w_in", w, stored(e, h, width), meaning)
        check_kinds(x, "w_in", w, transpose_w)
    check_kinds(x, "w_out", w_out, transpose_w)
    if len({isinstance(w, Quantized) and type(w) for w in weights}) > 1:
        raise TypeError(f"the halves of w_in must be quantized alike, got {' and '.join(map(repr, weights))}.")

    if bias_in is not None:
        bias_in = _bias_in(_halves("bias_in", bias_in, float_array), (e, width * len(weights)), paired)
    if bias_out is not None:
        bias_out = with_shape("bias_out", float_array("bias_out", bias_out), (e, h), "[e, h]")
    if transpose_w:
        w_in, w_out = jax.tree.map(lambda w: w.mT if _is_quantized(w) else w, (w_in, w_out), is_leaf=_is_quantized)
    return Experts(w_in, w_out, bias_in, bias_out)


def _is_quantized(weight: Any) -> bool:
    return isinstance(weight, Quantized)


def _bias_in(bias: Halves, shape: tuple[int, int], paired: bool) -> Halves:
    """Returns the bias of a projection with this joined `shape`, as a pair exactly if the weight is `paired`."""
    if not isinstance(bias, tuple):
        with_shape("bias_in", bias, shape, "one row of the projection for each expert")
        return (bias[:, : shape[1] // 2], bias[:, shape[1] // 2 :]) if paired else bias
    if shape[1] % 2:
        raise ValueError(f"bias_in is a pair, but the projection's width, {shape[1]}, is odd: pass one array.")
    for half in bias:
        with_shape("each half of bias_in", half, (shape[0], shape[1] // 2), "[e, i]")
    dtype = bias[0].dtype if bias[0].dtype == bias[1].dtype else jnp.float32
    gate, up = (half.astype(dtype) for half in bias)
    return (gate, up) if paired else jnp.concatenate([gate, up], 1)


def _halves(name: str, value: Any, checked: Callable[[str, Any], Any]) -> Any:
    if not isinstance(value, tuple | list):
        return checked(name, value)
    if len(value) != 2:
        raise ValueError(f"{name} must be an array or a (gate, up) pair, got a sequence of {len(value)}.")
    return checked(name, value[0]), checked(name, value[1])
