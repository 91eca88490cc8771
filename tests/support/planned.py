"""Runs a product under a plan of the test's choosing."""

import jax.numpy as jnp

from jax_cutlass._cuda import multiply
from jax_cutlass._product import Product, ProductOperands


def run_plan(plan, arrays, **options):
    """`arrays` and `options` are `grouped_matmul`'s. Without sizes, the groups are equal."""
    scales = {name: arrays[name].astype(jnp.float32) for name in ("row_scale",) if name in arrays}
    operands = ProductOperands(**{"group_sizes": None} | arrays | scales)
    return multiply(Product(**options), operands, plan)
