"""The precisions that the kernels follow, and the gradients of FP8 products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from product_oracle import assert_close

import jax_cutlass as jc

Preset = lax.DotAlgorithmPreset
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def integers(*shapes):
    """So small that every product and gradient here is exact."""
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(np.float64) for shape in shapes]


def with_gradients(function, inputs, dy):
    def step(*inputs):
        y, pull = jax.vjp(function, *inputs)
        return y, *pull(dy.astype(y.dtype))

    return jax.jit(step)(*inputs)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (jnp.bfloat16, Preset.BF16_BF16_F32),
        (jnp.bfloat16, "BF16_BF16_F32_X3"),
        (jnp.bfloat16, lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32)),
        (jnp.float16, Preset.F16_F16_F32),
        (jnp.float16, Preset.DEFAULT),
        (jnp.float32, Preset.BF16_BF16_F32),
        (E4M3, Preset.ANY_F8_ANY_F8_F32),
    ],
)
def test_a_precision_that_names_the_kernels_arithmetic_runs(implementation, dtype, precision):
    x, w, dy = integers((4, 16), (1, 16, 8), (4, 8))
    product = functools.partial(jc.ragged_dot, group_sizes=[4], precision=precision, implementation=implementation)
    results = with_gradients(product, (x.astype(dtype), w.astype(dtype)), dy)
    for got, want in zip(results, (x @ w[0], dy @ w[0].T, (x.T @ dy)[None]), strict=True):
        assert_close(got, want.astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (jnp.float16, Preset.BF16_BF16_F32),
        (jnp.bfloat16, Preset.BF16_BF16_BF16),
        (jnp.float32, Preset.BF16_BF16_F32_X3),
    ],
)
def test_other_arithmetic_is_refused(dtype, precision):
    with pytest.raises(ValueError, match="the kernels do not follow precision"):
        jc.ragged_dot(np.ones((4, 8), dtype), np.ones((1, 8, 8), dtype), [4], precision, implementation="cutlass")


def test_the_default_precision_can_name_the_kernels_arithmetic(implementation):
    x, w = integers((4, 16), (16, 8))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert_close(jc.matmul(np.float32(x), np.float32(w), implementation=implementation), x @ w)
        assert_close(jc.multi_matmul([np.float32(x)], [np.float32(w)], implementation=implementation)[0], x @ w)


def test_a_cast_to_fp8_passes_the_gradient(implementation):
    def loss(a):
        return jc.matmul(a.astype(E4M3), np.ones((16, 4), E4M3), implementation=implementation).sum()

    assert_close(jax.jit(jax.grad(loss))(np.ones((2, 16), jnp.bfloat16)), 4)


@pytest.mark.parametrize(("dtypes", "out_dtype"), [((E4M3, E4M3), None), ((E5M2, E4M3), jnp.float16)])
def test_plain_fp8_factors_have_gradients(implementation, dtypes, out_dtype):
    x, w, scale, dy = integers((6, 16), (2, 8, 16), (6,), (6, 8))
    gather, groups = np.array([5, 0, 0, 3, 2, 1]), np.repeat([0, 1], [2, 4])

    def product(x, w, scale):
        options = {"transpose_w": True, "out_dtype": out_dtype, "implementation": implementation}
        return jc.grouped_matmul(x, w, [2, 4], gather=gather, row_scale=scale, alpha=0.5, **options)

    inputs = x.astype(dtypes[0]), w.astype(dtypes[1]), np.float32(scale)
    rows, d_rows = np.einsum("mk,mnk->mn", x[gather], w[groups]) / 2, scale[:, None] * dy / 2
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    np.add.at(dx, gather, np.einsum("mn,mnk->mk", d_rows, w[groups]))
    np.add.at(dw, groups, np.einsum("mn,mk->mnk", d_rows, x[gather]))
    wanted = scale[:, None] * rows, dx.astype(dtypes[0]), dw.astype(dtypes[1]), (rows * dy).sum(1)
    for got, want in zip(with_gradients(product, inputs, dy), wanted, strict=True):
        assert_close(got, want)
    assert_close(jax.jit(lambda *a: jax.jvp(product, a, a)[1])(*inputs), 3 * wanted[0])


@pytest.mark.parametrize("weight", ["Fp8Array", "on the fly"])
@pytest.mark.parametrize("op", ["matmul", "grouped_matmul"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_gradient_of_an_fp8_product_of_wide_floats_runs(implementation, weight, op, dtype):
    x, w, bias, dy = integers((4, 128), (128, 16), (16,), (4, 16))
    frozen = jc.Fp8Array.from_parts(w.astype(E4M3), np.ones((1, 1), np.float32))

    def product(x, w, bias, alpha):
        w, options = frozen if weight == "Fp8Array" else w, {"quantize": "fp8", "implementation": implementation}
        if op == "matmul":
            return jc.matmul(x, w, bias=bias, alpha=alpha, **options)
        return jc.grouped_matmul(x, jax.tree.map(lambda a: a[None], w), [4], bias=bias[None], alpha=alpha, **options)

    with jax.enable_x64(dtype == np.float64):
        results = with_gradients(product, [dtype(a) for a in (x, w, bias, 1)], dy)
    y = x @ w + bias
    wanted = y, dy @ w.T, x.T @ dy * (weight != "Fp8Array"), dy.sum(0), (y * dy).sum()
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want, 1e-3)
