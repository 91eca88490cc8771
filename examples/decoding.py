"""Greedy decoding with a KV cache, for any of the example models."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from transformer import Cache, Model

MAX_SCORES = 2**23  # Of one attention head. A prompt is read in pieces, or its scores could fill the device.
BURST = 16  # Tokens that the device makes before the host looks at them.


@functools.partial(jax.jit, donate_argnames="cache")
def next_token(model: Model, tokens: jax.Array, cache: Cache, start: jax.Array) -> tuple[jax.Array, Cache]:
    """The likeliest token, [batch, 1], to follow `tokens`, which stand from position `start` on."""
    hidden, cache = model(tokens, cache, start)
    return model.logits(hidden[:, -1:]).argmax(-1), cache


@functools.partial(jax.jit, donate_argnames="cache")
def next_burst(model: Model, token: jax.Array, cache: Cache, start: jax.Array) -> tuple[jax.Array, Cache]:
    """The `BURST` tokens to follow `token`. A loop that could end early would make the host wait at every step."""

    def step(index: jax.Array, state: tuple[jax.Array, jax.Array, Cache]) -> tuple[jax.Array, jax.Array, Cache]:
        token, made, cache = state
        token, cache = next_token(model, token, cache, start + index)
        return token, jnp.where(jnp.arange(BURST) == index, token, made), cache

    return jax.lax.fori_loop(0, BURST, step, (token, token.repeat(BURST, axis=1), cache))[1:]


def generate(model: Model, prompt: Sequence[int], count: int, stop: int | Sequence[int]) -> Iterator[int]:
    """Up to `count` tokens, each the likeliest, until a `stop` token."""
    capacity = len(prompt) + count + BURST  # The last burst runs on to its end.
    cache, piece = model.empty_cache(1, capacity), MAX_SCORES // capacity
    for start in range(0, len(prompt), piece):
        tokens, cache = next_token(model, np.int32([prompt[start : start + piece]]), cache, start)
    pending = tokens.tolist()[0]
    for step in range(count):
        if (token := pending.pop(0)) in np.atleast_1d(stop):
            return
        yield token
        if not pending and step + 1 < count:
            tokens, cache = next_burst(model, np.int32([[token]]), cache, len(prompt) + step)
            pending = tokens.tolist()[0]
