"""`moe` and its gradients against the float64 oracle, on every implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import (
    ACTIVATIONS,
    assert_all_close,
    assert_matches_oracle,
    assert_same_bits,
    interleaved_swiglu,
    make_problem,
    oracle,
    routings,
    with_gradients,
)

import jax_cutlass as jc


def compiled_step(problem, implementation):
    return jax.jit(with_gradients(problem.layer(implementation=implementation)))


def check_every_routing(problem, implementation, poison_memory):
    step = compiled_step(problem, implementation)
    for name, case in routings(problem).items():
        result = step(*case.arguments)
        assert_matches_oracle(case, result, name)
        poison_memory()
        assert_same_bits(result, step(*case.arguments))


LAYERS = {
    **{str(name): {"activation": name, "bias": name in ("geglu", "gelu")} for name in ACTIVATIONS},
    "pair": {"pair": True},
    "pair, float32 biases": {"pair": True, "bias": True, "bias_dtype": np.float32, "activation": "geglu"},
    "float16": {"dtype": np.float16, "gates_dtype": np.float16, "bias": True},
    "callable": {"activation": interleaved_swiglu, "bias": True},
    "callable, pair": {"activation": interleaved_swiglu, "pair": True},
    "odd sizes": {"tokens": (3, 7), "h": 43, "i": 21, "e": 5, "top_k": 3, "bias": True},
    "odd sizes, pair": {"tokens": (19,), "h": 20, "i": 13, "pair": True, "bias": True},
    "top 1": {"top_k": 1, "activation": "silu"},
}


@pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)
def test_matches_the_oracle_and_repeats_bit_for_bit(implementation, options, poison_memory):
    check_every_routing(make_problem(**options), implementation, poison_memory)


# Groups span several row tiles; i and h end inside a tile; the last has more tiles than an H100 has multiprocessors.
LARGE_LAYERS = {
    "aligned": {"tokens": (384,), "h": 512, "i": 256},
    "partial tiles": {"tokens": (333,), "h": 328, "i": 200, "bias": True},
    "partial tiles, pair": {"tokens": (333,), "h": 328, "i": 200, "pair": True, "bias": True},
    "ungated, float16": {"tokens": (333,), "h": 264, "i": 328, "activation": "gelu", "dtype": np.float16},
    "decoding": {"tokens": (8,), "h": 256, "i": 192, "e": 16, "top_k": 4},
    "several waves": {"tokens": (2100,), "h": 72, "i": 136, "e": 40, "top_k": 8},
}


@pytest.mark.gpu
@pytest.mark.parametrize("options", LARGE_LAYERS.values(), ids=LARGE_LAYERS)
def test_layers_of_many_tiles(options, poison_memory):
    problem = make_problem(**options)
    step = compiled_step(problem, "cutlass")
    forward = jax.jit(problem.layer(implementation="cutlass"))
    for name in ("uniform", "sentinel ids", "empty experts"):
        case = routings(problem)[name]
        result = step(*case.arguments)
        assert_matches_oracle(case, result, name)
        poison_memory()
        assert_same_bits(result, step(*case.arguments))
        assert_all_close(forward(case.inputs, case.expert_ids), result[0], case.dy.dtype, f"{name}, outside grad")


def test_float32_on_the_portable_path(poison_memory):
    check_every_routing(make_problem(dtype=np.float32, bias=True), "xla", poison_memory)


def test_64_bit_mode(implementation):
    problem = routings(make_problem(bias=True, gates_dtype=np.float64, bias_dtype=np.float64))["sentinel ids"]
    problem.expert_ids = np.where(problem.expert_ids < 0, np.int64(2**32), problem.expert_ids)  # It would wrap to 0.
    with jax.enable_x64():
        assert_matches_oracle(problem, compiled_step(problem, implementation)(*problem.arguments))


@pytest.mark.parametrize("empty", [{"tokens": (0,)}, {"h": 0}, {"i": 0}, {"e": 0}, {"top_k": 0}], ids=str)
def test_any_size_may_be_zero(implementation, empty):
    problem = make_problem(bias=True, **empty)
    assert_matches_oracle(problem, compiled_step(problem, implementation)(*problem.arguments))


@pytest.mark.parametrize("activation", ["swiglu", interleaved_swiglu], ids=["fused", "callable"])
def test_nan_in_unused_experts_tokens_and_gates_stays_out(implementation, activation):
    problem = make_problem(bias=True, activation=activation)
    ids, inputs = problem.expert_ids, problem.inputs
    ids[(ids == 0) | (ids == 3)] = -1
    ids[[0, 5]] = 4
    for name in ("w_in", "w_out", "bias_in", "bias_out"):
        inputs[name][[0, 3]] = np.nan
    inputs["gates"][(ids < 0) | (ids > 3)] = np.nan
    inputs["x"][[0, 5]] = problem.dy[[0, 5]] = np.nan
    assert_matches_oracle(problem, compiled_step(problem, implementation)(*problem.arguments))


def test_eager_call_on_a_single_token(implementation):
    problem = make_problem(tokens=(1,))
    inputs = problem.inputs | {"x": problem.inputs["x"][0], "gates": problem.inputs["gates"][0]}
    y = problem.layer(implementation=implementation)(inputs, problem.expert_ids[0])
    assert_all_close(y, oracle(problem)[0][0], jnp.bfloat16)


@pytest.mark.parametrize("pair", [False, True])
def test_the_bias_may_be_joined_or_a_pair_whatever_the_weight_is(pair):
    problem = make_problem(pair=pair, bias=True)
    problem.inputs["bias_in"] = make_problem(pair=not pair, bias=True).inputs["bias_in"]
    assert_matches_oracle(problem, compiled_step(problem, "xla")(*problem.arguments))


def test_route_and_grouped_matmul_compose_into_the_layer(implementation):
    def layer(inputs, expert_ids):
        order, tokens, sizes = jc.route(expert_ids, 4, implementation=implementation)
        pre = jc.grouped_matmul(inputs["x"], inputs["w_in"], sizes, gather=tokens, implementation=implementation)
        options = {"scatter": tokens, "num_rows": len(inputs["x"]), "row_scale": inputs["gates"].ravel()[order]}
        return jc.grouped_matmul(jax.nn.silu(pre), inputs["w_out"], sizes, **options, implementation=implementation)

    problem = routings(make_problem(activation="silu"))["sentinel ids"]
    assert_matches_oracle(problem, jax.jit(with_gradients(layer))(*problem.arguments))


def zeros(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": zeros()}, ValueError, r"x must have shape \[..., h\]"),
        ({"x": zeros(24, 16, dtype=np.int32)}, TypeError, "x must be bfloat16"),
        ({"x": zeros(24, 16, dtype=np.float32)}, TypeError, "x and w_in must share a dtype.*cast"),
        ({"w_out": zeros(4, 8, 16, dtype=np.float16)}, TypeError, "x and w_out must share a dtype.*cast"),
        ({"w_out": zeros(4, 16, 8)}, ValueError, r"w_out must have shape \[e, i, h\]"),
        ({"w_in": zeros(4, 16, 8)}, ValueError, r"w_in must have shape \(4, 16, 16\).*swiglu"),
        ({"w_in": zeros(3, 16, 16)}, ValueError, r"w_in must have shape \(4, 16, 16\)"),
        ({"w_in": (zeros(4, 16, 8), zeros(4, 16, 7))}, ValueError, "each half of w_in"),
        ({"w_in": (zeros(4, 16, 8),) * 3}, ValueError, "w_in must be an array or a .* pair"),
        ({"w_in": (zeros(4, 16, 8),) * 2, "activation": "relu"}, ValueError, "has no gate"),
        ({"expert_ids": zeros(24, 2)}, TypeError, "expert_ids"),
        ({"expert_ids": zeros(23, 2, dtype=np.int32)}, ValueError, "expert_ids.*leading axes of x"),
        ({"gates": zeros(24, 3)}, ValueError, r"gates must have shape \(24, 2\)"),
        ({"bias_in": zeros(16)}, ValueError, r"bias_in must have shape \(4, 16\)"),
        ({"bias_in": (zeros(4, 16),) * 2}, ValueError, "each half of bias_in"),
        ({"bias_out": zeros(4, 8)}, ValueError, r"bias_out must have shape \(4, 16\)"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"activation": jnp.tanh}, ValueError, r"activation must map the projection \(48, 16\)"),
        ({"axis_name": "experts"}, ValueError, "axis_name 'experts' is not bound"),
        ({"quantize": "int2"}, ValueError, "quantize"),
        ({"implementation": "triton"}, ValueError, "implementation"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    problem = make_problem()
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jc.moe(**problem.inputs | {"expert_ids": problem.expert_ids} | change))
