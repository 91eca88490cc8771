"""Lists the settings whose meaning is known. Any other could change what a quantized weight means, so it refuses it.

A key that is null, false, 0 or empty turns nothing on, and passes.
"""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax_cutlass._checkpoint.folder.settings import FLAT_KEYS, method_of

Rule = Callable[[Any], Iterator[str]]
"""Yields the rest of the path to each unknown setting in a value, or "" for the value itself."""

# These say which layers were quantized, or how they are stored. The tensors say the same, and they decide.
_LAYOUT = """
    modules_to_not_convert modules_to_convert ignored_layers ignore exclude exclude_modules skip_modules lm_head
    modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list supported_types
    packed_modules_mapping pack_dtype scale_dtype zp_dtype fmt expert_dtype store_dtype moe_quant_algo moe_quant_format
    weight_scale_method quant_scheme fp8_dtype_flavor quantization_status moe_sparsity_config embed_quant_mode
    weight_per_tensor dtype torch_dtype
"""
# These quantize the activations or the KV cache, which leaves the weights' values alone.
_ACTIVATIONS = """
    activation activation_scheme activation_scale_ub act_bits act_data_type act_group_size act_sym act_dynamic
    static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
    attention_input_activations softmax_quant_spec min_kv_scale act_per_tensor
"""
# These steered the search for the stored numbers.
_CALIBRATION = """
    damp_percent damp_auto_increment true_sequential act_group_aware mse gptaq foem hessian fallback failsafe
    v2 v2_alpha recipe fixed_by_user in_blocks log_severity_level
    mock_quantization parallel_packing pack_impl offload_to_disk offload_to_disk_path device dataset tokenizer
    batch_size pad_token_id model_seqlen module_name_preceding_first_block cache_block_outputs
    amp iters lr minmax_lr nsamples n_samples num_samples seqlen seed train_bs gradient_accumulate_steps
    low_gpu_mem_usage low_cpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    use_quant_input enable_alg_ext enable_torch_compile disable_opt_rtn duo_scaling quant_mode weight_merge_groups
    observer observer_kwargs
"""
# These choose another library's kernels.
_RUN_TIME = """
    use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len modules_to_fuse
    dequantize run_compressed use_optimized_inference
"""
_METADATA = """
    producer provider quantizer model_name_or_path model_file_base_name global_compression_ratio
    comment comments note notes description author created_by created_at date license uri url base_model
"""
_HARMLESS = frozenset((_LAYOUT + _ACTIVATIONS + _CALIBRATION + _RUN_TIME + _METADATA).split())
_HARMLESS_FAMILIES = re.compile(
    r"(kv_cache|calib|_comment)\w*|is_checkpoint_\w+_serialized"
    r"|(auto_?round|auto_?gptq|auto_?awq|gptqmodel|llm_?compressor|modelopt|quark|transformers|torch)_version"
)
_TRANSFORM = re.compile(
    r"hadamard|quarot|(spin|smooth|flat|pre)_?quant($|_)|(^|_)(rotations?|online_had)($|_)|^smooth|_smooth$"
    r"|^((weight|input|online)_)?(transforms?|sparsity)(_config)?$",
    re.IGNORECASE,
)
_CLIPPING = ("smooth", "smoother")
"""GPTQModel's smoother clips outliers before it rounds, and leaves nothing to undo."""
_FLOAT_LABELS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4")


def _anything(value: Any) -> Iterator[str]:
    yield from ()


def _nothing(value: Any) -> Iterator[str]:
    yield ""


def _one_of(*words: str) -> Rule:
    return lambda value: iter(() if isinstance(value, str) and value.lower() in words else [f"={reprlib.repr(value)}"])


def _keys(plain: str, others: Callable[[str], bool] = lambda key: False, **rules: Rule) -> Rule:
    """Returns the rule for an object, or a list of them, whose `plain` keys may hold anything."""
    rules = dict.fromkeys(plain.split(), _anything) | rules

    def unknown(value: Any) -> Iterator[str]:
        for one in value if isinstance(value, list) else [value]:
            if not isinstance(one, dict):
                yield ""
                continue
            for key, own in one.items():
                if own and (key in rules or not others(key)):
                    yield from (f".{key:.80}{rest}" for rest in rules.get(key, _nothing)(own))

    return unknown


def _table(rule: Rule) -> Rule:
    """Returns the rule for an object whose keys are the user's names."""

    def unknown(table: Any) -> Iterator[str]:
        for name, entry in table.items() if isinstance(table, dict) else ():
            yield from (f".{name:.80}{rest}" for rest in (rule(entry) if entry else ()))

    return unknown


def _is_harmless(key: str) -> bool:
    return key in _HARMLESS or bool(_HARMLESS_FAMILIES.fullmatch(key))


def _is_no_transform(key: str) -> bool:
    return not _TRANSFORM.search(key)


def _free_form(value: Any, depth: int = 4) -> Iterator[str]:
    """Returns the rule for a value that may hold anything but a transform."""
    for key, own in value.items() if isinstance(value, dict) and depth else ():
        if own and key not in _CLIPPING:
            rests = _free_form(own, depth - 1) if _is_no_transform(key) else [""]
            yield from (f".{key:.80}{rest}" for rest in rests)


