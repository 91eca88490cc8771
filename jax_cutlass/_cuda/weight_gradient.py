"""The launch of a grouped product's weight gradient."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._core.op import MAX_AXIS
from jax_cutlass._core.rows import group_edges, in_range, iota, sizes_or_equal
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.dtypes import kernel_dtype, scaled_addend, truncated
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._cuda.plans.choose import choose_plan
from jax_cutlass._cuda.plans.gpu import Gpu, this_gpu
from jax_cutlass._cuda.plans.persistent import PersistentPlan, prefers_bfloat16_parts, prefers_copied_rows, rows_to_skip
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.routing import combine
from jax_cutlass._formats import format_of
from jax_cutlass._formats.recipes import TF32, recipes_for
from jax_cutlass._product import WeightGradientOperands


class _Factor(NamedTuple):
    rows: Array
    gather: Array | None
    start: int
    stop: int
    """The columns from `start` up to here are used."""


def weight_gradient(
    operands: WeightGradientOperands,
    *,
    num_groups: int,
    b_columns: tuple[int, int] | None,
    transposed: bool,
    may_copy_rows: bool,
    out_dtype: DTypeLike,
) -> Array:
    """Returns `out[j] = alpha * a[a_index].T @ b[b_index, b_columns]` over group `j`'s rows, less those with a bad
    index, plus `beta * c[j]`.
    """
    gpu = this_gpu()
    if operands.a.dtype == jnp.float32 and _gains_by_parts(operands, num_groups, gpu):
        note("on copies in two bfloat16 parts")
        operands = _in_bfloat16_parts(operands, num_groups)
    if may_copy_rows:
        operands = _with_copied_rows(operands, num_groups, gpu)
    m, factors = (
        operands.m,
        [
            _Factor(operands.a, operands.a_index, 0, operands.a.shape[1]),
            _Factor(operands.b, operands.b_index, *(b_columns or (0, operands.b.shape[1]))),
        ],
    )
    a, b = factors[::-1] if transposed else factors
    group_sizes = sizes_or_equal(operands.group_sizes, num_groups, m)
    k, n = a.stop - a.start, b.stop - b.start
    sizes = Sizes(m, k, n, num_groups, len(group_sizes), role="weight gradient", gathers=a.gather is not None)
    sizes = sizes.under(recipes_for(format_of(a.rows), format_of(b.rows), None)[0])
    plan = choose_plan([sizes], gpu)
    note(plan)
    note("ragged k" if sizes.recipe == TF32 else "ragged k, in 16 bits")
    note("fused gather", when=a.gather is not None or b.gather is not None)

    buffers = operands._replace(group_sizes=group_sizes)._asdict()
    by_tma = [factor.rows.shape[1] for factor in factors if factor.gather is None]
    lead_in = rows_to_skip(sizes, by_tma, gpu) if isinstance(plan, PersistentPlan) else 0
    note(f"rows split {plan.splits} ways", when=plan.splits > 1)
    note(f"after {lead_in} unused rows", when=lead_in > 0)
    if plan.splits > 1 or lead_in:
        edges = group_edges(group_sizes, operands.group_offset, num_groups, m)
        buffers |= _split_groups(edges + lead_in, plan.splits)
    attributes: dict[str, int | str] = {"family": plan.family, **plan.attributes}
    for name, (rows, index, start, stop) in (("a", a), ("b", b)):
        # Wide loads need the columns to start on a 16-byte boundary in every row.
        if start % plan.multiple or (sizes.is_aligned and (start | rows.shape[1]) % sizes.alignment):
            rows, start = rows[:, start:stop], 0
        if lead_in and index is None:
            rows = jnp.pad(rows, [(lead_in, 0), (0, 0)])
        elif lead_in and index is not None:
            index = jnp.pad(index, (lead_in, 0))
        buffers |= {name: pad(rows, plan.multiple), f"{name}_index": index}
        attributes |= {f"first_{name}_column": start} if start or name == "b" else {}
    c, beta = operands.c, operands.beta
    dtype = kernel_dtype(out_dtype, operands.a.dtype) if plan.splits == 1 and c is None else jnp.float32
    out = ShapeDtypeStruct((num_groups * plan.splits, k, aligned(n, plan.multiple)), dtype)
    # Where XLA must pass over the result anyway, to sum, cut or round it, that pass adds `c` too.
    fuses_c = c is not None and c.shape == out.shape and c.dtype == out_dtype == jnp.float32
    note("added in place", when=fuses_c)
    if not fuses_c:
        buffers |= {"c": None, "beta": None}
    gradient = call(Launch("weight_gradient", buffers, {"out": out, **plan.scratch}, attributes))["out"]
    if plan.splits > 1:
        gradient = gradient.reshape(num_groups, plan.splits, *gradient.shape[1:]).sum(1)
    gradient = gradient[:, :, :n]
    return (gradient if c is None or fuses_c else gradient + scaled_addend(c, beta)).astype(out_dtype)


def _gains_by_parts(operands: WeightGradientOperands, num_groups: int, gpu: Gpu) -> bool:
    a, b, group_sizes, *_ = operands
    sizes = Sizes(operands.m, a.shape[1], b.shape[1], num_groups, None if group_sizes is None else len(group_sizes))
    return 3 * max(operands.m, len(a), len(b)) <= MAX_AXIS and prefers_bfloat16_parts(sizes, a.size + b.size, gpu)


def _in_bfloat16_parts(operands: WeightGradientOperands, num_groups: int) -> WeightGradientOperands:
    """Makes three rows of bfloat16 from each of float32, whose products sum to its own more exactly than in TF32.

    They are the product of the two high parts, and those of either with the other's low part. Only the first has any
    infinity, which a low part of 0 would turn into NaN.
    """
    sizes = sizes_or_equal(operands.group_sizes, num_groups, operands.m)
    changed: dict[str, Any] = _split_groups(3 * group_edges(sizes, operands.group_offset, num_groups, operands.m), 1)
    for name, order in ("a", 1), ("b", -1):
        rows, index = getattr(operands, name), getattr(operands, f"{name}_index")
        finite = jnp.where(jnp.isfinite(rows), rows, 0)
        high = truncated(finite)
        parts = jnp.where(jnp.isfinite(rows), high, rows), *(high, finite - high)[::order]
        changed[name] = jnp.stack([part.astype(jnp.bfloat16) for part in parts], 1).reshape(-1, rows.shape[1])
        if index is not None:
            changed[f"{name}_index"] = (
                3 * jnp.where(in_range(index, len(rows)), index, -1)[:, None] + iota(3)[None]
            ).ravel()
    return operands._replace(**changed)


def _with_copied_rows(operands: WeightGradientOperands, num_groups: int, gpu: Gpu) -> WeightGradientOperands:
    """Gathers a factor's rows first, where that is faster. XLA merges the copies that a pair's two halves make."""
    for name, other in ("a", operands.b), ("b", operands.a):
        rows, index = getattr(operands, name), getattr(operands, f"{name}_index")
        if index is not None and prefers_copied_rows(operands.m, other.shape[1], num_groups, gpu):
            note("on a gathered copy")
            copy: dict[str, Any] = {
                name: combine(rows, index[:, None], None, out_dtype=rows.dtype),
                f"{name}_index": None,
            }
            operands = operands._replace(**copy)
    return operands


def _split_groups(edges: Array, splits: int) -> dict[str, Array]:
    """Returns the sizes and offset of `splits` even parts of each group.

    The first entry has the rows before them all.
    """
    sizes = jnp.diff(edges)[:, None]
    parts = sizes // splits + (iota(splits)[None] < sizes % splits).astype(jnp.int32)
    return {"group_sizes": jnp.concatenate([edges[:1], parts.ravel()]), "group_offset": jnp.int32(1)}
