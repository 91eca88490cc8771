"""Writes a tiny gpt-oss model with random weights in MXFP4 beside this file, and the logits that Transformers gives.

pip install torch transformers accelerate && python tests/data/gpt_oss/make.py
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GptOssConfig, GptOssForCausalLM, Mxfp4Config
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

HERE = Path(__file__).parent
VOCABULARY = 32

torch.manual_seed(0)
config = GptOssConfig(
    vocab_size=VOCABULARY,
    hidden_size=96,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    num_local_experts=4,
    num_experts_per_tok=3,
    sliding_window=6,
    # Two pairs keep their speed, three are slowed in part and three in full.
    rope_parameters={
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "beta_fast": 5.0,
        "beta_slow": 0.7,
        "truncate": False,
    },
    max_position_embeddings=512,
    initializer_range=0.1,
    eos_token_id=0,
)

# Transformers packs weights only on a GPU, so the codes and scales are drawn as they are stored.
tensors = {}
for name, weight in GptOssForCausalLM(config).state_dict().items():
    if name.endswith("_proj"):
        experts, k, n = weight.shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        least = 123 if "gate_up" in name else 117  # Some gates and ups pass SwiGLU's limit.
        tensors[f"{name}_scales"] = torch.randint(least, least + 3, (experts, n, k // 32), dtype=torch.uint8)
        continue
    if "norm" in name:
        weight.uniform_(0.5, 1.5)
    elif name.endswith("bias"):
        weight.normal_(0, 1.0 if "gate_up" in name else 0.3)
    elif "sinks" in name or "embed" in name:
        weight.normal_(1.5 * ("sinks" in name), 1.0)
    tensors[name] = weight.to(torch.bfloat16)
save_file(tensors, HERE / "model.safetensors", metadata={"format": "pt"})
config.quantization_config = {"quant_method": "mxfp4"}
config.save_pretrained(HERE)

model = GptOssForCausalLM.from_pretrained(HERE, quantization_config=Mxfp4Config(dequantize=True)).float()
tokens = torch.randint(1, VOCABULARY, (1, 56))
with torch.no_grad():
    logits = model(tokens).logits


def rotation(truncate):
    """The released models' cosines and sines at position 1000."""
    released = GptOssConfig()
    released.rope_parameters["truncate"] = truncate
    return torch.cat(GptOssRotaryEmbedding(released)(logits, torch.tensor([[1000]])))


np.savez(HERE / "expected.npz", tokens=tokens[0], logits=logits[0], rotations=[rotation(False), rotation(True)])

words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="1"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
words.save(str(HERE / "tokenizer.json"), pretty=False)
