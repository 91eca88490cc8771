"""SonicMoE 0.1.1 or 0.1.2, whichever is on the path: what its layer does after its router."""

import sonicmoe
import torch
from sonicmoe import functional

from benchmarks.case import Compilation, Layout
from benchmarks.contenders import sonic_tuning

ON_QUACK = sonicmoe.__version__ != "0.1.1"  # That release has kernels of its own, with tiles chosen by hand.


def _arrange(w_in, w_out, **rest):
    """Weights are [e, n, k], and the rows of gate and up alternate."""
    alternating = w_in.unflatten(2, (2, -1)).permute(0, 3, 2, 1).contiguous().flatten(1, 2)
    return {"w_in": alternating, "w_out": w_out.mT.contiguous(), **rest}


def _restore(output, arguments):
    if "dy" not in arguments:
        return output
    y, gradients = output
    halves = gradients["w_in"].unflatten(1, (-1, 2)).permute(0, 3, 2, 1).flatten(2)
    return y, gradients | {"w_in": halves, "w_out": gradients["w_out"].mT}


def routed(x, w_in, w_out, gates, offsets, *orders):
    tokens, top_k = gates.shape
    stream = () if ON_QUACK else (torch.cuda.current_stream().cuda_stream,)
    common = top_k, *stream, *orders, None, False, functional.ActivationType.SWIGLU
    inference = not x.requires_grad
    hidden, preactivation = functional._UpProjection.apply(
        x, w_in.permute(1, 2, 0), None, offsets, tokens * top_k, *common, inference, *[False] * ON_QUACK
    )
    return functional._DownProjection.apply(
        hidden, preactivation, w_out.permute(1, 2, 0), None, gates, offsets, tokens, *common
    )


@Compilation(context=lambda: sonic_tuning.compiling_only(ON_QUACK))
@Layout(before=_arrange, after=_restore)
def moe(x, w_in, w_out, expert_ids, gates):
    experts = len(w_in)
    sizes, offsets = expert_ids.new_empty(experts), expert_ids.new_empty(experts + 1)
    orders = [expert_ids.new_empty(expert_ids.numel()) for _ in range(3)]  # gather, scatter, and scatter's inverse
    functional.TC_topk_router_metadata_triton(expert_ids, experts, sizes, offsets, *orders)
    return routed(x, w_in, w_out, gates, offsets, *orders)
