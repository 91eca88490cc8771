"""Spreads a mixture-of-experts layer over devices: over a manual axis, or as the types on an explicit mesh say."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutlass._core import on_shards, spec_of
from jax_cutlass._core.collectives import psum
from jax_cutlass._core.derivative import with_derivative_of
from jax_cutlass._core.sharding import MeshAxes, mesh_axes, mesh_of, partition_spec, reshard
from jax_cutlass._formats import halves, leaf_specs, logical_spec
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.products.portable import accumulator
from jax_cutlass._rules.sharding.auto_axes import free_auto_axes, marked, missing_rows, padded
from jax_cutlass._rules.sharding.exchange import Exchange
from jax_cutlass._rules.sharding.fsdp import Rounding
from jax_cutlass._rules.sharding.split_weights import experts_as_stored
from jax_cutlass._rules.sharding.transport import Layer

AxisName = str | MeshAxes


def bound_axes(axis_name: AxisName | None) -> MeshAxes:
    """Returns `axis_name` as a tuple, once it is known to be in scope."""
    axes = mesh_axes(axis_name)
    try:
        lax.axis_size(axes)
    except NameError:
        raise ValueError(
            f"axis_name {axis_name!r} is not bound: call the layer inside a jax.shard_map over that axis. "
            "On an explicit mesh, leave axis_name out and shard the arguments."
        ) from None
    return axes


def run_sharded(
    layer: Layer,
    tokens: Tokens,
    experts: Experts,
    exchange: Exchange,
    *,
    manual_axes: MeshAxes,
    elementwise: bool,
    is_transposed: Callable[[Any], bool],
    counts_rounds: bool = False,
) -> Array:
    """Runs `layer` on each device's share. The result is sharded like `x`.

    An enclosing `shard_map` has split both tokens and experts over `manual_axes`. On explicit mesh axes, tokens and
    experts stay where they are. So does `i`, on axes that shard neither, if the activation is `elementwise` in the
    columns of `w_in`. Whatever else is sharded is gathered first, as FSDP wants. `Auto` axes split the tokens.

    With `counts_rounds`, the result is instead the most rounds that the exchange takes on any device.
    """
    mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((tokens, experts))))

    def stored(weight: Any, *dimensions: MeshAxes) -> tuple[MeshAxes, ...]:
        """Returns a weight's dimensions, from their usual order to its own, or back."""
        return (dimensions[0], dimensions[2], dimensions[1]) if is_transposed(weight) else dimensions

    x_spec = spec_of(tokens.x)
    w_in_spec, w_out_spec = (stored(w, *logical_spec(halves(w)[0])) for w in (experts.w_in, experts.w_out))
    token_axes = sum(x_spec[:-1], ())
    expert_axes = w_out_spec[0] or w_in_spec[0]
    inner_axes = _without(w_out_spec[1], token_axes + expert_axes) or _without(w_in_spec[2], token_axes + expert_axes)
    if all(mesh.shape[axis] == 1 for axis in inner_axes):
        inner_axes = ()
    if inner_axes and not elementwise:
        raise ValueError(
            f"w_in and w_out shard the experts' inner dimension over {inner_axes}, which needs each device to hold "
            "matching gate and up columns. Pass w_in as the pair (w_gate, w_up) with a named activation, "
            "or reshard the weights so that this dimension is whole."
        )
    summed_axes = _without(expert_axes, token_axes) + inner_axes
    exchange_axes = tuple(axis for axis in expert_axes if axis in token_axes)

    def local(tokens: Tokens, weights: tuple[Experts, list[Any]]) -> Array:
        experts = from_copies(exchange.rounding, tokens.x, *weights)
        experts = experts_as_stored(experts, tokens.x.dtype, elementwise, is_transposed)
        if inner_axes and experts.bias_out is not None:  # Each shard adds the bias, and the shards are summed.
            share = experts.bias_out.astype(accumulator(tokens.x.dtype)) / lax.axis_size(inner_axes)
            experts = experts._replace(bias_out=share)
        if counts_rounds:
            rounds = exchange.count_rounds(tokens, experts, manual_axes + exchange_axes, manual_axes + expert_axes)
            rounds = lax.pmax(rounds, manual_axes + expert_axes) if manual_axes + exchange_axes else rounds
            return jnp.zeros_like(tokens.x, jnp.int32, (*tokens.x.shape[:-1], 1)) + rounds
        if manual_axes or expert_axes:
            y = exchange.run(layer, tokens, experts, manual_axes + exchange_axes, manual_axes + expert_axes)
        else:
            y = layer(tokens, experts)
        return psum(y, summed_axes) if summed_axes else y

    def spec(weight: Any, *dimensions: MeshAxes) -> Any:
        axes = stored(weight, expert_axes, *dimensions) if len(dimensions) == 2 else (expert_axes, *dimensions)
        return leaf_specs(weight, partition_spec(*axes))

    expert_specs = Experts(
        w_in=spec(experts.w_in, (), inner_axes),
        w_out=spec(experts.w_out, inner_axes, ()),
        bias_in=spec(experts.bias_in, inner_axes),
        bias_out=spec(experts.bias_out, ()),
    )
    weights, specs = ((*halves(each.w_in), each.w_out) for each in (experts, expert_specs))
    copies = list(map(exchange.rounding.copy_to_gather, weights, specs))
    y = on_token_shards(local, tokens, (experts, copies), (expert_specs, list(map(leaf_specs, copies, specs))))
    if counts_rounds:
        return y.max(initial=1)
    return reshard(y, mesh, partition_spec(*x_spec)) if x_spec[-1] else y


