"""cuBLAS's batched product, through PyTorch. It takes only groups of equal size."""

import torch


def product(x, w, sizes, c=None):
    groups, k, n = w.shape
    x = x.view(groups, -1, k)
    y = torch.bmm(x, w) if c is None else c.view(groups, -1, n).baddbmm_(x, w)
    return y.view(-1, n)
