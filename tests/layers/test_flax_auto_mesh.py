"""On an `Auto` mesh, `MoE` follows its annotations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from moe_oracle import assert_all_close
from moe_shards import collectives, make_mesh

import jax_cutlass as jc

pytestmark = pytest.mark.filterwarnings("error:.*Auto axes")

X = np.random.default_rng(0).normal(size=(3, 3, 16)).astype(np.float32)
SIZES, INIT = (16, 56, 4, 2), jax.nn.initializers.lecun_normal()
SMALLEST_SHARE = 16 * 56 * 4 // 4


def checked_step(apply, parameters):
    """Compares with one device, and returns the collectives."""
    step = jax.jit(jax.value_and_grad(lambda parameters, x: jnp.sin(apply(parameters, x)).sum(), (0, 1)))
    want = step(jax.device_get(parameters), X)
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        compiled = step.lower(parameters, X).compile()
        got = compiled(parameters, X)
    assert_all_close(*(list(map(np.atleast_1d, jax.tree.leaves(each))) for each in (got, want)), np.float32)
    return collectives(compiled)


@pytest.mark.parametrize("exchange", ["all_gather", "all_to_all"])
def test_nnx_experts_stay_in_place(exchange):
    init = nnx.with_partitioning(INIT, ("a", None, "b"))
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        layer = jc.flax.MoE(*SIZES, shared_features=6, exchange=exchange, kernel_init=init, rngs=nnx.Rngs(0))
        assert layer(X).shape == X.shape
        assert any(row.kernel.startswith(exchange) for row in jc.explain(layer, X))
    found = checked_step(lambda layer, x: layer(x), layer)
    assert max(size for sizes in found.values() for size in sizes) < SMALLEST_SHARE


def test_linen_s_logical_names_and_unboxed_parameters():
    rules = ("experts", "a"), ("embed", None), ("mlp", "b")
    layer = jc.flax.linen.MoE(
        *SIZES, use_bias=True, kernel_init=linen.with_logical_partitioning(INIT, ("experts", "embed", "mlp"))
    )
    boxed, mesh = layer.init(jax.random.key(0), X), make_mesh(AxisType.Auto)
    specs = linen.logical_to_mesh(linen.get_partition_spec(boxed), rules)
    parameters = jax.device_put(linen.unbox(boxed), jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    with linen.logical_axis_rules(rules):
        found = checked_step(layer.apply, parameters)
    assert max(size for sizes in found.values() for size in sizes) < SMALLEST_SHARE
