"""Our layer inside a model's block: an RMS norm, a softmax router, the experts and the residual."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import models
from benchmarks.case import BITS, Array, Case, Comparison, Normal
from benchmarks.contenders import OURS
from benchmarks.suites import inference

OURS_BLOCKS = replace(OURS, module="ours_blocks")
DECODE_FORMATS = "bf16", "fp8", "int4-128", "mxfp4"
AWARE_FORMATS = "fp8", "int4"
LONG = "4x tokens"


def _check(name: str, *arguments: Any) -> Array:
    from benchmarks import block_checks  # It imports JAX.

    return getattr(block_checks, name)(*arguments)


def _weights(model: models.Model) -> dict[str, Normal]:
    _, hidden, intermediate, experts, _, _ = model
    inward = Normal((experts, hidden, intermediate), hidden**-0.5)
    return {"gate": inward, "up": inward, "down": Normal((experts, intermediate, hidden), intermediate**-0.5)}


def _router(model: models.Model) -> Normal:
    return Normal((model.hidden, model.experts), model.hidden**-0.5)


def _decode(name: str, model: models.Model, format: str, blocks: int, layers: int) -> Case:
    """One token through `blocks` blocks, each with a router of its own. They take turns on `layers` sets of experts."""
    operands = {"x": Normal((1, model.hidden)), **{f"router{block}": _router(model) for block in range(blocks)}}
    operands |= {f"{part}{layer}": spec for layer in range(layers) for part, spec in _weights(model).items()}
    weights = 3 * model.top_k * model.hidden * model.intermediate
    return Case(
        "decode-blocks",
        f"{name} t=1",
        format,
        f"decode_{format.partition('-')[0]}",
        operands,
        partial(_check, "decode"),
        (OURS_BLOCKS,),
        flops=2 * weights,
        bytes=int(weights * BITS[format] / 8),
        tolerance=0.1 if format == "fp8" else 0.04,
        clock="wall",
        batch=f"decode {format}",
        steps=blocks,
        options={"top_k": model.top_k},
    )


def _step(name: str, model: models.Model, variant: str, op: str = "step", **biases: Normal) -> Case:
    x = Normal((model.tokens, model.hidden))
    return Case(
        "blocks",
        f"{name} t={model.tokens}",
        variant,
        op,
        {"x": x, "dy": x, "router": _router(model), **_weights(model), **biases},
        partial(_check, "step"),
        (OURS_BLOCKS,),
        flops=(12 if "frozen" in op else 18) * model.rows * model.hidden * model.intermediate,
        tolerance=0.24 if "in_fp8" in op else 0.04,
        clock="wall",
        batch=f"{name} t={model.tokens}",
        options={"top_k": model.top_k},
    )


def cases(tiny: bool) -> Iterator[Case]:
    name = "tiny" if tiny else "qwen3-30b-a3b"
    chosen = {name: inference.TINY_MODELS[name]._replace(tokens=64, experts=4)} if tiny else models.MODELS
    for format in DECODE_FORMATS[:1] if tiny else DECODE_FORMATS:
        yield _decode(name, chosen[name], format, *(2, 1) if tiny else (32, 4))

    model = chosen[name]._replace(tokens=chosen[name].tokens // 2)
    inner, outer = Normal((model.experts, model.intermediate), 0.5), Normal((model.experts, model.hidden), 0.5)
    yield _step(name, model, "with biases", gate_bias=inner, up_bias=inner, down_bias=outer)
    yield _step(name, model, "frozen int4", "step_frozen_int4")
    if tiny:
        return
    yield _step(name, model, "no biases")
    yield _step(name, model, "frozen bf16", "step_frozen")
    for format in AWARE_FORMATS:
        yield _step(name, chosen[name], f"aware of {format}", f"step_aware_of_{format}")
    for name, model in chosen.items():
        for suffix, sized in ("", model), (f", {LONG}", model._replace(tokens=4 * model.tokens)):
            yield _step(name, sized, f"step in bf16{suffix}")
            yield _step(name, sized, f"step in fp8{suffix}", "step_in_fp8")


def _comparison(title: str, variant: str, baseline: str, mean_goal: float | None, lowest_goal: float) -> Comparison:
    return Comparison(f"A block's step {title}", "blocks", {variant: baseline}, (OURS.name,), mean_goal, lowest_goal)


COMPARISONS = [
    _comparison("in FP8, against bfloat16", "step in fp8", "step in bf16", 1.08, 0.98),
    _comparison(
        "in FP8 at four times the tokens, against bfloat16", f"step in fp8, {LONG}", f"step in bf16, {LONG}", 1.27, 1.17
    ),
    _comparison("with both biases, against none", "with biases", "no biases", None, 0.952),
    _comparison("through frozen INT4 experts, against frozen bfloat16", "frozen int4", "frozen bf16", None, 0.667),
    *(
        _comparison(
            f"aware of {format.upper()}, against a plain one", f"aware of {format}", "step in bf16", None, 0.667
        )
        for format in AWARE_FORMATS
    ),
]
