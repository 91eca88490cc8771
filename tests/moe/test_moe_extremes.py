"""`moe` where a step on the way is out of range, masked or empty, while the result is an ordinary number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close

import jax_cutlass as jc

H = 32


def uniform_layer(x, w_in, w_out, gates, dy, dtype=np.float16):
    """One token, and an expert for each gate. Every entry of an array is the same, or the same for each expert."""
    e = len(gates)

    def per_expert(values):
        return np.broadcast_to(np.reshape(values, (-1, 1, 1)), (e, H, H)).astype(dtype)

    inputs = {"x": np.full((1, H), x, dtype), "w_in": per_expert(w_in), "w_out": per_expert(w_out)}
    biases = {name: np.zeros((e, H), np.float32) for name in ("bias_in", "bias_out")}
    return inputs | biases | {"gates": np.float32([gates])}, np.full((1, H), dy, dtype)


def in_float64(inputs, dy):
    """The result and the gradients of a `uniform_layer` whose relu passes everything."""
    x, w_in, w_out, gates = (np.float64(inputs[name])[..., 0, 0] for name in ("x", "w_in", "w_out", "gates"))
    gates, dy = np.float64(inputs["gates"][0]), np.float64(dy[0, 0])
    act, d_pre = H * x * w_in, gates * H * dy * w_out
    return {
        "y": (gates * H * act * w_out).sum(),
        "x": (H * d_pre * w_in).sum(),
        "w_in": (x * d_pre)[:, None, None],
        "w_out": (gates * act * dy)[:, None, None],
        "bias_in": d_pre[:, None],
        "bias_out": (gates * dy)[:, None],
        "gates": H * dy * H * act * w_out,
    }


def assert_right(implementation, activation, inputs, dy):
    @jax.jit
    def step(inputs, dy):
        ids = np.arange(inputs["gates"].size)[None]
        y, pull = jax.vjp(
            lambda a: jc.moe(**a, expert_ids=ids, activation=activation, implementation=implementation), inputs
        )
        return {"y": y} | pull(dy)[0]

    got = step(inputs, dy)
    for name, want in in_float64(inputs, dy).items():
        with np.errstate(over="ignore"):
            rounded = np.broadcast_to(want, got[name].shape).astype(got[name].dtype)
        np.testing.assert_allclose(got[name], rounded, rtol=2e-3, err_msg=name)


# x, w_in, w_out, gates, dy
GATES = {
    "a row overflows before its gate": (1, 1, 100, [0.125, 0], 2.0**-6),
    "a row vanishes before its gate": (2.0**-10, 2.0**-9, 2.0**-18, [2.0**20, 0], 1),
    "a gate is too small for float16": (1, 2.0**-5, 2.0**10, [2.0**-30, 0], 2.0**14),
    "a gate is too large for float16": (1, 2.0**-5, 2.0**-12, [2.0**20, 0], 2.0**-10),
}
PROJECTIONS = {
    "two experts' rows cancel": (1, 1, [100, -99], [1, 1], 1),
    "the projection's gradient overflows": (2.0**-6, 2.0**-8, 2.0**8, [1, 0], 2.0**5),
    "the projection's gradient vanishes": (2.0**12, 2.0**-10, 2.0**-20, [1, 0], 2.0**-14),
}


@pytest.mark.parametrize("case", [*GATES, *PROJECTIONS])
def test_float16_steps_stay_in_range(implementation, case):
    assert_right(implementation, "relu", *uniform_layer(*(GATES | PROJECTIONS)[case]))


@pytest.mark.parametrize("case", GATES)
def test_float16_gates_stay_in_range_beside_a_callable(implementation, case):
    assert_right(implementation, jax.nn.relu, *uniform_layer(*GATES[case]))


def test_the_transpose_of_a_float16_pullback_is_the_tangent(implementation):
    inputs, dy = uniform_layer(1, 2.0**-5, 2.0**-4, [0.5, 0.25], 1)
    weights = {name: inputs[name] for name in ("x", "w_in", "w_out", "gates")}

    def layer(weights):
        return jc.moe(**weights, expert_ids=np.array([[0, 1]]), activation=jax.nn.relu, implementation=implementation)

    (tangent,) = jax.jit(lambda a: jax.linear_transpose(jax.vjp(layer, a)[1], dy)((a,)))(weights)
    assert_close(tangent, 4 * in_float64(inputs, dy)["y"])  # It is linear in each of the four.


@pytest.mark.parametrize("ids", [[0, -1], [7, 0], [-1, -1]])
def test_a_masked_slot_gives_the_activations_parameters_no_gradient(implementation, ids):
    inputs, _ = uniform_layer(1, 1, 1, [1], 1, jnp.bfloat16)

    def loss(s):
        def activation(p):
            p = p.astype(jnp.float32)
            return s * p / jnp.linalg.norm(p, axis=1, keepdims=True)

        gates = np.where(np.equal([ids], 0), 1, np.nan).astype(np.float32)
        arguments = inputs | {"gates": gates, "expert_ids": np.array([ids])}
        return jc.moe(**arguments, activation=activation, implementation=implementation).sum(dtype=jnp.float32)

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(2.0), ids.count(0) * H * H / np.sqrt(H), rtol=1e-2)


@pytest.mark.parametrize("activation", ["relu", jax.nn.relu])
@pytest.mark.parametrize("mapped", ["x", "w_in", "w_out", "gates", "expert_ids"])
def test_an_empty_batch(implementation, mapped, activation):
    shapes = {"x": (3, 8), "w_in": (2, 8, 8), "w_out": (2, 8, 8), "gates": (3, 1)}
    inputs = {name: np.ones((0, *shape) if name == mapped else shape, jnp.bfloat16) for name, shape in shapes.items()}
    ids = np.zeros((0, 3, 1) if mapped == "expert_ids" else (3, 1), np.int32)

    def layer(arguments):
        return jc.moe(**arguments, activation=activation, implementation=implementation)

    @jax.jit
    def step(inputs):
        axes = {name: 0 if name == mapped else None for name in (*shapes, "expert_ids")}
        y, pull = jax.vjp(lambda inputs: jax.vmap(layer, [axes])(inputs | {"expert_ids": ids}), inputs)
        return y, pull(y)[0]

    y, gradients = step(inputs)
    assert y.shape == (0, 3, 8)
    for name, gradient in gradients.items():
        assert_close(gradient, np.zeros(inputs[name].shape), name=name)


def test_an_empty_batch_of_routes(implementation):
    routing = jax.vmap(lambda ids: jc.route(ids, 4, implementation=implementation))(np.zeros((0, 3, 2), np.int32))
    assert [array.shape for array in routing] == [(0, 6), (0, 6), (0, 4)]


def test_a_missing_top_k_axis_is_named():
    x, w = np.ones((3, 8), np.float32), np.ones((2, 8, 8), np.float32)
    with pytest.raises(ValueError, match=r"the top_k axis is missing.*expert_ids\[\.\.\., None\]"):
        jc.moe(x, w, w, np.zeros(3, np.int32), np.ones(3, np.float32), activation="relu")
