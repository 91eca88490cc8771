"""Flax models with quantized weights."""

import jax
import jax.numpy as jnp
import numpy as np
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


@pytest.mark.parametrize(("format", "options", "epsilons"), [("int4", {"group_size": 32}, 3), ("fp8", {}, 14)])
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


def test_orbax_round_trip(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    saved, other = (jc.flax.quantize_model(Model(seed), "int4", symmetric=False) for seed in (0, 1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(saved))
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "model", nnx.state(other)))
    np.testing.assert_array_equal(other(X)[0], saved(X)[0])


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
