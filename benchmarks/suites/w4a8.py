"""4-bit weights against activations that are rounded to FP8, from bfloat16 to bfloat16. The rounding is timed."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import models
from benchmarks.case import Case, Comparison, Contender
from benchmarks.contenders import OURS
from benchmarks.suites import inference, quantized
from benchmarks.suites.inference import HUMMING_GROUPED, HUMMING_INDEXED

FORMATS, TOKENS = ("int4-128", "mxfp4"), (128, 512, 2048, 8192)
SWEPT_FORMATS, SWEPT_TOKENS = ("int4-32", *FORMATS), inference.TOKENS[1:]
DENSE = [(2048, 12288, 4096), (8192, 12288, 4096)]


def _layers(suite: str, format: str, activations: str, counts: tuple[int, ...], tiny: bool) -> Iterator[Case]:
    for name, model in (inference.TINY_MODELS if tiny else inference.MODELS).items():
        rows = tuple(tokens * model.top_k for tokens in counts)
        experts = replace(inference.experts_of(model, format, rows), activations=activations)
        for tokens in (1,) if tiny else counts:
            peers: list[Contender] = [HUMMING_INDEXED, *[HUMMING_GROUPED] * (tokens >= inference.MIN_GROUPED_TOKENS)]
            ids, variant = models.expert_ids(model._replace(tokens=tokens)), f"{format}, {activations}"
            yield inference.served(suite, name, variant, experts, ids, *peers * (suite == "w4a8"))


def cases(tiny: bool) -> Iterator[Case]:
    for format in FORMATS:
        yield from _layers("w4a8", format, "fp8", TOKENS, tiny)
    for format in SWEPT_FORMATS[-1:] if tiny else SWEPT_FORMATS:
        for activations in ("fp8", "bf16"):
            yield from _layers("w4a8-batches", format, activations, SWEPT_TOKENS, tiny)
    for shape in quantized.TINY_SHAPES[:1] if tiny else DENSE:
        for format in ("int4", "mxfp4"):
            case = quantized.dense_int4(shape)
            yield replace(
                case, suite="w4a8-dense", variant=format, op=f"dense_{format}_a8", clock="wall", batch=format + "-a8"
            )


COMPARISONS = [
    Comparison(
        "Serving a layer in W4A8, against Humming",
        "w4a8",
        {f"{format}, fp8": f"{format}, fp8" for format in FORMATS},
        (HUMMING_INDEXED.name, HUMMING_GROUPED.name),
        1.18,
        1.0,
        headline="Serving a layer in W4A8",
    ),
    Comparison(
        "A layer in W4A8, against our W4A16",
        "w4a8-batches",
        {f"{format}, fp8": f"{format}, bf16" for format in SWEPT_FORMATS},
        (OURS.name,),
        None,
        0.9,
    ),
    Comparison(
        "W4A8, dense, against Humming",
        "w4a8-dense",
        {"int4": "int4", "mxfp4": "mxfp4"},
        (quantized.HUMMING.name,),
        headline="Dense GEMM in W4A8",
    ),
]
