"""Reads FP8 layers with a scale for each 128 x 128 block, fused experts included."""

import jax.numpy as jnp
import numpy as np

from jax_cutlass._checkpoint.experts import is_stored_transposed
from jax_cutlass._checkpoint.layers import Layer, Reader
from jax_cutlass._checkpoint.safetensors import Tensor
from jax_cutlass._checkpoint.settings import Settings
from jax_cutlass._formats import Fp8Array, Matrix
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK

_SCALES = ("_scale_inv", "_scale", "scale", "_weight_scale_inv", "_weight_scale")


def open_fp8(layer: Layer) -> Reader:
    values, config = layer.codes, layer.config
    choices = config.fitting(layer.module, _is_fp8)
    if len(values.shape) < 2 or not choices:
        raise layer.foreign()
    roles = [role for role in _SCALES if role in layer.parts]
    if not roles:
        raise layer.unreadable(f"needs {layer.name}{_SCALES[0]} beside it, which is missing")
    scales, copies = layer.need(roles[0]), [layer.parts[role] for role in roles[1:]]
    fitting = config.fitting(layer.module, _fits, values.shape, scales.shape)
    exponents = scales.kind == "U8" and "ue8m0" in (config.quantization.get("scale_fmt"), config.of_model("scale_fmt"))
    zeros = layer.parts.get("_zero_point")
    layer.checked = (*_SCALES, "_zero_point", "_shape")

    def read() -> Matrix:
        if not fitting or not (scales.is_float or exponents):
            config.checked(choices[0].block)
            wanted = f"floating{list(_blocks(values.shape, WEIGHT_BLOCK))}"
            raise layer.unreadable(f"has the scales {scales.name}, {scales.type}, where 128x128 blocks have {wanted}")
        if (block := layer.decide(fitting, "block")) != WEIGHT_BLOCK:
            raise layer.unreadable(f"has blocks of {block}, as {config.file.name} says")
        if zeros is None and layer.decide(fitting, "symmetric") is False:
            raise layer.missing("_zero_point", f", since {config.file.name} says that it is not symmetric")
        if zeros and zeros.read().any():
            raise layer.unreadable(f"has the zero points {zeros.name}")
        factors = _floats(scales, exponents)
        for copy in copies:
            if not np.array_equal(_floats(copy, exponents), factors):
                raise layer.unreadable(f"has two sets of scales that differ, {scales.name} and {copy.name}")
        if layer.decide(fitting, "divides"):
            factors = _reciprocals(scales, factors)
        if is_stored_transposed(layer):
            return Fp8Array.from_parts(values.read(), factors, contract_axis=-2).mT
        return Fp8Array.from_parts(values.read(), factors, contract_axis=-1)

    return read


def _is_fp8(settings: Settings) -> bool:
    return settings.format == "fp8"


def _fits(settings: Settings, values: tuple[int, ...], scales: tuple[int, ...]) -> bool:
    return _is_fp8(settings) and type(settings.block) is tuple and scales == _blocks(values, settings.block)


def _blocks(values: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return *values[:-2], *map(ceil_div, values[-2:], block)


def _floats(scales: Tensor, exponents: bool) -> np.ndarray:
    stored = scales.read()
    return (stored.view(jnp.float8_e8m0fnu) if exponents and scales.kind == "U8" else stored).astype(np.float32)


def _reciprocals(scales: Tensor, divisors: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        factors = 1 / divisors
    if np.isinf(factors).any():
        raise scales.error('holds a 0, but weight_scale_semantics "inverse" says to divide by it')
    return factors
