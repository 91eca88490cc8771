"""`choose_experts` in float64 NumPy."""

import numpy as np


def log_scores(logits, score):
    if score == "softmax":
        shifted = logits - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    if score == "sigmoid":
        return -np.logaddexp(0, -logits)
    return np.where(logits < -50, logits, np.log(np.logaddexp(0, np.maximum(logits, -50)))) / 2


def best(logits, top_k, scores, bias, num_groups, top_groups, group_rank):
    ranks = scores + np.float64(0 if bias is None else bias)
    in_groups = np.sort(ranks.reshape(*logits.shape[:-1], num_groups, -1))[..., -2 if group_rank == "top2" else -1 :]
    kept = np.argsort(np.argsort(-in_groups.sum(-1), stable=True)) < top_groups
    kept = kept.repeat(logits.shape[-1] // num_groups, -1)
    return np.argsort(-np.where(kept, logits if bias is None else ranks, -np.inf), stable=True)[..., :top_k]


def oracle(
    logits,
    top_k,
    score="softmax",
    bias=None,
    num_groups=1,
    top_groups=1,
    group_rank="top2",
    normalize=True,
    scale=1,
    ids=None,
):
    logits = np.float64(logits)
    logs = log_scores(logits, score)
    if ids is None:
        ids = best(logits, top_k, np.exp(logs), bias, num_groups, top_groups, group_rank)
    exists = (ids >= 0) & (ids < logits.shape[-1])
    logs = logits if normalize and score == "softmax" else logs
    chosen = np.where(exists, np.take_along_axis(logs, ids * exists, -1), -np.inf)
    if not normalize:
        return scale * np.exp(chosen), ids
    gates = np.exp(chosen - chosen.max(-1, keepdims=True, initial=-1e300))
    return scale * gates / np.maximum(gates.sum(-1, keepdims=True), 1), ids
