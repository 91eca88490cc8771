"""Products with FP4 weights, and with FP8 ones that have a scale for all of k: any scale, shape and family."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close
from quantized_problems import QuantizedProblem as Problem
from quantized_problems import exact_in_fp8, fp4_numbers, random_weight

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_family

E8M0, E4M3 = jnp.float8_e8m0fnu, jnp.float8_e4m3fn
FLOAT32 = np.finfo(np.float32)
ROWS, K, N = 32, 512, 128
SIZES = np.full(3, ROWS, np.int32)
PICKED = 16 * np.arange(ROWS) + 5 * np.arange(ROWS) % 16
"""The one place along k that each row of an expert reads."""


@pytest.fixture(
    params=[
        "xla",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("small", "large")),
        *(
            pytest.param(f"ampere {name}", marks=[pytest.mark.gpu, pytest.mark.capability("8.6")])
            for name in ("small", "large")
        ),
    ]
)
def family(request):
    """An implementation. On Hopper, the four kinds of kernels are the two streamers, the persistent and the tiled."""
    with forced_family("large" if "large" in request.param else None):
        yield "xla" if request.param == "xla" else "cutlass"


@functools.cache
def every_scale(format):
    """Three experts and their numbers. Where they are picked, every code meets every finite scale that it fits.

    The first has the bytes under 128, the second the others, and the third both: a kernel may have a loop for each.
    """
    rng, channels = np.random.default_rng(0), np.arange(N)
    codes = rng.integers(16, size=(3, K, N))
    codes[:, PICKED] = np.arange(ROWS)[:, None] // 2
    if format == "channel":
        values = rng.choice([*range(127), *range(128, 255)], (3, K, N)).astype(np.uint8).view(E4M3)
        scales = np.float32(rng.choice([-1, 1], (3, 1, N)) * 2 ** rng.uniform(-110, 110, (3, 1, N)))
        return jc.Fp8Array.from_parts(values, scales, block=(1, None)), np.float64(values) * scales
    low = (channels + 37 * np.arange(K // 32)[:, None]) % 128
    scales = np.uint8([low, low + 128, low + 128 * (channels // 3 % 2)])
    if format == "mxfp4":
        scales = np.minimum(scales, 254).view(E8M0)
        codes = np.where(abs(fp4_numbers(codes, scales)) > FLOAT32.max, 3, codes)
        return jc.Fp4Array.from_parts(codes, scales), fp4_numbers(codes, scales)
    scales = np.where(scales % 128 == 127, scales - 1, scales).repeat(2, -2).view(E4M3)
    overall = np.float32(2 ** rng.uniform(-100, 100, (3, N)))
    return jc.Fp4Array.from_parts(codes, scales, overall), fp4_numbers(codes, scales, overall[:, None])


def assert_scaled(got, weights, factor, epsilon, flushes):
    """Wherever float32 holds the result. XLA's own dot may take a subnormal weight for 0."""
    want = weights * factor
    is_held = (want == 0) | ((FLOAT32.tiny <= abs(want)) & (abs(want) < 2.0**127))
    is_held &= (abs(weights) >= FLOAT32.tiny) | (weights == 0) | (not flushes)
    assert is_held.mean() > 0.85
    assert_close(got, want, np.where(is_held, epsilon * abs(want), np.inf))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "channel"])
def test_every_finite_scale_gives_the_right_value(family, format, dtype):
    w, numbers = every_scale(format)
    product = jax.jit(functools.partial(jc.grouped_matmul, out_dtype=jnp.float32, implementation=family))
    for factor in (7 * 2.0**12, 7 * 2.0**-16):  # Each brings one end of the scales into range, and is exact in FP8.
        y = product((factor * np.eye(K)[np.tile(PICKED, 3)]).astype(dtype), w, SIZES)
        assert_scaled(y, numbers[:, PICKED].reshape(-1, N), factor, 0 if format == "mxfp4" else 1e-6, family == "xla")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "channel"])
