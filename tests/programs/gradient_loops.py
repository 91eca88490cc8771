"""Loops around weight gradients, as users write them, and some that only look like those."""

import jax
import jax.numpy as jnp
from jax import lax

import jax_cutlass as jc

LAYERS, GROUPS, SIDE, ROWS = 3, 4, 512, 384
SHAPES = (
    jax.ShapeDtypeStruct((LAYERS, GROUPS, SIDE, SIDE), jnp.float32),
    jax.ShapeDtypeStruct((2, ROWS, SIDE), jnp.bfloat16),
    jax.ShapeDtypeStruct((GROUPS,), jnp.int32),
)
"""The weights, the microbatches and the group sizes, which every program takes."""


def _product(x, w, sizes):
    return jc.grouped_matmul(x, w, sizes, implementation="cutlass")


def _gradient(weights, x, sizes):
    """That of one layer, or of a scan over a stack."""

    def loss(weights):
        layer = jax.checkpoint(lambda x, w: (_product(x, w, sizes), None))
        y, _ = lax.scan(layer, x, weights) if weights.ndim == 4 else layer(x, weights)
        return (y * x).astype(jnp.float32).sum()

    return jax.grad(loss)(weights)


def _summed(step):
    """`step(total, gradient)` gives the next total, and anything else to return."""

    def program(weights, microbatches, sizes):
        return lax.scan(lambda total, x: step(total, _gradient(weights, x, sizes)), weights / 4, microbatches)

    return program


def _filled(first, stop, place, *, reads=False):
    """A loop writes gradients to a stack of ones, at `place(i)`."""

    def program(weights, microbatches, sizes):
        def write(i, stack):
            x = microbatches[i % 2] * (stack[-1, 0, 0, 0].astype(jnp.bfloat16) if reads else 1)
            gradient = _gradient(weights[0], x, sizes)
            return lax.dynamic_update_index_in_dim(stack, gradient, place(i), 0, allow_negative_indices=False)

        return weights / 4 + lax.fori_loop(first, stop, write, jnp.ones_like(weights))

    return program


def _second_from_the_first(weights, microbatches, sizes):
    """The sum's other term is made from the loop's results."""
    x, y = microbatches

    def layer(x, w):
        return _product(x, w, sizes), _gradient(w, x, sizes)

    x, first = lax.scan(layer, x, weights)
    return lax.scan(lambda x, w: layer(x + y, w), x, weights)[1] + first


def _of_layers(quantize):
    def program(weights, microbatches, sizes):
        ids = (jnp.arange(2 * ROWS).reshape(ROWS, 2) * 7) % 5

        def loss(weights, x):
            def layer(x, own):
                options = {"activation": "relu", "quantize": quantize, "implementation": "cutlass"}
                return x + jc.moe(x, *own, ids, jnp.ones(ids.shape), **options), None

            return (lax.scan(jax.checkpoint(layer), x, weights)[0] * x).astype(jnp.float32).sum()

        def add(totals, x):
            return jax.tree.map(jnp.add, totals, jax.grad(loss)((weights, weights[::-1]), x)), None

        return jnp.stack(lax.scan(add, (weights / 4, weights / 8), microbatches)[0])

    return program


_add = _summed(lambda total, gradient: (total + gradient, None))

PROGRAMS = {
    "microbatches": (_add, 1, 0),
    "moe": (_of_layers(None), 2, 0),
    "moe in FP8": (_of_layers("fp8"), 2, 0),
    "one layer": (lambda weights, *others: _add(weights[0], *others), 1, 0),
    "float32": (lambda weights, x, sizes: _add(weights, x.astype(jnp.float32), sizes), 1, 0),
    "one microbatch": (lambda weights, x, sizes: _gradient(weights, x[0], sizes), 0, 1),
    "loops with one body": (lambda w, x, sizes: _gradient(w, x[0], sizes) + _gradient(w, x[1], sizes), 0, 2),
    "dependent loops": (_second_from_the_first, 1, 1),
    "mean": (_summed(lambda total, gradient: (total + gradient / 2, None)), 0, 1),
    "gradient read": (_summed(lambda total, gradient: (total + gradient, gradient.max())), 0, 1),
    "total read": (_summed(lambda total, gradient: (total + gradient, total.max())), 0, 1),
    "every slice": (_filled(0, LAYERS, lambda i: i), 0, 1),
    "late start": (_filled(1, LAYERS, lambda i: i), 0, 0),
    "early end": (_filled(0, LAYERS - 1, lambda i: i), 0, 0),
    "shifted slices": (_filled(0, LAYERS, lambda i: i + 1), 0, 0),
    "stack read": (_filled(0, LAYERS, lambda i: i, reads=True), 0, 0),
}
"""Each with the number of its calls that should add to a sum, and of its stacks that should be left uncleared."""
