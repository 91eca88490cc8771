"""Rounds the rows of `x` for W4A8."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_cutlass._core.notes import note
from jax_cutlass._core.rows import in_range
from jax_cutlass._cuda.call import Launch
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._cuda.plans.plan import Plan
from jax_cutlass._formats import Fp8Array
from jax_cutlass._formats.fp8 import CHANNEL_BLOCK, E4M3
from jax_cutlass._formats.nibbles import DEPTH
from jax_cutlass._product import Product, ProductOperands

Runner = Callable[[Launch], Any]
"""Gives a launch's results by name: from a call of its own, or as part of a layer's."""


def with_rounded_rows(product: Product, operands: ProductOperands, plan: Plan, run: Runner) -> ProductOperands:
    """Returns the operands with `x` rounded as `plan` reads it, and its `k` padded.

    In FP8, each 32 of `k` are in the order in which the kernels decode `w`, so no other code may read the values.
    """
    x = pad(operands.x)
    (rows, k), inputs = x.shape, {"a": x}
    if plan.recipe.mma != "fp8":
        note("x rounded to FP8 first, and held in 16 bits")
        values = ShapeDtypeStruct(x.shape, jnp.float16 if x.dtype == jnp.float16 else jnp.bfloat16)
        return operands._replace(x=run(Launch("round_rows", inputs, {"values": values}, {}))["values"])

    gathers = operands.gather is not None and plan.family == "persistent"
    note("x rounded to FP8" + " and gathered" * gathers + " first")
    if gathers:  # That kernel's index only drops rows, of which a layer has none.
        inputs |= {"gather": operands.gather} if operands.position is None else {"scatter": operands.position}
        kept = None if product.activation else in_range(operands.gather, rows).astype(jnp.int32) - 1
        rows, operands = operands.m, operands._replace(gather=kept)
    shapes = {
        "values": ShapeDtypeStruct((rows, aligned(k, DEPTH)), E4M3),
        "scales": ShapeDtypeStruct((1, rows), jnp.float32),
    }
    results = run(Launch("round_rows", inputs, shapes, {}))
    return operands._replace(x=Fp8Array._from_stored(results["values"], results["scales"], CHANNEL_BLOCK, -1))
