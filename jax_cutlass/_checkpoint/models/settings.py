"""Turns config.json into the options of a model's block, and refuses the settings that could make them wrong."""

import math
import re
from typing import Any

from jax_cutlass._activations import SwiGLU
from jax_cutlass._checkpoint.folder.config import Config, entries
from jax_cutlass._checkpoint.models.table import MODELS, PLAIN

EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_DENSE_LAYERS = "first_k_dense_replace", "mlp_only_layers", "decoder_sparse_step", "mlp_layer_types", "num_hash_layers"
_HARMLESS = {
    *EXPERT_COUNTS,
    *_DENSE_LAYERS,
    # The tensors give these.
    *("moe_intermediate_size", "mlp_intermediate_size", "moe_layer_freq", "expert_dtype"),
    # Routers always work in float32 here, and MiniMax-M2 has a mode for a shared expert that it lacks.
    *("moe_router_dtype", "router_dtype", "shared_moe_mode"),
}
# A model's settings cannot all be listed. So a key counts if a word of it is about the block, and none about the rest.
_ABOUT_THE_BLOCK = re.compile(
    r"moe|experts?|rout(e|er|ed|ing)|topk|scor(e|ing)|\w*glu|gat(e|ed|ing)|mlp|ffn|act|activation|shared"
    r"|(rms|layer)?norm|(re)?normalize|sigmoid|softmax"
)
_ABOUT_THE_REST = re.compile(
    r"attn|attention|q|k|qk|kv|index|indexer|linear|mtp|dspark|vision|output|final|lm"
    r"|loss|aux|jitter|dropout|implementation"
)
_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}


class BlockSettings:
    """The settings of the language model in a folder, checked against its row of `MODELS`."""

    def __init__(self, config: Config) -> None:
        text = config.model.get("text_config")
        self.given: dict[str, Any] = text if isinstance(text, dict) else config.model
        self._file, kind = config.files.models[0].file, config.of_model("model_type")
        self.kind = str(kind).removesuffix("_text")
        if self.kind not in MODELS:
            raise self.error(
                f"model_type is {kind!r:.80}, and read_block knows only {', '.join(MODELS)}. For another model, pass "
                "tensors from read to jc.Router and jc.moe_block"
            )
        self.model = MODELS[self.kind]
        self._values = {**PLAIN, **self.model.fixed, **self.model.defaults}
        self._values |= {key: self.given[key] for key in self.model.defaults if key in self.given}
        self._values["experts_per_token"] = self._values["num_experts_per_tok"]  # gpt-oss states it twice.
        for key, value in self.given.items():
            self._check_known(key, value)

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self._file}: {cause}.")

    def check_layer(self, layer: int) -> None:
        """Raises if the config makes this layer dense or hash-routed, or gives its block settings of its own."""
        for index, own in entries(self.given, "per_layer_config").items():
            for key in own if index.lstrip("0") == str(layer).lstrip("0") else ():
                if key == "skip" or _is_about_the_block(key) or key in self._values:
                    raise self.error(f"per_layer_config sets {key:.80} for layer {layer}, which is not supported")
        first, listed, step, kinds, hashed = (self.given.get(key) for key in _DENSE_LAYERS)
        if isinstance(kinds, list) and layer < len(kinds):
            kind = kinds[layer]
        elif type(hashed) is int and layer < hashed:
            kind = "hash_moe"
        else:
            early, skipped = type(first) is int and layer < first, type(step) is int and (layer + 1) % max(step, 1)
            kind = "dense" if early or skipped or (isinstance(listed, list) and layer in listed) else "sparse"
        if kind not in ("sparse", "moe"):
            raise self.not_sparse(layer, kind)

    def not_sparse(self, layer: int, kind: Any) -> ValueError:
        if kind == "dense":
            return self.error(f"layer {layer} is dense, and has no experts: run its MLP with jc.matmul")
        if kind == "hash_moe":
            return self.error(
                f"layer {layer} is hash-routed, so its experts depend on the tokens' ids: read its tensors with read, "
                "and give jc.Router its tid2eid[token_ids] as expert_ids"
            )
        return self.error(f"mlp_layer_types makes layer {layer} {kind!r:.80}, which is not known here")

    @property
    def has_shared_expert(self) -> bool:
        return bool(self._values["n_shared_experts"] or self._values["shared_expert_intermediate_size"])

    @property
    def epsilon(self) -> float:
        return self._number("rms_norm_eps")

    @property
    def activation(self) -> str | SwiGLU:
        if "swiglu_limit" not in self.model.defaults:
            return _GATED[self._one_of("hidden_act", *_GATED)]
        self._one_of("hidden_act", "silu", "swish")
        limit = None if self._values["swiglu_limit"] is None else self._number("swiglu_limit")
        return SwiGLU(limit, self._number("swiglu_alpha"), self.model.up_offset)

    @property
    def choice(self) -> dict[str, Any]:
        """The router's `top_k`, and its options but for the arrays."""
        biased = self._values["use_routing_bias"]
        method = self._one_of("topk_method", *(["noaux_tc"] if biased else ["greedy", "group_limited_greedy"]))
        choice = {
            "top_k": self._count("num_experts_per_tok"),
            "score": self._one_of("scoring_func", "softmax", "sigmoid", "sqrtsoftplus"),
            "normalize": bool(self._one_of("norm_topk_prob", True, False, None)),
            "scale": self._number("routed_scaling_factor"),
        }
        if method != "greedy" and self._values["n_group"] is not None:
            choice |= {"num_groups": self._count("n_group"), "top_groups": self._count("topk_group")}
            choice["group_rank"] = "top2" if biased else "max"
        return choice

    def _check_known(self, key: str, value: Any) -> None:
        if key in self.model.defaults or key in _HARMLESS or value is None:
            return
        if key in self._values:
            if value != self._values[key]:
                raise self.error(
                    f"{key} is {value!r:.80}, but Transformers runs every {self.kind} model with "
                    f"{self._values[key]!r}, so it is not known which is meant. If that is right, remove the setting"
                )
            return
        if value and _is_about_the_block(key):
            raise self.error(
                f"the setting {key:.80}={value!r:.80} is not known for {self.kind}, and could change what its MoE "
                "block computes. If it does not, remove it from that file"
            )

    def _one_of(self, key: str, *known: Any) -> Any:
        if (value := self._values[key]) not in known:
            raise self.error(f"{key} is {value!r:.80}, but for {self.kind} it must be {' or '.join(map(repr, known))}")
        return value

    def _number(self, key: str) -> float:
        if type(value := self._values[key]) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, got {value!r:.80}")
        return float(value)

    def _count(self, key: str) -> int:
        if type(value := self._values[key]) is not int or value < 1:
            raise self.error(f"{key} must be a positive integer, got {value!r:.80}")
        return value


def _is_about_the_block(key: str) -> bool:
    words = key.lower().split("_")
    return any(map(_ABOUT_THE_BLOCK.fullmatch, words)) and not any(map(_ABOUT_THE_REST.fullmatch, words))
