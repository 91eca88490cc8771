"""How models lay out experts that are fused in one tensor."""

import numpy as np

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.layers import Layer
from jax_cutlass._checkpoint.folder.settings import method_of


def is_stored_transposed(layer: Layer) -> bool:
    """Whether it is `[e, k, n]`, as in Llama 4 and Qwen3-VL, and not `[e, n, k]`, as in Transformers v5."""
    stem, dot, last = layer.name.rpartition(".")
    if last not in ("gate_up_proj", "gate_proj", "up_proj", "down_proj"):
        return False
    gate_up, down = (layer.folder.get(f"{stem}{dot}{name}") for name in ("gate_up_proj", "down_proj"))
    if gate_up and down:  # One shape can fit both layouts, but the pair never does.
        match gate_up.shape[-2:], down.shape[-2:]:
            case (rows, columns), (down_rows, down_columns):
                if (rows, columns) == (2 * down_columns, down_rows):
                    return False
                if (rows, columns) == (down_columns, 2 * down_rows):
                    return True
    n, k = layer.codes.shape[-2:]
    usual, other = (n, k) if last == "down_proj" else (k, n)
    return usual != layer.config.of_model("hidden_size") == other


def per_channel(scales: np.ndarray, leading: tuple[int, ...], n: int) -> np.ndarray:
    """`[..., n, 1]`, from one scale for the tensor, or from each matrix's scales for equal runs of its channels."""
    if scales.size <= 1:
        return np.broadcast_to(scales.reshape(-1).sum(dtype=scales.dtype), (*leading, n, 1))
    runs = scales.reshape(*leading, -1, 1)
    return runs.repeat(n // runs.shape[-2], -2)


def is_interleaved(config: Config, name: str) -> bool:
    """Whether a quantized weight is gpt-oss's first projection, whose channels alternate between gate and up."""
    return method_of(config.quantization) == "mxfp4" and name.endswith("gate_up_proj")


def gate_half_first(interleaved: np.ndarray) -> np.ndarray:
    """For such a weight's bias."""
    return np.concatenate([interleaved[..., ::2], interleaved[..., 1::2]], -1)
