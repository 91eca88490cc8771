"""OpenAI's gpt-oss language models, on `jc.moe`, with the experts left in MXFP4. `generate.py` runs them."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sink_attention
from tqdm import trange
from transformer import DTYPE, Cache, read_settings, rotate

import jax_cutlass as jc

# The reply opens on its final channel, so that the model answers without first writing out its reasoning.
CHAT = (
    "<|start|>system<|message|>Reasoning: low\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "<|start|>user<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>"
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """Under the names that config.json has."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_types: tuple[str, ...]
    sliding_window: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    num_local_experts: int
    num_experts_per_tok: int
    max_position_embeddings: int
    rope_theta: float
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    rms_norm_eps: float = 1e-5
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702
    eos_token_id: int | tuple[int, ...] = ()

    @property
    def windows(self) -> list[int | None]:
        return [self.sliding_window if kind == "sliding_attention" else None for kind in self.layer_types]


def read_config(folder: Path) -> Config:
    supported = {"model_type": "gpt_oss", "quant_method": "mxfp4", "attention_bias": True, "tie_word_embeddings": False}
    supported |= {"rope_type": "yarn", "attention_factor": None, "mscale": None, "partial_rotary_factor": 1.0}
    settings, values = read_settings(folder, supported), {}
    for field in dataclasses.fields(Config):
        if (value := settings.get(field.name)) is not None:
            values[field.name] = tuple(value) if isinstance(value, list) else value
        elif field.default is dataclasses.MISSING:
            raise ValueError(f"{folder / 'config.json'} has no {field.name}: use a folder in Transformers' format.")
    return Config(**values)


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


def norm(config: Config, x: jax.Array, scale: jax.Array) -> jax.Array:
    # With the constants inside the sum, XLA makes one kernel of a single row's norm, and otherwise two.
    mean_square = ((x * x + config.rms_norm_eps) / x.shape[-1]).sum(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square) * scale).astype(DTYPE)


class Linear(NamedTuple):
    """As PyTorch holds it: `weight` is [..., n, k], float or quantized, and `bias` is [..., n]."""

    weight: Any
    bias: jax.Array | None

    def __call__(self, x: jax.Array, out_dtype: Any = None) -> jax.Array:
        return jc.matmul(x, self.weight, bias=self.bias, transpose_w=True, out_dtype=out_dtype)


class Block(NamedTuple):
    attention_norm: jax.Array
    qkv: Linear
    sinks: jax.Array
    out: Linear
    moe_norm: jax.Array
    router: Linear
    gate_up: Linear
    down: Linear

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
        # The residual stream is float32. Its sums join the next norm's kernel.
        x += self.out(jnp.moveaxis(attended, 3, 1).reshape(batch, count, -1))
        return x + self.experts(config, norm(config, x, self.moe_norm)), cache

    def experts(self, config: Config, x: jax.Array) -> jax.Array:
        gates, expert_ids = jc.choose_experts(self.router(x, jnp.float32), config.num_experts_per_tok)
        return jc.moe(
            x,
            self.gate_up.weight,
            self.down.weight,
            expert_ids,
            gates,
            activation=jc.SwiGLU(config.swiglu_limit, config.swiglu_alpha, up_offset=1),
            bias_in=self.gate_up.bias,
            bias_out=self.down.bias,
            transpose_w=True,
        )


class GptOss(NamedTuple):
    config: Config
    embedding: jax.Array
    blocks: list[Block]
    norm: jax.Array
    head: Linear

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        heads = self.config.num_key_value_heads, self.config.head_dim
        return [sink_attention.empty_cache(batch, *heads, capacity, window) for window in self.config.windows]

    def __call__(self, tokens: jax.Array, cache: Cache, start: jax.Array) -> tuple[jax.Array, Cache]:
        x, updated = self.embedding[tokens].astype(jnp.float32), []
        turn = yarn_rotation(self.config, start + jnp.arange(tokens.shape[1]))
        for block, layer_cache, window in zip(self.blocks, cache, self.config.windows, strict=True):
            x, layer_cache = block(self.config, x, layer_cache, start, turn, window)
            updated.append(layer_cache)
        return norm(self.config, x, self.norm), updated

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.head(hidden, jnp.float32)


def load(folder: Path, weights: str = "bf16") -> GptOss:
    """The model in a Hugging Face folder. With "fp8" or "int4", its attention weights are quantized too."""
    config, checkpoint = read_config(folder), jc.load_checkpoint(folder)
    quantize = {"bf16": None, "fp8": jc.quantize_fp8, "int4": jc.quantize_int4}[weights]

    def read(name: str) -> jax.Array:
        return checkpoint[name].astype(DTYPE)

    def attention(layer: str, parts: str) -> Linear:
        """The projections with these initials, as one."""
        weight, bias = (
            jnp.concatenate([read(f"{layer}.self_attn.{part}_proj.{kind}") for part in parts])
            for kind in ("weight", "bias")
        )
        return Linear(quantize(weight.mT).mT if quantize else weight, bias)

    def experts(name: str) -> Linear:
        return Linear(checkpoint[name], read(f"{name}_bias"))

    def block(layer: str) -> Block:
        return Block(
            attention_norm=read(f"{layer}.input_layernorm.weight"),
            qkv=attention(layer, "qkv"),
            sinks=read(f"{layer}.self_attn.sinks"),
            out=attention(layer, "o"),
            moe_norm=read(f"{layer}.post_attention_layernorm.weight"),
            router=Linear(read(f"{layer}.mlp.router.weight"), read(f"{layer}.mlp.router.bias")),
            gate_up=experts(f"{layer}.mlp.experts.gate_up_proj"),
            down=experts(f"{layer}.mlp.experts.down_proj"),
        )

    blocks = [block(f"model.layers.{index}") for index in trange(len(config.layer_types), desc="Loading")]
    head = Linear(read("lm_head.weight"), None)
    return GptOss(config, read("model.embed_tokens.weight"), blocks, read("model.norm.weight"), head)
