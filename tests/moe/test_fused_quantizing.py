"""The FP8 epilogues that round their results for the next product, and the layer that they make."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import activate, assert_all_close, assert_same_bits, make_problem
from product_lowering import bf16, custom_calls, int32, operations_of
from quantized_problems import exact_in_fp8, random_fp8

import jax_cutlass as jc
from jax_cutlass._activations import as_activation
from jax_cutlass._core import bind
from jax_cutlass._cuda.plans.gpu import forced_family
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.products.activated import ActivatedProduct, ActivationGradient

# A tile of each height, a group of several, and 21 rows in none.
SIZES, ROWS, H = np.int32([5, 0, 130, 290, 70]), 516, 144
LAYERS = {
    "one panel over": (320, jc.SwiGLU(7, 1.702, 1), jnp.bfloat16),
    "a partial panel": (208, "swiglu", jnp.bfloat16),
    "ungated, three panels": (192, "gelu", jnp.bfloat16),
    "float16": (128, "geglu", jnp.float16),
    "too uneven to fuse": (72, "relu2", jnp.bfloat16),
}
each_layer = pytest.mark.parametrize(
    ("i", "activation", "dtype"),
    [
        pytest.param(*layer, id=name, marks=[pytest.mark.simulated] * (layer[0] == 320))
        for name, layer in LAYERS.items()
    ],
)


def run(kernel, operands):
    return jax.device_get(jax.jit(functools.partial(bind, kernel))(operands))


def assert_rounded(got, rows):
    """Bit for bit, but for the sign of a zero or of NaN."""
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(functools.partial(jc.quantize_fp8, block=(1, 128), implementation="xla"))(rows)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(np.float32(ours), np.float32(theirs))


def draw(dtype):
    rng = np.random.default_rng(0)
    return rng, exact_in_fp8(rng, np.ones((200, H), dtype)), rng.integers(200, size=ROWS, dtype=np.int32)


@pytest.mark.gpu
@each_layer
def test_the_activation_is_rounded_as_a_pass_of_its_own_would(i, activation, dtype):
    rng, x, gather = draw(dtype)
    x[gather[7], 3] = np.nan
    function = as_activation(activation)
    w = tuple(random_fp8(rng, np.ones((len(SIZES), H, i)), (128, 128), -2)[0] for _ in range(1 + function.gated))
    operands = ProductOperands(x, w if function.gated else w[0], SIZES, gather)
    options = {"implementation": "cutlass", "activation": function, "out_dtype": jnp.dtype(dtype)}
    kernel = functools.partial(ActivatedProduct, **options, quantize="fp8", keep_preactivation=True)
    with forced_family("large"):
        (act, pre), (rounded, same_pre) = (run(kernel(quantize_output=rounds), operands) for rounds in (False, True))
    assert_rounded(rounded, act)
    assert_same_bits(same_pre, pre)


@pytest.mark.parametrize("implementation", ["xla", pytest.param("cutlass", marks=pytest.mark.gpu)])
@each_layer
def test_the_derivative_matches_float64_and_its_rounded_copy(implementation, i, activation, dtype):
    rng, dy, gather = draw(dtype)
    function, live = as_activation(activation), SIZES.sum()
    w, numbers = random_fp8(rng, np.ones((len(SIZES), H, i)), (128, 128), -2)
    pre, scale = rng.normal(size=(ROWS, i * (1 + function.gated))).astype(dtype), np.float32(rng.uniform(size=ROWS))
    pre[live:], d_act = 0, np.zeros((ROWS, i))
    for group, end in enumerate(np.cumsum(SIZES)):
        d_act[end - SIZES[group] : end] = np.float64(dy[gather[end - SIZES[group] : end]]) @ numbers[group]
    act, pull = activate(activation, np.float64(pre))
    expected = pull(scale[:, None] * d_act), scale[:, None] * act, (d_act * act).sum(1)

    scale[live:] = np.nan
    options = {"implementation": implementation, "activation": function, "out_dtype": jnp.dtype(dtype)}
    kernel = ActivationGradient(**options, transpose_w=False, quantize_output=True)
    *results, rounded = run(kernel, ProductOperands(dy, w, SIZES, gather, row_scale=scale, pre=pre))
    assert_all_close(results, expected, dtype, epsilons=3)
    padded = [np.pad(half, [(0, 0), (0, -i % 128)]) for half in np.split(results[0], 2, 1)]
    assert_rounded(rounded, np.concatenate(padded, 1) if function.gated else results[0])


def training_step(x, w_in, w_out, ids, gates):
    y, pull = jax.vjp(lambda *floats: jc.moe(*floats, ids, gates, quantize="fp8"), x, w_in, w_out)
    return y, pull(y)


def gpt_oss():
    w = bf16(32, 2880, 2880)
    return bf16(8192, 2880), (w, w), w, int32(8192, 4), bf16(8192, 4)


def test_only_weights_and_tokens_get_a_pass_to_round_them():
    calls = custom_calls(training_step, *gpt_oss())
    rounded = [re.search(r": \(tensor<(\w+)>", call)[1] for call in calls if operations_of(call) == ["quantize"]]
    assert sorted(rounded) == ["1x8192x2880xbf16"] * 2 + ["32x2880x2880xbf16"] * 2
    assert list(map(operations_of, calls)).count(["product", "quantize"]) == 1  # For w_out
    products = [call for call in calls if "product" in operations_of(call)]
    assert len(products) == 4 and all('x_format = "fp8"' in call and "unswapped = 1" in call for call in products)


def test_an_uneven_pair_is_never_copied():
    text = jax.jit(training_step).trace(*gpt_oss()).lower(lowering_platforms=("cuda",)).as_text()
    users = re.findall(r"stablehlo\.(\w+).*tensor<(?:32x\d{4}x\d{4}|32768x5888)x", text)
    assert set(users) == {"custom_call", "optimization_barrier"}


def test_explain_names_the_fused_rounding():
    def forced(x, w_in, w_out, ids, gates):
        layer = functools.partial(jc.moe, quantize="fp8", implementation="cutlass")
        return jax.vjp(lambda x: layer(x, w_in, w_out, ids, gates), x)[1](x)

    fused = [record.op for record in jc.explain(forced, *gpt_oss()) if "fused quantizing to FP8" in record.kernel]
    assert fused == ["activated_product", "activation_gradient"]


def test_a_second_derivative_passes_through_the_rounded_rows():
    problem = make_problem(h=128, i=80, pair=True)

    @functools.partial(jax.jit, static_argnums=1)
    def curvature(x, quantize):
        def loss(x):
            y = problem.layer(quantize=quantize)(problem.inputs | {"x": x}, problem.expert_ids)
            return jnp.square(y.astype(jnp.float32)).sum()

        return jax.jvp(jax.grad(loss), (x,), (problem.dy,))[1].astype(jnp.float32)

    got, want = (curvature(problem.inputs["x"], quantize) for quantize in ("fp8", None))
    assert np.linalg.norm(got - want) < 0.12 * np.linalg.norm(want)
