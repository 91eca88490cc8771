"""cuBLAS's dense product, through PyTorch, on [n, k] weights."""

from benchmarks.case import Layout


@Layout(before=lambda x, w: {"x": x, "w": w.T.contiguous()})
def dense(x, w):
    return x @ w.T
