"""What JAX has built in."""

import jax


def product(x, w, sizes):
    return jax.lax.ragged_dot(x, w, sizes)
