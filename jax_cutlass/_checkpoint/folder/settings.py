"""Reads how a layer was quantized, from the spellings of the tools that write configs."""

import re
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
FORMATS = ("gptq", "gptq_v2", "awq", "pack-quantized", "int-quantized", "fp8", "mxfp4", "nvfp4")
"""The formats that have a reader."""
FLAT_KEYS = {
    *("quant_method", "method", "quant_algo", "format", "checkpoint_format", "is_marlin_format", "version"),
    *("packing_format", "backend", "data_type", "bits", "w_bit", "group_size", "q_group_size", "sym", "zero_point"),
    *("desc_act", "static_groups", "weight_block_size", "weight_scale_semantics", "scale_fmt"),
}
"""`flat_settings` reads only these keys, so a layer's own entry inherits only these."""
_INTEGERS = re.compile(r"(opt_)?(rtn_)?int\d*(_a?sym)?(_gptq)?|<class 'int'>")
_MX, _NV = re.compile(r"(opt_rtn_)?mx_fp(4|4e2m1|8|8e4m3)?(_rceil)?"), re.compile(r"nv_fp4?(_with_static_gs)?")
_JSON_TYPES = {str: "string", list: "list", dict: "object", bool: "boolean", int: "number", float: "number"}


class Malformed(NamedTuple):
    """Stands for a setting of the wrong type, which is an error only for a layer that needs it."""

    cause: str


class Settings(NamedTuple):
    format: str
    """This is one of `FORMATS`, or else describes the format for an error message."""
    bits: Any = None
    group_size: Any = -1
    """A size of -1 makes each channel one group."""
    symmetric: Any = None
    """This is None if the config does not say."""
    reordered: Any = False
    """Whether the groups' rows are scattered, so that a layer needs its `g_idx`."""
    block: Any = None
    """The block of 8-bit weights that share a scale. None is a channel or the tensor, as the scales' shape says."""
    divides: Any = False
    """Whether FP8's scales divide."""
    exponents: bool = False
    """Whether FP8's scales are powers of two, if they are stored as uint8."""
    unknown: str | None = None
    """The path to a setting in the layer's own entry whose meaning is not known."""


_MXFP8 = Settings("fp8", block=(1, 32), exponents=True)
_MODELOPT = {
    "fp8": Settings("fp8"),
    "fp8_per_channel_per_token": Settings("fp8"),
    "fp8_pb_wo": Settings("fp8", block=(128, 128)),
    "mxfp8": _MXFP8,
    "nvfp4": Settings("nvfp4"),
    "w4a16_nvfp4": Settings("nvfp4"),
    "mxfp4": Settings("mxfp4"),
    "w4a16_mxfp4": Settings("mxfp4"),
    "w4a8_mxfp4_fp8": Settings("mxfp4"),
    "w8a16": Settings("int-quantized", symmetric=True),
}


def method_of(config: Mapping[str, Any]) -> str:
    return _word(config, "quant_method", "method").removeprefix("intel/").replace("auto_round", "auto-round")


def _gptq_format(config: Mapping[str, Any]) -> str:
    kind = "marlin" if config.get("is_marlin_format") else _word(config, "checkpoint_format", "format")
    return {"none": "gptq", "gptq": "gptq", "gptq_v2": "gptq_v2", "marlin": "marlin"}.get(kind, f"gptq {kind}")


