"""Converting between floats and a quantized format, as operations for which `_cuda` registers kernels."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass._core import Op, bind


class ConversionOperands(NamedTuple):
    """Every leaf has the same leading axes."""

    array: Any = None
    w: Any = None
    global_scale: Any = None


@functools.singledispatch
def on_kernels(op: "Conversion", operands: ConversionOperands) -> Any:
    """Returns the results from the CUDA kernels. `_cuda` is built on this package, and so adds the cases itself."""
    raise NotImplementedError(f"{op.name} has no kernel.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversion(Op[ConversionOperands]):
    """One pass over one device's weights, for which both implementations give the same bits."""

    is_worth_saving = False
    exports_portably = True

    batch_invariant: bool = False

    def __call__(self, **given: Any) -> Any:
        operands = ConversionOperands(**given)
        is_portable = self.implementation == "xla" or (self.implementation is None and self.refusal(operands))
        return self.portable(operands) if is_portable else bind(self, operands)

    def results(self, operands: ConversionOperands) -> Any:
        shapes = jax.eval_shape(self.portable, operands)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)

    def cuda(self, operands: ConversionOperands) -> Any:
        is_empty = 0 in (operands.w if operands.array is None else operands.array).shape
        return self.portable(operands) if is_empty else on_kernels(self, operands)

    def unsupported(self, operands: ConversionOperands) -> str | None:
        if operands.array is None or operands.array._has_conversion_kernels:
            return None
        return f"only 4-bit arrays have a kernel, not {type(operands.array).__name__}s: leave implementation out"

    def is_dense(self, operands: ConversionOperands) -> bool:
        return True

    def batch(self, operands: ConversionOperands, mapped: ConversionOperands, size: int) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        pairs = zip(leaves, jax.tree.leaves(mapped), strict=True)
        batched = [leaf if is_mapped else jax.lax.broadcast(leaf, (size,)) for leaf, is_mapped in pairs]
        return bind(self, jax.tree.unflatten(tree, batched))

    def jvp(self, operands: ConversionOperands, tangents: ConversionOperands) -> Any:
        perturbed = dict(jax.tree.leaves_with_path(tangents))
        primals = {path: leaf for path, leaf in jax.tree.leaves_with_path(operands) if path in perturbed}

        def portable(changed: list[Array]) -> Any:
            return self.portable(jax.tree.map_with_path(dict(zip(primals, changed, strict=True)).get, operands))

        return jax.jvp(portable, ([*primals.values()],), ([perturbed[path] for path in primals],))[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dequantize(Conversion):
    name = "dequantize"

    dtype: jnp.dtype

    def portable(self, operands: ConversionOperands) -> Array:
        return operands.array._dequantize_share(self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requantize(Conversion):
    """The leaf of codes for `w`, on the scales of `array`."""

    name = "requantize"

    def portable(self, operands: ConversionOperands) -> Array:
        return operands.array._nearest_codes(operands.array._oriented(operands.w).mT)