def test_every_finite_scale_gives_the_right_gradient(implementation, format):
    w, numbers = every_scale(format)
    product = functools.partial(jc.grouped_matmul, group_sizes=np.full(3, N), implementation=implementation)
    gradient = jax.jit(lambda w, dy: jax.vjp(lambda x: product(x, w), jnp.zeros((3 * N, K), dy.dtype))[1](dy)[0])
    for factor in (2.0**4, 2.0**-4):
        dx = gradient(w, np.tile(factor * np.eye(N), (3, 1)).astype(jnp.bfloat16))
        epsilon = 0 if format == "mxfp4" else 2**-8
        assert_scaled(dx, numbers.mT.reshape(-1, K), factor, epsilon, implementation == "xla")


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("exponent", [-24, 18])
@pytest.mark.parametrize(
    "quantize",
    [
        jc.quantize_int4,
        jc.quantize_fp4,
        functools.partial(jc.quantize_fp4, format="nvfp4"),
        functools.partial(jc.quantize_fp8, block=(1, None)),
    ],
    ids=["int4", "mxfp4", "nvfp4", "channel"],
)
def test_a_float16_gradient_holds_for_weights_beyond_float16(quantize, exponent):
    rng = np.random.default_rng(0)
    w = quantize(np.float32(rng.standard_normal((64, 32)) * 2.0**exponent))
    dy = np.float16(rng.standard_normal((5, 32)) * 2.0 ** (-exponent / 2))
    pull = jax.vjp(lambda x: jc.matmul(x, w, implementation="cutlass"), np.zeros((5, 64), np.float16))[1]
    want = np.float64(dy) @ np.float64(w.dequantize()).T
    assert_close(pull(dy)[0], want, 2e-3 * np.abs(want).max(1, keepdims=True))


@pytest.mark.parametrize(("dtype", "byte"), [(E8M0, 255), (E4M3, 127)])
def test_a_scale_of_nan_reaches_only_its_channel(family, dtype, byte):
    scales = np.ones((128 // (32 if dtype == E8M0 else 16), 32), dtype)
    scales.view(np.uint8)[1, 5] = byte
    w = jc.Fp4Array.from_parts(np.full((128, 32), 2), scales)
    y = jc.matmul(np.ones((1, 128), jnp.bfloat16), w, implementation=family)
    assert_close(y[0], np.where(np.arange(32) == 5, np.nan, 128))


@pytest.mark.parametrize(
    "problem",
    [
        Problem(20, 2880, 40, 3, "mxfp4 gather bias"),
        Problem(20, 40, 2880, 2, "mxfp4 transposed fp16"),
        Problem(40, 131, 43, 5, "nvfp4 apart gather row_scale alpha c beta offset"),
        Problem(9, 1, 1, 2, "nvfp4 fp16"),
        Problem(20, 2880, 40, 3, "fp8 channel x8 token"),
        Problem(150, 131, 43, 3, "fp8 tensor gather bias scatter fp16"),
    ],
    ids=str,
)
def test_any_k_and_n(problem, family, poison_memory):
    arguments, numbers, dy = problem.draw_quantized("ragged")
    poison_memory()
    got = problem.differentiated(implementation=family)(arguments, dy)
    problem.assert_right(jax.device_get(got), numbers, dy)


@pytest.mark.parametrize("sizes", [(0, 32, 16, 2), (8, 0, 16, 2), (8, 32, 0, 2), (8, 32, 16, 0)], ids=str)
@pytest.mark.parametrize("features", ["nvfp4 bias", "fp8 channel bias"])
def test_a_size_of_zero(sizes, features, implementation):
    problem = Problem(*sizes, features)
    arguments, numbers, dy = problem.draw_quantized("full")
    problem.assert_right(problem.differentiated(implementation=implementation)(arguments, dy), numbers, dy)


@pytest.mark.parametrize("features", ["mxfp4", "nvfp4", "fp8 channel"])
def test_vmap_scan_and_forward_mode(implementation, features):
    rng = np.random.default_rng(0)
    x = exact_in_fp8(rng, np.ones((3, 5, 80), jnp.bfloat16))
    w, numbers = random_weight(rng, np.ones((3, 80, 24)), features)
    product = functools.partial(jc.matmul, out_dtype=jnp.float32, implementation=implementation)

    @jax.jit
    def run(x, w):
        tangent = jax.jvp(lambda x: product(x, w[0]), (0 * x,), (x,))[1]
        return jax.vmap(product)(x, w), jax.lax.map(lambda pair: product(*pair), (x, w)), tangent

    for got, weights in zip(run(x, w), (numbers, numbers, numbers[0]), strict=True):
        assert_close(got, np.float64(x) @ weights, 1e-3 * abs(np.float64(x)) @ abs(weights))
