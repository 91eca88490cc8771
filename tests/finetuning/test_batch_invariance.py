"""Under `batch_invariant`, a row has the same bits in any batch. Only a card has the tensor cores' real rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from quantized_problems import random_weight

import jax_cutlass as jc
from jax_cutlass._core.extension import cuda_devices
from jax_cutlass._cuda.plans import invariant, streamer, wgmma_streamer
from jax_cutlass._cuda.plans.choose import choose_invariant_plan
from jax_cutlass._cuda.plans.gpu import H100, Gpu, forced_family
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._formats.recipes import W4A16, W8A8, W8A16, W16A16

ON_EACH_PATH = pytest.mark.parametrize("path", ["xla", pytest.param("cutlass", marks=pytest.mark.gpu)])
FORMATS = ["bf16", "train", "fp8", "fp8 channel", "int4", "int4 g32 zeros scales32", "mxfp4", "nvfp4"]
FORMATS += ["int4 a8", "mxfp4 a8"]


def normal(rng, *shape, dtype=jnp.bfloat16, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def weight(rng, features, *shape, dtype=jnp.bfloat16):
    floats = normal(rng, *shape, dtype=dtype, scale=shape[-2] ** -0.5)
    return floats if features.split()[0] in ("bf16", "f16", "f32", "train") else random_weight(rng, floats, features)[0]


def batches(path):
    """Returns each batch's size, with the family that it is forced to. A card is quick enough for natural sizes."""
    if path == "xla":
        return [(1, None), (5, None), (70, None)]
    if cuda_devices():
        return [(1, None), (7, None), (40, None), (150, None), (2100, None), (9, "large")]
    return [(1, None), (20, None), (70, "large")]


def assert_invariant(rng, path, function, rows, *others):
    """Calls `function(rows, *others)` on batches that are drawn from the leading axis of `rows`, and on them all."""

    def run(chosen, family):
        with forced_family(family), jc.batch_invariant():
            result = np.asarray(jax.jit(function)(jax.tree.map(lambda array: array[chosen], rows), *others))
        return result.view(f"u{result.itemsize}")

    *smaller, (count, family) = sorted(batches(path))
    whole = run(np.arange(count), family)
    assert len(np.unique(whole)) > 100
    for size, family in smaller:
        chosen = rng.permutation(count)[:size]
        np.testing.assert_array_equal(run(chosen, family), whole[chosen], err_msg=f"{size} rows, {family=}")


def most_rows(path):
    return max(batches(path))[0]


@ON_EACH_PATH
@pytest.mark.parametrize(
    "features",
    [*FORMATS, "bf16 odd", "f16 transposed", "mxfp4 f16", "int4 order", "int4 g0", "fp8 channel token"]
    + [f"{features} terms" for features in ("bf16", "fp8", "fp8 channel", "nvfp4")],
)
def test_matmul(path, features):
    rng, words, m = np.random.default_rng(0), features.split(), most_rows(path)
    k, n = (4096, 512) if cuda_devices() else (1024, 64)
    k, n = (k - 3, n - 5) if "odd" in words else (k, n)
    dtype = jnp.float16 if "f16" in words else jnp.bfloat16
    w, rows = weight(rng, features, k, n, dtype=dtype), {"x": normal(rng, m, k, dtype=dtype)}
    # A float32 result shows every bit of the sums. FP8's fastest loop gives only 16-bit ones.
    is_fp8 = words[0] in ("fp8", "train") and "terms" not in words
    options = {"out_dtype": None if is_fp8 else jnp.float32, "quantize": "fp8" if {"train", "a8"} & {*words} else None}
    if "transposed" in words:
        w, options["transpose_w"] = w.T, True
    if "terms" in words:
        rows["c"] = normal(rng, m, n)
        options |= {"bias": normal(rng, n), "alpha": 0.3, "beta": 0.7}

    def product(rows, w):
        if "token" in words:
            rows = {"x": jc.quantize_fp8(rows["x"], block=(1, None), contract_axis=-1)}
        return jc.matmul(w=w, **rows, **options, implementation=path)

    assert_invariant(rng, path, product, rows, w)


@ON_EACH_PATH
@pytest.mark.parametrize("features", ["bf16", "fp8", "int4"])
def test_grouped_matmul(path, features):
    rng, m, groups = np.random.default_rng(1), most_rows(path), 3
    rows = normal(rng, m, 512), rng.integers(groups, size=m), normal(rng, m, dtype=np.float32)

    def product(rows, w):
        x, ids, scales = rows
        order, _, sizes = jc.route(ids[:, None], groups, implementation=path)
        options = {"gather": order, "row_scale": scales[order], "out_dtype": jnp.float32, "implementation": path}
        return jc.grouped_matmul(x, w, sizes, **options)[jnp.argsort(order)]

    assert_invariant(rng, path, product, rows, weight(rng, features, groups, 512, 64))


def layer_problem(rng, features, tokens, h, i, experts=4, top_k=3):
    dtype = {"f16": jnp.float16, "f32": jnp.float32}.get(features, jnp.bfloat16)
    ids, gates = rng.integers(-1, experts, (tokens, top_k)), rng.random((tokens, top_k), np.float32)
    weights = [weight(rng, features, experts, *sides, dtype=dtype) for sides in ((h, 2 * i), (i, h))]
    return (normal(rng, tokens, h, dtype=dtype), ids, gates), weights


