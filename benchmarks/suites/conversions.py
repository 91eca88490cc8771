"""Quantizing, requantizing and dequantizing 537 million bfloat16 weights."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import checks
from benchmarks.case import Case, Comparison, Normal
from benchmarks.contenders import OURS

OURS_CONVERSIONS = replace(OURS, module="ours_conversions")
FORMATS = {"fp8": 8, "fp8_channel": 8, "int4": 4, "int4_32_zeros": 4, "int4_channel": 4, "mxfp4": 4, "nvfp4": 4}


def cases(tiny: bool) -> Iterator[Case]:
    a = Normal((2, 128, 64) if tiny else (128, 2048, 2048))
    for format, bits in {"int4": 4}.items() if tiny else FORMATS.items():
        for way in ("quantize", "requantize", "dequantize"):
            yield Case(
                "conversions",
                format,
                way,
                f"{way}_{format}",
                {"a": a},
                checks.copy,
                (OURS_CONVERSIONS,),
                flops=0,
                bytes=a.nbytes + a.nbytes * bits // 16,
                tolerance=0.04 if bits == 8 else 0.25,
                clock="wall",
                batch="conversions",
            )


COMPARISONS: list[Comparison] = []
