"""The CUDA kernels as traceable functions of one device's arrays.

They take any size, 0 included, and lower with neither a GPU nor the extension. They check nothing: matrices are
bfloat16, float16 or quantized, indices and sizes int32, and scales float32.
"""

from jax_cutlass._cuda.call import TARGETS
from jax_cutlass._cuda.dispatch import (
    activated_product,
    activation_gradient,
    beats_xla,
    fuses_activation,
    grouped_product,
    weight_gradient,
)
from jax_cutlass._cuda.multi import multi_product
from jax_cutlass._cuda.quantized import quantize
from jax_cutlass._cuda.routing import combine, route

__all__ = [
    "TARGETS",
    "activated_product",
    "activation_gradient",
    "beats_xla",
    "combine",
    "fuses_activation",
    "grouped_product",
    "multi_product",
    "quantize",
    "route",
    "weight_gradient",
]
