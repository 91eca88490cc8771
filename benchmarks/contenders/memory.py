"""XLA's plainest passes over memory, which show what the card can do."""

import jax.numpy as jnp

from benchmarks.case import Layout


def read(a):
    return a.astype(jnp.float32).sum(1)


@Layout(after=lambda output, arguments: -output)
def copy(a):
    return -a
