"""cuBLAS's dense product, through PyTorch, on [k, n] weights."""


def dense(x, w):
    return x @ w
