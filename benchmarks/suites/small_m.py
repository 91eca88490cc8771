"""Decode-time products, which are bound by reading the weights, and the way from there to large m."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import checks
from benchmarks.case import Case, Comparison, Contender, Normal
from benchmarks.contenders import JNP_DOT, OURS

OURS_DENSE = replace(OURS, module="ours_dense")
CUBLAS_KN = Contender("cuBLAS [k, n]", "torch", "cublas_kn", "torch")
CUBLAS_NK = Contender("cuBLAS [n, k]", "torch", "cublas_nk", "torch")

KN, NK, DEFAULT = "[k, n]", "[n, k]", "default dispatch"

FLAT = [(m, n, k) for n, k in [(12288, 4096), (4096, 12288), (4096, 4096)] for m in (1, 8, 16)]
ROWS = [(2**power, 12288, 4096) for power in range(13)]
TINY_SHAPES = [(2, 64, 32)]


def _dense(suite: str, variant: str, op: str, shape: tuple[int, int, int], *peers: Contender) -> Case:
    m, n, k = shape
    x, w = Normal((m, k)), Normal((k, n), k**-0.5)
    return Case(
        suite,
        f"{m}x{n}x{k}",
        variant,
        op,
        {"x": x, "w": w},
        checks.matmul,
        (OURS_DENSE, *peers),
        flops=2 * m * n * k,
        bytes=w.nbytes if m < 256 else 0,  # An H100 does about 256 operations in the time that it reads a byte.
        cold=True,
        batch=f"{suite} {variant}",
        burst=0.01,
    )


def flat(shape: tuple[int, int, int]) -> Case:
    return _dense("flat", KN, "dense", shape, CUBLAS_KN, CUBLAS_NK)


def cases(tiny: bool) -> Iterator[Case]:
    for shape in TINY_SHAPES if tiny else FLAT:
        yield flat(shape)
        yield _dense("flat", NK, "dense_transposed", shape)
    for shape in TINY_SHAPES if tiny else ROWS:
        yield _dense("rows", DEFAULT, "dense_by_default", shape, JNP_DOT)


_CUBLAS = CUBLAS_KN.name, CUBLAS_NK.name
COMPARISONS = [
    Comparison(
        "Small m, against cuBLAS in its better layout",
        "flat",
        {KN: KN},
        _CUBLAS,
        1.0,
        0.97,
        headline="Dense, m up to 16",
    ),
    Comparison("Small m, ours from [n, k] weights, against cuBLAS in its better layout", "flat", {NK: KN}, _CUBLAS),
    Comparison(
        "Dense products from m = 1 to 4096, against jnp.dot",
        "rows",
        {DEFAULT: DEFAULT},
        (JNP_DOT.name,),
        lowest_goal=0.95,
        headline="Dense, m from 1 to 4096",
    ),
]
