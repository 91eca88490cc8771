"""Times prefill and decode of gpt-oss-20b, with its experts in MXFP4.

The weights are random, so nothing is downloaded, and experts are chosen more evenly than in the trained model.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from decoding import BURST, next_burst, next_token
from gpt_oss import Config, GptOss, Layer
from stopwatch import random_prompt, random_weight, timer
from transformer import DTYPE
from weights import Linear

import jax_cutlass as jc

CONFIG = Config(
    model_type="gpt_oss",
    vocab_size=201088,
    hidden_size=2880,
    layer_types=("sliding_attention", "full_attention") * 12,
    sliding_window=128,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    max_position_embeddings=131072,
    rope_theta=150000.0,
    factor=32.0,
    original_max_position_embeddings=4096,
    truncate=False,
)
EXPERTS = 32, 4, 2880
"""The number of experts, how many a token takes, and their width."""


@jax.jit(static_argnums=1)
def random_layer(config: Config, experts: tuple[int, int, int], key: jax.Array) -> Layer:
    keys, hidden, heads = iter(jax.random.split(key, 5)), config.hidden_size, config.num_attention_heads
    count, top_k, width = experts

    def linear(*shape: int) -> Linear:
        return Linear(random_weight(next(keys), shape), jnp.zeros(shape[:-1], DTYPE))

    router, first, second = linear(count, hidden), linear(count, 2 * width, hidden), linear(count, hidden, width)
    block = jc.Block(
        norm=jnp.ones(hidden, DTYPE),
        epsilon=config.rms_norm_eps,
        router=jc.Router(router.weight.mT, top_k, logit_bias=router.bias),
        w_in=jc.quantize_fp4(first.weight.mT),
        w_out=jc.quantize_fp4(second.weight.mT),
        bias_in=first.bias,
        bias_out=second.bias,
        activation=jc.SwiGLU(7.0, 1.702, 1.0),
    )
    return Layer(
        attention_norm=jnp.ones(hidden, DTYPE),
        qkv=linear((heads + 2 * config.num_key_value_heads) * config.head_dim, hidden),
        sinks=jnp.zeros(heads, DTYPE),
        out=linear(hidden, heads * config.head_dim),
        block=block,
    )


def random_model(config: Config = CONFIG, experts: tuple[int, int, int] = EXPERTS) -> GptOss:
    keys = jax.random.split(jax.random.key(0), 2 + len(config.layer_types))
    embedding, head = (random_weight(key, (config.vocab_size, config.hidden_size)) for key in keys[:2])
    layers = [random_layer(config, experts, key) for key in keys[2:]]
    return GptOss(config, embedding, layers, jnp.ones(config.hidden_size, DTYPE), Linear(head))


def active_bytes(model: GptOss) -> float:
    """Of the weights that one token needs: its own experts, one row of the embedding, and all the rest."""

    def size(weights: object) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))

    router = model.layers[0].block["router"]
    unused = 1 - router.top_k / router.weight.shape[1]
    experts = [layer.block[name] for layer in model.layers for name in ("w_in", "w_out", "bias_in", "bias_out")]
    return size(model) - unused * size(experts) - size(model.embedding) * (1 - 1 / len(model.embedding))


def main(
    arguments: Sequence[str] | None = None, config: Config = CONFIG, experts: tuple[int, int, int] = EXPERTS
) -> None:
    prompt = random_prompt(__doc__, arguments, config.vocab_size)
    print("Compiling...", flush=True)
    model, length = random_model(config, experts), prompt.shape[1]
    phases = (next_token, prompt, 0, length + BURST), (next_burst, prompt[:, :1], length, length + BURST)
    with ThreadPoolExecutor() as compilers:  # Nothing is timed until both are done.
        prefill, decode = [timer(compilers, model, *phase) for phase in phases]
    print(f"{jax.devices()[0].device_kind:24}{'Prefill, ms':>14}{'Decode, ms':>14}{'Weights a token, GB':>22}")
    print(f"{'jax_cutlass, MXFP4':24}{prefill():14.2f}{decode():14.3f}{active_bytes(model) / 1e9:22.3f}")


if __name__ == "__main__":
    main()
