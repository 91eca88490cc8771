"""The one path from a `Product`, a grouped GEMM, to its launch, in any family and under any recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import sizes_or_equal
from jax_cutlass._cuda.call import Launch, Overlap, call, call_together
from jax_cutlass._cuda.dtypes import as_kernel_dtype, element_of, kernel_dtype, scaled_addend, term_dtype
from jax_cutlass._cuda.ordered_scatter import scatter_in_order
from jax_cutlass._cuda.padding import aligned, pad, pad_halves, unpad_halves
from jax_cutlass._cuda.plans.choose import choose_invariant_plan, choose_plan
from jax_cutlass._cuda.plans.gpu import Gpu, this_gpu
from jax_cutlass._cuda.plans.invariant import Terms
from jax_cutlass._cuda.plans.persistent import PersistentPlan, reserved_clusters
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.prepare import (
    Quantizer,
    factor_attributes,
    factor_buffers,
    joins_parts,
    prepare,
    with_unit_scales,
    with_used_weights,
)
from jax_cutlass._cuda.quantize import quantize, quantize_launch, quantized_arrays
from jax_cutlass._cuda.round_rows import Runner, with_rounded_rows
from jax_cutlass._formats import Fp8Array, format_of, halves, needs_float_copy
from jax_cutlass._formats.format import CHANNEL_FP8
from jax_cutlass._formats.fp8 import ACTIVATION_BLOCK, BLOCK, E4M3, WEIGHT_BLOCK, scales_shape
from jax_cutlass._formats.recipes import W4A8, Recipe
from jax_cutlass._product import Product, ProductOperands


def multiply(product: Product, operands: ProductOperands, plan: Plan | None = None) -> Any:
    """Returns the results that `Product` describes. Tests and benchmarks may name the `plan`."""
    gpu = this_gpu()
    if plan is None:
        operands = with_used_weights(with_unit_scales(product, operands, gpu))
    return results_of(PlannedProduct.of(product, operands, plan or plan_of(product, operands, gpu), gpu))


def results_of(run: "PlannedProduct") -> Any:
    return (_linear if run.product.activation is None else _derivative if run.product.derives else _activated)(run)


def activate_and_quantize(
    product: Product, operands: ProductOperands, weight: Array, contract_axes: tuple[int, ...]
) -> tuple[Any, tuple[Fp8Array, ...]]:
    """Returns an activated FP8 product, and another weight in FP8, which gets the multiprocessors that it leaves."""
    gpu = this_gpu()
    run = PlannedProduct.of(product, operands, plan_of(product, operands, gpu), gpu)
    reserved = reserved_clusters(sizes_of(product, operands, run.plan.recipe, gpu), weight.size, gpu)
    if not (reserved and isinstance(run.plan, PersistentPlan)):
        note("w_out quantized after it")
        return _activated(run), quantize(weight, WEIGHT_BLOCK, contract_axes)
    note(f"w_out quantized beside it, on {2 * reserved} multiprocessors")
    results, in_fp8 = call_together(
        run.describe(_activated_shapes(run)).having(spare=reserved),
        quantize_launch(weight, WEIGHT_BLOCK, contract_axes).having(overlap=Overlap.SETUP, runs_beside=True),
    )
    return _activated_results(run, results), quantized_arrays(weight.shape, in_fp8, WEIGHT_BLOCK, contract_axes)


def plan_of(product: Product, operands: ProductOperands, gpu: Gpu) -> Plan:
    candidates = [sizes_of(product, operands, recipe, gpu) for recipe in product.recipes(operands)]
    if not is_batch_invariant.value:
        return choose_plan(candidates, gpu)
    group_size = getattr(halves(operands.w)[0], "group_size", None)
    terms = Terms(operands.bias is not None, format_of(operands.x) == CHANNEL_FP8, group_size)
    return choose_invariant_plan(candidates, terms, gpu)


def sizes_of(product: Product, operands: ProductOperands, recipe: Recipe, gpu: Gpu) -> Sizes:
    """Returns the sizes that the kernel will see, once `prepare` has converted the factors for `recipe`."""
    w, element = operands.w, element_of(None if recipe.x_block or recipe == W4A8 else operands.x, product.out_dtype)
    if product.is_w4a8(operands) and element.itemsize > 2:  # Bfloat16 holds the rounded rows.
        element = jnp.dtype(jnp.bfloat16)
    k, has_two_parts = halves(w)[0].shape[2 if product.transpose_w else 1], product.has_two_parts(w)
    if has_two_parts and joins_parts(recipe, gpu):
        k, has_two_parts = 2 * aligned(k, BLOCK), False
    return Sizes(
        m=operands.m,
        k=k,
        n=product.columns(w) * (1 + product.has_halves),
        groups=operands.num_groups,
        num_sizes=None if operands.group_sizes is None else operands.group_sizes.shape[0],
        transpose_w=product.transpose_w and not needs_float_copy(w, product.transpose_w),
        role="linear" if product.activation is None else "derivative" if product.derives else "activated",
        gated=product.has_halves,
        has_two_parts=has_two_parts,
        gathers=operands.gather is not None,
        scatter_rows=None if operands.scatter is None else product.num_rows,
        has_unique_scatter=operands.scatter is not None and product.unique_indices,
        has_ordered_scatter=operands.scatter is not None and product.deterministic and not product.unique_indices,
        has_c=operands.c is not None,
        has_float32_out=product.out_dtype != element,
        is_float16=element == jnp.float16,
    ).under(recipe, format_of(w))


@dataclasses.dataclass(frozen=True)
class PlannedProduct:
    """A product with its plan, and with its factors as the plan's recipe reads them."""

    product: Product
    operands: ProductOperands
    plan: Plan
    element: jnp.dtype
    more_operands: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        product: Product,
        operands: ProductOperands,
        plan: Plan,
        gpu: Gpu,
        quantizer: Quantizer = quantize,
        run: Runner = call,
    ) -> "PlannedProduct":
        product, operands = prepare(product, operands, plan.recipe, gpu, quantizer)
        if product.is_w4a8(operands):
            operands = with_rounded_rows(product, operands, plan, run)
        _note_fusions(product, operands)
        note(plan)
        if plan.needs_rounded_gather and operands.gather is not None:
            note("x rounded first")
            operands = operands._replace(x=lax.reduce_precision(operands.x, 8, 10))
        if plan.needs_sizes:
            sizes = sizes_or_equal(operands.group_sizes, operands.num_groups, operands.m)
            operands = operands._replace(group_sizes=sizes)
        return cls(product, operands, plan, element_of(operands.x, product.out_dtype))

    @property
    def n(self) -> int:
        return self.product.columns(self.operands.w)

    def matrix(self, rows: int, dtype: Any, halves: int = 1) -> ShapeDtypeStruct:
        """Returns the shape of a result as the kernel writes it, with each half padded."""
        return ShapeDtypeStruct((rows, halves * aligned(self.n, self.plan.multiple)), dtype)

    def fp8_results(self, name: str, columns: int) -> dict[str, ShapeDtypeStruct]:
        """Returns the results in which the epilogue leaves rows as FP8, or none if it cannot or need not."""
        if not (self.product.quantize_output and self.plan.quantizes_output and self.n % 16 == 0):
            return {}
        note("fused quantizing to FP8")
        shape = self.operands.m, columns
        scales = ShapeDtypeStruct(scales_shape(shape, ACTIVATION_BLOCK), jnp.float32)
        return {name: ShapeDtypeStruct(shape, E4M3), "scales": scales}

    def padded(self, array: Array | None, *, has_halves: bool = False) -> Array | None:
        """Returns an operand that spans the result's columns, as the kernel reads it."""
        if array is None:
            return None
        array = as_kernel_dtype(array, self.element)
        return pad_halves(array, self.plan.multiple) if has_halves else pad(array, self.plan.multiple)

    def launch(self, results: Mapping[str, ShapeDtypeStruct | None], **more: Any) -> dict[str, Array]:
        return call(self.describe(results, **more))

    def describe(self, results: Mapping[str, ShapeDtypeStruct | None], *, atomic: bool = False, **more: Any) -> Launch:
        """Returns the launch. `more` has the operands that depend on the epilogue."""
        product, operands, plan = self.product, self.operands, self.plan
        buffers = factor_buffers(product, operands.x, operands.w, plan.recipe, plan.multiple)
        buffers |= {name: getattr(operands, name) for name in ("group_sizes", "group_offset", "gather", "row_scale")}
        is_joined = product.has_halves and not isinstance(operands.bias, tuple)
        for name, half in zip(("bias", "bias_up"), halves(operands.bias), strict=False):
            buffers[name] = self.padded(half, has_halves=is_joined)
        attributes: dict[str, Any] = {"family": plan.family, **plan.attributes}
        attributes |= factor_attributes(operands.x, operands.w, plan.recipe)
        attributes |= {"element": self.element.name, "transpose_w": product.transpose_w, "atomic": atomic}
        if product.skips_tail:
            attributes["skips_tail"] = True
        if product.activation:
            attributes |= product.activation.attributes
        buffers |= {"alpha": operands.alpha, **self.more_operands}
        return Launch("product", buffers | more, {**results, **plan.scratch}, attributes)


