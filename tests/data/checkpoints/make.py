"""Writes the checkpoints beside this file with each format's own tool, and that tool's dequantized weights.

    pip install torch transformers accelerate compressed-tensors==0.21.0 auto-round==0.16.1 gptqmodel==7.7.0
    pip install nvidia-modelopt==0.49.0
    python tests/data/checkpoints/make.py [NAME...]

The weights are random. Nothing here uses jax_cutlass.

Two folders are not from their makers' own tools. Transformers's MXFP4 writer for gpt-oss needs a GPU, and DeepSeek's
writer was not at hand. Their FP4 codes come from ModelOpt, are renamed and reshaped here, and are decoded by
Transformers's readers of those formats.
"""

import copy
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import GptOssConfig, GptOssForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
LAYERS = [f"model.layers.0.{name}" for name in ("mlp.down_proj", "self_attn.k_proj")]
FUSED = [f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
VOCABULARY = 32


def llama(hidden=64, intermediate=128, dtype=torch.float16):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": VOCABULARY, "head_dim": 64}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, **sizes)
    return LlamaForCausalLM(config).to(dtype).eval()


def tokenizer():
    words = models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0", eos_token="2", bos_token="1")


def compressed_tensors(folder, sizes=(), attention=None, format=None, **weights):
    """`attention` has the settings of those layers, if they differ."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama(*sizes, dtype=torch.bfloat16)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    if attention:
        groups["group_1"] = {"targets": ["re:.*self_attn.*proj"], "weights": attention}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        w, (n, k), own = layer.weight.data.float(), layer.weight.shape, layer.quantization_scheme.weights
        rows, columns = own.block_structure or (n if own.strategy == "tensor" else 1, own.group_size or k)
        blocks = (
            torch.nn.functional.pad(w, (0, -k % columns, 0, -n % rows))
            .unflatten(1, (-1, columns))
            .unflatten(0, (-1, rows))
        )
        if (overall := getattr(layer, "weight_global_scale", None)) is not None:
            overall.data = generate_gparam(w.min(), w.max())
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own, overall)
        layer.weight_scale.data = scale.to(model.dtype).reshape(layer.weight_scale.shape)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero_point.reshape(layer.weight_scale.shape)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="20KB")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.get_submodule(name).weight.data for name in LAYERS}


def auto_round(folder, format, sizes=(), **options):
    from auto_round import AutoRound

    rounder = AutoRound(llama(*sizes), tokenizer(), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    model, _ = rounder.quantize()
    weights = {name: model.get_submodule(name).weight.data.clone() for name in LAYERS}
    rounder.save_quantized(str(folder), format=format)
    return weights


def gptqmodel(folder, bits=4, **options):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few on two cores.
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as source:
        llama().save_pretrained(source)
        tokenizer().save_pretrained(source)
        model = GPTQModel.load(source, QuantizeConfig(bits=bits, device="cpu", offload_to_disk=False, **options))
        samples = torch.randint(3, VOCABULARY, (16, 64))
        model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples])
        model.save(str(folder))
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {name: model.get_submodule(name).dequantize_weight().T for name in LAYERS}


def mixture():
    """A gpt-oss model, whose fused experts are stored with k first."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": VOCABULARY, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "num_local_experts": 2}
    return GptOssForCausalLM(GptOssConfig(num_experts_per_tok=2, **sizes, **counts)).to(torch.bfloat16).eval()


def modelopt(folder, recipe, attention=None, make_model=llama, names=LAYERS):
    """`attention` is the recipe of those layers, if it differs."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, config = make_model().to(torch.bfloat16), copy.deepcopy(getattr(mtq, recipe)) | {"algorithm": "max"}
    for entry in getattr(mtq, attention)["quant_cfg"] if attention else ():
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(entry | {"quantizer_name": "*self_attn" + entry["quantizer_name"]})
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, config, lambda model: model(torch.randint(VOCABULARY, (2, 16))))
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    return {name: modelopt_weight(stored, name) for name in names}


def modelopt_weight(stored, name):
    """As `[..., n, k]`. Its quantized tensors want their scales in the shapes that they had before the export."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, NVFP4QTensor

    fused = name in stored
    codes, prefix = (stored[name], f"{name}_") if fused else (stored[f"{name}.weight"], f"{name}.")
    scale, overall = stored[f"{prefix}weight_scale"], stored.get(f"{prefix}weight_scale_2")
    codes, scale = (part.mT.contiguous() if fused and part.ndim > 2 else part for part in (codes, scale))
    if codes.dtype == torch.uint8:
        kind, size = (MXFP4QTensor, 32) if overall is None else (NVFP4QTensor, 16)
        tensor = kind(torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]]), torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=overall, block_sizes={-1: size})
    tensor = (INT8QTensor if codes.dtype == torch.int8 else FP8QTensor)(codes.shape, torch.float32, codes)
    if scale.ndim == 4:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale[:, None] if scale.ndim == 1 else scale)


def mxfp4(weight):
    """Bytes of codes and of scales, for `[..., n, k]`."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    tensor, scales = MXFP4QTensor.quantize(weight.contiguous(), 32)
    return tensor._quantized_data, scales.reshape(*weight.shape[:-1], -1)


def save(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def gpt_oss(folder):
    from transformers import Mxfp4Config

    model = mixture()
    tensors = model.state_dict()
    for name in FUSED:
        codes, scales = mxfp4(tensors.pop(name).mT)
        tensors |= {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
    save(folder, tensors, model.config.to_diff_dict() | {"quantization_config": {"quant_method": "mxfp4"}})
    loaded = GptOssForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True)).state_dict()
    gate_up, down = (loaded[name].mT for name in FUSED)
    return dict(zip(FUSED, (torch.cat([gate_up[:, ::2], gate_up[:, 1::2]], 1), down), strict=True))


def transformers_fp8(**options):
    """Its config, and functions that quantize and dequantize a tensor."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    holder = SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))
    quantize, dequantize = Fp8Quantize(holder)._quantize_one, Fp8Dequantize(holder)._dequantize_one
    torch.manual_seed(0)
    return {"quantization_config": holder.quantization_config.to_dict()}, quantize, dequantize


