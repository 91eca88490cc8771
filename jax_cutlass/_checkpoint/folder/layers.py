"""Gathers the tensors that make up each quantized weight, whether or not its format can be read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.folder.settings import FORMATS, Settings

# A tensor's role is the end of its name. Those with "_" follow the weight's name, as in "weight_scale" and
# "down_proj_scale", and the others replace the "weight" in it. The tensor that has the weight's own name has role "".
_CODES = ("qweight", "_packed", "B", "_blocks", "blocks", "compressed", "_data", "q_weight", "trellis", "W_q", "codes")
_SIBLINGS = {
    *(role for role in _CODES if not role.startswith("_")),
    *("scales", "qzeros", "zeros", "g_idx", "scale", "scale_weight", "pre_quant_scale", "biases", "s", "SCB"),
    *("bitmask", "shape", "row_offsets", "meta", "scale_packed", "codebooks"),
}
_SUFFIX = re.compile(r"(?:_weight)?_(?:scale_inv|scale_2|global_scale|scales?|zero_point|g_idx|shape|packed|blocks)$")
_READABLE = "GPTQ, AWQ, compressed-tensors's integers, FP8, MXFP4 and NVFP4 can be read, as their own tools store them"


class Unreadable(ValueError):
    """A layer is refused when it is looked up. Any other error, which means damage, stops the folder from opening."""


class NoKernel(Unreadable):
    """Layers can be read only with `dequantize=True`."""


class Layer:
    """Holds a quantized weight's tensors by role, and checks each as a reader claims it."""

    def __init__(self, name: str, parts: dict[str, Tensor], role: str, config: Config, folder: Mapping[str, Tensor]):
        self.name, self.parts, self.role, self.config, self.folder = name, parts, role, config, folder
        self.codes, self.module = parts[role], module_of(name)
        self.claimed = {role}
        self.checked: tuple[str, ...] = ()
        """Its reader accounts for these parts, but they stay in the folder as tensors of their own."""
        self.fitting: Sequence[Settings] = ()
        """The settings that its tensors fit, once its reader has found them."""
        self.fault: type[ValueError] = ValueError
        """A part that is missing or misshapen raises this. Only in 4-bit integers is that surely damage."""

    def claim(self, role: str, shape: tuple[int, ...], kind: Literal["floating", "integer"], why: str = "") -> Tensor:
        tensor = self.need(role)
        if tensor.shape != shape or not (tensor.is_float if kind == "floating" else tensor.is_integer):
            raise tensor.error(f"is {tensor.type}, but must be {kind}{list(shape)}{why}", self.fault)
        return tensor

    def need(self, role: str) -> Tensor:
        if role not in self.parts:
            raise self.missing(role)
        self.claimed.add(role)
        return self.parts[role]

    def need_one_of(self, roles: Sequence[str]) -> Tensor:
        return self.need(next(filter(self.parts.__contains__, roles), roles[0]))

    def optional(self, role: str) -> Tensor | None:
        """Some writers store a tensor with no elements for one that they do not need."""
        if role not in self.parts or self.need(role).is_empty:
            return None
        return self.parts[role]

    def missing(self, role: str, why: str = "") -> ValueError:
        name = self.name + role if role.startswith("_") else f"{self.module}.{role}"
        state = "empty" if role in self.parts else "missing"
        return self.codes.error(f"needs {name} beside it{why}, which is {state}", self.fault)

    def decide(self, fitting: Sequence[Settings], field: str) -> Any:
        return self.config.decide(self.module, fitting, field)

    def check_symmetric(self, fitting: Sequence[Settings]) -> None:
        """Raises if the config asks for zero points, which the caller has found to be absent."""
        if self.decide(fitting, "symmetric") is False:
            raise self.missing("_zero_point", f", since {self.config.file.name} says that it is not symmetric")

    def check_settings(self) -> None:
        if unknown := self.config.unknown_setting(self.module, self.fitting):
            file, path = unknown
            raise self.codes.error(
                f"has the setting {path} in {file.name}, which is not known here and could change what the weight "
                "means. If it only records how the folder was made, remove it from that file",
                Unreadable,
            )

    def no_kernel(self, cause: str) -> ValueError:
        remedy = f"read({self.name!r}, dequantize=True) gives it in bfloat16"
        return self.codes.error(f"{cause}. No kernel takes that, but the checkpoint's {remedy}", NoKernel)

    def unreadable(self, cause: str) -> ValueError:
        return self.codes.error(f"{cause}. Only {_READABLE}", Unreadable)

    def foreign(self) -> ValueError:
        """Returns the refusal of a layer that is in none of the formats that can be read."""
        file = self.config.file.name
        stored = ", with ".join(f"{part.name.rpartition('.')[2]} {part.type}" for part in list(self.parts.values())[:5])
        if not self.config.quantization:
            return self.unreadable(f"is quantized, but {file} has no quantization_config. It is stored as {stored}")
        formats = list(dict.fromkeys(repr(settings.format) for settings in self.config.choices(self.module)[:8]))
        return self.unreadable(f"is in the format {' or '.join(formats)}, as {file} says, and is stored as {stored}")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def find_layers(tensors: dict[str, Tensor], unlisted: Sequence[Tensor], config: Config) -> list[Layer]:
    weights: dict[str, dict[str, Tensor]] = {}
    for tensor in tensors.values():
        name, role = _place(tensor.name)
        weights.setdefault(name, {})[role] = tensor
    for tensor in unlisted:  # An index that forgets a layer's zero points must not change its values.
        name, role = _place(tensor.name)
        if name in weights and role and role not in _CODES:
            weights[name].setdefault(role, tensor)
    folder = {tensor.name: tensor for tensor in unlisted} | tensors
    known = any(settings.format in FORMATS for settings in config.settings)
    foreign = bool(config.quantization) and not known
    roles = {name: _role_of_codes(name, parts, config, foreign) for name, parts in weights.items()}
    return [Layer(name, weights[name], role, config, folder) for name, role in roles.items() if role is not None]


