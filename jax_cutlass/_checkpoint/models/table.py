"""The models whose MoE blocks `read_block` knows. Each is one row of `MODELS`."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Model(NamedTuple):
    """Says what a model's block computes, in the words of config.json, as Transformers' code for it does."""

    defaults: Mapping[str, Any]
    """The settings that the model reads, each with the value that it has if config.json leaves it out."""
    fixed: Mapping[str, Any] = {}
    """What the model does whatever its config says, where that differs from `PLAIN`."""
    shared: str | None = None
    """The module of the shared expert."""
    shared_gate: str | None = None
    selection_bias: tuple[str, ...] = ()
    """The names under which the router's `bias` may be stored."""
    has_biases: bool = False
    """Whether the router's logits and the experts' projections have biases."""
    zero_centered_norm: bool = False
    """Whether the norm multiplies by 1 plus its weight."""
    up_offset: float = 0.0


PLAIN: Mapping[str, Any] = {
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "use_routing_bias": False,
    "hidden_act": "silu",
    "swiglu_limit": None,
    "swiglu_alpha": 1.0,
    "mlp_bias": False,
    "n_shared_experts": 0,
    "shared_expert_intermediate_size": 0,
    "layernorm_mlp_beta": 1.0,
}
"""A model's block has these settings, unless its row has others."""


def _reads(top_k: int | None, epsilon: float, **others: Any) -> dict[str, Any]:
    return {"num_experts_per_tok": top_k, "rms_norm_eps": epsilon, "hidden_act": "silu"} | others


def _qwen(top_k: int, shared_width: int, *, zero_centered_norm: bool, **others: Any) -> Model:
    defaults = _reads(top_k, 1e-6, shared_expert_intermediate_size=shared_width, **others)
    return Model(defaults, {}, "shared_expert", "shared_expert_gate", zero_centered_norm=zero_centered_norm)


def _like_deepseek_v3(epsilon: float, n_group: int, topk_group: int, scale: float) -> Model:
    routing = {"n_group": n_group, "topk_group": topk_group, "routed_scaling_factor": scale, "norm_topk_prob": True}
    defaults = _reads(8, epsilon, n_shared_experts=1, **routing)
    return Model(defaults, _BIASED_SIGMOID, "shared_experts", selection_bias=("gate.e_score_correction_bias",))


_BIASED = {"topk_method": "noaux_tc", "use_routing_bias": True}
_BIASED_SIGMOID = _BIASED | {"scoring_func": "sigmoid"}

MODELS: Mapping[str, Model] = {
    "mixtral": Model(_reads(2, 1e-5)),
    "qwen2_moe": _qwen(4, 5632, zero_centered_norm=False, norm_topk_prob=False),
    "qwen3_moe": Model(_reads(8, 1e-6, norm_topk_prob=False)),
    "qwen3_next": _qwen(10, 512, zero_centered_norm=True, norm_topk_prob=True),
    "qwen3_5_moe": _qwen(8, 512, zero_centered_norm=True),
    "olmoe": Model(_reads(8, 1e-5, norm_topk_prob=False)),
    "granitemoe": Model(_reads(2, 1e-6)),
    "deepseek_v2": Model(
        _reads(
            None, 1e-6, topk_method="greedy", n_group=1, topk_group=1, routed_scaling_factor=1.0, n_shared_experts=2
        ),
        {"norm_topk_prob": False},
        "shared_experts",
    ),
    "deepseek_v3": _like_deepseek_v3(1e-6, 8, 4, 2.5),
    "kimi_k2": _like_deepseek_v3(1e-6, 8, 4, 2.5),
    "deepseek_v4": Model(
        _reads(6, 1e-6, scoring_func="sqrtsoftplus", routed_scaling_factor=1.5, swiglu_limit=10.0, n_shared_experts=1),
        _BIASED,
        "shared_experts",
        selection_bias=("gate.bias", "gate.e_score_correction_bias"),
    ),
    "glm4_moe": _like_deepseek_v3(1e-5, 1, 1, 1.0),
    "glm_moe_dsa": _like_deepseek_v3(1e-5, 1, 1, 2.5),
    "minimax_m2": Model(_reads(8, 1e-6), _BIASED_SIGMOID, selection_bias=("e_score_correction_bias",)),
    "gpt_oss": Model(
        {"num_experts_per_tok": 4, "rms_norm_eps": 1e-5, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        has_biases=True,
        up_offset=1.0,
    ),
}
