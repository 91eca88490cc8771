"""Times prefill and decode of Granite 3.1 1B-A400M, on `jc.flax` layers and on plain JAX.

The weights are random, so nothing is downloaded, and experts are chosen more evenly than in the trained model.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from decoding import next_token
from flax import nnx
from granite import Granite
from stopwatch import random_prompt, timer
from transformer import DTYPE

import jax_cutlass as jc

CONFIG = SimpleNamespace(
    vocab_size=49155,
    hidden_size=1024,
    intermediate_size=512,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_size=64,
    num_local_experts=32,
    num_experts_per_tok=8,
    rope_theta=1.5e6,
    rms_norm_eps=1e-6,
    attention_multiplier=1 / 64,
    residual_multiplier=0.22,
    embedding_multiplier=12.0,
    logits_scaling=6.0,
)


class PlainLinear(nnx.Module):
    def __init__(self, layer: Any) -> None:
        self.kernel = layer.kernel

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.kernel[...]


class PlainMoE(nnx.Module):
    """With few tokens it gathers their experts' weights. With more it uses `lax.ragged_dot`, or else every expert."""

    def __init__(self, layer: Any, ragged: bool) -> None:
        self.router, self.gate, self.up, self.down = (
            p.kernel for p in (layer.router, layer.gate, layer.up, layer.down)
        )
        self.top_k, self.ragged = layer.top_k, ragged

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens, experts = x.reshape(-1, x.shape[-1]), self.router.shape[1]
        logits, ids = jax.lax.top_k(tokens.astype(jnp.float32) @ self.router[...].astype(jnp.float32), self.top_k)
        gates = jax.nn.softmax(logits)
        if ids.size < experts:
            rows = self._swiglu(tokens[:, None], lambda a, w: jnp.einsum("tjk,tjkn->tjn", a, w[ids]))
        elif self.ragged:
            order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=experts)
            rows = self._swiglu(tokens[order // self.top_k], lambda a, w: jax.lax.ragged_dot(a, w, sizes))
            rows = rows[jnp.argsort(order).reshape(ids.shape)]
        else:
            rows = self._swiglu(tokens, jnp.matmul)[ids, jnp.arange(len(ids))[:, None]]
        return (gates[..., None] * rows.astype(gates.dtype)).sum(1).astype(x.dtype).reshape(x.shape)

    def _swiglu(self, x: jax.Array, product: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        return product(jax.nn.silu(product(x, self.gate[...])) * product(x, self.up[...]), self.down[...])


def in_plain_jax(model: Granite, ragged: bool) -> Granite:
    plain = nnx.clone(model)
    for block in plain.blocks:
        block.qkv, block.out, block.moe = PlainLinear(block.qkv), PlainLinear(block.out), PlainMoE(block.moe, ragged)
    return plain


def versions(model: Granite) -> Iterator[tuple[str, Granite]]:
    yield "plain JAX, ragged_dot", in_plain_jax(model, ragged=True)
    yield "plain JAX, every expert", in_plain_jax(model, ragged=False)
    yield "jax_cutlass, bf16", model
    for weights in ("fp8", "int4"):
        yield f"jax_cutlass, {weights}", jc.flax.quantize_model(model, weights)


def main(arguments: Sequence[str] | None = None, config: SimpleNamespace = CONFIG) -> None:
    prompt = random_prompt(__doc__, arguments, config.vocab_size)
    model, length = jax.tree.map(lambda weight: weight.astype(DTYPE), Granite(config, nnx.Rngs(0))), prompt.shape[1]
    phases = (next_token, prompt, 0, length + 1), (next_token, prompt[:, :1], length, length + 1)
    print("Compiling...", flush=True)
    with ThreadPoolExecutor() as compilers:  # Nothing is timed until all are done.
        timers = {name: [timer(compilers, each, *phase) for phase in phases] for name, each in versions(model)}
    print(f"{jax.devices()[0].device_kind:24}{'Prefill, ms':>14}{'Decode, ms':>14}")
    for name, (prefill, decode) in timers.items():
        print(f"{name:24}{prefill():14.2f}{decode():14.2f}", flush=True)


if __name__ == "__main__":
    main()
