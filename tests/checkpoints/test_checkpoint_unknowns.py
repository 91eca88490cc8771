"""A tensor or a setting that is not known refuses the layers that it could change. Those of real writers do not."""

import json

import numpy as np
import pytest
from checkpoint_folders import (
    AUTO_ROUND,
    E4M3,
    FP8,
    GPTQ,
    assert_refused,
    compressed,
    fp8_layer,
    gptq_layer,
    group,
    named,
    ones,
    packed_layer,
    quark,
    values,
    write,
)
from product_oracle import assert_close

import jax_cutlass as jc

MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
SCALED = fp8_layer(weight_scale=ones())
QUARK = quark(dtype="fp8_e4m3", qscheme="per_tensor")
FOLDERS = {
    "gptq": (gptq_layer(), GPTQ),
    "auto-round": (gptq_layer(), AUTO_ROUND),
    "packed": (packed_layer(), compressed()),
    "fp8": (SCALED, FP8),
    "modelopt": (SCALED, MODELOPT),
    "quark": (SCALED, QUARK),
}


@pytest.mark.parametrize("folder", ["gptq", "packed", "fp8"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize(
    "name",
    [
        *("a.weight_chan_scale", "a.weight_offset", "a.hadamard_matrix", "a.spinquant_r1_type", "a.smooth_scale"),
        *("a.perm", "a.bias_scale", "a.lora_A.default.weight", "a.input_quantizer._pre_quant_scale", "rotation.weight"),
    ],
)
def test_an_unexplained_tensor_refuses_its_layer_alone(tmp_path, folder, name, dtype):
    tensors, config = FOLDERS[folder]
    other = {f"other.{key}": part for key, part in tensors.items()}
    write(tmp_path, tensors | other | {name: ones(8, 1, dtype=dtype)}, **config)
    assert assert_refused(tmp_path, f"has {name} beside it").shape("other.a.weight") == (8, 128)
    assert_close(values(tmp_path, "other.a.weight"), 1)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("name", ["down_proj_weight_chan_scale", "down_proj_lut", "down_proj.lora_A", "channel_gains"])
def test_an_unexplained_tensor_beside_fused_experts(tmp_path, name, dtype):
    tensors = named("experts", down_proj=ones(2, 8, 16, dtype=E4M3), down_proj_weight_scale=ones())
    harmless = named("experts", down_proj_bias=ones(2, 8), down_proj_input_scale=ones(), up_proj=ones(2, 16, 8))
    assert_close(values(write(tmp_path, tensors | harmless, **MODELOPT), "experts.down_proj"), 1)
    write(tmp_path, tensors | {f"experts.{name}": ones(2, 8, dtype=dtype)}, **MODELOPT)
    assert_refused(tmp_path, f"has experts.{name} beside it", "experts.down_proj")


def test_an_unexplained_tensor_that_the_index_leaves_out(tmp_path):
    write(tmp_path, packed_layer() | {"a.weight_chan_scale": ones(8)}, **compressed())
    (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    places = dict.fromkeys(packed_layer(), "shard.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_refused(tmp_path, "a.weight_chan_scale")


def test_autoawqs_scaled_activation_refuses_the_layer_after_it(tmp_path):
    tensors = gptq_layer(layer="mlp.down") | gptq_layer(layer="mlp.up", k=64)
    assert_close(values(write(tmp_path, tensors | {"mlp.act.scales": ones(128)}, **GPTQ), "mlp.down.weight"), 1)
    write(tmp_path, tensors | {"mlp.act.scales": 2 * ones(128)}, **GPTQ)
    assert_refused(tmp_path, "mlp.act.scales", "mlp.down.weight")
    assert_close(values(tmp_path, "mlp.up.weight"), 1)


@pytest.mark.parametrize("folder", FOLDERS)
def test_biases_and_scales_for_activations_stay_tensors_of_their_own(tmp_path, folder):
    tensors, config = FOLDERS[folder]
    ends = "bias input_scale input_zero_point input_global_scale output_scale activation_scale k_scale v_scale k_bias"
    beside = {f"a.{end}": 3 * ones(1) for end in [*ends.split(), "e_score_correction_bias", "input_quantizer._amax"]}
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors | beside | {"a_norm.weight": ones(8)}, **config))
    assert_close(checkpoint["a.weight"].dequantize(), 1)
    assert all(checkpoint[name].item() == 3 for name in beside)


def write_with(folder, tensors, config, place, extra):
    """Puts `extra` into the quantization config, into another part of config.json, or into a side file."""
    models = {
        "top": extra,
        "text_config": {"text_config": extra},
        "nested": {"thinker_config": {"text_config": {"quantization_config": config | extra}}},
    }
    if place.endswith(".json"):
        (folder / place).write_text(json.dumps({"quantization": extra} if place.startswith("hf") else extra))
    return write(folder, tensors, models.get(place), **config | (extra if place == "own" else {}))


SIDE_FILES = ["quantize_config.json", "quantization_config.json", "quant_config.json", "hf_quant_config.json"]


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("place", ["own", "nested", *SIDE_FILES])
def test_an_unknown_setting_refuses_the_quantized_layers(tmp_path, folder, place):
    tensors, config = FOLDERS[folder]
    write_with(tmp_path, tensors | {"b_proj.weight": ones(2, 2)}, config, place, {"channel_order": "swizzled"})
    file = place if place in SIDE_FILES else "config.json"
    assert_close(assert_refused(tmp_path, f"the setting channel_order in {file}")["b_proj.weight"], 1)


ONLINE = {"config_groups": {"u": {"apply": [{"location": "input", "targets": ["Linear"]}]}}}
TRANSFORMS = {
    "rotation": "hadamard",
    "rotation_configs": [{"block_size": 32}],
    "spinquant_config": {"r1": True, "r2": True, "online_r1_rotation": True},
    "online_hadamard": True,
    "smooth_quant": {"alpha": 0.5},
    "transform_config": ONLINE,
}


@pytest.mark.parametrize("key", TRANSFORMS)
@pytest.mark.parametrize("place", ["own", "top", "text_config", "nested", *SIDE_FILES])
def test_a_transform_anywhere_refuses_unquantized_projections_too(tmp_path, key, place):
    tensors = gptq_layer() | {"b_proj.weight": ones(2, 2), "embed_tokens.weight": ones(2, 2)}
    write_with(tmp_path, tensors, GPTQ, place, {key: TRANSFORMS[key]})
    assert_refused(tmp_path, key)
    assert_close(assert_refused(tmp_path, key, "b_proj.weight")["embed_tokens.weight"], 1)


@pytest.mark.parametrize(
    ("folder", "extra", "message"),
    [
        ("gptq", {"meta": {"rotation": "random"}}, "meta.rotation"),
        ("gptq", {"activation": {"inputs": {"hadamard": 32}}}, "activation.inputs.hadamard"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter"),
        ("gptq", {"data_type": "nf4"}, "gptq nf4"),
        ("auto-round", {"data_type": "mx_int"}, "mx_int"),
        ("auto-round", {"spinquant_config": {"online_r1_rotation": False, "r4": True}}, "spinquant_config.r4"),
        ("packed", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config.format='sparse-bitmask'"),
        ("packed", compressed(group(sub_block_structure=[1, 8])), r"weights.sub_block_structure"),
        ("packed", compressed(group(actorder="shuffle")), r"weights.actorder='shuffle'"),
        ("packed", {"transform_config": {"config_groups": {}, "online": True}}, "transform_config"),
        ("fp8", {"scale_fmt": "log2"}, "scale_fmt='log2'"),
        ("fp8", {"format": "shuffled"}, "format='shuffled'"),
        ("modelopt", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ("modelopt", {"pre_quant_scale": True}, "pre_quant_scale"),
        ("modelopt", {"quant_method": "other"}, "quant_method other"),
        ("quark", {"algo_config": [{"name": "awq"}, {"name": "rotation"}]}, "algo_config.name='rotation'"),
        ("quark", quark(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=1), "along axis 1"),
    ],
)
def test_nested_settings_and_unknown_values(tmp_path, folder, extra, message):
    tensors, config = FOLDERS[folder]
    assert_refused(write(tmp_path, tensors, **config | extra), message)


@pytest.mark.parametrize(
    ("folder", "extra", "message"),
    [
        ("gptq", {"dynamic": {"+:a": {"rotation": "hadamard"}}}, "dynamic.*rotation"),
        ("gptq", {"dynamic": {"+:a": {"format": "bitblas"}}}, "bitblas"),
        ("auto-round", {"extra_config": {"a": {"rotation_config": {"block_size": 32}}}}, "rotation_config"),
        ("auto-round", {"extra_config": {"^a": {"super_bits": 6}}}, "super_bits"),
        ("packed", compressed(group(), group(["re:a"], codebook="nf4")), "codebook"),
        ("modelopt", {"quantized_layers": {"a": {"quant_algo": "FP8", "permuted": True}}}, "permuted"),
        ("quark", {"layer_quant_config": {"a*": QUARK["global_quant_config"] | {"tile": 4}}}, "tile"),
    ],
)
def test_a_layers_own_unknown_setting_refuses_it_alone(tmp_path, folder, extra, message):
    tensors, config = FOLDERS[folder]
    write(tmp_path, tensors | {f"b{name[1:]}": part for name, part in tensors.items()}, **config | extra)
    assert_close(assert_refused(tmp_path, message)["b.weight"].dequantize(), 1)


ORDINARY = {
    "AutoGPTQ": ("gptq", {"damp_percent": 0.1, "true_sequential": True, "model_file_base_name": "model"}),
    "Transformers": (
        "gptq",
        {"batch_size": 1, "dataset": "c4", "exllama_config": {"version": 1}, "use_exllama": True, "model_seqlen": 64}
        | {"cache_block_outputs": True, "modules_in_block_to_quantize": [["a"]], "backend": "auto", "pad_token_id": 2},
    ),
    "GPTQModel": ("gptq", {"pack_dtype": "int32", "meta": {"new": {"smooth": 1}}, "dynamic": {"+:a": {"mse": 2.4}}}),
    "switched off": ("gptq", {"rotation": None, "use_hadamard": False, "transform_config": {}, "new_option": []}),
    "AutoRound": ("auto-round", {"iters": 1000, "nsamples": 512, "lr": 0.001, "amp": True, "autoround_version": "0.4"}),
    "folded rotations": ("auto-round", {"spinquant_config": {"r1": True, "r2": True, "online_r1_rotation": False}}),
    "llm-compressor": (
        "packed",
        compressed(group(observer="mse", observer_kwargs={"grid": 9}, actorder="weight", strategy="group"))
        | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}, "global_compression_ratio": 1.9}
        | {"kv_cache_scheme": {"num_bits": 8}, "version": "0.21.0", "ignore": ["lm_head"]},
    ),
    "vLLM's FP8": ("fp8", {"activation_scheme": "static", "ignored_layers": ["b"], "fmt": "e4m3"}),
    "ModelOpt": ("modelopt", {"kv_cache_quant_algo": "FP8", "producer": {"name": "modelopt"}, "ignore": ["b"]}),
    "Quark": (
        "quark",
        {"algo_config": [{"name": "autosmoothquant", "compute_scale_loss": "MAE"}], "quant_mode": "eager_mode"}
        | {"export": {"kv_cache_group": ["*k_proj"], "pack_method": "order", "weight_format": "real_quantized"}},
    ),
}


@pytest.mark.parametrize("writer", ORDINARY)
def test_ordinary_settings_pass(tmp_path, writer):
    (tensors, config), extra = FOLDERS[ORDINARY[writer][0]], ORDINARY[writer][1]
    model = {
        "transformers_version": "5",
        "partial_rotary_factor": 0.5,
        "label_smoothing": 0.1,
        "decoder_sparse_step": 1,
    }
    assert_close(values(write(tmp_path, tensors, model | {"activation_sparsity_pattern": [0.9]}, **config | extra)), 1)


@pytest.mark.parametrize("place", ["nested", "quantize_config.json", "quantization_config.json"])
def test_a_setting_that_only_another_config_has_counts(tmp_path, place):
    write_with(tmp_path, fp8_layer(scale=4 * ones(1, 1)), FP8, place, {"weight_scale_semantics": "inverse"})
    assert_close(values(tmp_path), 0.25)


def test_configs_that_disagree_refuse_only_the_layers_that_it_matters_to(tmp_path):
    tensors = gptq_layer(0x88888888) | gptq_layer(layer="b")
    write_with(tmp_path, tensors, GPTQ | {"sym": True}, "quantize_config.json", {"sym": False})
    assert_close(assert_refused(tmp_path, "does not settle 'symmetric'")["b.weight"].dequantize(), 1)
