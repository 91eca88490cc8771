"""Humming's dense layer, and what its two expert layers share."""

import contextlib
import functools
import json

import torch
from humming.forward import may_process_input
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from benchmarks.case import Holding, Layout
from benchmarks.contenders.torch_experts import spread

WEIGHTS = {
    "fp8": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "int4-32": {"dtype": "int4", "group_size": 32},
    "int4-128": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}
SWIGLU = {"activation_type": "binary_split", "activation_impl": "b * __fdividef(a, 1.f + __expf(-a))"}


def _layer(format, w, experts=None, activations="bf16"):
    """A layer of `[..., k, n]` weights, and its tensors before they were repacked."""
    k, n = w.shape[-2:]
    inputs = {"dtype": "float8e4m3", "group_size": 128} if format == "fp8" else {}
    inputs = {"dtype": "float8e4m3"} if activations == "fp8" else inputs
    count = experts.count if experts else None
    layer = HummingLayer(n, k, dict(WEIGHTS[format]), inputs, num_experts=count, torch_dtype=w.dtype).to(w.device)
    schema = layer.weight_schema
    tensors = schema.quant_tensor(w.mT.contiguous(), schema, w.dtype, allow_negative_scale="fp4" not in format)
    for name, tensor in tensors.items():
        own = (spread(experts, tensor) if experts else tensor).reshape(getattr(layer, name).shape)
        setattr(layer, name, torch.nn.Parameter(own, requires_grad=False))
    return layer, tensors


def _tuning(layer, rows, kind):
    return get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=kind)


def options(layer, rows, kind):
    """The kernel that Humming's heuristics pick for this many rows. Left alone, it compiles those for any number."""
    configs = {"compute_config": {"gemm_type": kind}, "tuning_config": _tuning(layer, rows, kind)}
    return {name: json.dumps(config) for name, config in configs.items()} | {"valid_shape_m": rows}


def tile_rows(layer, rows, kind):
    return _tuning(layer, rows, kind)["block_shape"][0]


def _convert(experts, **samples):
    layers, values = [], {}
    for name, w in samples.items():
        layer, tensors = _layer(experts.format, w, experts, experts.activations)
        values[name] = layer.weight_schema.dequant_tensors(tensors).to(w.dtype).mT
        layer.transform()
        layers.append(layer)
    del tensors
    torch.cuda.empty_cache()  # Quantizing took gigabytes, and other workers are doing the same.
    for layer in layers:
        ahead = json.dumps([(0, 2**30, _tuning(layer, rows, "indexed")) for rows in experts.row_counts])
        with contextlib.suppress(Exception):  # Compiled side by side. One that fails does so again, in its own case.
            HummingKernel.prepare_kernels(layer.humming_config.to_str(), json.dumps({"gemm_type": "indexed"}), ahead)
    return layers, values


holding = Holding(_convert)


def product(layer, x, preparation, **arguments):
    x, group_scales, token_scales = may_process_input(layer.humming_config, x, **preparation)
    return layer(x, input_scale=token_scales if group_scales is None else group_scales, **arguments)


def _dense(format, activations="bf16"):
    def arrange(x, w):
        layer, _ = _layer(format, w, activations=activations)
        layer.transform()
        return {"x": x, "layer": functools.partial(layer, **options(layer, len(x), "dense"))}

    return Layout(before=arrange)(lambda x, layer: layer(x))


dense_int4, dense_mxfp4, dense_nvfp4 = map(_dense, ("int4-128", "mxfp4", "nvfp4"))
dense_int4_a8, dense_mxfp4_a8 = (_dense(format, "fp8") for format in ("int4-128", "mxfp4"))
