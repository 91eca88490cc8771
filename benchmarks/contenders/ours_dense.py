"""`jc.matmul`: its kernels on either layout of the weights, and whatever it chooses by default."""

import jax_cutlass as jc
from benchmarks.case import Layout
from benchmarks.contenders.ours import IMPLEMENTATION


def dense(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


@Layout(before=lambda x, w: {"x": x, "w": w.T})
def dense_transposed(x, w):
    return jc.matmul(x, w, transpose_w=True, implementation=IMPLEMENTATION)


def dense_by_default(x, w):
    return jc.matmul(x, w)
