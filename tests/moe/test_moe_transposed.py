"""`moe(transpose_w=True)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from moe_oracle import (
    assert_matches_oracle,
    assert_same_bits,
    interleaved_swiglu,
    make_problem,
    routings,
    specs_for,
    with_gradients,
)
from product_lowering import bf16, int32, launches

import jax_cutlass as jc


def swapped(inputs):
    def swap(weight):
        return tuple(map(swap, weight)) if isinstance(weight, tuple) else weight.mT

    return inputs | {name: swap(inputs[name]) for name in ("w_in", "w_out")}


def check(problem, place=lambda arguments: arguments, **options):
    step = jax.jit(with_gradients(problem.layer(transpose_w=True, **options)))
    inputs, *rest = place(problem.arguments)
    y, gradients = step(swapped(inputs), *rest)
    assert_matches_oracle(problem, (y, swapped(gradients)))


LAYERS = {
    "joined": {"tokens": (20,), "h": 136, "i": 200, "bias": True},
    "pair": {"tokens": (90,), "h": 72, "i": 136, "pair": True, "bias": True},
    "odd pair": {"tokens": (90,), "h": 43, "i": 37, "pair": True, "dtype": np.float16},
    "odd": {"tokens": (20,), "h": 40, "i": 37},
    "ungated": {"tokens": (90,), "h": 72, "i": 136, "activation": "gelu"},
    "callable": {"activation": interleaved_swiglu},
}


@pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)
def test_matches_the_oracle(implementation, options):
    check(routings(make_problem(**options))["sentinel ids"], implementation=implementation)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.capability("8.0")
@pytest.mark.parametrize("name", ["joined", "pair", "odd pair"])
def test_as_on_ampere(name):
    check(make_problem(**LAYERS[name]), implementation="cutlass")


@pytest.mark.parametrize("format", ["train", "int4 and float"])
def test_quantized_weights_give_the_same_results(implementation, format):
    problem = make_problem(h=128, i=128)
    inputs, options = dict(problem.inputs), {"implementation": implementation}
    if format == "train":
        options["quantize"] = "fp8"
    else:
        inputs["w_in"] = jc.quantize_int4(inputs["w_in"])

    def step(inputs, **more):
        layer = problem.layer(**options, **more)
        y, pull = jax.vjp(lambda x: layer(inputs | {"x": x}, problem.expert_ids), inputs["x"])
        return y, pull(problem.dy)

    plain, transposed = jax.jit(lambda inputs: (step(inputs), step(swapped(inputs), transpose_w=True)))(inputs)
    if format == "train":
        assert_same_bits(plain, transposed)
    else:  # Another order of float32 sums may round a result the other way.
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(np.float32(a), np.float32(b), atol=0.02), plain, transposed
        )


def test_on_a_mesh():
    problem = make_problem(pair=True, bias=True)
    with jax.set_mesh(jax.make_mesh((2, 2), ("expert", "tensor"), devices=jax.devices("cpu")[:4])):
        specs = specs_for(problem, tokens="expert", experts="expert", inner="tensor")
        check(
            problem,
            lambda arguments: jax.tree.map(jax.device_put, arguments, specs, is_leaf=lambda a: isinstance(a, P)),
        )


@pytest.mark.parametrize("pair", [False, True])
def test_no_weight_is_copied(pair):
    def step(transpose_w, *arguments):
        def layer(inputs, ids):
            return jc.moe(**inputs, expert_ids=ids, transpose_w=transpose_w)

        return sorted(launches(with_gradients(layer), *arguments))

    def inputs(order):
        w_in = (bf16(8, *(512, 256)[::order]),) * 2 if pair else bf16(8, *(512, 512)[::order])
        gates = jax.ShapeDtypeStruct((4096, 2), jnp.float32)
        return {"x": bf16(4096, 512), "w_in": w_in, "w_out": bf16(8, *(256, 512)[::order]), "gates": gates}

    rest = int32(4096, 2), bf16(4096, 512)
    assert step(True, inputs(-1), *rest) == step(False, inputs(1), *rest)


def test_errors_show_the_transposed_layout():
    problem = make_problem()
    with pytest.raises(ValueError, match=r"w_out must have shape \[e, h, i\]"):
        problem.layer(transpose_w=True)(problem.inputs, problem.expert_ids)
