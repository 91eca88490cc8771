"""Reads the weights of the example language models from a folder in any format, and quantizes them if asked to."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from transformer import DTYPE

import jax_cutlass as jc


class Linear(NamedTuple):
    """As PyTorch holds it: `weight` is [n, k], float or quantized, and `bias` is [n]."""

    weight: Any
    bias: jax.Array | None = None

    def __call__(self, x: jax.Array, out_dtype: Any = None) -> jax.Array:
        return jc.matmul(x, self.weight, bias=self.bias, transpose_w=True, out_dtype=out_dtype)


class Formats(NamedTuple):
    """Says what weights that are stored as floats become: "bf16", "compressed", "fp8", "int4" or "mxfp4".

    Quantized ones stay as they are. The experts hold nearly all of a model's bytes, so attention has a format of its
    own and usually stays as it is.
    """

    experts: str = "bf16"
    attention: str = "bf16"
    group_size: int = 32
    activations: str = "bf16"
    """With "fp8", the experts round their inputs too, which against 4-bit weights is W4A8."""

    def of_block(self, block: dict[str, Any]) -> dict[str, Any]:
        block = block | ({"quantize": "fp8"} if self.activations == "fp8" else {})
        return block | {name: self._quantized(block[name], self.experts) for name in ("w_in", "w_out")}

    def of_attention(self, linear: Linear) -> Linear:
        return linear._replace(weight=self._quantized(linear.weight.mT, self.attention).mT)

    def _quantized(self, weight: Any, format: str) -> Any:
        if isinstance(weight, tuple):
            return tuple(self._quantized(half, format) for half in weight)
        if format == "bf16" or not isinstance(weight, jax.Array):
            return weight
        if format == "compressed":
            return jc.compress(weight)
        if format == "mxfp4":
            return jc.quantize_fp4(weight)
        return jc.quantize_fp8(weight) if format == "fp8" else jc.quantize_int4(weight, group_size=self.group_size)


AS_STORED = Formats()


class Reader:
    """Quantizes each weight as it reads it, so that the whole model is never held in 16 bits."""

    def __init__(self, folder: Path, formats: Formats) -> None:
        self.checkpoint, self.formats = jc.load_checkpoint(folder), formats

    def floats(self, name: str) -> jax.Array:
        return self.checkpoint.read(name, dequantize=True).astype(DTYPE)

    def linear(self, *modules: str, use_bias: bool = False) -> Linear:
        """Reads layers that have one input, as one."""
        try:
            weight = jc.concatenate([self.checkpoint[f"{module}.weight"] for module in modules], 0)
        except (TypeError, ValueError):  # Formats that have no kernel, or do not join, run in bfloat16.
            weight = jnp.concatenate([self.floats(f"{module}.weight") for module in modules])
        bias = jnp.concatenate([self.floats(f"{module}.bias") for module in modules]) if use_bias else None
        return Linear(weight.astype(DTYPE) if isinstance(weight, jax.Array) else weight, bias)

    def attention(self, layer: int, initials: str, use_bias: bool = False) -> Linear:
        modules = (f"model.layers.{layer}.self_attn.{initial}_proj" for initial in initials)
        return self.formats.of_attention(self.linear(*modules, use_bias=use_bias))

    def block(self, layer: int) -> dict[str, Any]:
        compress = self.formats.experts == "compressed"
        return self.formats.of_block(self.checkpoint.read_block(layer, dtype=DTYPE, compress=compress))
