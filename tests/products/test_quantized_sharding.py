"""Quantized arrays on several CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close, make_problem
from product_oracle import assert_close
from quantized_problems import QuantizedProblem, random_weight

import jax_cutlass as jc


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])):
        yield mesh


def draw(function, *args):
    """The helpers build arrays on one device."""
    with jax.set_mesh(None):
        return function(*args)


def place(array, spec):
    return jax.device_put(array, array.partition_spec(spec) if hasattr(array, "partition_spec") else spec)


@pytest.mark.parametrize(
    "features",
    [
        "fp8",
        "fp8 x8 transposed",
        "fp8 channel x8 token",
        "int4 g64 zeros",
        "int4 g0",
        "nvfp4 apart",
        "compressed",
        "train",
    ],
)
@pytest.mark.parametrize("split", ["g", "k", "n"])
def test_products_on_an_explicit_mesh(mesh, features, split):
    problem = QuantizedProblem(24, 256, 256, 4, f"{features} bias")
    arguments, numbers, dy = draw(problem.draw_quantized, "ragged")
    k, n = ("model" if split == axis else None for axis in "kn")
    w_spec = P("model" if split == "g" else None, *((n, k) if problem.has("transposed") else (k, n)))
    arguments |= {"x": place(arguments["x"], P("data", k)), "w": place(arguments["w"], w_spec)}
    got = problem.differentiated(out_sharding=P("data", n))(arguments, place(dy, P("data", n)))
    problem.assert_right(got, numbers, dy)


@pytest.mark.parametrize(
    "quantize",
    [
        jc.quantize_fp8,
        functools.partial(jc.quantize_fp8, block=(1, None)),
        jc.quantize_int4,
        functools.partial(jc.quantize_fp4, format="nvfp4"),
    ],
    ids=["fp8", "channel", "int4", "nvfp4"],
)
def test_a_sharded_layer_matches_a_whole_one(mesh, quantize):
    problem = make_problem(h=128, i=256, pair=True)
    specs = {"w_in": P("data", None, "model"), "w_out": P("data", "model"), "x": P("data"), "gates": P("data")}

    @jax.jit
    def layer(inputs, ids):
        return problem.layer()(inputs | jax.tree.map(quantize, {name: inputs[name] for name in ("w_in", "w_out")}), ids)

    y = layer(jax.device_put(problem.inputs, specs), place(problem.expert_ids, P("data")))
    assert_all_close(y, np.asarray(draw(layer, problem.inputs, problem.expert_ids)), jnp.bfloat16)


@pytest.mark.parametrize("features", ["fp8", "fp8 channel", "int4 order", "mxfp4", "nvfp4"])
def test_shapes_are_local_inside_shard_map(mesh, features):
    w, numbers = draw(random_weight, np.random.default_rng(0), np.ones((200, 256)), features)

    def local(w):
        assert w.shape == (200, 128)
        return w.dequantize()

    spec = P(None, "model")
    whole = jax.jit(jax.shard_map(local, in_specs=(w.partition_spec(spec),), out_specs=spec))(place(w, spec))
    assert_close(whole, numbers, tolerance=1e-7 * abs(numbers))


@pytest.mark.parametrize(
    ("features", "shape", "spec", "message"),
    [
        ("fp8", (128, 384), P(None, "model"), "inside a block of 128"),
        ("int4", (384, 16), P("model"), "inside a block of 128"),
        ("mxfp4", (96, 16), P("model"), "inside a block of 32"),
        ("int4 order", (256, 16), P("model"), "with g_idx"),
    ],
)
def test_a_cut_that_cannot_work_says_why(mesh, features, shape, spec, message):
    w, _ = draw(random_weight, np.random.default_rng(0), np.ones(shape), features)
    for target in (spec, NamedSharding(mesh, spec)):
        with pytest.raises(ValueError, match=message):
            w.partition_spec(target)


def test_a_cut_block_is_caught_where_the_shapes_would_match(mesh):
    w, _ = draw(random_weight, np.random.default_rng(0), np.ones((128, 448)), "fp8")
    product = jax.shard_map(lambda w: jc.matmul(jnp.ones((1, 128), jnp.bfloat16), w), out_specs=P(None, "model"))
    with pytest.raises(ValueError, match="cut inside a block of 128"):
        product(jax.device_put(w, P("model")))
