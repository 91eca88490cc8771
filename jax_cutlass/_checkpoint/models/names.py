"""Finds the tensors of one layer's MoE block, under the names that the models and the quantizing tools give them."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jax_cutlass._checkpoint.folder.nearest import nearest
from jax_cutlass._checkpoint.folder.neighbours import ACTIVATION_SCALES
from jax_cutlass._checkpoint.models.settings import EXPERT_COUNTS, BlockSettings

_MODULES = "mlp", "block_sparse_moe", "ffn"
_NORMS = "post_attention_layernorm", "ffn_norm"
_ROUTERS = "gate", "router", "router.layer", "router.linear"
_GATE, _UP = ("gate_proj", "w1"), ("up_proj", "w3")
_GATE_UP = "gate_up_proj", "gate_up_projs", "gate_up", "input_linear"
_DOWN = "down_proj", "w2", "down_projs", "down", "output_linear"
_EXPERTS = (
    *("experts.{e}.{name}.weight", "experts.experts.{e}.{name}.weight", "experts.{name}.{e}.weight"),
    *("experts.{name}", "experts.{name}.weight", "{name}.weight"),
)
_ACTIVATION_SCALE = re.compile(rf".*[._]({ACTIVATION_SCALES})")

Names = str | list[str]
"""A projection is one tensor, or one for each expert."""


class Expert(NamedTuple):
    w_in: list[Names]
    """The joined projection, or else the gate and the up projection."""
    w_out: Names


class BlockNames:
    """Holds the names of a block's tensors, and knows whether any of the block's are left over."""

    def __init__(
        self, settings: BlockSettings, layer: int, names: Collection[str], shape: Callable[[str], tuple[int, ...]]
    ) -> None:
        self._settings, self._layer, self._shape, model = settings, layer, shape, settings.model
        own = [name for name in names if f"s.{layer}." in name]
        # Transformers saves Kimi K2.5's layers as "blocks".
        pattern = re.compile(rf"((?:model\.|language_model\.)*(?:layers|blocks)\.{layer}\.)({'|'.join(_MODULES)})\.")
        modules = sorted({found.groups() for found in map(pattern.match, own) if found})
        if len(modules) != 1:
            found = " and ".join(map("".join, modules[:4])) or "none"
            hint = "" if modules else nearest(f"model.layers.{layer}.mlp.gate.weight", names)
            raise ValueError(f"the folder must have one MoE block for layer {layer}, but it has {found}.{hint}")
        prefix, self._module = modules[0][0], "".join(modules[0]) + "."
        self._all, self._left = set(own), {name for name in own if name.startswith(self._module)}
        if f"{self._module}gate.tid2eid" in self._all:
            raise settings.not_sparse(layer, "hash_moe")
        if any(f"{self._module}{name}.weight" in self._all for name in ("down_proj", "w2")):
            raise settings.not_sparse(layer, "dense")

        self.norm = self._take([f"{prefix}{name}.weight" for name in _NORMS])
        self.router = self._take([f"{self._module}{name}.weight" for name in _ROUTERS])
        self.num_experts, self.hidden = self._sizes()
        self.selection_bias = self._take_inside(model.selection_bias)
        self.experts = self._expert(_EXPERTS)
        self.shared = self._expert([f"{model.shared}.{{name}}.weight"]) if settings.has_shared_expert else None
        self.shared_gate = self._take_inside([f"{model.shared_gate}.weight"] if model.shared_gate else [])

    def bias_of(self, weight: Names) -> Names:
        if isinstance(weight, list):
            return [str(self.bias_of(name)) for name in weight]
        module = weight.removesuffix(".weight")
        return self._take([f"{module}_bias", f"{module}.bias"])

    def check_none_left(self, is_zero: Callable[[str], bool]) -> None:
        """GPTQ's tools give every layer a bias, which is 0 if the model has none."""
        for name in sorted(self._left):
            empty = 0 in self._shape(name)
            if not (empty or _ACTIVATION_SCALE.fullmatch(name) or (name.endswith("bias") and is_zero(name))):
                raise ValueError(
                    f"{name} is no part of the MoE block of a {self._settings.kind} model with this config, and could "
                    "change its result. Read the layer's tensors with read, and pass them to jc.moe_block yourself."
                )

    def _sizes(self) -> tuple[int, ...]:
        if len(sizes := self._shape(self.router)) != 2:
            raise ValueError(f"{self.router} must have shape [e, h], got {sizes}.")
        for key in EXPERT_COUNTS:
            if (count := self._settings.given.get(key)) not in (None, sizes[0]):
                raise self._settings.error(f"{key} is {count!r:.80}, but {self.router} has {sizes[0]} experts")
        return sizes

    def _expert(self, patterns: Sequence[str]) -> Expert:
        def spellings(aliases: Sequence[str]) -> list[str]:
            return [self._module + one.replace("{name}", name) for name in aliases for one in patterns]

        def find(aliases: Sequence[str]) -> Names | None:
            for pattern in spellings(aliases):
                if "{e}" not in pattern and pattern in self._all:
                    return self._take([pattern])
                if pattern.format(e=0) in self._all:
                    return [self._take([pattern.format(e=e)]) for e in range(self.num_experts)]
            return None

        def need(aliases: Sequence[str]) -> Names:
            return find(aliases) or self._take([spellings(aliases)[0].format(e=0)])

        joined = find(_GATE_UP)
        return Expert([joined] if joined else [need(_GATE), need(_UP)], need(_DOWN))

    def _take_inside(self, spellings: Sequence[str]) -> str | None:
        return self._take([self._module + name for name in spellings]) if spellings else None

    def _take(self, spellings: Sequence[str]) -> str:
        name = next(filter(self._all.__contains__, spellings), None)
        if name is None:
            raise ValueError(
                f"layer {self._layer} of a {self._settings.kind} model needs {spellings[0]}, which is not in the "
                f"folder.{nearest(spellings[0], self._left or self._all)}"
            )
        self._left.discard(name)
        return name
