"""Many dense products, each with its own sizes, in one call."""

from collections.abc import Sequence

from jax import Array, ShapeDtypeStruct

from jax_cutlass._core.notes import note
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._cuda.dtypes import kernel_dtype
from jax_cutlass._formats.base import ceil_div

PROBLEMS_PER_LAUNCH = 818
"""As many as fit in a kernel's 32,764 bytes of parameters."""


def multi_product(
    xs: Sequence[Array], ws: Sequence[Array], results: Sequence[ShapeDtypeStruct], **transposes: bool
) -> tuple[Array, ...]:
    """All factors share a dtype, and so do all `results`. One of `transpose_x` and `transpose_w` may be set."""
    launches = ceil_div(sum(result.size > 0 for result in results), PROBLEMS_PER_LAUNCH)
    note(f"tiled mma.sync 64x64x32, {len(xs)} problems in {launches} launch{'es' * (launches != 1)}")
    operands = {f"{name}{i}": array for name, arrays in (("x", xs), ("w", ws)) for i, array in enumerate(arrays)}
    dtype = kernel_dtype(results[0].dtype, xs[0].dtype)
    shapes = {f"out{i}": ShapeDtypeStruct(result.shape, dtype) for i, result in enumerate(results)}
    outs = call(Launch("multi_product", operands, shapes, transposes))
    return tuple(out.astype(results[0].dtype) for out in outs.values())
