"""`torch._grouped_mm`, and a layer of it whose activation and combine are fused by `torch.compile`."""

import torch

from benchmarks.case import Layout

with_group_ends = Layout(before=lambda sizes, **rest: {"ends": sizes.cumsum(0, dtype=torch.int32), **rest})
with_16_bit_gates = Layout(before=lambda gates, **rest: {"gates": gates.to(rest["x"].dtype), **rest})


@with_group_ends
def product(x, w, ends):
    return torch._grouped_mm(x, w, ends)


@with_group_ends
def weight_gradient(x, w, ends, dy):
    return torch._grouped_mm(x.T, dy, ends)


@torch.compile(dynamic=False)
def _swiglu(projection):
    half = projection.shape[1] // 2
    return torch.nn.functional.silu(projection[:, :half]) * projection[:, half:]


@torch.compile(dynamic=False)
def _combine(rows, positions, gates):
    by_token = rows[positions].view(*gates.shape, -1)
    return torch.sum(by_token * gates.unsqueeze(2), dim=1)


@with_16_bit_gates
def moe(x, w_in, w_out, expert_ids, gates):
    sorted_ids, slots = torch.sort(expert_ids.reshape(-1))
    experts = torch.arange(len(w_in), dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    projection = product(torch.index_select(x, 0, slots // gates.shape[1]), w_in, ends)
    return _combine(product(_swiglu(projection), w_out, ends), torch.argsort(slots), gates)
