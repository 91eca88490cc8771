"""Times prefill and decode of Granite 3.1 1B-A400M, on this library and on plain JAX.

The weights are random, so nothing is downloaded, and experts are chosen more evenly than in the trained model.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from decoder import Config, Decoder, Layer
from decoding import next_token
from stopwatch import random_prompt, random_weight, timer
from transformer import DTYPE, norm
from weights import Formats, Linear

import jax_cutlass as jc

CONFIG = Config(
    model_type="granitemoe",
    vocab_size=49155,
    hidden_size=1024,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    rope_theta=1.5e6,
    attention_multiplier=1 / 64,
    residual_multiplier=0.22,
    embedding_multiplier=12.0,
    logits_scaling=6.0,
)
EXPERTS = 32, 8, 512
"""The number of experts, how many a token takes, and their width."""


class PlainLinear(Linear):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.weight.T


class PlainLayer(Layer):
    """With few tokens it gathers their experts' weights. With more it runs every expert."""

    def experts(self, config: Config, x: jax.Array) -> jax.Array:
        tokens, router = norm(config, x, self.block["norm"]).reshape(-1, x.shape[-1]), self.block["router"]
        logits, ids = jax.lax.top_k(jnp.dot(tokens, router.weight, preferred_element_type=jnp.float32), router.top_k)
        if ids.size < router.weight.shape[1]:
            rows = self.swiglu(tokens[:, None], lambda a, w: jnp.einsum("tjk,tjkn->tjn", a, w[ids]))
        else:
            rows = self.many_rows(tokens, ids)
        return (jax.nn.softmax(logits)[..., None] * rows).sum(1).reshape(x.shape)

    def many_rows(self, tokens: jax.Array, ids: jax.Array) -> jax.Array:
        return self.swiglu(tokens, jnp.matmul)[ids, jnp.arange(len(ids))[:, None]]

    def swiglu(self, x: jax.Array, product: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        gate, up = jnp.split(product(x, self.block["w_in"]), 2, axis=-1)
        return product(jax.nn.silu(gate) * up, self.block["w_out"])


class RaggedLayer(PlainLayer):
    """With more tokens it uses `lax.ragged_dot`."""

    def many_rows(self, tokens: jax.Array, ids: jax.Array) -> jax.Array:
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(self.block["w_out"]))
        rows = self.swiglu(tokens[order // ids.shape[1]], lambda a, w: jax.lax.ragged_dot(a, w, sizes))
        return rows[jnp.argsort(order).reshape(ids.shape)]


def in_plain_jax(model: Decoder, kind: type[PlainLayer]) -> Decoder:
    layers = [kind(*layer)._replace(qkv=PlainLinear(*layer.qkv), out=PlainLinear(*layer.out)) for layer in model.layers]
    return model._replace(layers=layers)


def versions(model: Decoder) -> Iterator[tuple[str, Decoder]]:
    yield "plain JAX, ragged_dot", in_plain_jax(model, RaggedLayer)
    yield "plain JAX, every expert", in_plain_jax(model, PlainLayer)
    for experts in ("bf16", "fp8", "int4"):
        layers = [layer._replace(block=Formats(experts).of_block(layer.block)) for layer in model.layers]
        yield f"jax_cutlass, {experts}", model._replace(layers=layers)


@jax.jit(static_argnums=1)
def random_layer(config: Config, experts: tuple[int, int, int], key: jax.Array) -> Layer:
    (count, top_k, width), hidden = experts, config.hidden_size
    qkv = hidden + 2 * config.num_key_value_heads * config.head_size
    shapes = (qkv, hidden), (hidden, hidden), (count, hidden), (count, 2 * width, hidden), (count, hidden, width)
    w_qkv, w_o, router, w_in, w_out = map(random_weight, jax.random.split(key, 5), shapes)
    block = {"norm": jnp.ones(hidden, DTYPE), "router": jc.Router(router.mT, top_k), "w_in": w_in.mT, "w_out": w_out.mT}
    return Layer(jnp.ones(hidden, DTYPE), Linear(w_qkv), [], Linear(w_o), block)


def random_model(config: Config, experts: tuple[int, int, int]) -> Decoder:
    first, *keys = jax.random.split(jax.random.key(0), 1 + config.num_hidden_layers)
    embedding = random_weight(first, (config.vocab_size, config.hidden_size))
    layers = [random_layer(config, experts, key) for key in keys]
    return Decoder(config, embedding, layers, jnp.ones(config.hidden_size, DTYPE), None)


def main(
    arguments: Sequence[str] | None = None, config: Config = CONFIG, experts: tuple[int, int, int] = EXPERTS
) -> None:
    prompt = random_prompt(__doc__, arguments, config.vocab_size)
    model, length = random_model(config, experts), prompt.shape[1]
    phases = (next_token, prompt, 0, length + 1), (next_token, prompt[:, :1], length, length + 1)
    print("Compiling...", flush=True)
    with ThreadPoolExecutor() as compilers:  # Nothing is timed until all are done.
        timers = {name: [timer(compilers, each, *phase) for phase in phases] for name, each in versions(model)}
    print(f"{jax.devices()[0].device_kind:24}{'Prefill, ms':>14}{'Decode, ms':>14}")
    for name, (prefill, decode) in timers.items():
        print(f"{name:24}{prefill():14.2f}{decode():14.2f}", flush=True)


if __name__ == "__main__":
    main()
