"""Times prefill and decode of gpt-oss-20b, with its experts in MXFP4.

The weights are random, so nothing is downloaded, and experts are chosen more evenly than in the trained model.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from decoding import BURST, next_burst, next_token
from gpt_oss import Block, Config, GptOss, Linear
from stopwatch import random_prompt, timer
from transformer import DTYPE

import jax_cutlass as jc

CONFIG = Config(
    vocab_size=201088,
    hidden_size=2880,
    intermediate_size=2880,
    layer_types=("sliding_attention", "full_attention") * 12,
    sliding_window=128,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    num_local_experts=32,
    num_experts_per_tok=4,
    max_position_embeddings=131072,
    rope_theta=150000.0,
    factor=32.0,
    original_max_position_embeddings=4096,
    truncate=False,
)


@jax.jit(static_argnums=1)
def random_weight(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, minval=-1, maxval=1).astype(DTYPE) * shape[-1] ** -0.5


@jax.jit
def random_block(config: Config, key: jax.Array) -> Block:
    keys, hidden, heads = iter(jax.random.split(key, 5)), config.hidden_size, config.num_attention_heads

    def linear(*shape: int) -> Linear:
        return Linear(random_weight(next(keys), shape), jnp.zeros(shape[:-1], DTYPE))

    def experts(n: int, k: int) -> Linear:
        weight, bias = linear(config.num_local_experts, n, k)
        return Linear(jc.quantize_fp4(weight.mT).mT, bias)

    return Block(
        attention_norm=jnp.ones(hidden, DTYPE),
        qkv=linear((heads + 2 * config.num_key_value_heads) * config.head_dim, hidden),
        sinks=jnp.zeros(heads, DTYPE),
        out=linear(hidden, heads * config.head_dim),
        moe_norm=jnp.ones(hidden, DTYPE),
        router=linear(config.num_local_experts, hidden),
        gate_up=experts(2 * config.intermediate_size, hidden),
        down=experts(hidden, config.intermediate_size),
    )


def random_model(config: Config) -> GptOss:
    keys = jax.random.split(jax.random.key(0), 2 + len(config.layer_types))
    embedding, head = (random_weight(key, (config.vocab_size, config.hidden_size)) for key in keys[:2])
    blocks = [random_block(config, key) for key in keys[2:]]
    return GptOss(config, embedding, blocks, jnp.ones(config.hidden_size, DTYPE), Linear(head, None))


def active_bytes(model: GptOss) -> float:
    """Of the weights that one token needs: its own experts, one row of the embedding, and all the rest."""

    def size(weights: object) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))

    unused = 1 - model.config.num_experts_per_tok / model.config.num_local_experts
    experts = [(block.gate_up, block.down) for block in model.blocks]
    return size(model) - unused * size(experts) - size(model.embedding) * (1 - 1 / len(model.embedding))


def main(arguments: Sequence[str] | None = None, config: Config = CONFIG) -> None:
    prompt = random_prompt(__doc__, arguments, config.vocab_size)
    print("Compiling...", flush=True)
    model, length = random_model(config), prompt.shape[1]
    phases = (next_token, prompt, 0, length + BURST), (next_burst, prompt[:, :1], length, length + BURST)
    with ThreadPoolExecutor() as compilers:  # Nothing is timed until both are done.
        prefill, decode = [timer(compilers, model, *phase) for phase in phases]
    print(f"{jax.devices()[0].device_kind:24}{'Prefill, ms':>14}{'Decode, ms':>14}{'Weights a token, GB':>22}")
    print(f"{'jax_cutlass, MXFP4':24}{prefill():14.2f}{decode():14.3f}{active_bytes(model) / 1e9:22.3f}")


if __name__ == "__main__":
    main()