def _place(name: str) -> tuple[str, str]:
    """Returns the name of the weight that a tensor would be part of, and its role there."""
    module, dot, last = name.rpartition(".")
    outer, marker, rest = name.partition(".weight.")
    if marker and rest and last not in ("weight", "bias"):
        return f"{outer}.weight", rest  # bitsandbytes has names such as "weight.absmax".
    if last in _SIBLINGS:
        return f"{module}{dot}weight", last
    if "_" in last and (suffix := _SUFFIX.search(last)):
        return name.removesuffix(suffix[0]), suffix[0]
    return name, ""


def _role_of_codes(name: str, parts: dict[str, Tensor], config: Config, foreign: bool) -> str | None:
    """Says which of the parts holds the quantized numbers, or None if they are all plain tensors."""
    declared, scaled = bool(config.quantization), any("scale" in role for role in parts)
    for role in filter(parts.__contains__, _CODES):
        if parts[role].is_integer or parts[role].bits <= 8 or "bitmask" in parts:
            unmistakable = role in ("qweight", "B") or parts[role].name.endswith(".weight_packed")
            if unmistakable or declared or scaled or "bitmask" in parts:
                return role
    if (own := parts.get("")) is None:
        unknown = (role for role, part in parts.items() if part.is_integer and part.bits < 64)
        return next(unknown, None) if foreign else None
    last = name.rpartition(".")[2]
    is_weight = last == "weight"
    like_weights = len(own.shape) >= 2 and ("weight" in last or "proj" in last or "expert" in name)
    if own.kind == "BOOL":
        quantized = False
    elif own.bits <= 8:
        unexplained = like_weights or (own.is_float and len(own.shape) >= 2)
        quantized = is_weight or scaled or foreign or (declared and unexplained)
    elif own.is_integer:
        quantized = own.bits < 64 and (scaled or foreign or (declared and is_weight))
    else:
        quantized = declared and like_weights and _floats_are_codes(parts, config)
    return "" if quantized else None


def _floats_are_codes(parts: dict[str, Tensor], config: Config) -> bool:
    """Codes may have been widened, or packed into floats. But compressed-tensors also saves before it rounds."""
    rounded = config.quantization.get("quantization_status", "compressed") == "compressed"
    if not rounded or config.quantization.get("format") in ("dense", "fakequant"):
        return False
    return any(role.startswith(("_scale", "_weight_scale")) or role in ("absmax", "pre_quant_scale") for role in parts)
