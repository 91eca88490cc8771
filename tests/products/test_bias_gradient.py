"""The column sums behind every bias's gradient, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import assert_same_bits
from product_lowering import custom_calls, operations_of

import jax_cutlass as jc

CASES = {
    "one group, split": {"m": 2100, "n": 72, "sizes": [2077]},
    "past the rows": {"m": 300, "n": 136, "sizes": [130, 0, -4, 2**31 - 1, 2**31 - 1, 9]},
    "many groups, odd rows": {"m": 400, "n": 43, "sizes": [0, 7, 1] * 45},
    "offset": {"m": 300, "n": 64, "sizes": [5] * 40 + [20, 0, 31], "offset": 40, "groups": 5},
    "indices and scales": {"m": 300, "n": 200, "sizes": [140, 0, 150], "indexed": True},
}


def make(m, n, sizes, offset=0, groups=None, indexed=False):
    """`(dy, options) -> gradient`, its arguments, and the right result. Rows that must not count are NaN."""
    rng, groups = np.random.default_rng(m + n), groups or len(sizes)
    group = np.searchsorted(np.cumsum(np.maximum(sizes, 0)), np.arange(m), side="right")
    live = (group >= offset) & (group < min(offset + groups, len(sizes)))
    options, source, scale = (
        {"group_sizes": np.int32(sizes), "group_offset": np.int32(offset)},
        np.arange(m),
        np.ones(m),
    )
    if indexed:
        gather, source = rng.integers(-9, m + 9, (2, m), np.int32)
        live &= (gather >= 0) & (gather < m) & (source >= 0) & (source < m)
        scale = np.where(live, rng.integers(-8, 8, m) / 4, np.nan)
        options |= {"gather": gather, "scatter": source, "row_scale": np.float32(scale)}
    dy = np.full((m, n), np.nan, jnp.bfloat16)
    dy[source[live]] = rng.standard_normal((live.sum(), n))
    want = np.zeros((groups, n))
    np.add.at(want, group[live] - offset, 3 * scale[live, None] * np.float64(dy[source[live]]))

    def gradient(dy, options, implementation):
        x, w = jnp.zeros((m, 8), dy.dtype), jnp.zeros((groups, 8, n), dy.dtype)
        options = options | {"alpha": 3.0, "num_rows": m, "implementation": implementation}
        return jax.vjp(lambda bias: jc.grouped_matmul(x, w, bias=bias, **options), jnp.zeros((groups, n)))[1](dy)[0]

    return gradient, (dy, options), want


@pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("cutlass", marks=[pytest.mark.gpu, pytest.mark.simulated])]
)
@pytest.mark.parametrize("case", CASES)
def test_matches_float64_and_repeats(implementation, case, poison_memory):
    gradient, arguments, want = make(**CASES[case])
    run = jax.jit(gradient, static_argnums=2)
    poison_memory()
    got = run(*arguments, implementation)
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=1e-5)
    assert_same_bits(got, run(*arguments, implementation))


def test_no_weight_gradient_is_launched():
    gradient, arguments, _ = make(**CASES["indices and scales"])
    calls = custom_calls(lambda *arguments: gradient(*arguments, None), *arguments)
    assert [operations_of(call) for call in calls] == [["column_sums"]]
