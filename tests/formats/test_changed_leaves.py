"""Quantized arrays whose leaves a `jax.tree.map` has cast or reshaped, and gradients that reach a quantizer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from product_oracle import assert_close

import jax_cutlass as jc

RNG = np.random.default_rng(0)
X = RNG.integers(-2, 3, (4, 128)).astype(jnp.bfloat16)


@functools.cache
@jax.ensure_compile_time_eval()
def quantized(kind):
    """An array whose scales are exact in bfloat16."""
    if kind == "x":
        return jc.Fp8Array.from_parts(X.astype(jnp.float8_e4m3fn), np.full((4, 1), 2, np.float32), block=(1, 128))
    rng = np.random.default_rng(1)
    values = rng.integers(0, 16, (1, 128, 128))
    if kind == "fp8":
        return jc.Fp8Array.from_parts(values.astype(jnp.float8_e4m3fn), np.full((1, 1, 1), 0.25, np.float32))
    if kind == "fp4":
        return jc.Fp4Array.from_parts(values, np.full((1, 8, 128), 1.5, jnp.float8_e4m3fn), 0.25)
    scales, zero_points = np.full((1, 4, 128), 0.25, np.float32), rng.integers(0, 16, (1, 4, 128))
    return jc.Int4Array.from_parts(values, scales, zero_points, group_size=32, g_idx=np.arange(128) % 4)


def changed(kind, leaf, change):
    return dataclasses.replace(quantized(kind), **{leaf: change(getattr(quantized(kind), leaf))})


def uses(kind, implementation=None):
    """Every public function and method that reads such an array's leaves."""
    options = {"implementation": implementation}
    methods = [lambda a: a.dequantize(), lambda a: a.mT.to_parts()]

    def first(w):
        return jax.tree.map(lambda leaf: leaf[0], w)

    if kind == "x":
        w = quantized("fp8")
        return [
            *methods,
            lambda x: jc.matmul(x, first(w), **options),
            lambda x: jc.grouped_matmul(x, w, [4], **options),
        ]
    ids, gates = np.zeros((4, 1), np.int32), np.ones((4, 1), np.float32)
    return [
        *methods,
        lambda w: jc.matmul(X, first(w), **options),
        lambda w: jc.grouped_matmul(X, w, [4], **options),
        lambda w: jc.moe(X, (w, w), w, ids, gates, **options),
    ]


@pytest.mark.parametrize(
    ("kind", "casts"),
    [
        ("x", {"values_v1": jnp.float32, "scales_v1": jnp.bfloat16}),
        ("fp8", {"values_v1": jnp.bfloat16, "scales_v1": jnp.bfloat16}),
        ("fp4", {"packed_v1": jnp.uint32, "scales_v1": jnp.bfloat16, "global_scale_v1": jnp.bfloat16}),
        (
            "int4",
            {
                "packed_v1": jnp.uint32,
                "scales_v1": jnp.bfloat16,
                "zero_points_v1": jnp.bfloat16,
                "order_v1": jnp.uint32,
            },
        ),
    ],
)
def test_a_cast_that_keeps_the_values_changes_no_result(implementation, kind, casts):
    array = quantized(kind)
    cast = dataclasses.replace(array, **{leaf: getattr(array, leaf).astype(dtype) for leaf, dtype in casts.items()})
    results = jax.jit(lambda array: jax.tree.leaves([use(array) for use in uses(kind, implementation)]))
    for got, want in zip(results(cast), results(array), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("kind", "leaf", "dtype"),
    [
        *((kind, "values_v1", dtype) for kind in ("x", "fp8") for dtype in (jnp.float8_e5m2, jnp.uint8)),
        *((kind, "scales_v1", jnp.float16) for kind in ("x", "fp8")),
        *((kind, "scales_v1", dtype) for kind in ("fp8", "int4") for dtype in (jnp.float8_e4m3fn, jnp.int32)),
        *(("int4", "packed_v1", dtype) for dtype in (jnp.bfloat16, jnp.float32, jnp.int16)),
        *(("int4", "zero_points_v1", dtype) for dtype in (jnp.int4, jnp.float8_e5m2)),
        ("fp4", "packed_v1", jnp.float32),
        ("fp4", "scales_v1", jnp.float8_e4m3fn),
        ("fp4", "global_scale_v1", jnp.float16),
        *(("int4", "order_v1", dtype) for dtype in (jnp.bfloat16, jnp.int8)),
    ],
)
def test_a_cast_that_loses_values_is_refused(kind, leaf, dtype):
    for use in uses(kind):
        with pytest.raises(TypeError, match=f"{leaf} has been cast from .* to {jnp.dtype(dtype)}.*is_leaf"):
            jax.eval_shape(use, changed(kind, leaf, lambda a: a.astype(dtype)))


@pytest.mark.parametrize(
    "change",
    [lambda a: a[..., None], lambda a: a.reshape(1, -1)[0, None], lambda a: jnp.concatenate([a, a], -1)],
    ids=["expanded", "flattened", "doubled"],
)
@pytest.mark.parametrize("kind", ["x", "fp8", "int4", "fp4"])
def test_a_reshaped_leaf_is_refused(kind, change):
    for (key,), leaf in jax.tree.leaves_with_path(quantized(kind)):
        for use in uses(kind) if change(leaf).shape != leaf.shape else ():
            with pytest.raises(ValueError, match=r"(Fp8|Int4|Fp4)Array"):
                jax.eval_shape(use, changed(kind, key.name, change))


def test_an_array_without_its_axes_prints_and_has_no_shape():
    flat = jax.tree.map(jnp.ravel, quantized("int4"))
    assert repr(flat).startswith("Int4Array(")
    with pytest.raises(ValueError, match="leaves have been reshaped"):
        _ = flat.shape


def test_padded_channels_cannot_be_joined():
    w = jc.quantize_int4(np.ones((128, 8), np.float32))
    with pytest.raises(ValueError, match="cut inside a block"):
        jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), w).dequantize()


@pytest.mark.parametrize("quantizer", [jc.quantize_fp8, jc.quantize_int4, jc.quantize_fp4])
@pytest.mark.filterwarnings("error")
def test_a_gradient_that_reaches_a_quantizer_warns(quantizer):
    w = np.ones((128, 16), jnp.bfloat16)

    def loss(x, w):
        return jc.matmul(x, quantizer(w)).sum()

    with pytest.warns(UserWarning, match=rf'{quantizer.__name__} is 0.*quantize="fp8".*lax\.stop_gradient'):
        assert_close(jax.jit(jax.grad(loss, 1))(X, w), 0)
    assert_close(jax.jit(jax.grad(lambda w: loss(X, lax.stop_gradient(w))))(w), 0)
    assert_close(jax.grad(jax.checkpoint(jax.jit(loss)))(X, w), 16)
