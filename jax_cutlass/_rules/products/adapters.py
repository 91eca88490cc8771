"""The products of a layer's adapters, on work rows that are sorted by expert and then by adapter.

A factor is `[adapters, experts, k, r]`, or with `rank_first` `[adapters, experts, r, k]`. `edges` bounds the rows of
each expert's choices: its adapters, and perhaps one more for none.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass import _cuda
from jax_cutlass._core import Op, bind
from jax_cutlass._core.derivative import jvp_through
from jax_cutlass._core.notes import note
from jax_cutlass._core.op import Operands
from jax_cutlass._product import ProductOperands, WeightGradientOperands
from jax_cutlass._rules.products.grouped import GroupedProduct, WeightGradient
from jax_cutlass._rules.products.precision import DotOp


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Fused(DotOp[Operands]):
    """An op that plain products can stand for, on the portable path and in higher derivatives."""

    def unfused(self, operands: Operands) -> Any:
        raise NotImplementedError

    def portable(self, operands: Operands) -> Any:
        return dataclasses.replace(self, implementation="xla").unfused(operands)

    def jvp(self, operands: Operands, tangents: Operands) -> Any:
        return jvp_through(self.unfused, operands, tangents)

    def unsupported(self, operands: Operands) -> str | None:
        return self._unless_multiplied(jnp.bfloat16)

    def _shared(self, out_dtype: Any) -> dict[str, Any]:
        return {"implementation": self.implementation, "precision": self.precision, "out_dtype": out_dtype}


class NarrowOperands(NamedTuple):
    wide: Array
    factor: Array
    edges: Array
    gather: Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowProduct(_Fused[NarrowOperands]):
    """Multiplies each work row by its adapter's factor. A row with no adapter gives 0."""

    name = "narrow_product"

    rank_first: bool

    def results(self, operands: NarrowOperands) -> ShapeDtypeStruct:
        rows = (operands.wide if operands.gather is None else operands.gather).shape[0]
        return ShapeDtypeStruct((rows, operands.factor.shape[-2 if self.rank_first else -1]), self.out_dtype)

    def cuda(self, operands: NarrowOperands) -> Array:
        return _cuda.narrow_product(*operands, rank_first=self.rank_first)

    def unfused(self, operands: NarrowOperands) -> Array:
        wide, factor, edges, gather = operands
        count, experts, *sides = factor.shape
        by_choice = jnp.pad(factor, [(0, (len(edges) - 1) // experts - count), (0, 0), (0, 0), (0, 0)])
        w = by_choice.swapaxes(0, 1).reshape(len(edges) - 1, *sides)
        product = GroupedProduct(**self._shared(self.out_dtype), transpose_w=self.rank_first)
        return bind(product, ProductOperands(wide, w, jnp.diff(edges), gather))


class GradientRows(NamedTuple):
    wide: Array
    narrow: Array
    gather: Array | None
    """It applies to `wide` alone."""


class GradientOperands(NamedTuple):
    parts: tuple[GradientRows, GradientRows]
    edges: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class FactorGradients(_Fused[GradientOperands]):
    """Sums the outer products of wide and narrow rows, for an adapter's `a` and, with the rank first, its `b`."""

    name = "factor_gradients"

    likes: tuple[ShapeDtypeStruct | None, ...]
    """The two factors' shapes, with None for one whose gradient nobody uses."""

    def results(self, operands: GradientOperands) -> tuple[Any, ...]:
        return self.likes

    def pruned(self, used: tuple[bool | None, ...]) -> tuple["FactorGradients", Any]:
        likes = tuple(like if is_used else None for like, is_used in zip(self.likes, used, strict=True))
        return dataclasses.replace(self, likes=likes), used

    def cuda(self, operands: GradientOperands) -> tuple[Any, ...]:
        return tuple(_cuda.factor_gradients(*operands, self.likes))

    def unfused(self, operands: GradientOperands) -> tuple[Any, ...]:
        sizes = jnp.diff(operands.edges)

        def gradient(rows: GradientRows, like: Any, transposed: bool) -> Array:
            count, experts, *sides = like.shape
            op = WeightGradient(**self._shared(like.dtype), num_groups=len(sizes), transposed=transposed)
            sums = bind(op, WeightGradientOperands(rows.wide, rows.narrow, sizes, rows.gather))
            return sums.reshape(experts, -1, *sides).swapaxes(0, 1)[:count]

        each = zip(operands.parts, self.likes, (False, True), strict=True)
        return tuple(None if like is None else gradient(rows, like, transposed) for rows, like, transposed in each)


class UpdatedOperands(NamedTuple):
    own: ProductOperands
    rows: Array
    factor: Array
    """`[experts, depth, n]`, with any halves side by side."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdatedProduct(Op[UpdatedOperands]):
    """One of a layer's products, with `rows @ factor[group]` added ahead of its epilogue."""

    name = "updated_product"

    product: Any

    def results(self, operands: UpdatedOperands) -> Any:
        return self.product.results(operands.own)

    def unsupported(self, operands: UpdatedOperands) -> str | None:
        return self.product.unsupported(operands.own)

    def pruned(self, used: Any) -> tuple["UpdatedProduct", Any]:
        product, kept = self.product.pruned(used)
        return dataclasses.replace(self, product=product), kept

    def cuda(self, operands: UpdatedOperands) -> Any:
        fuses = (
            not self.product.activation or self.product.derives or _cuda.fuses_activation(self.product, operands.own.w)
        )
        if plan := fuses and _cuda.plan_with_update(self.product, operands.own):
            return _cuda.multiply_with_update(self.product, operands.own, plan, operands.rows, operands.factor)
        note("the update is a product of its own, and XLA applies any activation")
        return self._apart(self.product, operands)

    def portable(self, operands: UpdatedOperands) -> Any:
        return self._apart(dataclasses.replace(self.product, implementation="xla"), operands)

    def jvp(self, operands: UpdatedOperands, tangents: UpdatedOperands) -> Any:
        return jvp_through(functools.partial(self._apart, self.product), operands, tangents)

    @staticmethod
    def _apart(product: Any, operands: UpdatedOperands) -> Any:
        own, rows, factor = operands
        plain = GroupedProduct(implementation=product.implementation, precision=product.precision, out_dtype=rows.dtype)
        own = own._replace(c=bind(plain, ProductOperands(rows, factor, own.group_sizes)))
        return product.unfused(own) if product.activation else bind(product, own)
