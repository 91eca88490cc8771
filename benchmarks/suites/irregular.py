"""Work that is not shaped like a transformer's: tiny groups, odd row lengths, and problems of mixed sizes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from benchmarks import checks
from benchmarks.case import Case, Comparison, Contender, Normal
from benchmarks.contenders import OURS

OURS_IRREGULAR = replace(OURS, module="ours_irregular")
XLA = Contender("XLA", "jax", "xla_irregular", "jax")

ATOMIC, ORDERED, TENFOLD = "atomic", "deterministic", "ten times the groups"
INTO_ONE = "deterministic, all into one row"
NARROW, PADDED, MIXED = "narrow loads", "padded", "mixed sizes"


def _tiny_groups(groups: int, m: int, n: int, k: int, rows: int) -> Iterator[Case]:
    def case(variant: str, op: str, count: int, *peers: Contender) -> Case:
        gather, scatter = np.random.default_rng(0).integers(rows, size=(2, count * m), dtype=np.int32)
        scatter *= variant != INTO_ONE
        operands = {"x": Normal((rows, k)), "w": Normal((count, k, n), k**-0.5), "row_scale": Normal((count * m,))}
        indices = {"sizes": np.full(count, m, np.int32), "gather": gather, "scatter": scatter}
        model, flops = f"{groups} x {m}x{n}x{k} into {rows}", 2 * count * m * n * k
        contenders = OURS_IRREGULAR, *peers
        return Case(
            "irregular",
            model,
            variant,
            op,
            operands | indices,
            checks.scattered,
            contenders,
            flops,
            clock="wall",
            cold=True,
        )

    yield case(ATOMIC, "scatter_atomically", groups, XLA)
    yield case(ORDERED, "scatter_in_order", groups, XLA)
    yield case(INTO_ONE, "scatter_in_order", groups)
    yield case(TENFOLD, "scatter_atomically", 10 * groups)


def _odd_rows(groups: int, m: int, n: int, k: int) -> Iterator[Case]:
    sizes = np.full(groups, m, np.int32)
    operands = {"x": Normal((groups * m, k)), "w": Normal((groups, k, n), k**-0.5), "sizes": sizes}
    model, check = f"{groups} x {m}x{n}x{k}", partial(checks.product, sizes)
    for variant, op in ((NARROW, "product"), (PADDED, "padded_product")):
        yield Case("irregular", model, variant, op, operands, check, (OURS_IRREGULAR,), 2 * groups * m * n * k)


def _mixed(count: int, longest: int) -> Case:
    rng = np.random.default_rng(0)
    sides = rng.integers(16, longest + 1, (count, 3)).tolist()
    operands = {
        f"{name}{i}": rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
        for i, (m, k, n) in enumerate(sides)
        for name, shape in (("x", (m, k)), ("w", (k, n)))
    }
    flops = sum(2 * m * k * n for m, k, n in sides)
    return Case("irregular", f"{count} problems", MIXED, "multi", operands, checks.multi, (OURS_IRREGULAR, XLA), flops)


def cases(tiny: bool) -> Iterator[Case]:
    for groups in [(8, 4, 16, 8, 8)] if tiny else [(1024, 32, 256, 8, 8192), (16384, 32, 64, 8, 65536)]:
        yield from _tiny_groups(*groups)
    odd = [(64, 128, 1001, 43), (64, 48, 1001, 1001), (64, 128, 1001, 1001), (16, 512, 1001, 1001)]
    for shape in [(2, 4, 21, 11)] if tiny else odd:
        yield from _odd_rows(*shape)
    yield _mixed(2, 24) if tiny else _mixed(64, 512)


_comparison = partial(Comparison, suite="irregular", peers=(XLA.name,))
COMPARISONS = [
    _comparison(
        "Tiny groups, against XLA's batched product", variants={ATOMIC: ATOMIC}, lowest_goal=1.5, headline="Tiny groups"
    ),
    # No headline: it measures how slow XLA's deterministic scatter is, which a user would find a way around.
    _comparison("Tiny groups, deterministic, against XLA's", variants={ORDERED: ORDERED}, lowest_goal=1.0),
    _comparison(
        "Ten times the tiny groups, against ten times our time",
        variants={TENFOLD: ATOMIC},
        peers=(OURS.name,),
        lowest_goal=0.9,
        repeats=10,
    ),
    _comparison("Odd row lengths, against ours on padded copies", variants={NARROW: PADDED}, peers=(OURS.name,)),
    _comparison(
        "Problems of mixed sizes, against a loop of jnp.dot",
        variants={MIXED: MIXED},
        lowest_goal=2.0,
        headline="Problems of mixed sizes",
    ),
]
