"""gpt-oss alternates the gate and up channels of its experts. They come with the gate half first in every format."""

import re

import numpy as np

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.layers import Layer
from jax_cutlass._checkpoint.folder.settings import method_of

# Quark, GPTQModel and others store each expert as a layer of its own, with the channels still alternating.
_GATE_UP = re.compile(r"(^|\.)gate_up(_projs?)?(\.\d+)?([._](weight|bias))?$")


def is_gpt_oss(config: Config) -> bool:
    """Says whether the model, or its language model, is gpt-oss. With no model named, the label "mxfp4" implies it."""
    names = [str(one.get("model_type") or one.get("architectures") or "") for _, one in config.files.models]
    if not any(names):
        return method_of(config.quantization) == "mxfp4"
    return any(name.startswith(("gpt_oss", "['GptOss")) for name in names)


def is_interleaved(config: Config, name: str) -> bool:
    """Says whether a tensor is the weight or the bias of gpt-oss's first projection."""
    return "gate_up" in name and bool(_GATE_UP.search(name)) and is_gpt_oss(config)


def check_order_is_known(layer: Layer) -> None:
    """Another model that borrows gpt-oss's `_blocks` may or may not have borrowed its order of channels too."""
    if layer.role == "_blocks" and _GATE_UP.search(layer.name) and not is_gpt_oss(layer.config):
        raise layer.unreadable(
            f"has gpt-oss's layout in the model {layer.config.of_model('model_type')!r:.80}, so it is not known "
            "whether its gate and up channels alternate"
        )


def gate_half_first(bias: np.ndarray) -> np.ndarray:
    return np.concatenate([bias[..., ::2], bias[..., 1::2]], -1)


def interleaved(array: np.ndarray, axis: int) -> np.ndarray:
    """Alternates the channels of the gate half and the up half."""
    if array.shape[axis] % 2:
        raise ValueError(f"gpt-oss's gate_up_proj must have two equal halves, got {array.shape[axis]} channels.")
    return np.stack(np.split(array, 2, axis), axis).reshape(array.shape)


def in_blocks(parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gives MXFP4's codes and scales the model's own names and shapes."""
    return {"_blocks": parts["_packed"].reshape(*parts["_scale"].shape, 16), "_scales": parts["_scale"]}
