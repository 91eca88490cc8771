"""The launches of vLLM's `HummingIndexedExperts`, whose products gather their own rows."""

from collections import namedtuple

from benchmarks.case import Layout
from benchmarks.contenders import humming, vllm_parts

Kernel = namedtuple("Kernel", "layer tile_rows options")


def _with_kernels(experts, **rest):
    rows = rest["gates"].numel()
    up, down = (Kernel(w, humming.tile_rows(w, rows, "indexed"), humming.options(w, rows, "indexed")) for w in experts)
    return {"up": up, "down": down, **rest}


@humming.holding
@Layout(before=_with_kernels)
def serve(x, expert_ids, gates, up, down):
    tiles = {rows: vllm_parts.align(expert_ids, rows, up.layer.num_experts) for rows in {up.tile_rows, down.tile_rows}}

    def product(source, kernel, preparation, top_k):
        routing = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tiles[kernel.tile_rows], strict=True))
        return humming.product(kernel.layer, source, preparation, top_k=top_k, **routing, **kernel.options)

    rows = product(product(x, up, {}, gates.shape[1]), down, humming.SWIGLU, 1)
    return vllm_parts.weighted_sum(rows.view(*gates.shape, -1), gates)
