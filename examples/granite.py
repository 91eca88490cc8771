"""IBM's Granite mixture-of-experts language models, on `jc.flax` layers. `generate.py` runs them."""

from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from flax import nnx
from tqdm import trange
from transformer import DTYPE, read_settings, rotate

import jax_cutlass as jc

CHAT = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"

# Keys and values of one layer, each [batch, capacity, key-value heads, head size].
LayerCache = tuple[jax.Array, jax.Array]


def read_config(folder: Path) -> SimpleNamespace:
    supported = {"model_type": "granitemoe", "hidden_act": "silu", "attention_bias": False, "rope_type": "default"}
    supported |= {"tie_word_embeddings": True, "quantization_config": None}
    config = SimpleNamespace(**read_settings(folder, supported))
    config.head_size = config.hidden_size // config.num_attention_heads
    return config


def rotation(positions: jax.Array, head_size: int, theta: float) -> tuple[jax.Array, jax.Array]:
    half = head_size // 2
    angles = positions.astype(jnp.float32)[:, None, None] * theta ** -(jnp.arange(half, dtype=jnp.float32) / half)
    return jnp.cos(angles), jnp.sin(angles)


def norm(config: SimpleNamespace, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, dtype=DTYPE, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: SimpleNamespace, rngs: nnx.Rngs) -> None:
        hidden, shared = config.hidden_size, config.num_key_value_heads * config.head_size
        self.head_size, self.theta = config.head_size, config.rope_theta
        self.attention_scale, self.residual_scale = config.attention_multiplier, config.residual_multiplier
        self.attention_norm, self.moe_norm = norm(config, rngs), norm(config, rngs)
        self.qkv = jc.flax.Linear(hidden, hidden + 2 * shared, use_bias=False, dtype=DTYPE, rngs=rngs)
        self.out = jc.flax.Linear(hidden, hidden, use_bias=False, dtype=DTYPE, rngs=rngs)
        sizes = config.intermediate_size, config.num_local_experts, config.num_experts_per_tok
        self.moe = jc.flax.MoE(hidden, *sizes, dtype=DTYPE, rngs=rngs)

    def __call__(self, x: jax.Array, cache: LayerCache, start: jax.Array) -> tuple[jax.Array, LayerCache]:
        positions = start + jnp.arange(x.shape[1])
        turn = rotation(positions, self.head_size, self.theta)
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, self.head_size)
        shared = cache[0].shape[2]
        q, k, v = heads[:, :, : -2 * shared], heads[:, :, -2 * shared : -shared], heads[:, :, -shared:]
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], rotate(k, *turn), start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=1)
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        attended = jax.nn.dot_product_attention(
            rotate(q, *turn), keys, values, mask=visible[None, None], scale=self.attention_scale
        )
        # The residual stream is float32, so that 48 sums do not each round it.
        x += self.residual_scale * self.out(attended.reshape(x.shape)).astype(jnp.float32)
        x += self.residual_scale * self.moe(self.moe_norm(x)).astype(jnp.float32)
        return x, (keys, values)


class Granite(nnx.Module):
    def __init__(self, config: SimpleNamespace, rngs: nnx.Rngs) -> None:
        self.embedding_scale, self.logits_divisor = config.embedding_multiplier, config.logits_scaling
        self.cache_heads = config.num_key_value_heads, config.head_size
        self.embed = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = norm(config, rngs)

    def empty_cache(self, batch: int, capacity: int) -> list[LayerCache]:
        shape = batch, capacity, *self.cache_heads
        return [(jnp.zeros(shape, DTYPE), jnp.zeros(shape, DTYPE)) for _ in self.blocks]

    def __call__(
        self, tokens: jax.Array, cache: list[LayerCache], start: jax.Array
    ) -> tuple[jax.Array, list[LayerCache]]:
        """The last hidden states of `tokens`, [batch, count], which stand from position `start` on."""
        x = self.embedding_scale * self.embed.embedding[...][tokens].astype(jnp.float32)
        updated = []
        for block, layer_cache in zip(self.blocks, cache, strict=True):
            x, layer_cache = block(x, layer_cache, start)
            updated.append(layer_cache)
        return self.norm(x), updated

    def logits(self, hidden: jax.Array) -> jax.Array:
        embedding = self.embed.embedding[...]
        return jnp.einsum("...h,vh->...v", hidden, embedding, preferred_element_type=jnp.float32) / self.logits_divisor


def load(folder: Path, weights: str = "bf16") -> Granite:
    """The model in a Hugging Face folder. With "fp8" or "int4", its attention and expert weights are quantized."""
    config, checkpoint = read_config(folder), jc.load_checkpoint(folder)

    def read(name: str) -> jax.Array:
        return checkpoint[f"model.{name}.weight"].astype(DTYPE)

    model = nnx.eval_shape(lambda: Granite(config, nnx.Rngs(0)))
    model.embed.embedding, model.norm.scale = nnx.Param(read("embed_tokens")), nnx.Param(read("norm"))
    for index in trange(len(model.blocks), desc="Loading"):
        block, layer = model.blocks[index], f"layers.{index}"
        block.attention_norm.scale = nnx.Param(read(f"{layer}.input_layernorm"))
        block.moe_norm.scale = nnx.Param(read(f"{layer}.post_attention_layernorm"))
        gate, up = jnp.split(read(f"{layer}.block_sparse_moe.input_linear"), 2, axis=1)
        for linear, weight in [
            (block.qkv, jnp.concatenate([read(f"{layer}.self_attn.{name}_proj") for name in "qkv"])),
            (block.out, read(f"{layer}.self_attn.o_proj")),
            (block.moe.router, read(f"{layer}.block_sparse_moe.router.layer")),
            (block.moe.gate, gate),
            (block.moe.up, up),
            (block.moe.down, read(f"{layer}.block_sparse_moe.output_linear")),
        ]:
            linear.kernel = nnx.Param(weight.mT)
        if weights != "bf16":  # A block at a time, so that the whole model is never held in 16 bits.
            model.blocks[index] = jc.flax.quantize_model(block, weights)
    return model
