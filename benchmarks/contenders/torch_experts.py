"""What the PyTorch contenders share in converting a case's `Experts`."""

import torch


def spread(experts, samples):
    """`[SAMPLES, ...]` to `[experts, ...]`. PyTorch cannot index every 8-bit dtype."""
    raw = samples.contiguous().view(torch.uint8) if samples.element_size() == 1 else samples
    return raw[torch.tensor(experts.sample_of_each, device=samples.device)].view(samples.dtype)
