"""The clamped SwiGLU and the squared ReLU, fused in every family and format."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import assert_all_close, make_problem, oracle, routings

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_capability

CLAMPED = jc.SwiGLU(1.5, 1.702, 1)
EIGHTH = np.float32(1 / 8)

FORMATS = {
    "bf16": lambda steps: (steps * EIGHTH).astype(jnp.bfloat16),
    "fp8": lambda steps: jc.Fp8Array.from_parts(
        steps.astype(jnp.float8_e4m3fn), np.full((len(steps), 1, steps.shape[2] // 128), EIGHTH)
    ),
    "int4": lambda steps: jc.Int4Array.from_parts(
        steps + 8, np.full((len(steps), 1, steps.shape[2]), EIGHTH), group_size=128
    ),
}


def check(activation, format, implementation):
    """A clamp's slope jumps, so the pre-activation is exact in 16 bits. Much is past the limit, and some on it."""
    rng = np.random.default_rng(0)
    problem = routings(make_problem((20,), h=128, i=128, activation=activation))["sentinel ids"]
    numbers = problem.inputs | {"x": rng.integers(-1, 2, (20, 128)).astype(jnp.bfloat16)}
    steps = {name: rng.integers(-2, 3, numbers[name].shape) for name in ("w_in", "w_out")}
    problem = dataclasses.replace(problem, inputs=numbers | {name: a * EIGHTH for name, a in steps.items()})
    inputs = numbers | {name: FORMATS[format](a) for name, a in steps.items()}
    trained = {name: inputs[name] for name in inputs if name == "x" or (format == "bf16" and name in steps)}

    def step(trained, inputs, dy):
        layer = problem.layer(implementation=implementation)
        y, pull = jax.vjp(lambda trained: layer(inputs | trained, problem.expert_ids), trained)
        return {"y": y, **pull(dy)[0]}

    actual, (y, gradients) = jax.jit(step)(trained, inputs, problem.dy), oracle(problem)
    expected = {name: ({"y": y} | gradients)[name] for name in actual}
    assert_all_close(actual, expected, jnp.bfloat16, epsilons=10 if format == "fp8" else 3)
    calls = [call.op for call in jc.explain(step, trained, inputs, problem.dy)]
    assert "activated_product" in calls and "activation_gradient" in calls


each_format = pytest.mark.parametrize("format", FORMATS)
each_activation = pytest.mark.parametrize("activation", [CLAMPED, "relu2"], ids=["clamped", "relu2"])


@each_format
@each_activation
def test_forward_and_backward(implementation, activation, format):
    check(activation, format, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["cutlass", "cutlass large"], indirect=True)
@each_format
@each_activation
def test_as_on_ampere(implementation, activation, format):
    with forced_capability("8.0"):
        check(activation, format, implementation)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("implementation", ["cutlass", "cutlass large"], indirect=True)
def test_a_clamp_keeps_nan_and_bounds_infinity(implementation):
    x, w_in = np.ones((3, 8), jnp.bfloat16), np.zeros((3, 8, 16), jnp.bfloat16)
    w_in[0, 0], w_in[1, 0, :8], w_in[2, 0, 8:] = np.inf, np.nan, np.nan
    w_out, ids = np.ones((3, 8, 8), jnp.bfloat16), np.arange(3)[:, None]
    y = jc.moe(x, w_in, w_out, ids, np.ones((3, 1)), activation=jc.SwiGLU(16), implementation=implementation)
    np.testing.assert_array_equal(np.float32(y), np.float32([[8 * 16 * 16], [np.nan], [np.nan]]).repeat(8, 1))


def test_swiglu_is_a_value():
    assert {CLAMPED: 1}[jc.SwiGLU(limit=1.5, alpha=1.702, up_offset=1.0)] and jc.SwiGLU(10) != CLAMPED
    with pytest.raises(dataclasses.FrozenInstanceError):
        CLAMPED.limit = 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"limit": 0}, ValueError, "limit must be positive, or None"),
        ({"limit": np.nan}, ValueError, "limit must be positive"),
        ({"alpha": np.inf}, ValueError, "alpha must be finite"),
        ({"up_offset": "1"}, TypeError, "up_offset must be a Python number"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jc.SwiGLU(**options)


def test_the_class_itself_is_no_activation():
    with pytest.raises(ValueError, match=r"a SwiGLU\(\.\.\.\) or a function"):
        dataclasses.replace(problem := make_problem(), activation=jc.SwiGLU).layer()(*problem.arguments[:2])
