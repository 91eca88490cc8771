"""What the example language models have in common."""

import json
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp

DTYPE = jnp.bfloat16

# Each layer's keys and values, in a form of the model's own.
Cache = list[Any]


class Model(Protocol):
    """A pytree of weights."""

    def empty_cache(self, batch: int, capacity: int) -> Cache: ...

    def __call__(self, tokens: jax.Array, cache: Cache, start: jax.Array) -> tuple[jax.Array, Cache]:
        """The last hidden states of `tokens`, [batch, count], which stand from position `start` on."""

    def logits(self, hidden: jax.Array) -> jax.Array: ...


def read_settings(folder: Path, supported: dict[str, Any]) -> dict[str, Any]:
    """A folder's config, with its rotary embedding's settings and `quant_method`. It must agree with `supported`."""
    settings = json.loads((folder / "config.json").read_text("utf-8-sig"))
    settings |= settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    settings["quant_method"] = (settings.get("quantization_config") or {}).get("quant_method")
    for name, value in supported.items():
        if (found := settings.get(name, value)) != value:
            raise ValueError(f"{folder / 'config.json'} has {name}={found!r}: use a model with {value!r}.")
    return settings


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotary position embedding. Each element of a head's first half turns with its twin in the second."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
