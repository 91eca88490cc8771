"""The launch of a grouped product's weight gradient."""

from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import sizes_or_equal
from jax_cutlass._cuda.call import Attributes, Launch, call
from jax_cutlass._cuda.dtypes import kernel_dtype
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._cuda.plans.choose import choose_plan
from jax_cutlass._cuda.plans.gpu import this_gpu
from jax_cutlass._cuda.plans.sizes import ALIGNMENT, Sizes
from jax_cutlass._product import WeightGradientOperands


def weight_gradient(
    operands: WeightGradientOperands, *, num_groups: int, b_columns: tuple[int, int] | None, out_dtype: DTypeLike
) -> Array:
    """`out[j] = alpha * a[a_index].T @ b[b_index, b_columns]` over group `j`'s rows, less those with a bad index."""
    a, b, m = operands.a, operands.b, operands.m
    group_sizes = sizes_or_equal(operands.group_sizes, num_groups, m)
    start, stop = b_columns or (0, b.shape[1])
    k, n = a.shape[1], stop - start
    sizes = Sizes(m, k, n, num_groups, len(group_sizes), role="weight gradient", gathers=operands.a_index is not None)
    plan = choose_plan(sizes, this_gpu())
    # Wide loads need the columns to start on a 16-byte boundary in every row.
    if start % plan.multiple or (sizes.is_aligned and (start | b.shape[1]) % ALIGNMENT):
        b, start = b[:, start:stop], 0
    note(plan)
    note("ragged k, in 16 bits")
    note("fused gather", when=operands.a_index is not None or operands.b_index is not None)
    buffers = operands._replace(a=pad(a, plan.multiple), b=pad(b, plan.multiple), group_sizes=group_sizes)._asdict()
    out = ShapeDtypeStruct((num_groups, k, aligned(n, plan.multiple)), kernel_dtype(out_dtype, a.dtype))
    attributes: Attributes = {"family": plan.family, **plan.attributes, "first_b_column": start}
    launch = Launch("weight_gradient", buffers, {"out": out, **plan.scratch}, attributes)
    return call(launch)["out"][:, :, :n].astype(out_dtype)