@ON_EACH_PATH
@pytest.mark.parametrize("features", [*FORMATS, "f16", "int4 order"])
def test_moe_and_the_forward_pass_of_its_gradient(path, features):
    rng = np.random.default_rng(2)
    sides = (2048, 256, 8) if cuda_devices() else (256, 128, 4)
    rows, weights = layer_problem(rng, features, most_rows(path), *sides)

    def layer(rows, weights):
        x, ids, gates = rows
        options = {"quantize": "fp8" if features == "train" or "a8" in features else None, "implementation": path}
        function = functools.partial(jc.moe, w_in=weights[0], w_out=weights[1], expert_ids=ids, gates=gates, **options)
        return jax.vjp(function, x)[0] if len(x) == most_rows(path) else function(x)

    assert_invariant(rng, path, layer, rows, weights)


def test_float32_layer():
    rng = np.random.default_rng(3)
    rows, weights = layer_problem(rng, "f32", 70, 200, 72)
    assert_invariant(rng, "xla", lambda rows, w: jc.moe(rows[0], *w, *rows[1:]), rows, weights)


@pytest.mark.parametrize("exchange", ["all_gather", "all_to_all", None])
def test_sharded_layer(exchange):
    """With so little capacity, a token's slots go in rounds that depend on its neighbours."""
    rng = np.random.default_rng(4)
    rows, (w_in, w_out) = layer_problem(rng, "f32", 48, 32, 16, experts=8)

    def layer(rows, w_in, w_out):
        return jc.moe(rows[0], w_in, w_out, *rows[1:], exchange=exchange, capacity_factor=0.4)

    def run(chosen):
        tokens = jax.device_put([array[chosen] for array in rows], P("e"))
        pair = jax.device_put(tuple(np.split(w_in, 2, -1)), P("e", None, "i"))
        return np.asarray(jax.jit(layer)(tokens, pair, jax.device_put(w_out, P("e", "i"))))

    with jax.set_mesh(jax.make_mesh((4, 2), ("e", "i"), devices=jax.devices("cpu"))), jc.batch_invariant():
        whole, chosen = run(np.arange(48)), rng.permutation(48)[:4]
        np.testing.assert_array_equal(run(chosen), whole[chosen])
    np.testing.assert_allclose(whole, layer(rows, w_in, w_out), atol=1e-5)


@pytest.mark.parametrize("out", [P(), P("k")])
def test_sums_between_devices_leave_no_order_to_the_collectives(out):
    rng = np.random.default_rng(5)
    x, w = normal(rng, 8, 64, dtype=np.float32), normal(rng, 64, 5, dtype=np.float32)
    with jax.set_mesh(jax.make_mesh((4,), ("k",), devices=jax.devices("cpu")[:4])), jc.batch_invariant():
        operands = jax.device_put((x, w), (P(None, "k"), P("k")))
        product = jax.jit(functools.partial(jc.matmul, out_sharding=out))
        assert "all_to_all" in product.lower(*operands).as_text()
        np.testing.assert_allclose(product(*operands), x @ w, atol=1e-5)
        dw = jax.grad(lambda x, w: product(x, w).sum(), 1)(*operands)
    np.testing.assert_allclose(dw, x.T @ np.ones((8, 5)), atol=1e-5)


def test_the_setting_is_read_while_tracing_and_keys_the_cache():
    rng = np.random.default_rng(6)
    rows, weights = layer_problem(rng, "bf16", 2, 64, 32)
    layer = jax.jit(lambda rows, w: jc.moe(rows[0], *w, *rows[1:]))

    def lowered(traced):
        return traced.lower(lowering_platforms=("cpu",)).as_text()

    before = lowered(layer.trace(rows, weights))
    with jc.batch_invariant():
        traced = layer.trace(rows, weights)
        inside = lowered(traced)
    assert lowered(traced) == inside != before == lowered(layer.trace(rows, weights))


@pytest.mark.parametrize("capability", ["9.0", "8.9", "8.0"])
def test_no_plan_shares_k_or_changes_its_recipe(capability):
    gpu = Gpu.of(H100.multiprocessors, capability)
    for recipes in [(W16A16,), (W8A8, W8A16), (W4A16,)]:
        for m, groups in [(m, groups) for m in (1, 8, 33, 200, 5000) for groups in (1, 64, 2000)]:
            sizes = Sizes(m, 7168, 512, groups, groups if groups > 1 else None)
            plan = choose_invariant_plan([sizes.under(recipe) for recipe in recipes], invariant.Terms(), gpu)
            assert (plan.recipe, plan.splits) == (recipes[0], 1)
            if isinstance(plan, streamer.StreamerPlan):
                assert (plan.split, plan.stream_blocks, getattr(plan.variant, "depth_warps", 1)) == (1, 0, 1)
                assert hasattr(plan.variant, "loaders") == wgmma_streamer.takes(sizes.under(plan.recipe), gpu)
