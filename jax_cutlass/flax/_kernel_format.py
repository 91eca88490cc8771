"""Notices when a loaded state changes the format of an NNX layer's kernel.

`nnx.update` and `nnx.merge` accept any value for any variable. So a layer remembers what it was assigned in a static
attribute, which is no part of its state or of a checkpoint, and compares when it is called.
"""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from jax_cutlass._formats import Quantized


class QuantizedWeight(nnx.Variable):
    """Holds a quantized array. It is no `nnx.Param`, so gradients and optimisers leave it out.

    A sharding annotation names the logical axes. `nnx.eval_shape` and `nnx.get_partition_spec` apply it to each leaf.
    """

    def __init__(self, value: Any, **metadata: Any) -> None:
        eager_sharding = metadata.pop("eager_sharding", None)
        super().__init__(value, eager_sharding=False, **metadata)  # Flax would give every leaf the logical axes.
        self.set_metadata(eager_sharding=nnx.using_eager_sharding() if eager_sharding is None else eager_sharding)

    @property
    def sharding(self) -> Any:
        """The sharding of each leaf, or None if one is abstract and has none."""
        leaves, structure = jax.tree.flatten(self.get_raw_value())
        shardings = [leaf.sharding for leaf in leaves]
        return None if None in shardings else jax.tree.unflatten(structure, shardings)

    @property
    def dtype(self) -> Any:
        """The dtype that `dequantize` gives by default. `nnx.eval_shape` asks every variable for one."""
        return getattr(self.get_raw_value(), "dtype", jnp.dtype(jnp.float32))

    def set_value(self, value: Any, **options: Any) -> None:
        """Under a mesh, `nnx.eval_shape` sets one abstract float array, whose sharding is passed on to the leaves."""
        held = self.get_raw_value()
        if isinstance(held, Quantized) and isinstance(value, jax.ShapeDtypeStruct) and value.sharding is not None:
            value = jax.tree.map(
                lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
                held,
                held.partition_spec(value.sharding),
            )
        super().set_value(value, **options)

    def replace(self, *value: Any, **metadata: Any) -> Any:  # type: ignore[override]
        """`nnx.get_partition_spec` puts in a spec for the logical axes, which becomes one for each leaf."""
        held = self.get_raw_value()
        if isinstance(held, Quantized) and value and isinstance(value[0], PartitionSpec) and any(value[0]):
            value = (held.partition_spec(value[0]),)
        return super().replace(*value, **metadata)


@dataclasses.dataclass(frozen=True)
class KernelFormat:
    array_type: type[Quantized]
    # Layers that differ only in their paths must still stack, and share a compiled function.
    path: str = dataclasses.field(default="", compare=False)


def format_of(kernel: Any, path: tuple[Any, ...] = ()) -> KernelFormat | None:
    value = kernel.get_raw_value() if isinstance(kernel, nnx.Variable) else kernel
    return KernelFormat(type(value), "/".join(map(str, path))) if isinstance(value, Quantized) else None


def check_format(layer: Any) -> None:
    assigned, held = layer._kernel_format, format_of(layer.kernel)
    if assigned == held:
        return
    path = f" {assigned.path!r}" if assigned and assigned.path else ""
    name = f"The {type(layer).__name__} layer{path} from {layer.in_features} to {layer.out_features} features"
    if assigned:
        found = f"an {held.array_type.__name__}" if held else "not quantized"
        raise TypeError(
            f"{name} was quantized to an {assigned.array_type.__name__}, but the kernel since loaded into it is "
            f"{found}. Load a state into a model that is quantized in the same way, and a float one before "
            "quantize_model. To change the format on purpose, assign a new variable to the layer's kernel."
        )
    if held and isinstance(layer.kernel, nnx.Param):
        # Only a warning, because swapping a state's weights is a way to quantize a model for inference.
        warnings.warn(
            f"{name} was made with a float kernel, but an {held.array_type.__name__} has since been loaded into that "
            "nnx.Param: it runs quantized, and cannot be trained. Pass the model through quantize_model to keep it "
            "so, or load the array's .dequantize() to train it.",
            stacklevel=2,
        )
