"""Quantized weights that are split inside their blocks keep every value, and serve as the whole ones do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close, make_problem, oracle, with_gradients

import jax_cutlass as jc

QUANTIZERS = {
    "fp8": jc.quantize_fp8,
    "int4": functools.partial(jc.quantize_int4, symmetric=False),
    "nvfp4": functools.partial(jc.quantize_fp4, format="nvfp4"),
}


def on(shards, *spec):
    return NamedSharding(jax.make_mesh((shards,), ("t",), devices=jax.devices("cpu")[:shards]), P(*spec))


def quantized(format, *shape):
    """Neighbouring blocks have scales far apart, so that a value under another's scale shows."""
    rng = np.random.default_rng(sum(shape))
    sizes = [3.0 ** (np.arange(length) // 128 % 3 - 1) for length in shape[-2:]]
    w = rng.standard_normal(shape) * np.outer(*sizes) * shape[-2] ** -0.5
    return jax.jit(QUANTIZERS[format])(w.astype(jnp.bfloat16))


def floats(w):
    return np.asarray(w.dequantize(), np.float64)


@pytest.mark.parametrize(
    ("format", "axis", "width", "growth"),
    [
        ("fp8", 1, 192, 1),
        ("fp8", 2, 192, 1),
        ("fp8", 1, 32, 1),
        ("fp8", 2, 96, 160 / 96),
        ("fp8", 1, 160, 288 / 160),
        ("int4", 1, 96, 1.25),
        ("nvfp4", 1, 48, 64 / 48),
    ],
)
def test_no_value_changes(format, axis, width, growth):
    w = quantized(format, 2, *(4 * width if each == axis else 144 for each in (1, 2)))
    split = jc.shard(w, on(4, *[None] * axis, "t"))
    assert isinstance(split, type(w)) and split.shape == w.shape and split.nbytes <= 1.01 * growth * w.nbytes
    assert jax.typeof(split.dequantize()).sharding.spec[axis] == "t"
    np.testing.assert_array_equal(floats(split), floats(w))


@pytest.mark.parametrize(("format", "k"), [("fp8", 384), ("nvfp4", 192)])
def test_it_has_the_members_of_the_whole_array(format, k):
    serialization = pytest.importorskip("flax.serialization")
    w = quantized(format, 2, k, 32)
    split, want = jc.shard(w, on(4, None, "t")), floats(w)
    exported = jax.export.export(jax.jit(lambda w: w.dequantize()))(split)
    with jax.set_mesh(on(4).mesh):
        np.testing.assert_array_equal(jax.export.deserialize(exported.serialize()).call(split), want)
    for got, expected in [
        (split.mT[1], want[1].T),
        (jc.stack([split, split]), np.stack([want, want])),
        (jc.concatenate([split, split], 1), np.concatenate([want, want], 1)),
        (split.requantize(-np.float32(want)), -want),
        (jc.shard(split, on(4, None, None, None)), want),
        (serialization.from_bytes(split, serialization.to_bytes(split)), want),
    ]:
        np.testing.assert_array_equal(floats(got), expected)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(np.float32(a), np.float32(b)), split.to_parts(), w.to_parts()
    )
    with pytest.raises(ValueError, match=r"use jc\.shard"):
        split.partition_spec(on(8, None, "t"))


def test_a_cut_that_no_finer_block_allows_is_refused():
    with pytest.raises(ValueError, match="every 32"):
        jc.shard(quantized("fp8", 192, 128), on(4, "t"))


@pytest.mark.parametrize(
    ("format", "k", "spec"), [("fp8", 384, ("t",)), ("fp8", 384, (None, "t")), ("nvfp4", 192, ("t",))]
)
@pytest.mark.parametrize("shards", [2, 4])
def test_products(format, k, spec, shards):
    w, rng = quantized(format, k, k), np.random.default_rng(0)
    x, dy, c = rng.standard_normal((3, 8, k)).astype(jnp.bfloat16)
    split = jax.device_get(jc.shard(w, on(4, *spec)))  # With two shards, each device holds two segments.
    split = jax.device_put(split, split.partition_spec(on(shards, *spec)))

    def step(x, w):
        y, pull = jax.vjp(lambda x: jc.matmul(x, w, bias=c[0], c=c), x)
        return y, pull(jax.device_put(dy, jax.typeof(y).sharding))[0]

    with jax.set_mesh(on(shards).mesh):
        got = jax.jit(step)(jax.device_put(x, P(None, spec[0])), split)
    want = np.float64(x) @ floats(w) + np.float64(c[0]) + np.float64(c), np.float64(dy) @ floats(w).T
    assert_all_close(got, want, jnp.bfloat16, epsilons=12 if format == "fp8" else 3)


def layer_problem(formats, i):
    problem = make_problem((8,), 128, i, 2, 2, pair=True, bias=True)
    gate, up, down = map(quantized, formats, (2, 2, 2), (128, 128, i), (i, i, 128))
    problem.inputs |= {"w_in": (floats(gate), floats(up)), "w_out": floats(down)}
    return problem, (gate, up), down


def assert_layer_is_right(problem, layer, w_in, w_out, epsilons):
    inputs = {name: value for name, value in problem.inputs.items() if not name.startswith("w_")}
    step = jax.jit(lambda weights, *rest: with_gradients(lambda a, ids: layer(a | weights, ids))(*rest))
    y, gradients = step({"w_in": w_in, "w_out": w_out}, inputs, problem.expert_ids, problem.dy)
    want_y, want = oracle(problem)
    assert_all_close((y, gradients), (want_y, {name: want[name] for name in inputs}), jnp.bfloat16, epsilons=epsilons)


@pytest.mark.parametrize(
    ("formats", "i"),
    [(["fp8"] * 3, 768), (["fp8"] * 3, 384), (["int4"] * 3, 768), (["nvfp4"] * 3, 192), (["int4", "int4", "fp8"], 384)],
    ids=str,
)
def test_tensor_parallel_experts(formats, i):
    problem, w_in, w_out = layer_problem(formats, i)
    w_in, w_out = jc.shard(w_in, on(4, None, None, "t")), jc.shard(w_out, on(4, None, "t"))
    assert_layer_is_right(problem, problem.layer(), w_in, w_out, 16 if "fp8" in formats else 4)
    if formats == ["fp8"] * 3:  # The kernels get the shards as they are stored.
        rows = jc.explain(problem.layer(), problem.inputs | {"w_in": w_in, "w_out": w_out}, problem.expert_ids)
        assert f"float8_e4m3fn[2,128,{192 if i == 768 else 160}]" in rows[2].shapes


@pytest.mark.gpu
@pytest.mark.simulated
def test_the_kernels_take_a_share_that_starts_inside_a_block():
    problem, w_in, w_out = layer_problem(["fp8"] * 3, 384)
    split = jax.device_get((jc.shard(w_in, on(2, None, None, "t")), jc.shard(w_out, on(2, None, "t"))))
    second = jax.tree.map(lambda leaf: leaf[:, 1:], split)
    problem.inputs |= {
        "w_in": tuple(w[..., 192:] for w in problem.inputs["w_in"]),
        "w_out": problem.inputs["w_out"][:, 192:],
    }
    problem.inputs["bias_in"] = tuple(bias[:, 192:] for bias in problem.inputs["bias_in"])
    assert_layer_is_right(problem, problem.layer(implementation="cutlass"), *second, 16)
