"""Plain JAX on irregular work. Its batched product takes only groups of equal size."""

import jax.numpy as jnp

from benchmarks.case import Compilation, pairs


def scatter_atomically(x, w, sizes, gather, scatter, row_scale):
    rows = (x[gather].reshape(len(w), -1, x.shape[1]) @ w).reshape(len(gather), -1) * row_scale[:, None]
    return jnp.zeros((len(x), rows.shape[1]), jnp.float32).at[scatter].add(rows.astype(jnp.float32)).astype(x.dtype)


@Compilation(options={"xla_gpu_deterministic_ops": True})
def scatter_in_order(**operands):
    return scatter_atomically(**operands)


def multi(**operands):
    return [jnp.dot(x, w) for x, w in pairs(operands)]
