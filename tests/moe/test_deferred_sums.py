"""Gradients of `reduced` weights, and `unreduced` results, are summed over devices once: when the caller asks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close
from moe_shards import make_mesh

import jax_cutlass as jc

RNG = np.random.default_rng(0)
X, W = (RNG.standard_normal(shape, np.float32) for shape in ((3, 16, 8), (4, 8, 8)))
SIZES = np.array([3, 0, 9, 4])


def layer(x, w, **options):
    gates, ids = lax.top_k(x[:, :4], 2)
    return jc.moe(x, w, w, ids, gates, activation="silu", **options)


def float_all_reduces(function, *arguments):
    """How many stand in loops, and how many outside them."""
    inside, outside = function.lower(*arguments).compile().as_text().split("\nENTRY")
    return tuple(len(re.findall(r"= \(?f32\[.* all-reduce(?:-start)?\(", text)) for text in (inside, outside))


@pytest.mark.parametrize(
    ("product", "rows", "experts"),
    [
        (lambda x, w: jc.matmul(x, w[0]), "a", None),
        (lambda x, w: jc.grouped_matmul(x, w, SIZES), "a", None),
        (layer, "a", None),
        (lambda x, w: layer(x, w, exchange="all_to_all"), ("a", "b"), "b"),
    ],
    ids=["matmul", "grouped_matmul", "moe", "expert parallel"],
)
def test_microbatches_share_one_all_reduce(product, rows, experts):
    gradient = jax.grad(lambda w, x: jnp.sum(product(x, w) ** 2))

    @jax.jit
    def accumulate(w, xs):
        w = jax.reshard(w, P(experts, reduced={"a"}))
        zeros = jnp.zeros(w.shape, out_sharding=P(experts, unreduced={"a"}))
        return jax.reshard(lax.scan(lambda total, x: (total + gradient(w, x), None), zeros, xs)[0], P(experts))

    expected = jax.jit(lambda w, xs: lax.map(lambda x: gradient(w, x), xs).sum(0))(W, X)
    with jax.set_mesh(make_mesh()):
        arguments = jax.device_put((W, X), (P(experts), P(None, rows)))
        assert float_all_reduces(accumulate, *arguments) == (0, 1)
        assert_all_close(accumulate(*arguments), expected, np.float32)


def test_each_example_s_gradient_of_a_reduced_weight():
    gradients = jax.vmap(jax.grad(lambda w, x: jnp.sum(jc.grouped_matmul(x, w, SIZES) ** 2)), (None, 0))
    expected = jax.jit(gradients)(W, X)
    with jax.set_mesh(make_mesh()):
        sharded = jax.jit(lambda w, xs: jax.reshard(gradients(jax.reshard(w, P(reduced={"a"})), xs), P()))
        assert_all_close(sharded(W, jax.device_put(X, P(None, "a"))), expected, np.float32)


def test_a_reduced_weight_inside_shard_map():
    def loss(w, x):
        mapped = jax.shard_map(layer, in_specs=(P(("a", "b")), P(reduced={"a"})), out_specs=P(("a", "b")))
        return jnp.sum(mapped(x, jax.reshard(w, P(reduced={"a"}))) ** 2)

    expected = jax.jit(jax.grad(lambda w, x: jnp.sum(layer(x, w) ** 2)))(W, X[0])
    with jax.set_mesh(make_mesh()):
        arguments = jax.device_put((W, X[0]), (P(), P(("a", "b"))))
        assert_all_close(jax.jit(jax.grad(loss))(*arguments), expected, np.float32)


def test_unreduced_results_share_one_all_reduce():
    def total(xs, w, **options):
        first, second, third = (jc.grouped_matmul(x, w, SIZES, bias=W[:, 0], **options) for x in xs)
        return first + second + third

    def sharded(xs, w):
        return jax.reshard(total(xs, w, out_sharding=P(None, "b", unreduced={"a"})), P(None, "b"))

    def with_gradients(function):
        return jax.jit(jax.value_and_grad(lambda *arguments: jnp.sum(function(*arguments) ** 2), (0, 1)))

    expected = with_gradients(total)(X, W)
    with jax.set_mesh(make_mesh()):
        arguments = jax.device_put((X, W), (P(None, None, "a"), P(None, "a", "b")))
        text = jax.jit(sharded).lower(*arguments).compile().as_text()
        assert [len(operands.split(",")) for operands in re.findall(r" all-reduce\(([^)]*)\)", text)] == [1]
        assert_all_close(with_gradients(sharded)(*arguments), expected, np.float32)
