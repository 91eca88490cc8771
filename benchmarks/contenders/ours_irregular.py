"""jax_cutlass on tiny groups, odd row lengths and problems of mixed sizes."""

import functools

import jax_cutlass as jc
from benchmarks.case import Compilation, pairs
from benchmarks.contenders.ours import IMPLEMENTATION, product
from jax_cutlass._cuda.plans.gpu import forced_family


def scatter_in_order(x, w, sizes, **options):
    return jc.grouped_matmul(x, w, sizes, num_rows=len(x), implementation=IMPLEMENTATION, **options)


scatter_atomically = functools.partial(scatter_in_order, deterministic=False)


def scattered_product(x, w, sizes, **options):
    return jc.grouped_matmul(x, w, sizes, implementation=IMPLEMENTATION, **options)


@Compilation(context=lambda: forced_family("large"))
def padded_product(**operands):
    return product(**operands)


def multi(**operands):
    return jc.multi_matmul(*zip(*pairs(operands), strict=True), implementation=IMPLEMENTATION)
