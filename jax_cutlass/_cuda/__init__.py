"""The CUDA kernels as traceable functions of one device's arrays.

They take any size, 0 included, and lower with neither a GPU nor the extension. They check nothing: matrices are
floats or quantized, indices and sizes int32, and scales float32.
"""

from jax_cutlass._cuda import compiler_pass
from jax_cutlass._cuda.adapters import (
    Factors,
    adapted_launches,
    factor_gradients,
    multiply_with_update,
    narrow_product,
    plan_with_update,
)
from jax_cutlass._cuda.block import Gating, block_launches
from jax_cutlass._cuda.call import TARGET
from jax_cutlass._cuda.column_sums import column_sums
from jax_cutlass._cuda.decode import Addends, Mlp, decode_launches
from jax_cutlass._cuda.dtypes import term_dtype, truncated
from jax_cutlass._cuda.multi import multi_product
from jax_cutlass._cuda.padding import pad_halves, unpad_halves
from jax_cutlass._cuda.plans.choose import always_quantizes_x
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.hand_over import beats_xla, gains_by_widening
from jax_cutlass._cuda.plans.persistent import is_busy
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.prepare import dequantized, fuses_activation
from jax_cutlass._cuda.products import activate_and_quantize, multiply, plan_of, sizes_of
from jax_cutlass._cuda.quantize import quantize
from jax_cutlass._cuda.routing import MAX_RANKED_EXPERTS, choose_experts, combine, combine_sparse, is_sparse, route
from jax_cutlass._cuda.weight_gradient import weight_gradient

__all__ = [
    "MAX_RANKED_EXPERTS",
    "TARGET",
    "Addends",
    "Factors",
    "Gating",
    "Mlp",
    "Sizes",
    "activate_and_quantize",
    "adapted_launches",
    "always_quantizes_x",
    "beats_xla",
    "block_launches",
    "choose_experts",
    "column_sums",
    "combine",
    "combine_sparse",
    "compiler_pass",
    "decode_launches",
    "dequantized",
    "factor_gradients",
    "fuses_activation",
    "gains_by_widening",
    "is_busy",
    "is_sparse",
    "multi_product",
    "multiply",
    "multiply_with_update",
    "narrow_product",
    "pad_halves",
    "plan_of",
    "plan_with_update",
    "quantize",
    "route",
    "sizes_of",
    "term_dtype",
    "this_gpu",
    "truncated",
    "unpad_halves",
    "weight_gradient",
]
