"""`Fp8Array` and `Int4Array`: their numbers, and how they are made."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close
from quantized_problems import block_counts, random_fp8, random_int4, spread

import jax_cutlass as jc
from jax_cutlass._core import bind
from jax_cutlass._formats.reciprocal import reciprocal
from jax_cutlass._rules.products.quantize import Quantize, QuantizeOperands

E4M3 = jnp.float8_e4m3fn


@pytest.fixture(
    params=[
        "xla",
        pytest.param("cutlass", marks=pytest.mark.gpu),
        pytest.param("ampere cutlass", marks=[pytest.mark.gpu, pytest.mark.capability("8.6")]),
        pytest.param("gpu xla", marks=pytest.mark.gpu),
    ]
)
def quantizer(request):
    return request.param.split()[-1]


def reference_fp8(a, sides):
    """`(values, scales)` in NumPy's float32."""
    sides = [side or length for side, length in zip(sides, a.shape[-2:], strict=True)]
    a, counts = np.float32(a), block_counts(a.shape, sides)
    largest = np.zeros(counts, np.float32)
    for i, j in np.ndindex(counts[-2:]):
        largest[..., i, j] = abs(a[..., i * sides[0] :, j * sides[1] :][..., : sides[0], : sides[1]]).max((-2, -1))
    scales = np.where(np.isfinite(largest), np.maximum(largest * np.float32(1 / 448), np.float32(2**-100)), np.nan)
    return np.clip(a * spread(1 / scales, sides, a.shape), -448, 448).astype(E4M3), scales


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 264, 392), jnp.bfloat16), ((131, 259), np.float16), ((136, 128), np.float32)], ids=str
)
@pytest.mark.parametrize("block", [(128, 128), (1, 128), (1, None)], ids=str)
@pytest.mark.simulated
def test_quantizing_gives_numpys_bits(quantizer, shape, dtype, block, poison_memory):
    rng = np.random.default_rng(0)
    powers = rng.uniform(-3, 3, (shape[-2], 1)) * (1 if dtype == np.float16 else 10)
    a = (rng.standard_normal(shape) * 10**powers).astype(dtype)
    a[..., 5, :] = 0
    a[..., -1, -1], a[..., 130, 3] = np.nan, np.inf

    @jax.jit
    def quantize(a):
        both = bind(Quantize(implementation=quantizer, block=block, contract_axes=(-1, -2)), QuantizeOperands(a))
        apart = [jc.quantize_fp8(a, block=block, contract_axis=axis, implementation=quantizer) for axis in (-1, -2)]
        return [array.to_parts() for array in (*both, *apart)]

    poison_memory()
    for (values, scales), sides in zip(quantize(a), [block, block[::-1]] * 2, strict=True):
        want_values, want_scales = reference_fp8(a, sides)
        assert_close(scales, want_scales, name="scales")
        assert_close(values, want_values, name="values")


def test_the_largest_value_never_rounds_to_nan(quantizer):
    a = np.abs(np.random.default_rng(0).standard_normal((4096, 1), np.float32)).repeat(8, 1) + np.float32(1e-3)
    a[0] = np.finfo(np.float32).max
    assert_close(jc.quantize_fp8(a, block=(1, 128), implementation=quantizer).to_parts()[0], 448)


@pytest.mark.simulated
def test_every_float16_up_to_448_rounds_as_in_numpy(quantizer):
    magnitudes = np.arange(0x5F01, dtype=np.uint16).view(np.float16)
    a = np.resize(np.concatenate([magnitudes, -magnitudes]), (384, 127))
    a = np.pad(a, ((0, 0), (0, 1)), constant_values=448)  # So that every scale is 1.
    values, _ = jc.quantize_fp8(a, block=(1, 128), implementation=quantizer).to_parts()
    np.testing.assert_array_equal(np.asarray(values).view(np.uint8), np.float32(a).astype(E4M3).view(np.uint8))


def test_the_reciprocal_is_correctly_rounded():
    x = np.float32(2 ** np.random.default_rng(0).uniform(-100, 120, 100_000))
    x[:3] = 1, 2**-100, np.nextafter(np.float32(2), np.float32(0))
    np.testing.assert_array_equal(jax.jit(reciprocal)(x), 1 / x)


