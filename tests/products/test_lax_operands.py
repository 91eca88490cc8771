"""Quantized weights, FP8 operands and unreduced results in the products that stand in for lax's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from product_lowering import custom_calls, launches
from product_oracle import assert_close

import jax_cutlass as jc

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
Preset = lax.DotAlgorithmPreset
SIZES = np.array([3, 1], np.int32)


def integers(*shape):
    return np.random.default_rng(len(shape)).integers(-1, 2, shape).astype(np.float64)


@functools.partial(jax.jit, static_argnums=0)
def exactly(kind, w):
    """`w`, which is `[..., 128, n]`, quantized with no error."""
    if kind == "int4":
        return jc.Int4Array.from_parts((w + 8).astype(jnp.uint8), jnp.ones_like(w[..., :1, :]), group_size=128)
    if kind == "fp4":
        return jc.quantize_fp4(w)
    block = (1, None) if kind == "channel" else (128, 128)
    return jc.Fp8Array.from_parts(w.astype(E4M3), jnp.ones_like(w[..., :1, :1]), block=block)


def by_group(x, w):
    return np.einsum("...mk,m...kn->...mn", x, np.repeat(w, SIZES, 0))


def general(contracted, batch=((), ()), ragged=0):
    numbers = lax.RaggedDotDimensionNumbers((contracted, batch), [ragged], [0])
    return functools.partial(jc.ragged_dot_general, group_sizes=SIZES, ragged_dot_dimension_numbers=numbers)


def dense(*numbers):
    return functools.partial(jc.dot_general, dimension_numbers=numbers)


# The function, the shape of x, and the same in NumPy. Each takes a weight of [2, 128, 16], or [2, 2, 128, 16].
PRODUCTS = {
    "ragged_dot": (functools.partial(jc.ragged_dot, group_sizes=SIZES), (4, 128), by_group),
    "ragged_dot_general": (general(([2], [2]), ([0], [1]), ragged=1), (2, 4, 128), by_group),
    "dot_general": (dense(([2], [1]), ([0], [0])), (2, 4, 128), np.matmul),
}


def problem(name):
    product, shape, reference = PRODUCTS[name]
    x, w = integers(*shape), integers(*[2] * (1 + (name == "ragged_dot_general")), 128, 16)
    return product, x, w, reference


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("ragged_dot", kind) for kind in ("fp8", "fp4")),
        *(("ragged_dot_general", kind) for kind in ("int4", "channel")),
        *(("dot_general", kind) for kind in ("int4", "fp4")),
    ],
)
def test_quantized_weights(name, kind, implementation):
    product, x, w, reference = problem(name)

    @jax.jit
    def run(x, w):
        y, pull = jax.vjp(lambda x: product(x, w, implementation=implementation), x)
        return y, *pull(jnp.ones_like(y))

    y, dx = run(x.astype(jnp.bfloat16), exactly(kind, np.float32(w)))
    assert y.dtype == dx.dtype == jnp.bfloat16
    assert_close(y, reference(x, w), 1e-3)
    assert_close(dx, reference(np.ones(y.shape), w.mT), 1e-3)


@pytest.mark.parametrize(
    ("kind", "rows", "dtype"),
    [("fp8", 4, jnp.bfloat16), ("fp8", 200, jnp.float16), ("channel", 200, jnp.bfloat16), ("fp8", 4, jnp.float32)],
)
def test_a_higher_precision_does_not_quantize_lhs(kind, rows, dtype, implementation):
    """FP8 would round these integers, and the cotangent's."""
    rng = np.random.default_rng(0)
    (x, dy), w = rng.integers(-100, 100, (2, rows, 128)), integers(1, 128, 128)
    precision = "high" if dtype == jnp.float32 else "highest"

    @jax.jit
    def run(x, w):
        y, pull = jax.vjp(
            lambda x: jc.ragged_dot(x, w, [rows], precision, jnp.float32, implementation=implementation), x
        )
        return y, *pull(np.float32(dy))

    y, dx = run(x.astype(dtype), exactly(kind, np.float32(w)))
    assert_close(y, x @ w[0])
    assert_close(dx, (dy @ w[0].T).astype(dtype))


def test_a_transposed_quantized_weight_and_quantized_rows():
    x, w = integers(4, 128), integers(2, 128, 16)
    rows, weight = jc.quantize_fp8(np.float32(x), block=(1, 128)), exactly("fp8", np.float32(w))
    y = jax.jit(general(([1], [2])), static_argnames="preferred_element_type")(
        rows, weight.mT, preferred_element_type=jnp.float32
    )
    assert y.dtype == jnp.float32
    assert_close(y, by_group(x, w), 1e-3)


@pytest.mark.parametrize(
    ("product", "error", "message"),
    [
        (dense(([1], [2]), ([], [])), ValueError, "the rest be batch or group dimensions"),
        (general(([1], [2])), ValueError, "Pass rhs.mT"),
        (lambda x, w: jc.ragged_dot(x, w.mT, SIZES), ValueError, "Pass rhs.mT"),
        (lambda x, w: jc.ragged_dot(x.astype(jnp.int8), w, SIZES), TypeError, "lhs must be bfloat16"),
        (lambda x, w: jc.ragged_dot(x.astype(E4M3), w, SIZES), TypeError, "pass lhs in 16 bits"),
        (lambda x, w: jc.ragged_dot(x, w, SIZES, None, jnp.complex64), TypeError, "must be a float dtype"),
        (lambda x, w: dense(([1], [1]), ([], []))(w, x), TypeError, "lhs cannot be an Int4Array"),
        (
            lambda x, w: jc.ragged_dot_general(
                x, w, SIZES, lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [1], [])
            ),
            TypeError,
            "cannot be quantized when the ragged dimension is contracted",
        ),
    ],
)
def test_what_a_quantized_array_cannot_do(product, error, message):
    w = jax.eval_shape(jc.quantize_int4, np.ones((2, 128, 128), np.float32))
    with pytest.raises(error, match=message):
        jax.eval_shape(product, np.ones((4, 128), jnp.bfloat16), w)


