"""Writes the checkpoints beside this file with each format's own tool, and that tool's dequantized weights.

    pip install torch transformers accelerate compressed-tensors==0.21.0 auto-round==0.16.1 gptqmodel==7.7.0
    python tests/data/checkpoints/make.py [NAME...]

The weights are random. Nothing here uses jax_cutlass.
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
LAYERS = [f"model.layers.0.{name}" for name in ("mlp.down_proj", "self_attn.k_proj")]
VOCABULARY = 32


def llama(hidden=64, intermediate=128, dtype=torch.float16):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": VOCABULARY, "head_dim": 64}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, **sizes)
    return LlamaForCausalLM(config).to(dtype).eval()


def tokenizer():
    words = models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0", eos_token="2", bos_token="1")


def compressed_tensors(folder, sizes=(), **weights):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = llama(*sizes, dtype=torch.bfloat16)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        w, (n, k) = layer.weight.data.float(), layer.weight.shape
        rows, columns = weights.get("block_structure") or (1, weights.get("group_size", k))
        blocks = (
            torch.nn.functional.pad(w, (0, -k % columns, 0, -n % rows))
            .unflatten(1, (-1, columns))
            .unflatten(0, (-1, rows))
        )
        scale, zero_point = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights
        )
        layer.weight_scale.data = scale.to(model.dtype)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero_point
    compressor = ModelCompressor.from_pretrained_model(model)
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


def gptqmodel(folder, **options):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few on two cores.
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as source:
        llama().save_pretrained(source)
        tokenizer().save_pretrained(source)
        model = GPTQModel.load(source, QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **options))
        samples = torch.randint(3, VOCABULARY, (16, 64))
        model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples])
        model.save(str(folder))
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {name: model.get_submodule(name).dequantize_weight().T for name in LAYERS}


INT4 = {"num_bits": 4, "type": "int"}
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
    "auto-round": partial(auto_round, format="auto_round", bits=4, group_size=32),
    "auto-round-asymmetric": partial(auto_round, format="auto_round:gptqmodel", bits=4, group_size=32, sym=False),
    "auto-round-gptq": partial(auto_round, format="auto_gptq", bits=4, group_size=64),
    "auto-round-awq": partial(auto_round, format="auto_awq", bits=4, group_size=32, sym=False),
    "auto-round-fp8": partial(auto_round, format="fp8", sizes=(160, 144), scheme="FP8_BLOCK"),
    "gptqmodel-v1": partial(gptqmodel, format="gptq", **ACT_ORDER),
    "gptqmodel-v2": partial(gptqmodel, format="gptq_v2", **ACT_ORDER),
}


def main():
    for name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            weights = WRITERS[name](Path(scratch))
            written = next(Path(scratch).rglob("config.json")).parent
            shutil.rmtree(HERE / name, ignore_errors=True)
            (HERE / name).mkdir()
            for pattern in ("*.safetensors", "*.index.json", "config.json"):
                for file in written.glob(pattern):
                    shutil.copyfile(file, HERE / name / file.name)
        np.savez_compressed(HERE / name / "dequantized.npz", **{key: w.float().numpy() for key, w in weights.items()})


if __name__ == "__main__":
    main()
