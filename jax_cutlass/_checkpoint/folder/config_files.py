"""Finds every quantization config in a folder's JSON files, and merges those that describe the same quantization."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from jax_cutlass._checkpoint.folder.reading import read_json
from jax_cutlass._checkpoint.folder.settings import flat_settings, method_of

MAX_CONFIG_BYTES, MAX_NESTED_CONFIGS = 32_000_000, 100
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}
"""The method that each implies, if neither it nor config.json names one."""


class Found(NamedTuple):
    file: Path
    content: dict[str, Any]


class ConfigFiles:
    """The model's config, the configs nested in it, and every quantization config, with the one that rules first."""

    def __init__(self, folder: Path) -> None:
        file = folder / "config.json"
        self.model = read_json(file, MAX_CONFIG_BYTES) if os.path.lexists(file) else {}
        self.models = _with_nested(file, self.model)
        held = [one.get(key) for _, one in self.models for key in ("quantization_config", "compression_config")]
        self.found: list[Found] = []
        self.file = file
        self.merged: dict[str, Any] = {}
        """All the configs of the ruling method, with the first one's value wherever they disagree."""
        self.reversed: dict[str, Any] = {}
        """The same configs, with the last one's value."""
        for config in held:
            if config and isinstance(config, dict):
                self._add(file, _unwrapped(config), None)
        for name, method in _SIDE_FILES.items():
            if os.path.lexists(folder / name):
                self._add(folder / name, _unwrapped(read_json(folder / name, MAX_CONFIG_BYTES)), method)

    def _add(self, file: Path, side: dict[str, Any], method: str | None) -> None:
        """Transformers drops the settings that it does not know from its copy, and some of them change the values."""
        self.found.append(Found(file, side))
        if not self.merged:
            implied = {"quant_method": method} if method and method_of(side) == "none" else {}
            self.file, self.merged, self.reversed = file, side | implied, side | implied
            return
        own, ruling = method_of(side), method_of(self.merged)
        modelopt = ruling.startswith("modelopt")
        if own == ruling or (own == "none" and (method == "modelopt") == modelopt):
            self.merged, self.reversed = _given(side) | _given(self.merged), _given(self.reversed) | _given(side)
            first, second = flat_settings(self.merged).format, flat_settings(self.reversed).format
            if first != second and not modelopt:  # ModelOpt's formats have different tensors, which settle it.
                raise ValueError(
                    f"{self.file}: it and {file.name} disagree on whether the format is {first} or {second}. "
                    "Correct one."
                )


def _given(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _with_nested(file: Path, model: dict[str, Any]) -> list[Found]:
    """A multimodal model has a config for each of its parts. The language model's comes before its siblings."""
    models = [model]
    for holder in models:
        for key in sorted(holder, key=lambda key: key != "text_config"):
            if key.endswith("_config") and not key.startswith(("quant", "compression")) and type(holder[key]) is dict:
                models.append(holder[key])
        if len(models) > MAX_NESTED_CONFIGS:
            raise ValueError(f"{file}: it has over {MAX_NESTED_CONFIGS:,} nested configs, which is the limit.")
    return [Found(file, one) for one in models]


def _unwrapped(config: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt may keep its settings one level down."""
    inner = config.get("quantization")
    if not isinstance(inner, dict):
        return config
    return {key: value for key, value in config.items() if key != "quantization"} | inner