def _linear(run: PlannedProduct) -> Array:
    product, plan, m = run.product, run.plan, run.operands.m
    scatter, c, beta = run.operands.scatter, run.padded(run.operands.c), run.operands.beta
    num_rows = m if scatter is None or product.num_rows is None else product.num_rows
    out, sums = run.matrix(num_rows, kernel_dtype(product.out_dtype, run.element)), run.matrix(num_rows, jnp.float32)

    if plan.splits > 1:
        note(f"k split {plan.splits} ways")
        result = run.launch({"out": ShapeDtypeStruct((plan.splits, *sums.shape), sums.dtype)})["out"].sum(0)
        result += 0 if c is None else scaled_addend(c, beta)
    elif scatter is None:
        result = run.launch({"out": out}, c=c, beta=beta)["out"]
    elif product.unique_indices and m <= plan.max_unique_rows:
        written = ShapeDtypeStruct((num_rows,), jnp.uint8) if plan.clears_rows else None
        result = run.launch({"out": out, "written": written}, scatter=scatter, c=c, beta=beta)["out"]
    elif product.deterministic and not product.unique_indices:
        rows = run.describe({"out": run.matrix(m, term_dtype(out.dtype))})
        result = scatter_in_order(rows, scatter, c, beta, out)
    else:
        if not plan.clears_rows:
            c, beta = jnp.zeros(sums.shape, sums.dtype) if c is None else scaled_addend(c, beta), None
        result = run.launch({"out": sums}, atomic=True, scatter=scatter, c=c, beta=beta)["out"]
    return result[:, : run.n].astype(product.out_dtype)