def from_copies(rounding: Rounding, x: Array, experts: Experts, copies: list[Any]) -> Experts:
    """Returns the experts, with their values from the copies that were gathered in their place."""
    *w_in, w_out = map(functools.partial(rounding.from_copy, x), (*halves(experts.w_in), experts.w_out), copies)
    in_fp8 = tuple(copy if isinstance(copy, tuple) else None for copy in copies)
    experts = experts._replace(w_in=tuple(w_in) if len(w_in) == 2 else w_in[0], w_out=w_out)
    return experts._replace(in_fp8=in_fp8) if any(in_fp8) else experts


def on_token_shards(local: Layer, rows: Any, weights: Any, weight_specs: Any) -> Array:
    """Returns `on_shards`, with the tokens split as their type says, and one of their dimensions over any `Auto` axes
    too. `rows` is a tuple of arrays with a row for each token, and starts with `x`.
    """

    def run(function: Layer, rows: Any, axes: list[MeshAxes]) -> Array:
        spec = partition_spec(*axes, ())
        return on_shards(function, (rows, weights), (spec, weight_specs), spec)

    def on_some_tokens(rows: Any, weights: Any) -> Array:
        (x, *others), tree = jax.tree.flatten(rows)
        x = with_derivative_of(marked(lax.stop_gradient(x)), x)
        return local(jax.tree.unflatten(tree, [x, *others]), weights)

    def filled(array: Array) -> Array:
        """The padding's ids name no expert, and its rows have a norm."""
        return padded(array, dimension, missing, -1)

    mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((rows, weights))))
    shape, axes, auto_axes = rows[0].shape, list(spec_of(rows[0])[:-1]), free_auto_axes(mesh)
    if auto_axes and not any(axis for array in jax.tree.leaves(rows) for axis in spec_of(array)):
        rows, axes = jax.tree.map(lambda array: array.reshape(math.prod(shape[:-1]), array.shape[-1]), rows), [()]
    choices = [(missing_rows(rows[0].shape[d], mesh, each, auto_axes), d) for d, each in enumerate(axes)]
    if not any(count is not None for count, _ in choices):
        return (y := run(local, rows, axes)).reshape(*shape[:-1], y.shape[-1])
    missing, dimension = min((count, d) for count, d in choices if count is not None)
    axes[dimension] += auto_axes
    y = run(on_some_tokens, jax.tree.map(filled, rows), axes)
    return (lax.slice_in_dim(y, 0, -missing, axis=dimension) if missing else y).reshape(*shape[:-1], y.shape[-1])


def _without(axes: MeshAxes, others: MeshAxes) -> MeshAxes:
    return tuple(axis for axis in axes if axis not in others)
