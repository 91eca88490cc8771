"""What `quantize_model` keeps of a layer: its settings, and its kernel's sharding annotations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc

X = np.random.default_rng(0).standard_normal((6, 128)).astype(jnp.bfloat16)

pytestmark = pytest.mark.usefixtures("standard_promotion")


def linear(**options):
    return nnx.Linear(128, 256, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize(("dtype", "preferred"), [(jnp.bfloat16, jnp.float32), (jnp.float32, jnp.bfloat16)])
def test_the_result_keeps_its_dtype(format, dtype, preferred):
    layer = linear(dtype=dtype, preferred_element_type=preferred)
    converted = jc.flax.quantize_model(layer, format)
    layer.kernel[...] = converted.kernel.get_value().dequantize()
    got, want = converted(X), layer(X)
    assert got.dtype == want.dtype == jnp.float32 and (got != got.astype(jnp.bfloat16)).any()
    np.testing.assert_allclose(got, want, atol=0.04)


def test_other_settings_are_kept():
    layer = linear(precision="highest", dot_general=functools.partial(jc.dot_general, implementation="xla"))
    layer.steps, layer.role = nnx.BatchStat(jnp.ones(())), "head"
    layer.kernel.set_metadata(tag="tied")
    converted = jc.flax.quantize_model(layer, "int4")
    assert (converted.implementation, converted.role, converted.kernel.tag) == ("xla", "head", "tied")
    assert list(nnx.state(converted)) == list(nnx.state(layer))
    assert "HIGHEST" in jax.jit(lambda x: converted(x)).lower(np.float32(X)).as_text()


@pytest.mark.parametrize(
    "options",
    [
        {"dot_general": lambda *operands, **options: 2 * jax.lax.dot_general(*operands, **options)},
        {"promote_dtype": lambda operands, dtype: [jnp.abs(operand) for operand in operands]},
    ],
)
def test_a_layer_with_functions_of_its_own_is_left_alone(options):
    layer = linear(**options)
    np.testing.assert_array_equal(jc.flax.quantize_model(layer, "int4")(X), layer(X))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
def test_an_abstract_model_on_a_mesh_keeps_its_annotations(kind, format):
    def make():
        annotated = linear(kernel_init=nnx.with_partitioning(nnx.initializers.normal(), (None, "model")))
        return jc.flax.quantize_model(nnx.List([annotated, linear()]), format)

    mesh = jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        abstract, concrete = nnx.eval_shape(make), make()
    assert jax.tree.structure(nnx.state(abstract)) == jax.tree.structure(nnx.state(concrete))
    kernel = abstract[0].kernel.get_value()
    assert (None, "model") in abstract[0].kernel.get_metadata().values()
    wanted = kernel.partition_spec(NamedSharding(mesh, P(None, "model")))
    named = nnx.get_named_sharding(nnx.state(concrete), mesh)[0]["kernel"].get_value()
    for leaf, *shardings in zip(*map(jax.tree.leaves, (kernel, wanted, named)), strict=True):
        if abstract[0].bias.sharding is not None:  # On Auto axes, Flax 0.12.4 gives no abstract array a sharding.
            shardings.append(leaf.sharding)
        assert len({sharding.shard_shape(leaf.shape) for sharding in shardings}) == 1


def test_the_host_reads_no_leaf_between_steps(monkeypatch):
    model, step = jc.flax.quantize_model(linear(dtype=jnp.bfloat16), "int4"), nnx.jit(lambda model: model(X))
    first = step(model)
    monkeypatch.setattr(jax, "device_get", lambda _: pytest.fail("a leaf was read"))
    for _ in range(3):
        np.testing.assert_array_equal(step(model), first)


def test_a_linen_layer_runs_from_serialized_parameters():
    layer = jc.flax.linen.Linear(128, 48, use_bias=False)
    saved, target = ({"params": {"kernel": jc.quantize_int4(np.eye(128, 48, k, np.float32))}} for k in (0, 1))
    restored = serialization.from_bytes(target, serialization.to_bytes(saved))
    np.testing.assert_array_equal(layer.apply(restored, X), X[:, :48])