@pytest.mark.parametrize("block", [(128, 128), (1, 128), (1, None)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_fp8_parts_round_trip(block, axis):
    array, numbers = random_fp8(np.random.default_rng(0), np.ones((2, 130, 300)), block, axis)
    assert (array.shape, array.mT.shape) == ((2, 130, 300), (2, 300, 130))
    assert array.mT.values_v1 is array.values_v1
    again = jc.Fp8Array.from_parts(*array.to_parts(), block=block, contract_axis=axis)
    assert_close(again.dequantize(), numbers, tolerance=1e-7 * abs(numbers))
    assert_close(array.mT.dequantize(), np.asarray(again.dequantize()).mT)
    assert array.nbytes == numbers.size + 4 * array.to_parts()[1].size


@pytest.mark.parametrize(
    "scales", [2.0, np.float32([[2]]), np.full((1, 16), 2, jnp.bfloat16)], ids=["()", "1x1", "1xn"]
)
def test_one_fp8_scale_for_the_tensor_keeps_the_values(scales):
    values = np.random.default_rng(0).standard_normal((200, 16)).astype(E4M3)
    array = jc.Fp8Array.from_parts(values, scales, block=(1, None))
    assert_close(array.to_parts()[0], values)
    assert_close(array.dequantize(), 2 * np.float64(values))


@pytest.mark.parametrize(
    ("k", "n", "size", "options"),
    [(256, 32, 128, {}), (200, 43, 64, {"zeros": True, "order": True}), (77, 16, None, {"scale_dtype": np.float16})],
)
def test_int4_parts_round_trip(k, n, size, options):
    array, numbers = random_int4(np.random.default_rng(0), np.ones((2, k, n)), size, **options)
    assert (array.shape, array.mT.shape) == ((2, k, n), (2, n, k))
    again = jc.Int4Array.from_parts(*array.to_parts(), group_size=array.group_size, g_idx=array.g_idx)
    assert_close(again.dequantize(), numbers)
    assert_close(array.mT.dequantize(), numbers.mT)
    assert again.to_parts()[1].dtype == options.get("scale_dtype", jnp.bfloat16)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("size", [32, 128, None])
def test_int4_rounds_to_the_nearest_level(symmetric, size):
    w = np.random.default_rng(0).standard_normal((2, 200, 24)).astype(np.float32)
    w[0, :, 0], w[0, :, 1] = 0, abs(w[0, :, 1]) + 3
    array = jc.quantize_int4(w, group_size=size, symmetric=symmetric)
    values, scales, zero_points = array.to_parts()
    assert (zero_points is None) == symmetric and (values.min(), values.max()) == (0, 15)
    steps = spread(abs(np.asarray(scales)), (size or 200, 1), w.shape)
    assert_close(array.dequantize(), w, tolerance=0.501 * steps)
    assert steps.max() <= abs(w).max() / 7


def test_int4_lets_nan_show():
    w = np.ones((64, 16), jnp.bfloat16)
    w[40, 3] = np.nan
    where = np.argwhere(np.isnan(jc.quantize_int4(w, group_size=32).dequantize()))
    assert where.tolist() == [[row, 3] for row in range(32, 64)]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_int4_takes_a_little_over_a_quarter(dtype):
    w = jax.ShapeDtypeStruct((4096, 4096), dtype)
    assert jax.eval_shape(functools.partial(jc.quantize_int4, symmetric=False), w).nbytes <= 0.27 * 2 * w.size


ONES, NINES = np.ones((256, 16), np.float32), np.full((256, 16), 9)
int4_from = functools.partial(jc.Int4Array.from_parts, group_size=128)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jc.quantize_fp8(ONES, block=(64, 64)), ValueError, "block must be"),
        (lambda: jc.quantize_fp8(ONES[None], contract_axis=0), ValueError, "contract_axis must be"),
        (lambda: jc.quantize_fp8(ONES[0]), ValueError, "a must have at least two axes"),
        (lambda: jc.Fp8Array.from_parts(ONES, ONES[:2, :1]), TypeError, "values must be float8_e4m3fn"),
        (lambda: jc.Fp8Array.from_parts(ONES.astype(E4M3), ONES[:1, :2]), ValueError, r"scales must have shape \(2, 1"),
        (lambda: jc.quantize_int4(ONES, group_size=48), ValueError, "group_size must be a multiple of 32"),
        (lambda: int4_from(NINES - 10, ONES[:2]), ValueError, "values must be from 0 to 15"),
        (lambda: int4_from(ONES, ONES[:2]), TypeError, "values must have an integer dtype"),
        (lambda: int4_from(NINES, ONES[:3]), ValueError, r"scales must have shape \(2, 16\)"),
        (lambda: int4_from(NINES, ONES[:2], NINES[:2] * 2), ValueError, "zero_points must be from 0 to 15"),
        (lambda: int4_from(NINES, ONES[:2], g_idx=np.zeros(256, int)), ValueError, "g_idx must put group_size"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
