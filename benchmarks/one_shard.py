"""Times one GPU's part of a sharded layer, collectives aside: `python -m benchmarks.one_shard`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

import jax_cutlass as jc
from benchmarks import timing
from benchmarks.sweep.measure import Stream
from jax_cutlass._activations import as_activation
from jax_cutlass._formats.splitting import Cut, share_of
from jax_cutlass._product import Experts, Tokens
from jax_cutlass._rules.moe.forward import Options
from jax_cutlass._rules.moe.layer import run_experts
from jax_cutlass._rules.sharding.all_gather import AllGather
from jax_cutlass._rules.sharding.fsdp import Rounding

BF16 = jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    floats: Any
    """The shapes of the arguments that are drawn at random."""
    expert_ids: np.ndarray
    calls: int = 1

    def compile(self) -> Any:
        return jax.jit(self.function).lower(self.floats, self.expert_ids).compile()


def choices(tokens: int, odds: np.ndarray, top_k: int = 8) -> np.ndarray:
    """Draws each token's distinct experts."""
    scores = np.random.default_rng(0).gumbel(size=(tokens, len(odds))) + np.log(odds)
    return np.argpartition(-scores, top_k - 1)[:, :top_k].astype(np.int32)


def gathered_cases(
    shards: int = 32, tokens: int = 4096, h: int = 7168, i: int = 2048, factor: float = 1.25
) -> Iterator[Case]:
    """Yields DeepSeek-V3's layer, forward and backward, on the first of the shards of an all-gather."""
    held, options = 256 // shards, Options(as_activation("swiglu"), None, False, None, None)
    sizes = {"held": held, "capacity": int(2 * factor * tokens * 8), "parts": 1}
    exchange = AllGather(token_axes=(), expert_axes=(), **sizes, rounding=Rounding(BF16, None, None), in_fp8=False)

    def whole(ids: Any, x: Any, w_in: Any, w_out: Any, gates: Any) -> Any:
        return jc.moe(x, w_in, w_out, ids, gates)

    def compact(ids: Any, x: Any, w_in: Any, w_out: Any, gates: Any) -> Any:
        layer = functools.partial(run_experts, options)
        return exchange.in_buffers(layer, Tokens(x, ids, gates), Experts(w_in, w_out, None, None))

    def case(name: str, layer: Callable[..., Any], ids: np.ndarray) -> Case:
        def step(floats: Any, ids: Any) -> Any:
            y, pull = jax.vjp(functools.partial(layer, ids), *floats[1:])
            return y, pull(floats[0])

        shapes = (len(ids), h), (len(ids), h), (held, h, 2 * i), (held, i, h)
        return Case(name, step, (*(ShapeDtypeStruct(s, BF16) for s in shapes), ShapeDtypeStruct(ids.shape, "f4")), ids)

    even, hot = (choices(shards * tokens, np.where(np.arange(256) < held, odds, 1)) for odds in (1, 3.5))
    yield case("its own rows alone", whole, choices(tokens, np.ones(held)))
    yield case("buffers for every gathered slot", whole, even)
    yield case("all_gather", compact, even)
    yield case(f"all_gather, at {(hot < held).sum() / tokens / 8:.1f} shares", compact, hot)


def split_cases(tokens: int, calls: int, e: int = 128, h: int = 2048) -> Iterator[Case]:
    """Yields Qwen3-30B-A3B-FP8's layer on a tensor shard. The narrower one starts inside a block."""

    def layers(floats: Any, ids: Any) -> Any:
        x, gates, *weights = floats
        for gate, up, down in weights * (calls // len(weights)):
            x = x + jc.moe(x, (gate, up), down, ids, gates)
        return x

    def weight(width: int, *shape: int) -> Any:
        w = jc.quantize_fp8(jnp.zeros((e, *shape), BF16))
        return w if width == 256 else share_of(w, Cut(-2 if shape[0] == h else -1, 4, width, None), jnp.int32(64))

    for width in 256, 192:
        one = [jax.eval_shape(functools.partial(weight, width, *shape)) for shape in ((h, 256), (h, 256), (256, h))]
        floats = ShapeDtypeStruct((tokens, h), BF16), ShapeDtypeStruct((tokens, 8), "f4"), *[one] * 4
        yield Case(f"FP8 shard {width} wide, {tokens} tokens", layers, floats, choices(tokens, np.ones(e)), calls)


def cases() -> list[Case]:
    return [*gathered_cases(), *split_cases(32, 32), *split_cases(4096, 4)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def drawn(shape: tuple[int, ...], dtype: Any, seed: int) -> jax.Array:
    if dtype == jnp.int32:  # This is where a shard starts in its first block.
        return jnp.full(shape, 64, dtype)
    return (0.02 * jax.random.normal(jax.random.key(seed, impl="rbg"), shape, BF16)).astype(dtype)


def milliseconds(case: Case, compiled: Any) -> tuple[float, float]:
    """Returns the wall clock of a step, in short bursts and at the card's power limit."""
    leaves, tree = jax.tree.flatten(case.floats)
    floats = tree.unflatten([drawn(leaf.shape, leaf.dtype, seed) for seed, leaf in enumerate(leaves)])
    stream: Any = Stream(functools.partial(compiled, floats), jnp.asarray(case.expert_ids))
    short = timing.wall_time(stream, timing.repeats_per_burst(stream, timing.BURST_SECONDS), 5, timing.BURST_SECONDS)
    return short / case.calls / 1e3, timing.sustained_time(stream, 1) / case.calls / 1e3


if __name__ == "__main__":
    for each in cases():
        print("{}: {:.4g} ms, and {:.4g} sustained".format(each.name, *milliseconds(each, each.compile())), flush=True)
