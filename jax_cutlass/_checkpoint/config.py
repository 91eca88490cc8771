"""Reads how a checkpoint was quantized, in the spellings of the tools that write them."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Literal

from jax_cutlass._checkpoint.files import read_json

Layout = Literal["gptq", "gptq_v2", "awq", "compressed-tensors", "fp8"]

_READABLE = "4-bit GPTQ, AWQ and compressed-tensors pack-quantized, and FP8 in 128x128 blocks, can be read"
_AUTO_ROUND: dict[str, Layout] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:llm_compressor": "compressed-tensors",
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    file: Path
    config: dict[str, Any]
    layout: Layout | None
    refusal: str | None = None
    """Why the quantized layers cannot be read."""

    def integers(self, layer: str) -> list[tuple[Any, Any]]:
        """The `(bits, group size)` pairs that the config allows a layer. A group size of -1 is a whole channel."""
        config = self.config
        if self.layout == "compressed-tensors":
            return [
                (weights.get("num_bits"), weights.get("group_size") or -1)
                for weights in _weight_settings(config)
                if weights.get("type", "int") == "int"
            ]
        own = config | next((settings for pattern, settings in _overrides(config) if _matches(pattern, layer)), {})
        return [(own.get("bits", own.get("w_bit")), own.get("group_size", own.get("q_group_size", -1)))]


def read_scheme(folder: Path) -> Scheme:
    file = folder / "config.json"
    config: dict[str, Any] = {}
    if file.is_file():
        model = read_json(file)
        for holder in (model, model.get("text_config")):
            for key in ("quantization_config", "compression_config"):
                if not config and isinstance(holder, dict) and isinstance(holder.get(key), dict):
                    config = holder[key]
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if not config and (folder / name).is_file():
            file, config = folder / name, {"quant_method": method} | read_json(folder / name)
    if not config:
        return Scheme(file, config, None, f"is quantized, but {file.name} has no quantization_config")
    layout, other = _layout(config)
    refusal = f"is in the format {other!r}, as {file.name} says. Only {_READABLE}"
    return Scheme(file, config, layout, None if layout else refusal)


def _layout(config: dict[str, Any]) -> tuple[Layout | None, Any]:
    """The layout, or None and the name of what it is instead."""
    method = str(config.get("quant_method", config.get("method"))).lower().removeprefix("intel/")
    if method == "gptq":
        kind = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format", config.get("format"))
        layouts: dict[str, Layout] = {"none": "gptq", "gptq": "gptq", "gptq_v2": "gptq_v2"}
        return layouts.get(str(kind).lower()), kind
    if method == "awq":
        kind = str(config.get("version", config.get("format", "gemm"))).lower()
        return "awq" if kind == "gemm" else None, f"awq {kind}"
    if method in ("auto-round", "auto_round"):
        kind = str(config.get("packing_format", config.get("backend", "auto_round:auto_gptq")))
        if "int" not in str(config.get("data_type", "int")):
            return None, f"{kind} {config['data_type']}"
        return _AUTO_ROUND.get(kind), kind
    if method == "fp8":
        block = config.get("weight_block_size")
        return "fp8" if block == [128, 128] else None, f"fp8 with weight_block_size {block}"
    if method == "compressed-tensors":
        kind = config.get("format")
        blocks = [weights.get("block_structure") for weights in _weight_settings(config)]
        if kind in ("float-quantized", "naive-quantized"):
            return "fp8" if blocks and all(b in ([128, 128], "128x128") for b in blocks) else None, f"{kind} {blocks}"
        return "compressed-tensors" if kind in ("pack-quantized", "mixed-precision") else None, kind
    return None, method


def _weight_settings(config: dict[str, Any]) -> list[dict[str, Any]]:
    groups = config.get("config_groups")
    settings = [group.get("weights") for group in _values(groups) if isinstance(group, dict)]
    return [weights for weights in settings if isinstance(weights, dict)]


def _values(mapping: Any) -> list[Any]:
    return list(mapping.values()) if isinstance(mapping, dict) else []


def _overrides(config: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Settings for some layers: GPTQModel's `dynamic`, and AutoRound's `extra_config`."""
    tables = [config[key] for key in ("dynamic", "extra_config") if isinstance(config.get(key), dict)]
    return [(name.removeprefix("+:"), own) for table in tables for name, own in table.items() if isinstance(own, dict)]


def _matches(pattern: str, layer: str) -> bool:
    try:
        return pattern == layer or bool(re.match(pattern, layer))
    except re.error:
        return False
