"""Flax layers on the library's products: NNX here, Linen in `jax_cutlass.flax.linen`."""

try:
    import flax as _flax  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "flax":
        raise
    raise ModuleNotFoundError("jax_cutlass.flax needs Flax: pip install 'jax-cutlass[flax]'", name="flax") from _error

from jax_cutlass.flax import linen
from jax_cutlass.flax._nnx import GroupedLinear, Linear, MoE
from jax_cutlass.flax._quantize import QuantizedWeight, quantize_model

__all__ = ["GroupedLinear", "Linear", "MoE", "QuantizedWeight", "linen", "quantize_model"]
