"""Reads and writes FP8 layers, fused experts included, with scales by block, by channel or for the whole tensor."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._checkpoint.folder.layers import Layer
from jax_cutlass._checkpoint.folder.safetensors import Tensor
from jax_cutlass._checkpoint.folder.settings import Settings, method_of
from jax_cutlass._checkpoint.models import deepseek, gpt_oss
from jax_cutlass._checkpoint.models.experts import is_stored_transposed
from jax_cutlass._checkpoint.models.shared_blocks import check_own_blocks
from jax_cutlass._checkpoint.schemes import decoders
from jax_cutlass._checkpoint.schemes.writing import Scheme, Written, by_matrix, check_k_last
from jax_cutlass._checkpoint.transfer.sources import Layout, Part, Reader, Shape, Source, count_blocks, per_channel
from jax_cutlass._formats.fp8 import BLOCK, CHANNEL_BLOCK, WEIGHT_BLOCK, Fp8Array

SCALES = ("_scale_inv", "_scale", "scale", "_weight_scale_inv", "_weight_scale")


class Fp8Reader(Reader):
    def __init__(self, layer: Layer) -> None:
        self._layer, self._choices = layer, layer.config.fitting(layer.module, _is_fp8)
        if len(layer.codes.shape) < 2 or not self._choices:
            raise layer.foreign()
        roles = [role for role in SCALES if role in layer.parts]
        if not roles:
            raise layer.unreadable(f"needs {layer.name}{SCALES[0]} beside it, which is missing")
        self._scales, self._copies = layer.need(roles[0]), [layer.parts[role] for role in roles[1:]]
        layer.checked = (*SCALES, "_zero_point", "_shape")
        layer.fitting = self._choices

    def shape(self) -> Shape:
        *leading, rows, columns = self._layer.codes.shape
        return (*leading, columns, rows) if is_stored_transposed(self._layer) else (*leading, rows, columns)

    def source(self, dequantize: bool) -> Source:
        layer, codes, transposed = self._layer, self._layer.codes, is_stored_transposed(self._layer)
        if "_shape" in layer.parts and layer.parts["_shape"].read().tolist() != list(codes.shape):
            raise layer.unreadable(f"is {codes.type}, and {layer.parts['_shape'].name} disagrees")
        block: Any = CHANNEL_BLOCK
        if fitting := layer.config.fitting(layer.module, _fits, codes.shape, self._scales.shape):
            stored = layer.decide(fitting, "block")
            check_own_blocks(layer, self._scales.name, stored[0])
            factors = self._factors(fitting).reshape(count_blocks(codes.shape, stored))
            block, factors = (stored[::-1], factors.mT) if transposed else (stored, factors)
        else:
            factors = self._by_channel(transposed)
        parts = {"codes": Part(codes, Layout(transposed=transposed)), "scales": Part(factors, Layout.of_blocks(block))}
        if dequantize:
            return Source(self.shape(), decoders.Scaled(block), parts)
        if codes.kind != "F8_E4M3":
            raise layer.no_kernel(f"is {codes.type}")
        if block not in (WEIGHT_BLOCK, CHANNEL_BLOCK):
            raise layer.no_kernel(f"has blocks of {block}, as {layer.config.file.name} says")
        return Source(self.shape(), decoders.Fp8(block), parts)

    def _by_channel(self, transposed: bool) -> np.ndarray:
        """Gives the scales as `[..., n, 1]`, where they are not those of blocks."""
        layer, scales, (*leading, n, _) = self._layer, self._scales, self.shape()
        fitting = [settings for settings in self._choices if settings.block is None]
        shapes = [(*leading, n), (*leading, 1, n) if transposed else (*leading, n, 1), (*leading, 1, 1), (*leading,)]
        if (
            method_of(layer.config.quantization) == "fbgemm_fp8"
        ):  # Its scales for down_proj do not follow the stored axes.
            shapes.append((*leading, n, 1))
        if fitting and has_halves(layer, n):
            shapes += [(*leading, 2), (*leading, 2, 1)]
        if scales.shape not in shapes and math.prod(scales.shape) != 1:
            raise self._misfit()
        return per_channel(self._factors(fitting or self._choices), tuple(leading), n)

    def _factors(self, fitting: list[Settings]) -> np.ndarray:
        layer, scales, zeros = self._layer, self._scales, self._layer.parts.get("_zero_point")
        if zeros is None:
            layer.check_symmetric(fitting)
        elif zeros.read().any():
            raise layer.unreadable(f"has the zero points {zeros.name}")
        exponents = scales.kind == "U8" and (
            deepseek.has_exponent_scales(layer.config) or layer.decide(fitting, "exponents")
        )
        if not (scales.is_float or exponents):
            raise self._misfit()
        factors = _floats(scales, exponents)
        for copy in self._copies:
            if not np.array_equal(_floats(copy, exponents), factors):
                raise layer.unreadable(f"has two sets of scales that differ, {scales.name} and {copy.name}")
        if layer.decide(fitting, "divides"):
            return reciprocals(scales, factors, 'weight_scale_semantics "inverse"')
        return factors

    def _misfit(self) -> ValueError:
        layer, scales = self._layer, self._scales
        wanted = "a float for each channel, or one for the tensor"
        if block := layer.config.checked(self._choices[0].block):
            wanted = f"floating{list(count_blocks(layer.codes.shape, block))}, for {block[0]}x{block[1]} blocks"
        return layer.unreadable(
            f"has the scales {scales.name}, {scales.type}, where {layer.config.file.name} asks for {wanted}"
        )


def write_fp8(name: str, array: Fp8Array, interleaves: bool) -> Written:
    if array.block == CHANNEL_BLOCK:
        check_k_last(name, array)
    elif array.block != WEIGHT_BLOCK:
        raise ValueError(f"{name} has block={array.block}, which is for activations: dequantize it.")
    elif interleaves:
        raise ValueError(
            f"{name} is in FP8 blocks, which cannot hold gpt-oss's alternating gate and up channels: quantize it with "
            "block=(1, None), or dequantize it."
        )
    parts = by_matrix(_repacked, array)
    if interleaves:
        parts = {role: gpt_oss.interleaved(part, -2) for role, part in parts.items()}
    return Scheme("fp8", block=(BLOCK, BLOCK) if array.block == WEIGHT_BLOCK else None), parts


@jax.jit
def _repacked(array: Fp8Array) -> dict[str, jax.Array]:
    return dict(zip(("", "_scale"), array.to_parts(), strict=True))


def has_halves(layer: Layer, n: int) -> bool:
    """Says whether a layer is a gate half and then an up half, each of which may have a scale of its own."""
    return layer.name.endswith("gate_up_proj") and n % 2 == 0 and not gpt_oss.is_interleaved(layer.config, layer.name)


def reciprocals(scales: Tensor, divisors: np.ndarray, who: str) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        factors = 1 / divisors
    if np.isinf(factors).any():
        raise scales.error(f"holds a 0, but {who} says to divide by it")
    return np.asarray(factors)


def _is_fp8(settings: Settings) -> bool:
    return settings.format == "fp8"


def _fits(settings: Settings, codes: Shape, scales: Shape) -> bool:
    if not _is_fp8(settings) or type(settings.block) is not tuple:
        return False
    *leading, rows, columns = blocks = count_blocks(codes, settings.block)
    return scales in (blocks, (*leading, rows, 1, columns, 1))  # The second is ModelOpt's.


def _floats(scales: Tensor, exponents: bool) -> np.ndarray:
    stored = scales.read()
    return (stored.view(jnp.float8_e8m0fnu) if exponents and scales.kind == "U8" else stored).astype(np.float32)
