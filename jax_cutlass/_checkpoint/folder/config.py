"""Works out the settings that a folder's quantization config gives each layer.

Tools disagree on how their patterns match, and patterns are slow. So a layer's tensors choose among the config's
settings, and patterns run only where several fit and give different values.
"""

import fnmatch
from collections.abc import Callable, Container, Hashable, Sequence
from pathlib import Path
from typing import Any

from jax_cutlass._checkpoint.folder import known_keys
from jax_cutlass._checkpoint.folder.config_files import ConfigFiles
from jax_cutlass._checkpoint.folder.patterns import Patterns
from jax_cutlass._checkpoint.folder.settings import (
    FLAT_KEYS,
    FORMATS,
    Malformed,
    Settings,
    flat_settings,
    group_settings,
    method_of,
    quark_settings,
)

MAX_ENTRIES, MAX_SETTINGS = 200_000, 1_000


class Config:
    def __init__(self, folder: Path, modules: Container[str]) -> None:
        """`modules` has the names of those that hold the folder's tensors."""
        self.files = files = ConfigFiles(folder)
        self.file, self.model, self.quantization = files.file, files.model, files.merged
        self._named: dict[str, Settings] = {}
        self._tables: list[tuple[Patterns, list[Settings]]] = []
        self._fitting: dict[Hashable, list[Settings]] = {}
        groups = [g for g in entries(self.quantization, "config_groups").values() if isinstance(g.get("weights"), dict)]
        base, method = flat_settings(self.quantization), method_of(self.quantization)
        if groups and (method == "compressed-tensors" or base.format == "pack-quantized"):
            (self._defaults, others), tables = self._read_groups(groups), ["config_groups"]
        elif method == "quark":
            (self._defaults, others), tables = self._read_quark(), ["global_quant_config", "layer_quant_config"]
        else:
            # Where the files disagree, a layer's tensors must settle whichever settings it needs.
            self._defaults = list(dict.fromkeys([base, flat_settings(files.reversed)]))
            others = self._read_overrides(modules) + self._read_quantized_layers()
            tables = ["dynamic", "extra_config", "quantized_layers"]
        self.settings = list(dict.fromkeys([*self._defaults, *others]))
        self._check_limit(len(self.settings), MAX_SETTINGS, "different settings for its layers")
        self._some_unknown = any(settings.unknown for settings in self.settings)
        by_layer = {key: self.quantization.get(key) for key in tables}
        paths = [(file, known_keys.unknown_in_quantization(one, method, by_layer)) for file, one in files.found]
        paths += [(file, known_keys.unknown_in_model(one)) for file, one in files.models]
        self.unknown = [(file, path) for file, path in paths if path is not None]
        """The settings whose meaning is not known, and that apply to every layer, each with its file."""

    def unknown_setting(self, module: str, fitting: Sequence[Settings]) -> tuple[Path, str] | None:
        """Returns the file and the path of an unknown setting that applies to a quantized layer."""
        if self.unknown or not self._some_unknown:
            return next(iter(self.unknown), None)
        if not fitting or not all(settings.unknown for settings in fitting):
            fitting = self.choices(module) if module in self._named else self._matched(module)
        return next(((self.file, settings.unknown) for settings in fitting if settings.unknown), None)

    def of_model(self, key: str) -> Any:
        """Looks up one of the language model's own settings."""
        text = self.model.get("text_config")
        return (text if isinstance(text, dict) and key in text else self.model).get(key)

    def choices(self, module: str) -> list[Settings]:
        """Returns the settings that a layer may have, for all that is known without running a pattern."""
        return [self._named[module]] if module in self._named else self.settings

    def fitting(self, module: str, fits: Callable[..., bool], *shapes: Hashable) -> list[Settings]:
        """The choices for which `fits(settings, *shapes)` holds. Layers of the same shapes share the work."""
        key = (self._named.get(module), fits, shapes)
        if key not in self._fitting:
            self._fitting[key] = [settings for settings in self.choices(module) if fits(settings, *shapes)]
        return self._fitting[key]

    def decide(self, module: str, fitting: Sequence[Settings], field: str) -> Any:
        """Gives one field of a layer's settings. Patterns run only if those that fit disagree on it."""
        if len(fitting) == 1:  # This holds for most layers, and a model may have 100,000.
            return self.checked(getattr(fitting[0], field))
        values = {getattr(settings, field) for settings in fitting}
        if len(values) > 1:
            values = {getattr(settings, field) for settings in self._matched(module) if settings in fitting}
        if len(values) != 1:
            raise ValueError(
                f"{self.file}: it does not settle {field!r} for {module}, and nor do that layer's tensors. "
                "Make the folder's config files agree, or give the layer an entry under its exact name."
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
        """Reads GPTQModel's `dynamic`, and AutoRound's `extra_config`."""
        found, shared = [], {key: value for key, value in self.quantization.items() if key in FLAT_KEYS}
        for key in ("dynamic", "extra_config"):
            table = entries(self.quantization, key)
            self._check_limit(len(table), MAX_ENTRIES, f"entries in {key}")
            patterns: dict[str, Settings] = {}
            for name, own in table.items():
                if name.startswith("-:"):  # The tensors say which layers were left out.
                    continue
                found.append(settings := _override(key, shared, own))
                if key == "extra_config" and name in modules:
                    self._named[name] = settings
                else:
                    patterns.setdefault(name.removeprefix("+:"), settings)
            self._tables.append((Patterns(self.file, list(patterns), key == "extra_config"), list(patterns.values())))
        return found

    def _read_quantized_layers(self) -> list[Settings]:
        """Reads ModelOpt's table for a model that mixes formats."""
        table = entries(self.quantization, "quantized_layers")
        self._check_limit(len(table), MAX_ENTRIES, "entries in quantized_layers")
        named = {name: _override("quantized_layers", {"quant_algo": None}, own) for name, own in table.items()}
        self._named |= named
        return list(named.values())

    def _read_groups(self, groups: list[dict[str, Any]]) -> tuple[list[Settings], list[Settings]]:
        """compressed-tensors's exact names come first, then its patterns in sorted order, then its classes."""
        self._check_limit(len(groups), MAX_ENTRIES, "config_groups")
        found = [_marked(group_settings(self.quantization, g), "config_groups", known_keys.GROUP, g) for g in groups]
        targets = {name: own for group, own in zip(groups, found, strict=True) for name in names(group, "targets")}
        patterns = sorted(target for target in targets if target.startswith("re:"))
        self._tables.append((Patterns(self.file, [p[3:] for p in patterns]), [targets[p] for p in patterns]))
        self._named = {name: own for name, own in targets.items() if not name.startswith("re:")}
        classes = ["Linear"] if "Linear" in targets else filter(is_class, targets)
        return list(dict.fromkeys(targets[name] for name in classes)), found

    def _read_quark(self) -> tuple[list[Settings], list[Settings]]:
        """Quark's globs come first, then its classes, then its global settings."""

        def read(key: str, entry: Any) -> Settings:
            return _marked(quark_settings(entry), key, known_keys.QUARK_LAYER, entry or {})

        table, classes = (entries(self.quantization, key) for key in ("layer_quant_config", "layer_type_quant_config"))
        self._check_limit(len(table) + len(classes), MAX_ENTRIES, "entries in layer_quant_config")
        found = {name: read("layer_quant_config", entry) for name, entry in table.items()}
        globs = [name for name in found if not set(name).isdisjoint("*?[")]
        self._tables.append((Patterns(self.file, globs, translate=fnmatch.translate), [found[name] for name in globs]))
        self._named = found
        default = read("global_quant_config", classes.get("Linear") or self.quantization.get("global_quant_config"))
        return [default], [*found.values(), *map(quark_settings, classes.values())]

    def _check_limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise ValueError(f"{self.file}: it has {count:,} {what}, and the limit is {limit:,}.")


def entries(holder: Any, key: str) -> dict[str, dict[str, Any]]:
    """Returns the objects in `holder[key]`, by name."""
    table = holder.get(key) if isinstance(holder, dict) else None
    return {name: entry for name, entry in table.items() if isinstance(entry, dict)} if isinstance(table, dict) else {}


def names(holder: dict[str, Any], key: str) -> list[str]:
    """Returns the string, or the strings, in `holder[key]`."""
    value = holder.get(key)
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _marked(settings: Settings, table: str, rule: known_keys.Rule, entry: Any) -> Settings:
    path = known_keys.first_unknown(rule, entry)
    return settings if path is None else settings._replace(unknown=f"{table}.*.{path}")


def _override(table: str, shared: dict[str, Any], own: dict[str, Any]) -> Settings:
    """An entry in another format refuses its layers, even where their tensors would fit the default settings."""
    settings = _marked(flat_settings(shared | own), table, known_keys.OVERRIDE, own)
    unquantized = type(settings.bits) is int and settings.bits >= 16
    if settings.format in FORMATS or settings.unknown or unquantized:
        return settings
    return settings._replace(unknown=f"{table}.*.format={settings.format!r}")
