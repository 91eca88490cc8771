"""What the example language models have in common."""

import dataclasses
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
    """A folder's config, with its rotary embedding's settings. It must agree with `supported`."""
    settings = json.loads((folder / "config.json").read_text("utf-8-sig"))
    settings |= settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    settings.setdefault("rope_type", settings.get("type", "default"))  # Older folders spell it so.
    for name, value in supported.items():
        if (found := settings.get(name, value)) != value:
            raise ValueError(f"{folder / 'config.json'} has {name}={found!r}: use a model with {value!r}.")
    return settings


def as_config(kind: Any, settings: dict[str, Any], folder: Path) -> Any:
    """Fills the fields of the dataclass `kind` from the settings that have their names."""
    values = {}
    for field in dataclasses.fields(kind):
        if (value := settings.get(field.name)) is not None:
            values[field.name] = tuple(value) if isinstance(value, list) else value
        elif field.default is dataclasses.MISSING:
            raise ValueError(f"{folder / 'config.json'} has no {field.name}: use a folder in Transformers' format.")
    return kind(**values)


def norm(config: Any, x: jax.Array, scale: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    # With the constants inside the sum, XLA makes one kernel of a single row's norm, and otherwise two.
    mean_square = ((x * x + config.rms_norm_eps) / x.shape[-1]).sum(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square) * scale).astype(DTYPE)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotary position embedding. Each element of a head's first half turns with its twin in the second."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
