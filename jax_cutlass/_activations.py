"""The activations that the kernels fuse. cpp/kernels/activation.cuh has the same functions, under the same names."""

import dataclasses
import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """A clamped `"swiglu"`, which goes wherever that does and is fused alike.

    With `g = min(gate, limit)` and `u = clip(up, -limit, limit)`, it is `g * sigmoid(alpha * g) * (u + up_offset)`.
    gpt-oss has `SwiGLU(7, 1.702, 1)`, and DeepSeek-V4 has `SwiGLU(10)`.

    Args:
        limit: A positive number, or None for no clamp.
        alpha: The slope inside the sigmoid.
        up_offset: Added to the up half, after its clamp.
    """

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "limit" and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"SwiGLU's {name} must be a Python number, got {value!r}: it is fixed while tracing.")
            if not (float(value) > 0 if name == "limit" else math.isfinite(value)):
                wanted = "positive, or None for no clamp" if name == "limit" else "finite"
                raise ValueError(f"SwiGLU's {name} must be {wanted}, got {value!r}.")


def _clamped_silu(gate: Array, up: Array, limit: float, alpha: float, up_offset: float) -> Array:
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + up_offset)


# Each takes the gate half, the up half and its parameters. Without halves, the up half is 1.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "silu": lambda gate, up: jax.nn.silu(gate) * up,
    "gelu": lambda gate, up: jax.nn.gelu(gate) * up,
    "relu": lambda gate, up: jax.nn.relu(gate) * up,
    "relu2": lambda gate, up: jnp.square(jax.nn.relu(gate)) * up,
    "clamped silu": _clamped_silu,
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """It is not callable, since a callable stands for the unfused path."""

    name: str
    """The activation as the caller wrote it."""
    function: str
    gated: bool = False
    parameters: tuple[float, ...] = ()

    @property
    def attributes(self) -> dict[str, str | bool | float]:
        """The same, as a launch's attributes."""
        parameters = {f"parameter{i}": value for i, value in enumerate(self.parameters)}
        return {"function": self.function, "gated": self.gated, **parameters}

    def apply(self, pre: Array) -> Array:
        """Returns `[m, i]` from the pre-activation, which if gated is `[m, 2i]` with the gate half first."""
        gate, up = jnp.split(pre, 2, axis=1) if self.gated else (pre, 1)
        return _FUNCTIONS[self.function](gate, up, *self.parameters)


_NAMED = {
    activation.name: activation
    for activation in (
        Activation("swiglu", "silu", gated=True),
        Activation("geglu", "gelu", gated=True),
        Activation("gelu", "gelu"),
        Activation("relu", "relu"),
        Activation("relu2", "relu2"),
        Activation("silu", "silu"),
    )
}

ActivationLike = str | SwiGLU | Callable[[Array], Array]


def as_activation(activation: ActivationLike) -> Activation | Callable[[Array], Array]:
    """Returns what a caller's `activation` stands for. A function stays as it is."""
    if isinstance(activation, SwiGLU):
        if activation == SwiGLU():
            return _NAMED["swiglu"]
        limit = math.inf if activation.limit is None else activation.limit
        parameters = float(limit), float(activation.alpha), float(activation.up_offset)
        return Activation(repr(activation), "clamped silu", gated=True, parameters=parameters)
    if isinstance(activation, str) and activation in _NAMED:
        return _NAMED[activation]
    if callable(activation) and activation is not SwiGLU:
        return activation
    names = ", ".join(f'"{name}"' for name in _NAMED)
    raise ValueError(f"activation must be one of {names}, a SwiGLU(...) or a function, got {activation!r}.")
