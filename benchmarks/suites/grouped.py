"""The grouped GEMMs of an expert layer, their gradients, and a shallow product that is bound by memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import checks, models
from benchmarks.case import Case, Comparison, Contender, Normal
from benchmarks.contenders import CUBLAS, DEEP_GEMM, LAX, OURS, PALLAS, PYTORCH, TOKAMAX, TOKAMAX_TUNED

# lax.ragged_dot does the work of every group for every row, so it runs only where the groups are few.
MAX_LAX_GROUPS = 8

AGAINST_PEERS = "up", "down", "up weight gradient", "down weight gradient"
AS_ON_AMPERE = "up, as on Ampere"


def _projection(name: str, model: models.Model, part: str, k: int, n: int) -> Iterator[Case]:
    sizes = models.group_sizes(model)
    operands = {"x": Normal((model.rows, k)), "w": Normal((model.experts, k, n), k**-0.5), "sizes": sizes}
    dy = Normal((model.rows, n))

    def case(variant: str, op: str, peers: list[Contender], **extra: Normal | np.ndarray) -> Case:
        check = partial(getattr(checks, op), sizes)
        return Case("grouped", name, variant, op, operands | extra, check, (OURS, *peers), 2 * model.rows * k * n)

    peers = [PYTORCH, DEEP_GEMM]
    if part == "up":
        peers += [TOKAMAX, LAX] if model.experts <= MAX_LAX_GROUPS else [TOKAMAX]
        peers += [] if name in models.TINY_MODELS else [TOKAMAX_TUNED, PALLAS]  # Their tiles need a GPU.
    yield case(part, "product", peers)
    yield case(f"{part} weight gradient", "weight_gradient", [PYTORCH], dy=dy)
    yield case(f"{part} input gradient", "input_gradient", [], dy=dy)
    if part == "up":
        tokens = models.sorted_slots(model) // model.top_k
        yield case("up with gather", "product", [], x=Normal((model.tokens, k)), gather=tokens)
        yield replace(case(AS_ON_AMPERE, "product", []), op="product_as_on_ampere")


def projections(name: str, model: models.Model) -> Iterator[Case]:
    yield from _projection(name, model, "up", model.hidden, 2 * model.intermediate)
    yield from _projection(name, model, "down", model.intermediate, model.hidden)


def _accumulate(groups: int, m: int, n: int, k: int) -> Iterator[Case]:
    sizes = np.full(groups, m, np.int32)
    x, w, c = Normal((groups * m, k)), Normal((groups, k, n), k**-0.5), Normal((groups * m, n))
    operands, check = {"x": x, "w": w, "sizes": sizes}, partial(checks.product, sizes)
    flops, moved = 2 * groups * m * n * k, x.nbytes + w.nbytes + c.nbytes
    case = partial(Case, "accumulate", f"{groups} x {m}x{n}x{k}", op="product", check=check, flops=flops)
    contenders = OURS, CUBLAS
    yield case("beta=0", operands=operands, contenders=contenders, bytes=moved)
    yield case("beta=1", operands=operands | {"c": c}, contenders=contenders, bytes=moved + c.nbytes, updates="c")


def cases(tiny: bool) -> Iterator[Case]:
    for name, model in (models.TINY_MODELS if tiny else models.MODELS).items():
        yield from projections(name, model)
    yield from _accumulate(4, 16, 32, 16) if tiny else _accumulate(32, 5120, 1280, 256)


COMPARISONS = [
    Comparison(
        "Grouped GEMMs and weight gradients, against the faster of PyTorch and DeepGEMM",
        "grouped",
        {variant: variant for variant in AGAINST_PEERS},
        (PYTORCH.name, DEEP_GEMM.name),
        mean_goal=1.0,
        lowest_goal=0.95,
        headline="Grouped GEMM",
    ),
    Comparison(
        "Up products, against the fastest of Tokamax and Pallas",
        "grouped",
        {"up": "up"},
        (TOKAMAX_TUNED.name, PALLAS.name, TOKAMAX.name),
        headline="Grouped GEMM among JAX's kernels",
        peers_only=True,
    ),
    Comparison("Up products, against lax.ragged_dot", "grouped", {"up": "up"}, (LAX.name,)),
    Comparison(
        "Input gradients, against our forward product",
        "grouped",
        {"up input gradient": "up", "down input gradient": "down"},
        (OURS.name,),
        lowest_goal=0.95,
    ),
    Comparison(
        "Up products with a gather, against ours without",
        "grouped",
        {"up with gather": "up"},
        (OURS.name,),
        lowest_goal=0.9,
    ),
    Comparison(
        "Up products on the tiled kernels, against ours for Hopper",
        "grouped",
        {AS_ON_AMPERE: "up"},
        (OURS.name,),
        lowest_goal=0.5,
    ),
    Comparison(
        "Shallow product, against cuBLAS",
        "accumulate",
        {"beta=0": "beta=0"},
        (CUBLAS.name,),
        lowest_goal=1.0,
        headline="Shallow product",
    ),
    Comparison(
        "Shallow product added to c, against cuBLAS",
        "accumulate",
        {"beta=1": "beta=1"},
        (CUBLAS.name,),
        lowest_goal=1.15,
        headline="Shallow product added to c",
    ),
]
