"""Adapters for Flax initialisers, which may return their array in a box that carries sharding names."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx
from jax.typing import DTypeLike

Initializer = Callable[..., Any]

DEFAULT_KERNEL_INIT: Initializer = jax.nn.initializers.lecun_normal()
DEFAULT_BIAS_INIT: Initializer = jax.nn.initializers.zeros

# An MoE's initialisers are annotated like `up.kernel`. These index that annotation.
EXPERTS, FEATURES, HIDDEN = range(3)


def per_matrix(init: Initializer) -> Initializer:
    """Draws each [k, n] matrix of a stack on its own, so that the group axis is no fan-in."""

    def initialize(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        boxed = None

        def draw(key: jax.Array) -> jax.Array:
            nonlocal boxed
            # A leading 1 gives the right fans both to plain initialisers and to those made with batch_axis=0.
            boxed = init(key, (1, *shape[-2:]), dtype)
            return _array_of(boxed)

        matrices = jax.vmap(draw)(jax.random.split(key, math.prod(shape[:-2])))
        return _with_array(boxed, matrices.reshape(shape))

    return initialize


def with_axes(init: Initializer, axes: tuple[int | None, ...], argument: str) -> Initializer:
    """Rearranges an (experts, features, hidden_features) annotation for a parameter that has these `axes`."""

    def rearrange(names: Any) -> tuple[Any, ...]:
        if not isinstance(names, tuple | list | jax.sharding.PartitionSpec) or len(names) != 3:
            raise ValueError(
                f"MoE's {argument} is annotated with {names}, but it needs three axis names (or None), for "
                "(num_experts, features, hidden_features). Each parameter takes the names of the axes that it has."
            )
        return tuple(None if axis is None else names[axis] for axis in axes)

    def initialize(*args: Any) -> Any:
        boxed = init(*args)
        if isinstance(boxed, linen.Partitioned):
            return boxed.replace(names=rearrange(boxed.names))
        if isinstance(boxed, nnx.VariableMetadata) and (names := boxed.metadata.get("out_sharding")):
            return dataclasses.replace(boxed, metadata={**boxed.metadata, "out_sharding": rearrange(names)})
        return boxed

    return initialize


def _array_of(boxed: Any) -> jax.Array:
    if isinstance(boxed, linen.Partitioned):
        return boxed.value
    return boxed.raw_value if isinstance(boxed, nnx.VariableMetadata) else boxed


def _with_array(boxed: Any, array: jax.Array) -> Any:
    if isinstance(boxed, linen.Partitioned):
        return boxed.replace_boxed(array)
    return dataclasses.replace(boxed, raw_value=array) if isinstance(boxed, nnx.VariableMetadata) else array
