"""Flax models with quantized weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from moe_oracle import assert_all_close

import jax_cutlass as jc

X = np.random.default_rng(0).standard_normal((2, 6, 128)).astype(jnp.bfloat16)

pytestmark = pytest.mark.usefixtures("standard_promotion")


class Model(nnx.Module):
    def __init__(self, seed=0, **options):
        rngs, options = nnx.Rngs(seed), {"dtype": jnp.bfloat16, **options}
        self.moe = jc.flax.MoE(128, 64, 4, 2, shared_features=32, rngs=rngs, **options)
        self.heads = nnx.List([jc.flax.Linear(128, 48, bias_init=nnx.initializers.ones, rngs=rngs, **options)])
        self.plain = nnx.Linear(128, 48, bias_init=nnx.initializers.ones, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x):
        return self.moe(x), self.heads[0](x), self.plain(x)


def quantized_paths(model):
    return {"/".join(map(str, path[:-1])) for path, _ in nnx.to_flat_state(nnx.state(model, jc.flax.QuantizedWeight))}


@pytest.mark.parametrize(
    ("format", "options", "epsilons"),
    [("int4", {"group_size": 32}, 3), ("fp8", {}, 14), ("fp8", {"block": (1, None)}, 14), ("nvfp4", {}, 3)],
)
def test_a_converted_model_computes_with_its_rounded_weights(format, options, epsilons, implementation):
    model = Model(implementation=implementation)
    converted = jc.flax.quantize_model(model, format, **options)
    assert not quantized_paths(model)
    projections = {f"moe/{owner}{name}" for owner in ("", "shared/") for name in ("gate", "up", "down")}
    assert quantized_paths(converted) == projections | {"heads/0", "plain"}

    rounded = nnx.state(converted, jc.flax.QuantizedWeight)
    is_weight = {"is_leaf": lambda leaf: isinstance(leaf, jc.flax.QuantizedWeight)}
    nnx.update(model, jax.tree.map(lambda weight: weight.get_value().dequantize(), rounded, **is_weight))
    call = nnx.jit(lambda model: model(X))
    assert_all_close(call(converted), call(model), jnp.bfloat16, epsilons=epsilons)


@pytest.mark.parametrize(("format", "made"), [("fp4", "mxfp4"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")])
def test_the_names_of_fp4(format, made):
    converted = nnx.eval_shape(lambda: jc.flax.quantize_model(Model(), format))
    assert converted.moe.up.kernel.get_value().format == made


def test_a_linen_layer_takes_quantized_kernels():
    layer = jc.flax.linen.MoE(128, 64, 4, 2, shared_features=32, dtype=jnp.bfloat16)
    floats = jax.jit(layer.init)(jax.random.key(0), X)

    def converted(convert):
        return jax.tree.map_with_path(lambda path, w: w if path[1].key == "router" else convert(w), floats)

    apply, packed = jax.jit(layer.apply), converted(jc.quantize_fp4)
    assert_all_close(apply(packed, X), apply(converted(lambda w: jc.quantize_fp4(w).dequantize()), X), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"kernel has shape \(4, 128, 64\), but .* needs \(4, 128, 32\)"):
        layer.clone(hidden_features=32).apply(packed, X)


def test_where_chooses_layers():
    by_type = jc.flax.quantize_model(Model(), "int4", where=jc.flax.GroupedLinear)
    assert quantized_paths(by_type) == {"moe/gate", "moe/up", "moe/down"}
    mixed = jc.flax.quantize_model(by_type, "fp8", where=nnx.Any(nnx.PathContains("heads"), nnx.PathContains("down")))
    assert quantized_paths(mixed) - quantized_paths(by_type) == {"heads/0", "moe/shared/down"}
    assert isinstance(mixed.moe.down.kernel.get_value(), jc.Int4Array)
    assert all(np.isfinite(np.float32(y)).all() for y in mixed(X))


def test_gradients_pass_through_frozen_weights_to_an_adapter():
    class Adapted(nnx.Module):
        def __init__(self):
            self.adapter = nnx.LoRA(
                128, 4, 128, dtype=jnp.bfloat16, b_initializer=nnx.initializers.normal(), rngs=nnx.Rngs(1)
            )
            self.base = jc.flax.quantize_model(Model(), "int4")

    def loss(model):
        return sum(jnp.square(y.astype(jnp.float32)).mean() for y in model.base(X + model.adapter(X)))

    gradients = dict(nnx.to_flat_state(nnx.jit(nnx.grad(loss))(Adapted())))
    assert [path for path in gradients if path[-1] == "kernel"] == [("base", "moe", "router", "kernel")]
    assert all(np.abs(gradient[...]).max() > 0 for gradient in gradients.values())


@pytest.mark.parametrize("symmetric", [False, True])
def test_orbax_round_trip(symmetric, tmp_path):
    saved = jc.flax.quantize_model(Model(), "int4", symmetric=symmetric)
    other = jc.flax.quantize_model(Model(seed=1), "int4", symmetric=False)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(saved))
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "model", nnx.state(other)))
    np.testing.assert_array_equal(other(X)[0], saved(X)[0])


def updated(model, source):
    nnx.update(model, nnx.state(source))
    return model


def updated_from_arrays(model, source):
    nnx.update(model, nnx.to_pure_dict(nnx.state(source)))
    return model


def merged(model, source):
    return nnx.merge(nnx.graphdef(model), nnx.state(source))


@functools.cache
def _converted(format):
    return jc.flax.quantize_model(Model(), format) if format else Model()


def in_format(format):
    return nnx.clone(_converted(format))


def trace(model):
    return nnx.eval_shape(lambda model: model(X), model)


@pytest.mark.parametrize("load", [updated, updated_from_arrays, merged])
@pytest.mark.parametrize(("source", "found"), [(None, "not quantized"), ("fp8", "an Fp8Array")])
@pytest.mark.parametrize("path", ["moe/gate", "moe/down", "moe/shared/up", "heads/0", "plain"])
def test_a_layer_that_loses_its_format_is_named(load, source, found, path):
    donor = in_format("int4")
    layers = [{"/".join(map(str, at)): m for at, m in nnx.iter_modules(each)} for each in (donor, in_format(source))]
    layers[0][path].kernel = layers[1][path].kernel
    with pytest.raises(TypeError, match=rf"layer '{path}' .* quantized to an Int4Array, .* is {found}"):
        trace(load(in_format("int4"), donor))


def test_a_float_checkpoint_does_not_restore_into_a_quantized_model(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(in_format(None).plain))
        checkpointer.wait_until_finished()
        layer = in_format("int4").plain
        state = nnx.state(layer)
        with pytest.raises(ValueError, match="kernel"):
            checkpointer.restore(tmp_path / "model", state)
        untargeted = checkpointer.restore(tmp_path / "model")
    nnx.update(layer, {name: variable["value"] for name, variable in untargeted.items()})
    with pytest.raises(TypeError, match=r"layer 'plain' .* not quantized"):
        layer(X)


@pytest.mark.parametrize("load", [updated, merged])
def test_a_layer_that_was_given_a_checkpoints_weight_keeps_its_format_too(load):
    layer, other = (jc.flax.Linear(128, 48, rngs=nnx.Rngs(0)) for _ in range(2))
    layer.kernel = jc.flax.QuantizedWeight(jc.quantize_fp8(layer.kernel[...]))
    with pytest.raises(TypeError, match="Linear layer from 128 to 48 features was quantized to an Fp8Array"):
        load(layer, other)(X)


@pytest.mark.filterwarnings("error")
def test_a_float_layer_that_is_loaded_with_quantized_weights_warns_until_it_is_converted():
    model = updated(Model(seed=1), in_format("int4"))
    for layer in (model.moe, model.heads[0]):
        with pytest.warns(UserWarning, match=r"Linear layer from .* features .* Int4Array .* cannot be trained"):
            trace(layer)
    assert_same_weights(jc.flax.quantize_model(model, "int4"), in_format("int4"))


def test_converting_again_quantizes_the_floats_that_were_loaded():
    model = updated(in_format("int4"), Model())
    assert_same_weights(jc.flax.quantize_model(model, "int4"), in_format("int4"))


def assert_same_weights(model, expected):
    trace(model)
    jax.tree.map(np.testing.assert_array_equal, model, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variable", [nnx.Param, jc.flax.QuantizedWeight])
@pytest.mark.parametrize("convert", [jnp.asarray, jc.quantize_fp8])
def test_assigning_a_kernel_changes_the_format_on_purpose(variable, convert):
    layer, w = in_format("int4").plain, convert(jnp.eye(128, 48, dtype=jnp.bfloat16))
    layer.kernel = variable(w)
    np.testing.assert_array_equal(layer(X), jc.matmul(X, w, bias=jnp.ones(48, jnp.bfloat16)))


def test_layers_from_different_paths_stack_and_their_state_holds_only_weights():
    layers = nnx.List([jc.flax.Linear(128, 48, rngs=nnx.Rngs(seed)) for seed in range(2)])
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *jc.flax.quantize_model(layers, "fp8"))
    expected = {"bias": nnx.Param(stacked.bias[...]), "kernel": jc.flax.QuantizedWeight(stacked.kernel.get_value())}
    assert stacked.kernel.shape == (2, 128, 48)
    assert jax.tree.structure(nnx.state(stacked)) == jax.tree.structure(nnx.State(expected))


def test_layers_train_in_fp8():
    gradients = [
        nnx.jit(nnx.grad(lambda model: sum(jnp.square(y.astype(jnp.float32)).sum() for y in model(X))))(
            Model(**options)
        )
        for options in ({"quantize": "fp8"}, {})
    ]
    errors = jax.tree.map(lambda a, b: float(jnp.linalg.norm(a - b) / jnp.linalg.norm(b)), *gradients)
    assert 0.005 < errors["moe"]["up"]["kernel"].get_value() < 0.15 and max(jax.tree.leaves(errors)) < 0.2


def test_errors():
    with pytest.raises(ValueError, match="format must be"):
        jc.flax.quantize_model(Model(), "int8")
    with pytest.raises(TypeError, match=r"model must be an nnx\.Module"):
        jc.flax.quantize_model({}, "int4")


@pytest.mark.usefixtures("standard_promotion")
def test_a_compressed_model_gives_the_same_results():
    rngs, x = nnx.Rngs(0), jax.random.normal(jax.random.key(0), (4, 128), jnp.bfloat16)
    model = nnx.Sequential(
        nnx.Linear(128, 64, dtype=jnp.bfloat16, use_bias=False, rngs=rngs),
        jc.flax.Linear(64, 128, param_dtype=jnp.bfloat16, use_bias=False, rngs=rngs),
    )
    compressed = jc.flax.quantize_model(model, "compressed")
    assert all(isinstance(layer.kernel.get_value(), jc.CompressedArray) for layer in compressed.layers)
    np.testing.assert_allclose(np.float32(nnx.jit(compressed)(x)), np.float32(model(x)), rtol=2**-7)
    with pytest.raises(TypeError, match="'layers/0' multiplies a float32 kernel"):
        jc.flax.quantize_model(nnx.Sequential(nnx.Linear(64, 16, rngs=rngs)), "compressed")
