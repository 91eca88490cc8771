"""Granite MoE and Qwen3-MoE, which `generate.py` runs: grouped-query attention, and then `jc.moe_block`."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tqdm import trange
from transformer import DTYPE, Cache, as_config, norm, read_settings, rotate
from weights import AS_STORED, Formats, Linear, Reader

import jax_cutlass as jc

CHATS = {
    "granitemoe": "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
    # With its thoughts left empty, the model answers at once.
    "qwen3_moe": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """Under the names that config.json has. Only Granite has the multipliers."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    rope_theta: float
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: int | tuple[int, ...] = ()
    attention_multiplier: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def read_config(folder: Path) -> Config:
    settings = read_settings(folder, {"attention_bias": False, "rope_type": "default", "use_sliding_window": False})
    if settings.get("model_type") == "granitemoe":
        settings.setdefault("attention_multiplier", 1.0)
    return as_config(Config, settings, folder)


def rotation(config: Config, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    half = config.head_size // 2
    speeds = config.rope_theta ** -(jnp.arange(half, dtype=jnp.float32) / half)
    angles = positions.astype(jnp.float32)[:, None, None] * speeds
    return jnp.cos(angles), jnp.sin(angles)


class Layer(NamedTuple):
    attention_norm: jax.Array
    qkv: Linear
    head_norms: list[jax.Array]
    """Qwen3 norms each head of the queries and of the keys."""
    out: Linear
    block: dict[str, Any]

    @jax.jit  # So that it is traced once.
    def __call__(self, config: Config, x: jax.Array, cache: Any, start: jax.Array) -> tuple[jax.Array, Any]:
        x, cache = self.attend(config, x, cache, start)
        return x + config.residual_multiplier * self.experts(config, x).astype(jnp.float32), cache

    def attend(self, config: Config, x: jax.Array, cache: Any, start: jax.Array) -> tuple[jax.Array, Any]:
        positions, shared = start + jnp.arange(x.shape[1]), config.num_key_value_heads
        heads = self.qkv(norm(config, x, self.attention_norm)).reshape(*x.shape[:2], -1, config.head_size)
        q, k, v = heads[:, :, : -2 * shared], heads[:, :, -2 * shared : -shared], heads[:, :, -shared:]
        if self.head_norms:
            q, k = norm(config, q, self.head_norms[0]), norm(config, k, self.head_norms[1])
        turn = rotation(config, positions)
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], rotate(k, *turn), start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=1)
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        attended = jax.nn.dot_product_attention(
            rotate(q, *turn), keys, values, mask=visible[None, None], scale=config.attention_multiplier
        )
        # The residual stream is float32, so that its many sums do not each round it.
        x += config.residual_multiplier * self.out(attended.reshape(*x.shape[:2], -1)).astype(jnp.float32)
        return x, (keys, values)

    def experts(self, config: Config, x: jax.Array) -> jax.Array:
        return jc.moe_block(x.astype(DTYPE), **self.block)


class Decoder(NamedTuple):
    config: Config
    embedding: jax.Array
    layers: list[Layer]
    norm: jax.Array
    head: Linear | None
    """Without one, the embedding serves."""

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        shape = batch, capacity, self.config.num_key_value_heads, self.config.head_size
        return [(jnp.zeros(shape, DTYPE), jnp.zeros(shape, DTYPE)) for _ in self.layers]

    def __call__(self, tokens: jax.Array, cache: Cache, start: jax.Array) -> tuple[jax.Array, Cache]:
        x, updated = self.config.embedding_multiplier * self.embedding[tokens].astype(jnp.float32), []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer(self.config, x, layer_cache, start)
            updated.append(layer_cache)
        return norm(self.config, x, self.norm), updated

    def logits(self, hidden: jax.Array) -> jax.Array:
        if self.head is not None:
            return self.head(hidden, jnp.float32) / self.config.logits_scaling
        logits = jnp.einsum("...h,vh->...v", hidden, self.embedding, preferred_element_type=jnp.float32)
        return logits / self.config.logits_scaling


def load(folder: Path, formats: Formats = AS_STORED) -> Decoder:
    config, read = read_config(folder), Reader(folder, formats)

    def layer(index: int) -> Layer:
        prefix, normed = f"model.layers.{index}", "qk" if config.model_type == "qwen3_moe" else ""
        return Layer(
            attention_norm=read.floats(f"{prefix}.input_layernorm.weight"),
            qkv=read.attention(index, "qkv"),
            head_norms=[read.floats(f"{prefix}.self_attn.{initial}_norm.weight") for initial in normed],
            out=read.attention(index, "o"),
            block=read.block(index),
        )

    layers = [layer(index) for index in trange(config.num_hidden_layers, desc="Loading")]
    head = None if config.tie_word_embeddings else read.linear("lm_head")
    return Decoder(config, read.floats("model.embed_tokens.weight"), layers, read.floats("model.norm.weight"), head)