def fused_fp8(folder):
    config, quantize, dequantize = transformers_fp8()
    tensors = quantize(FUSED[0], torch.randn(1, 256, 128)) | quantize(FUSED[1], torch.randn(1, 128, 128))
    save(folder, tensors, config)
    return {name: dequantize(tensors[name], tensors[f"{name}_scale_inv"], torch.bfloat16) for name in FUSED}


def deepseek_v4(folder):
    config, quantize, dequantize = transformers_fp8(scale_fmt="ue8m0")
    codes, scales = mxfp4(torch.randn(32, 96))
    layers = {
        "layers.0.attn.wq_a": tuple(quantize("a.weight", torch.randn(128, 128)).values()),
        "layers.0.ffn.experts.0.w1": (codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)),
    }
    tensors = {
        f"{name}.{role}": parts[i] for name, parts in layers.items() for i, role in enumerate(["weight", "scale"])
    }
    save(folder, tensors, config | {"expert_dtype": "fp4"})
    return {name: dequantize(*parts) for name, parts in layers.items()}


INT4, INT8, FP8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
ACT_ORDER = {"desc_act": True, "act_group_aware": False, "sym": False, "group_size": 32}
WRITERS = {
    "compressed-tensors-symmetric": partial(compressed_tensors, **INT4, strategy="group", group_size=32),
    "compressed-tensors-asymmetric": partial(
        compressed_tensors, **INT4, strategy="group", group_size=64, symmetric=False
    ),
    "compressed-tensors-channel": partial(compressed_tensors, **INT4, strategy="channel"),
    "compressed-tensors-fp8": partial(
        compressed_tensors, sizes=(160, 144), num_bits=8, type="float", strategy="block", block_structure=[128, 128]
    ),
    "compressed-tensors-fp8-unblocked": partial(
        compressed_tensors, **FP8, strategy="channel", attention=FP8 | {"strategy": "tensor"}
    ),
    "compressed-tensors-mxfp4": partial(compressed_tensors, **MX, num_bits=4),
    "compressed-tensors-mixed": partial(compressed_tensors, **NVFP4, attention=MX | {"num_bits": 8}),
    "compressed-tensors-widths": partial(
        compressed_tensors,
        **INT4 | {"num_bits": 3, "strategy": "group", "group_size": 32, "symmetric": False},
        attention=INT8 | {"strategy": "channel", "symmetric": False},
    ),
    "compressed-tensors-int8": partial(compressed_tensors, **INT8, strategy="channel", format="int-quantized"),
    "modelopt-nvfp4": partial(modelopt, recipe="W4A16_NVFP4_CFG"),
    "modelopt-mixed": partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG", attention="FP8_DEFAULT_CFG"),
    "modelopt-mxfp4-int8": partial(modelopt, recipe="MXFP4_MLP_WEIGHT_ONLY_CFG", attention="INT8_WEIGHT_ONLY_CFG"),
    "modelopt-fp8-blocks": partial(
        modelopt, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", make_model=partial(llama, 128, 128), names=LAYERS[:1]
    ),
    "modelopt-fused-nvfp4": partial(modelopt, recipe="W4A16_NVFP4_CFG", make_model=mixture, names=FUSED),
    "modelopt-fused-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG", make_model=mixture, names=FUSED),
    "gpt-oss": gpt_oss,
    "deepseek-v4": deepseek_v4,
    "transformers-fused-fp8": fused_fp8,
    "auto-round-gptq-3": partial(auto_round, format="auto_gptq", bits=3, group_size=32),
    "auto-round-gptq-8": partial(auto_round, format="auto_gptq", bits=8, group_size=32),
    "auto-round": partial(auto_round, format="auto_round", bits=4, group_size=32),
    "auto-round-asymmetric": partial(auto_round, format="auto_round:gptqmodel", bits=4, group_size=32, sym=False),
    "auto-round-gptq": partial(auto_round, format="auto_gptq", bits=4, group_size=64),
    "auto-round-awq": partial(auto_round, format="auto_awq", bits=4, group_size=32, sym=False),
    "auto-round-fp8": partial(auto_round, format="fp8", sizes=(160, 144), scheme="FP8_BLOCK"),
    "gptqmodel-v1": partial(gptqmodel, format="gptq", **ACT_ORDER),
    "gptqmodel-v2": partial(gptqmodel, format="gptq_v2", **ACT_ORDER),
    "gptqmodel-3-bits": partial(gptqmodel, format="gptq", bits=3, **ACT_ORDER),
    "gptqmodel-2-bits": partial(gptqmodel, format="gptq", bits=2, **ACT_ORDER),
}


def main():
    for name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            weights = WRITERS[name](Path(scratch))
            written = next(Path(scratch).rglob("config.json")).parent
            shutil.rmtree(HERE / name, ignore_errors=True)
            (HERE / name).mkdir()
            for pattern in ("*.safetensors", "*.index.json", "config.json", "hf_quant_config.json"):
                for file in written.glob(pattern):
                    shutil.copyfile(file, HERE / name / file.name)
        np.savez_compressed(HERE / name / "dequantized.npz", **{key: w.float().numpy() for key, w in weights.items()})


if __name__ == "__main__":
    main()
