"""Products in which a step on the way is out of range, dropped or empty, while the result is an ordinary number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close

import jax_cutlass as jc


def full(value, *shape, dtype=np.float16):
    return np.full(shape, value, dtype)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(("scales", "want"), [([2.0**17, 8 - 2.0**17] * 8, 64), ([2.0**-27] * 16, 2.0**-23)])
def test_a_float16_scatter_rounds_only_the_sum(implementation, deterministic, scales, want):
    index, w = np.zeros(16, np.int32), full(1 / 16, 1, 16, 16)
    options = {"row_scale": np.float32(scales), "deterministic": deterministic, "implementation": implementation}

    @jax.jit
    def step(x):
        y, pull = jax.vjp(
            lambda x: jc.grouped_matmul(x, w, [16], gather=index, scatter=index, num_rows=1, **options), x
        )
        return y, pull(x)[0]

    for result in step(full(1, 1, 16)):
        assert_close(result, want)


@pytest.mark.parametrize("op", ["grouped_matmul", "matmul", "multi_matmul"])
@pytest.mark.parametrize(("value", "dy"), [(2.0**-12, 2.0**20), (2.0**12, 2.0**-30)])
def test_a_float32_cotangent_meets_float16_factors_at_any_scale(implementation, op, value, dy):
    options = {"out_dtype": jnp.float32, "implementation": implementation}
    product = {
        "grouped_matmul": lambda x, w: jc.grouped_matmul(x, w[None], [16], **options),
        "matmul": functools.partial(jc.matmul, **options),
        "multi_matmul": lambda x, w: jc.multi_matmul([x], [w], **options)[0],
    }[op]
    factor = full(value, 16, 16)
    for gradient in jax.jit(jax.grad(lambda x, w: dy * product(x, w).sum(), (0, 1)))(factor, factor):
        assert_close(gradient, 16 * value * dy)


def small_integers(seed, *shapes, dtype=np.float16):
    random = np.random.default_rng(seed)
    return [random.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def rescaling_product(op, implementation):
    """One whose pullback rescales, and the same in float64."""
    wide, scale = {"out_dtype": jnp.float32, "implementation": implementation}, np.arange(8, dtype=np.float32) / 2
    product = {
        "grouped_matmul": lambda x, w: jc.grouped_matmul(x, w[None], [8], **wide),
        "matmul": functools.partial(jc.matmul, **wide),
        "multi_matmul": lambda x, w: jc.multi_matmul([x], [w], **wide)[0],
        "row_scale": lambda x, w: jc.grouped_matmul(x, w[None], [8], row_scale=scale, implementation=implementation),
    }[op]
    return product, lambda x, w: np.float64(x) @ np.float64(w) * (scale[:, None] if op == "row_scale" else 1)


@pytest.mark.parametrize("op", ["grouped_matmul", "matmul", "multi_matmul", "row_scale"])
def test_the_transpose_of_a_float16_pullback_is_the_tangent(implementation, op):
    product, exact = rescaling_product(op, implementation)
    x, dx, w, dw = small_integers(0, (8, 16), (8, 16), (16, 8), (16, 8))

    @jax.jit
    def tangent(x, w, dx, dw):
        y, pull = jax.vjp(product, x, w)
        return jax.linear_transpose(pull, y)((dx, dw))[0]

    assert_close(tangent(x, w, dx, dw), exact(dx, w) + exact(x, dw))


@pytest.mark.parametrize("op", ["matmul", "row_scale"])
def test_a_mapped_float16_pullback_is_linear_in_the_cotangent_and_in_the_other_factor(implementation, op):
    product, exact = rescaling_product(op, implementation)
    xs, w, dws, dy = small_integers(1, (2, 8, 16), (16, 8), (2, 16, 8), (8, 8))
    dy = dy.astype(jax.eval_shape(product, xs[0], w).dtype)

    def gradients(xs, dy):
        return jax.vmap(lambda x: jax.vjp(functools.partial(product, x), w)[1](dy)[0])(xs)

    (for_dy,) = jax.jit(jax.linear_transpose(functools.partial(gradients, xs), dy))(dws)
    assert_close(for_dy, exact(xs, dws).sum(0))
    (for_xs,) = jax.jit(jax.linear_transpose(lambda xs: gradients(xs, dy), xs))(dws)
    assert_close(for_xs, exact(dy, dws.mT))


def test_a_dropped_rows_scale_does_not_reach_a_mapped_alpha(implementation):
    x, w = full(1, 3, 8), full(1, 1, 8, 8)
    options = {"gather": [0, -1, 2], "row_scale": np.float32([2, np.nan, np.nan]), "implementation": implementation}
    batch = jax.vmap(lambda alpha: jc.grouped_matmul(x, w, [2], alpha=alpha, **options))
    assert_close(jax.jit(jax.grad(lambda alphas: batch(alphas).sum()))(np.float32([1, 2])), 2 * 8 * 8)


def grouped(implementation, x, w, bias, alpha):
    options = {"gather": [2, 1, 0], "scatter": [0, 0, 1], "num_rows": 3, "implementation": implementation}
    return jc.grouped_matmul(x, w[None], [3], bias=bias[None], alpha=alpha, **options)


PRODUCTS = {
    "grouped_matmul": grouped,
    "matmul": lambda how, x, w, bias, alpha: jc.matmul(x, w, bias=bias, alpha=alpha, implementation=how),
    "fp8": lambda how, x, w, bias, alpha: jc.matmul(x, w, bias=bias, alpha=alpha, quantize="fp8", implementation=how),
    "multi_matmul": lambda how, x, w, bias, alpha: jc.multi_matmul([x + bias[None]], [w * alpha], implementation=how)[
        0
    ],
}


@pytest.mark.parametrize("op", PRODUCTS)
@pytest.mark.parametrize("mapped", range(4))
def test_an_empty_batch(implementation, op, mapped):
    shapes, axes = [(3, 8), (8, 8), (8,), ()], [0 if i == mapped else None for i in range(4)]
    inputs = [full(1, *[0] * (i == mapped), *shape, dtype=jnp.bfloat16) for i, shape in enumerate(shapes)]
    product = functools.partial(PRODUCTS[op], implementation)

    def with_gradients(function, *inputs):
        y, pull = jax.vjp(function, *inputs)
        return y, pull(y)

    y, summed = jax.jit(functools.partial(with_gradients, jax.vmap(product, axes)))(*inputs)
    assert y.shape == (0, 3, 8)
    for gradient, array in zip(summed, inputs, strict=True):
        assert_close(gradient, np.zeros(array.shape))
    _, apart = jax.jit(jax.vmap(functools.partial(with_gradients, product), axes))(*inputs)
    assert [gradient.shape for gradient in apart] == [(0, *shape) for shape in shapes]


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_an_empty_batch_of_quantized_weights(implementation, format):
    def product(w):
        w = jc.quantize_int4(w) if format == "int4" else jc.quantize_fp8(w, implementation=implementation)
        return jc.matmul(full(1, 3, 128), w, implementation=implementation), w.dequantize()

    assert [a.shape for a in jax.jit(jax.vmap(product))(full(1, 0, 128, 16))] == [(0, 3, 16), (0, 128, 16)]


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_a_mask_is_not_taken_for_indices(name):
    with pytest.raises(TypeError, match=rf"{name} must have an integer dtype, got bool.*jnp\.nonzero") as error:
        jc.grouped_matmul(full(1, 2, 8), full(1, 1, 8, 8), [2], num_rows=2, **{name: np.array([False, True])})
    assert "astype" not in str(error.value)
