"""Dense products of mixed sizes. Their derivatives are such products too, with one factor transposed."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass import _cuda
from jax_cutlass._core import bind
from jax_cutlass._rules.products.float16 import is_rescaled, linear_pullback, narrowed
from jax_cutlass._rules.products.precision import DENSE, DotOp


class MultiOperands(NamedTuple):
    """Equally long tuples of matrices, which all share a dtype."""

    xs: Any
    ws: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiProduct(DotOp[MultiOperands]):
    """`x @ w` for each pair. At most one of the two is stored transposed."""

    name = "multi_product"

    transpose_x: bool = False
    transpose_w: bool = False

    def results(self, operands: MultiOperands) -> tuple[ShapeDtypeStruct, ...]:
        return tuple(
            ShapeDtypeStruct((x.shape[self.transpose_x], w.shape[not self.transpose_w]), self.out_dtype)
            for x, w in zip(*operands, strict=True)
        )

    def unsupported(self, operands: MultiOperands) -> str | None:
        return self._unless_multiplied(operands.xs[0].dtype)

    def prefers_xla(self, operands: MultiOperands) -> str | None:
        return DENSE if _cuda.this_gpu().outruns_mma_sync else None

    def is_dense(self, operands: MultiOperands) -> bool:
        return True

    def cuda(self, operands: MultiOperands) -> tuple[Array, ...]:
        transposes = {"transpose_x": self.transpose_x, "transpose_w": self.transpose_w}
        xs, ws = (tuple(a.astype(self._element(a.dtype)) for a in arrays) for arrays in operands)
        return _cuda.multi_product(xs, ws, self.results(operands), **transposes)

    def portable(self, operands: MultiOperands) -> tuple[Array, ...]:
        subscripts = f"{'km' if self.transpose_x else 'mk'},{'nk' if self.transpose_w else 'kn'}->mn"
        return tuple(
            self._dot(subscripts, x, w, final=True).astype(self.out_dtype) for x, w in zip(*operands, strict=True)
        )

    def jvp(self, operands: MultiOperands, tangents: MultiOperands) -> tuple[Array, ...]:
        """Returns one launch for the perturbed `xs`, and one for the perturbed `ws`."""
        sums: dict[int, Array] = {}
        for xs, ws in ((tangents.xs, operands.ws), (operands.xs, tangents.ws)):
            pairs = {i: pair for i, pair in enumerate(zip(xs, ws, strict=True)) if all(a is not None for a in pair)}
            terms = bind(self, MultiOperands(*zip(*pairs.values(), strict=True))) if pairs else ()
            sums |= {i: sums[i] + term if i in sums else term for i, term in zip(pairs, terms, strict=True)}
        return tuple(
            sums[i] if i in sums else jnp.zeros_like(x, result.dtype, result.shape)
            for i, (x, result) in enumerate(zip(operands.xs, self.results(operands), strict=True))
        )

    def transpose(self, operands: MultiOperands, cotangents: tuple[Array, ...]) -> MultiOperands:
        rescaled = is_rescaled(cotangents[0].dtype, operands.xs[0].dtype)
        return linear_pullback(self, operands, cotangents) if rescaled else self.pull_back(operands, cotangents)

    def pull_back(self, operands: MultiOperands, cotangents: tuple[Array, ...]) -> MultiOperands:
        xs, ws = operands
        dtype = xs[0].dtype
        dys, units = zip(*(narrowed(cotangent, dtype) for cotangent in cotangents), strict=True)

        def product(left: Any, right: Any, *, transpose_x: bool = False, transpose_w: bool = False) -> Any:
            op = dataclasses.replace(self, out_dtype=dtype, transpose_x=transpose_x, transpose_w=transpose_w)
            if units[0] is None:
                return bind(op, MultiOperands(left, right))
            unscaled = bind(dataclasses.replace(op, out_dtype=units[0].dtype), MultiOperands(left, right))
            return tuple((unit * each).astype(dtype) for unit, each in zip(units, unscaled, strict=True))

        if isinstance(xs[0], ShapeDtypeStruct):
            factors = (ws, dys) if self.transpose_x else (dys, ws)
            return MultiOperands(product(*factors, transpose_w=not self.transpose_w), None)
        factors = (dys, xs) if self.transpose_w else (xs, dys)
        return MultiOperands(None, product(*factors, transpose_x=not self.transpose_x))
