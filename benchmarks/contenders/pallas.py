"""The Mosaic GPU grouped GEMM that ships with JAX. It has no default tiles."""

from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

from benchmarks.case import Tuning

NAMES = "block_m", "block_n", "max_concurrent_steps", "grid_block_n"
TILINGS = (128, 128, 3, 4), (128, 128, 6, 4), (128, 192, 4, 2), (128, 192, 4, 8), (192, 128, 4, 8)


@Tuning(lambda case: [dict(zip(NAMES, tiling, strict=True)) for tiling in TILINGS])
def product(x, w, sizes, **tiling):
    return ragged_dot_mgpu.ragged_dot(x, w, group_sizes=sizes, block_k=64, **tiling)
