"""How a layer was quantized, from the spellings of the tools that write configs."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

_AUTO_ROUND = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:llm_compressor": "pack-quantized",
}
FLAT_KEYS = {
    *("quant_method", "method", "quant_algo", "format", "checkpoint_format", "is_marlin_format", "version"),
    *("packing_format", "backend", "data_type", "bits", "w_bit", "group_size", "q_group_size", "sym", "zero_point"),
    *("desc_act", "static_groups", "weight_block_size", "weight_scale_semantics"),
}
"""All that `flat_settings` reads, and so all that a layer's own entry inherits."""
_JSON_TYPES = {str: "string", list: "list", dict: "object", bool: "boolean", int: "number", float: "number"}


class Malformed(NamedTuple):
    """Stands for a setting of the wrong type, which is an error only for a layer that needs it."""

    cause: str


class Settings(NamedTuple):
    format: str
    """One of "gptq", "gptq_v2", "awq", "pack-quantized", "fp8" for blocks, or the name of what it is instead."""
    bits: Any = None
    group_size: Any = -1
    """-1 is a whole channel."""
    symmetric: Any = None
    """None if the config does not say."""
    reordered: Any = False
    """Whether the groups' rows are scattered, so that a layer needs its `g_idx`."""
    block: Any = None
    divides: Any = False
    """Whether FP8's scales divide."""


def method_of(config: Mapping[str, Any]) -> str:
    return _word(config, "quant_method", "method").removeprefix("intel/").replace("auto_round", "auto-round")


def gptq_format(config: Mapping[str, Any]) -> str:
    kind = "marlin" if config.get("is_marlin_format") else _word(config, "checkpoint_format", "format")
    return {"none": "gptq", "gptq": "gptq", "gptq_v2": "gptq_v2", "marlin": "marlin"}.get(kind, f"gptq {kind}")


def flat_settings(config: Mapping[str, Any]) -> Settings:
    """For every tool but compressed-tensors."""
    method, symmetric = method_of(config), _flag(config, "sym")
    bits, group_size = _integer(config, "bits", "w_bit"), _integer(config, "group_size", "q_group_size")
    integers = Settings(method, bits, -1 if group_size is None else group_size, symmetric)
    if method == "gptq":
        reordered = not config.get("static_groups") and (_flag(config, "desc_act") or False)
        return integers._replace(format=gptq_format(config), reordered=reordered)
    if method == "awq":
        kind = _word(config, "version", "format", default="gemm")
        symmetric = config.get("zero_point") is False or symmetric or False
        return integers._replace(format="awq" if kind == "gemm" else f"awq {kind}", symmetric=symmetric)
    if method == "auto-round":
        kind = _word(config, "packing_format", "backend", default="auto_round:auto_gptq")
        numbers = _word(config, "data_type", default="int")
        known = "int" in numbers and kind in _AUTO_ROUND
        return integers._replace(format=_AUTO_ROUND[kind] if known else f"{kind} {numbers}")
    if method == "fp8":
        block, semantics = _block(config, "weight_block_size"), _word(config, "weight_scale_semantics")
        unknown = Malformed(f'weight_scale_semantics is {semantics!r}, and only "inverse" is known')
        divides = {"none": False, "inverse": True}.get(semantics, unknown)
        return Settings("fp8" if block else "fp8 with no weight_block_size", block=block, divides=divides)
    if method == "compressed-tensors":
        return Settings(f"{method} {_word(config, 'format')} with no config_groups")
    if "quant_algo" in config:
        return Settings(f"modelopt {_word(config, 'quant_algo')}")
    return Settings(f"quant_method {method}")


def group_settings(config: Mapping[str, Any], group: Mapping[str, Any]) -> Settings:
    """For one of compressed-tensors's `config_groups`."""
    weights = group["weights"]
    kind, numbers = _word(group if group.get("format") else config, "format"), _word(weights, "type", default="int")
    block, bits = _block(weights, "block_structure"), _integer(weights, "num_bits")
    open_kind = kind in ("mixed-precision", "none")
    whole_bytes = open_kind or kind in ("float-quantized", "naive-quantized", "pack-quantized")
    if block and whole_bytes and weights.get("type") != "int":
        kind = "fp8"
    elif numbers == "int" and not block and (open_kind or kind == "pack-quantized"):
        kind = "pack-quantized"
    else:
        kind = f"{kind} {numbers} by {_word(weights, 'strategy')}"
    reordered = _word(weights, "actorder") in ("group", "dynamic", "true")
    symmetric = True if weights.get("symmetric") is None else _flag(weights, "symmetric")
    return Settings(kind, bits, _integer(weights, "group_size") or -1, symmetric, reordered, block)


def _first(config: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[str, Any]:
    for key in keys:
        if (value := config.get(key)) is not None:
            return key, value
    return keys[0], None


def _malformed(key: str, value: Any, wanted: str) -> Malformed:
    shown = "" if isinstance(value, dict | list) else f" {reprlib.repr(value)}"
    return Malformed(f"{key} is the {_JSON_TYPES[type(value)]}{shown}, but must be {wanted}")


def _word(config: Mapping[str, Any], *keys: str, default: str = "none") -> str:
    _, value = _first(config, keys)
    if isinstance(value, dict | list):
        return f"(a JSON {_JSON_TYPES[type(value)]})"
    return default if value is None else str(value)[:80].lower()


def _integer(config: Mapping[str, Any], *keys: str) -> int | Malformed | None:
    key, value = _first(config, keys)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    return None if value is None else _malformed(key, value, "an integer, with no quotes")


def _flag(config: Mapping[str, Any], key: str) -> bool | Malformed | None:
    value = config.get(key)
    if value in (True, False):
        return bool(value)
    return None if value is None else _malformed(key, value, "true or false, with no quotes")


def _block(config: Mapping[str, Any], key: str) -> tuple[int, int] | Malformed | None:
    match value := config.get(key):
        case None:
            return None
        case "128x128" | [128, 128]:
            return 128, 128
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    return _malformed(key, value, "two positive integers")