def flat_settings(config: Mapping[str, Any]) -> Settings:
    """Reads the config of any tool but compressed-tensors and Quark, which nest their settings."""
    method, symmetric = method_of(config), _flag(config, "sym")
    bits, group_size = _integer(config, "bits", "w_bit"), _integer(config, "group_size", "q_group_size")
    integers = Settings(method, bits, -1 if group_size is None else group_size, symmetric)
    numbers = _word(config, "data_type", default="int")
    if method in ("gptq", "awq") and not _INTEGERS.fullmatch(numbers):
        return integers._replace(format=f"{method} {numbers}")
    if method == "gptq":
        reordered = not config.get("static_groups") and (_flag(config, "desc_act") or False)
        return integers._replace(format=_gptq_format(config), reordered=reordered)
    if method == "awq":
        kind = _word(config, "version", "format", default="gemm")
        symmetric = config.get("zero_point") is False or symmetric or False
        return integers._replace(format="awq" if kind == "gemm" else f"awq {kind}", symmetric=symmetric)
    if method == "auto-round":
        kind = _word(config, "packing_format", "backend", default="auto_round:auto_gptq")
        if _MX.fullmatch(numbers) and bits in (4, 8):
            return Settings("mxfp4") if bits == 4 else _MXFP8
        if _NV.fullmatch(numbers) and bits == 4:
            return Settings("nvfp4")
        known = _INTEGERS.fullmatch(numbers) and kind in _AUTO_ROUND
        return integers._replace(format=_AUTO_ROUND[kind] if known else f"{kind} {numbers}")
    if method == "fp8":
        block, semantics = _block(config, "weight_block_size"), _word(config, "weight_scale_semantics")
        unknown = Malformed(f'weight_scale_semantics is {semantics!r}, and only "inverse" is known')
        divides = {"none": False, "inverse": True}.get(semantics, unknown)
        return Settings("fp8", block=block, divides=divides, exponents=_word(config, "scale_fmt") == "ue8m0")
    if method == "mxfp8":
        return _MXFP8._replace(block=_block(config, "weight_block_size") or _MXFP8.block)
    if method == "fbgemm_fp8":
        return Settings("fp8")
    if method == "mxfp4":
        return Settings("mxfp4")
    if method == "compressed-tensors":
        return Settings(f"{method} {_word(config, 'format')} with no config_groups")
    if "quant_algo" in config and method.startswith(("modelopt", "none")):
        algorithm = _word(config, "quant_algo")
        return _MODELOPT.get(algorithm, Settings(f"modelopt {algorithm}"))
    return Settings(f"quant_method {method}")


def group_settings(config: Mapping[str, Any], group: Mapping[str, Any]) -> Settings:
    """Reads one of compressed-tensors's `config_groups`."""
    weights = group["weights"]
    kind, numbers = _word(group if group.get("format") else config, "format"), _word(weights, "type", default="int")
    block, bits = _block(weights, "block_structure"), _integer(weights, "num_bits")
    open_kind = kind in ("mixed-precision", "none")
    whole_bytes = open_kind or kind in ("float-quantized", "naive-quantized", "pack-quantized")
    size = _integer(weights, "group_size") or -1
    groups = None if size == -1 else (1, size) if type(size) is int and size > 0 else Malformed(f"group_size is {size}")
    if kind in ("mxfp4-pack-quantized", "nvfp4-pack-quantized"):
        kind = kind.partition("-")[0]
    elif open_kind and (numbers, bits) == ("float", 4) and size in (16, 32):
        kind = "nvfp4" if size == 16 else "mxfp4"
    elif (block and whole_bytes and weights.get("type") != "int") or (
        (numbers, bits) == ("float", 8) and (whole_bytes or kind == "mxfp8-quantized")
    ):
        kind, block = "fp8", block or groups
    elif numbers == "int" and not block and (open_kind or kind == "pack-quantized"):
        kind = "pack-quantized"
    elif numbers == "int" and kind in ("int-quantized", "naive-quantized"):
        kind, block = "int-quantized", block or groups
    else:
        kind = f"{kind} {numbers} by {_word(weights, 'strategy')}"
    reordered = _word(weights, "actorder") in ("group", "dynamic", "true")
    symmetric = True if weights.get("symmetric") is None else _flag(weights, "symmetric")
    return Settings(kind, bits, size, symmetric, reordered, block, exponents=block == (1, 32))


def quark_settings(layer: Any) -> Settings:
    """Reads Quark's `global_quant_config`, or an entry that overrides it."""
    weight = layer.get("weight") if isinstance(layer, dict) else None
    if not isinstance(weight, dict):
        return Settings("quark in several stages" if weight else "quark with no weight")
    numbers, scheme, scales = _word(weight, "dtype"), _word(weight, "qscheme"), _word(weight, "scale_format")
    size, axis = _integer(weight, "group_size"), _integer(weight, "ch_axis")
    along_k = scheme == "per_group" and axis in (None, -1, 1) and type(size) is int and size > 0
    if (numbers, size, scales) == ("fp4", 32, "e8m0") and along_k:
        return Settings("mxfp4")
    if numbers in ("fp8_e4m3", "fp8_e5m2") and scales in ("none", "float32", "e8m0"):
        fp8 = Settings("fp8", exponents=scales == "e8m0")
        if scheme == "per_tensor" or (scheme == "per_channel" and axis in (None, 0, -2)):
            return fp8
        if block := (1, size) if along_k else scheme == "per_block" and _block(weight, "block_size"):
            return fp8._replace(block=block)
    return Settings(f"quark {numbers} {scheme} along axis {axis}")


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
