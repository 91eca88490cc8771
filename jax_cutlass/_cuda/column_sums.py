"""The launch that sums each group's rows, which is a bias's gradient."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import in_range, iota, sizes_or_equal, take_rows
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.dtypes import kernel_dtype, scaled_addend
from jax_cutlass._cuda.padding import pad
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._product import WeightGradientOperands

_STRIP = 256  # The columns that a block takes
_ENOUGH_BLOCKS = 1024  # To keep memory busy
_FEWEST_ROWS = 256  # In a part of a group


def column_sums(operands: WeightGradientOperands, *, num_groups: int, weighted: bool, out_dtype: DTypeLike) -> Array:
    """Returns `weight_gradient` for an `a` of one column, which counts as ones unless the rows are `weighted`."""
    m, n, rows, index = operands.m, operands.b.shape[1], pad(operands.b), operands.b_index
    if operands.a_index is not None:
        index = jnp.where(in_range(operands.a_index, len(operands.a)), iota(m) if index is None else index, -1)
    sizes = sizes_or_equal(operands.group_sizes, num_groups, m)
    blocks = max(num_groups * ceil_div(n, _STRIP), 1)
    parts = max(1, min(_ENOUGH_BLOCKS // blocks, m // max(len(sizes), 1) // _FEWEST_ROWS))
    note("column sums")
    note(f"rows split {parts} ways", when=parts > 1)
    note("fused gather", when=operands.b_index is not None)

    buffers = {
        "rows": rows,
        "group_sizes": sizes,
        "group_offset": operands.group_offset,
        "index": index,
        "weights": take_rows(operands.a[:, 0], operands.a_index) if weighted else None,
        "alpha": operands.alpha,
    }
    dtype = kernel_dtype(out_dtype, rows.dtype) if parts == 1 and operands.c is None else jnp.float32
    out = call(Launch("column_sums", buffers, {"out": ShapeDtypeStruct((num_groups, parts, rows.shape[1]), dtype)}))
    sums = (out["out"] if parts == 1 else out["out"].sum(1, keepdims=True))[:, :, :n]
    if operands.c is not None:
        sums = sums + scaled_addend(operands.c, operands.beta)
    return sums.astype(out_dtype)
