"""jax_cutlass, through its public functions."""

import jax

import jax_cutlass as jc
from benchmarks.case import Compilation
from jax_cutlass._cuda.plans.gpu import forced_capability

# Forced, so that a missing extension is an error and not a slow figure.
IMPLEMENTATION = "cutlass" if jax.default_backend() == "gpu" else "xla"


def product(x, w, sizes, gather=None, c=None):
    return jc.grouped_matmul(x, w, sizes, gather=gather, c=c, implementation=IMPLEMENTATION)


@Compilation(context=lambda: forced_capability("8.6"))
def product_as_on_ampere(**operands):
    return product(**operands)


# XLA drops the forward product, which these two do not return.
def input_gradient(x, w, sizes, dy):
    return jax.vjp(lambda x: product(x, w, sizes), x)[1](dy)[0]


def weight_gradient(x, w, sizes, dy):
    return jax.vjp(lambda w: product(x, w, sizes), w)[1](dy)[0]


def moe(x, w_in, w_out, expert_ids, gates):
    return jc.moe(x, w_in, w_out, expert_ids, gates, implementation=IMPLEMENTATION)
