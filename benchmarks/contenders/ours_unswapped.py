"""jax_cutlass on FP8, with its second main loop."""

import functools

from benchmarks.case import Compilation
from benchmarks.contenders import ours_quantized
from jax_cutlass._cuda.gpu import forced_family


def _unswapped(function):
    copy = functools.wraps(function)(functools.partial(function))  # It keeps the function's `Layout`.
    return Compilation(context=lambda: forced_family("unswapped"))(copy)


dense_fp8 = _unswapped(ours_quantized.dense_fp8)
product_fp8 = _unswapped(ours_quantized.product_fp8)
moe_fp8 = _unswapped(ours_quantized.moe_fp8)
moe_quantizing = _unswapped(ours_quantized.moe_quantizing)
