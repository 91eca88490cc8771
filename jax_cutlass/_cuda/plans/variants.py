"""The tile shapes that the kernels are compiled for.

The build runs this file by its path and writes the rows as C++, so it imports nothing from JAX or the package.
A row names its recipe from `_formats/recipes.py`. A row that no plan picks may be removed: an
export that names it is then refused.
"""

from typing import NamedTuple


class StreamerVariant(NamedTuple):
    """The streamer's kernel for every card."""

    recipe: str
    tokens: int
    """A tile has this many rows of x."""
    channels: int
    """A tile has this many columns of the product."""
    depth: int
    """A stage has this many elements of k."""
    stages: int
    """The ring has this many stages, of which all but one are in flight at a time."""
    channel_warps: int
    """This many warps share out a tile's channels."""
    depth_warps: int
    """For each of those, this many warps share out a stage's depth."""
    vector: int
    """One load takes this many 16-bit words: 8, or 1 for rows that do not start on 16-byte boundaries."""
    has_stream_k: bool = True
    """Its loop and dequantizing together need more than 128 registers, which a block of 8 warps cannot spare."""
    transpose_w: bool = True
    """Whether the weights are `[n, k]`."""


class WgmmaVariant(NamedTuple):
    """The streamer's kernel for quantized weights on Hopper."""

    recipe: str
    tokens: int
    channels: int
    depth: int
    resident_blocks: int
    """At most so many share a multiprocessor."""
    is_persistent: bool
    """Few accumulators have room beside the ring, so a block can load its next tile while it writes one."""
    warp_strips: int = 1
    """A warp multiplies this many strips of 16 channels."""
    loaders: int = 2
    """The warps after those that multiply: 2, or 4. Half of them copy rows."""
    has_fp4_in_float16: bool = False
    """Whether it is compiled for FP4 weights against a float16 `x` too."""

    @property
    def has_stream_k(self) -> bool:
        return self.is_persistent


class TiledVariant(NamedTuple):
    tokens: int
    channels: int
    depth: int
    stages: int
    token_warps: int
    channel_warps: int
    vector: int
    resident_blocks: int
    """This many blocks share a multiprocessor's registers."""
    is_quantized: bool = False
    """Whether it is compiled for the quantized recipes, or else for floats and their weight gradient."""
    is_tf32: bool = False
    """Whether those floats are float32."""
    is_compressed: bool = False
    """Whether its only recipe is w12a16, whose stages would not fit the other quantized variant."""


ONE_WAVE = StreamerVariant("w12a16", 16, 32, 128, 4, 2, 2, 8, has_stream_k=False)
"""Only plans/one_wave.py picks this."""

STREAMER = (
    StreamerVariant("tf32", 16, 64, 64, 4, 2, 4, 8, transpose_w=False),
    StreamerVariant("tf32", 16, 128, 32, 4, 4, 1, 8, transpose_w=False),
    StreamerVariant("tf32", 32, 128, 32, 4, 4, 2, 8, transpose_w=False),
    StreamerVariant("tf32", 16, 32, 64, 6, 1, 4, 8),
    StreamerVariant("tf32", 16, 128, 32, 4, 4, 1, 8),
    StreamerVariant("tf32", 32, 128, 32, 4, 4, 2, 8),
    StreamerVariant("w16a16", 16, 32, 256, 4, 2, 4, 8, transpose_w=False),
    StreamerVariant("w16a16", 16, 64, 128, 4, 2, 4, 8, transpose_w=False),
    StreamerVariant("w16a16", 16, 128, 64, 4, 4, 1, 8, transpose_w=False),
    StreamerVariant("w16a16", 32, 64, 128, 4, 2, 4, 8, transpose_w=False),
    StreamerVariant("w16a16", 32, 128, 64, 4, 4, 2, 8, transpose_w=False),
    StreamerVariant("w16a16", 64, 128, 64, 4, 4, 2, 8, transpose_w=False),
    StreamerVariant("w16a16", 32, 64, 64, 2, 4, 2, 1, transpose_w=False),
    StreamerVariant("w16a16", 16, 32, 128, 6, 1, 4, 8),
    StreamerVariant("w16a16", 16, 128, 64, 4, 4, 1, 8),
    StreamerVariant("w16a16", 32, 64, 128, 4, 2, 4, 8),
    StreamerVariant("w16a16", 32, 128, 64, 4, 4, 2, 8),
    StreamerVariant("w16a16", 64, 128, 64, 4, 4, 2, 8),
    StreamerVariant("w16a16", 32, 64, 64, 2, 4, 2, 1),
    StreamerVariant("w8a16", 16, 64, 128, 4, 2, 2, 8),
    StreamerVariant("w8a16", 16, 64, 256, 4, 4, 2, 8, has_stream_k=False),
    StreamerVariant("w8a16", 32, 64, 128, 4, 2, 2, 8),
    StreamerVariant("w8a8", 16, 64, 128, 5, 2, 2, 8),
    StreamerVariant("w8a8", 32, 64, 128, 4, 2, 2, 8),
    StreamerVariant("w4a16", 16, 64, 256, 3, 2, 2, 8),
    StreamerVariant("w4a16", 32, 128, 128, 3, 4, 1, 8),
    ONE_WAVE,
    StreamerVariant("w12a16", 16, 64, 128, 3, 2, 2, 8),
    StreamerVariant("w12a16", 32, 128, 64, 3, 4, 1, 8),
    StreamerVariant("widened w4a8", 32, 128, 128, 3, 4, 1, 8),
)

