"""DeepGEMM. It is handed its own layout for free: [g, n, k] weights, and groups padded to whole tiles."""

import deep_gemm
import numpy as np
import torch

from benchmarks.case import Layout
from benchmarks.contenders import torch_fp8

TILE_ROWS = 128


def _pad_groups(x, w, sizes):
    sizes = sizes.cpu().numpy()
    padded = -(-sizes // TILE_ROWS) * TILE_ROWS
    group = np.repeat(np.arange(len(sizes)), padded)
    rank = np.arange(len(group)) - (padded.cumsum() - padded)[group]
    group_of_row = torch.tensor(np.where(rank < sizes[group], group, -1), dtype=torch.int32, device=x.device)
    padded_x = torch.randn(len(group), x.shape[1], dtype=x.dtype, device=x.device)
    padded_x[group_of_row >= 0] = x
    out = x.new_empty(len(group), w.shape[2])
    return {"x": padded_x, "w": w.mT.contiguous(), "out": out, "group_of_row": group_of_row}


@Layout(before=_pad_groups, after=lambda out, arguments: out[arguments["group_of_row"] >= 0])
def product(x, w, out, group_of_row):
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(x, w, out, group_of_row)
    return out


def _padded_in_fp8(x, w, sizes):
    padded = _pad_groups(x, w, sizes)
    return padded | {"x": torch_fp8.activation(padded["x"]), "w": torch_fp8.weight(padded["w"])}


@Layout(before=_padded_in_fp8, after=Layout.of(product).after)
def product_fp8(x, w, out, group_of_row):
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, w, out, group_of_row)
    return out


def _in_fp8(x, w):
    return {"x": torch_fp8.activation(x), "w": torch_fp8.weight(w.T), "out": x.new_empty(len(x), w.shape[1])}


@Layout(before=_in_fp8)
def dense_fp8(x, w, out):
    deep_gemm.fp8_gemm_nt(x, w, out, compiled_dims="nk")
    return out
