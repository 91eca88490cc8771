"""The grouped GEMM and its weight gradient. The derivatives of each are made of the two."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import DTypeLike

from jax_cutlass import _cuda
from jax_cutlass._core import bind
from jax_cutlass._core.notes import note
from jax_cutlass._core.op import Operands
from jax_cutlass._core.rows import group_edges, iota, live_rows, sizes_or_equal, take_rows
from jax_cutlass._core.sharding import has_auto_axes
from jax_cutlass._formats import Quantized, halves, is_float, needs_float_copy, unless_kernels_take
from jax_cutlass._formats.fp8 import BLOCK, E4M3, quantize_blocks
from jax_cutlass._formats.recipes import PLAIN_W8A8, TF32, W4A8, W12A16, W16A16
from jax_cutlass._formats.w4a8 import rounded_rows, rounded_weights
from jax_cutlass._product import Product, ProductOperands, WeightGradientOperands
from jax_cutlass._rules.products import batching, portable
from jax_cutlass._rules.products.float16 import is_rescaled, linear_pullback, narrowed, rounded, unwidened
from jax_cutlass._rules.products.portable import accumulator, addend
from jax_cutlass._rules.products.precision import DENSE, DotOp


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GroupedOp(DotOp[Operands]):
    """Holds what the two ops share. A derivative inherits the options declared here."""

    widened: bool = False
    """Whether float32 factors are copies of float16 ones, made so that their gradients are float32."""

    def unsupported(self, operands: Any) -> str | None:
        return self._unless_multiplied(operands[0].dtype, operands[1])

    def _element(self, dtype: DTypeLike) -> jnp.dtype:
        if self.widened:
            return jnp.dtype(jnp.float16)
        # The FP8 kernels take wide floats, so the rest of their derivatives must too.
        if self.quantize and jnp.dtype(dtype).itemsize > 2:
            return jnp.dtype(jnp.bfloat16)
        return super()._element(dtype)

    def _narrow(self, operands: Any) -> Any:
        """Returns `operands` with `widened` factors in float16 again.

        A weight that is to be quantized may be truly float32.
        """
        if not self.widened:
            return operands
        names = [name for name in operands._fields[:2] if not (name == "w" and self.quantize)]
        return operands._replace(**{name: unwidened(getattr(operands, name)) for name in names})

    def _dot(self, subscripts: str, a: Array, b: Array, *, final: bool = False) -> Array:
        # On Auto axes XLA sums a dot between devices in the dtype of its result.
        is_a_part = self.widened and has_auto_axes(jax.sharding.get_abstract_mesh())
        return super()._dot(subscripts, a, b, final=final and not is_a_part)

    def _derive(self, kind: type["_GroupedOp"], **options: Any) -> Any:
        inherited = {field.name: getattr(self, field.name) for field in dataclasses.fields(_GroupedOp)}
        return kind(**inherited | options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedProduct(Product, _GroupedOp[ProductOperands]):
    """A product with no activation."""

    name = "grouped_product"

    may_use_fp8_dot: bool = False
    """Whether it has only two plain FP8 factors, and they may go to XLA's FP8 dot."""

    def results(self, operands: ProductOperands) -> ShapeDtypeStruct:
        rows = operands.m if operands.scatter is None else self.num_rows
        return ShapeDtypeStruct((rows, self.columns(operands.w)), self.out_dtype)

    def unsupported(self, operands: ProductOperands) -> str | None:
        if self._is_fp8(operands):
            return None
        if self.keeps_x and TF32 in self.recipes(operands):  # A copy of FP8 weights in floats is like `x`.
            return self._unless_multiplied(operands.x.dtype, operands.x)
        return super().unsupported(operands) or unless_kernels_take(operands.w, self._element(operands.x.dtype))

    def is_dense(self, operands: ProductOperands) -> bool:
        return operands.group_sizes is None and not self.quantize and not isinstance(halves(operands.w)[0], Quantized)

    def prefers_xla(self, operands: ProductOperands) -> str | None:
        if not self.is_dense(operands):
            return None
        operands = self._narrow(operands)
        gpu, is_rounded = _cuda.this_gpu(), self._is_rounded(operands)
        needs_copies = operands.num_groups == 1 and is_rounded
        operands = jax.eval_shape(self._as_multiplied, operands) if is_rounded else operands
        sizes = _cuda.sizes_of(self, operands, self.recipes(operands)[0], gpu)
        if sizes.recipe == PLAIN_W8A8:
            if not self.may_use_fp8_dot:
                return DENSE if gpu.outruns_mma_sync else None
            needs_copies = not (self.transpose_w and operands.x.dtype == operands.w.dtype == E4M3)
        has_epilogue = bool(jax.tree.leaves((operands.bias, operands.alpha, operands.c))) and not sizes.has_float32_out
        return DENSE if needs_copies or not _cuda.beats_xla(sizes, gpu, has_epilogue) else None

    def _narrow(self, operands: ProductOperands) -> ProductOperands:
        """Also rounds a master weight. It is the op's operand until then, so that its gradient is float32."""
        operands = super()._narrow(operands)
        if self.quantize or not is_float(operands.x):
            return operands
        return operands._replace(w=rounded(operands.w, operands.x.dtype))

    def _is_fp8(self, operands: ProductOperands) -> bool:
        """Whether the FP8 tensor cores may multiply these factors, which they take in any float dtype."""
        return self.recipes(operands)[0].mma == "fp8"

    def cuda(self, operands: ProductOperands) -> Array:
        operands = jax.tree.map(_at_most_32_bits, self._narrow(operands))
        if self._is_rounded(operands):
            operands = self._as_multiplied(operands)
            note(f"on copies rounded to {operands.x.dtype}")
        if self._gains_by_widening(operands):
            note("on a dequantized copy of w, as a dense 16-bit product")
            w, alpha = _cuda.dequantized(operands.w, operands.alpha, operands.x.dtype)
            op = dataclasses.replace(self, transpose_w=self._sums_along_k(operands.w))
            return bind(op, operands._replace(w=w, alpha=alpha))
        return _cuda.multiply(self, operands)

    def _gains_by_widening(self, operands: ProductOperands) -> bool:
        x, w, gpu = operands.x, operands.w, _cuda.this_gpu()
        is_free = self.implementation is None and not (self.batch_invariant or self.quantize)
        if not (is_free and isinstance(w, Quantized) and is_float(x) and x.dtype.itemsize == 2):
            return False
        if not self._sums_along_k(w):  # This is the gradient of x, for which the kernels may need that copy too.
            return operands.group_sizes is None and needs_float_copy(w, self.transpose_w)
        sizes = _cuda.sizes_of(self, operands, self.recipes(operands)[0], gpu)
        return x.dtype == jnp.bfloat16 and _cuda.gains_by_widening(sizes, gpu)  # Float16 would flush small channels.

    def _sums_along_k(self, w: Quantized) -> bool:
        return w.contract_axis == (-1 if self.transpose_w else -2)

    def _is_rounded(self, operands: ProductOperands) -> bool:
        """Whether `precision` has the kernels multiply 16-bit copies of float32 factors."""
        return not self._is_fp8(operands) and self._element(operands.x.dtype) != operands.x.dtype

    def _as_multiplied(self, operands: ProductOperands) -> ProductOperands:
        element = self._element(operands.x.dtype)
        return operands._replace(x=operands.x.astype(element), w=rounded(operands.w, element))

    def _dot_in_fp8(self, x: Array, w: Array) -> Array:
        """Returns XLA's FP8 dot. At the default precision it would never promote its sums, and lose long ones."""
        batch = (0,) * (len(w) != 1)
        x, w = (_split(x, len(w)), w) if batch else (x, w[0])
        # XLA casts the factors to the result's dtype first, and on Auto axes also sums between devices in that.
        rounds_early = jnp.dtype(self.out_dtype).itemsize == 1 or has_auto_axes(jax.sharding.get_abstract_mesh())
        dtype = jnp.float32 if rounds_early else self.out_dtype
        numbers = ((x.ndim - 1,), (w.ndim - 2 + self.transpose_w,)), (batch, batch)
        return lax.dot_general(x, w, numbers, lax.Precision.HIGHEST, dtype).astype(self.out_dtype)

    def portable(self, operands: ProductOperands) -> Array:
        if self.may_use_fp8_dot and operands.group_sizes is None and not self.batch_invariant:
            return self._dot_in_fp8(operands.x, operands.w).reshape(self.results(operands).shape)
        _, _, group_sizes, gather, scatter, row_scale, bias, alpha, c, beta, *_ = operands
        shape, (x, w) = self.results(operands).shape, self._portable_factors(self._narrow(operands))
        as_float = functools.partial(self._as_float, dtype=x.dtype, rounds=self.is_w4a8(operands))
        is_one_dot = group_sizes is None and (operands.num_groups == 1 or not isinstance(halves(w)[0], Quantized))
        if is_one_dot and not self.batch_invariant:
            w = as_float(w)
            subscripts = "gmk,gnk->gmn" if self.transpose_w else "gmk,gkn->gmn"
            final = bias is None and alpha is None and c is None
            if len(w) == 1:  # The very dot that jnp.dot emits, so that XLA tunes it alike.
                out = self._dot(subscripts.replace("g", ""), x, w[0], final=final)[None]
            else:
                out = self._dot(subscripts, _split(x, len(w)), w, final=final)
            out = _scaled(out if bias is None else out + bias[:, None].astype(out.dtype), alpha).reshape(shape)
        else:
            edges, rows = self._edges(operands), take_rows(x, gather)

            def multiply(rows: Array, weight: Any) -> Array:
                return self._dot("mk,nk->mn" if self.transpose_w else "mk,kn->mn", rows, as_float(weight)[0])

            out = portable.multiply_rows(rows, w, bias, edges, n=shape[1], multiply=multiply)
            out = _scaled(out if row_scale is None else out * row_scale[:, None], alpha)
            out = jnp.where(self._live(operands)[:, None], out, 0)
        if scatter is not None:
            out = portable.scatter_rows(out, scatter, shape[0], ordered=self.deterministic and not self.unique_indices)
        if c is not None:
            out += addend(c.astype(out.dtype), beta)
        return out.astype(self.out_dtype)

    def batch(self, operands: ProductOperands, mapped: ProductOperands, size: int) -> Array:
        # Merging mapped biases would mean a copy of their shared weight for each.
        mapped_w = any(jax.tree.leaves(mapped.w))
        if isinstance(operands.w, tuple) or isinstance(operands.x, Quantized) or (mapped.bias and not mapped_w):
            return NotImplemented
        return batching.product(self, operands, mapped, size)

    def jvp(self, operands: ProductOperands, tangents: ProductOperands) -> Array:
        """Returns one term for each perturbed operand, so that each transposed term is one gradient."""
        operands = self._narrow(operands)
        tangents = ProductOperands._make(tangent if jax.tree.leaves(tangent) else None for tangent in tangents)
        if isinstance(operands.w, tuple):
            if tangents.w is not None:
                parts = (jnp.zeros_like(w) if t is None else t for w, t in zip(operands.w, tangents.w, strict=True))
                tangents = self._joined(tangents._replace(w=tuple(parts)))
            if not is_float(operands.w[0]):
                operands = operands._replace(
                    w=tuple(half.dequantize(operands.x.dtype, implementation="xla") for half in operands.w)
                )
        x, w, _, _, _, row_scale, bias, alpha, c, beta, *_ = operands = self._joined(operands)
        bare = operands._replace(bias=None, c=None, beta=None)
        terms = []
        if tangents.x is not None:
            terms.append(bind(self, bare._replace(x=tangents.x)))
        if tangents.w is not None:
            terms.append(bind(self, bare._replace(w=tangents.w)))
        if tangents.bias is not None:  # With k = 0, the product is its bias.
            groups, n = bias.shape
            empty = {"x": jnp.zeros((x.shape[0], 0), self._dtype(x)), "w": jnp.zeros((groups, 0, n), self._dtype(x))}
            # Only `quantize` lets the kernels take the wide floats that an FP8 product does.
            is_wide = self._is_fp8(operands) and self._dtype(x).itemsize > 2
            plain = dataclasses.replace(self, transpose_w=False, quantize="fp8" if is_wide else None)
            terms.append(bind(plain, bare._replace(bias=tangents.bias, **empty)))
        if tangents.row_scale is not None or tangents.alpha is not None:
            scales = [] if tangents.row_scale is None else [_scaled(tangents.row_scale, alpha)]
            if tangents.alpha is not None:
                scale = jnp.ones(operands.m, alpha.dtype) if row_scale is None else row_scale
                scales.append(tangents.alpha * jnp.where(self._live(operands), scale, 0))
            sizes = sizes_or_equal(operands.group_sizes, w.shape[0], operands.m)
            terms.append(bind(self, bare._replace(group_sizes=sizes, row_scale=_sum(scales), bias=bias, alpha=None)))
        if tangents.c is not None:
            terms.append(_scaled(tangents.c.astype(accumulator(self._dtype(x))), beta).astype(self.out_dtype))
        if tangents.beta is not None:
            terms.append((tangents.beta * c.astype(beta.dtype)).astype(self.out_dtype))
        return _sum(terms)

    def transpose(self, operands: ProductOperands, cotangents: Array) -> ProductOperands:
        dtype = self._dtype(operands.x)
        rescaled = is_rescaled(cotangents.dtype, dtype)
        if operands.row_scale is not None and any(isinstance(a, ShapeDtypeStruct) for a in (operands.w, operands.bias)):
            rescaled |= is_rescaled(operands.row_scale.dtype, dtype)
        return linear_pullback(self, operands, cotangents) if rescaled else self.pull_back(operands, cotangents)

    def pull_back(self, operands: ProductOperands, cotangents: Array) -> ProductOperands:
        x, w, bias, row_scale = operands.x, operands.w, operands.bias, operands.row_scale
        operands = self._narrow(operands)
        (dy, unit), none = narrowed(cotangents, self._dtype(x)), ProductOperands(None, None, None)
        operands = operands._replace(alpha=_times(operands.alpha, unit))
        # A cotangent has no scale that would fit it to FP8, so it meets a plain FP8 factor in 16 bits.
        if isinstance(x, ShapeDtypeStruct):
            op, swapped = self._reversed(operands if is_float(x) else operands._replace(w=w.astype(dy.dtype)), dy)
            return none._replace(x=bind(dataclasses.replace(op, out_dtype=x.dtype), swapped))
        if isinstance(w, ShapeDtypeStruct):
            factors = self._gradient_factors(operands._replace(x=x.astype(dy.dtype)), dy, transposed=self.transpose_w)
            gradient = self._derive(WeightGradient, num_groups=operands.num_groups, out_dtype=w.dtype)
            return none._replace(w=bind(gradient, factors))
        if isinstance(bias, ShapeDtypeStruct):  # A bias is the weight of an input that is always 1.
            ones = operands._replace(x=jnp.ones_like(operands.x, shape=(x.shape[0], 1)))
            options = {"num_groups": operands.num_groups, "out_dtype": bias.dtype, "weighted": row_scale is not None}
            gradient = self._derive(BiasGradient, **options)
            return none._replace(bias=bind(gradient, self._gradient_factors(ones, dy, transposed=False))[:, 0])
        assert isinstance(row_scale, ShapeDtypeStruct), "jvp makes no other operand linear"
        return none._replace(row_scale=self._row_scale_gradient(operands, dy))

    def weight_gradient(self, num_groups: int) -> "WeightGradient":
        """Returns the op with this arithmetic whose groups run along the contracted axis."""
        return self._derive(WeightGradient, num_groups=num_groups)

    def _reversed(self, operands: ProductOperands, dy: Array) -> tuple["GroupedProduct", ProductOperands]:
        """Returns the product that takes `dy` back to the shape of `x`."""
        op = self._derive(
            GroupedProduct, out_dtype=dy.dtype, num_rows=operands.x.shape[0], transpose_w=not self.transpose_w
        )
        return op, operands._replace(x=dy, gather=operands.scatter, scatter=operands.gather)

    def _gradient_factors(self, operands: ProductOperands, dy: Array, *, transposed: bool) -> WeightGradientOperands:
        factors, alpha = [(operands.x, operands.gather), (dy, operands.scatter)], operands.alpha
        if operands.row_scale is not None:
            live = self._live(operands)
            scale = jnp.where(live, operands.row_scale, 0)
            narrower = int(dy.shape[1] < operands.x.shape[1])
            rows, index = factors[narrower]
            scaled = scale[:, None] * jnp.where(live[:, None], take_rows(rows, index), 0).astype(scale.dtype)
            scaled, unit = narrowed(scaled, dy.dtype)
            # The copy keeps an index, if it had one, because that is what drops the other factor's row.
            factors[narrower] = scaled, None if index is None else jnp.where(live, iota(live.shape[0]), -1)
            alpha = _times(alpha, unit)
        (a, a_index), (b, b_index) = reversed(factors) if transposed else factors
        return WeightGradientOperands(a, b, operands.group_sizes, a_index, b_index, alpha, operands.group_offset)

    def _row_scale_gradient(self, operands: ProductOperands, dy: Array) -> Array:
        """Returns `dy[scatter[i]]` dotted with the unscaled row `i`, formed on the narrower side of `w` where it can
        be.
        """
        op, live, other = self, self._live(operands)[:, None], dy
        exact = is_float(operands.w) and not self.quantize  # Otherwise the two sides round differently.
        if exact and operands.bias is None and operands.x.shape[1] < dy.shape[1]:
            other, (op, operands) = operands.x, self._reversed(operands, dy)
        op = dataclasses.replace(op, out_dtype=accumulator(dy.dtype))
        rows = bind(op, operands._replace(scatter=None, row_scale=None))
        other = take_rows(other, operands.scatter).astype(rows.dtype)
        return (jnp.where(live, rows, 0) * jnp.where(live, other, 0)).sum(1)

    def _dtype(self, x: Any) -> jnp.dtype:
        """Returns the dtype in which cotangents are multiplied."""
        if is_float(x) and not self.widened:
            return x.dtype
        return jnp.dtype(jnp.float16 if self.widened or self.out_dtype == jnp.float16 else jnp.bfloat16)

    def _portable_factors(self, operands: ProductOperands) -> tuple[Array, Any]:
        """Returns the numbers that the kernels multiply: `x` as floats, and `w` still quantized, for `_as_float`."""
        x, parts, recipe = operands.x, halves(operands.w), self.recipes(operands)[0]
        if recipe in (TF32, W16A16) and is_float(operands.w):
            return x, operands.w
        if recipe == W12A16 and x.dtype == jnp.bfloat16:  # It takes the plain weight's own dot, and so its bits.
            return x, parts
        if recipe == W4A8:
            return rounded_rows(x).astype(accumulator(self._dtype(x))), parts
        if recipe.x_block and is_float(x):
            x = quantize_blocks(_cuda.pad_halves(x, BLOCK) if len(parts) == 2 else x, recipe.x_block, -1)
        if recipe.w_block and is_float(parts[0]):
            parts = tuple(quantize_blocks(part, recipe.w_block, -1) for part in parts)
        # Bfloat16 holds plain FP8 exactly, and has the faster dot.
        x = _in_dtype(x, jnp.bfloat16 if recipe == PLAIN_W8A8 else accumulator(self._dtype(operands.x)))
        return _cuda.unpad_halves(x, parts[0].shape[2 if self.transpose_w else 1]) if len(parts) == 2 else x, parts

    def _as_float(self, w: Any, dtype: DTypeLike, rounds: bool) -> Array:
        """Returns some groups' weights as one float array. With `rounds`, they are those of W4A8."""
        parts = map(rounded_weights, halves(w)) if rounds else halves(w)
        return jnp.concatenate([_in_dtype(part, dtype) for part in parts], axis=2 if self.transpose_w else 1)

    def _joined(self, operands: ProductOperands) -> ProductOperands:
        if isinstance(operands.w, tuple):
            return operands._replace(w=jnp.concatenate(operands.w, axis=2 if self.transpose_w else 1))
        return operands

    def _edges(self, operands: ProductOperands) -> Array:
        sizes = sizes_or_equal(operands.group_sizes, operands.num_groups, operands.m)
        return group_edges(sizes, operands.group_offset, operands.num_groups, operands.m)

    def _live(self, operands: ProductOperands) -> Array:
        indices = (operands.gather, operands.x.shape[0]), (operands.scatter, self.results(operands).shape[0])
        return live_rows(self._edges(operands), operands.m, *indices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightGradient(_GroupedOp[WeightGradientOperands]):
    """`out[j] = alpha * sum of outer(a[a_index[i]], b[b_index[i], b_columns])` over the work rows `i` of group `j`,
    plus `beta * c[j]`.

    It stays in 16 bits under `quantize`: with an FP8 scale for 128 channels, a small channel would become 0.
    """

    name = "weight_gradient"

    num_groups: int
    b_columns: tuple[int, int] | None = None
    may_copy_rows: bool = False
    """Whether the indices are all valid, so that a card on which a gathered copy is faster may make one."""
    transposed: bool = False
    """Whether each `out[j]` is transposed. Without `b_columns`, swapping the factors does the same."""

    def results(self, operands: WeightGradientOperands) -> ShapeDtypeStruct:
        start, stop = self.b_columns or (0, operands.b.shape[1])
        sides = operands.a.shape[1], stop - start
        return ShapeDtypeStruct((self.num_groups, *sides[:: -1 if self.transposed else 1]), self.out_dtype)

    def prefers_xla(self, operands: WeightGradientOperands) -> str | None:
        groups, k, n = self.results(operands).shape
        adds = operands.c is not None and self._narrow(operands).a.dtype.itemsize == 2
        sizes = _cuda.Sizes(operands.m, k, n, groups, role="weight gradient", has_c=adds)
        if self._element(operands.a.dtype) == jnp.float32:
            sizes = sizes.under(TF32)
        return DENSE if self.is_dense(operands) and not _cuda.beats_xla(sizes, _cuda.this_gpu()) else None

    def is_dense(self, operands: WeightGradientOperands) -> bool:
        return operands.group_sizes is None and not (self.quantize and operands.a.dtype.itemsize > 2)

    def lowered_into(self, program: Any) -> None:
        _cuda.compiler_pass.watch(program)

    def cuda(self, operands: WeightGradientOperands) -> Array:
        operands = jax.tree.map(_at_most_32_bits, self._narrow(operands))
        element = self._element(operands.a.dtype)
        note(f"on copies rounded to {element}", when=element != operands.a.dtype)
        return self._launch(operands._replace(a=operands.a.astype(element), b=operands.b.astype(element)))

    def _launch(self, operands: WeightGradientOperands) -> Array:
        return _cuda.weight_gradient(
            operands,
            num_groups=self.num_groups,
            b_columns=self.b_columns,
            transposed=self.transposed,
            may_copy_rows=self.may_copy_rows,
            out_dtype=self.out_dtype,
        )

    def portable(self, operands: WeightGradientOperands) -> Array:
        if operands.c is not None:
            wide = dataclasses.replace(self, out_dtype=accumulator(self.out_dtype))
            out = wide.portable(operands._replace(c=None, beta=None))
            return (out + addend(operands.c.astype(out.dtype), operands.beta)).astype(self.out_dtype)
        if self.transposed:
            return dataclasses.replace(self, transposed=False).portable(operands).mT
        a, b, group_sizes, a_index, b_index, alpha, group_offset, *_ = self._narrow(operands)
        b = self._columns(b)
        if group_sizes is None:
            a, b = _split(a, self.num_groups), _split(b, self.num_groups)
            out = self._dot("gmk,gmn->gkn", a, b, final=alpha is None)
            return (_scaled(out, alpha) if operands.m else out).astype(self.out_dtype)
        edges = group_edges(group_sizes, group_offset, self.num_groups, operands.m)
        live = live_rows(edges, operands.m, (a_index, a.shape[0]), (b_index, b.shape[0]))[:, None]
        a, b = jnp.where(live, take_rows(a, a_index), 0), jnp.where(live, take_rows(b, b_index), 0)
        out = _scaled(portable.sum_outer_products(a, b, edges, dot=self._dot), alpha)
        return jnp.where(jnp.diff(edges)[:, None, None] > 0, out, 0).astype(self.out_dtype)

    def batch(self, operands: WeightGradientOperands, mapped: WeightGradientOperands, size: int) -> Array:
        return batching.weight_gradient(self, operands, mapped, size)

    def jvp(self, operands: WeightGradientOperands, tangents: WeightGradientOperands) -> Array:
        op, c, beta = dataclasses.replace(self, b_columns=None), operands.c, operands.beta
        operands = self._narrow(operands._replace(b=self._columns(operands.b), c=None, beta=None))
        terms = []
        if tangents.c is not None:
            terms.append(_scaled(tangents.c, beta).astype(self.out_dtype))
        if tangents.beta is not None:
            terms.append((tangents.beta * c).astype(self.out_dtype))
        if tangents.a is not None:
            terms.append(bind(op, operands._replace(a=tangents.a)))
        if tangents.b is not None:
            terms.append(bind(op, operands._replace(b=self._columns(tangents.b))))
        if tangents.alpha is not None:
            unscaled = bind(dataclasses.replace(op, out_dtype=operands.alpha.dtype), operands._replace(alpha=None))
            terms.append((tangents.alpha * unscaled).astype(self.out_dtype))
        return _sum(terms)

    def transpose(self, operands: WeightGradientOperands, cotangents: Array) -> WeightGradientOperands:
        rescaled = is_rescaled(cotangents.dtype, self._narrow(operands).a.dtype)
        return linear_pullback(self, operands, cotangents) if rescaled else self.pull_back(operands, cotangents)

    def pull_back(self, operands: WeightGradientOperands, cotangents: Array) -> WeightGradientOperands:
        a, b, group_sizes, a_index, b_index, alpha, offset, *_ = operands
        for_a = isinstance(a, ShapeDtypeStruct)
        (target, scatter), (x, gather) = ((a, a_index), (b, b_index)) if for_a else ((b, b_index), (a, a_index))
        x = unwidened(x) if self.widened else x
        op = self._derive(
            GroupedProduct, out_dtype=target.dtype, num_rows=target.shape[0], transpose_w=for_a != self.transposed
        )
        w, unit = narrowed(cotangents, x.dtype)
        alpha = _times(alpha, unit)
        gradient = bind(op, ProductOperands(x, w, group_sizes, gather, scatter, alpha=alpha, group_offset=offset))
        return WeightGradientOperands(gradient, None, None) if for_a else WeightGradientOperands(None, gradient, None)

    def _columns(self, b: Array) -> Array:
        return b if self.b_columns is None else b[:, slice(*self.b_columns)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiasGradient(WeightGradient):
    """Sums each group's rows of `b`, which needs no tensor cores: `a` has one column."""

    name = "bias_gradient"

    weighted: bool
    """Whether `a` holds anything but ones."""

    def _launch(self, operands: WeightGradientOperands) -> Array:
        return _cuda.column_sums(operands, num_groups=self.num_groups, weighted=self.weighted, out_dtype=self.out_dtype)


def _in_dtype(factor: Any, dtype: DTypeLike) -> Array:
    return factor.dequantize(dtype, implementation="xla") if isinstance(factor, Quantized) else factor.astype(dtype)


def _at_most_32_bits(array: Array) -> Array:
    return array.astype(jnp.float32) if array.dtype.itemsize > 4 else array


def _split(rows: Array, num_groups: int) -> Array:
    return rows.reshape(num_groups, rows.shape[0] // max(num_groups, 1), rows.shape[1])


def _scaled(array: Array, scale: Array | None) -> Array:
    return array if scale is None else scale * array


def _times(alpha: Array | None, unit: Array | None) -> Array | None:
    return unit if alpha is None else _scaled(alpha, unit)


def _sum(terms: list[Array]) -> Array:
    return functools.reduce(operator.add, terms)
