"""The Flax layers' sharding metadata, and `MoE` on several CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, traverse_util
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close

import jax_cutlass as jc
from jax_cutlass.flax import MoEAux

X = np.random.default_rng(0).normal(size=(4, 3, 16)).astype(np.float32)
SIZES = (16, 8, 4, 2)
INIT = jax.nn.initializers.lecun_normal()
OPTIONS = {"shared_features": 8, "use_bias": True, "use_shared_gate": True}


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu")[:4])


def annotated(with_partitioning, names):
    inits = {"kernel_init": INIT, "bias_init": jax.nn.initializers.normal(0.5)}
    return {option: with_partitioning(init, names) for option, init in inits.items()}


def loss_and_aux(y, aux):
    return jnp.sin(y).sum() + aux.balance_loss, aux


def assert_same_step(actual, expected):
    (loss, aux), gradients = actual
    (expected_loss, expected_aux), expected_gradients = expected
    np.testing.assert_allclose([loss, aux.balance_loss], [expected_loss, expected_aux.balance_loss], rtol=1e-4)
    np.testing.assert_array_equal(aux.group_sizes, expected_aux.group_sizes)
    np.testing.assert_array_equal(aux.expert_ids, expected_aux.expert_ids)
    assert_all_close(gradients, jax.tree.leaves(expected_gradients), np.float32)


@pytest.fixture(scope="module")
def unsharded():
    """A layer's parameters, and its loss and gradients on one device."""
    with jax.default_device(jax.devices("cpu")[0]):
        layer = jc.flax.MoE(*SIZES, **OPTIONS, **annotated(lambda init, _: init, None), rngs=nnx.Rngs(0))
        return jax.device_get((nnx.to_pure_dict(nnx.state(layer)), nnx_step(layer, X)))


@nnx.jit
def nnx_step(layer, x):
    return nnx.value_and_grad(lambda layer: loss_and_aux(*layer(x, return_aux=True)), has_aux=True)(layer)


def test_each_parameter_takes_the_names_of_its_own_axes():
    names = ("experts", "embed", "mlp")
    inward = {"kernel": P("embed", "mlp"), "bias": P("mlp")}
    dense = {"gate": inward, "up": inward, "down": {"kernel": P("mlp", "embed"), "bias": P("embed")}}
    expected = jax.tree.map(lambda spec: P("experts", *spec), dense)
    expected |= {"shared": dense, "router": {"kernel": P("embed", None), "bias": P(None)}}
    expected["shared_gate"] = {"kernel": P("embed", None)}

    for with_partitioning in (linen.with_partitioning, linen.with_logical_partitioning):
        twin = jc.flax.linen.MoE(*SIZES, **OPTIONS, **annotated(with_partitioning, names))
        assert linen.get_partition_spec(jax.eval_shape(twin.init, jax.random.key(0), X))["params"] == expected

    options = OPTIONS | annotated(nnx.with_partitioning, names)
    with jax.set_mesh(jax.make_mesh((1, 1, 1), names, devices=jax.devices("cpu")[:1])):
        layer = nnx.eval_shape(lambda: jc.flax.MoE(*SIZES, **options, rngs=nnx.Rngs(0)))
    assert nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer))) == expected


@pytest.mark.filterwarnings("ignore:.*Auto axes")
@pytest.mark.parametrize(
    ("axis_type", "names"),
    [(AxisType.Explicit, ("a", None, "b")), (AxisType.Explicit, (None, "a", "b")), (AxisType.Auto, ("a", None, "b"))],
    ids=["expert and tensor", "fsdp and tensor", "auto"],
)
def test_annotated_layers_match_one_device(unsharded, axis_type, names):
    with jax.set_mesh(make_mesh(axis_type)):
        layer = jc.flax.MoE(*SIZES, **OPTIONS, **annotated(nnx.with_partitioning, names), rngs=nnx.Rngs(0))
        assert layer.up.kernel[...].sharding.spec == P(*names)
        assert_same_step(nnx_step(layer, jax.device_put(X, P("a"))), unsharded[1])


def test_the_block_and_a_mask_on_an_explicit_mesh():
    options, mask = {"shared_features": 8, "use_shared_gate": True}, np.arange(12).reshape(4, 3) % 5 > 0
    with jax.set_mesh(make_mesh()):
        layer = jc.flax.MoE(*SIZES, **options, **annotated(nnx.with_partitioning, ("a", None, "b")), rngs=nnx.Rngs(0))
        y, masked = nnx.jit(lambda layer, x: (layer(x), layer(x, mask=mask)))(layer, jax.device_put(X, P("a")))
    parameters = jax.device_get(nnx.to_pure_dict(nnx.state(layer)))
    expected = np.asarray(jax.jit(jc.flax.linen.MoE(*SIZES, **options).apply)({"params": parameters}, X))
    np.testing.assert_allclose([y, masked], [expected, np.where(mask[..., None], expected, 0)], atol=1e-5)


def expert_spec(path, _):
    return P() if path[0] in ("router", "shared", "shared_gate") else P("a")


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_expert_parallelism_matches_one_device(unsharded, api):
    parameters, expected = unsharded
    options = OPTIONS | {"axis_name": "a", "exchange": "all_to_all", "capacity_factor": 0.5}
    graph = nnx.graphdef(nnx.eval_shape(lambda: jc.flax.MoE(*SIZES, **options, rngs=nnx.Rngs(0))))
    twin = jc.flax.linen.MoE(*SIZES, **options)
    assert jax.eval_shape(twin.init, jax.random.key(0), X)["params"]["up"]["kernel"].shape == (4, 16, 8)

    def apply(parameters, x):
        if api == "nnx":
            return nnx.merge(graph, parameters)(x, return_aux=True)
        return twin.apply({"params": parameters}, x, return_aux=True)

    specs = traverse_util.path_aware_map(expert_spec, parameters), P("a")
    with jax.set_mesh(make_mesh()):
        mapped = jax.shard_map(apply, in_specs=specs, out_specs=(P("a"), MoEAux(P(), P(), P("a"), P("a"))))
        step = jax.jit(jax.value_and_grad(lambda *inputs: loss_and_aux(*mapped(*inputs)), has_aux=True))
        arguments = jax.device_put((parameters, X), specs)
        assert_same_step(step(*arguments), expected)
        assert any(call.kernel.startswith("all_to_all of 3 rows") for call in jc.explain(mapped, *arguments))


def test_experts_that_were_not_split_are_refused():
    with jax.set_mesh(make_mesh()):
        layer = jc.flax.MoE(*SIZES, axis_name="a", rngs=nnx.Rngs(0))
        mapped = jax.shard_map(lambda layer, x: layer(x), in_specs=(P(), P("a")), out_specs=P("a"))
        with pytest.raises(ValueError, match="hold 4 experts on each of 2 shards"):
            jax.eval_shape(mapped, layer, jax.device_put(X, P("a")))
