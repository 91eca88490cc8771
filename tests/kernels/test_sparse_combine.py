"""The combine after an all-gather, where most tokens have no row on this shard."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass._core import bind
from jax_cutlass._rules.moe.route import Combine, CombineOperands


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.parametrize(("dtype", "term_dtype"), [(jnp.bfloat16, jnp.bfloat16), (jnp.float16, jnp.float32)])
def test_a_large_result_with_few_rows(dtype, term_dtype, poison_memory):
    rng, tokens, h, count = np.random.default_rng(0), 8203, 2056, 3000
    rows, gates = rng.standard_normal((count, h)).astype(term_dtype), rng.random((tokens, 6), np.float32)
    position = np.full((tokens, 6), -1, np.int32)
    position[-1] = np.arange(6)
    position.ravel()[rng.choice(position.size - 6, count - 100, replace=False)] = np.arange(100, count)
    want, (token, slot) = np.zeros((tokens, h)), np.nonzero(position >= 0)
    np.add.at(want, token, np.float64(rows[position[token, slot]]) * gates[token, slot, None])

    op = Combine(implementation="cutlass", out_dtype=jnp.dtype(dtype))
    poison_memory()
    got = jax.jit(lambda operands: bind(op, operands))(CombineOperands(rows, position, gates))
    np.testing.assert_allclose(np.float64(got), want, rtol=float(jnp.finfo(dtype).eps), atol=1e-6)
