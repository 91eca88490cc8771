"""`moe` under JAX's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from moe_oracle import (
    assert_all_close,
    assert_matches_oracle,
    interleaved_swiglu,
    make_problem,
    oracle,
    routings,
    with_gradients,
)

import jax_cutlass as jc


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.parametrize(
    "mapped",
    [
        ("x", "gates", "expert_ids"),
        ("w_in",),
        ("expert_ids",),
        ("x", "gates", "expert_ids", "w_in", "w_out", "bias_in"),
    ],
    ids="+".join,
)
def test_vmap_of_the_gradients(implementation, mapped):
    base, problems = make_problem(bias=True), []
    for seed in range(3):
        other = routings(make_problem(bias=True, seed=seed))["sentinel ids"]
        inputs = {name: (other if name in mapped else base).inputs[name] for name in base.inputs}
        ids = (other if "expert_ids" in mapped else base).expert_ids
        problems.append(dataclasses.replace(other, inputs=inputs, expert_ids=ids))
    inputs, ids, dy = stack([problem.arguments for problem in problems])
    inputs = {name: inputs[name] if name in mapped else base.inputs[name] for name in inputs}
    axes = ({name: 0 if name in mapped else None for name in inputs}, 0 if "expert_ids" in mapped else None, 0)

    step = jax.jit(jax.vmap(with_gradients(base.layer(implementation=implementation)), axes))
    results = jax.device_get(step(inputs, ids if "expert_ids" in mapped else base.expert_ids, dy))
    for index, problem in enumerate(problems):
        assert_matches_oracle(problem, jax.tree.map(lambda a, index=index: a[index], results))


def through_frozen_experts(layer, inputs, expert_ids, dy, names=("x", "gates")):
    y, pull = jax.vjp(lambda own: layer(inputs | own, expert_ids), {name: inputs[name] for name in names})
    return y, pull(dy)[0]


@pytest.mark.parametrize(
    ("mapped", "names"),
    [(("x", "gates", "expert_ids"), ("x", "gates")), ((), ("x",)), (("x", "w_out"), ("gates",))],
    ids=["tokens", "only dy", "a weight"],
)
def test_vmap_of_the_gradients_through_frozen_experts(implementation, mapped, names):
    base, problems = make_problem(bias=True), []
    for seed in range(4):
        other = routings(make_problem(bias=True, seed=seed))["sentinel ids"]
        inputs = {name: (other if name in mapped else base).inputs[name] for name in base.inputs}
        ids = (other if "expert_ids" in mapped else base).expert_ids
        problems.append(dataclasses.replace(other, inputs=inputs, expert_ids=ids))
    inputs, ids, dy = jax.tree.map(lambda a: a.reshape(2, 2, *a.shape[1:]), stack([p.arguments for p in problems]))
    inputs = {name: inputs[name] if name in mapped else base.inputs[name] for name in inputs}
    axes = ({name: 0 if name in mapped else None for name in inputs}, 0 if "expert_ids" in mapped else None, 0)

    step = functools.partial(through_frozen_experts, base.layer(implementation=implementation), names=names)
    y, gradients = jax.jit(jax.vmap(jax.vmap(step, axes), axes))(inputs, ids if axes[1] == 0 else base.expert_ids, dy)
    for index, problem in zip(np.ndindex(2, 2), problems, strict=True):
        terms = np.zeros(problem.expert_ids.shape)
        want_y, want = oracle(problem, terms)
        actual = {"y": y[index]} | {name: gradients[name][index] for name in names}
        assert_all_close(actual, {"y": want_y} | {name: want[name] for name in names}, y.dtype, gate_terms=terms)


def test_vmap_of_a_gradient_in_x_reads_the_weights_in_no_loop():
    problem = make_problem()
    inputs, ids, dy = stack([problem.arguments] * 3)

    def step(x, ids, dy):
        return through_frozen_experts(problem.layer(implementation="cutlass"), problem.inputs | {"x": x}, ids, dy)

    lowered = jax.jit(jax.vmap(step)).trace(inputs["x"], ids, dy).lower(lowering_platforms=("cuda",))
    assert "stablehlo.while" not in lowered.as_text()


def test_a_second_derivative_through_frozen_experts():
    problem = make_problem(tokens=(6,), dtype=np.float32, bias=True)

    def derivatives(layer):
        def of_x(x):
            return layer(problem.inputs | {"x": x}, problem.expert_ids)

        gradient = jax.grad(lambda x: jnp.sin(of_x(x)).sum())
        return jax.grad(lambda x: jnp.square(gradient(x)).sum())(problem.inputs["x"])

    actual = jax.jit(lambda: derivatives(problem.layer(implementation="xla")))()
    assert_all_close(actual, derivatives(dense_layer(problem)), np.float32, epsilons=10)


@pytest.mark.parametrize("mapped_weights", [False, True])
def test_gradient_of_vmap(implementation, mapped_weights):
    problem = routings(make_problem(tokens=(3, 8), pair=True, bias=True))["sentinel ids"]
    layer = problem.layer(implementation=implementation)

    def mapped(inputs, expert_ids):
        per_token = {name: inputs[name] for name in ("x", "gates")}
        if mapped_weights:
            per_token["w_out"] = lax.broadcast(inputs["w_out"], (3,))
        return jax.vmap(lambda per_token, ids: layer(inputs | per_token, ids))(per_token, expert_ids)

    assert_matches_oracle(problem, jax.jit(with_gradients(mapped))(*problem.arguments))


@pytest.mark.parametrize("policy", [None, jc.products_saveable], ids=["recompute", "save"])
def test_scan_over_rematerialised_layers(implementation, policy):
    problems = [make_problem(seed=seed) for seed in range(2)]
    layer = jax.checkpoint(problems[0].layer(implementation=implementation), policy=policy)

    def scanned(inputs, expert_ids):
        return lax.scan(lambda _, arguments: (None, layer(*arguments)), None, (inputs, expert_ids))[1]

    results = jax.device_get(jax.jit(with_gradients(scanned))(*stack([problem.arguments for problem in problems])))
    for index, problem in enumerate(problems):
        assert_matches_oracle(problem, jax.tree.map(lambda a, index=index: a[index], results))


def dense_layer(problem):
    """The layer as every expert on every token, which JAX can differentiate to any order."""

    def layer(v, expert_ids):
        pre = jnp.einsum("th,ehn->ten", v["x"], v["w_in"]) + v["bias_in"][None]
        if callable(problem.activation):
            act = jax.vmap(problem.activation)(pre)
        else:
            gate, up = jnp.split(pre, 2, -1)
            act = jax.nn.silu(gate) * up
        out = jnp.einsum("tei,eih->teh", act, v["w_out"]) + v["bias_out"][None]
        return jnp.einsum("tk,tke,teh->th", v["gates"], jax.nn.one_hot(expert_ids, len(v["w_out"])), out)

    return layer


@pytest.mark.parametrize("activation", ["swiglu", interleaved_swiglu], ids=["fused", "callable"])
def test_gradient_of_a_gradient_penalty(activation):
    problem = routings(make_problem(tokens=(6,), dtype=np.float32, bias=True, activation=activation))["sentinel ids"]

    def second_derivatives(layer):
        def penalty(inputs):
            gradients = jax.grad(lambda inputs: jnp.sin(layer(inputs, problem.expert_ids)).sum())(inputs)
            return sum(jnp.square(gradient).sum() for gradient in gradients.values())

        return jax.jit(jax.grad(penalty))(problem.inputs)

    actual = second_derivatives(problem.layer(implementation="xla"))
    assert_all_close(actual, second_derivatives(dense_layer(problem)), np.float32, epsilons=10)


def test_a_callable_activation_may_close_over_parameters():
    problem = make_problem(dtype=np.float32, bias=True, activation=interleaved_swiglu)

    def slope_gradient(make_layer):
        def loss(slope):
            scaled = dataclasses.replace(problem, activation=lambda pre: interleaved_swiglu(slope * pre))
            return (make_layer(scaled)(problem.inputs, problem.expert_ids) * problem.dy).sum()

        return jax.jit(jax.grad(loss))(1.5)

    actual = slope_gradient(lambda problem: problem.layer(implementation="xla"))
    np.testing.assert_allclose(actual, slope_gradient(dense_layer), rtol=5e-3)
