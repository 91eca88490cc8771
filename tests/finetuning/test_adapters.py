"""A `LowRank` gives what its merged weight would, and the gradients that follow from that."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from quantized_problems import random_weight

import jax_cutlass as jc

T, H, I, E, TOP_K = 24, 128, 128, 4, 2  # noqa: E741


def normal(rng, *shape, scale=1.0, dtype=jnp.bfloat16):
    return (rng.standard_normal(shape) * scale).astype(jnp.bfloat16).astype(dtype)


def low_rank(rng, features, *shape, rank=5, count=None, dtype=jnp.bfloat16, masters=False):
    """Returns a weight whose adapter matters as much as its `w`."""
    *leading, k, n = shape
    w = normal(rng, *shape, scale=k**-0.5, dtype=dtype)
    w = w if features == "floats" else random_weight(rng, w, features)[0]
    leading, own = [count] * (count is not None) + leading, np.float32 if masters else dtype
    a, b = (
        normal(rng, *leading, k, rank, scale=k**-0.5, dtype=own),
        normal(rng, *leading, rank, n, scale=0.4, dtype=own),
    )
    return jc.LowRank(w, a, b)


def in_float64(tree):
    def widened(leaf):
        leaf = leaf.dequantize() if hasattr(leaf, "dequantize") else leaf
        return np.float64(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else np.asarray(leaf)

    return jax.tree.map(widened, tree, is_leaf=lambda leaf: hasattr(leaf, "dequantize"))


def assert_same_with_gradients(function, reference, arguments, tolerance):
    """`reference` runs in float64. A quantized weight has no gradient to compare."""

    def with_gradients(function, arguments):
        y, pull = jax.vjp(function, *arguments)
        dy = jnp.asarray(normal(np.random.default_rng(9), *y.shape), y.dtype)
        return y, pull(dy + jnp.zeros_like(y))

    got = jax.jit(functools.partial(with_gradients, function))(arguments)
    wide = in_float64(jax.device_get(arguments))
    with jax.enable_x64(True), jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.device_get(jax.jit(functools.partial(with_gradients, reference))(wide))
    leaves = jax.tree.leaves_with_path(got, is_leaf=lambda leaf: hasattr(leaf, "dequantize"))
    for (path, mine), right in zip(leaves, jax.tree.leaves(wanted), strict=True):
        if not hasattr(mine, "dequantize"):
            errors, sizes = (np.linalg.norm(np.atleast_2d(a), axis=-1) for a in (np.float64(mine) - right, right))
            assert (errors <= tolerance * (sizes + sizes.mean())).all(), (jax.tree_util.keystr(path), errors.max())
    return got


def merged(weight):
    return weight.w + weight.a @ weight.b if isinstance(weight, jc.LowRank) else weight


@pytest.mark.parametrize(
    ("features", "transposed"), [("floats", False), ("floats", True), ("int4", True), ("fp8", False)]
)
def test_matmul(implementation, features, transposed):
    rng = np.random.default_rng(0)
    w = low_rank(rng, features, H, 40, masters=transposed)
    arguments = normal(rng, 2, 3, H), w.mT if transposed else w, normal(rng, 40), normal(rng, 2, 3, 40)

    def product(x, w, bias, c):
        return jc.matmul(
            x, w, bias=bias, alpha=0.5, c=c, beta=2.0, transpose_w=transposed, implementation=implementation
        )

    def reference(x, w, bias, c):
        return 0.5 * (x @ merged(w.mT if transposed else w) + bias[None, None]) + 2 * c

    _, (_, dw, *_) = assert_same_with_gradients(product, reference, arguments, 0.03 if features == "fp8" else 0.01)
    assert dw.a.dtype == w.a.dtype


def test_grouped_matmul_drops_rows_from_both_products(implementation):
    rng = np.random.default_rng(1)
    gather, scatter = np.array([0, 9, 2, 5, 1, 3, 4]), np.array([1, 0, 1, -1, 2, 0, 2])
    x, scales = normal(rng, 6, H), normal(rng, 7, dtype=np.float32)
    x[4:], scales[[1, 3, 6]] = np.nan, np.nan
    live, groups = np.array([0, 2, 4, 5]), np.array([0, 0, 2, 2])

    def product(x, w, scales):
        options = {"gather": gather, "scatter": scatter, "num_rows": 3, "implementation": implementation}
        return jc.grouped_matmul(x, w, np.array([4, 0, 2]), row_scale=scales, **options)

    def reference(x, w, scales):
        rows = jnp.einsum("m,mk,mkn->mn", scales[live], x[gather[live]], merged(w)[groups])
        return jnp.zeros((3, 16)).at[scatter[live]].add(rows)

    assert_same_with_gradients(product, reference, (x, low_rank(rng, "mxfp4", 3, H, 16), scales), 0.01)


def test_the_other_products():
    rng, sizes = np.random.default_rng(2), np.array([2, 0, 3], np.int32)
    x, w = normal(rng, 3, 5, 8, dtype=np.float32), low_rank(rng, "floats", 3, 8, 6, dtype=np.float32)
    one = jax.tree.map(lambda leaf: leaf[0], w)
    ragged = lax.RaggedDotDimensionNumbers((((0,), (2,)), ((), ())), [1], [0])
    for product in [
        lambda f: jc.dot_general(x.transpose(2, 1, 0), f(w.mT), (((0,), (2,)), ((2,), (0,)))),
        lambda f: jc.ragged_dot(x[0], f(w), sizes),
        lambda f: jc.ragged_dot_general(x[0].T, f(w.mT), sizes, ragged),
        lambda f: jc.multi_matmul([x, x[0]], [f(one), one.w])[0],
        lambda f: jax.vmap(jc.matmul)(x, f(w)),
        lambda f: jc.Router(f(one), 2).logits(x),
    ]:
        np.testing.assert_allclose(product(lambda w: w), product(merged), atol=1e-5)


def test_merge_and_export():
    w = low_rank(np.random.default_rng(3), "int4", 2, H, 16, count=3)
    np.testing.assert_allclose(w.merge(), in_float64(w.w)[None] + in_float64(w.a) @ in_float64(w.b), atol=1e-6)
    stored = jax.export.export(jax.jit(jc.LowRank.merge))(w).serialize()
    np.testing.assert_array_equal(jax.export.deserialize(stored).call(w), w.merge())


def layer_problem(words, dtype=jnp.bfloat16):
    rng, count = np.random.default_rng(4), 3 if "ids" in words else None
    features = next((word for word in words if word in ("int4", "fp8", "nvfp4")), "floats")
    make = functools.partial(low_rank, rng, features, E, count=count, dtype=dtype, masters="masters" in words)
    w_in = (make(H, I).w, make(H, I, rank=16)) if "pair" in words else make(H, 2 * I)
    w_out = make(I, H, rank=3).w if "plain_out" in words else make(I, H, rank=3)
    biases = (normal(rng, E, 2 * I, dtype=dtype), normal(rng, E, H, dtype=dtype)) if "biases" in words else (None, None)
    ids, who = rng.integers(-1, E + 1, (T, TOP_K)), rng.integers(-1, 4, T) if count else None
    return (normal(rng, T, H, dtype=dtype), w_in, w_out, rng.random((T, TOP_K), np.float32), *biases), ids, who


def reference_layer(ids, who, x, w_in, w_out, gates, bias_in, bias_out):
    def of_slots(weight):
        if isinstance(weight, tuple):
            return jnp.concatenate(list(map(of_slots, weight)), -1)
        if not isinstance(weight, jc.LowRank) or who is None:
            return merged(weight)[ids.clip(0, E - 1)]
        each = jnp.concatenate([weight.w[None] + weight.a @ weight.b, weight.w[None]])
        return each[np.where((who >= 0) & (who < 3), who, 3)[:, None], ids.clip(0, E - 1)]

    pre = jnp.einsum("th,tjhi->tji", x, of_slots(w_in)) + (0 if bias_in is None else of_slots(bias_in))
    rows = jnp.einsum("tji,tjih->tjh", jax.nn.silu(pre[..., :I]) * pre[..., I:], of_slots(w_out))
    rows += 0 if bias_out is None else of_slots(bias_out)
    return jnp.einsum("tj,tjh->th", jnp.where((ids >= 0) & (ids < E), gates, 0), rows)


def swiglu(pre):
    return jax.nn.silu(pre[:, :I]) * pre[:, I:]


@pytest.mark.parametrize(
    "features",
    [
        *("floats", "ids masters transposed", "int4 pair biases transposed", "fp8 ids plain_out"),
        *("nvfp4 function", "float16 ids biases", "quantize pair"),
    ],
)
def test_moe(implementation, features):
    words = features.split()
    arguments, ids, who = layer_problem(words, jnp.float16 if "float16" in words else jnp.bfloat16)
    options = {"activation": swiglu if "function" in words else "swiglu", "transpose_w": "transposed" in words}
    options |= {"adapter_ids": who, "quantize": "fp8" if "quantize" in words else None}

    def layer(x, w_in, w_out, gates, bias_in, bias_out):
        if "transposed" in words:
            w_in, w_out = tuple(w.mT for w in w_in) if "pair" in words else w_in.mT, w_out.mT
        return jc.moe(
            x, w_in, w_out, ids, gates, bias_in=bias_in, bias_out=bias_out, **options, implementation=implementation
        )

    tolerance = 0.15 if "fp8" in words or "quantize" in words else 0.025
    assert_same_with_gradients(layer, functools.partial(reference_layer, ids, who), arguments, tolerance)


def test_nan_stays_with_its_own_adapter_and_masked_token(implementation):
    (x, w_in, w_out, gates, *_), ids, who = layer_problem(["ids"])
    ids[0], who = -1, np.where(who == 2, 0, who)

    @jax.jit
    def step(x, w_in, w_out, gates):
        layer = functools.partial(jc.moe, adapter_ids=who, implementation=implementation)
        y, pull = jax.vjp(lambda x, w_in, w_out, gates: layer(x, w_in, w_out, ids, gates), x, w_in, w_out, gates)
        return y, pull(y)

    clean = jax.device_get(step(x, w_in, w_out, gates))
    x[0] = gates[0] = w_in.a[2] = w_out.b[2] = np.nan
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(step(x, w_in, w_out, gates)), clean)


@pytest.mark.parametrize(
    ("features", "exchange", "dtype"),
    [
        ("ids pair plain_out", "all_to_all", jnp.float32),
        ("ids pair biases", "all_gather", jnp.float32),
        ("pair", "all_to_all", jnp.float16),
        ("int4 pair", "all_gather", jnp.bfloat16),
        ("fp8 ids pair", "all_gather", jnp.float32),
    ],
)
def test_moe_with_expert_and_tensor_parallelism(features, exchange, dtype):
    (x, w_in, w_out, *others), ids, who = layer_problem(features.split(), dtype)

    def placed(w, spec):
        if isinstance(w, jc.LowRank):  # The adapters may lie anywhere.
            return jc.LowRank(placed(w.w, spec), w.a, w.b)
        return jc.shard(w, spec)  # It splits the quantized ones inside their blocks.

    def layer(x, w_in, w_out, gates, bias_in, bias_out):
        options = {"bias_in": bias_in, "bias_out": bias_out, "exchange": exchange, "capacity_factor": 0.5}
        return jc.moe(x, w_in, w_out, ids, gates, adapter_ids=who, **options)

    with jax.set_mesh(jax.make_mesh((2, 2), ("e", "i"), devices=jax.devices("cpu")[:4])):
        weights = tuple(placed(w, P("e", None, "i")) for w in w_in), placed(w_out, P("e", "i"))
        arguments, tolerance = (
            (placed(x, P("e")), *weights, *others),
            0.2 if "fp8" in features else 1e-4 if dtype == jnp.float32 else 0.025,
        )
        assert_same_with_gradients(layer, functools.partial(reference_layer, ids, who), arguments, tolerance)


def test_moe_inside_shard_map_and_under_vmap():
    (x, w_in, w_out, gates, *_), ids, who = layer_problem(["ids"], jnp.float32)
    wanted = jc.moe(x, w_in, w_out, ids, gates, adapter_ids=who)

    def layer(x, w_in, w_out, ids, gates, who, **options):
        return jc.moe(x, w_in, w_out, ids, gates, adapter_ids=who, **options)

    one_by_one = jax.vmap(layer, (0, None, None, 0, 0, 0))(x, w_in, w_out, ids, gates, who)
    np.testing.assert_allclose(one_by_one, wanted, atol=1e-4)
    weight, arguments = jc.LowRank(P("e"), P(None, "e"), P(None, "e")), (x, w_in, w_out, ids, gates, who)
    specs = P("e"), weight, weight, P("e"), P("e"), P("e")
    with jax.set_mesh(jax.make_mesh((2,), ("e",), devices=jax.devices("cpu")[:2])):
        mapped = jax.shard_map(functools.partial(layer, axis_name="e"), in_specs=specs, out_specs=P("e"))
        got = jax.jit(mapped)(*jax.device_put(arguments, specs))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("specs", [(P(None, "d"), P("d")), (P("d"), P(None, "m"))])
def test_products_on_a_mesh(specs):
    rng, sizes, index = np.random.default_rng(5), np.array([3, 5]), np.arange(8)[::-1]
    x, w = normal(rng, 8, 16, dtype=np.float32), low_rank(rng, "floats", 2, 16, 4, dtype=np.float32)

    def products(x, w):
        first = jax.tree.map(lambda leaf: leaf[0], w)
        grouped = jc.grouped_matmul(x, w, sizes, gather=index, scatter=index, num_rows=8)
        return jc.matmul(x, first), grouped, jc.ragged_dot(x, w, sizes)

    wanted = products(x, merged(w))
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), devices=jax.devices("cpu")[:4])):
        placed = jc.LowRank(jax.device_put(w.w, P(None, *specs[1])), w.a, w.b)
        got = jax.jit(products)(jax.device_put(x, specs[0]), placed), placed.merge()
    np.testing.assert_allclose(np.array(jax.device_get(got[0])), np.array(wanted), atol=1e-5)
    np.testing.assert_allclose(got[1], merged(w), atol=1e-5)


def test_moe_block_with_an_adapted_shared_expert():
    (x, w_in, w_out, *_), _, who = layer_problem(["ids"], jnp.float32)
    rng = np.random.default_rng(6)
    router = jc.Router(normal(rng, H, E), TOP_K)
    shared = [low_rank(rng, "floats", *sides, count=3, dtype=np.float32) for sides in ((H, 32), (16, H))]
    got = jc.moe_block(x, router, w_in, w_out, shared=shared, adapter_ids=who)
    first, second, *rest = (w.merge()[1] for w in (w_in, w_out, *shared))
    np.testing.assert_allclose(got[who == 1], jc.moe_block(x[who == 1], router, first, second, shared=rest), atol=1e-4)


@pytest.mark.parametrize("path", ["xla", pytest.param("cutlass", marks=pytest.mark.gpu)])
def test_adapted_layers_are_batch_invariant(path):
    (x, w_in, w_out, gates, *_), ids, who = layer_problem(["ids", "int4"])

    @jax.jit
    def layer(x, ids, gates, who):
        return jc.moe(x, w_in, w_out, ids, gates, adapter_ids=who, implementation=path)

    with jc.batch_invariant():
        many = layer(*(np.concatenate([array] * 8) for array in (x, ids, gates, who)))
        np.testing.assert_array_equal(layer(x[3:6], ids[3:6], gates[3:6], who[3:6]), many[T + 3 : T + 6])


def test_wrong_arguments():
    (x, w_in, w_out, gates, *_), ids, who = layer_problem(["ids"])
    one = jc.LowRank(w_out.w, w_out.a[0], w_out.b[0])
    for weights, chosen, message in [
        ((w_in, w_out), None, "with no adapter_ids"),
        ((w_in, one), who, r"w_out has a w of .* must be \[adapters"),
        ((w_in, jc.LowRank(w_out.w, w_out.a[:2], w_out.b[:2])), who, "one number of adapters"),
        ((w_in, w_out), who[:, None], "one for each token"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.moe(x, *weights, ids, gates, adapter_ids=chosen)
    with pytest.raises(TypeError, match=r"w\.a must be"):
        jc.matmul(x, jc.LowRank(one.w[0], one.a[0].astype(np.int32), one.b[0]))
    with pytest.raises(ValueError, match="must be contracted"):
        jc.dot_general(x, one, (((1,), (1,)), ((), ())))


def test_accumulated_gradients():
    (x, w_in, w_out, gates, *_), ids, _ = layer_problem(["masters"])

    def loss(adapter, x):
        return jc.moe(x, jc.LowRank(w_in.w, *adapter), w_out, ids, gates).astype(jnp.float32).sum()

    adapter = w_in.a, w_in.b
    _, sums = jax.jit(jc.accumulate_gradients(loss, True))(adapter, np.stack([x, x]))
    for got, one in zip(sums, jax.jit(jax.grad(loss))(adapter, x), strict=True):
        np.testing.assert_allclose(got, 2 * one, rtol=1e-3, atol=1e-3)
