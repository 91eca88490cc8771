"""The expert layers whose shapes are timed."""

import functools
from typing import NamedTuple

import numpy as np


class Model(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    skewed: bool = False  # Whether half the tokens choose expert 0, and the others do not

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k


MODELS = {
    "mixtral-8x7b": Model(tokens=4096, hidden=4096, intermediate=14336, experts=8, top_k=2),
    "qwen3-30b-a3b": Model(tokens=8192, hidden=2048, intermediate=768, experts=128, top_k=8),
    # The 32 experts that one of eight devices holds.
    "deepseek-v3/8": Model(tokens=4096, hidden=7168, intermediate=2048, experts=32, top_k=8),
    "gpt-oss-20b": Model(tokens=8192, hidden=2880, intermediate=2880, experts=32, top_k=4),
}
TINY_MODELS = {"tiny": Model(tokens=48, hidden=64, intermediate=32, experts=4, top_k=2)}


@functools.cache
def expert_ids(model: Model) -> np.ndarray:
    """[tokens, top_k] ids, drawn without replacement from experts whose popularity is log-normal."""
    rng = np.random.default_rng(0)
    noise = rng.gumbel(size=(model.tokens, model.experts))
    log_popularity = rng.normal(scale=0.5, size=model.experts)
    if model.skewed:
        noise[:, 0] = np.where(np.arange(model.tokens) % 2, np.inf, -np.inf)
    return np.argsort(-(noise + log_popularity))[:, : model.top_k].astype(np.int32)


ROUTINGS = "even", "skewed", "all the same", "mostly masked"


@functools.cache
def routed(model: Model, routing: str) -> np.ndarray:
    """Ids for one of `ROUTINGS`. The last is what one of 16 shards sees: the others' experts are -1.

    More tokens only add to the ids of fewer, so that they never have less to do.
    """
    rng = np.random.default_rng(0)
    experts = model.experts * (16 if routing == "mostly masked" else 1)
    popularity = rng.lognormal(sigma=2, size=experts) if routing == "skewed" else 1
    noise = rng.random((1 if routing == "all the same" else model.tokens, experts), np.float32)
    ids = np.argpartition(-np.log1p(-noise) / popularity, model.top_k - 1)[:, : model.top_k]
    ids = np.broadcast_to(np.where(ids < model.experts, ids, -1), (model.tokens, model.top_k)).astype(np.int32, "C")
    ids[0, 0] = ids[0, 0] if ids.max() >= 0 else 0  # A layer with nothing to do has no roofline.
    return ids


def group_sizes(model: Model) -> np.ndarray:
    return np.bincount(expert_ids(model).ravel(), minlength=model.experts).astype(np.int32)


def sorted_slots(model: Model) -> np.ndarray:
    """The flattened (token, choice) slots in the order of their experts."""
    return np.argsort(expert_ids(model).ravel(), kind="stable").astype(np.int32)
