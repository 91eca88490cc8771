"""Writes a tiny Qwen3-MoE model with random weights beside this file, and the logits that Transformers gives for it.

pip install torch transformers && PYTHONPATH=tests/support python tests/data/qwen3_moe/make.py
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from drawn_weights import draw
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

HERE = Path(__file__).parent
VOCABULARY = 32

torch.manual_seed(0)
config = Qwen3MoeConfig(
    vocab_size=VOCABULARY,
    hidden_size=64,
    moe_intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    num_experts=4,
    num_experts_per_tok=3,
    norm_topk_prob=True,
    rope_theta=100.0,
    eos_token_id=0,
)
model = Qwen3MoeForCausalLM(config)
for name, parameter in model.named_parameters():  # The tests store the projections in other formats, exactly.
    parameter.data = torch.from_numpy(draw(name, parameter.shape)) * (4 if "embed" in name else 1)
    parameter.data /= 2 if "_proj" in name else 1
model.to(torch.bfloat16).save_pretrained(HERE)
(HERE / "generation_config.json").unlink()

tokens = torch.randint(1, VOCABULARY, (1, 24))
with torch.no_grad():
    logits = Qwen3MoeForCausalLM.from_pretrained(HERE, dtype=torch.float32)(tokens).logits
np.savez(HERE / "expected.npz", tokens=tokens[0].numpy(), logits=logits[0].numpy())
shutil.copy(HERE.parent / "granite/tokenizer.json", HERE)
