"""Converts the linear layers of an NNX model to quantized kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax

from jax_cutlass import compress, dot_general, quantize_fp4, quantize_fp8, quantize_int4
from jax_cutlass.flax._kernel_format import QuantizedWeight, format_of
from jax_cutlass.flax._layers import RouterLayer
from jax_cutlass.flax._nnx import ConvertedLinear, GroupedLinear, Linear

Model = TypeVar("Model", bound=nnx.Module)

_QUANTIZERS: dict[str, Callable[..., Any]] = {
    "int4": quantize_int4,
    "fp8": quantize_fp8,
    "fp4": quantize_fp4,
    "mxfp4": quantize_fp4,
    "nvfp4": functools.partial(quantize_fp4, format="nvfp4"),
    "compressed": compress,
}
_FOR_FLOATS = "ref", "hijax", "on_get_value", "on_set_value", "on_create_value"


def quantize_model(model: Model, format: str, *, where: nnx.filterlib.Filter = None, **options: Any) -> Model:
    """A copy of an NNX model whose linear layers have quantized kernels.

    Args:
        model: Its `Linear` and `GroupedLinear` layers are converted, those inside `MoE` too, and so are Flax's own
            `nnx.Linear` layers, which become this library's and keep their settings. One with a custom `dot_general` or
            `promote_dtype` is left alone. A kernel that is quantized already keeps its format.
        format: "int4", "fp8", "mxfp4", "nvfp4" or "compressed". "fp4" is "mxfp4", as in `quantize_fp4`. "compressed"
            changes no result, so it takes kernels in bfloat16, or those that their layer's `dtype` rounds to that.
        where: An NNX filter, which is given each such layer and its path. By default, all but those named `router`
            and the `shared_gate` of an `MoE`.
        **options: For `quantize_int4` or `quantize_fp8`, such as `group_size` or `block`.
    """
    if format not in _QUANTIZERS:
        raise ValueError(f'format must be "int4", "fp8", "mxfp4", "nvfp4" or "compressed", got {format!r}.')
    quantize = functools.partial(_QUANTIZERS[format], **options)

    def convert(path: Any, layer: Any) -> None:
        kernel = layer.kernel
        if format_of(kernel) is None:
            floats = _in_bfloat16(path, layer) if format == "compressed" else kernel[...]
            layer.kernel = QuantizedWeight(quantize(floats), **_annotations(kernel))
        elif not isinstance(kernel, QuantizedWeight):
            layer.kernel = QuantizedWeight(kernel.get_value(), **_annotations(kernel))
        layer._kernel_format = format_of(layer.kernel, path)

    return map_linear_layers(convert, model, where)


def map_linear_layers(change: Callable[[Any, Any], None], model: Model, where: nnx.filterlib.Filter) -> Model:
    """Returns a copy of `model` in which each chosen layer is this library's, and has had `change(path, layer)`."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}.")
    chosen = _is_no_router if where is None else nnx.filterlib.to_predicate(where)

    def visit(path: Any, node: Any) -> Any:
        if not (_only_multiplies(node) or isinstance(node, Linear | GroupedLinear)) or not chosen(path, node):
            return node
        layer: Any = node
        if type(node) is nnx.Linear:
            layer = _as_ours(node)
            layer.kernel = node.kernel
        change(path, layer)
        return layer

    return nnx.recursive_map(visit, nnx.clone(model))


def _in_bfloat16(path: Any, layer: Any) -> Any:
    kernel = layer.kernel[...]
    if jnp.bfloat16 not in (kernel.dtype, layer.dtype and jnp.dtype(layer.dtype)):
        raise TypeError(
            f"the layer {'/'.join(map(str, path))!r} multiplies a {kernel.dtype} kernel, and only bfloat16 can be "
            "compressed exactly. Give it dtype=jnp.bfloat16 or param_dtype=jnp.bfloat16, or leave it out with where."
        )
    return kernel.astype(jnp.bfloat16)


def _is_no_router(path: Any, layer: Any) -> bool:
    return path[-1:] != ("router",) and not isinstance(layer, RouterLayer)


def _annotations(kernel: Any) -> dict[str, Any]:
    """A kernel's metadata, without what is about the float array: its hooks, and whether it is held in a `jax.Ref`."""
    metadata = kernel.get_metadata() if isinstance(kernel, nnx.Variable) else {}
    return {name: value for name, value in metadata.items() if name not in _FOR_FLOATS}


def _only_multiplies(node: Any) -> bool:
    """Whether `node` is Flax's own layer. A subclass, or a function of the user's, may do more than multiply."""
    if type(node) is not nnx.Linear or node.promote_dtype is not promote_dtype:
        return False
    function, options = _dot_of(node)
    return function in (lax.dot_general, dot_general) and set(options) <= {"implementation"}


def _dot_of(layer: nnx.Linear) -> tuple[Any, dict[str, Any]]:
    dot = layer.dot_general
    return (dot.func, dot.keywords) if isinstance(dot, functools.partial) else (dot, {})


def _as_ours(layer: nnx.Linear) -> Linear:
    sizes = layer.in_features, layer.out_features
    kind = Linear if layer.precision is None and layer.preferred_element_type is None else ConvertedLinear
    ours = nnx.eval_shape(lambda: kind(*sizes, rngs=nnx.Rngs(0), **_dot_of(layer)[1]))
    for name, value in vars(layer).items():  # They include the bias, and whatever the model has added to the layer.
        if name not in ("kernel", "dot_general", "promote_dtype") and not name.startswith("_pytree__"):
            setattr(ours, name, value)
    return ours
