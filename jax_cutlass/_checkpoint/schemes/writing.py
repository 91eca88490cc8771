"""Holds what the schemes' writers share. They all write compressed-tensors' layouts."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_cutlass._formats import Quantized

_FORMATS = {
    "int4": "pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "fp8": "float-quantized",
}


class Scheme(NamedTuple):
    format: Literal["int4", "mxfp4", "nvfp4", "fp8"]
    group_size: int | None = None
    block: tuple[int, int] | None = None
    is_symmetric: bool = True
    is_reordered: bool = False

    @property
    def group(self) -> dict[str, Any]:
        """Its entry in `config_groups`, with no targets."""
        numbers = {"num_bits": 8 if self.format == "fp8" else 4, "type": "int" if self.format == "int4" else "float"}
        weights: dict[str, Any] = numbers | {"symmetric": self.is_symmetric, "dynamic": False, "strategy": "channel"}
        if self.group_size:
            weights |= {
                "strategy": "tensor_group" if self.format == "nvfp4" else "group",
                "group_size": self.group_size,
            }
        if self.block:
            weights |= {"strategy": "block", "block_structure": list(self.block)}
        if self.is_reordered:
            weights["actorder"] = "group"
        if self.format in ("mxfp4", "nvfp4"):
            weights["scale_dtype"] = "torch.uint8" if self.format == "mxfp4" else "torch.float8_e4m3fn"
        activations = None
        if self.format == "fp8":  # vLLM takes FP8 experts only with FP8 activations.
            by = {"strategy": "group", "group_size": self.block[1]} if self.block else {"strategy": "token"}
            activations = numbers | {"symmetric": True, "dynamic": True} | by
        return {"format": _FORMATS[self.format], "weights": weights, "input_activations": activations}


Written = tuple[Scheme, dict[str, np.ndarray]]
"""A weight's tensors, by what follows its name in theirs."""


def check_k_last(name: str, array: Quantized) -> None:
    if array.contract_axis != -1:
        raise ValueError(f"{name} is quantized as [k, n], but a folder holds linear layers as [n, k]: pass its .mT.")


def by_matrix(repack: Callable[[Any], dict[str, Array]], array: Quantized) -> dict[str, np.ndarray]:
    """Repacks an array one matrix at a time, so that the device needs little room."""
    leading, parts = array.shape[:-2], {}
    if 0 in array.shape:
        raise ValueError(f"a quantized array must hold some weights to be saved, got {array!r}.")
    with jax.set_mesh(None):
        if not leading:
            return jax.device_get(repack(array))
        for index in np.ndindex(leading):
            matrix = jax.tree.map(lambda leaf, index=index: leaf[index], array)
            for role, part in jax.device_get(repack(matrix)).items():
                if role not in parts:
                    parts[role] = np.empty((*leading, *part.shape), part.dtype)
                parts[role][index] = part
    return parts
