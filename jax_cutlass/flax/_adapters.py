"""Adds adapters of low rank to the linear layers of an NNX model, and merges them."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_cutlass._core import arguments as check
from jax_cutlass._formats.low_rank import LowRank
from jax_cutlass.flax._layers import _parameters
from jax_cutlass.flax._nnx import GroupedLinear, Linear
from jax_cutlass.flax._quantize import Model, _annotations, map_linear_layers

_OF_SHARDING = "sharding_rules", "mesh", "eager_sharding"


def add_adapters(
    model: Model, rank: int, *, where: nnx.filterlib.Filter = None, alpha: float | None = None, rngs: nnx.Rngs
) -> Model:
    """A copy of an NNX model whose linear layers multiply by `kernel + alpha / rank * lora_a @ lora_b`.

    Both are float32 `nnx.LoRAParam`s, with the kernel's sharding annotations, and `lora_b` starts at 0.

    Args:
        model: It may be quantized before or afterwards. The layers are those that `quantize_model` converts.
        rank: The adapters' rank.
        where: An NNX filter, which is given each such layer and its path. By default, all but those named `router`.
        alpha: By default `rank`.
        rngs: For `lora_a`, which is drawn from a normal distribution of variance `1 / in_features`.
    """
    if (rank := check.count("rank", rank)) == 0:
        raise ValueError("rank must be at least 1, got 0.")
    if not isinstance(alpha, numbers.Real | None):
        raise TypeError(f"alpha must be a Python number, got {alpha!r}.")
    paths = []

    def draw(shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
        of_a, of_b = shapes
        return [
            jax.random.normal(rngs.params(), of_a, jnp.float32) * max(of_a[-2], 1) ** -0.5,
            jnp.zeros(of_b, jnp.float32),
        ]

    def adapt(path: Any, layer: Any) -> None:
        if hasattr(layer, "lora_a"):
            raise ValueError(
                f"the layer {'/'.join(map(str, path))!r} has an adapter already: merge it, or leave it out."
            )
        attach_adapter(layer, rank, alpha, draw)
        paths.append(path)

    adapted = map_linear_layers(adapt, model, where)
    if not paths:
        raise ValueError("the model has no linear layer that `where` chooses, so there would be nothing to train.")
    return adapted


def attach_adapter(layer: Any, rank: int, alpha: float | None, draw: Callable[[Any], list[jax.Array]]) -> None:
    """Gives a layer `lora_a` and `lora_b`, whose values `draw` makes from their shapes."""
    *leading, k, n = shape = _parameters(layer)[0].shape
    of_a: dict[str, Any] = {}
    of_b: dict[str, Any] = {}
    if names := _annotations(layer.kernel).get("out_sharding"):
        *others, rows, columns = list(names) + [None] * (len(shape) - len(names))
        rules = {key: value for key, value in _annotations(layer.kernel).items() if key in _OF_SHARDING}
        of_a, of_b = (rules | {"out_sharding": (*others, *sides)} for sides in ((rows, None), (None, columns)))
    a, b = draw(((*leading, k, rank), (*leading, rank, n)))
    layer.lora_a, layer.lora_b = nnx.LoRAParam(a, **of_a), nnx.LoRAParam(b, **of_b)
    layer.lora_scale = 1.0 if alpha is None else float(alpha) / rank


def merge_adapters(model: Model, dtype: DTypeLike = jnp.bfloat16) -> Model:
    """A copy of an NNX model in which each adapter has been added to its kernel, which is then floats of `dtype`."""

    def has_adapter(path: Any, layer: Any) -> bool:
        return isinstance(layer, Linear | GroupedLinear) and isinstance(_parameters(layer)[0], LowRank)

    def merge(path: Any, layer: Any) -> None:
        layer.kernel = nnx.Param(_parameters(layer)[0].merge(dtype), **_annotations(layer.kernel))
        del layer.lora_a, layer.lora_b, layer.lora_scale

    return map_linear_layers(merge, model, has_adapter)
