"""Reads compressed-tensors's `int-quantized` layers and ModelOpt's W8A16 ones, which have a byte for each weight."""

import math

import numpy as np

from jax_cutlass._checkpoint.folder.layers import Layer, Unreadable
from jax_cutlass._checkpoint.folder.settings import Settings
from jax_cutlass._checkpoint.schemes import decoders
from jax_cutlass._checkpoint.transfer.sources import Layout, Part, Reader, Shape, Source, count_blocks, floats


class Int8Reader(Reader):
    def __init__(self, layer: Layer) -> None:
        layer.fault = Unreadable
        if len(layer.codes.shape) != 2 or not self.may_read(layer):
            raise layer.foreign()
        self._layer, self._scales, self._zeros = layer, layer.need("_scale"), layer.optional("_zero_point")
        self._fitting = layer.config.fitting(layer.module, _fits, layer.codes.shape, self._scales.shape)
        layer.fitting = self._fitting
        if not self._fitting or not self._scales.is_float:
            raise layer.unreadable(f"has the scales {self._scales.type}, which fit nothing in {layer.config.file.name}")
        if self._zeros:
            layer.claim("_zero_point", self._scales.shape, "integer")

    @staticmethod
    def may_read(layer: Layer) -> bool:
        return bool(layer.config.fitting(layer.module, _is_integer))

    def shape(self) -> Shape:
        return self._layer.codes.shape

    def source(self, dequantize: bool) -> Source:
        layer, (n, k) = self._layer, self.shape()
        if not dequantize:
            raise layer.no_kernel("is int-quantized, with a byte for each weight")
        if self._zeros is None:
            layer.check_symmetric(self._fitting)
        rows, columns = self._scales.shape if len(self._scales.shape) == 2 else (math.prod(self._scales.shape), 1)
        if layer.decide(self._fitting, "reordered"):
            raise layer.unreadable(f"has a byte for each weight and reordered rows, as {layer.config.file.name} says")
        sides = (1, k) if columns == 1 and rows in (1, n) else layer.decide(self._fitting, "block")
        block = None if rows == 1 else sides[0], None if columns == 1 else sides[1]
        layout = Layout.of_blocks(block)
        parts = {"codes": Part(layer.codes), "scales": Part(floats(self._scales.view(shape=(rows, columns))), layout)}
        if self._zeros:
            parts["zero_points"] = Part(self._zeros.read().reshape(rows, columns).astype(np.float32), layout)
        return Source((n, k), decoders.Scaled(block), parts)


def _is_integer(settings: Settings) -> bool:
    return settings.format == "int-quantized"


def _fits(settings: Settings, codes: Shape, scales: Shape) -> bool:
    if settings.block is None:
        return _is_integer(settings) and scales in ((), (1,), (1, 1), (codes[0],), (codes[0], 1))
    return _is_integer(settings) and type(settings.block) is tuple and scales == count_blocks(codes, settings.block)
