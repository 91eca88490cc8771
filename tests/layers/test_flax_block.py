"""`MoE` on `moe_block`, and what its call takes and returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_cutlass as jc
from jax_cutlass.flax import _layers

X = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
MASK = np.arange(12).reshape(2, 6) % 5 > 0
SIZES, SHARED = (16, 8, 8, 2), {"shared_features": 24, "use_shared_gate": True}
NOISE = jax.nn.initializers.normal(0.5)


def make(**options):
    return jc.flax.MoE(*SIZES, **options, bias_init=NOISE, rngs=nnx.Rngs(0))


def parameters(layer):
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


@nnx.jit(static_argnames="return_aux")
def call(layer, x, **options):
    return layer(x, **options)


def in_numpy(layer, ids=None):
    """A layer with a gated shared expert, and softmax gates that are not normalized."""
    p, x = jax.tree.map(np.float64, parameters(layer)), np.float64(X)

    def expert(p, e=...):
        gate, up, down = (p[name]["kernel"][e] for name in ("gate", "up", "down"))
        return (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down

    logits = x @ p["router"]["kernel"]
    scores = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    if ids is None:  # The best of two groups, by its best expert.
        ids = np.argsort(-scores * (np.arange(8) // 4 == scores.argmax(-1, keepdims=True) // 4))[..., :2]
    y = sum(expert(p, e) * scores[..., e, None] * (ids == e).sum(-1, keepdims=True) for e in range(8))
    counts = (ids[..., None] == np.arange(8)).sum((0, 1, 2))
    aux = 8 * counts / counts.sum() @ scores.mean((0, 1)), counts, ids, logits
    return y + expert(p["shared"]) / (1 + np.exp(-x @ p["shared_gate"]["kernel"])), aux


@pytest.mark.parametrize("ids", [None, np.random.default_rng(1).integers(-1, 9, (2, 6, 2), np.int32)])
def test_both_twins_match_numpy_with_and_without_the_record(ids):
    options = SHARED | {"normalize_gates": False, "num_groups": 2, "group_rank": "max"}
    layer, twin = make(**options), jc.flax.linen.MoE(*SIZES, **options)
    expected, expected_aux = in_numpy(layer, ids)
    y, aux = call(layer, X, expert_ids=ids, return_aux=True)
    by_linen = jax.jit(twin.apply)({"params": parameters(layer)}, X, expert_ids=ids)
    np.testing.assert_allclose([y, call(layer, X, expert_ids=ids), by_linen], [expected] * 3, atol=1e-5)
    for field, wanted in zip(aux, expected_aux, strict=True):
        np.testing.assert_allclose(field, wanted, atol=1e-5)


def test_replaying_the_records_experts_gives_the_blocks_gradients():
    layer = make(**SHARED)
    ids = call(layer, X, return_aux=True)[1].expert_ids
    by_block = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(X)).sum()))(layer)
    replayed = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(X, expert_ids=ids, return_aux=True)[0]).sum()))(layer)
    for got, wanted in zip(*map(jax.tree.leaves, (replayed, by_block)), strict=True):
        assert np.any(wanted)
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("score", ["softmax", "sqrtsoftplus"])
def test_masked_tokens_give_0_and_count_nowhere_whatever_they_hold(score):
    @nnx.jit
    def step(layer, x, mask):
        def loss(layer):
            y, aux = layer(x, mask=mask, return_aux=True)
            return jnp.sin(y).sum() + aux.balance_loss + jnp.square(aux.logits).sum(), (y, aux)

        return nnx.grad(loss, has_aux=True)(layer)

    layer = make(**SHARED, use_bias=True, score=score)
    gradients, (y, aux) = step(layer, np.where(MASK[..., None], X, np.nan), np.int32(MASK))
    wanted, (real_y, real_aux) = step(layer, X[MASK], None)
    assert not np.any(y[~MASK]) and not np.any(aux.logits[~MASK]) and np.all(aux.expert_ids[~MASK] == -1)
    pairs = [(y[MASK], real_y), *zip(aux[:2], real_aux[:2], strict=True)]
    for got, right in [*pairs, *zip(*map(jax.tree.leaves, (gradients, wanted)), strict=True)]:
        np.testing.assert_allclose(got, right, atol=1e-4, equal_nan=False)
    _, (y, aux) = step(layer, X, np.zeros_like(MASK, np.int32))
    assert not np.any(y) and aux.balance_loss == 0 and not np.any(aux.group_sizes)


def test_the_balance_loss_takes_shares_of_sqrtsoftplus_however_small():
    layer = make(score="sqrtsoftplus")
    layer.router.kernel[...] *= 30
    _, aux = call(layer, X, return_aux=True)
    scores = np.sqrt(np.logaddexp(0, np.float64(aux.logits)))
    shares = (scores / scores.sum(-1, keepdims=True)).mean((0, 1))
    np.testing.assert_allclose(aux.balance_loss, 8 * np.float64(aux.group_sizes) / 24 @ shares, rtol=1e-5)
    gradient = jax.grad(lambda logits: _layers._shares(logits, "sqrtsoftplus")[0])(jnp.float32([-200, -202]))
    np.testing.assert_allclose(gradient, np.array([0.5, -0.5]) * np.e / (1 + np.e) ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "dtype", "is_block"),
    [
        (SHARED, jnp.bfloat16, True),
        ({"use_bias": True, "quantize": "fp8"}, jnp.bfloat16, True),
        ({}, jnp.float32, False),
        (SHARED | {"use_bias": True}, jnp.bfloat16, False),
    ],
)
def test_the_block_runs_wherever_it_computes_the_layer(options, dtype, is_block, monkeypatch):
    calls = []
    monkeypatch.setattr(_layers, "moe_block", lambda **block: calls.append(block) or jc.moe_block(**block))
    layer = make(**options, dtype=jnp.bfloat16)
    y, (by_parts, _) = nnx.jit(lambda layer, x: (layer(x), layer(x, return_aux=True)))(layer, X.astype(dtype))
    assert len(calls) == is_block and y.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(y), np.float32(by_parts), atol=0.03)


def test_the_block_takes_the_marked_kernels_of_accumulated_gradients():
    layer, x = jc.flax.linen.MoE(*SIZES, **SHARED, dtype=jnp.bfloat16), X.astype(jnp.bfloat16)
    params = parameters(make(**SHARED))

    def loss(params, x):
        return jnp.sin(layer.apply({"params": params}, x).astype(jnp.float32)).sum()

    where = {name: name in ("gate", "up", "down", "shared") for name in params}
    _, gradients = jax.jit(jc.accumulate_gradients(loss, where))(params, x)
    for got, wanted in zip(*map(jax.tree.leaves, (gradients, jax.jit(jax.grad(loss))(params, x))), strict=True):
        assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)


def test_a_router_of_the_users_own_is_called():
    layer = make()
    layer.router = lambda x: jnp.broadcast_to(jnp.arange(8.0), (*x.shape[:-1], 8))
    np.testing.assert_allclose(layer(X), layer(X, expert_ids=np.broadcast_to([7, 6], (2, 6, 2))), atol=1e-6)


def test_the_shared_gate_is_not_quantized():
    layer = jc.flax.quantize_model(make(**SHARED), "int4")
    assert list(parameters(layer)) == ["router", "shared_gate"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="set shared_features"):
        make(use_shared_gate=True)
    with pytest.raises(ValueError, match="group_rank"):
        make(group_rank="best")
    layer = make()
    with pytest.raises(ValueError, match="mask must have shape"):
        layer(X, mask=MASK[0])
    with pytest.raises(TypeError, match="mask must hold bools"):
        layer(X, mask=np.float32(MASK))
    with pytest.raises(ValueError, match="expert_ids must have shape"):
        layer(X, expert_ids=np.zeros((2, 6, 3), np.int32))