@pytest.mark.parametrize(
    ("name", "dtypes", "preferred"),
    [
        ("ragged_dot", (E4M3, E4M3), None),
        ("ragged_dot_general", (E5M2, E4M3), jnp.bfloat16),
        ("dot_general", (E4M3, E5M2), jnp.float32),
    ],
)
def test_fp8_operands(name, dtypes, preferred, implementation):
    product, x, w, reference = problem(name)
    product = functools.partial(product, preferred_element_type=preferred, implementation=implementation)
    operands = x.astype(dtypes[0]), w.astype(dtypes[1])
    y, tangent = jax.jit(lambda x, w: jax.jvp(functools.partial(product, x), (w,), (w,)))(*operands)
    assert y.dtype == (preferred or E4M3)
    assert_close(y, reference(x, w).astype(y.dtype))
    assert_close(tangent, reference(x, w).astype(y.dtype))


@pytest.mark.parametrize(
    ("name", "precision", "in_fp8"),
    [
        *((name, None, True) for name in PRODUCTS),
        ("ragged_dot", Preset.ANY_F8_ANY_F8_F32, True),
        ("ragged_dot", lax.DotAlgorithm(E4M3, E4M3, jnp.float32), True),
        ("ragged_dot", "highest", False),
        ("dot_general", Preset.BF16_BF16_F32, False),
    ],
)
def test_fp8_operands_are_widened_only_for_a_higher_precision(name, precision, in_fp8):
    product, x, w, _ = problem(name)
    product = functools.partial(product, precision=precision, implementation="cutlass")
    (call,) = custom_calls(product, x.astype(E4M3), w.astype(E4M3))
    assert call.count("xf8E4M3FN>") == 2 * in_fp8


def test_fp8_weights_with_k_last_are_not_copied():
    product = functools.partial(general(([1], [2])), preferred_element_type=jnp.bfloat16)
    assert launches(product, np.ones((4, 128), E4M3), np.ones((2, 16, 128), E4M3)) == [
        "constant",
        "product",
    ]  # The sizes.


def test_an_fp8_gradient_is_rounded_after_its_sum_over_devices():
    """Each device's part is too large for e4m3."""
    x, w = np.array([[32], [-30]], E4M3), np.ones((1, 1, 1), E4M3)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        gradient = jax.grad(lambda w, x: 32 * jc.ragged_dot(x, w, [2], None, jnp.float32).sum())
        assert_close(jax.jit(gradient)(w, jax.device_put(x, P("d"))), 64)


def test_a_dense_fp8_product_on_an_auto_mesh_is_left_for_xla_to_partition():
    product, x, w, _ = problem("dot_general")
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])):
        assert not custom_calls(product, *jax.device_put((x.astype(E4M3), w.astype(E4M3)), P("d")))


@pytest.mark.parametrize("name", ["ragged_dot", "dot_general", "ragged contraction"])
def test_unreduced_results(name):
    if name == "ragged contraction":
        numbers = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        product = functools.partial(jc.ragged_dot_general, group_sizes=SIZES, ragged_dot_dimension_numbers=numbers)
        x, w, specs = integers(4, 8), integers(4, 16), (P("d"), P("d"))
        want = np.stack([x[:3].T @ w[:3], x[3:].T @ w[3:]])
    else:
        product, x, w, reference = problem(name)
        specs, want = (P(*[None] * (x.ndim - 1), "d"), P(None, "d")), reference(x, w)

    def run(x, w):
        y = product(x, w, out_sharding=P(unreduced={"d"}))
        assert jax.typeof(y).sharding.spec.unreduced == {"d"}
        return jax.reshard(y + y, P())

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        assert_close(jax.jit(run)(*jax.device_put((np.float32(x), np.float32(w)), specs)), 2 * want)


@pytest.mark.parametrize(
    "names", [("e4m3fn", "e5m2", "e4m3fn"), ("e4m3fn", "e4m3fn", "e5m2"), ("e5m2", "e5m2", "e4m3fn")]
)
def test_a_dense_fp8_result_is_rounded_once_and_its_factors_never(names):
    *factors, out_dtype = (jnp.dtype(f"float8_{name}") for name in names)
    # The sums of these are exact, and each format lacks some of the other's numbers.
    values = {"e4m3fn": [1.125, -1.375, 0.875], "e5m2": [1.5, -1.25, 1]}
    rng = np.random.default_rng(0)
    x, w = (rng.choice(values[name], (16, 32)) for name in names[:2])
    x, w = (x * 1024, w / 1024) if names[0] == "e5m2" else (x, w)
    got = jc.dot_general(x.astype(factors[0]), w.astype(factors[1]), (((1,), (1,)), ((), ())), None, out_dtype)
    np.testing.assert_array_equal(np.float32(got), np.float32((x @ w.T).astype(out_dtype)))


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.parametrize("rows", [8, 2048])
def test_a_long_sum_of_plain_fp8_with_one_sign_is_not_lost(rows):
    """Sums that stayed in the FP8 tensor cores to the end would be a fifth too small."""
    rng = np.random.default_rng(0)
    x, w = (np.abs(rng.standard_normal((n, 16384), np.float32)).astype(E4M3) for n in (rows, 512))
    y = jc.dot_general(x, w, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
    np.testing.assert_allclose(y[:8], np.float64(x[:8]) @ np.float64(w).T, rtol=0.005)
