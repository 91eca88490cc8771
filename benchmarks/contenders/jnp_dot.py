"""XLA's dense product, for which it tunes cuBLAS against kernels of its own."""

import jax.numpy as jnp

from benchmarks.case import Compilation


def dense_by_default(x, w):
    return jnp.dot(x, w)


@Compilation(options={"xla_gpu_enable_triton_gemm": False})
def dense_by_cublas(x, w):
    return jnp.dot(x, w)
