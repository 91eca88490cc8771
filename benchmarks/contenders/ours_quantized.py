"""jax_cutlass on FP8 and INT4."""

import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.case import Layout
from benchmarks.contenders.ours import IMPLEMENTATION

in_fp8 = Layout(before=lambda x, w, **rest: {"x": jc.quantize_fp8(x, block=(1, 128)), "w": jc.quantize_fp8(w), **rest})


def _with_weights(quantize):
    return Layout(before=lambda w_in, w_out, **rest: {"w_in": quantize(w_in), "w_out": quantize(w_out), **rest})


@in_fp8
def dense_fp8(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


@Layout(before=lambda x, w: {"x": x, "w": jc.quantize_int4(w)})
def dense_int4(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


@in_fp8
def product_fp8(x, w, sizes):
    return jc.grouped_matmul(x, w, sizes, implementation=IMPLEMENTATION)


@Layout(before=lambda x, w, **rest: {"x": x.astype(jnp.float8_e4m3fn), "w": w.mT.astype(jnp.float8_e5m2), **rest})
def plain(x, w, sizes, c):
    return jc.grouped_matmul(x, w, sizes, c=c, transpose_w=True, out_dtype=c.dtype, implementation=IMPLEMENTATION)


@Layout(after=lambda output, arguments: output.dequantize())
def quantize(a):
    return jc.quantize_fp8(a, block=(1, 128), implementation=IMPLEMENTATION)


@_with_weights(jc.quantize_fp8)
def moe_fp8(**arguments):
    return jc.moe(**arguments, implementation=IMPLEMENTATION)


@_with_weights(lambda w: jc.quantize_int4(w, group_size=32))
def moe_int4(**arguments):
    return jc.moe(**arguments, implementation=IMPLEMENTATION)


def moe_quantizing(**arguments):
    return jc.moe(**arguments, quantize="fp8", implementation=IMPLEMENTATION)
