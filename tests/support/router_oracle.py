"""`choose_experts` in float64 NumPy."""

import numpy as np


def oracle(logits, top_k, score="softmax", bias=0, num_groups=1, top_groups=1, normalize=True, scale=1, ids=None):
    logits = np.float64(logits)
    raised = np.exp(logits - logits.max(-1, keepdims=True))
    scores = raised / raised.sum(-1, keepdims=True) if score == "softmax" else 1 / (1 + np.exp(-logits))
    if ids is None:
        ranks = (scores + np.float64(bias)).reshape(*logits.shape[:-1], num_groups, -1)
        places = np.argsort(np.argsort(-np.sort(ranks)[..., -2:].sum(-1), stable=True))
        ranks = np.where((places < top_groups)[..., None], ranks, -np.inf).reshape(logits.shape)
        ids = np.argsort(-ranks, stable=True)[..., :top_k]
    gates = np.take_along_axis(scores, ids, -1)
    return scale * (gates / gates.sum(-1, keepdims=True) if normalize else gates), ids
