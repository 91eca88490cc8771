"""Writes a tiny Granite model with random weights beside this file, and the logits that Transformers gives for it.

pip install torch transformers && python tests/data/granite/make.py
"""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

HERE = Path(__file__).parent
VOCABULARY = 32

torch.manual_seed(0)
config = GraniteMoeConfig(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
    num_experts_per_tok=3,
    attention_multiplier=0.1,
    embedding_multiplier=2.0,
    residual_multiplier=0.5,
    logits_scaling=3.0,
    rope_theta=100.0,
    initializer_range=0.2,
    tie_word_embeddings=True,
    eos_token_id=0,
)
model = GraniteMoeForCausalLM(config).eval()
for name, parameter in model.named_parameters():
    if "norm" in name:
        parameter.data.uniform_(0.5, 1.5)
model.to(torch.bfloat16).save_pretrained(HERE)
(HERE / "generation_config.json").unlink()

tokens = torch.randint(1, VOCABULARY, (1, 24))
with torch.no_grad():
    logits = GraniteMoeForCausalLM.from_pretrained(HERE, dtype=torch.float32)(tokens).logits
np.savez(HERE / "expected.npz", tokens=tokens[0].numpy(), logits=logits[0].numpy())

words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="1"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
words.save(str(HERE / "tokenizer.json"), pretty=False)
