"""OpenAI's gpt-oss language models, on `jc.moe_block`, with the experts left packed. `generate.py` runs them."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sink_attention
from tqdm import trange
from transformer import DTYPE, Cache, as_config, norm, read_settings, rotate
from weights import AS_STORED, Formats, Linear, Reader

import jax_cutlass as jc

# The reply opens on its final channel, so that the model answers without first writing out its reasoning.
CHATS = {
    "gpt_oss": "<|start|>system<|message|>Reasoning: low\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "<|start|>user<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>"
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """Under the names that config.json has."""

    model_type: str
    vocab_size: int
    hidden_size: int
    layer_types: tuple[str, ...]
    sliding_window: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rope_theta: float
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    rms_norm_eps: float = 1e-5
    eos_token_id: int | tuple[int, ...] = ()

    @property
    def windows(self) -> list[int | None]:
        return [self.sliding_window if kind == "sliding_attention" else None for kind in self.layer_types]


def read_config(folder: Path) -> Config:
    supported = {"model_type": "gpt_oss", "attention_bias": True, "tie_word_embeddings": False}
    supported |= {"rope_type": "yarn", "attention_factor": None, "mscale": None, "partial_rotary_factor": 1.0}
    return as_config(Config, read_settings(folder, supported), folder)


def yarn_rotation(config: Config, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """YaRN slows by `factor` the pairs that turned least within the trained context, and lengthens every vector."""
    half = config.head_dim // 2
    turns = np.array([config.beta_fast, config.beta_slow])
    fast, slow = half * np.log(config.original_max_position_embeddings / math.tau / turns) / np.log(config.rope_theta)
    if config.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    slowing = np.interp(np.arange(half), [max(fast, 0), min(slow, config.head_dim - 1)], [1, 1 / config.factor])
    speeds = slowing * config.rope_theta ** -(np.arange(half) / half)
    angles = positions.astype(jnp.float32)[:, None] * np.float32(speeds)
    length = 1 + 0.1 * math.log(max(config.factor, 1))
    return length * jnp.cos(angles), length * jnp.sin(angles)


class Layer(NamedTuple):
    attention_norm: jax.Array
    qkv: Linear
    sinks: jax.Array
    out: Linear
    block: dict[str, Any]

    @jax.jit(static_argnames="window")  # So that it is traced once for each kind of layer.
    def __call__(
        self, config: Config, x: jax.Array, cache: jax.Array, start: jax.Array, turn: Any, window: int | None
    ) -> tuple[jax.Array, jax.Array]:
        (batch, count, _), shared, size = x.shape, config.num_key_value_heads, config.head_dim
        heads = self.qkv(norm(config, x, self.attention_norm)).reshape(batch, count, -1, size).swapaxes(1, 2)
        q, k, v = heads[:, : -2 * shared], heads[:, -2 * shared : -shared], heads[:, -shared:]
        queries = rotate(q, *turn).reshape(batch, shared, -1, count, size)
        entries, sinks = jnp.stack([rotate(k, *turn), v]), self.sinks.reshape(shared, -1)
        attended, cache = sink_attention.attend(queries, entries, cache, start, sinks, window)
        # The residual stream is float32.
        x += self.out(jnp.moveaxis(attended, 3, 1).reshape(batch, count, -1))
        return jc.moe_block(x.astype(DTYPE), **self.block, residual=x), cache


class GptOss(NamedTuple):
    config: Config
    embedding: jax.Array
    layers: list[Layer]
    norm: jax.Array
    head: Linear

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        heads = self.config.num_key_value_heads, self.config.head_dim
        return [sink_attention.empty_cache(batch, *heads, capacity, window) for window in self.config.windows]

    def __call__(self, tokens: jax.Array, cache: Cache, start: jax.Array) -> tuple[jax.Array, Cache]:
        x, updated = self.embedding[tokens].astype(jnp.float32), []
        turn = yarn_rotation(self.config, start + jnp.arange(tokens.shape[1]))
        for layer, layer_cache, window in zip(self.layers, cache, self.config.windows, strict=True):
            x, layer_cache = layer(self.config, x, layer_cache, start, turn, window)
            updated.append(layer_cache)
        return norm(self.config, x, self.norm), updated

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.head(hidden, jnp.float32)


def load(folder: Path, formats: Formats = AS_STORED) -> GptOss:
    config, read = read_config(folder), Reader(folder, formats)

    def layer(index: int) -> Layer:
        return Layer(
            attention_norm=read.floats(f"model.layers.{index}.input_layernorm.weight"),
            qkv=read.attention(index, "qkv", use_bias=True),
            sinks=read.floats(f"model.layers.{index}.self_attn.sinks"),
            out=read.attention(index, "o", use_bias=True),
            block=read.block(index),
        )

    layers = [layer(index) for index in trange(len(config.layer_types), desc="Loading")]
    embedding, last_norm = read.floats("model.embed_tokens.weight"), read.floats("model.norm.weight")
    return GptOss(config, embedding, layers, last_norm, read.linear("lm_head"))