def _activated(run: PlannedProduct) -> tuple[Any, Array | None]:
    return _activated_results(run, run.launch(_activated_shapes(run)))


def _activated_shapes(run: PlannedProduct) -> dict[str, ShapeDtypeStruct | None]:
    m = run.operands.m
    pre = run.matrix(m, run.element, 1 + run.product.has_halves) if run.product.keep_preactivation else None
    out = run.matrix(m, run.element) if run.product.keep_activation or run.plan.needs_activation else None
    return {"out": out, "pre": pre, **run.fp8_results("out", run.n)}


def _activated_results(run: PlannedProduct, results: dict[str, Array]) -> tuple[Any, Array | None]:
    out: Any = results["out"][:, : run.n] if run.product.keep_activation else None
    if run.product.quantize_output:
        out = _as_tokens(out, results["scales"]) if "scales" in results else _quantized_after(out)
    return out, _unpadded(results["pre"], run.n, run.product.has_halves) if "pre" in results else None


def _derivative(run: PlannedProduct) -> tuple[Any, ...]:
    m, gated = run.operands.m, run.operands.pre.shape[1] != run.n
    shapes = {
        "d_pre": run.matrix(m, run.element, 1 + gated),
        "out": run.matrix(m, run.element),
        "row_dots": ShapeDtypeStruct((run.plan.row_dot_parts(run.n), m), jnp.float32),
    }
    shapes |= run.fp8_results("rounded_d_pre", 2 * aligned(run.n, BLOCK) if gated else run.n)
    results = run.launch(shapes, pre=run.padded(run.operands.pre, has_halves=gated))
    d_pre, in_fp8 = _unpadded(results["d_pre"], run.n, gated), None
    if "scales" in results:
        in_fp8 = _as_tokens(results["rounded_d_pre"], results["scales"])
    elif run.product.quantize_output:
        in_fp8 = _quantized_after(pad_halves(d_pre, BLOCK) if gated else d_pre)
    return d_pre, results["out"][:, : run.n], results["row_dots"].sum(0), in_fp8


def _as_tokens(values: Array, scales: Array) -> Fp8Array:
    return Fp8Array._from_stored(values, scales, ACTIVATION_BLOCK, -1)


def _quantized_after(rows: Array) -> Fp8Array:
    note("then quantized to FP8")
    return quantize(rows, ACTIVATION_BLOCK, (-1,))[0]


def _unpadded(pre: Array, n: int, gated: bool) -> Array:
    return unpad_halves(pre, n) if gated else pre[:, :n]


def _note_fusions(product: Product, operands: ProductOperands) -> None:
    note("batch-invariant", when=is_batch_invariant.value)
    note("fused gather", when=operands.gather is not None)
    ordered = "sort and combine" if product.deterministic else "fused atomic scatter"
    note("fused scatter" if product.unique_indices else ordered, when=operands.scatter is not None)
    if product.activation:
        note(f"fused {product.activation.name}" + " derivative" * product.derives)