def _spinquant(config: Any) -> Iterator[str]:
    """AutoRound folds R2 into the weights, and R1 too if told to. It applies the others to the activations."""
    if isinstance(config, dict) and config.get("r1", True) and config.get("online_r1_rotation", True):
        yield ".online_r1_rotation"
    folded = "r1 r2 online_r1_rotation rotation_size random_r1 random_r2 random_r3 random_r4 trainable_rotation"
    yield from _keys(f"{folded} head_dim hidden_size intermediate_size algorithm")(config)


_ARGUMENTS = _keys(
    "num_bits type symmetric group_size block_structure dynamic",
    _is_harmless,
    actorder=lambda value: iter(()) if value is True else _one_of("group", "dynamic", "weight", "static")(value),
    strategy=_one_of("tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"),
)
GROUP = _keys("targets format", weights=_ARGUMENTS, input_activations=_ARGUMENTS, output_activations=_ARGUMENTS)
"""The rule for one of compressed-tensors's `config_groups`."""

_QUARK_TENSOR = _keys(
    "dtype is_dynamic qscheme ch_axis group_size block_size symmetric round_method scale_type zero_point_type "
    "scale_format scale_calculation_mode mx_element_dtype observer_cls is_scale_quant enable_buffer_reuse "
    "max_input_numel"
)
QUARK_LAYER = _keys("target_device", weight=_QUARK_TENSOR, input_tensors=_QUARK_TENSOR, output_tensors=_QUARK_TENSOR)
# Quark folds these algorithms' scales into the weights before them. Its rotations and SVDQuant run with the model.
_QUARK_ALGORITHM = _keys(
    "", _is_no_transform, name=_one_of("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos")
)
_SPARSITY = _keys(
    "targets ignore global_sparsity sparsity_structure registry_requires_subclass", format=_one_of("dense")
)
_FLAT = " ".join(FLAT_KEYS - {"weight_scale_semantics"})
_SCALE_FORMAT = _one_of("ue8m0", "e8m0", "float", "float32", "fp32")
_FLOAT_FORMAT = _one_of(
    *_FLOAT_LABELS,
    "e4m3",
    "e5m2",
    "float-quantized",
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
)
OVERRIDE = _keys(" ".join([_FLAT, *_CLIPPING]), _is_harmless, scale_fmt=_SCALE_FORMAT)
"""The rule for a layer's entry in `dynamic`, `extra_config` or `quantized_layers`."""

_COMMON: dict[str, Rule] = {
    "scale_fmt": _SCALE_FORMAT,
    **dict.fromkeys(["meta", "activation", "attention_input_activations"], _free_form),
    "sparsity_config": _SPARSITY,
    "spinquant_config": _spinquant,
    "export": _keys("weight_format pack_method", _is_harmless),
    "algo_config": _QUARK_ALGORITHM,
    "transform_config": _anything,  # Rotations reads it.
}
_TABLES: dict[str, Rule] = {
    **dict.fromkeys(["dynamic", "extra_config", "regex_config", "quantized_layers"], _table(OVERRIDE)),
    **dict.fromkeys(["layer_quant_config", "layer_type_quant_config"], _table(QUARK_LAYER)),
    "config_groups": _table(GROUP),
    "global_quant_config": QUARK_LAYER,
}
_MODEL = _keys("", _is_no_transform, sparsity_config=_SPARSITY, spinquant_config=_spinquant)


def first_unknown(rule: Rule, value: Any) -> str | None:
    """Returns the path to the first setting that `rule` does not know."""
    return next((path.removeprefix(".") for path in rule(value)), None)


def unknown_in_quantization(config: Mapping[str, Any], method: str, by_layer: Mapping[str, Any]) -> str | None:
    """Checks a quantization config, except for the tables in `by_layer`, whose entries refuse only their own layers."""
    tables = {key: _anything if config.get(key) == by_layer.get(key) else rule for key, rule in _TABLES.items()}
    rules = _COMMON | tables | {"pack_method": _one_of("reorder") if method == "awq" else _anything}
    if method == "fp8" and method_of(config) in ("fp8", "none"):
        rules["weight_scale_semantics"] = _anything
    if method in _FLOAT_LABELS and method_of(config) in (method, "none"):
        rules |= dict.fromkeys(["format", "checkpoint_format"], _FLOAT_FORMAT)
    if config.get("quantized_layers") and method.startswith(
        "modelopt"
    ):  # ModelOpt's groups then only repeat that table.
        rules["config_groups"] = _anything
    return first_unknown(_keys(_FLAT, _is_harmless, **rules), config)


def unknown_in_model(config: Mapping[str, Any]) -> str | None:
    """A model's own settings cannot be listed, so only those that are named like a transform of its weights count."""
    return first_unknown(_MODEL, config)


def is_transform(path: str) -> bool:
    """Says whether an unknown setting is named like a rotation or smoothing, which reaches unquantized layers too."""
    return "sparsity" not in path and any(map(_TRANSFORM.search, re.split("[.=']", path)))
