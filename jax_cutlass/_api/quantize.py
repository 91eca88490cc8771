"""`quantize_fp8`."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_cutlass._core import Implementation, bind, on_shards, spec_of
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import mesh_of, partition_spec, reshard
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK, Fp8Array, check_blocks
from jax_cutlass._formats.gradients import without_gradient
from jax_cutlass._rules.products.quantize import Quantize, QuantizeOperands


def quantize_fp8(
    a: ArrayLike,
    *,
    block: tuple[int, int | None] = WEIGHT_BLOCK,
    contract_axis: int | None = None,
    implementation: Implementation = None,
) -> Fp8Array:
    """Quantizes `a` to e4m3, with each block's largest magnitude at 448. A gradient through it is 0, and warns.

    Args:
        a: A float array of two or more axes. A block that holds NaN or infinity becomes NaN.
        block: `(128, 128)` for a weight. `(1, 128)`, for an activation, gives each row its own scales.
            `(1, None)` is one scale for all of `k`: for each channel of a weight, or each token of an activation.
        contract_axis: Which of the last two axes a product will sum over. By default it is -1 with `(1, 128)`, and
            otherwise -2, as in a weight `[k, n]`.
        implementation: As in `grouped_matmul`. Both give the same bits.
    """
    a = check.float_array("a", a)
    block, axis = check_blocks("a", a.shape, block, contract_axis)
    op = Quantize(implementation=implementation, block=block, contract_axes=(axis,))
    return _quantize(op, without_gradient("quantize_fp8", a))


@functools.partial(jax.jit, static_argnums=0, inline=WHILE_TRACING)
def _quantize(op: Quantize, a: Array) -> Fp8Array:
    block, (axis,) = op.block, op.contract_axes

    def local(share: Array) -> Fp8Array:
        return bind(op, QuantizeOperands(share))[0]

    (whole,) = op.results(QuantizeOperands(jax.ShapeDtypeStruct(a.shape, a.dtype)))  # type: ignore[arg-type]
    mesh, axes = mesh_of(jax.typeof(a)), list(spec_of(a))
    wanted = whole._specs_on(mesh, partition_spec(*axes))
    gathers_k = block[1] is None and bool(axes[axis])  # Its one scale depends on every shard.
    if gathers_k:
        axes[axis] = ()
    spec = partition_spec(*axes)
    out = on_shards(local, [a], [spec], whole._specs_on(mesh, spec))
    return jax.tree.map(lambda leaf, to: reshard(leaf, mesh, to), out, wanted) if gathers_k else out
