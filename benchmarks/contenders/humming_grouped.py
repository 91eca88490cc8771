"""The launches of vLLM's `HummingGroupedExperts`, which first copy the rows into their experts' order."""

import torch

from benchmarks.case import Layout
from benchmarks.contenders import humming
from benchmarks.contenders.vllm_parts import permutation


def _with_kernels(experts, **rest):
    rows, count = rest["gates"].numel(), experts[0].num_experts
    scratch = permutation.MoEPermuteScratch(count, count, rest["x"].device)
    scratch.reserve(rows)
    options = [humming.options(layer, rows, "grouped_contiguous") for layer in experts]
    return {"experts": experts, "options": options, "scratch": scratch, **rest}


@humming.holding
@Layout(before=_with_kernels)
def serve(x, expert_ids, gates, experts, options, scratch):
    offsets, places = permutation.moe_prepare_scatter(expert_ids, None, scratch)
    rows, preparations = x, ({"layout": "scatter", "scatter_idx": places}, humming.SWIGLU)
    for layer, preparation, kernel in zip(experts, preparations, options, strict=True):
        rows = humming.product(layer, rows, preparation, expert_layout=offsets, **kernel)
    y = torch.empty_like(x)
    permutation.moe_unpermute(y, rows.view(*gates.shape, -1), gates, places.flatten(), offsets)
    return y
