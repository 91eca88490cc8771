"""Keeps an `MoE`'s experts in place on an `Auto` mesh, where only its annotations say how they lie."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import Array

from jax_cutlass._activations import as_activation
from jax_cutlass._api.moe import moe
from jax_cutlass._core.sharding import MeshAxes, mesh_axes, mesh_of, partition_spec
from jax_cutlass._formats import LowRank, Quantized, leaf_specs
from jax_cutlass._rules.sharding.auto_axes import count_shards, free_auto_axes, padded


class Annotation(NamedTuple):
    """The mesh axes that split each dimension of the experts."""

    experts: MeshAxes
    features: MeshAxes
    hidden: MeshAxes


def annotation_of(layer: Any, x: Array) -> Annotation | None:
    """Returns None unless the mesh is all `Auto`, and the layer's annotation splits the experts over it."""
    mesh = mesh_of(jax.typeof(x))
    if mesh.empty or not mesh.are_all_axes_auto or jax.export.is_symbolic_dim(math.prod(x.shape)):
        return None
    names, free = _names(layer.up)[-3:], free_auto_axes(mesh)
    axes = [tuple(axis for axis in mesh_axes(name) if axis in free and mesh.shape[axis] > 1) for name in names]
    if len(axes) < 3 or not any(axes):
        return None
    lengths = layer.num_experts, layer.features, layer.hidden_features
    return Annotation._make(() if n % count_shards(mesh, own) else own for n, own in zip(lengths, axes, strict=True))


def _names(layer: Any) -> tuple[Any, ...]:
    if isinstance(layer, nnx.Module):
        kernel = layer.kernel  # type: ignore[attr-defined]
        metadata = kernel.get_metadata() if isinstance(kernel, nnx.Variable) else {}
        names, rules = metadata.get("out_sharding") or (), metadata.get("sharding_rules")
    else:  # Programs often unbox their parameters, but the initialiser still knows.
        boxed = jax.eval_shape(lambda: layer.kernel_init(jax.random.key(0), (1, 1, 1), jnp.float32))
        names, rules = boxed.names if isinstance(boxed, linen.Partitioned) else (), getattr(boxed, "rules", None)
    rules = (*(rules or ()), *linen.get_logical_axis_rules())
    aliases, mapped = dict(rules), linen.logical_to_mesh_axes([n if n in dict(rules) else None for n in names], rules)
    return tuple(axes if name in aliases else name for name, axes in zip(names, mapped or (), strict=True))


def moe_in_place(annotation: Annotation | None, **arguments: Any) -> Array:
    """Returns `moe`, run as on an explicit mesh. The tokens are split over every axis but those of `hidden`."""
    if annotation is None:
        return moe(**arguments)
    x, (experts, features, hidden) = arguments["x"], annotation
    mesh, shape = mesh_of(jax.typeof(x)), x.shape
    # A function needs whole rows, so its weights are gathered along `hidden`, as they are along `features`.
    inner = () if callable(as_activation(arguments["activation"])) else hidden
    token_axes = tuple(axis for axis in free_auto_axes(mesh) if axis not in inner)
    missing = -math.prod(shape[:-1]) % count_shards(mesh, token_axes)
    arrays, specs = {}, {}
    for name, fill in ("x", 0), ("expert_ids", -1), ("gates", 0):
        array = arguments.pop(name)
        arrays[name] = padded(array.reshape(math.prod(shape[:-1]), array.shape[-1]), 0, missing, fill)
        specs[name] = partition_spec(token_axes, ())
    layouts = {"w_in": (features, hidden), "w_out": (hidden, features), "bias_in": (hidden,), "bias_out": (features,)}
    with jax.sharding.use_abstract_mesh(mesh):
        for name, axes in layouts.items():
            arrays[name] = arguments.pop(name)
            specs[name] = jax.tree.map(lambda w, axes=axes: _spec(w, experts, axes), arrays[name], is_leaf=_is_whole)
        run = jax.sharding.explicit_axes(lambda arrays: moe(**arrays, **arguments), in_sharding=(specs,))
        y = run(arrays)
    return y[: len(y) - missing].reshape(shape)


def _is_whole(w: Any) -> bool:
    return isinstance(w, Quantized | LowRank)


def _spec(w: Any, experts: MeshAxes, axes: tuple[MeshAxes, ...]) -> Any:
    """A shared expert is on every shard, and a dimension that does not divide is gathered."""
    mesh = jax.sharding.get_abstract_mesh()
    leading = [()] * (w.ndim - len(axes) - 1)
    dimensions = zip(w.shape, (*leading, experts, *axes), strict=True)
    axes = tuple(() if length % count_shards(mesh, own) else own for length, own in dimensions)
    try:
        return leaf_specs(w, partition_spec(*axes))
    except ValueError:  # A shard would end inside a block.
        return leaf_specs(w, partition_spec(*axes[:-2]))
