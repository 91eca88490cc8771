"""The compiler pass over weight gradients changes no bit. test_compiled_programs.py shows what it saves."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_loops import PROGRAMS, SHAPES, SIDE

from jax_cutlass._cuda import compiler_pass


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="older versions of JAX get no pass")
@pytest.mark.parametrize(
    "name", ["moe", "moe in FP8", "one layer", "float32", "loops with one body", "dependent loops", "mean"]
)
def test_results_are_those_of_the_program_as_written(name, poison_memory):
    program, added, _ = PROGRAMS[name]
    rng = np.random.default_rng(0)
    weights, x = (jnp.asarray(rng.normal(0, SIDE**-0.5, each.shape), each.dtype) for each in SHAPES[:2])
    arguments = weights, x, jnp.array([130, 0, 61, 190], jnp.int32)

    def compiled():
        return jax.jit(lambda *arguments: program(*arguments)).lower(*arguments).compile()

    edited = compiled()
    with mock.patch.object(compiler_pass, "MOST_CONSTANT_ELEMENTS", -1):
        plain = compiled()
    assert [len(re.findall(r" c:\d", each.as_text())) for each in (edited, plain)] == [added, 0]
    assert edited.as_text() != plain.as_text()
    (want,) = jax.tree.leaves(jax.device_get(plain(*arguments)))
    assert np.isfinite(want).all() and want.any()
    poison_memory()
    np.testing.assert_array_equal(*jax.tree.leaves(edited(*arguments)), want)
