"""`requantize` rounds to the nearest codes on an array's own scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from quantized_problems import random_weight

import jax_cutlass as jc

FORMATS = [
    *("fp8", "fp8 channel", "int4", "int4 g32 zeros scales32", "int4 g0 scales16", "int4 g64 order zeros"),
    *("mxfp4", "nvfp4", "nvfp4 apart"),
]


def with_every_code(q):
    """Returns the float64 weights that each code would stand for in each place, along a new first axis."""
    values, *others = q.to_parts()
    if isinstance(q, jc.Fp8Array):
        finite = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float64)
        ones = jc.Fp8Array.from_parts(np.ones_like(values), *others, block=q.block)
        return finite[np.isfinite(finite), None, None, None] * np.float64(ones.dequantize())[None]
    options = {"group_size": q.group_size, "g_idx": q.g_idx} if isinstance(q, jc.Int4Array) else {}
    arrays = [type(q).from_parts(np.full_like(values, code), *others, **options) for code in range(16)]
    return np.float64([array.dequantize() for array in arrays])


@pytest.mark.parametrize("shape", [(2, 256, 32), (1, 150, 21)])
@pytest.mark.parametrize("features", FORMATS)
def test_rounds_to_the_nearest_code(features, shape):
    rng = np.random.default_rng(0)
    q, numbers = random_weight(rng, np.zeros(shape, np.float32), features)
    for again in (q.requantize(q.dequantize()), q.mT.requantize(q.mT.dequantize(jnp.bfloat16)).mT):
        assert jax.tree.structure(again) == jax.tree.structure(q)
        np.testing.assert_array_equal(again.dequantize(), q.dequantize())
    if isinstance(q, jc.Int4Array):
        np.testing.assert_array_equal(again.packed_v1, q.packed_v1)

    w = np.float32(3 * numbers.std() * rng.standard_normal(shape))  # Many lie beyond the last code.
    least = np.abs(with_every_code(q) - w[None]).min(0)
    np.testing.assert_allclose(np.abs(np.float64(q.requantize(w).dequantize()) - w), least, atol=1e-6 * w.max())


@pytest.mark.parametrize("quantize", [jc.quantize_fp8, jc.quantize_int4, jc.quantize_fp4])
def test_zeros_infinities_and_nan(quantize):
    w = np.ones((256, 16), np.float32)
    w[:128] = 0
    q = quantize(w)
    w[128:131, 0] = np.inf, -np.inf, np.nan
    got = np.asarray(q.requantize(w).dequantize())
    assert not got[:128].any() and (got[131:] == 1).all()
    assert 1 <= got[128, 0] <= 1.5 and -1.5 <= got[129, 0] <= -0.8
    assert np.isnan(got[130, 0]) if quantize is jc.quantize_fp8 else got[130, 0] == 0


@pytest.mark.parametrize("features", ["fp8", "int4 zeros", "nvfp4 apart"])
def test_under_vmap_and_on_a_mesh(features):
    rng = np.random.default_rng(1)
    q, numbers = random_weight(rng, np.zeros((2, 256, 256), np.float32), features)
    w = np.float32(numbers[::-1])
    expected = q.requantize(w).dequantize()
    np.testing.assert_array_equal(jax.vmap(lambda q, w: q.requantize(w))(q, w).dequantize(), expected)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("e", "k", "n"), devices=jax.devices("cpu"))):
        placed = jax.device_put(q, q.partition_spec(P("e", "k", "n")))
        got = jax.jit(lambda q, w: q.requantize(w))(placed, jax.device_put(w, P("e", "k", "n")))
        assert list(map(jax.typeof, jax.tree.leaves(got))) == list(map(jax.typeof, jax.tree.leaves(placed)))
        np.testing.assert_array_equal(got.dequantize(), expected)


def test_wrong_arguments_and_a_lost_gradient():
    w = np.ones((64, 16), np.float32)
    q = jc.quantize_int4(w)
    with pytest.raises(ValueError, match=r"\(64, 16\)"):
        q.requantize(w.T)
    with pytest.raises(TypeError, match="float"):
        q.requantize(w.astype(np.int32))
    with pytest.warns(UserWarning, match="gradient through requantize is 0"):
        jax.grad(lambda w: q.requantize(w).dequantize().sum())(w)


def test_quantization_aware_training_beats_rounding():
    """This is the recipe of docs/finetuning.md. Correlated inputs let some weights make up for others' errors."""
    rng = np.random.default_rng(2)
    x = np.float32(rng.standard_normal((256, 8)) @ rng.standard_normal((8, 64)))
    start = np.float32(rng.standard_normal((64, 16)))
    q = jc.quantize_int4(start, group_size=32)

    def loss(w):
        return jnp.mean((jc.matmul(x, w) - x @ start) ** 2)

    @jax.jit
    def step(w, rate):
        return w - rate * jax.grad(loss)(q.requantize(w).dequantize())

    w = start
    for rate in np.geomspace(3e-2, 1e-4, 300, dtype=np.float32):
        w = step(w, rate)
    assert loss(q.requantize(w)) < 0.7 * loss(q)
