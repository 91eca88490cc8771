"""Turns one array into the tensors that a file stores for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.safetensors import STORED_DTYPES
from jax_cutlass._checkpoint.models import gpt_oss
from jax_cutlass._checkpoint.saving.to_host import finish_copy, start_copy
from jax_cutlass._checkpoint.schemes.fp4 import write_fp4
from jax_cutlass._checkpoint.schemes.fp8 import write_fp8
from jax_cutlass._checkpoint.schemes.pack_quantized import write_int4
from jax_cutlass._checkpoint.schemes.writing import Scheme, Written
from jax_cutlass._formats import CompressedArray, Fp4Array, Fp8Array, Int4Array, Quantized
from jax_cutlass._formats.split_array import SplitArray

_WRITERS: dict[type, Callable[[str, Any, bool], Written]] = {
    Int4Array: write_int4,
    Fp4Array: write_fp4,
    Fp8Array: write_fp8,
}


class Entry(NamedTuple):
    """What is remembered of an array once it is written."""

    shape: tuple[int, ...]
    scheme: Scheme | None = None
    is_turned: bool = False
    """Whether a plain array is stored with its last two axes swapped."""
    in_blocks: bool = False
    """Whether it is stored in gpt-oss's own layout of MXFP4."""
    has_global_scales: bool = False
    """Whether it is NVFP4 with a global scale for each channel."""


def gathered(name: str, array: Any) -> Any:
    """Returns an array that this process holds whole, for `stored` to fetch in any thread."""
    array = array._whole() if isinstance(array, SplitArray) else array
    array = array.dequantize(jnp.bfloat16) if isinstance(array, CompressedArray) else array
    if not isinstance(array, (*_WRITERS, jax.Array, np.ndarray, np.generic)):
        raise TypeError(
            f"{name} must be an array, plain or quantized, got a {type(array).__name__}: "
            "flatten nested mappings, and merge adapters."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array)):
        raise TypeError(f"{name} is being traced: call save_checkpoint outside jax.jit.")
    if isinstance(array, Quantized) and all(map(_is_on_one_device, jax.tree.leaves(array))):
        return array
    return jax.tree.map(_fetched, array) if isinstance(array, Quantized) else _started(array)


def _is_on_one_device(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf.sharding, jax.NamedSharding) and len(leaf.devices()) == 1


def _fetched(leaf: Any) -> np.ndarray:
    return finish_copy(_started(leaf))


def _started(leaf: Any) -> Any:
    if getattr(leaf, "is_fully_addressable", True):
        return start_copy(leaf)
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(leaf, tiled=True)


def stored(name: str, array: Any, config: Config) -> tuple[Entry, dict[str, np.ndarray]]:
    """Returns the tensors by name, in the order of axes and channels that the model's own folders have."""
    interleaves = array.ndim > 0 and gpt_oss.is_interleaved(config, name)
    is_fused = gpt_oss.is_gpt_oss(config) and array.ndim == 3 and name.endswith(("gate_up_proj", "down_proj"))
    if isinstance(array, Quantized):
        scheme, parts = _WRITERS[type(array)](name, array, interleaves)
        entry = Entry(
            array.shape, scheme, in_blocks=is_fused and scheme.format == "mxfp4" and array.shape[-1] % 32 == 0
        )
        entry = entry._replace(has_global_scales=np.ndim(parts.get("_global_scale", 0)) == array.ndim)
        parts = gpt_oss.in_blocks(parts) if entry.in_blocks else parts
    else:
        array = finish_copy(array)
        if array.dtype.newbyteorder("=") not in STORED_DTYPES:
            raise TypeError(f"{name} has the dtype {array.dtype}, which safetensors files do not hold: cast it.")
        entry = Entry(array.shape, is_turned=is_fused)
        if interleaves and (name.endswith("bias") or array.ndim >= 2):
            array = gpt_oss.interleaved(array, -1 if name.endswith("bias") else -2)
        parts = {"": array.mT if is_fused else array}
    # The safetensors package writes an array's memory as it lies.
    return entry, {name + role: np.asarray(part, order="C") for role, part in parts.items()}
