"""`accumulate_gradients`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.weight_uses import is_watching_weights
from jax_cutlass._rules.accumulate.jaxprs import Values, traced
from jax_cutlass._rules.accumulate.loop import accumulate
from jax_cutlass._rules.accumulate.uses import check_uses


def accumulate_gradients(
    loss: Callable[..., Any], where: Any, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Returns `step(params, microbatches, *args)`, which gives each microbatch's value and the sum of their gradients.

    It is `jax.value_and_grad(loss)(params, microbatch, *args)`, scanned over the leading axis of `microbatches`, in
    fewer passes over memory. Each marked weight is cast or quantized once for the step, its gradient's kernel adds
    into the sum, and data-parallel gradients are all-reduced once. Call it under `jax.jit`. It has no derivative.

    Args:
      loss: a function of `(params, microbatch, *args)` that returns a scalar.
      where: marks the leaves of `params` that are weights of this library's products. It is a tree of bools like
        `params` or a prefix of it, or a function from `params` to one. On its way to a product, a marked leaf may be
        cast, transposed, indexed, scanned over, resharded and passed to `shard_map`. Any other use raises `TypeError`.
      has_aux: whether `loss` returns `(value, aux)`.

    Returns:
      The function `step`. It returns `(values, gradients)`: the values, or `(values, aux)`, stacked, and the gradients
      summed in float32, with the structure and sharding of `params`. They are sums, not means.
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of (params, microbatch, *args), got {type(loss).__name__}.")
    has_aux = check.flag("has_aux", has_aux)

    def step(params: Any, microbatches: Any, *args: Any) -> tuple[Any, Any]:
        (leaves, structure), names = jax.tree.flatten(params), _marked_names(where, params)
        stacks, batch_structure = _stacks(microbatches)
        one = [_one_of(stack) for stack in stacks]
        trees = []

        def flat_loss(leaves: Values, slices: Values) -> Values:
            microbatch = jax.tree.unflatten(batch_structure, slices)
            results, tree = jax.tree.flatten(loss(jax.tree.unflatten(structure, leaves), microbatch, *args))
            trees.append(tree)
            return results

        with is_watching_weights(True):
            forward = traced(flat_loss, leaves, one)
        check_uses(forward.jaxpr, [None] * len(forward.constants) + names + [None] * len(one))

        def gradients_first(leaves: Values, slices: Values) -> Values:
            def of(leaves: Values) -> Any:
                return jax.tree.unflatten(trees[0], forward(*leaves, *slices))

            value, gradients = jax.value_and_grad(of, has_aux=has_aux)(leaves)
            return [*gradients, *jax.tree.leaves(value)]

        jaxpr, constants = traced(gradients_first, leaves, one)
        marked = [i for i, name in enumerate(names, len(constants)) if name]
        run = jax.jit(functools.partial(accumulate, jaxpr, len(leaves), marked), inline=WHILE_TRACING)
        gradients, values = run(*jax.tree.map(_constant, ([*constants, *leaves], stacks)))
        return jax.tree.unflatten(trees[0], values), jax.tree.unflatten(structure, gradients)

    return step


def _constant(value: Any) -> Any:
    return _undifferentiated(value) if isinstance(value, jax.Array) else value


@jax.custom_jvp
def _undifferentiated(array: jax.Array) -> jax.Array:
    return array


@_undifferentiated.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    # The rewritten loop has lost the loss's custom derivatives, so its own would be silently wrong.
    raise NotImplementedError("accumulate_gradients has no derivative: scan jax.value_and_grad(loss) instead.")


def _marked_names(where: Any, params: Any) -> list[str | None]:
    """Returns the name of each leaf that is marked, and None for the others."""
    # A mask that is a copy of a model can be called too, but is a container where a function is a leaf.
    is_function = callable(where) and all(map(callable, jax.tree.leaves(where)))
    mask = where(params) if is_function else where
    if others := [mark for mark in jax.tree.leaves(mask) if not isinstance(mark, bool | np.bool_)]:
        raise TypeError(
            f"where must be a tree of Python bools, or a function that returns one, got {others[0]!r} in it."
        )
    try:
        marks = jax.tree.leaves(jax.tree.broadcast(mask, params))
    except ValueError as error:
        raise ValueError(f"where must have the structure of params, or of a prefix of it: {error}") from None
    names = []
    for (path, leaf), mark in zip(jax.tree.leaves_with_path(params), marks, strict=True):
        name = f"params{jax.tree_util.keystr(path)}"
        if not jnp.issubdtype(dtype := check.as_array(name, leaf).dtype, jnp.inexact):
            raise TypeError(f"{name} is {dtype}, which has no gradient: pass it after the microbatches instead.")
        names.append(name if mark else None)
    return names


def _stacks(microbatches: Any) -> tuple[Values, Any]:
    leaves, structure = jax.tree.flatten(microbatches)
    stacks = [check.as_array("each leaf of microbatches", leaf) for leaf in leaves]
    if len({stack.shape[:1] for stack in stacks}) != 1 or not stacks[0].shape:
        raise ValueError(
            "microbatches must hold arrays that share a leading axis, with one entry for each microbatch, got shapes "
            f"{[stack.shape for stack in stacks]}. For a single microbatch, pass a[None]."
        )
    return stacks, structure


def _one_of(stack: jax.Array) -> Any:
    aval = jax.typeof(stack)
    spec = aval.sharding.spec
    if any(spec.partitions[:1]):
        raise ValueError(
            f"microbatches run in turn, so their leading axis cannot be sharded, got {aval}. Shard the next one."
        )
    return aval.update(
        shape=aval.shape[1:], sharding=aval.sharding.update(spec=spec.update(partitions=spec.partitions[1:]))
    )
