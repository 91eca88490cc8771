"""jax_cutlass on FP8, INT4 and FP4."""

import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.case import Layout
from benchmarks.contenders.ours import IMPLEMENTATION

in_fp8 = Layout(before=lambda x, w, **rest: {"x": jc.quantize_fp8(x, block=(1, 128)), "w": jc.quantize_fp8(w), **rest})


@in_fp8
def dense_fp8(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


@Layout(before=lambda x, w: {"x": x, "w": jc.quantize_int4(w)})
def dense_int4(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


def _per_channel(x, w):
    x, w = (jc.quantize_fp8(a, block=(1, None), contract_axis=axis) for a, axis in ((x, -1), (w, -2)))
    return {"x": x, "w": w}


@Layout(before=_per_channel)
def dense_fp8_per_channel(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


@Layout(before=lambda x, w: {"x": x, "w": jc.quantize_fp4(w, format="mxfp4")})
def dense_mxfp4(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


@Layout(before=lambda x, w: {"x": x, "w": jc.quantize_fp4(w, format="nvfp4")})
def dense_nvfp4(x, w):
    return jc.matmul(x, w, implementation=IMPLEMENTATION)


def _w4a8(quantize):
    arrange = Layout(before=lambda x, w: {"x": x, "w": quantize(w)})
    return arrange(lambda x, w: jc.matmul(x, w, quantize="fp8", implementation=IMPLEMENTATION))


dense_int4_a8, dense_mxfp4_a8 = map(_w4a8, (jc.quantize_int4, jc.quantize_fp4))


@in_fp8
def product_fp8(x, w, sizes):
    return jc.grouped_matmul(x, w, sizes, implementation=IMPLEMENTATION)


@Layout(before=lambda x, w, **rest: {"x": x.astype(jnp.float8_e4m3fn), "w": w.mT.astype(jnp.float8_e5m2), **rest})
def plain(x, w, sizes, c):
    return jc.grouped_matmul(x, w, sizes, c=c, transpose_w=True, out_dtype=c.dtype, implementation=IMPLEMENTATION)


@Layout(after=lambda output, arguments: output.dequantize())
def quantize(a):
    return jc.quantize_fp8(a, block=(1, 128), implementation=IMPLEMENTATION)
