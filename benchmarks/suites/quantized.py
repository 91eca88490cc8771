"""FP8, INT4 and FP4 products. Each contender quantizes the same float operands, outside the timed call."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import checks, models
from benchmarks.case import Case, Comparison, Contender, Normal
from benchmarks.contenders import DEEP_GEMM, MEMORY, OURS

OURS_QUANTIZED = replace(OURS, module="ours_quantized")
CUBLAS_FP8 = Contender("cuBLAS blockwise", "torch", "cublas_fp8", "torch")
HUMMING = Contender("Humming", "torch", "humming", "humming")

FP8 = [(m, n, k) for n, k in [(7168, 2048), (4096, 7168), (2112, 7168), (24576, 1536)] for m in (16, 128, 4096)]
INT4 = [(m, n, k) for n, k in [(12288, 4096), (4096, 14336), (57344, 8192)] for m in (1, 16, 64, 256, 4096)]
FP4 = [(16, 12288, 4096), (4096, 12288, 4096)]
TINY_SHAPES = [(2, 128, 128), (96, 128, 128)]

# Results are compared with the product of the float operands, so these allow for the formats' rounding.
FP8_TOLERANCE, INT4_TOLERANCE = 0.06, 0.2
SMALL, LARGE, PER_CHANNEL = "m up to 64", "larger m", "per channel"
FP4_FORMATS = "mxfp4", "nvfp4"


def _dense(suite: str, variant: str, shape: tuple[int, int, int], bits: int, *peers: Contender) -> Case:
    m, n, k = shape
    return Case(
        suite,
        f"{m}x{n}x{k}",
        variant,
        f"dense_{suite}",
        {"x": Normal((m, k)), "w": Normal((k, n), k**-0.5)},
        checks.matmul,
        (OURS_QUANTIZED, *peers),
        flops=2 * m * n * k,
        bytes=n * k * bits // 8 if m < 256 else 0,
        tolerance=FP8_TOLERANCE if bits == 8 else INT4_TOLERANCE,
        cold=True,
        compression=16 / bits,
        batch=f"{suite} {n}x{k}",
        burst=0.01,
    )


def dense_fp8(shape: tuple[int, int, int]) -> Case:
    return _dense("fp8", "dense", shape, 8, DEEP_GEMM, CUBLAS_FP8)


def dense_int4(shape: tuple[int, int, int]) -> Case:
    return _dense("int4", SMALL if shape[0] <= 64 else LARGE, shape, 4, HUMMING)


def _grouped(name: str, model: models.Model, part: str, k: int, n: int) -> Case:
    sizes = models.group_sizes(model)
    operands = {"x": Normal((model.rows, k)), "w": Normal((model.experts, k, n), k**-0.5), "sizes": sizes}
    check, flops = partial(checks.product, sizes), 2 * model.rows * k * n
    contenders = OURS_QUANTIZED, DEEP_GEMM
    return Case("fp8", name, part, "product_fp8", operands, check, contenders, flops, tolerance=FP8_TOLERANCE)


def projections(name: str, model: models.Model) -> Iterator[Case]:
    yield _grouped(name, model, "up", model.hidden, 2 * model.intermediate)
    yield _grouped(name, model, "down", model.intermediate, model.hidden)


def _memory_bound(tiny: bool) -> Iterator[Case]:
    """Each has a twin that only moves as many bytes."""
    case = partial(Case, "fp8", flops=0, batch="fp8 memory")
    groups, m, n, k = (4, 16, 32, 16) if tiny else (32, 5120, 1280, 256)
    sizes, c = np.full(groups, m, np.int32), Normal((groups * m, n), dtype="float16")
    operands = {"x": Normal((groups * m, k)), "w": Normal((groups, k, n), k**-0.5), "sizes": sizes, "c": c}
    moved, name = groups * (m + n) * k + 2 * c.nbytes, f"{groups} x {m}x{n}x{k}"
    check = partial(checks.product, sizes)
    yield case(name, "beta=1", "plain", operands, check, (OURS_QUANTIZED,), bytes=moved, tolerance=0.1, updates="c")
    yield case(name, "read", "read", {"a": Normal((moved // 2048, 1024))}, checks.read, (MEMORY,), bytes=moved)

    rows, columns = (8, 128) if tiny else (32768, 7168)
    moved, name = 3 * rows * columns, f"{rows}x{columns}"
    a, as_many = Normal((rows, columns)), Normal((rows * 3 // 4, columns))
    yield case(name, "quantize", "quantize", {"a": a}, checks.copy, (OURS_QUANTIZED,), bytes=moved, tolerance=0.05)
    yield case(name, "copy", "copy", {"a": as_many}, checks.copy, (MEMORY,), bytes=moved)


def cases(tiny: bool) -> Iterator[Case]:
    for shape in TINY_SHAPES[:1] if tiny else FP8:
        blockwise = dense_fp8(shape)
        yield blockwise
        yield replace(blockwise, variant=PER_CHANNEL, op="dense_fp8_per_channel", contenders=(OURS_QUANTIZED,))
    for name, model in (models.TINY_MODELS if tiny else models.MODELS).items():
        yield from projections(name, model)
    yield from _memory_bound(tiny)

    for shape in TINY_SHAPES if tiny else INT4:
        yield dense_int4(shape)
    for format in FP4_FORMATS:
        for shape in TINY_SHAPES[:1] if tiny else FP4:
            yield replace(_dense("fp4", format, shape, 4, HUMMING), op=f"dense_{format}", batch=format)


COMPARISONS = [
    Comparison(
        "FP8, dense, against DeepGEMM",
        "fp8",
        {"dense": "dense"},
        (DEEP_GEMM.name,),
        0.98,
        0.93,
        headline="Dense GEMM in FP8",
    ),
    Comparison("FP8 per channel, against our blockwise FP8", "fp8", {PER_CHANNEL: "dense"}, (OURS.name,), None, 1.0),
    Comparison("FP8, dense, against cuBLAS", "fp8", {"dense": "dense"}, (CUBLAS_FP8.name,), 1.1, 0.9),
    Comparison(
        "FP8, grouped, against DeepGEMM",
        "fp8",
        {"up": "up", "down": "down"},
        (DEEP_GEMM.name,),
        1.0,
        0.92,
        headline="Grouped GEMM in FP8",
    ),
    Comparison("Plain FP8 added to c, against reading as much", "fp8", {"beta=1": "read"}, (MEMORY.name,), None, 0.82),
    Comparison("Quantizing to FP8, against moving as much", "fp8", {"quantize": "copy"}, (MEMORY.name,), None, 0.85),
    Comparison(
        "INT4, m up to 64, against Humming",
        "int4",
        {SMALL: SMALL},
        (HUMMING.name,),
        1.03,
        0.97,
        headline="Dense GEMM in INT4, up to 64 rows",
    ),
    Comparison(
        "INT4, larger m, against Humming",
        "int4",
        {LARGE: LARGE},
        (HUMMING.name,),
        1.03,
        0.97,
        headline="Dense GEMM in INT4, more rows",
    ),
    Comparison(
        "FP4, dense, against Humming",
        "fp4",
        {format: format for format in FP4_FORMATS},
        (HUMMING.name,),
        1.05,
        0.98,
        headline="Dense GEMM in FP4",
    ),
]
