"""`quantize_fp8`."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_cutlass._core import Implementation, launch, on_shards, spec_of
from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import partition_spec
from jax_cutlass._formats.fp8 import WEIGHT_BLOCK, Fp8Array, check_blocks
from jax_cutlass._formats.gradients import without_gradient
from jax_cutlass._rules.quantize import Quantize, QuantizeOperands


def quantize_fp8(
    a: ArrayLike,
    *,
    block: tuple[int, int] = WEIGHT_BLOCK,
    contract_axis: int | None = None,
    implementation: Implementation = None,
) -> Fp8Array:
    """Rounds `a` to e4m3, scaled so that each block's largest magnitude is 448. A gradient through it is 0, and warns.

    Args:
        a: A float array of two or more axes. A block that holds NaN or infinity becomes NaN.
        block: `(128, 128)` for a weight. `(1, 128)`, for an activation, gives each row its own scales.
        contract_axis: Which of the last two axes a product will sum over. By default it is -2 for a weight, as in
            `[k, n]`, and -1 for an activation.
        implementation: As in `grouped_matmul`. Both give the same bits.
    """
    a = check.float_array("a", a)
    block, axis = check_blocks("a", a.shape, block, contract_axis)
    kernel = Quantize(implementation=implementation, block=block, contract_axes=(axis,))

    def local(share: Array) -> Fp8Array:
        return launch(kernel, QuantizeOperands(share))[0]

    (whole,) = kernel.results(QuantizeOperands(jax.ShapeDtypeStruct(a.shape, a.dtype)))  # type: ignore[arg-type]
    spec = partition_spec(*spec_of(a))
    return on_shards(
        local, [without_gradient("quantize_fp8", a)], [spec], whole._specs_on(jax.typeof(a).sharding.mesh, spec)
    )
