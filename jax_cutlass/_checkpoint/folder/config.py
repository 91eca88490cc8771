"""Finds a folder's quantization config, and the settings that it gives each layer.

Tools disagree on how their patterns match, and patterns are slow. So a layer's tensors choose among the config's
settings, and patterns run only where several fit and give different values.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from pathlib import Path
from typing import Any

from jax_cutlass._checkpoint.folder.files import read_json
from jax_cutlass._checkpoint.folder.patterns import Patterns
from jax_cutlass._checkpoint.folder.settings import (
    FLAT_KEYS,
    Malformed,
    Settings,
    flat_settings,
    gptq_format,
    group_settings,
    method_of,
)

MAX_CONFIG_BYTES, MAX_ENTRIES, MAX_SETTINGS = 32_000_000, 200_000, 1_000
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


class Config:
    def __init__(self, folder: Path, modules: Container[str]) -> None:
        """`modules` has the names of those that hold the folder's tensors."""
        self.file, self.model, self.quantization = _find(folder)
        self._named: dict[str, Settings] = {}
        self._tables: list[tuple[Patterns, list[Settings]]] = []
        self._fitting: dict[Hashable, list[Settings]] = {}
        groups = [g for g in entries(self.quantization, "config_groups").values() if isinstance(g.get("weights"), dict)]
        base = flat_settings(self.quantization)
        if groups and (method_of(self.quantization) == "compressed-tensors" or base.format == "pack-quantized"):
            self._defaults, others = self._read_groups(groups)
        else:
            self._defaults, others = [base], self._read_overrides(modules) + self._read_quantized_layers()
        # DeepSeek-V4's experts. Its expert_dtype may be absent, or be Transformers's default, so the tensors decide.
        if method_of(self.quantization) == "fp8":
            others.append(Settings("mxfp4"))
        self.settings = list(dict.fromkeys([*self._defaults, *others]))
        self._check_limit(len(self.settings), MAX_SETTINGS, "different settings for its layers")

    def of_model(self, key: str) -> Any:
        """A setting of the language model's."""
        text = self.model.get("text_config")
        return (text if isinstance(text, dict) and key in text else self.model).get(key)

    def choices(self, module: str) -> list[Settings]:
        """The settings that a layer may have, for all that is known without running a pattern."""
        return [self._named[module]] if module in self._named else self.settings

    def fitting(self, module: str, fits: Callable[..., bool], *shapes: Hashable) -> list[Settings]:
        """The choices for which `fits(settings, *shapes)` holds. Layers of the same shapes share the work."""
        key = (self._named.get(module), fits, shapes)
        if key not in self._fitting:
            self._fitting[key] = [settings for settings in self.choices(module) if fits(settings, *shapes)]
        return self._fitting[key]

    def decide(self, module: str, fitting: Sequence[Settings], field: str) -> Any:
        """One of a layer's settings."""
        if len(fitting) == 1:  # As for most layers, of which a model may have 100,000.
            return self.checked(getattr(fitting[0], field))
        values = {getattr(settings, field) for settings in fitting}
        if len(values) > 1:
            values = {getattr(settings, field) for settings in self._matched(module) if settings in fitting}
        if len(values) != 1:
            raise ValueError(
                f"{self.file}: it does not settle {field!r} for {module}, and nor do that layer's tensors. "
                "Give the layer an entry under its exact name."
            )
        return self.checked(values.pop())

    def checked(self, value: Any) -> Any:
        if isinstance(value, Malformed):
            raise ValueError(f"{self.file}: {value.cause}.")
        return value

    def _matched(self, module: str) -> list[Settings]:
        for patterns, settings in self._tables:
            if (hit := patterns.first_hit(module)) is not None:
                return [settings[hit]]
        return self._defaults

    def _read_overrides(self, modules: Container[str]) -> list[Settings]:
        """GPTQModel's `dynamic`, and AutoRound's `extra_config`."""
        found, shared = [], {key: value for key, value in self.quantization.items() if key in FLAT_KEYS}
        for key in ("dynamic", "extra_config"):
            table = entries(self.quantization, key)
            self._check_limit(len(table), MAX_ENTRIES, f"entries in {key}")
            patterns: dict[str, Settings] = {}
            for name, own in table.items():
                if name.startswith("-:"):  # The tensors say which layers were left out.
                    continue
                found.append(settings := flat_settings(shared | own))
                if key == "extra_config" and name in modules:
                    self._named[name] = settings
                else:
                    patterns.setdefault(name.removeprefix("+:"), settings)
            self._tables.append((Patterns(self.file, list(patterns), key == "extra_config"), list(patterns.values())))
        return found

    def _read_quantized_layers(self) -> list[Settings]:
        """ModelOpt's, for a model that mixes formats."""
        table = entries(self.quantization, "quantized_layers")
        self._check_limit(len(table), MAX_ENTRIES, "entries in quantized_layers")
        named = {name: flat_settings({"quant_algo": own.get("quant_algo")}) for name, own in table.items()}
        self._named |= named
        return list(named.values())

    def _read_groups(self, groups: list[dict[str, Any]]) -> tuple[list[Settings], list[Settings]]:
        """compressed-tensors's exact names come first, then its patterns in sorted order, then its classes."""
        self._check_limit(len(groups), MAX_ENTRIES, "config_groups")
        found = [group_settings(self.quantization, group) for group in groups]
        targets = {name: own for group, own in zip(groups, found, strict=True) for name in names(group, "targets")}
        patterns = sorted(target for target in targets if target.startswith("re:"))
        self._tables.append((Patterns(self.file, [p[3:] for p in patterns]), [targets[p] for p in patterns]))
        self._named = {name: own for name, own in targets.items() if not name.startswith("re:")}
        classes = ["Linear"] if "Linear" in targets else filter(is_class, targets)
        return list(dict.fromkeys(targets[name] for name in classes)), found

    def _check_limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise ValueError(f"{self.file}: it has {count:,} {what}, and the limit is {limit:,}.")


