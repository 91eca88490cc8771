"""What `quantize="fp8"` promises beyond FP8's arithmetic: master weights, and one rounding at every batch size."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from moe_oracle import assert_same_bits, make_problem, with_gradients
from product_lowering import bf16, custom_calls, int32, operations_of
from quantized_problems import exact_in_fp8

import jax_cutlass as jc


def row_errors(got, want):
    return np.linalg.norm(np.float64(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)


def rounded(a, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        return np.float64(jax.jit(lambda a: jc.quantize_fp8(a, implementation="xla", **options).dequantize())(a))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_master_weight_is_rounded_once_and_gets_a_float32_gradient(implementation, dtype):
    rng = np.random.default_rng(0)
    x, dy = (exact_in_fp8(rng, np.ones(shape, dtype)) for shape in [(40, 144), (40, 72)])
    # Just above a tie between two FP8 numbers: a 16-bit copy would land on it, and round down.
    w = np.float32(rng.choice([-1, 1], (1, 144, 72)) * 17.001 / 256)
    w[:, ::128, 0] = 448 / 256

    @jax.jit
    def step(x, w):
        options = {"group_sizes": np.int32([40]), "quantize": "fp8", "implementation": implementation}
        y, pull = jax.vjp(functools.partial(jc.grouped_matmul, **options), x, w)
        return y, *pull(dy)

    y, dx, dw = step(x, w)
    assert (y.dtype, dx.dtype, dw.dtype) == (dtype, dtype, jnp.float32)
    assert row_errors(y, np.float64(x) @ rounded(w[0])).max() < 4e-3
    assert row_errors(dx, np.float64(dy) @ rounded(w[0]).T).max() < 4e-3
    assert row_errors(dw[0], np.float64(x).T @ np.float64(dy)).max() < 1e-5


def test_the_layer_takes_master_weights(implementation):
    problem = make_problem(tokens=(20,), h=144, i=128, pair=True)
    step = jax.jit(with_gradients(problem.layer(quantize="fp8", implementation=implementation)))
    masters = {name: jax.tree.map(np.float32, problem.inputs[name]) for name in ("w_in", "w_out")}
    y, gradients = step(problem.inputs | masters, problem.expert_ids, problem.dy)
    assert {leaf.dtype for name in masters for leaf in jax.tree.leaves(gradients[name])} == {jnp.dtype(jnp.float32)}
    narrowed = jax.tree.map(lambda gradient, like: gradient.astype(like.dtype), gradients, problem.inputs)
    assert_same_bits((y, narrowed), step(*problem.arguments))


def test_only_a_weight_may_be_wider_and_only_as_float32():
    with pytest.raises(TypeError, match="share a dtype"):
        jax.eval_shape(jc.matmul, jax.ShapeDtypeStruct((4, 8), jnp.float32), bf16(8, 8))
    with pytest.raises(TypeError, match="share a dtype"):
        jc.matmul(jnp.ones((4, 8), jnp.bfloat16), jnp.ones((8, 8), jnp.float16), quantize="fp8")


@pytest.mark.parametrize("kind", ["Linear", "MoE"])
def test_a_flax_layer_makes_no_16_bit_copy(kind, standard_promotion):
    sizes = (256, 384) if kind == "Linear" else (256, 384, 4, 2)
    make = functools.partial(getattr(jc.flax, kind), *sizes, dtype=jnp.bfloat16, use_bias=True, quantize="fp8")
    graph, state = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
    step = jax.grad(lambda state, x: jnp.square(nnx.merge(graph, state)(x)).astype(jnp.float32).sum())
    text = jax.jit(step).trace(state, bf16(512, 256)).lower(lowering_platforms=("cuda",)).as_text()
    assert "256x384xf32" in text and not re.search("(256x384|384x256)xbf16", text)


@pytest.mark.parametrize("frozen", [False, True])
def test_one_row_is_rounded_as_many_are(implementation, frozen):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(jnp.bfloat16) for shape in [(1, 256), (256, 64)])

    @jax.jit
    def product(x, w):
        w = jc.quantize_fp8(w, implementation="xla") if frozen else w
        return jc.matmul(x, w, quantize="fp8", out_dtype=jnp.float32, implementation=implementation)

    assert row_errors(product(x, w), rounded(x, block=(1, 128)) @ rounded(w)).max() < 2e-3


@pytest.mark.parametrize("activation", ["swiglu", lambda pre: pre[:, :128]], ids=["fused", "function"])
def test_a_sampler_rounds_both_products_rows(activation):
    w_in, w_out = (jax.eval_shape(jc.quantize_fp8, bf16(8, *shape)) for shape in ((256, 256), (128, 256)))
    layer = functools.partial(jc.moe, activation=activation, quantize="fp8")
    calls = custom_calls(layer, bf16(1, 256), w_in, w_out, int32(1, 2), bf16(1, 2))
    products = sum(operations_of(call).count("streamed_product") for call in calls)
    assert products == 2 == sum(call.count('x_format = "fp8"') for call in calls)


@pytest.mark.parametrize("transpose_w", [False, True])
def test_no_channel_vanishes_from_a_weight_s_gradient(implementation, transpose_w):
    rng = np.random.default_rng(0)
    scales = np.exp(-14 * (np.arange(128) % 2))
    x, dy = ((rng.standard_normal((256, 128)) * scales[None]).astype(jnp.bfloat16) for _ in range(2))
    product = functools.partial(jc.matmul, x, transpose_w=transpose_w, quantize="fp8", implementation=implementation)
    (dw,) = jax.jit(lambda w: jax.vjp(product, w)[1](dy))(np.ones((128, 128), np.float32))
    want, units = np.float64(x).T @ np.float64(dy), np.outer(scales, scales)
    assert row_errors(np.float64(dw.T if transpose_w else dw) / units, want / units).max() < 1e-3
