"""A layer as a server runs it: in each format, at each batch size, from bfloat16 to bfloat16, with cold weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks import checks, models
from benchmarks.case import Case, Comparison, Contender, Experts, Normal
from benchmarks.contenders import OURS

OURS_SERVING = replace(OURS, module="ours_serving")
VLLM = Contender("vLLM Triton", "torch", "vllm_triton", "vllm", "vllm")
FLASHINFER = Contender("FlashInfer", "torch", "flashinfer", "flashinfer", "vllm")
TRITON_KERNELS = Contender("triton_kernels", "torch", "triton_kernels", "triton_kernels", "vllm/vllm/third_party")
HUMMING_INDEXED = Contender("Humming (indexed)", "torch", "humming_indexed", "humming", "vllm")
HUMMING_GROUPED = Contender("Humming (grouped)", "torch", "humming_grouped", "humming", "vllm")

MODELS = {name: models.MODELS[name] for name in ("qwen3-30b-a3b", "deepseek-v3/8")}
TINY_MODELS = {"tiny": models.Model(tokens=0, hidden=128, intermediate=128, experts=16, top_k=2)}
TOKENS = 1, 8, 32, 128, 512, 2048
MIN_GROUPED_TOKENS = 512  # Humming's grouped layer copies the rows, which pays only for many.
PEERS = {
    "bf16": (FLASHINFER, VLLM, TRITON_KERNELS),
    "fp8": (FLASHINFER, VLLM, HUMMING_INDEXED, HUMMING_GROUPED),
    "int4-32": (HUMMING_INDEXED, HUMMING_GROUPED),
    "int4-128": (HUMMING_INDEXED, HUMMING_GROUPED),
    "mxfp4": (HUMMING_INDEXED, HUMMING_GROUPED, TRITON_KERNELS),
}


def experts_of(model: models.Model, format: str, row_counts: tuple[int, ...] = ()) -> Experts:
    return Experts(model.experts, model.hidden, model.intermediate, format, row_counts)


def served(suite: str, name: str, variant: str, experts: Experts, ids: np.ndarray, *peers: Contender) -> Case:
    x, gates = Normal((len(ids), experts.hidden)), np.random.default_rng(0).uniform(0.5, 1.5, ids.shape)
    return Case(
        suite,
        f"{name} t={len(ids)}",
        variant,
        "serve",
        {"x": x, "expert_ids": ids, "gates": (gates / gates.sum(1, keepdims=True)).astype(np.float32)},
        checks.served,
        (OURS_SERVING, *peers),
        flops=6 * int((ids >= 0).sum()) * experts.hidden * experts.intermediate,
        bytes=experts.bytes_read(ids) + 2 * x.nbytes,
        tolerance=0.1
        if "fp8" in (experts.format, experts.activations)
        else 0.04,  # Only in FP8 are the activations quantized.
        clock="wall",
        batch=f"{name} {experts.format}",
        experts=experts,
        burst=0.01,  # There are hundreds of these cases.
    )


def cases(tiny: bool) -> Iterator[Case]:
    token_counts = (1,) if tiny else TOKENS
    for name, model in (TINY_MODELS if tiny else MODELS).items():
        for format, peers in PEERS.items():
            experts = experts_of(model, format, tuple(tokens * model.top_k for tokens in token_counts))
            for tokens in token_counts:
                entrants = (peer for peer in peers if peer != HUMMING_GROUPED or tokens >= MIN_GROUPED_TOKENS)
                ids = models.expert_ids(model._replace(tokens=tokens))
                yield served("inference", name, format, experts, ids, *entrants)


def _comparison(label: str, formats: list[str], mean_goal: float) -> Comparison:
    peers = tuple(dict.fromkeys(peer.name for format in formats for peer in PEERS[format]))
    title, variants = f"Serving a layer in {label}", {format: format for format in formats}
    return Comparison(
        f"{title}, against the fastest peer", "inference", variants, peers, mean_goal, 0.98, headline=title
    )


COMPARISONS = [
    _comparison("bfloat16", ["bf16"], 1.0),
    _comparison("FP8", ["fp8"], 1.0),
    _comparison("4 bits", ["int4-32", "int4-128", "mxfp4"], 1.1),
]