def entries(holder: Any, key: str) -> dict[str, dict[str, Any]]:
    """The objects in `holder[key]`, by name."""
    table = holder.get(key) if isinstance(holder, dict) else None
    return {name: entry for name, entry in table.items() if isinstance(entry, dict)} if isinstance(table, dict) else {}


def names(holder: dict[str, Any], key: str) -> list[str]:
    """The string, or the strings, in `holder[key]`."""
    value = holder.get(key)
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _find(folder: Path) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """The file that says how the model was quantized, the model's config, and what that file says."""
    file = folder / "config.json"
    model = read_json(file, MAX_CONFIG_BYTES) if file.is_file() else {}
    holders = [holder for holder in (model, model.get("text_config")) if isinstance(holder, dict)]
    found = [holder.get(key) for holder in holders for key in ("quantization_config", "compression_config")]
    config: dict[str, Any] = next((config for config in found if config and isinstance(config, dict)), {})
    for name, method in _SIDE_FILES.items():
        if (not config or method == method_of(config) == "gptq") and (folder / name).is_file():
            side = read_json(folder / name, MAX_CONFIG_BYTES)
            if config:
                return file, model, _merged(file, config, name, side)
            return folder / name, model, {"quant_method": method} | _unwrapped(side)
    return file, model, config | _unwrapped(config) if method_of(config) == "modelopt" else config


def _unwrapped(config: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt may keep its settings one level down."""
    inner = config.get("quantization")
    return inner if isinstance(inner, dict) else config


def _merged(file: Path, config: dict[str, Any], name: str, side: dict[str, Any]) -> dict[str, Any]:
    """Transformers drops the GPTQ settings that it does not know from its copy. Some of them change the values."""
    merged = side | config
    if {gptq_format(merged), gptq_format(config | side)} == {"gptq", "gptq_v2"}:
        raise ValueError(f"{file}: it and {name} disagree on whether the format is gptq or gptq_v2. Correct one.")
    return merged
