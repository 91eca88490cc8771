"""A whole SwiGLU expert layer, from unsorted expert ids to the combined output."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import checks, models
from benchmarks.case import Case, Comparison, Normal
from benchmarks.contenders import OURS, PYTORCH, SONIC, TOKAMAX

FORWARD, TRAINING = "forward", "forward and backward"


def forward_case(suite: str, name: str, model: models.Model) -> Case:
    tokens, hidden, intermediate, experts, top_k, _ = model
    operands = {
        "x": Normal((tokens, hidden)),
        "w_in": Normal((experts, hidden, 2 * intermediate), hidden**-0.5),
        "w_out": Normal((experts, intermediate, hidden), intermediate**-0.5),
        "expert_ids": models.expert_ids(model),
        "gates": Normal((tokens, top_k), dtype="float32"),
    }
    return Case(
        suite,
        name,
        FORWARD,
        "moe",
        operands,
        partial(checks.moe, model),
        (OURS, PYTORCH, TOKAMAX, *SONIC),
        flops=6 * model.rows * hidden * intermediate,
        tolerance=0.04,  # A layer rounds to 16 bits several times over.
        clock="wall",  # The gaps between a layer's launches are part of its cost.
    )


def layers(name: str, model: models.Model) -> Iterator[Case]:
    forward = forward_case("moe", name, model)
    yield forward
    yield replace(forward, variant=TRAINING, flops=3 * forward.flops, cotangent=Normal((model.tokens, model.hidden)))


def cases(tiny: bool) -> Iterator[Case]:
    for name, model in (models.TINY_MODELS if tiny else models.MODELS).items():
        yield from layers(name, model)


_against_sonic = partial(Comparison, suite="moe", peers=tuple(release.name for release in SONIC))
COMPARISONS = [
    _against_sonic(
        "Layer, forward, against the faster SonicMoE",
        variants={FORWARD: FORWARD},
        mean_goal=1.12,
        lowest_goal=1.08,
        headline="Training a layer, the forward pass alone",
    ),
    _against_sonic(
        "Layer, forward and backward, against the faster SonicMoE",
        variants={TRAINING: TRAINING},
        mean_goal=1.12,
        lowest_goal=1.04,
        headline="Training a layer",
    ),
    Comparison("Layer, forward, against PyTorch", "moe", {FORWARD: FORWARD}, (PYTORCH.name,), 1.15, 1.03),
    Comparison(
        "Layer, forward and backward, against PyTorch", "moe", {TRAINING: TRAINING}, (PYTORCH.name,), 1.15, 1.03
    ),
    Comparison("Layer, forward, against Tokamax", "moe", {FORWARD: FORWARD}, (TOKAMAX.name,)),
    Comparison("Layer, forward and backward, against Tokamax", "moe", {TRAINING: TRAINING}, (TOKAMAX.name,), 1.7, 1.5),
    Comparison(
        "Bytes kept for the backward pass, weights aside, against Tokamax",
        "moe",
        {TRAINING: TRAINING},
        (TOKAMAX.name,),
        lowest_goal=2.0,
        quantity="saved_bytes",
    ),
]
