"""cuBLAS's blockwise FP8 product, through PyTorch."""

import torch

from benchmarks.case import Layout
from benchmarks.contenders import torch_fp8


@Layout(before=lambda x, w: {"x": torch_fp8.activation(x), "w": torch_fp8.weight(w.T)})
def dense_fp8(x, w):
    return torch._scaled_mm(x[0], w[0].T, x[1], w[1].T, out_dtype=torch.bfloat16)
