"""Inputs on which a plan made for the usual case falls off a cliff, most beside a twin that is the usual case."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import checks, models
from benchmarks.case import Case, Comparison, Normal
from benchmarks.contenders import OURS
from benchmarks.suites import inference
from benchmarks.suites.irregular import OURS_IRREGULAR


def _product(variant: str, m: int, n: int, k: int, groups: int, op: str = "product", **extra: Any) -> Case:
    sizes = np.random.default_rng(0).multinomial(m, np.full(groups, 1 / groups)).astype(np.int32)
    operands = {"x": Normal((m, k)), "w": Normal((groups, k, n), k**-0.5), "sizes": sizes, **extra}
    name, check = f"{m}x{n}x{k}, {groups} groups", partial(getattr(checks, op), sizes)
    return Case(
        "cliffs", name, variant, op, operands, check, (OURS,), 2 * m * n * k, clock="wall", cold=True, batch="cliffs"
    )


def _scattered(variant: str, scatter: np.ndarray, n: int, k: int, groups: int, **options: int) -> Case:
    case = _product(variant, len(scatter), n, k, groups, "scattered_product", scatter=scatter.astype(np.int32))
    return replace(case, contenders=(OURS_IRREGULAR,), options=options)


def _layer(variant: str, name: str, model: models.Model, routing: str, format: str = "bf16") -> Case:
    case = inference.served("cliffs", name, variant, inference.experts_of(model, format), models.routed(model, routing))
    return replace(case, batch="cliffs in layers")


def cases(tiny: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    if tiny:
        yield replace(_scattered("spread", rng.integers(8, size=32), 8, 8, 2, num_rows=8), cold=False)
        return
    spread = rng.integers(16384, size=65536)
    piled = np.where(rng.random(len(spread)) < 0.5, 7, spread)
    yield _scattered("scattered into 16,384 rows", spread, 512, 512, 8, num_rows=16384)
    yield _scattered("the same, half into one row", piled, 512, 512, 8, num_rows=16384)
    yield _scattered(
        "unique, into 262,144 rows", rng.permutation(262144)[:2048], 128, 512, 128, num_rows=262144, unique_indices=True
    )
    for variant, n, k in ("aligned", 4096, 4096), ("odd k", 4096, 4095), ("odd n", 4092, 4096):
        yield _product(variant, 2048, n, k, 8)
    yield _product("weight gradient, long groups", 262144, 256, 256, 4, "weight_gradient", dy=Normal((262144, 256)))
    yield _product("long k", 256, 512, 32768, 4)

    name, qwen = "qwen3-30b-a3b", models.MODELS["qwen3-30b-a3b"]
    unmapped = _layer("one call", name, qwen._replace(tokens=16), "even")
    yield unmapped
    yield replace(unmapped, variant="under vmap", op="serve_each_token")
    yield _layer("evenly routed", name, qwen._replace(tokens=512), "even")
    yield _layer("all to the same 8 experts", name, qwen._replace(tokens=512), "all the same")
    shard = models.MODELS["deepseek-v3/8"]._replace(tokens=128, experts=16)
    yield _layer("INT4, the others' ids -1", "deepseek-v3/16", shard, "mostly masked", "int4-128")


COMPARISONS: list[Comparison] = []
