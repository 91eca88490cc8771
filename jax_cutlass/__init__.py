"""CUTLASS kernels for JAX: grouped matrix products and mixture-of-experts layers."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from jax_cutlass._activations import SwiGLU
from jax_cutlass._api.accumulate import accumulate_gradients
from jax_cutlass._api.block import moe_block
from jax_cutlass._api.dense import dot_general, matmul
from jax_cutlass._api.export import export_checks
from jax_cutlass._api.grouped import grouped_matmul, ragged_dot
from jax_cutlass._api.moe import Routing, moe, moe_rounds, route
from jax_cutlass._api.multi import multi_matmul
from jax_cutlass._api.quantize import quantize_fp8
from jax_cutlass._api.ragged import ragged_dot_general
from jax_cutlass._api.router import Router, choose_experts
from jax_cutlass._checkpoint import load_checkpoint
from jax_cutlass._checkpoint.models.block import Block
from jax_cutlass._checkpoint.saving import save_checkpoint
from jax_cutlass._core import FallbackWarning, explain, products_saveable
from jax_cutlass._core.invariance import batch_invariant
from jax_cutlass._formats.compressed import CompressedArray
from jax_cutlass._formats.compressing import compress
from jax_cutlass._formats.fp4 import Fp4Array, quantize_fp4
from jax_cutlass._formats.fp8 import Fp8Array
from jax_cutlass._formats.int4 import Int4Array, quantize_int4
from jax_cutlass._formats.joining import concatenate, stack
from jax_cutlass._formats.low_rank import LowRank
from jax_cutlass._formats.splitting import shard

__version__ = "0.3.0"

__all__ = [
    "Block",
    "CompressedArray",
    "FallbackWarning",
    "Fp4Array",
    "Fp8Array",
    "Int4Array",
    "LowRank",
    "Router",
    "Routing",
    "SwiGLU",
    "accumulate_gradients",
    "batch_invariant",
    "choose_experts",
    "compress",
    "concatenate",
    "dot_general",
    "explain",
    "export_checks",
    "grouped_matmul",
    "load_checkpoint",
    "matmul",
    "moe",
    "moe_block",
    "moe_rounds",
    "multi_matmul",
    "products_saveable",
    "quantize_fp4",
    "quantize_fp8",
    "quantize_int4",
    "ragged_dot",
    "ragged_dot_general",
    "route",
    "save_checkpoint",
    "shard",
    "stack",
]


def __getattr__(name: str) -> _ModuleType:
    # Flax is an optional dependency, and slow to import.
    if name == "flax":
        return _importlib.import_module("jax_cutlass.flax")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
