"""Times the steps of `decoding.py` by the wall clock, for `time_granite.py` and `time_gpt_oss.py`."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
from transformer import DTYPE, Cache, Model

ROUNDS, CALLS = 5, 10


def random_prompt(description: str, arguments: Sequence[str] | None, vocabulary: int) -> np.ndarray:
    """[batch, length], as the command line asks."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=1, help="sequences at once; default: %(default)s")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens in each; default: %(default)s")
    options = parser.parse_args(arguments)
    if min(options.batch, options.prompt) < 1:
        parser.error("--batch and --prompt must be at least 1")
    return np.random.default_rng(0).integers(vocabulary, size=(options.batch, options.prompt), dtype=np.int32)


@jax.jit(static_argnums=1)
def random_weight(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[..., n, k], scaled so that a product keeps the size of its input."""
    return jax.random.uniform(key, shape, minval=-1, maxval=1).astype(DTYPE) * shape[-1] ** -0.5


def timer(
    compilers: Executor, model: Model, step: Callable[..., Any], tokens: np.ndarray, start: int, capacity: int
) -> Callable[[], float]:
    """Starts to compile `step`, and returns what measures its median milliseconds for each token that it makes."""
    weights, structure = jax.tree.flatten(
        model
    )  # Flattening the model at each call would take about as long as a step.

    def flat_step(weights: list[jax.Array], cache: Cache, tokens: jax.Array, start: jax.Array) -> Any:
        return step(structure.unflatten(weights), tokens, cache, start)[::-1]

    cache, inputs = model.empty_cache(len(tokens), capacity), jax.device_put((tokens, start))
    compiled = compilers.submit(jax.jit(flat_step, donate_argnums=1).lower(weights, cache, *inputs).compile)

    def one_round() -> float:
        nonlocal cache
        began = time.perf_counter()
        for _ in range(CALLS):
            cache, made = compiled.result()(weights, cache, *inputs)
        made.block_until_ready()
        return (time.perf_counter() - began) / CALLS / made.shape[1] * 1e3

    return lambda: statistics.median([one_round() for _ in range(1 + ROUNDS)][1:])
