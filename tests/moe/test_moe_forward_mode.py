"""Forward-mode derivatives of `moe`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import assert_all_close, make_problem, oracle, routings
from quantized_problems import exact_in_fp8, random_weight

import jax_cutlass as jc


def directional_derivative(problem, tangents):
    """By central differences in float64."""

    def at(step):
        moved = {
            name: jax.tree.map(lambda a, t: np.float64(a) + step * np.float64(t), problem.inputs[name], tangent)
            for name, tangent in tangents.items()
        }
        return oracle(dataclasses.replace(problem, inputs=problem.inputs | moved))[0]

    return (at(1e-6) - at(-1e-6)) / 2e-6


def jvp(problem, inputs, tangents, **options):
    def function(inputs, tangents):
        def layer(perturbed):
            return problem.layer(**options)(inputs | perturbed, problem.expert_ids)

        return jax.jvp(layer, ({name: inputs[name] for name in tangents},), (tangents,))

    return jax.jit(function)(inputs, tangents)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"bias": True, "pair": True}, ("x", "w_in", "w_out", "gates", "bias_in", "bias_out")),
        ({"activation": jc.SwiGLU(None, 1.702, 1), "dtype": np.float16}, ("x", "w_in")),
        ({"activation": "relu2", "bias": True}, ("gates",)),
        ({"activation": "gelu", "bias": True}, ("bias_out",)),
    ],
    ids=["everything", "float16", "gates", "bias"],
)
def test_jvp(implementation, options, names):
    problem = routings(make_problem(**options))["sentinel ids"]
    tangents = {name: make_problem(**options, seed=1).inputs[name] for name in names}
    expected = oracle(problem)[0], directional_derivative(problem, tangents)
    assert_all_close(jvp(problem, problem.inputs, tangents, implementation=implementation), expected, problem.dy.dtype)


@pytest.mark.parametrize(("features", "epsilons"), [("int4 g32", 3), ("fp8", 10), ("train", 10)])
def test_jvp_with_quantized_weights(implementation, features, epsilons):
    problem, rng = make_problem(h=128, i=128), np.random.default_rng(0)
    problem.inputs["x"] = exact_in_fp8(rng, problem.inputs["x"])
    inputs, tangents = dict(problem.inputs), {"x": exact_in_fp8(rng, problem.inputs["x"])}
    for name in ("w_in", "w_out"):
        if features == "train":
            tangents[name] = random_weight(rng, inputs[name], features)[0]
        inputs[name], problem.inputs[name] = random_weight(rng, inputs[name], features)
    options = {"implementation": implementation, "quantize": "fp8" if features == "train" else None}
    expected = directional_derivative(problem, tangents)
    assert_all_close(jvp(problem, inputs, tangents, **options)[1], expected, jnp.bfloat16, epsilons=epsilons)


def test_both_modes_give_one_jacobian_and_one_hessian():
    problem = routings(make_problem(tokens=(3,), h=4, i=2, dtype=np.float32, bias=True))["sentinel ids"]

    def layer(x, w_out):
        return problem.layer()(problem.inputs | {"x": x, "w_out": w_out}, problem.expert_ids)

    def loss(*arguments):
        return jnp.sin(layer(*arguments)).sum()

    def derivatives(*arguments):
        modes = jax.jacfwd, jax.jacrev
        return [mode(layer, (0, 1))(*arguments) for mode in modes], [
            outer(inner(loss), 1)(*arguments) for outer in modes for inner in modes
        ]

    for first, *others in jax.jit(derivatives)(problem.inputs["x"], problem.inputs["w_out"]):
        assert all(np.any(leaf) for leaf in jax.tree.leaves(first))
        for other in others:
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first, other)
