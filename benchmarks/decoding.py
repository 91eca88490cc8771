"""Times a decoding step's blocks by the wall clock, without a shared expert and with one.

    python -m benchmarks.decoding [--tiny] [--model NAME] [--tokens N ...] [--formats NAME ...]

A jitted program runs 32 of `jc.moe_block` in a row, with the norm and the residual, on eight layers' random weights.
The shared expert is as wide as the others. Its `w_out` is zero, so that both programs choose the same experts.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_cutlass as jc
from benchmarks import models, timing
from benchmarks.contenders.ours_serving import QUANTIZERS

BLOCKS, LAYERS, BURSTS = 32, 8, 5
FORMATS = {"bfloat16": "bf16", "FP8": "fp8", "INT4": "int4-128"}

Layer = dict[str, Any]


def new_layer(model: models.Model, format: str, key: Array) -> Layer:
    keys, h, i = iter(jax.random.split(key, 7)), model.hidden, model.intermediate

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16) * shape[-2] ** -0.5

    def mlp(*leading: int, gain: float = 1) -> tuple[Any, Any]:
        gate, up, down = normal(*leading, h, i), normal(*leading, h, i), gain * normal(*leading, i, h)
        return (QUANTIZERS[format](gate), QUANTIZERS[format](up)), QUANTIZERS[format](down)

    w_in, w_out = mlp(model.experts)
    router = jc.Router(normal(h, model.experts), model.top_k)
    return {"router": router, "w_in": w_in, "w_out": w_out, "shared": mlp(gain=0)}


def without_shared(layers: Sequence[Layer]) -> list[Layer]:
    return [layer | {"shared": None} for layer in layers]


def decode(x: Array, layers: Sequence[Layer]) -> Array:
    block = jax.jit(lambda x, layer: jc.moe_block(x, **layer, norm=jnp.ones(x.shape[1], x.dtype), residual=x))
    return functools.reduce(block, (layers[index % len(layers)] for index in range(BLOCKS)), x)


class _Stream:
    def __init__(self, run: Callable[[], Array]) -> None:
        self.run, self.result = run, run()

    def enqueue(self) -> None:
        self.result = self.run()

    def wait(self) -> None:
        self.result.block_until_ready()


def microseconds(program: Callable[..., Array], x: Array, layers: Sequence[Layer]) -> float:
    """Returns the time of one block."""
    stream: Any = _Stream(lambda: program(x, layers))
    repeats = timing.repeats_per_burst(stream, timing.BURST_SECONDS)
    return timing.wall_time(stream, repeats, BURSTS, timing.BURST_SECONDS) / BLOCKS


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=models.MODELS, default="qwen3-30b-a3b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32], metavar="N")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tiny", action="store_true", help="toy shapes, for a machine with no GPU")
    options = parser.parse_args(argv)
    model = models.TINY_MODELS["tiny"] if options.tiny else models.MODELS[options.model]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Weights | Tokens | Microseconds | With a shared expert |\n| --- | ---: | ---: | ---: |")
    for name in options.formats:
        make = jax.jit(functools.partial(new_layer, model, FORMATS[name]))
        layers = [make(jax.random.key(seed, impl="rbg")) for seed in range(1 if options.tiny else LAYERS)]
        for tokens in options.tokens:
            x = jax.random.normal(jax.random.key(tokens), (tokens, model.hidden), jnp.bfloat16)
            plain, shared = (microseconds(jax.jit(decode), x, each) for each in (without_shared(layers), layers))
            print(f"| {name} | {tokens} | {plain:.1f} | {shared:.1f} |", flush=True)
        del layers


if __name__ == "__main__":
    main()
