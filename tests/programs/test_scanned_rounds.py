"""The edit that moves a scan's slices into the rounds' loops changes no result."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cutlass as jc
from jax_cutlass._cuda import compiler_pass


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the pass needs JAX 0.11.2")
def test_scanned_layers_give_the_same_bits():
    rng = np.random.default_rng(0)
    x, *weights = (
        (rng.standard_normal(shape) / 16).astype(jnp.bfloat16)
        for shape in ((256, 256), (3, 8, 256, 256), (3, 8, 256, 256))
    )
    ids, gates = rng.integers(8, size=(256, 2), dtype=np.int32), np.ones((256, 2), np.float32)
    options = {"activation": "relu", "axis_name": "e", "exchange": "all_to_all", "capacity_factor": 0.25}

    def step(x, weights):
        def layer(x, own):
            return jc.moe(x, *own, ids, gates, implementation="cutlass", **options), None

        y, pull = jax.vjp(lambda *both: lax.scan(jax.checkpoint(layer, prevent_cse=False), *both)[0], x, weights)
        return y, pull(y)

    mesh = jax.make_mesh((1,), ("e",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    sunk = jax.jit(lambda *arguments: mapped(*arguments)).lower(x, weights).compile()
    with mock.patch.object(compiler_pass, "MOST_CONSTANT_ELEMENTS", -1):
        plain = jax.jit(lambda *arguments: mapped(*arguments)).lower(x, weights).compile()
    stacks = [len(re.findall(r"bf16\[3,8,256,256\].* while\(", each.as_text())) for each in (sunk, plain)]
    assert stacks == [6, 2], "the two scans hold them, and with the pass each one's two loops too"
    got, want = (jax.tree.leaves(program(x, weights)) for program in (sunk, plain))
    for a, b in zip(got, want, strict=True):
        assert np.any(np.float32(b))
        np.testing.assert_array_equal(np.float32(a), np.float32(b))
