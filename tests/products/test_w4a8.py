"""`quantize="fp8"` on 4-bit weights: the numbers that it multiplies, on each path and for any scales."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_problems import fp4_numbers, random_weight

import jax_cutlass as jc

FORMATS = ["int4", "int4 g32", "int4 g96 zeros scales32", "int4 g64 order scales16", "mxfp4", "nvfp4 apart"]
# The tensor cores sum FP8 products with few bits. Leaving out either factor's rounding would be off by 2% or more.
TOLERANCE = 3e-3


def with_bits(numbers, count):
    """Rounds to so many significant bits, with ties to even."""
    significands, exponents = np.frexp(np.float64(numbers))
    return np.ldexp(np.round(significands * 2**count), exponents - count)


def rounded_rows(x):
    x = np.float64(x)
    scales = 2 ** np.ceil(np.log2(np.abs(x).max(-1, keepdims=True) / 448))
    return np.float64((x / scales).astype(jnp.float8_e4m3fn)) * scales


def rounded_weights(w, numbers):
    if getattr(w, "group_size", None) == 128:
        return numbers
    if isinstance(w, jc.Int4Array):
        groups = np.arange(len(numbers)) // w.group_size if w.g_idx is None else np.asarray(w.g_idx)
        scales = np.float64(w.to_parts()[1])[groups]
        levels = np.divide(numbers, scales, where=scales != 0, out=np.zeros_like(numbers))
        return with_bits(with_bits(levels * with_bits(scales, 11), 11), 4)
    overall = 1 if w.global_scale_v1 is None else 1.5 * np.float64(w.global_scale_v1)[..., None, :]
    return with_bits(np.float32(numbers / overall), 4) * overall


def product(implementation, x, w):
    multiply = functools.partial(jc.matmul, quantize="fp8", out_dtype=jnp.float32, implementation=implementation)
    return np.float64(jax.jit(multiply)(x, w))


def assert_rows_close(got, want):
    assert (np.linalg.norm(got - want, axis=-1) <= TOLERANCE * np.linalg.norm(want, axis=-1)).all()


def check_rounding(implementation, features, rows, dtype):
    rng = np.random.default_rng(0)
    w, numbers = random_weight(rng, np.ones((420, 70)), features)
    x = (rng.standard_normal((rows, 420)) * 2 ** rng.uniform(-8, 8, (rows, 1))).astype(dtype)
    assert_rows_close(product(implementation, x, w), rounded_rows(x) @ rounded_weights(w, numbers))


@pytest.mark.parametrize(
    ("features", "dtype"), [*zip(FORMATS * 2, [jnp.bfloat16] * 6 + [jnp.float16, jnp.float32] * 3, strict=True)]
)
def test_both_factors_are_rounded(implementation, features, dtype):
    check_rounding(implementation, features, 11, dtype)


@pytest.mark.gpu
@pytest.mark.capability("8.0")
@pytest.mark.parametrize("rows", [3, 2100])
@pytest.mark.parametrize("features", ["int4 g96 zeros scales32", "int4", "mxfp4", "nvfp4 apart"])
def test_a_card_without_fp8_gives_the_same_numbers(features, rows):
    check_rounding("cutlass", features, rows, jnp.float16 if "g96" in features else jnp.bfloat16)


def widely_scaled(rng, format, k, n):
    """Each strip of channels has its own pattern of exponents along k: level, drifting, jumping or scattered."""
    size = {"mxfp4": 32, "nvfp4": 16, "int4": 128, "int4 g32": 32}[format]
    groups, reach = k // size, 8 if format == "nvfp4" else 110
    along = np.linspace(-1, 1, groups)[:, None]
    patterns = [
        0 * along + 1,
        0 * along - 1,
        along,
        -along,
        0.2 * along,
        np.sign(along) / 4,
        np.sign(along),
        -np.sign(along),
    ]
    patterns += [rng.uniform(-width, width, (groups, 1)) for width in (0.03, 0.1, 0.4, 1)]
    exponents = np.round(reach * np.concatenate(patterns, 1)).repeat(16, 1)[:, :n] - rng.integers(2, size=(groups, n))
    codes = rng.integers(16, size=(k, n))
    if format == "mxfp4":
        codes[: k // 2, 5], exponents[: groups // 2, 5] = 0, -127  # These are as zeros are quantized.
        codes[-32:, 70], exponents[-1, 70] = 0, -127
        scales = (2.0**exponents).astype(jnp.float8_e8m0fnu)
        return jc.Fp4Array.from_parts(codes, scales), fp4_numbers(codes, scales)
    scales = rng.choice([-1, 1], (groups, n)) * rng.uniform(1, 1.7, (groups, n)) * 2.0**exponents
    scales[1, ::7] = 0
    if format == "nvfp4":
        codes[:16, 16:32], scales[0, 16:32] = 0, 448  # The other scales of these channels are the least.
        scales = scales.astype(jnp.float8_e4m3fn)
        return jc.Fp4Array.from_parts(codes, scales), fp4_numbers(codes, scales)
    scales = scales.astype(jnp.bfloat16)
    return jc.Int4Array.from_parts(codes, scales, group_size=size), (codes - 8) * np.float64(scales).repeat(size, 0)


@pytest.mark.parametrize("k", [512, 2304])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4", "int4 g32"])
def test_every_finite_scale_gives_the_right_weight(implementation, format, k):
    """Each row of x picks one weight, so that no large one hides a small one. The longer sums are promoted."""
    rng = np.random.default_rng(0)
    w, numbers = widely_scaled(rng, format, k, 192)
    picked = np.arange(0, k, k // 32) + rng.integers(k // 32, size=32)
    x = (np.eye(k)[picked] * 2.0 ** rng.integers(-4, 5, (len(picked), 1))).astype(jnp.bfloat16)
    want, rtol = np.float64(x) @ rounded_weights(w, numbers), TOLERANCE * (format == "int4")  # Its sums are scaled.
    np.testing.assert_allclose(product(implementation, x, w), want, rtol=rtol)


@pytest.mark.parametrize("group_size", [32, 128])
def test_a_huge_scale_meets_a_huge_row(implementation, group_size):
    """The product of their scales is past float32's range, though no result is."""
    codes, scales = np.full((256, 32), 8), np.full((256 // group_size, 32), 2.0**110, np.float32)
    codes[1, 1], scales[:, 18] = 9, np.finfo(np.float32).max  # That one has its own strip repaired.
    x, want = np.zeros((1, 256), jnp.bfloat16), np.zeros((1, 32))
    x[0, :2], want[0, 1] = (2**30, 2**15), 2.0**125
    y = product(implementation, x, jc.Int4Array.from_parts(codes, scales, group_size=group_size))
    np.testing.assert_array_equal(y, want)


@pytest.mark.parametrize("features", ["int4", "mxfp4"])
def test_a_scale_of_nan_reaches_only_its_channel(implementation, features):
    rng = np.random.default_rng(0)
    like = rng.standard_normal((256, 32)).astype(np.float32)
    like[200, 9] = np.nan
    w = (jc.quantize_fp4 if features == "mxfp4" else jc.quantize_int4)(like)
    y = product(implementation, rng.standard_normal((5, 256)).astype(jnp.bfloat16), w)
    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(32) == 9, y.shape))


