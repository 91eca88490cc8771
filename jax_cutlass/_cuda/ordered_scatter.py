"""Adds a product's rows to their targets in a fixed order: a sort by target, and then a sum of each segment."""

import dataclasses

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cutlass._cuda.call import Launch, Result, call
from jax_cutlass._cuda.padding import aligned, pad
from jax_cutlass._cuda.plans.shallow import ShallowPlan
from jax_cutlass._formats.base import ceil_div

_RUN = 128  # The rows that a long sum adds up first, side by side with other such runs
_MAX_SERIAL_ROWS = 1024  # With no more, even one sum of them all is short, and the second launch is spared.
_MAX_DIGIT_BITS = 9
_LEAST_SHARE = 1024  # Of the rows that a block sorts
_TEAM = 4  # So many blocks' rows are counted together.
_MAX_BLOCKS = 128  # Every block reads every block's histogram.


def scatter_in_order(
    product: Launch, scatter: Array, c: Array | None, beta: Array | None, out: ShapeDtypeStruct
) -> Array:
    """Returns `zeros.at[scatter].add(rows) + beta * c`, with each sum in the order of the `product`'s rows."""
    (num_rows, n), m = out.shape, len(scatter)
    sort = _sort_launch(scatter, num_rows)
    if product.attributes["family"] == ShallowPlan.family:
        # That launch sorts too, since the sort comes between its two kernels.
        operands, results = {**product.operands, **sort.operands}, {**product.results, **sort.results}
        sort = dataclasses.replace(product, operands=operands, results=results)
        rows: Array | Result = sort["out"]
    else:
        rows = pad(call(product)["out"])
    terms = {"rows": rows, "position": sort["order"], "segments": sort["segments"], "c": pad(c), "beta": beta}
    sums = {"out": ShapeDtypeStruct((num_rows, aligned(n)), out.dtype)}
    if m > _MAX_SERIAL_ROWS:
        terms["keys"], sums["partials"] = sort["keys"], ShapeDtypeStruct((m // _RUN, aligned(n)), jnp.float32)
    return call(sort, Launch("combine", terms, sums))["out"][:, :n]


def _sort_launch(targets: Array, num_rows: int) -> Launch:
    m, bits = len(targets), max(num_rows.bit_length(), 1)
    passes = ceil_div(bits, _MAX_DIGIT_BITS)
    blocks = aligned(min(ceil_div(max(m, 1), _LEAST_SHARE), _MAX_BLOCKS), _TEAM)
    histograms = blocks, 1 << ceil_div(bits, passes)
    shapes = {"keys": (m,), "order": (m,), "segments": (num_rows + 1,), "spare": (2, m), "histograms": histograms}
    results = {name: ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
    return Launch("sort_rows", {"targets": targets}, results)
