"""The streamer's compiled variants, and the plan that names one of them and a partition."""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

from jax import ShapeDtypeStruct

from jax_cutlass._cuda.operands import ALIGNMENT


class Variant(NamedTuple):
    """A row of the table in cpp/kernels/streamer/variants.h, which explains the fields."""

    format: str
    tokens: int
    channels: int
    depth: int
    stages: int
    channel_warps: int
    depth_warps: int
    vector: int

    @property
    def is_quantized(self) -> bool:
        return self.format not in ("kn", "nk")

    @property
    def warps(self) -> int:
        return self.channel_warps * self.depth_warps

    @property
    def has_stream_k(self) -> bool:
        return not self.is_quantized or self.warps <= 4

    def __str__(self) -> str:
        return f"{self.format.split()[0] + ' ' if self.is_quantized else ''}{self.tokens}x{self.channels}x{self.depth}"


VARIANTS = (
    Variant("kn", 16, 32, 256, 4, 2, 4, 8),
    Variant("kn", 16, 64, 128, 4, 2, 4, 8),
    Variant("kn", 16, 128, 64, 4, 4, 1, 8),
    Variant("kn", 32, 64, 128, 4, 2, 4, 8),
    Variant("kn", 32, 128, 64, 4, 4, 2, 8),
    Variant("kn", 64, 128, 64, 4, 4, 2, 8),
    Variant("kn", 32, 64, 64, 2, 4, 2, 1),
    Variant("nk", 16, 32, 128, 6, 1, 4, 8),
    Variant("nk", 16, 128, 64, 4, 4, 1, 8),
    Variant("nk", 32, 64, 128, 4, 2, 4, 8),
    Variant("nk", 32, 128, 64, 4, 4, 2, 8),
    Variant("nk", 64, 128, 64, 4, 4, 2, 8),
    Variant("nk", 32, 64, 64, 2, 4, 2, 1),
    Variant("fp8", 16, 64, 128, 4, 2, 2, 8),
    Variant("fp8", 16, 64, 256, 4, 4, 2, 8),
    Variant("fp8", 32, 64, 128, 4, 2, 2, 8),
    Variant("fp8 both", 16, 64, 128, 5, 2, 2, 8),
    Variant("fp8 both", 32, 64, 128, 4, 2, 2, 8),
    Variant("int4", 16, 64, 256, 3, 2, 2, 8),
    Variant("int4", 32, 128, 128, 3, 4, 1, 8),
)


class WgmmaVariant(NamedTuple):
    """A row of its second table, for Hopper."""

    format: str
    tokens: int
    channels: int
    depth: int
    resident_blocks: int

    @property
    def is_persistent(self) -> bool:
        return self.tokens * self.channels <= 4096

    @property
    def has_stream_k(self) -> bool:
        return self.format == "int4" and self.tokens <= 16

    def __str__(self) -> str:
        return f"wgmma {self.format.split()[0]} {self.tokens}x{self.channels}x{self.depth}"


WGMMA_VARIANTS = (
    WgmmaVariant("fp8 both", 16, 64, 128, 3),
    WgmmaVariant("fp8 both", 32, 64, 128, 3),
    WgmmaVariant("fp8 both", 64, 64, 128, 2),
    WgmmaVariant("fp8 both", 128, 64, 128, 2),
    WgmmaVariant("fp8 both", 128, 128, 128, 1),
    WgmmaVariant("int4", 16, 64, 128, 4),
    WgmmaVariant("int4", 16, 128, 256, 2),
    WgmmaVariant("int4", 32, 64, 128, 4),
    WgmmaVariant("int4", 64, 128, 128, 2),
    WgmmaVariant("int4", 128, 128, 128, 1),
)


AnyVariant = TypeVar("AnyVariant", Variant, WgmmaVariant)


@dataclasses.dataclass(frozen=True)
class Plan(Generic[AnyVariant]):
    variant: AnyVariant
    split: int = 1
    """Split-K: how many blocks of a cluster share each tile."""
    stream_blocks: int = 0
    """Stream-K, unless 0: how many blocks share all the tiles' steps evenly. A second launch adds up their parts."""

    @property
    def partials(self) -> ShapeDtypeStruct | None:
        shape = (self.stream_blocks, 2, self.variant.tokens * self.variant.channels)
        return ShapeDtypeStruct(shape, "float32") if self.stream_blocks else None

    @property
    def attributes(self) -> dict[str, int]:
        tile = {name: getattr(self.variant, name) for name in ("tokens", "channels", "depth")}
        wgmma = isinstance(self.variant, WgmmaVariant)
        return tile | {"transpose_w": self.variant.format != "kn", "split": self.split, "wgmma": wgmma}

    @property
    def launches(self) -> int:
        return 2 if self.stream_blocks else 1

    def __str__(self) -> str:
        is_narrow = isinstance(self.variant, Variant) and self.variant.vector == 1
        notes = [
            f"small-m streamer {self.variant}",
            f"narrow loads for sizes that are not multiples of {ALIGNMENT}" if is_narrow else "",
            f"split-K over {self.split} blocks" if self.split > 1 else "",
            f"stream-K over {self.stream_blocks} blocks" if self.stream_blocks else "",
        ]
        return ", ".join(filter(None, notes))
