"""Sends a product to a family of kernels: the streamer, Hopper's large kernels, or the tiled ones."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import group_edges, sizes_or_equal
from jax_cutlass._cuda import activated, grouped, hopper_plan, streamer_plan, tiled_plan, wgmma_streamer_plan
from jax_cutlass._cuda.activated import FUNCTIONS, GATED
from jax_cutlass._cuda.factors import element_of, format_of
from jax_cutlass._cuda.gpu import forced_family, this_gpu
from jax_cutlass._cuda.operands import ALIGNMENT, count_work_rows
from jax_cutlass._cuda.quantized import as_fp8, in_stored_order, k_last
from jax_cutlass._cuda.sizes import Sizes
from jax_cutlass._cuda.streamer import streamed_activation, streamed_product
from jax_cutlass._cuda.streamer_variants import Plan
from jax_cutlass._formats import Fp8Array, Int4Array, halves, is_float


def grouped_product(
    x: Any, w: Any, group_sizes: Array | None, *, transpose_w: bool = False, quantize: bool = False, **options: Any
) -> Array:
    """`grouped.grouped_product`, which names the options. Without `group_sizes`, the groups are equal.

    With `quantize`, float factors are multiplied in FP8.
    """
    groups, m = halves(w)[0].shape[0], count_work_rows(x, options.get("gather"))
    num_sizes = None if group_sizes is None else len(group_sizes)
    all_sizes = sizes_or_equal(group_sizes, groups, m)
    if format_of(x, w) == "plain fp8" and not this_gpu().is_hopper:
        note("on copies widened to 16 bits")
        x, w = (factor.astype(element_of(x, options["out_dtype"])) for factor in (x, w))
    if quantize or not is_float(halves(w)[0]):
        dtype = x.dtype if is_float(x) else None
        w, transpose_w = k_last(w, transpose_w, dtype, parts_along_k=True), True
    if isinstance(w, tuple) and isinstance(w[0], Fp8Array) and not this_gpu().is_hopper:
        w = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *w)  # Both were just made, from whole blocks.
    if isinstance(w, Int4Array) and w.order_v1 is not None and 0 not in (groups, *x.shape):
        edges = group_edges(all_sizes, options.get("group_offset"), groups, m)
        x, options["gather"] = in_stored_order(x, w, edges, options.get("gather"))
    if isinstance(halves(w)[0], Fp8Array) and is_float(x) and x.dtype.itemsize > 2:
        x = as_fp8(x)

    _note_fusions(**options)
    k, n = halves(w)[0].shape[:0:-1] if transpose_w else halves(w)[0].shape[1:]
    sizes = Sizes(m, k, n, groups, num_sizes, _format(x, w, transpose_w))
    # A pair along k comes only from a backward pass.
    if not isinstance(w, tuple) and options.get("num_rows") != 0 and (small := _streamer_plan(sizes)):
        return streamed_product(small, _for_streamer(small, x), w, group_sizes, **options)
    is_plain = options.get("c") is None and options.get("scatter") is None
    may_unswap = is_plain and options["out_dtype"] == element_of(x, options["out_dtype"])
    may_split = options.get("scatter") is None and not isinstance(w, tuple)
    plan = _large_plan(sizes, wide=options.get("gather") is not None, may_unswap=may_unswap, may_split=may_split)
    return grouped.grouped_product(plan, _for_large_kernels(x, w), w, all_sizes, transpose_w=transpose_w, **options)


def weight_gradient(a: Array, b: Array, group_sizes: Array, *, num_groups: int, **options: Any) -> Array:
    """`grouped.weight_gradient`, which names the options."""
    start, stop = options["b_columns"] or (0, b.shape[1])
    m = count_work_rows(a, options["a_index"])
    sizes = Sizes(m, a.shape[1], stop - start, num_groups, len(group_sizes), is_gradient=True)
    plan: grouped.Plan
    if _is_for_hopper(sizes):
        plan = hopper_plan.plan_weight_gradient(sizes, gathers_a=options["a_index"] is not None)
    else:
        plan = tiled_plan.plan_weight_gradient(sizes, this_gpu())
    # Wide loads need the columns to start on a 16-byte boundary in every row.
    if start % plan.multiple or (sizes.is_aligned and (start | b.shape[1]) % ALIGNMENT):
        b, options["b_columns"] = b[:, start:stop], None
    return grouped.weight_gradient(plan, a, b, group_sizes, num_groups=num_groups, **options)


def activated_product(
    x: Array, w_in: Any, group_sizes: Array, *, activation: str, **options: Any
) -> tuple[Array, Array | None]:
    """`activated.activated_product`, which names the options. A quantized `w_in` must pass `fuses_activation`."""
    first, gated = halves(w_in)[0], activation in GATED
    m, width = count_work_rows(x, options["gather"]), first.shape[2] * len(halves(w_in))
    sizes = Sizes(m, x.shape[1], width, first.shape[0], len(group_sizes), _format(x, w_in, False), gated)
    if not is_float(first):
        w_in = k_last(w_in, False, x.dtype)
    _note_fusions(**options)
    note(f"fused {activation}")
    options["dtype"] = x.dtype
    if plan := _streamer_plan(sizes):
        options |= {"function": FUNCTIONS[activation], "gated": gated}
        return streamed_activation(plan, _for_streamer(plan, x), w_in, group_sizes, **options)
    options["activation"] = activation
    large = _large_plan(sizes, wide=True, may_unswap=True)
    return activated.activated_product(large, _for_large_kernels(x, w_in), w_in, group_sizes, **options)


def fuses_activation(w_in: Any, activation: str) -> bool:
    """Whether `activated_product` takes this weight."""
    first = halves(w_in)[0]
    if is_float(first):
        return True
    if isinstance(first, Int4Array) and any(half.order_v1 is not None for half in halves(w_in)):
        return False
    if isinstance(w_in, tuple):  # One kernel reads both halves in one way.
        kinds = [(jax.tree.structure(half), [leaf.dtype for leaf in jax.tree.leaves(half)]) for half in w_in]
        return kinds[0] == kinds[1]
    return activation not in GATED or first.shape[2] % (32 if isinstance(first, Int4Array) else 128) == 0


def activation_gradient(
    dy: Array, w_out: Any, group_sizes: Array, pre: Array, **options: Any
) -> tuple[Array, Array, Array]:
    """`activated.activation_gradient`, for a weight of any format."""
    if not is_float(w_out):
        w_out = k_last(w_out, True, dy.dtype)
    _note_fusions(**options)
    note(f"fused {options['activation']} derivative")
    groups, n, k = w_out.shape
    plan = _large_plan(Sizes(len(pre), k, n, groups, len(group_sizes), _format(dy, w_out, True)), wide=True)
    return activated.activation_gradient(plan, _for_large_kernels(dy, w_out), w_out, group_sizes, pre, **options)


def beats_xla(m: int, k: int, n: int, *, transpose_w: bool) -> bool:
    """Whether a plain dense product is faster here than in XLA."""
    sizes = Sizes(m, k, n, format="nk" if transpose_w else "kn")
    return streamer_plan.suits(sizes) and sizes.is_aligned and m <= streamer_plan.MAX_DENSE_ROWS


def _note_fusions(gather: Any = None, scatter: Any = None, **options: Any) -> None:
    note("fused gather", when=gather is not None)
    ordered = "sort and combine" if options.get("deterministic", True) else "fused atomic scatter"
    note("fused scatter" if options.get("unique_indices") else ordered, when=scatter is not None)


def _streamer_plan(sizes: Sizes) -> Plan | None:
    if forced_family.value:
        return None
    gpu = this_gpu()
    if sizes.format == "fp8" and gpu.is_hopper and not streamer_plan.suits(sizes):
        sizes = sizes._replace(format="fp8 both")  # With so many rows, x is worth quantizing.
    if wgmma_streamer_plan.takes(sizes, gpu):
        return wgmma_streamer_plan.choose_plan(sizes, gpu) if wgmma_streamer_plan.suits(sizes) else None
    tiles_are_few = sizes.is_quantized and not gpu.is_hopper and not tiled_plan.fills(sizes, gpu)
    wanted = streamer_plan.takes(sizes) if tiles_are_few else streamer_plan.suits(sizes)
    return streamer_plan.choose_plan(sizes, gpu) if wanted else None


def _is_for_hopper(sizes: Sizes) -> bool:
    return this_gpu().is_hopper and (bool(forced_family.value) or not tiled_plan.suits_on_hopper(sizes))


def _large_plan(sizes: Sizes, *, wide: bool, may_unswap: bool = False, may_split: bool = False) -> grouped.Plan:
    if _is_for_hopper(sizes):
        return hopper_plan.plan_product(sizes, wide=wide, may_unswap=may_unswap, may_split=may_split)
    return tiled_plan.plan_product(sizes, this_gpu())


def _format(x: Any, w: Any, transpose_w: bool) -> str:
    return format_of(x, w) or ("nk" if transpose_w else "kn")


def _for_streamer(plan: Plan, x: Any) -> Any:
    return as_fp8(x) if plan.variant.format == "fp8 both" else x


def _for_large_kernels(x: Any, w: Any) -> Any:
    return as_fp8(x) if isinstance(halves(w)[0], Fp8Array) else x
