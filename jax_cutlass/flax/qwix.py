"""Qwix's LoRA for NNX models that have this library's layers. It needs `pip install qwix`."""

import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import qwix
from flax import nnx

from jax_cutlass.flax._adapters import attach_adapter
from jax_cutlass.flax._initializers import per_matrix
from jax_cutlass.flax._nnx import GroupedLinear, Linear

__all__ = ["LoraProvider"]


class LoraProvider(qwix.LoraProvider):
    """`qwix.LoraProvider`, which also gives this library's NNX layers the adapters of `add_adapters`.

    Qwix's own provider intercepts JAX's dots, which these layers do not call. A rule reaches them by its `module_path`,
    with its rank, alpha and initializers. `rngs` draws their adapters, and the other arguments are Qwix's.
    """

    def __init__(
        self, rules: Sequence[Any] | None = None, *, rngs: nnx.Rngs, disable_jit: bool = False, **rule: Any
    ) -> None:
        super().__init__(rules, disable_jit=disable_jit, **rule)
        self._own_rules, self._own_rngs = [qwix.LoraRule(**rule)] if rules is None else list(rules), rngs
        self._used_paths: set[str] = set()

    def process_model_inputs(self, model: Any, model_args: Any, model_kwargs: Any) -> Any:
        """Qwix calls this before every call of the model, of which the first creates the adapters."""
        if not isinstance(model, nnx.Module):
            raise TypeError(f"this provider takes an nnx.Module, got {type(model).__name__}.")
        for path, layer in nnx.iter_modules(model):
            if isinstance(layer, Linear | GroupedLinear) and not hasattr(layer, "lora_a"):
                self._adapt(path, layer)
        return super().process_model_inputs(model, model_args, model_kwargs)

    def get_unused_rules(self) -> list[Any]:
        """Qwix's list, less the rules that have reached this library's layers."""
        return [rule for rule in super().get_unused_rules() if rule.module_path not in self._used_paths]

    def _adapt(self, path: Any, layer: Any) -> None:
        name = "/".join(map(str, path))
        for_dots = (rule for rule in self._own_rules if not rule.op_names or "dot_general" in rule.op_names)
        rule = next((rule for rule in for_dots if re.fullmatch(rule.module_path, name)), None)
        if rule is None:
            return
        if rule.weight_qtype is not None or rule.act_qtype is not None or getattr(rule, "dropout", None):
            raise ValueError(
                f"the rule for {name!r} asks for quantization or dropout, which Qwix cannot give such a layer. "
                "Give it a rule with neither, and quantize it first with jax_cutlass.flax.quantize_model."
            )
        if not isinstance(rule, qwix.LoraRule):
            return

        def draw(shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
            pairs = zip((rule.lora_a_initializer, rule.lora_b_initializer), shapes, strict=True)
            return [per_matrix(init)(self._own_rngs.params(), shape, jnp.float32) for init, shape in pairs]

        attach_adapter(layer, rule.rank, rule.alpha, draw)
        self._used_paths.add(rule.module_path)
