"""The tile shapes that the kernels are compiled for.

The build runs this file by its path and writes the rows as C++, so it imports nothing from JAX or the package. Exported
programs name rows by their pairing and tile, so a row that a release could pick must stay.

A pairing is the formats of both factors: "kn" or "nk" for 16-bit weights in either order, "fp8" or "nibbles" (any
4-bit format) against 16-bit tokens, or "fp8 both".
"""

from typing import NamedTuple


class StreamerVariant(NamedTuple):
    """The streamer's kernel for every card."""

    pairing: str
    tokens: int
    """Rows of x in a tile."""
    channels: int
    """Columns of the product in a tile."""
    depth: int
    """Elements of k in a stage."""
    stages: int
    """In the ring. All but one are in flight at a time."""
    channel_warps: int
    """The warps that share out a tile's channels."""
    depth_warps: int
    """For each of those, the warps that share out a stage's depth."""
    vector: int
    """Elements in one load: 8, or 1 for rows that do not start on 16-byte boundaries."""
    has_stream_k: bool = True
    """Its loop and dequantizing together need more than 128 registers, which a block of 8 warps cannot spare."""


class WgmmaVariant(NamedTuple):
    """The streamer's kernel for quantized weights on Hopper."""

    pairing: str
    tokens: int
    channels: int
    depth: int
    resident_blocks: int
    """At most so many share a multiprocessor."""
    is_persistent: bool
    """Small sums have room beside the ring, so a block can load its next tile while it writes one."""
    warp_strips: int = 1
    """How many times 16 channels a warp multiplies."""
    loaders: int = 2
    """The warps after those that multiply: 2, or 4. Half of them copy rows."""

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
    """How many share a multiprocessor's registers."""
    is_quantized: bool = False
    """Whether it is compiled for the quantized pairings, or else for the 16-bit ones and the weight gradient."""


STREAMER = (
    StreamerVariant("kn", 16, 32, 256, 4, 2, 4, 8),
    StreamerVariant("kn", 16, 64, 128, 4, 2, 4, 8),
    StreamerVariant("kn", 16, 128, 64, 4, 4, 1, 8),
    StreamerVariant("kn", 32, 64, 128, 4, 2, 4, 8),
    StreamerVariant("kn", 32, 128, 64, 4, 4, 2, 8),
    StreamerVariant("kn", 64, 128, 64, 4, 4, 2, 8),
    StreamerVariant("kn", 32, 64, 64, 2, 4, 2, 1),
    StreamerVariant("nk", 16, 32, 128, 6, 1, 4, 8),
    StreamerVariant("nk", 16, 128, 64, 4, 4, 1, 8),
    StreamerVariant("nk", 32, 64, 128, 4, 2, 4, 8),
    StreamerVariant("nk", 32, 128, 64, 4, 4, 2, 8),
    StreamerVariant("nk", 64, 128, 64, 4, 4, 2, 8),
    StreamerVariant("nk", 32, 64, 64, 2, 4, 2, 1),
    StreamerVariant("fp8", 16, 64, 128, 4, 2, 2, 8),
    StreamerVariant("fp8", 16, 64, 256, 4, 4, 2, 8, has_stream_k=False),
    StreamerVariant("fp8", 32, 64, 128, 4, 2, 2, 8),
    StreamerVariant("fp8 both", 16, 64, 128, 5, 2, 2, 8),
    StreamerVariant("fp8 both", 32, 64, 128, 4, 2, 2, 8),
    StreamerVariant("nibbles", 16, 64, 256, 3, 2, 2, 8),
    StreamerVariant("nibbles", 32, 128, 128, 3, 4, 1, 8),
)

WGMMA = (
    WgmmaVariant("fp8 both", 16, 64, 128, 3, is_persistent=True),
    WgmmaVariant("fp8 both", 32, 64, 128, 3, is_persistent=True),
    WgmmaVariant("fp8 both", 32, 128, 128, 2, is_persistent=True),
    WgmmaVariant("fp8 both", 64, 64, 128, 2, is_persistent=True),
    WgmmaVariant("fp8 both", 64, 128, 128, 2, is_persistent=True),
    WgmmaVariant("fp8 both", 128, 64, 128, 2, is_persistent=False),
    WgmmaVariant("fp8 both", 128, 128, 128, 1, is_persistent=False),
    WgmmaVariant("fp8 both", 128, 192, 128, 1, is_persistent=False, loaders=4),
    WgmmaVariant("nibbles", 16, 64, 128, 4, is_persistent=True),
    WgmmaVariant("nibbles", 16, 128, 256, 2, is_persistent=True),
    WgmmaVariant("nibbles", 32, 64, 128, 3, is_persistent=True),
    WgmmaVariant("nibbles", 32, 128, 128, 2, is_persistent=True),
    WgmmaVariant("nibbles", 64, 128, 128, 2, is_persistent=True),
    WgmmaVariant("nibbles", 128, 128, 128, 1, is_persistent=True),
    WgmmaVariant("nibbles", 64, 192, 128, 1, is_persistent=True, loaders=4),
    WgmmaVariant("nibbles", 128, 192, 128, 1, is_persistent=False, loaders=4),
    WgmmaVariant("nibbles", 16, 256, 128, 2, is_persistent=True, warp_strips=2),
    WgmmaVariant("nibbles", 48, 256, 128, 1, is_persistent=True, warp_strips=2, loaders=4),
    WgmmaVariant("nibbles", 64, 256, 128, 1, is_persistent=True, loaders=4),
    WgmmaVariant("nibbles", 128, 256, 64, 1, is_persistent=True, warp_strips=2, loaders=4),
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
)
