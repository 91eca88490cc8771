"""A router's product has float32's full precision."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._api import router_logits as module
from jax_cutlass._api.router_logits import router_logits

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
DTYPES = [(BF16, F32), (F16, F32), (F32, F32), (BF16, BF16), (F16, F16), (BF16, F16), (F32, BF16)]
as_on_a_gpu = jax.jit(functools.partial(module._with_split_weight, None))


def factors(tokens, width, x_dtype=BF16, w_dtype=F32):
    rng = np.random.default_rng(0)
    return rng.standard_normal((tokens, width)).astype(x_dtype), rng.standard_normal((width, 128)).astype(w_dtype)


def assert_full_precision(logits, x, w):
    """At a width of 2048, TF32's largest error is about 2^-14 of the magnitudes' sum, and float32's 2^-22."""
    x, w = np.float64(x), np.float64(w)
    assert logits.dtype == F32
    np.testing.assert_array_less(abs(np.float64(logits) - x @ w), 2**-19 * (abs(x) @ abs(w)))


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.parametrize("tokens", [1, 32, 2048])
@pytest.mark.parametrize("dtypes", DTYPES)
def test_on_a_gpu(tokens, dtypes):
    x, w = factors(tokens, 2048, *dtypes)
    assert_full_precision(router_logits(x, w), x, w)


def products_for_a_gpu(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"dot_general .*? contracting_dims(.*)", text)


@pytest.mark.parametrize("dtypes", DTYPES)
def test_the_default_precision_changes_nothing(dtypes):
    x, w = factors(5, 64, *dtypes)
    (product,) = products_for_a_gpu(router_logits, x, w)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert_full_precision(router_logits(x, w), x, w)
        assert products_for_a_gpu(router_logits, x, w) == [product]


def test_three_parts_hold_every_bit_of_the_weight():
    _, w = factors(1, 16)
    w[0, :2] = np.finfo(F32).max, -(2.0**-100) / 3
    np.testing.assert_array_equal(as_on_a_gpu(np.eye(16, dtype=BF16), w), w)


@pytest.mark.parametrize(
    "product", [as_on_a_gpu, pytest.param(router_logits, marks=[pytest.mark.gpu, pytest.mark.not_simulated])]
)
@pytest.mark.parametrize("tokens", [32, 1024])
def test_infinities_stay_infinite(product, tokens):
    x, w = np.ones((tokens, 64), BF16), np.ones((64, 128), F32)
    x[1, 0], w[1, 2], w[2, 3] = np.inf, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(product(x, w), np.float32(x) @ w)


def test_derivatives():
    x, w = factors(5, 16)
    dy = np.random.default_rng(1).standard_normal((5, 128)).astype(F32)
    dx, dw = jax.vjp(router_logits, x, w)[1](dy)
    np.testing.assert_allclose(np.float32(dx), dy @ w.T, rtol=2**-8)
    np.testing.assert_allclose(dw, np.float32(x).T @ dy, atol=1e-5)
    assert_full_precision(jax.jvp(lambda w: router_logits(x, w), (w,), (w,))[1], x, w)


@pytest.mark.parametrize(
    "product", [lambda sharding, *xw: module._logits(sharding, False, *xw), module._with_split_weight]
)
@pytest.mark.parametrize(("spec", "result"), [(P("d"), None), (P(None, "d"), P(None, "d"))])
def test_on_a_mesh(product, spec, result):
    x, w = factors(4, 16)
    mesh = jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        logits = product(result and NamedSharding(mesh, result), jax.device_put(x, P("d")), jax.device_put(w, spec))
    assert_full_precision(logits, x, w)


@pytest.mark.parametrize("tokens", [1, 5, 1024])
def test_both_flax_layers_use_it(tokens):
    x, w = factors(tokens, 64)
    layer = jc.flax.MoE(64, 8, 128, 2, dtype=BF16, rngs=nnx.Rngs(0))
    twin = jc.flax.linen.MoE(64, 8, 128, 2, dtype=BF16)
    (product,) = products_for_a_gpu(router_logits, x, w)
    params = jax.eval_shape(twin.init, jax.random.key(0), x)
    # Without the record, a few tokens take the block's own kernel.
    assert product in products_for_a_gpu(lambda x: layer(x, return_aux=True), x)
    assert product in products_for_a_gpu(lambda params, x: twin.apply(params, x, return_aux=True), params, x)
    assert tokens < 1024 or product in products_for_a_gpu(lambda x: layer(x), x)
