"""What the operations that stand for XLA's dots share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cutlass._core.kernel import Kernel, Operands
from jax_cutlass._kernels.portable import accumulator


@dataclasses.dataclass(frozen=True, kw_only=True)
class DotKernel(Kernel[Operands]):
    out_dtype: jnp.dtype
    # Read while tracing, as jnp.dot does: a `jax.default_matmul_precision` block has ended by the time of lowering.
    precision: Any = dataclasses.field(default_factory=lambda: jax.default_matmul_precision.value)

    def unsupported(self, operands: Any) -> str | None:
        if isinstance(self.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            return f"the kernels do not follow precision={self.precision}: leave it out"
        return None

    def _dot(self, subscripts: str, a: Array, b: Array, *, final: bool = False) -> Array:
        """A `final` sum is rounded by the dot itself, which spares a GPU the pass over a float32 copy."""
        dtype = a.dtype if final and a.dtype == self.out_dtype else accumulator(a.dtype)
        precision = self.precision or lax.Precision.DEFAULT
        return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)
