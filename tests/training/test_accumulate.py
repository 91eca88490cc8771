"""`accumulate_gradients` on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accumulation import BF16, F32, assert_close, by_hand, check, energy, normal
from flax import nnx
from jax import lax

import jax_cutlass as jc

K, N = 32, 48
X, STACK = normal(0, 3, 20, K, dtype=BF16), normal(1, 3, K, N)


def there_and_back(x, w, **options):
    return jc.matmul(jc.matmul(x, w, **options), lax.stop_gradient(w), transpose_w=True, **options)


def scanned(layer, x, w, **options):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w, **options)[0]


def looped(layer, x, weights):
    return functools.reduce(layer, weights, x)


USES = {
    "scan": lambda layer, x, w: scanned(layer, x, w),
    "reversed scan, unrolled": lambda layer, x, w: scanned(layer, x, w, reverse=True, unroll=2),
    "checkpoint": lambda layer, x, w: scanned(jax.checkpoint(layer), x, w),
    "nested scans": lambda layer, x, w: scanned(functools.partial(scanned, jax.checkpoint(layer)), x, w[:, None]),
    "iteration": lambda layer, x, w: looped(jax.checkpoint(layer), x, w),
    "indices": lambda layer, x, w: looped(jax.jit(layer), x, [w[2], w[0], w[-1]]),
    "a slice": lambda layer, x, w: scanned(layer, x, w[1:]),
    "a traced index": lambda layer, x, w: layer(x, w[jnp.argmax(x[0, :3]) - 3]),
    "indexed in a loop": lambda layer, x, w: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "shared by a scan": lambda layer, x, w: scanned(lambda x, _: layer(x, w[1]), x, None, length=2),
    "two scans": lambda layer, x, w: scanned(layer, scanned(layer, x, w), w),
    "astype": lambda layer, x, w: scanned(lambda x, w: layer(x, w.astype(BF16)), x, w),
    "mT": lambda layer, x, w: scanned(layer, jc.matmul(x, lax.stop_gradient(w[0])), w.mT),
    "mT in a scan": lambda layer, x, w: scanned(lambda x, w: layer(x, w.mT), jnp.tile(x, 2)[:, :N], w),
}


@pytest.mark.parametrize(
    ("use", "quantize"), [*((use, "fp8") for use in USES), *((use, None) for use in ("scan", "astype", "mT"))]
)
def test_a_marked_leaf_is_prepared_once_and_summed_in_place(use, quantize):
    layer = functools.partial(there_and_back, quantize=quantize)
    loop = check(
        lambda w, x: energy(USES[use](layer, x, w)), True, STACK, X, tolerance=1e-2 if use == "astype" else 1e-5
    )
    loop.assert_in_place().assert_casts_nothing_like(STACK)


@jax.custom_vjp
def doubled_gradient(w):
    return w


doubled_gradient.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))

UNUSUAL = {
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, lambda: there_and_back(x, w[0]), lambda: there_and_back(x, w[1])),
    "vmap": lambda x, w: jax.vmap(there_and_back, (None, 0))(x, w),
    "an index array": lambda x, w: scanned(there_and_back, x, w[jnp.array([2, 2, 0])]),
    "a stride": lambda x, w: scanned(there_and_back, x, w[::2]),
    "reversed": lambda x, w: scanned(lambda x, ws: looped(there_and_back, x, ws), x, (w, w[::-1])),
    "columns": lambda x, w: jc.matmul(x, w[1, :, 8:], quantize="fp8"),
    "custom_vjp": lambda x, w: scanned(there_and_back, x, doubled_gradient(w)),
    "a carry": lambda x, w: lax.scan(lambda c, _: ((there_and_back(*c), c[1]), None), (x, w[0]), length=2)[0][0],
    "lax's rules": lambda x, w: jc.ragged_dot(x.astype(F32), w, jnp.array([3, 0, 9])),
    "float16": lambda x, w: jc.grouped_matmul(x.astype(jnp.float16), w, jnp.array([3, 0, 9]), row_scale=x[:, 0]),
    "multi_matmul": lambda x, w: jc.multi_matmul([x], [w[0].astype(BF16)])[0],
    "LowRank": lambda x, w: jc.matmul(x, jc.LowRank(w[0], w[1, :, :K], w[2])),
    "never": lambda x, w: x,
    "stop_gradient": lambda x, w: scanned(there_and_back, x, lax.stop_gradient(w)),
}


@pytest.mark.parametrize("use", UNUSUAL)
def test_no_gradient_is_lost(use):
    check(lambda w, x: energy(UNUSUAL[use](x, w)), True, STACK, X)


def moe_problem(h=128, i=64, e=4, tokens=24, layers=2):
    shapes = {"gate": (e, h, i), "up": (e, h, i), "down": (e, i, h), "router": (h, e), "bias": (e, h), "norm": (h,)}
    params = {name: normal(seed, layers, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    return params, {name: name in ("gate", "up", "down") for name in shapes}, normal(9, 2, tokens, h, dtype=BF16)


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_scanned_layers_under_checkpoint(quantize, implementation):
    params, where, x = moe_problem()

    def block(x, p):
        options = {"bias_out": p["bias"], "quantize": quantize, "implementation": implementation}
        router = jc.Router(p["router"], 2)
        return jc.moe_block(x, router, (p["gate"], p["up"]), p["down"], norm=p["norm"], residual=x, **options)

    loop = check(lambda p, x: energy(scanned(jax.checkpoint(block), x, p)), where, params, x)
    loop.assert_in_place().assert_casts_nothing_like(params["gate"])
    assert all(operands.beta is not None for op, operands in loop.ops if op.name == "weight_gradient")


@pytest.mark.parametrize(
    "options",
    [
        {"transpose_w": True, "quantize": "fp8"},
        {"activation": lambda pre: jnp.tanh(pre[:, :64]) * pre[:, 64:]},
        {"dtype": jnp.float16},
        {"frozen": True, "quantize": "fp8"},
        {"tokens": 1024, "quantize": "fp8"},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_layers_options(options):
    options = dict(options)
    dtype, frozen = options.pop("dtype", BF16), options.pop("frozen", False)
    params, where, x = moe_problem(layers=1, tokens=options.pop("tokens", 24))

    def loss(p, x):
        p = jax.tree.map(lambda a: a[0], p)
        gates, ids = jc.Router(p["router"], 2)(x)
        weights = jax.tree.map(lambda w: w.mT if options.get("transpose_w") else w, ((p["gate"], p["up"]), p["down"]))
        y = jc.moe(x, *lax.stop_gradient(weights), ids, lax.stop_gradient(gates), **options) if frozen else x
        return energy(jc.moe(y, *weights, ids, gates, **options))

    check(loss, where, params, x.astype(dtype)).assert_in_place().assert_casts_nothing_like(params["gate"])


def test_against_float64(implementation):
    x, w, dy = normal(0, 3, 40, K, dtype=BF16), STACK, normal(2, 3, 40, N, dtype=BF16)
    sizes = np.array([[10, 0, 30], [0, 0, 25], [40, 0, 0]])

    def loss(w, batch):
        return (jc.grouped_matmul(batch[0], w, batch[2], implementation=implementation) * batch[1]).astype(F32).sum()

    step = jax.jit(jc.accumulate_gradients(loss, True))
    found, expected = step(w, (x, dy, sizes))[1], np.zeros(w.shape)
    for rows, cotangents, own in zip(np.float64(x), np.float64(dy), sizes, strict=True):
        for group, (start, stop) in enumerate(zip(own.cumsum() - own, own.cumsum(), strict=True)):
            expected[group] += rows[start:stop].T @ cotangents[start:stop]
    assert_close(found, expected, 1e-5)
    np.testing.assert_array_equal(step(w, (x, dy, sizes))[1], found)


@pytest.mark.parametrize("use", ["scan", "a slice", "two scans"])
def test_memory_that_was_not_cleared_is_never_read(use, monkeypatch):
    monkeypatch.setattr(lax, "empty", lambda shape, dtype, **_: jnp.full(shape, jnp.nan, dtype))
    params = {"w": STACK, "scale": normal(2, K)}

    def loss(p, x):
        return energy(USES[use](there_and_back, x * p["scale"].astype(BF16)[None], p["w"]))

    check(loss, {"w": True, "scale": False}, params, X)


@pytest.mark.parametrize("count", [0, 1])
def test_few_microbatches_with_aux_and_no_jit(count, monkeypatch):
    monkeypatch.setattr(lax, "empty", lambda shape, dtype, **_: jnp.full(shape, jnp.nan, dtype))

    def loss(w, batch, scale, name):
        y = jc.matmul(batch["x"], w[0])
        return scale * energy(y), {name: y[0]}

    step, w = jc.accumulate_gradients(loss, [True], has_aux=True), [STACK[0].astype(BF16)]
    (values, aux), (gradient,) = step(w, {"x": np.asarray(X[:count])}, 3.0, "row")
    assert (values.shape, aux["row"].shape, gradient.dtype) == ((count,), (count, N), F32)
    expected = by_hand(lambda w, batch: loss(w, batch, 3.0, "row"), w, {"x": X[:1]}, has_aux=True)[1][0]
    assert_close(gradient, count * expected, 1e-2)


def test_it_refuses_a_derivative():
    step = jc.accumulate_gradients(lambda w, x: energy(jc.matmul(x, w[0])), True)
    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(lambda w: step(w, X)[1].sum())(STACK)


@pytest.mark.usefixtures("standard_promotion")
def test_an_nnx_model_with_scanned_layers():
    options = {"dtype": BF16, "quantize": "fp8"}

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.linear = jc.flax.Linear(K, K, rngs=rngs, **options)
            self.moe = jc.flax.MoE(K, N, 4, 2, shared_features=16, use_bias=True, rngs=rngs, **options)

    graph, params = nnx.split(nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2)))

    def loss(params, x):
        layer = nnx.remat(lambda x, block: x + block.moe(block.linear(x)))
        return energy(nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, nnx.merge(graph, params)))

    def kernels(params):
        return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), params)

    check(loss, kernels, params, X).assert_in_place().assert_casts_nothing_like(STACK)


@pytest.mark.usefixtures("standard_promotion")
def test_a_linen_model():
    layer = jc.flax.linen.MoE(K, N, 4, 2, dtype=BF16)
    params = jax.jit(layer.init)(jax.random.key(0), X[0])
    where = {"params": {name: name != "router" for name in params["params"]}}
    check(lambda p, x: energy(layer.apply(p, x)), where, params, X).assert_in_place().assert_casts_nothing_like(STACK)


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda x, w: x.astype(F32) @ w[0], "dot_general"),
        (lambda x, w: jc.matmul(x, 2 * w[0]), "mul"),
        (lambda x, w: jc.matmul(x, w[0], bias=w[1, 0]), "."),
        (lambda x, w: scanned(jax.checkpoint(lambda x, w: x + w.sum().astype(BF16)), x, w), "reduce_sum"),
        (lambda x, w: lax.cond(x[0, 0] > 0, jnp.sin, lambda w: w, w), "sin"),
        (lambda x, w: lax.scan(lambda c, w: (w, jnp.cos(c)), jnp.zeros((K, N)), w)[1], "cos"),
    ],
)
def test_any_other_use_names_the_leaf(use, named):
    step = jc.accumulate_gradients(lambda p, x: energy(use(x, p["layer"]["w"])), True)
    with pytest.raises(TypeError, match=rf"marks params\['layer'\]\['w'\].*passes it to {named}"):
        step({"layer": {"w": STACK}}, X)


@pytest.mark.parametrize(
    ("where", "params", "microbatches", "error", "message"),
    [
        ({"w": 1}, {"w": STACK}, X, TypeError, "tree of Python bools"),
        ({"v": True}, {"w": STACK}, X, ValueError, "structure of params"),
        (True, {"w": STACK, "steps": 3}, X, TypeError, r"params\['steps'\] is int32"),
        (True, {"w": STACK}, (X, X[:2]), ValueError, "share a leading axis"),
        (True, {"w": STACK}, (), ValueError, "share a leading axis"),
        (True, {"w": STACK}, 1.0, ValueError, "share a leading axis"),
    ],
)
def test_bad_arguments(where, params, microbatches, error, message):
    with pytest.raises(error, match=message):
        jc.accumulate_gradients(lambda p, x: energy(jc.matmul(x, p["w"][0])), where)(params, microbatches)
