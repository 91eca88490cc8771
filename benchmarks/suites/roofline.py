"""Our layer over batch sizes, formats and routings, and the two limits of the card that bound it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import checks, models
from benchmarks.case import Case, Comparison, Normal
from benchmarks.contenders import JNP_DOT, MEMORY
from benchmarks.suites import inference

TOKENS = 1, 4, 16, 64, 256, 1024, 4096
FORMATS = "bf16", "fp8", "int4-128", "mxfp4"
LIMITS, BANDWIDTH, ARITHMETIC = "limits", "read", "product"


def _limits(tiny: bool) -> Iterator[Case]:
    case = partial(Case, "roofline", LIMITS, clock="wall")
    a = Normal((8 if tiny else 2**20, 1024))
    yield case(BANDWIDTH, "read", {"a": a}, checks.read, (MEMORY,), flops=0, bytes=a.nbytes)
    side = 32 if tiny else 8192
    operands = {"x": Normal((side, side)), "w": Normal((side, side), side**-0.5)}
    yield case(ARITHMETIC, "dense_by_cublas", operands, checks.matmul, (JNP_DOT,), flops=2 * side**3)


def cases(tiny: bool) -> Iterator[Case]:
    yield from _limits(tiny)
    for name, model in (inference.TINY_MODELS if tiny else inference.MODELS).items():
        for format in FORMATS[:1] if tiny else FORMATS:
            experts = inference.experts_of(model, format)
            for routing in models.ROUTINGS[-1:] if tiny else models.ROUTINGS:
                for tokens in (16,) if tiny else TOKENS:
                    ids = models.routed(model._replace(tokens=tokens), routing)
                    case = inference.served("roofline", name, f"{format}, {routing}", experts, ids)
                    yield replace(case, burst=0.004)


COMPARISONS: list[Comparison] = []
