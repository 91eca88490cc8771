"""`Fp4Array` and `quantize_fp4`, against the casts of ml_dtypes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close
from quantized_problems import fp4_numbers, random_fp4, spread

import jax_cutlass as jc

E2M1, E8M0, E4M3 = jnp.float4_e2m1fn, jnp.float8_e8m0fnu, jnp.float8_e4m3fn
FORMATS = {"mxfp4": 32, "nvfp4": 16}


@pytest.mark.parametrize("dtype", [E8M0, E4M3])
def test_every_code_under_every_scale(dtype):
    codes, scales = np.arange(16)[:, None].repeat(256, 1), np.arange(256, dtype=np.uint8)[None].view(dtype)
    with np.errstate(over="ignore"):
        want = np.float32(fp4_numbers(codes, scales))
    np.testing.assert_array_equal(jc.Fp4Array.from_parts(codes, scales).dequantize(), want)


@pytest.mark.parametrize(
    ("byte", "dtype", "global_scale", "numbers"),
    [(0x7D, E8M0, None, [0.375, -1]), (0x3C, E4M3, 0.125, [0.28125, -0.75])],
)
def test_the_byte_0xe3_as_other_tools_read_it(byte, dtype, global_scale, numbers):
    w = jc.Fp4Array.from_parts([[0x3], [0xE]], np.uint8([[byte]]).view(dtype), global_scale)
    assert_close(w.dequantize()[:, 0], numbers)


@pytest.mark.parametrize(("format", "apart"), [("mxfp4", False), ("nvfp4", False), ("nvfp4", True)])
def test_parts_round_trip(format, apart):
    array, numbers = random_fp4(np.random.default_rng(0), np.ones((2, 70, 43)), format, apart=apart)
    assert (array.shape, array.mT.shape, array.format) == ((2, 70, 43), (2, 43, 70), format)
    assert (array.group_size, array.g_idx) == (FORMATS[format], None)
    codes, scales, overall = array.to_parts()
    assert np.shape(overall) == (() if format == "mxfp4" else (2, 43) if apart else (2,))
    for values in (codes.astype(jnp.int8), np.asarray(codes).view(E2M1)):
        jax.tree.map(np.testing.assert_array_equal, jc.Fp4Array.from_parts(values, scales, overall), array)
    assert_close(array.mT.dequantize(), np.float32(numbers.mT))


def largest_in_groups(w, size):
    return np.maximum.reduceat(abs(np.float64(w)), np.arange(0, w.shape[-2], size), -2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_mxfp4_takes_the_least_scale_that_clips_nothing_and_the_nearest_code(dtype):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((2, 70, 24)) * 2.0 ** (rng.integers(-8, 8, 24) * (1 if dtype == np.float16 else 14))
    w[0, :25, 0], w[0, 25:, 0] = np.arange(25) / 4, 1  # Every tie
    w = w.astype(dtype)
    array, powers = jc.quantize_fp4(w), 2 ** np.ceil(np.log2(largest_in_groups(w, 32) / 6))
    assert_close(array.to_parts()[1], powers)
    steps = spread(powers, (32, 1), w.shape)
    assert_close(array.dequantize(), (np.float64(w) / steps).astype(E2M1).astype(np.float64) * steps)


def test_nvfp4_fills_e4m3_and_takes_the_nearest_code():
    w = np.float32(np.random.default_rng(0).standard_normal((2, 70, 24)) * [[[1e-20]], [[1e20]]])
    array = jc.quantize_fp4(w, format="nvfp4")
    _, scales, overall = (np.float64(part) for part in array.to_parts())
    assert_close(overall * 6 * 448 / abs(w).max((1, 2)), 1, 1e-6)
    assert_close(scales * 6 * overall[:, None, None] / largest_in_groups(w, 16), 1, 2**-4)
    steps = spread(scales, (16, 1), w.shape) * overall[:, None, None]
    assert_close(array.dequantize(), (w / steps).astype(E2M1).astype(np.float64) * steps, 1e-6 * steps)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_the_largest_float_stays_finite_and_nan_shows(format):
    w = np.zeros((3, 64, 16), np.float32)
    w[1], w[2] = np.finfo(np.float32).max, 1.5
    w[2, 63, 3], w[2, 0, 5] = np.nan, np.inf
    got, size = np.asarray(jc.quantize_fp4(w, format=format).dequantize()), FORMATS[format]
    w[2, -size:, 3] = w[2, :size, 5] = np.nan
    assert_close(got, w, np.array([0, 0.25, 1e-6])[:, None, None] * np.nan_to_num(w))


@pytest.mark.parametrize(("format", "share"), [("mxfp4", 0.27), ("nvfp4", 0.29)])
def test_it_takes_a_little_over_a_quarter(format, share):
    w = jax.ShapeDtypeStruct((32, 2880, 2880), jnp.bfloat16)
    assert jax.eval_shape(functools.partial(jc.quantize_fp4, format=format), w).nbytes <= share * 2 * w.size


CODES, MX, NV = np.ones((64, 16), np.uint8), np.ones((2, 16), E8M0), np.ones((4, 16), E4M3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jc.quantize_fp4(np.float32(CODES), format="fp4"), ValueError, 'format must be "mxfp4" or "nvfp4"'),
        (lambda: jc.quantize_fp4(np.float32(CODES[0])), ValueError, r"w must have shape \[..., k, n\]"),
        (lambda: jc.Fp4Array.from_parts(np.float32(CODES), MX), TypeError, "use quantize_fp4"),
        (lambda: jc.Fp4Array.from_parts(CODES * 0xE3, MX), ValueError, "unpack bytes to one code each"),
        (lambda: jc.Fp4Array.from_parts(CODES, MX.view(np.uint8)), TypeError, r"scales\.view"),
        (lambda: jc.Fp4Array.from_parts(CODES, MX.view(E4M3)), ValueError, r"scales must have shape \(4, 16\)"),
        (lambda: jc.Fp4Array.from_parts(CODES, MX, 2.0), ValueError, "has no global_scale"),
        (lambda: jc.Fp4Array.from_parts(CODES, NV, np.ones(4)), ValueError, "global_scale must have shape"),
        (lambda: jc.matmul(jc.Fp4Array.from_parts(CODES, MX), np.ones((16, 8))), TypeError, "x cannot be an Fp4Array"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
