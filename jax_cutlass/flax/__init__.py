"""Flax layers on the library's products: NNX here, Linen in `jax_cutlass.flax.linen`."""

import jax as _jax

try:
    from flax import nnx as _flax_nnx  # noqa: F401
except ImportError as _error:
    if isinstance(_error, ModuleNotFoundError) and _error.name == "flax":
        raise ModuleNotFoundError(
            "jax_cutlass.flax needs Flax: pip install 'jax-cutlass[flax]'", name="flax"
        ) from _error
    raise ImportError(
        f"Flax cannot be imported beside JAX {_jax.__version__}: {_error}. It uses JAX's internals, so their versions "
        "must match: pip install 'jax-cutlass[flax]' takes a pair that does. The rest of jax_cutlass needs no Flax.",
        name="flax",
    ) from _error

from jax_cutlass import _formats
from jax_cutlass._formats import flax_state as _flax_state
from jax_cutlass.flax import linen
from jax_cutlass.flax._adapters import add_adapters, merge_adapters
from jax_cutlass.flax._kernel_format import QuantizedWeight
from jax_cutlass.flax._layers import MoEAux
from jax_cutlass.flax._nnx import GroupedLinear, Linear, MoE
from jax_cutlass.flax._quantize import quantize_model

for _kind in (_formats.CompressedArray, _formats.Fp4Array, _formats.Fp8Array, _formats.Int4Array):
    _flax_state.register(_kind)

__all__ = [
    "GroupedLinear",
    "Linear",
    "MoE",
    "MoEAux",
    "QuantizedWeight",
    "add_adapters",
    "linen",
    "merge_adapters",
    "quantize_model",
]
