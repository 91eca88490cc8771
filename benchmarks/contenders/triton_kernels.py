"""OpenAI's `matmul_ogs`, as vLLM ships it. It routes from logits, so its top-k is timed too."""

import torch
from triton_kernels import matmul_ogs as ogs
from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
from triton_kernels.numerics_details import mxfp
from triton_kernels.routing import routing
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

from benchmarks.case import Holding, Layout
from benchmarks.contenders.torch_experts import spread

# gpt-oss's, with a limit that nothing reaches. It takes gate and up from alternating columns, and adds 1 to up.
SWIGLU = ogs.FusedActivation(ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, 1e4), 2)
WARPS = 4, 8  # for up to 512 tokens, and for more, as in vLLM. The scales' layout depends on it.


def _weight(experts, w):
    """Of `[samples, n, k]`: the operand, its scales for each of WARPS, and its values."""
    if experts.format == "bf16":
        return spread(experts, w).mT, [None for _ in WARPS], w
    update_opt_flags_constraints({"split_k": 1})  # as vLLM does on Hopper
    codes, scales = mxfp.downcast_to_mxfp(w, torch.uint8, axis=2)
    values = mxfp.upcast_from_mxfp_torch(codes, scales, torch.float32, axis=2).to(w.dtype)
    codes, scales = spread(experts, codes).mT, spread(experts, scales).mT
    layouts = [convert_layout(wrap_torch_tensor(scales), HopperMXScaleLayout, mx_axis=1, num_warps=n) for n in WARPS]
    return convert_layout(wrap_torch_tensor(codes, dtype=FP4), HopperMXValueLayout, mx_axis=1), layouts, values


def _convert(experts, w_in, w_out):
    *inward, alternating = _weight(experts, w_in.unflatten(2, (2, -1)).permute(0, 3, 2, 1).contiguous().flatten(1, 2))
    *outward, w_out = _weight(experts, w_out.mT.contiguous())
    w_in = alternating.unflatten(1, (-1, 2)).permute(0, 3, 2, 1).flatten(2)
    return (experts.count, inward, outward), {"w_in": w_in, "w_out": w_out.mT, "up_offset": 1}


def _from_logits(x, expert_ids, gates, experts):
    count, *weights = experts
    logits = gates.new_full((len(x), count), -30.0).scatter(1, expert_ids.long(), gates.log()).to(x.dtype)
    inward, outward = ((w, ogs.PrecisionConfig(weight_scale=scales[len(x) > 512])) for w, scales in weights)
    return {"x": x, "logits": logits, "top_k": gates.shape[1], "inward": inward, "outward": outward}


@Holding(_convert)
@Layout(before=_from_logits)
def serve(x, logits, top_k, inward, outward):
    (w_in, in_config), (w_out, out_config), (routes, gather, scatter) = inward, outward, routing(logits, top_k)
    hidden = ogs.matmul_ogs(
        x, w_in, None, routes, gather_indx=gather, precision_config=in_config, fused_activation=SWIGLU
    )
    return ogs.matmul_ogs(
        hidden, w_out, None, routes, scatter_indx=scatter, precision_config=out_config, gammas=routes.gate_scal
    )
