"""Finds the layers whose weights are right only for rotated activations."""

import itertools
from collections.abc import Container
from typing import Any

from jax_cutlass._checkpoint.folder.config import MAX_SETTINGS, Config, entries, is_class, names
from jax_cutlass._checkpoint.folder.patterns import Patterns
from jax_cutlass._checkpoint.folder.safetensors import Tensor

_FOLDED = ("weight_input", "weight_output")
_REMEDY = "Its weight is wrong without that, so use a checkpoint whose rotations are all folded into the weights"


class Rotations:
    def __init__(self, config: Config, modules: Container[str]) -> None:
        self._file, self._modules = config.file, modules
        self._auto_round = next((k for k in ("rotation_config", "hadamard_config") if config.quantization.get(k)), None)
        self._uses: list[tuple[str, dict[str, Any]]] = []
        transforms = config.quantization.get("transform_config")
        groups = entries(transforms, "config_groups")
        for name, group in groups.items():
            uses = group.get("apply")
            uses = [use if isinstance(use, dict) else {} for use in (uses if isinstance(uses, list) else [uses])]
            self._uses += [(name, use) for use in uses if use.get("location") not in _FOLDED]
        if transforms and not groups and transforms != {"config_groups": {}}:
            self._uses.append(("", {}))  # It is in no form that we know, so it may apply to anything.
        if len(self._uses) > MAX_SETTINGS:
            raise ValueError(f"{self._file}: it has {len(self._uses):,} transforms, and the limit is {MAX_SETTINGS:,}.")
        targets = [name for _, use in self._uses for key in ("targets", "ignore") for name in names(use, key)]
        self._targets = [target for target in dict.fromkeys(targets) if target.startswith("re:")]
        self._patterns = Patterns(self._file, [target[3:] for target in self._targets])

    def check(self, tensor: Tensor, module: str, quantized: bool) -> None:
        """Raises if the matrix `tensor` needs a rotation. compressed-tensors rotates float layers too."""
        if self._auto_round and quantized:
            raise tensor.error(f"is rotated at run time, as {self._auto_round} in {self._file.name} says. {_REMEDY}")
        if not self._uses:
            return
        # A transform may name the attention or the experts that a layer is in.
        lineage = [module, *itertools.islice(itertools.accumulate(module.split("."), "{}.{}".format), 32)]
        own, inherited = self._matching([module]), self._matching(lineage)
        for name, use in self._uses:
            location, targets = use.get("location"), names(use, "targets")
            stored = f"{module}.{name}_{location}" in self._modules
            targeted = not targets or any(t in inherited or _may_be(t, module, quantized) for t in targets)
            if stored or (targeted and own.isdisjoint(names(use, "ignore"))):
                raise tensor.error(
                    f"is rotated at run time: transform_config in {self._file.name} applies {name!r} at {location!r}. "
                    + _REMEDY
                )

    def _matching(self, modules: list[str]) -> set[str]:
        return {*modules, *(self._targets[hit] for hit in self._patterns.hits(modules))}


def _may_be(target: str, module: str, quantized: bool) -> bool:
    """Whether a module may be of the class `target`. A folder does not store classes."""
    embedding = not quantized and module.endswith(("embed_tokens", "embeddings"))
    return is_class(target) and not (embedding and target == "Linear")
