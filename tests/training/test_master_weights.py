"""Float32 weights beside a 16-bit `x`, and what a recomputed pass leaves out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accumulation import BF16, F32, assert_close, energy, equations, normal
from jax import lax
from jax.interpreters import partial_eval

import jax_cutlass as jc

SIZES, IDS = np.array([25, 0, 15]), np.arange(80).reshape(40, 2) % 3
W = normal(1, 3, 128, 128)
CALLS = {
    "matmul": lambda x, w, **options: jc.matmul(x, w[0], transpose_w=True, **options),
    "grouped_matmul": lambda x, w, **options: jc.grouped_matmul(x, w, SIZES, **options),
    "moe": lambda x, w, **options: jc.moe(x, (w, w.mT), w[::-1], IDS, jnp.ones(IDS.shape), **options),
}


@pytest.mark.parametrize(("call", "dtype"), [*((call, BF16) for call in CALLS), ("moe", jnp.float16)])
def test_a_master_weight_is_rounded_and_its_gradient_is_not(call, dtype, implementation):
    x, dy = (normal(seed, 40, 128, dtype=dtype) for seed in (0, 2))

    @jax.jit
    def step(w):
        y, pull = jax.vjp(lambda x, w: CALLS[call](x, w, implementation=implementation), x, w)
        return CALLS[call](x, w, implementation=implementation), y, *pull(dy)

    (*found, dw), (*expected, rounded_dw) = step(W), step(W.astype(dtype))
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    assert dw.dtype == F32 and np.mean(dw[0] != dw[0].astype(dtype).astype(F32)) > 0.9
    assert_close(dw, rounded_dw, 1e-2)
    if call == "grouped_matmul":
        assert_close(dw[2], np.float64(x[25:]).T @ np.float64(dy[25:]), 1e-5)


@pytest.mark.parametrize("call", CALLS)
def test_forward_mode_and_vmap(call):
    x, dw = normal(0, 40, 128, dtype=BF16), normal(2, 2, *W.shape)

    @jax.jit
    def tangents(w, dw):
        return jax.vmap(lambda dw: jax.jvp(lambda w: CALLS[call](x, w), (w,), (dw,))[1])(dw)

    assert_close(tangents(W, dw), tangents(W.astype(BF16), dw.astype(BF16)), 1e-2)


@pytest.mark.parametrize("tokens", [40, 4096])
def test_checkpoint_writes_nothing_for_a_pass_that_will_not_read_it(tokens):
    def loss(weights, x, ids):
        def layer(x, w):
            return jc.moe(x, *w, ids, jnp.ones(ids.shape), activation="relu", quantize="fp8"), None

        return energy(lax.scan(jax.checkpoint(layer), x, weights)[0])

    arguments = (W[None], W[None]), jnp.zeros((tokens, 128), BF16), jnp.zeros((tokens, 2), jnp.int32)
    jaxpr = partial_eval.dce_jaxpr(jax.make_jaxpr(jax.grad(loss))(*arguments).jaxpr, [True, True])[0]
    ops = [each.params["op"] for each in equations(jaxpr) if "op" in each.params]
    ops = [part for op in ops for part in ((op.first, op.second) if hasattr(op, "second") else (op,))]
    kept = [(op.keep_activation, op.keep_preactivation) for op in ops if op.name == "activated_product"]
    assert kept == [(True, False), (False, True)]
    assert [op.contract_axes for op in ops if op.name == "quantize"] == [(-2,), (-2,), (-2, -1), (-1,)]


@pytest.mark.parametrize("format", [None, "fp8", jc.quantize_int4, jc.quantize_fp4])
@pytest.mark.parametrize("activation", ["swiglu", "relu"])
def test_a_recomputed_preactivation_gives_the_gradient_of_a_kept_one(implementation, format, activation):
    rng = np.random.default_rng(0)
    x, ids = jnp.asarray(rng.normal(size=(70, 128)), BF16), jnp.asarray(rng.integers(0, 2, (70, 2)))
    shapes = (2, 128, 256 if activation == "swiglu" else 128), (2, 128, 128)
    weights = [jnp.asarray(rng.normal(0, 0.1, shape), BF16) for shape in shapes]
    weights, quantize = (list(map(format, weights)), None) if callable(format) else (weights, format)

    def layer(x):
        options = {"activation": activation, "quantize": quantize, "implementation": implementation}
        return jc.moe(x, *weights, ids, jnp.ones(ids.shape), **options)

    kept, recomputed = (jax.jit(lambda x, f=f: jax.vjp(f, x)[1](x)[0])(x) for f in (layer, jax.checkpoint(layer)))
    assert kept.any()
    np.testing.assert_array_equal(recomputed, kept)
