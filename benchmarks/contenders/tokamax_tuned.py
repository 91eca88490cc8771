"""Tokamax's Triton and Mosaic kernels, on the tiles that win in its own H100 tables and on their neighbours."""

from absl import flags
from tokamax._src.ops.ragged_dot import api

from benchmarks.case import Tuning

flags.FLAGS.mark_as_parsed()  # or Tokamax would read this program's command line as its own


def _tiling(backend, n, k, stages, **rest):
    return {"backend": backend, "block_m": 128, "block_n": n, "block_k": k, "num_stages": stages, **rest}


TILINGS = [
    _tiling("triton", 128, 32, 4, num_warps=4),
    _tiling("triton", 128, 64, 3, num_warps=4),
    _tiling("triton", 256, 32, 5, num_warps=8),
    _tiling("triton", 256, 64, 3, num_warps=8),
    _tiling("triton", 256, 64, 4, num_warps=8),
    _tiling("mosaic_gpu", 64, 128, 4, persistent=True, grid_tile_width=4),  # Mosaic takes no wider n.
    _tiling("mosaic_gpu", 64, 128, 2, persistent=False, grid_tile_width=4),
]


@Tuning(lambda case: TILINGS)
def product(x, w, sizes, backend, **tiling):
    op = api.IMPLEMENTATIONS[backend]
    return api.ragged_dot(x, w, sizes, implementation=[op.replace(config=op.config_cls(split_k=1, **tiling))])
