"""The activations that the kernels fuse."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Activation = str | Callable[[Array], Array]

ELEMENTWISE: dict[str, Callable[[Array], Array]] = {"gelu": jax.nn.gelu, "relu": jax.nn.relu, "silu": jax.nn.silu}
GATED = {"swiglu": "silu", "geglu": "gelu"}
"""For each gated activation, the elementwise one that it applies to the gate half."""


def check_activation(activation: Activation) -> None:
    if not callable(activation) and activation not in (*GATED, *ELEMENTWISE):
        names = ", ".join(f'"{name}"' for name in (*GATED, *ELEMENTWISE))
        raise ValueError(f"activation must be one of {names} or a function, got {activation!r}.")


def activate(name: str, pre: Array) -> Array:
    """`[m, i]` from the pre-activation, which for a gated activation is `[m, 2i]` with the gate half first."""
    if name in ELEMENTWISE:
        return ELEMENTWISE[name](pre)
    gate, up = jnp.split(pre, 2, axis=1)
    return ELEMENTWISE[GATED[name]](gate) * up
