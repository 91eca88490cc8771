"""Rounds a layer's second weight to FP8 during its first product: one waits for memory, and the other does not."""

import dataclasses
from typing import Any

from jax_cutlass import _cuda
from jax_cutlass._core import Pair, PairOperands
from jax_cutlass._rules.activated import ActivatedProduct
from jax_cutlass._rules.quantize import Quantize


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductBesideQuantize(Pair):
    name = "activated_product"
    is_worth_saving = False  # That would keep the FP8 weight. The pre-activation is saved by its name.

    first: ActivatedProduct
    second: Quantize

    def cuda(self, operands: PairOperands) -> tuple[Any, Any]:
        return _cuda.activate_and_quantize(self.first, operands.first, operands.second.a, self.second.contract_axes)