@pytest.mark.parametrize("features", ["int4", "mxfp4"])
def test_a_token_touches_no_other(implementation, features):
    rng = np.random.default_rng(0)
    w, _ = random_weight(rng, np.ones((256, 48)), features)
    x = rng.standard_normal((12, 256)).astype(jnp.bfloat16)
    odd = x.copy()
    odd[1, 7], odd[4, 255], odd[6, 0], odd[9] = np.nan, np.inf, 1e30, 0
    plain, got = (product(implementation, rows, w) for rows in (x, odd))
    np.testing.assert_array_equal(np.delete(got, [1, 4, 6, 9], 0), np.delete(plain, [1, 4, 6, 9], 0))
    assert np.isnan(got[[1, 4]]).all() and np.isfinite(got[6]).all() and not got[9].any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_largest_number_is_not_rounded_to_infinity(implementation, dtype):
    largest = float(jnp.finfo(dtype).max)
    # The code 2 stands for 1. A larger one would overflow in a kernel that scales its sums afterwards.
    w = jc.Fp4Array.from_parts(2 * np.eye(32, dtype=np.int32), np.full((1, 32), 1 / 1024).astype(jnp.float8_e8m0fnu))
    y = product(implementation, np.full((2, 32), [[largest], [-largest]], dtype), w)
    np.testing.assert_allclose(y * 1024, np.full((2, 32), [[largest], [-largest]]), rtol=1 / 16)


def test_the_gradient_of_x_is_that_of_w4a16(implementation):
    rng = np.random.default_rng(0)
    w, numbers = random_weight(rng, np.ones((256, 48)), "int4")
    x, dy = (rng.standard_normal((9, n)).astype(jnp.bfloat16) for n in (256, 48))
    layer = functools.partial(jc.matmul, w=w, quantize="fp8", implementation=implementation)
    (got,), want = jax.jit(lambda x, dy: jax.vjp(layer, x)[1](dy))(x, dy), np.float64(dy) @ numbers.T
    assert (np.linalg.norm(np.float64(got) - want, axis=-1) < 0.006 * np.linalg.norm(want, axis=-1)).all()


@pytest.mark.parametrize(("format", "most"), [("mxfp4", 0.05), ("nvfp4", 0.06), ("int4", 0.05), ("int4 g32", 0.06)])
def test_a_layer_stays_near_the_one_with_a_16_bit_x(format, most):
    """These are the documented errors on Gaussian numbers. Each rounding is off by 2.7%."""
    rng = np.random.default_rng(0)
    quantize = functools.partial(jc.quantize_int4, group_size=32 if "g32" in format else 128)
    quantize = quantize if "int4" in format else functools.partial(jc.quantize_fp4, format=format)
    x, *floats = (rng.standard_normal(s).astype(jnp.bfloat16) for s in ((64, 256), (2, 256, 256), (2, 128, 256)))
    weights, ids = [quantize(w / 16) for w in floats], rng.integers(2, size=(64, 1))
    got, want = (np.float64(jc.moe(x, *weights, ids, np.ones((64, 1), np.float32), quantize=q)) for q in ("fp8", None))
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    assert 0.03 < error < most
