"""`add_adapters` and `merge_adapters`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.random.default_rng(0).standard_normal((16, 32), np.float32)


def make_model(**options):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(32, 32, rngs=rngs), jc.flax.MoE(32, 32, 4, 2, shared_features=32, **options, rngs=rngs)
    )


def adapters_of(model):
    return dict(nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)))


@pytest.mark.parametrize("order", ["floats", "quantized first", "quantized after"])
def test_trains_and_merges(order):
    frozen = make_model() if order == "floats" else jc.flax.quantize_model(make_model(), "int4")
    model = jc.flax.add_adapters(frozen if order != "quantized after" else make_model(), 3, alpha=6, rngs=nnx.Rngs(1))
    model = jc.flax.quantize_model(model, "int4") if order == "quantized after" else model
    assert len(adapters_of(model)) == 14 and not adapters_of(frozen)
    np.testing.assert_allclose(model(X), frozen(X), atol=1e-5)

    @nnx.jit
    def step(model):
        loss, gradients = nnx.value_and_grad(
            lambda m: jnp.mean((m(X) - X) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )(model)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.3 * g, nnx.state(model, nnx.LoRAParam), gradients))
        return loss

    losses = [step(model) for _ in range(8)]
    assert losses[-1] < 0.8 * losses[0]
    merged, up = jc.flax.merge_adapters(model, jnp.float32), model.layers[1].up
    np.testing.assert_allclose(merged(X), model(X), atol=1e-4)
    kernel = up.kernel[...] if order == "floats" else up.kernel.get_value().dequantize()
    np.testing.assert_allclose(merged.layers[1].up.kernel[...], kernel + 2 * up.lora_a[...] @ up.lora_b[...], atol=1e-6)
    assert not adapters_of(merged)


def test_float32_adapters_leave_a_layer_in_16_bits():
    layer = jc.flax.GroupedLinear(2, 32, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert (
        jc.flax.add_adapters(layer, 2, rngs=nnx.Rngs(1))(X.astype(jnp.bfloat16), np.array([9, 7])).dtype == jnp.bfloat16
    )


def test_adapters_are_sharded_like_their_kernels():
    with jax.set_mesh(jax.make_mesh((2, 2), ("e", "i"), devices=jax.devices("cpu")[:4])):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("e", None, "i"))
        frozen = jc.flax.MoE(32, 32, 4, 2, kernel_init=init, rngs=nnx.Rngs(0))
        layer = jc.flax.add_adapters(frozen, 2, rngs=nnx.Rngs(1))
        assert jax.typeof(layer.up.lora_b[...]).sharding.spec == P("e", None, "i")
        assert jax.typeof(layer.down.lora_a[...]).sharding.spec == P("e", "i", None)
        np.testing.assert_allclose(layer(X), frozen(X), atol=1e-5)


def test_where_and_wrong_arguments():
    model, rngs = make_model(), nnx.Rngs(1)
    adapted = jc.flax.add_adapters(model, 2, where=nnx.PathContains("router"), rngs=rngs)
    assert [path[-2:] for path in adapters_of(adapted)] == [("router", "lora_a"), ("router", "lora_b")]
    adapted.layers[1].router.lora_b[...] = np.float32([[1, 0, 0, 0], [0, 0, 0, 0]])
    assert not np.allclose(adapted(X), model(X), atol=1e-2)
    with pytest.raises(ValueError, match="has an adapter already"):
        jc.flax.add_adapters(adapted, 2, where=True, rngs=rngs)
    with pytest.raises(ValueError, match="nothing to train"):
        jc.flax.add_adapters(model, 2, where=False, rngs=rngs)
    with pytest.raises(ValueError, match="at least 1"):
        jc.flax.add_adapters(model, 0, rngs=rngs)


def test_qwix_reaches_our_layers_and_its_own():
    qwix = pytest.importorskip("qwix")
    from jax_cutlass.flax.qwix import LoraProvider

    def applied(**options):
        rules = [
            qwix.LoraRule(module_path=path, rank=4, alpha=8, **options) for path in (".*/0", ".*/(up|down)", "none")
        ]
        provider = LoraProvider(rules, rngs=nnx.Rngs(1))
        return qwix.apply_lora_to_model(frozen, provider, X, rngs=nnx.Rngs(2)), provider

    frozen = jc.flax.quantize_model(make_model(), "int4", where=jc.flax.GroupedLinear)
    model, provider = applied()
    assert [rule.module_path for rule in provider.get_unused_rules()] == ["none"]
    owners = {"/".join(map(str, path[1:-1])) for path in adapters_of(model)}
    assert owners == {"0", "1/up", "1/down", "1/shared/up", "1/shared/down"}
    assert model.layers[1].up.lora_scale == 2
    np.testing.assert_allclose(nnx.jit(lambda model: model(X))(model), frozen(X), atol=1e-5)
    gradient = nnx.grad(lambda model: jnp.square(model(X)).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    for path, value in nnx.to_flat_state(nnx.jit(gradient)(model)):
        assert np.any(value[...]) == path[-1].endswith("lora_b"), path
    with pytest.raises(ValueError, match="quantization or dropout"):
        applied(dropout=0.1)
