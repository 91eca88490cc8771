"""Finds which way round a model stores the experts that it fuses in one tensor."""

from collections.abc import Mapping

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.layers import Layer, module_of
from jax_cutlass._checkpoint.folder.safetensors import Tensor

_GATED_PAIRS = {"gate_up_proj": "down_proj", "fc1": "fc2", "input_linear": "output_linear", "w13_weight": "w2_weight"}
_FIRST = {*_GATED_PAIRS, "gate_proj", "up_proj"}
_K_FIRST_MODELS = ("gpt_oss", "llama4", "llama4_text", "aria", "aria_text")
_SCALES = ("_weight_scale", "_scale", "_scales", "_scale_inv")


def is_stored_transposed(layer: Layer) -> bool:
    """Says whether a quantized layer is stored as `[e, k, n]`."""
    return layer.role != "_blocks" and has_k_first(layer.name, layer.folder, layer.config)


def has_k_first(name: str, folder: Mapping[str, Tensor], config: Config) -> bool:
    """Says whether a weight is `[e, k, n]`, as in Llama 4 and Qwen3-VL, and not `[e, n, k]`, as in Transformers v5.

    The shapes of the two projections decide, or else the hidden size, the axis of FP4's groups, and the model's type.
    """
    module, tensor = module_of(name), _codes(name, folder)
    stem, dot, last = module.rpartition(".")
    if tensor is None or len(tensor.shape) < 2 + (module != name):
        return False
    if last not in _FIRST and last not in _GATED_PAIRS.values():
        return _is_packed_first(name, tensor, folder)
    for pair in _GATED_PAIRS.items():
        if last in pair:  # One shape can fit both layouts, but the pair never does.
            match [_sides(f"{stem}{dot}{one}{name.removeprefix(module)}", folder) for one in pair]:
                case (rows, columns), (down_rows, down_columns):
                    if (rows, columns) == (2 * down_columns, down_rows):
                        return False
                    if (rows, columns) == (down_columns, 2 * down_rows):
                        return True
    rows, columns = _sides(name, folder) or (0, 0)
    if rows != columns and (hidden := config.of_model("hidden_size")) in (rows, columns):
        return (hidden == rows) == (last in _FIRST)
    return _is_packed_first(name, tensor, folder) or config.of_model("model_type") in _K_FIRST_MODELS


def _codes(name: str, folder: Mapping[str, Tensor]) -> Tensor | None:
    return folder.get(name) or folder.get(f"{name}_packed")


def _sides(name: str, folder: Mapping[str, Tensor]) -> tuple[int, int] | None:
    """Returns the last two axes in their stored order, counted in weights. A byte holds two FP4 codes."""
    tensor = _codes(name, folder)
    if tensor is None or len(tensor.shape) < 2:
        return None
    rows, columns = tensor.shape[-2:]
    if tensor.kind not in ("U8", "I8"):
        return rows, columns
    return (2 * rows, columns) if _is_packed_first(name, tensor, folder) else (rows, 2 * columns)


def _is_packed_first(name: str, codes: Tensor, folder: Mapping[str, Tensor]) -> bool:
    """Says whether FP4's groups run down the rows, which leaves its scales with fewer rows than its codes."""
    scales = next(filter(None, (folder.get(name + end) for end in _SCALES)), None)
    return codes.kind in ("U8", "I8") and scales is not None and scales.shape[-2:-1] != codes.shape[-2:-1]
