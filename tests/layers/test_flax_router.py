"""The router's options of the MoE layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from product_lowering import bf16, launches

import jax_cutlass as jc

X = np.random.default_rng(0).normal(size=(12, 16)).astype(np.float32)
BIAS = np.array([0, 0, 0.4, 0, -0.3, 0, 0, 0.2], np.float32)
DEEPSEEK = {"score": "sigmoid", "num_groups": 4, "top_groups": 2, "gate_scale": 2.5, "use_selection_bias": True}


def biased_layer():
    layer = jc.flax.MoE(16, 8, 8, 3, rngs=nnx.Rngs(0), **DEEPSEEK)
    layer.selection_bias[...] += BIAS
    return layer


def test_a_deepseek_router_matches_numpy():
    layer = biased_layer()
    y, aux = layer(X, return_aux=True)

    router, gate, up, down = (np.float64(part.kernel[...]) for part in (layer.router, layer.gate, layer.up, layer.down))
    scores, counts = 1 / (1 + np.exp(-X @ router)), np.zeros(8)
    for x, score, row in zip(X, scores, y, strict=True):
        groups = np.argsort(-(score + BIAS).reshape(4, 2).sum(1))[:2]
        ids = np.argsort(np.where(np.isin(np.arange(8) // 2, groups), -score - BIAS, np.inf))[:3]
        outputs = [(x @ gate[e] / (1 + np.exp(-x @ gate[e])) * (x @ up[e])) @ down[e] for e in ids]
        np.testing.assert_allclose(row, 2.5 * score[ids] / score[ids].sum() @ outputs, atol=1e-5)
        counts[ids] += 1
    np.testing.assert_array_equal(aux.group_sizes, counts)
    shares = (scores / scores.sum(1, keepdims=True)).mean(0)
    np.testing.assert_allclose(aux.balance_loss, 8 * counts / counts.sum() @ shares, rtol=1e-5)


def test_the_selection_bias_is_no_parameter_in_either_twin():
    layer, twin = biased_layer(), jc.flax.linen.MoE(16, 8, 8, 3, **DEEPSEEK)
    parameters, rest = map(nnx.to_pure_dict, nnx.state(layer, nnx.Param, ...))
    assert list(rest) == ["selection_bias"]
    np.testing.assert_array_equal(twin.init(jax.random.key(0), X)["batch_stats"]["selection_bias"], np.zeros(8))
    np.testing.assert_array_equal(twin.apply({"params": parameters, "batch_stats": rest}, X), layer(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"score": "tanh"}, "score must be"), ({"num_groups": 3}, "must divide"), ({"num_groups": 4}, "at most the 2")],
)
def test_bad_options_are_refused_when_the_layer_is_made(options, message):
    with pytest.raises(ValueError, match=message):
        jc.flax.MoE(16, 8, 8, 3, rngs=nnx.Rngs(0), **options)


def test_the_choice_is_one_launch():
    layer = jc.flax.MoE(16, 8, 8, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **DEEPSEEK)
    assert launches(lambda x: layer(x), bf16(4, 16)).count("choose_and_sort") == 1
    assert launches(lambda x: layer(x), bf16(40, 16)).count("choose_experts") == 1
