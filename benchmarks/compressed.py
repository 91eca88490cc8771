"""Times compressed weights beside the same weights in bfloat16, by the wall clock.

    python -m benchmarks.compressed [PATTERN]

The weights are Gaussian, and a program's calls take turns on enough of them that L2 serves none. A regular expression
chooses among the cases' names.
"""

import argparse
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from benchmarks import models, timing
from benchmarks.backends.jax import Stream
from benchmarks.case import Experts

BF16 = jnp.bfloat16
TOKENS = 1, 8, 32, 128, 512, 2048, 8192
BURSTS, BURST_SECONDS = 5, 0.01
TOLERANCE = 0.03

_MOE = jax.jit(jc.moe)  # A program's calls then share one trace.


class Case(NamedTuple):
    name: str
    program: Callable[[list[Any], Any], list[jax.Array]]
    """It takes the weights and the `inputs`. Its first result is compared."""
    shapes: list[tuple[int, ...]]
    inputs: Any
    calls: int


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    """Returns normal numbers, which repeat after a prime count."""
    return np.resize(np.random.default_rng(seed).standard_normal(100_003, np.float32).astype(BF16), shape)


def layer(name: str, model: models.Model) -> Case:
    tokens, h, i, e, top_k, _ = model
    calls = 24 if tokens == 1 else 8 if tokens <= 128 else 2
    ids = [Experts(e, h, i, "bf16").moved(models.expert_ids(model), turn) for turn in range(calls)]

    def program(weights: list[Any], inputs: Any) -> list[jax.Array]:
        x, gates, ids = inputs
        return [_MOE(x, weights[0], weights[1], own, gates) for own in ids]

    inputs = normal(tokens, h), np.full((tokens, top_k), 1 / top_k, np.float32), ids
    return Case(f"moe {name} t={tokens}", program, [(e, h, 2 * i), (e, i, h)], inputs, calls)


def dense(m: int, n: int, k: int, copies: int = 6) -> Case:
    def program(weights: list[Any], xs: Any) -> list[jax.Array]:
        return [jc.matmul(x, w) for x in xs for w in weights]

    return Case(f"matmul {m}x{n}x{k}", program, [(k, n)] * copies, [normal(m, k)] * 4, 4 * copies)


def blocks(name: str, model: models.Model, calls: int = 32) -> Case:
    """One token goes through blocks that share their experts, and choose among them by routers of their own."""
    _, h, i, e, top_k, _ = model

    def program(weights: list[Any], inputs: Any) -> list[jax.Array]:
        (gate, up, down), (x, norm, routers), results = weights, inputs, []
        for router in routers:
            results.append(x := jc.moe_block(x, jc.Router(router, top_k), (gate, up), down, norm=norm, residual=x))
        return [results[0], x]

    inputs = normal(1, h), np.ones(h, BF16), [normal(h, e, seed=seed) / BF16(math.sqrt(h)) for seed in range(calls)]
    return Case(f"moe_block {name} t=1", program, [(e, h, i), (e, h, i), (e, i, h)], inputs, calls)


def cases() -> Iterator[Case]:
    for name, model in models.MODELS.items():
        yield from (layer(name, model._replace(tokens=tokens)) for tokens in TOKENS)
    yield dense(8, 12288, 4096)
    yield blocks("qwen3-30b-a3b", models.MODELS["qwen3-30b-a3b"])


@functools.partial(jax.jit, static_argnums=0)
def drawn(shape: tuple[int, ...], seed: int) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape) / math.sqrt(shape[-2])).astype(BF16)


def compiled(case: Case, weights: list[Any]) -> jax.stages.Compiled:
    program = jax.jit(lambda weights, _, inputs: case.program(weights, inputs))
    return program.lower(weights, [None], case.inputs).compile()


def measure(case: Case) -> str:
    plain = [drawn(shape, seed) for seed, shape in enumerate(case.shapes)]
    times, results, inputs = [], [], jax.device_put(case.inputs)
    for weights in plain, list(map(jc.compress, plain)):
        stream = Stream(compiled(case, weights), weights, [None], inputs)
        repeats = timing.repeats_per_burst(stream, BURST_SECONDS)
        times.append(timing.wall_time(stream, repeats, BURSTS, BURST_SECONDS) / case.calls)
        results.append(np.float32(stream.outputs[0]))
    errors = np.linalg.norm(results[1] - results[0], axis=-1) / np.linalg.norm(results[0], axis=-1)
    if not errors.max() <= TOLERANCE:
        raise SystemExit(f"{case.name} is wrong: a row's relative error is {errors.max():.3g}")
    return f"{case.name}: {times[0]:.1f} us in bfloat16, {times[1]:.1f} compressed, ratio {times[0] / times[1]:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile)
    pattern = parser.parse_args().pattern
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for case in cases():
        if pattern.search(case.name):
            print(measure(case), flush=True)


if __name__ == "__main__":
    main()
