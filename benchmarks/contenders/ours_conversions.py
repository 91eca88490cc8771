"""jax_cutlass's conversions between floats and each format. A format's functions are named `<conversion>_<format>`."""

from functools import partial

import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.case import Layout

QUANTIZERS = {
    "fp8": jc.quantize_fp8,
    "fp8_channel": partial(jc.quantize_fp8, block=(1, None)),
    "int4": jc.quantize_int4,
    "int4_32_zeros": partial(jc.quantize_int4, group_size=32, symmetric=False),
    "int4_channel": partial(jc.quantize_int4, group_size=None),
    "mxfp4": jc.quantize_fp4,
    "nvfp4": partial(jc.quantize_fp4, format="nvfp4"),
}


def _functions(format, quantize):
    def floats(output, arguments):
        return output.dequantize(implementation="xla")

    def quantized(a):
        return {"a": a, "q": quantize(a)}

    return {
        f"quantize_{format}": Layout(after=floats)(lambda a: quantize(a)),
        f"requantize_{format}": Layout(quantized, floats)(lambda a, q: q.requantize(a)),
        f"dequantize_{format}": Layout(quantized)(lambda a, q: q.dequantize(jnp.bfloat16)),
    }


for _item in QUANTIZERS.items():
    globals().update(_functions(*_item))
