"""Describes the saved weights in the model's config, in compressed-tensors' form."""

import collections
import json
import re
from collections.abc import Mapping
from typing import Any

from jax_cutlass._checkpoint.folder.layers import module_of
from jax_cutlass._checkpoint.saving.tensors import Entry
from jax_cutlass._checkpoint.schemes.writing import Scheme

_EXPERT = re.compile(r"(.*\bexperts\.)\d+\.")
_GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def without_quantization(config: Any) -> dict[str, Any]:
    """Returns a copy of a model's config, with nothing left at any depth that describes its earlier weights."""

    def kept(settings: dict[str, Any]) -> dict[str, Any]:
        stale = "quantization_config", "compression_config", "expert_dtype"
        return {key: value for key, value in settings.items() if key not in stale}

    if not isinstance(config, Mapping | None):
        raise TypeError(f"config must be a dict, as config.json holds, got {config!r:.80}.")
    try:
        return json.loads(json.dumps(dict(config or {})), object_hook=kept)
    except TypeError as error:
        raise TypeError(f"config must hold only what JSON does: {error}.") from None


def describe(entries: Mapping[str, Entry]) -> dict[str, Any] | None:
    """Returns the `quantization_config`, or None if every array is plain."""
    quantized = [entry for entry in entries.values() if entry.scheme]
    if not quantized:
        return None
    if all(entry.in_blocks for entry in quantized):  # Other tools read gpt-oss's fused experts only under this label.
        return _GPT_OSS
    targets = _targets(entries)
    ignored = targets.pop(None, []) + ["lm_head"] * ("lm_head.weight" not in entries)
    groups = {
        f"group_{i}": scheme.group | {"targets": names} for i, (scheme, names) in enumerate(targets.items()) if scheme
    }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": _group_for_transformers(_schemes_of_experts(entries)) | groups,
        "ignore": ignored,
    }


def _group_for_transformers(of_experts: set[Scheme | None]) -> dict[str, Any]:
    """Transformers decodes all experts by the first group whose pattern mentions them, even one that matches nothing.

    Only FP8's decoder lets floats pass. It would drop NVFP4's global scales, or decode one format as another, with no
    error, so such experts get a decoder that raises.
    """
    no_layer = {"targets": ["re:(?!)experts"]}
    if of_experts == {None}:
        return {"plain_experts": Scheme("fp8").group | no_layer}
    packed = {scheme.format for scheme in of_experts if scheme and scheme.format != "fp8"}
    if "nvfp4" in packed or (packed and len(of_experts) > 1):
        return {"experts_that_transformers_misreads": Scheme("int4", is_symmetric=False).group | no_layer}
    return {}


def _schemes_of_experts(entries: Mapping[str, Entry]) -> set[Scheme | None]:
    return {entry.scheme for name, entry in entries.items() if _EXPERT.match(name) and name.endswith(".weight")}


def _targets(entries: Mapping[str, Entry]) -> dict[Scheme | None, list[str]]:
    """Returns the layers of each scheme. A layer's experts are one pattern, as Transformers and vLLM expect."""
    members: dict[str, dict[str, Scheme | None]] = collections.defaultdict(dict)
    for name, entry in entries.items():
        if entry.scheme or (len(entry.shape) == 2 and name.endswith(".weight")):
            expert = _EXPERT.match(name)
            members[rf"re:{re.escape(expert[1])}\d+\." if expert else module_of(name)][module_of(name)] = entry.scheme
    targets = collections.defaultdict(list)
    for target, schemes in members.items():
        if len(alike := set(schemes.values())) == 1:
            schemes = {target: alike.pop()}
        for name, scheme in schemes.items():
            targets[scheme].append(name)
    return targets


def misread_by_transformers(entries: Mapping[str, Entry]) -> str | None:
    """Says what Transformers cannot do with these weights, if anything."""
    if len(_schemes_of_experts(entries)) > 1:
        return "takes all of a model's experts to have one format"
    for name, entry in entries.items():
        if not (scheme := entry.scheme) or entry.in_blocks:
            continue
        if scheme.is_reordered:
            return f"refuses weights with g_idx, such as {name}"
        if len(entry.shape) != 2:
            return f"leaves out quantized experts that are fused in one tensor, such as {name}"
        if entry.has_global_scales:
            return f"refuses NVFP4 whose channels differ in their global scale, such as {name}"
        if _EXPERT.match(name) and (scheme.format == "nvfp4" or scheme.block or not scheme.is_symmetric):
            return f"cannot read experts in NVFP4, in FP8 blocks or with zero points, such as {name}"
    return None