WGMMA = (
    WgmmaVariant("w8a8", 16, 64, 128, 3, is_persistent=True),
    WgmmaVariant("w8a8", 32, 64, 128, 3, is_persistent=True),
    WgmmaVariant("w8a8", 32, 128, 128, 2, is_persistent=True),
    WgmmaVariant("w8a8", 64, 64, 128, 2, is_persistent=True),
    WgmmaVariant("w8a8", 64, 128, 128, 2, is_persistent=True),
    WgmmaVariant("w8a8", 128, 64, 128, 2, is_persistent=False),
    WgmmaVariant("w8a8", 128, 128, 128, 1, is_persistent=False),
    WgmmaVariant("w8a8", 128, 192, 128, 1, is_persistent=False, loaders=4),
    WgmmaVariant("w4a16", 16, 64, 128, 4, is_persistent=True, has_fp4_in_float16=True),
    WgmmaVariant("w4a16", 16, 128, 256, 2, is_persistent=True),
    WgmmaVariant("w4a16", 32, 64, 128, 3, is_persistent=True),
    WgmmaVariant("w4a16", 32, 128, 128, 2, is_persistent=True),
    WgmmaVariant("w4a16", 64, 128, 128, 2, is_persistent=True),
    WgmmaVariant("w4a16", 128, 128, 128, 1, is_persistent=True, has_fp4_in_float16=True),
    WgmmaVariant("w4a16", 64, 192, 128, 1, is_persistent=True, loaders=4, has_fp4_in_float16=True),
    WgmmaVariant("w4a16", 128, 192, 128, 1, is_persistent=False, loaders=4, has_fp4_in_float16=True),
    WgmmaVariant("w4a16", 16, 256, 128, 2, is_persistent=True, warp_strips=2),
    WgmmaVariant("w4a16", 48, 256, 128, 1, is_persistent=True, warp_strips=2, loaders=4),
    WgmmaVariant("w4a16", 64, 256, 128, 1, is_persistent=True, loaders=4),
    WgmmaVariant("w4a16", 128, 256, 64, 1, is_persistent=True, warp_strips=2, loaders=4),
    WgmmaVariant("w12a16", 16, 64, 128, 3, is_persistent=True),
    WgmmaVariant("w12a16", 32, 64, 128, 2, is_persistent=True),
    WgmmaVariant("w12a16", 64, 128, 64, 2, is_persistent=True, warp_strips=2),
    WgmmaVariant("w12a16", 128, 256, 64, 1, is_persistent=True, warp_strips=2, loaders=4),
    WgmmaVariant("w4a8", 16, 128, 128, 2, is_persistent=True),
    WgmmaVariant("w4a8", 32, 128, 128, 2, is_persistent=True),
    WgmmaVariant("w4a8", 64, 256, 128, 1, is_persistent=True, warp_strips=2, loaders=4),
)

TILED = (
    TiledVariant(16, 64, 16, 4, 1, 2, 8, 12),
    TiledVariant(32, 64, 16, 4, 1, 2, 8, 10),
    TiledVariant(64, 64, 32, 4, 2, 2, 8, 4),
    TiledVariant(128, 128, 32, 4, 2, 2, 8, 2),
    TiledVariant(128, 256, 32, 4, 2, 4, 8, 1),
    TiledVariant(16, 64, 16, 2, 1, 2, 1, 6),
    TiledVariant(64, 64, 32, 2, 2, 2, 1, 3),
    TiledVariant(128, 128, 128, 2, 2, 4, 8, 1, is_quantized=True),
    TiledVariant(32, 64, 16, 3, 1, 2, 8, 6, is_tf32=True),
    TiledVariant(64, 64, 16, 4, 2, 2, 8, 4, is_tf32=True),
    TiledVariant(128, 128, 16, 4, 2, 2, 8, 2, is_tf32=True),
    TiledVariant(128, 128, 64, 3, 2, 4, 8, 1, is_quantized=True, is_compressed=True),
)
