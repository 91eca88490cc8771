"""Finds the layers whose weights are right only for rotated or smoothed activations."""

import itertools
from collections.abc import Container
from typing import Any

from jax_cutlass._checkpoint.folder.config import MAX_SETTINGS, Config, entries, is_class, names
from jax_cutlass._checkpoint.folder.known_keys import is_transform
from jax_cutlass._checkpoint.folder.patterns import Patterns
from jax_cutlass._checkpoint.folder.safetensors import Tensor

_FOLDED = ("weight_input", "weight_output")
_REMEDY = "Its weight is wrong without that, so use a checkpoint whose transforms are all folded into the weights"


class Rotations:
    def __init__(self, config: Config, modules: Container[str]) -> None:
        self._file, self._modules = config.file, modules
        unknown = config.unknown if config.quantization else []
        self._unknown = next(((file, path) for file, path in unknown if is_transform(path)), None)
        self._uses: list[tuple[str, str, dict[str, Any]]] = []
        for file, quantization in config.files.found:
            self._uses += [(file.name, *use) for use in _online_uses(quantization.get("transform_config"))]
        if len(self._uses) > MAX_SETTINGS:
            raise ValueError(f"{self._file}: it has {len(self._uses):,} transforms, and the limit is {MAX_SETTINGS:,}.")
        targets = [name for *_, use in self._uses for key in ("targets", "ignore") for name in names(use, key)]
        self._targets = [target for target in dict.fromkeys(targets) if target.startswith("re:")]
        self._patterns = Patterns(self._file, [target[3:] for target in self._targets])

    def check(self, tensor: Tensor, module: str, quantized: bool) -> None:
        """Raises if the matrix `tensor` needs a rotation. Tools rotate unquantized projections too."""
        if self._unknown and (quantized or "proj" in module):
            file, path = self._unknown
            raise tensor.error(f"may be rotated or smoothed at run time, as {path} in {file.name} says. {_REMEDY}")
        if not self._uses:
            return
        # A transform may name the attention or the experts that a layer is in.
        lineage = [module, *itertools.islice(itertools.accumulate(module.split("."), "{}.{}".format), 32)]
        own, inherited = self._matching([module]), self._matching(lineage)
        for file_name, name, use in self._uses:
            location, targets = use.get("location"), names(use, "targets")
            stored = f"{module}.{name}_{location}" in self._modules
            targeted = not targets or any(t in inherited or _may_be(t, module, quantized) for t in targets)
            if stored or (targeted and own.isdisjoint(names(use, "ignore"))):
                raise tensor.error(
                    f"is rotated at run time: transform_config in {file_name} applies {name!r} at {location!r}. "
                    + _REMEDY
                )

    def _matching(self, modules: list[str]) -> set[str]:
        return {*modules, *(self._targets[hit] for hit in self._patterns.hits(modules))}


def _online_uses(transforms: Any) -> list[tuple[str, dict[str, Any]]]:
    """Lists by name the uses in a `transform_config` that are not folded into the weights."""
    groups, online = entries(transforms, "config_groups"), []
    if not transforms or transforms == {"config_groups": {}}:
        return []
    if not groups or any(value for key, value in transforms.items() if key != "config_groups"):
        return [("", {})]  # It is in no form that we know, so it may apply to anything.
    for name, group in groups.items():
        uses = group.get("apply")
        uses = [use if isinstance(use, dict) else {} for use in (uses if isinstance(uses, list) else [uses])]
        online += [(name, use) for use in uses if use.get("location") not in _FOLDED]
    return online


def _may_be(target: str, module: str, quantized: bool) -> bool:
    """Says whether a module may be of the class `target`. A folder does not store classes."""
    embedding = not quantized and module.endswith(("embed_tokens", "embeddings"))
    return is_class(target) and not (embedding and target == "Linear")
