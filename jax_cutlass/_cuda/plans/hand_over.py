"""Says which products of equal groups are faster as XLA's dense or batched dot. The limits are from an H100."""

from jax_cutlass._cuda.plans import persistent, streamer
from jax_cutlass._cuda.plans.choose import MAX_EQUAL_ROWS
from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.recipes import PLAIN_W8A8, TF32, W8A8

LEVEL_ELEMENTS, MAX_LEVEL_ROWS = 2**24, 32
"""Against at least so many weights in all, Hopper's kernels are level with cuBLAS up to so many rows.

They then run, since XLA would copy a weight that is a slice, as in a scan, which lowering cannot see.
"""

MAX_DENSE_ROWS = 16
"""Other cards' limit, and that for the smaller weights that stay with the streamer."""

MIN_BATCHED_WEIGHT = 256 * 256
"""In a batch of weights with fewer elements each, a block has too little to do, and XLA is faster."""

MIN_VECTOR_ELEMENTS = 2**20
"""XLA turns a product of one row into a reduction, which is slower from so many weights on."""

# Quantizing a row of x costs what FP8 gains on so many columns, and widening a weight what it gains on so many rows.
_COLUMNS_FOR_FP8, _ROWS_FOR_COPY, _MIN_COPIED_ROWS = 1100, 1300, 1024


def beats_xla(sizes: Sizes, gpu: Gpu, has_epilogue: bool = False) -> bool:
    """Whether the kernels should take the product.

    With an epilogue, XLA's dot writes float32 sums, and another pass finishes and rounds them.
    """
    if gpu.outruns_mma_sync:
        return False
    if sizes.role == "weight gradient":
        return sizes.has_c and persistent.gains_by_adding(sizes, gpu)
    each, rows = sizes.k * sizes.n, sizes.mean_rows
    is_large = each >= MIN_BATCHED_WEIGHT and sizes.groups * each >= LEVEL_ELEMENTS
    if sizes.recipe == TF32:
        return is_large and sizes.groups == 1 and rows <= MAX_DENSE_ROWS and sizes.is_aligned
    if sizes.recipe == PLAIN_W8A8:
        return gpu.has_wgmma and is_large
    if sizes.is_quantized:
        return True
    if rows > (MAX_LEVEL_ROWS if gpu.has_wgmma and is_large else MAX_DENSE_ROWS):
        return has_epilogue and rows > MAX_LEVEL_ROWS and persistent.gains_by_adding(sizes, gpu)
    gains = sizes.groups == 1 and (has_epilogue or (rows == 1 and each >= MIN_VECTOR_ELEMENTS))
    return (is_large or gains) and streamer.takes(sizes, gpu) and sizes.is_aligned


def gains_by_widening(sizes: Sizes, gpu: Gpu) -> bool:
    """Whether 16-bit rows are multiplied sooner by a dequantized copy of their FP8 weights."""
    if not gpu.has_wgmma or sizes.is_ragged:
        return False
    is_narrow = sizes.mean_rows * (_COLUMNS_FOR_FP8 - sizes.n) > _ROWS_FOR_COPY * sizes.n
    return sizes.recipe == W8A8 and sizes.m >= _MIN_COPIED_ROWS and sizes.mean_rows > MAX_EQUAL_ROWS and is_narrow
