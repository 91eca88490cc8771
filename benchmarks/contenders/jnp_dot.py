"""XLA's dense product, for which it tunes cuBLAS against kernels of its own."""

import jax.numpy as jnp


def dense_by_default(x, w):
    return jnp.dot(x, w)
