"""What the operations that stand for XLA's dots share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_cutlass._core.op import Op, Operands, unless_16_bit
from jax_cutlass._formats import is_float, unless_kernels_take
from jax_cutlass._formats.recipes import Quantization
from jax_cutlass._product import Arithmetic
from jax_cutlass._rules.products.portable import accumulator

Preset = lax.DotAlgorithmPreset

DENSE = "a plain dense product, which XLA hands to cuBLAS"

_BFLOAT16, _FLOAT16 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)
_OWN = {
    dtype: (preset, preset.name, lax.DotAlgorithm(dtype, dtype, jnp.float32))
    for dtype, preset in ((_BFLOAT16, Preset.BF16_BF16_F32), (_FLOAT16, Preset.F16_F16_F32))
}
"""The names of the kernels' arithmetic on each dtype. `jax.default_matmul_precision` holds a string."""
_WIDER = (Preset.DEFAULT, Preset.TF32_TF32_F32, Preset.TF32_TF32_F32_X3, Preset.F32_F32_F32)
_SAME = {
    _BFLOAT16: (*_OWN[_BFLOAT16], *_WIDER, Preset.BF16_BF16_F32_X3, Preset.BF16_BF16_F32_X6, Preset.BF16_BF16_F32_X9),
    _FLOAT16: (*_OWN[_FLOAT16], *_WIDER),
}
"""The algorithms that come to the same on each dtype: they round no operand, and sum in float32."""
_TF32 = (
    *(None, lax.Precision.DEFAULT, "default", "fastest", "bfloat16", Preset.DEFAULT, Preset.DEFAULT.name),
    *(lax.Precision.HIGH, "high", "tensorfloat32", "bfloat16_3x", Preset.TF32_TF32_F32, Preset.TF32_TF32_F32.name),
)
"""The precisions at which `jnp.dot` multiplies float32 in TF32 on a GPU."""


def unless_multiplied(dtype: DTypeLike, weights: Any, precision: Any, quantize: Quantization = None) -> str | None:
    """Serves as `Op.unsupported` for the kernels that multiply an `x` of `dtype` by each of `weights`."""
    if dtype != jnp.float32 or quantize or not all(map(is_float, weights)):
        return unless_16_bit(dtype) or unless_kernels_take(weights, dtype)
    if all(each in _TF32 for each in (precision if type(precision) is tuple else (precision,))):
        return None
    return f"the kernels do not follow precision={precision} on float32, which they multiply in TF32: leave it out"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DotOp(Arithmetic, Op[Operands]):
    # Read while tracing, as jnp.dot does: a `jax.default_matmul_precision` block has ended by the time of lowering.
    precision: Any = dataclasses.field(default_factory=lambda: jax.default_matmul_precision.value)

    def _element(self, dtype: DTypeLike) -> jnp.dtype:
        """Returns the dtype in which the kernels would multiply operands of `dtype`."""
        named = (element for element, names in _OWN.items() if dtype == jnp.float32 and self.precision in names)
        return next(named, jnp.dtype(dtype))

    def _unless_multiplied(self, dtype: DTypeLike, w: Any = None) -> str | None:
        """`unsupported`, for float operands of `dtype`. Only kernels that take TF32 give their other factor, `w`."""
        element = self._element(dtype)
        if w is not None and element == jnp.float32:
            return unless_multiplied(element, (w,), self.precision)
        if isinstance(self.precision, lax.DotAlgorithm | Preset) and self.precision not in _SAME.get(element, ()):
            return f"the kernels do not follow precision={self.precision} on {jnp.dtype(dtype)}: leave it out"
        return unless_16_bit(element)

    def _dot(self, subscripts: str, a: Array, b: Array, *, final: bool = False) -> Array:
        """A `final` sum is rounded by the dot itself, which spares a GPU the pass over a float32 copy."""
        dtype = a.dtype if final and a.dtype == self.out_dtype else accumulator(a.dtype)
        # Not every platform knows every name for its default.
        precision = None if self.precision in _SAME.get(a.dtype, ()) else self.precision
        return jnp.einsum(subscripts, a, b, precision=precision or lax.Precision.DEFAULT, preferred_element_type=dtype)
