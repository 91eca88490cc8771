"""Other models, token counts and routings. A change that helps only the other suites' shapes shows here."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import models
from benchmarks.case import Case, Comparison
from benchmarks.contenders import DEEP_GEMM, OURS, PYTORCH
from benchmarks.models import Model
from benchmarks.suites import grouped, moe, quantized, small_m

MODELS = {
    "olmoe-1b-7b": Model(tokens=8192, hidden=2048, intermediate=1024, experts=64, top_k=8),
    "qwen3-235b-a22b": Model(tokens=4096, hidden=4096, intermediate=1536, experts=128, top_k=8),
    "deepseek-v2-lite": Model(tokens=8192, hidden=2048, intermediate=1408, experts=64, top_k=6),
    "qwen3-30b-a3b t=2048": models.MODELS["qwen3-30b-a3b"]._replace(tokens=2048),
    "gpt-oss-20b t=16384": models.MODELS["gpt-oss-20b"]._replace(tokens=16384),
    "qwen3-30b-a3b skewed": models.MODELS["qwen3-30b-a3b"]._replace(skewed=True),
    "mixtral-8x7b skewed": models.MODELS["mixtral-8x7b"]._replace(skewed=True),
}
TINY_MODELS = {"tiny skewed": models.TINY_MODELS["tiny"]._replace(skewed=True)}
LLAMA_3_8B = [(6144, 4096), (28672, 4096), (4096, 14336)]  # n and k

_PEERS = {
    OURS.name,
    PYTORCH.name,
    DEEP_GEMM.name,
    quantized.HUMMING.name,
    small_m.CUBLAS_KN.name,
    small_m.CUBLAS_NK.name,
}


def _cases(tiny: bool) -> Iterator[Case]:
    if tiny:
        yield from (moe.forward_case("moe", name, model) for name, model in TINY_MODELS.items())
        return
    for name, model in MODELS.items():
        yield from (case for case in grouped.projections(name, model) if case.variant in grouped.AGAINST_PEERS)
        yield from moe.layers(name, model)
        yield from quantized.projections(name, model)
    for n, k in LLAMA_3_8B:
        yield small_m.flat((4, n, k))
        yield from (quantized.dense_fp8((m, n, k)) for m in (64, 2048))
        yield from (quantized.dense_int4((m, n, k)) for m in (4, 48, 1024))


def cases(tiny: bool) -> Iterator[Case]:
    for case in _cases(tiny):
        contenders = tuple(contender for contender in case.contenders if contender.name in _PEERS)
        yield replace(case, suite=f"nearby-{case.suite}", contenders=contenders)


COMPARISONS: list[Comparison] = [
    replace(
        each,
        title=f"{each.title}, on nearby shapes",
        suite=f"nearby-{each.suite}",
        mean_goal=None,
        lowest_goal=None,
        headline=None,
    )
    for suite in (grouped, moe, small_m, quantized)
    for each in suite.COMPARISONS
    if each.lowest_goal and _PEERS.intersection(each.peers)
]
