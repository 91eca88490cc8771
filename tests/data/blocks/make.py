"""Records what Transformers' MoE blocks give for tiny models, whose weights the tests draw again from their names.

pip install torch transformers && PYTHONPATH=tests/support python tests/data/blocks/make.py

models.json has each model's config and the shapes of its last layer's tensors, as `save_pretrained` writes them.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from drawn_weights import draw, tokens
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
HIDDEN = 128
COMMON = {"vocab_size": 8, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2}
COMMON |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOP = {"num_experts_per_tok": 3}
LOCAL = TOP | {"num_local_experts": 8, "intermediate_size": 64}
QWEN = TOP | {"num_experts": 8, "moe_intermediate_size": 64, "intermediate_size": 32}
SHARED = QWEN | {"shared_expert_intermediate_size": 128, "layer_types": ["full_attention"] * 2}
ROUTED = TOP | {"n_routed_experts": 16, "moe_intermediate_size": 64, "routed_scaling_factor": 1.75}
DEEPSEEK = ROUTED | {"intermediate_size": 32, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": HIDDEN}
KIMI_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

# The first word of a case is its model_type. A "fused" one is saved under the names that Transformers has in memory.
CASES = {
    "mixtral": LOCAL,
    "mixtral fused": LOCAL | {"hidden_act": "gelu_pytorch_tanh"},
    "qwen2_moe": SHARED | {"mlp_only_layers": [0]},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "decoder_sparse_step": 2},
    "qwen3_moe fused": QWEN | {"rms_norm_eps": 1e-4},
    "qwen3_next": SHARED,
    "qwen3_5_moe_text": SHARED,
    "qwen3_5_moe fused": {
        "text_config": COMMON | SHARED | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
        "vision_config": VISION,
    },
    "olmoe": TOP | {"num_experts": 8, "intermediate_size": 64},
    "granitemoe": LOCAL | {"residual_multiplier": 0.25},
    "granitemoe fused": LOCAL,
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v2 lite": DEEPSEEK,
    "deepseek_v3": DEEPSEEK | {"moe_intermediate_size": 256},
    "kimi_k25": {"text_config": COMMON | DEEPSEEK | {"model_type": "kimi_k2"}, "vision_config": KIMI_VISION},
    "deepseek_v4": ROUTED | {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 1.5, "o_groups": 2},
    "deepseek_v4 fused": ROUTED | {"mlp_layer_types": ["hash_moe", "moe"], "o_groups": 2},
    "glm4_moe": DEEPSEEK | {"norm_topk_prob": False, "n_shared_experts": 2},
    "glm_moe_dsa": DEEPSEEK | {"n_group": 1, "topk_group": 1},
    "minimax_m2": LOCAL,
    "gpt_oss": LOCAL | {"swiglu_limit": 1.5},
    # The docs build these.
    "llama4_text": LOCAL | {"num_experts_per_tok": 1, "intermediate_size_mlp": 32},
    "nemotron_h": ROUTED | {"n_group": 4, "topk_group": 2, "moe_shared_expert_intermediate_size": 96},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64},
    "longcat_flash": {"n_routed_experts": 8, "zero_expert_num": 4, "moe_topk": 3, "expert_ffn_hidden_size": 64},
}
CASES["nemotron_h"] |= {"layers_block_type": ["attention", "moe"]}
CASES["nemotron_h latent"] = CASES["nemotron_h"] | {"moe_latent_size": 32}
CASES["gemma4_text"] |= {"intermediate_size": 32, "vocab_size_per_layer_input": 8}
CASES["longcat_flash"] |= {"num_layers": 2, "num_hidden_layers": 4, "ffn_hidden_size": 32}
OF_BLOCK = re.compile(
    r"(layers|blocks)\.[01]\."
    r"(mlp\.|block_sparse_moe|ffn[._]|feed_forward|post_attention_l|mixer|norm|router|experts|pre_feed)"
)


def block_result(kind, layer, x):
    if kind == "gemma4_text":
        _, gates, ids = layer.router(x[0])
        return layer.experts(layer.pre_feedforward_layernorm_2(x[0]), ids, gates)
    if kind == "nemotron_h":
        return layer.mixer(layer.norm(x))
    norm = layer.post_attention_layernorm[0] if kind == "longcat_flash" else layer.post_attention_layernorm
    module = next(getattr(layer, name) for name in ("mlp", "block_sparse_moe", "feed_forward") if hasattr(layer, name))
    y = module(norm(x))
    return y[0] if isinstance(y, tuple) else y


def record(case, settings, folder):
    kind, nested = case.split()[0], "text_config" in settings
    auto = transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **(settings if nested else COMMON | settings))
    auto.from_config(config).save_pretrained(folder, save_original_format="fused" not in case)
    tensors = load_file(folder / "model.safetensors")
    shapes = {name: list(one.shape) for name, one in tensors.items() if OF_BLOCK.search(name) and "vis" not in name}
    floats = [name for name in shapes if tensors[name].is_floating_point()]
    tensors |= {name: torch.from_numpy(draw(name, shapes[name])) for name in floats}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    layers = (model.model.language_model if nested else model.model).layers
    with torch.no_grad():
        y = block_result(kind, layers[1], torch.from_numpy(tokens(HIDDEN))[None])
    saved = json.loads((folder / "config.json").read_text())
    if kind == "kimi_k25":  # Transformers renames the type that the released folders have.
        saved["text_config"]["model_type"] = "kimi_k2"
    # Of the first layer, only what shows that it is dense or hash-routed is kept.
    kept = {name: shape for name, shape in shapes.items() if re.search(r"(layers|blocks)\.1\.|mlp.down|tid2", name)}
    return {"config": saved, "shapes": kept}, y.reshape(-1, HIDDEN).numpy()


lines, expected = [], {}
for case, settings in CASES.items():
    with tempfile.TemporaryDirectory() as folder:
        model, expected[case] = record(case, settings, Path(folder))
    lines.append(f"{json.dumps(case)}: {json.dumps(model, separators=(',', ':'))}")
(HERE / "models.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
np.savez(HERE / "expected.npz", **expected)
