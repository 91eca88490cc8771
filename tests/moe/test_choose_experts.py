"""`choose_experts` against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from product_lowering import bf16, launches
from router_oracle import oracle

import jax_cutlass as jc

ROUTERS = {
    "qwen": ((3, 5, 128), np.float32, {"top_k": 8}),
    "deepseek": (
        (9, 256),
        jnp.bfloat16,
        {"top_k": 8, "score": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "unnormalised": ((7, 60), np.float16, {"top_k": 4, "normalize": False}),
    "every expert": ((3, 70), np.float32, {"top_k": 70}),
    "groups of one": ((4, 6), np.float32, {"top_k": 2, "num_groups": 6, "top_groups": 3}),
    "deepseek-v2": ((9, 160), np.float32, {"top_k": 6, "num_groups": 8, "top_groups": 3, "group_rank": "max"}),
    "deepseek-v4": ((5, 256), np.float32, {"top_k": 6, "score": "sqrtsoftplus", "scale": 1.5}),
    "one": ((1,), np.float32, {"top_k": 1}),
    "kimi": ((3, 384), jnp.bfloat16, {"top_k": 8, "score": "sigmoid"}),
    "many": ((2, 2048), np.float32, {"top_k": 3, "num_groups": 64, "top_groups": 5}),
}
each_implementation = pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("cutlass", marks=[pytest.mark.gpu, pytest.mark.simulated])], indirect=True
)


@each_implementation
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("shape", "dtype", "options"), ROUTERS.values(), ids=ROUTERS)
def test_matches_the_oracle(implementation, shape, dtype, options, biased):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(shape).astype(dtype)  # In 16 bits, some tie.
    bias = {"bias": np.float32(rng.normal(0, 0.05, shape[-1]))} if biased else {}
    gates, ids = jax.jit(functools.partial(jc.choose_experts, **options, implementation=implementation))(logits, **bias)
    want = oracle(logits, **options, **bias)
    assert (gates.dtype, ids.dtype) == (jnp.float32, jnp.int32)
    np.testing.assert_array_equal(ids, want[1])
    np.testing.assert_allclose(gates, want[0], rtol=1e-5)


@each_implementation
@pytest.mark.parametrize(
    "options", [{}, {"score": "sigmoid", "num_groups": 4, "top_groups": 2}], ids=["plain", "groups"]
)
def test_ids_are_distinct_and_in_range_whatever_the_logits_hold(implementation, options):
    values = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, 1e30])
    rng = np.random.default_rng(0)
    logits = np.concatenate([values[:, None].repeat(40, 1), rng.choice(values, (20, 40))])
    for bias in (None, rng.choice(values, 40)):
        _, ids = jc.choose_experts(logits, 12, bias=bias, **options, implementation=implementation)
        assert all(len(set(row) & set(range(40))) == 12 for row in ids.tolist())
        assert bias is not None or (np.asarray(ids)[:6] == np.arange(12)).all()


@each_implementation
@pytest.mark.parametrize(
    "options", [{"normalize": False}, {"score": "sigmoid", "scale": 2.5}], ids=["softmax", "sigmoid"]
)
def test_derivatives_under_vmap(implementation, options):
    rng = np.random.default_rng(0)
    logits, tangent, dy = (np.float32(rng.standard_normal((2, 3, width))) for width in (16, 16, 4))
    bias = np.float32(rng.normal(0, 0.05, 16))

    def gates(logits, bias):
        return jax.vmap(lambda row: jc.choose_experts(row, 4, bias=bias, **options, implementation=implementation)[0])(
            logits
        )

    @jax.jit
    def derivatives(logits, bias):
        return jax.jvp(gates, (logits, bias), (tangent, bias))[1], *jax.vjp(gates, logits, bias)[1](dy)

    forward, backward, d_bias = derivatives(logits, bias)
    ids = oracle(logits, 4, bias=bias, **options)[1]
    above, below = (
        oracle(np.float64(logits) + step * np.float64(tangent), 4, **options, ids=ids)[0] for step in (1e-6, -1e-6)
    )
    want = (above - below) / 2e-6
    np.testing.assert_allclose(forward, want, atol=1e-5)
    np.testing.assert_allclose(np.vdot(backward, tangent), np.vdot(want, dy), rtol=1e-4)
    assert not np.any(d_bias)


@each_implementation
@pytest.mark.parametrize(
    ("logits", "options", "ids", "gates"),
    [
        ([-100, -101, -102, -120], {"score": "sigmoid"}, [0, 1], [0.731059, 0.268941]),
        ([10, -101, -102, -120], {"bias": np.float32([0, 2, 2, 0])}, [1, 2], [0.731059, 0.268941]),
        ([18, 25], {"score": "sigmoid"}, [1], [1]),
        ([18, 25, 0, 1], {"score": "sigmoid", "num_groups": 2}, [1], [1]),
        ([-np.inf, 60, -50], {}, [1, 2], [1, 0]),
        ([-0.0, 0.0, -1], {}, [0, 1], [0.5, 0.5]),
    ],
)
def test_scores_that_underflow_or_round_together(implementation, logits, options, ids, gates):
    got = jc.choose_experts(np.array([logits], jnp.bfloat16), len(ids), **options, implementation=implementation)
    assert got[1].tolist() == [ids]
    np.testing.assert_allclose(got[0], [gates], atol=1e-6)


@each_implementation
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_gates_and_gradients_are_right_for_any_finite_logits(implementation, score, normalize):
    rng, options = np.random.default_rng(0), {"score": score, "normalize": normalize}
    centres = np.float64([0, 0, 15, 25, 90, 1e4, -15, -20, -46, -88, -104, -200, -1e4])[:, None, None]
    logits = np.float32(centres + np.float64([0, 1, 30])[:, None] * rng.standard_normal((13, 3, 40))).reshape(-1, 40)
    huge = rng.choice(np.float32([-3e38, -1e30, -1e10, 0, 1e10, 1e30, 3e38]), (8, 40))
    huge[0], huge[1] = -3e38, 3e38
    dy = np.float32(rng.standard_normal((len(logits), 5)))

    @jax.jit
    def run(logits, dy):
        choose = functools.partial(jc.choose_experts, top_k=5, **options, implementation=implementation)
        gates, pull, ids = jax.vjp(choose, logits, has_aux=True)
        return gates, ids, *pull(dy)

    for values in (huge, logits):
        gates, ids, gradient = run(values, dy[: len(values)])
        want = oracle(values, 5, **options)
        np.testing.assert_array_equal(ids, want[1])
        np.testing.assert_allclose(gates, want[0], rtol=3e-5, atol=1e-30)
        assert np.isfinite(gradient).all()
    steps = 1e-5 * np.eye(40)[:, None]
    above, below = (oracle(logits + step, 5, **options, ids=np.tile(ids, (40, 1, 1)))[0] for step in (steps, -steps))
    np.testing.assert_allclose(gradient, ((above - below) * dy).sum(-1).T / 2e-5, rtol=1e-4, atol=2e-6)


@each_implementation
@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"score": "sqrtsoftplus", "scale": 2.0}])
def test_given_experts_keep_their_order_and_bad_ids_count_for_nothing(implementation, options):
    logits = np.float32(np.random.default_rng(0).standard_normal((3, 40)))
    given = np.int32([[39, 2, 2], [-1, 7, 40], [-(2**31), 2**31 - 1, 64]])

    def choose(logits, given):
        return jc.choose_experts(logits, 3, expert_ids=given, **options, implementation=implementation)

    gates, ids = jax.vmap(choose, (None, 0))(logits, given[None])
    np.testing.assert_array_equal(ids[0], given)
    np.testing.assert_allclose(gates[0], oracle(logits, 3, **options, ids=given)[0], rtol=1e-5)
    gradient = np.asarray(jax.grad(lambda logits: choose(logits, given)[0][:, 0].sum())(logits))
    assert gradient[0].any() and not gradient[1:].any()


@each_implementation
@pytest.mark.parametrize(("shape", "top_k"), [((0, 8), 2), ((3, 8), 0)])
def test_empty(implementation, shape, top_k):
    gates, ids = jc.choose_experts(np.ones(shape, np.float32), top_k, implementation=implementation)
    assert gates.shape == ids.shape == (shape[0], top_k)


def test_tokens_stay_sharded():
    logits, bias = np.float32(np.random.default_rng(0).standard_normal((8, 16))), np.zeros(16, np.float32)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "expert"), devices=jax.devices("cpu")[:4])):
        placed = jax.device_put(logits, P("data", "expert"))
        _, ids = jc.choose_experts(placed, 2, bias=bias)
        assert jax.grad(lambda logits: jc.choose_experts(logits, 2, bias=bias)[0].max(1).sum())(placed).any()
    assert ids.sharding.spec == P("data", None)
    np.testing.assert_array_equal(ids, oracle(logits, 2)[1])


def test_it_is_one_launch():
    assert launches(jax.vmap(lambda logits: jc.choose_experts(logits, 8)), bf16(4, 2, 128)) == ["choose_experts"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 9}, ValueError, "at most the 8 experts"),
        ({"num_groups": 4}, ValueError, "at most the 2 experts that take part"),
        ({"num_groups": 3}, ValueError, "divide the 8 experts"),
        ({"top_groups": 2}, ValueError, "from 1 to num_groups"),
        ({"score": "tanh"}, ValueError, '"softmax", "sigmoid" or'),
        ({"group_rank": "sum"}, ValueError, '"top2" or "max"'),
        ({"expert_ids": np.zeros((2, 2), np.int32)}, ValueError, r"expert_ids must have shape \(2, 3\)"),
        ({"bias": np.zeros(7)}, ValueError, r"bias must have shape \(8,\)"),
        ({"scale": np.ones(1)}, TypeError, "multiply the gates yourself"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        jc.choose_experts(np.ones((2, 8), np.float32), **{"top_k": 3} | options)
