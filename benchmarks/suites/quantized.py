"""FP8 and INT4 products and layers. Each contender quantizes the same float operands, outside the timed call."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import checks, models
from benchmarks.case import Case, Comparison, Contender, Normal
from benchmarks.contenders import DEEP_GEMM, OURS
from benchmarks.suites import small_m
from benchmarks.suites.moe import FORWARD, TRAINING, forward_case

OURS_QUANTIZED = replace(OURS, module="ours_quantized")
CUBLAS_FP8 = Contender("cuBLAS blockwise", "torch", "cublas_fp8", "torch")
HUMMING = Contender("Humming", "torch", "humming", "humming")
MEMORY = Contender("XLA", "jax", "memory", "jax")

FP8 = [(m, n, k) for n, k in [(7168, 2048), (4096, 7168), (2112, 7168), (24576, 1536)] for m in (16, 128, 4096)]
INT4 = [(m, n, k) for n, k in [(12288, 4096), (4096, 14336), (57344, 8192)] for m in (1, 16, 64, 256, 4096)]
TINY_SHAPES = [(2, 128, 128), (96, 128, 128)]

# Results are compared with the product of the float operands, so these allow for the formats' rounding.
FP8_TOLERANCE, INT4_TOLERANCE = 0.06, 0.2
SMALL, LARGE = "m up to 64", "larger m"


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


def _layers(suite: str, name: str, model: models.Model, training: bool) -> Iterator[Case]:
    plain = replace(forward_case(suite, name, model), contenders=(OURS,), batch=f"{suite} layers")
    tolerance = 4 * FP8_TOLERANCE if suite == "fp8" else 3 * INT4_TOLERANCE
    quantized = replace(plain, contenders=(OURS_QUANTIZED,), tolerance=tolerance)
    yield replace(plain, variant=f"bf16 {FORWARD}")
    yield replace(quantized, op=f"moe_{suite}")
    if training:
        backward = {"flops": 3 * plain.flops, "cotangent": Normal((model.tokens, model.hidden))}
        yield replace(plain, variant=f"bf16 {TRAINING}", **backward)
        yield replace(quantized, variant=TRAINING, op="moe_quantizing", **backward)


def cases(tiny: bool) -> Iterator[Case]:
    for shape in TINY_SHAPES[:1] if tiny else FP8:
        yield dense_fp8(shape)
    for name, model in (models.TINY_MODELS if tiny else models.MODELS).items():
        yield from projections(name, model)
    yield from _memory_bound(tiny)
    name = "tiny" if tiny else "deepseek-v3/8"
    yield from _layers("fp8", name, (models.TINY_MODELS | models.MODELS)[name], training=True)

    for shape in TINY_SHAPES if tiny else INT4:
        yield dense_int4(shape)
    for name, model in (small_m.TINY_DECODE if tiny else small_m.DECODE).items():
        yield from _layers("int4", name, model, training=False)


def _against_bf16(title: str, suite: str, variant: str, goal: float) -> Comparison:
    return Comparison(f"{title}, against our bfloat16", suite, {variant: f"bf16 {variant}"}, (OURS.name,), None, goal)


COMPARISONS = [
    Comparison(
        "FP8, dense, against DeepGEMM", "fp8", {"dense": "dense"}, (DEEP_GEMM.name,), 0.95, 0.88, headline="FP8, dense"
    ),
    Comparison("FP8, dense, against cuBLAS", "fp8", {"dense": "dense"}, (CUBLAS_FP8.name,), 1.1, 0.9),
    Comparison(
        "FP8, grouped, against DeepGEMM",
        "fp8",
        {"up": "up", "down": "down"},
        (DEEP_GEMM.name,),
        1.0,
        0.92,
        headline="FP8, grouped",
    ),
    Comparison("Plain FP8 added to c, against reading as much", "fp8", {"beta=1": "read"}, (MEMORY.name,), None, 0.82),
    Comparison("Quantizing to FP8, against moving as much", "fp8", {"quantize": "copy"}, (MEMORY.name,), None, 0.85),
    _against_bf16("FP8 layer, forward", "fp8", FORWARD, 1.5),
    _against_bf16("FP8 layer, forward and backward", "fp8", TRAINING, 1.1),
    Comparison(
        "INT4, m up to 64, against Humming",
        "int4",
        {SMALL: SMALL},
        (HUMMING.name,),
        1.0,
        0.92,
        headline="INT4, m up to 64",
    ),
    Comparison(
        "INT4, larger m, against Humming",
        "int4",
        {LARGE: LARGE},
        (HUMMING.name,),
        0.92,
        0.85,
        headline="INT4, larger m",
    ),
    _against_bf16("INT4 layer at decode sizes, groups of 32", "int4", FORWARD, 2.5),
]
