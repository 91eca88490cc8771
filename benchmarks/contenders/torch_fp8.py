"""Blockwise FP8 operands for the PyTorch contenders."""

import torch


def _quantize(a, block_rows):
    rows, k = a.shape
    padded = torch.nn.functional.pad(a.float(), (0, -k % 128, 0, -rows % block_rows))
    blocks = padded.view(-1, block_rows, padded.shape[1] // 128, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / 448
    return (blocks / scales).view(padded.shape)[:rows, :k].to(torch.float8_e4m3fn).contiguous(), scales[:, 0, :, 0]


def activation(x):
    """`[m, k]` values, and scales that are contiguous along m."""
    values, scales = _quantize(x, 1)
    return values, scales.T.contiguous().T


def weight(w):
    """Values and scales of `[n, k]` or `[g, n, k]`."""
    if w.ndim == 3:
        return tuple(map(torch.stack, zip(*map(weight, w), strict=True)))
    values, scales = _quantize(w.contiguous(), 128)
    return values, scales.contiguous()
