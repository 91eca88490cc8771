"""`quantize_model`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from flax import nnx

from jax_cutlass import quantize_fp4, quantize_fp8, quantize_int4
from jax_cutlass.flax._kernel_format import QuantizedWeight, format_of
from jax_cutlass.flax._nnx import GroupedLinear, Linear

Model = TypeVar("Model", bound=nnx.Module)

_QUANTIZERS: dict[str, Callable[..., Any]] = {
    "int4": quantize_int4,
    "fp8": quantize_fp8,
    "fp4": quantize_fp4,
    "mxfp4": quantize_fp4,
    "nvfp4": functools.partial(quantize_fp4, format="nvfp4"),
}


def quantize_model(model: Model, format: str, *, where: nnx.filterlib.Filter = None, **options: Any) -> Model:
    """A copy of an NNX model whose linear layers have quantized kernels.

    Args:
        model: Its `Linear` and `GroupedLinear` layers are converted, those inside `MoE` too, and so are Flax's own
            `nnx.Linear` layers, which become this library's. A kernel that is quantized already keeps its format.
        format: "int4", "fp8", "mxfp4" or "nvfp4". "fp4" is "mxfp4", as in `quantize_fp4`.
        where: An NNX filter, which is given each such layer and its path. By default, all but those named `router`.
        **options: For `quantize_int4` or `quantize_fp8`, such as `group_size` or `block`.
    """
    if format not in _QUANTIZERS:
        raise ValueError(f'format must be "int4", "fp8", "mxfp4" or "nvfp4", got {format!r}.')
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}.")
    quantize = functools.partial(_QUANTIZERS[format], **options)
    chosen = _is_no_router if where is None else nnx.filterlib.to_predicate(where)

    def convert(path: Any, node: Any) -> Any:
        # A subclass of Flax's layer may do more than multiply.
        if not (type(node) is nnx.Linear or isinstance(node, Linear | GroupedLinear)) or not chosen(path, node):
            return node
        layer: Any = _as_ours(node) if type(node) is nnx.Linear else node
        if format_of(node.kernel) is None:
            layer.kernel = QuantizedWeight(quantize(node.kernel[...]))
        elif not isinstance(node.kernel, QuantizedWeight):
            layer.kernel = QuantizedWeight(node.kernel.get_value())
        layer._kernel_format = format_of(layer.kernel, path)
        return layer

    return nnx.recursive_map(convert, nnx.clone(model))


def _is_no_router(path: Any, layer: Any) -> bool:
    return path[-1:] != ("router",)


def _as_ours(layer: nnx.Linear) -> Linear:
    sizes, options = (layer.in_features, layer.out_features), {"dtype": layer.dtype, "param_dtype": layer.param_dtype}
    ours = nnx.eval_shape(lambda: Linear(*sizes, use_bias=layer.use_bias, rngs=nnx.Rngs(0), **options))  # type: ignore[arg-type]
    ours.bias = layer.bias
    return ours
