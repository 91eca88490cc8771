"""The layer's two fused forms of adapters: updates inside the large products, and a launch for each of few rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_adapters import assert_same_with_gradients, in_float64, low_rank, normal

import jax_cutlass as jc
from jax_cutlass._core import bind
from jax_cutlass._cuda.plans.gpu import forced_family
from jax_cutlass._rules.products import adapters as ops

E, TOP_K = 3, 2
ON_EACH_PATH = pytest.mark.parametrize("path", ["xla", pytest.param("cutlass", marks=pytest.mark.gpu)])


def problem(features, tokens, h, i, rank):
    words, rng = features.split(), np.random.default_rng(0)
    count, dtype = 3 if "ids" in words else None, jnp.float16 if "float16" in words else jnp.bfloat16
    format = next((word for word in words if word in ("int4", "fp8", "nvfp4", "compressed")), "floats")
    format += " order" * ("order" in words)
    make = functools.partial(low_rank, rng, format, E, count=count, dtype=dtype, masters="masters" in words)

    def weight(k, n, rank):
        w = make(k, n, rank=rank)
        return jc.LowRank(w.w, w.a, (w.b * 2 * rank**-0.5).astype(w.b.dtype))

    w_in = (
        (weight(h, i, 8), weight(h, i, rank)) if "pair" in words else weight(h, i if "gelu" in words else 2 * i, rank)
    )
    w_in = (w_in[0].w, w_in[1]) if "plain_gate" in words else w_in.w if "plain_in" in words else w_in
    w_out = weight(i, h, rank).w if "plain_out" in words else weight(i, h, rank)
    bias = normal(rng, E, 2 * i, dtype=dtype) if "bias" in words else None
    ids = rng.choice([-1, 0, 0, 0, 0, 0, 2, 2, E], (tokens, TOP_K))  # The middle expert has no row.
    who = rng.integers(-1, 3, tokens) if count else None
    return (normal(rng, tokens, h, dtype=dtype), w_in, w_out, rng.random((tokens, TOP_K), np.float32), bias), ids, who


def reference(ids, who, x, w_in, w_out, gates, bias):
    """Every expert takes every token."""

    def times(rows, weight):
        if isinstance(weight, tuple):
            return jnp.concatenate([times(rows, half) for half in weight], -1)
        if not isinstance(weight, jc.LowRank):
            return rows @ weight
        if who is None:
            return rows @ weight.w + rows @ weight.a @ weight.b
        return rows @ weight.w + sum(
            jnp.where((who == j)[None, :, None], rows @ weight.a[j] @ weight.b[j], 0) for j in range(3)
        )

    pre = times(jnp.stack([x] * E), w_in) + (0 if bias is None else bias[:, None])
    i = w_out.shape[1]
    act = jax.nn.gelu(pre) if pre.shape[2] == i else jax.nn.silu(pre[..., :i]) * pre[..., i:]
    return jnp.einsum("etj,tj,eth->th", (ids[None] == np.arange(E)[:, None, None]) * 1.0, gates, times(act, w_out))


def layer_of(features, ids, who, implementation):
    def layer(x, w_in, w_out, gates, bias):
        if "transposed" in features:
            w_in, w_out = jax.tree.map(lambda w: w.mT, (w_in, w_out), is_leaf=lambda w: hasattr(w, "mT"))
        options = {"activation": "gelu" if "gelu" in features else "swiglu", "transpose_w": "transposed" in features}
        return jc.moe(
            x, w_in, w_out, ids, gates, bias_in=bias, adapter_ids=who, implementation=implementation, **options
        )

    return layer


@ON_EACH_PATH
@pytest.mark.parametrize(
    ("features", "tokens", "h", "i", "rank"),
    [
        ("floats", 300, 328, 136, 16),
        ("ids pair masters transposed bias", 150, 100, 36, 21),
        ("gelu plain_out", 600, 64, 264, 72),
        ("int4 ids", 150, 256, 128, 16),
        ("nvfp4 pair plain_gate", 60, 128, 128, 4),
        ("compressed plain_in", 60, 128, 128, 32),
        ("int4 order", 60, 128, 128, 8),
        ("fp8 ids", 260, 384, 256, 80),
    ],
)
def test_many_rows(path, features, tokens, h, i, rank):
    arguments, ids, who = problem(features, tokens, h, i, rank)
    layer = layer_of(features, ids, who, path)
    with forced_family("large"):
        assert_same_with_gradients(
            layer, functools.partial(reference, ids, who), arguments, 0.15 if "fp8" in features else 0.02
        )


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(("experts", "rank"), [(90, 8), (90, 24), (90, 72), (1, 16)])
def test_narrow_products_are_exact_on_small_integers(experts, rank):
    """Many experts take the kernel's short rings, and one has its gradients' rows split."""
    rng, m, width = np.random.default_rng(1), 1100, 136
    ids = np.sort(rng.choice([0, 0, 0, 1, 2, 3 * experts - 2, 3 * experts], m))  # The last is no expert.
    edges, gather = (
        np.searchsorted(ids, np.arange(3 * experts + 1)).astype(np.int32),
        rng.integers(50, size=m, dtype=np.int32),
    )
    x, rows, narrow, a = (
        rng.integers(-1, 2, shape) * 1.0 for shape in [(50, width), (m, width), (m, rank), (2, experts, width, rank)]
    )

    @jax.jit
    def run(x, rows, narrow, a):
        shared = {"implementation": "cutlass", "out_dtype": x.dtype}
        likes = tuple(jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in (a, a.mT))
        parts = ops.GradientRows(x, narrow, gather), ops.GradientRows(rows, narrow, None)
        return (
            bind(ops.NarrowProduct(**shared, rank_first=False), ops.NarrowOperands(x, a, edges, gather)),
            bind(ops.NarrowProduct(**shared, rank_first=True), ops.NarrowOperands(rows, a.mT, edges, None)),
            *bind(ops.FactorGradients(**shared, likes=likes), ops.GradientOperands(parts, edges)),
        )

    first, second, d_a, d_b = np.zeros((m, rank)), np.zeros((m, rank)), np.zeros(a.shape), np.zeros(a.mT.shape)
    for id in np.unique(ids[(ids % 3 < 2) & (ids < 3 * experts)]):
        own, matrix = ids == id, (id % 3, id // 3)
        first[own], second[own] = x[gather[own]] @ a[matrix], rows[own] @ a[matrix]
        d_a[matrix], d_b[matrix] = x[gather[own]].T @ narrow[own], narrow[own].T @ rows[own]
    got = run(*(each.astype(jnp.bfloat16) for each in (x, rows, narrow, a)))
    for mine, right in zip(got, (first, second, d_a, d_b), strict=True):
        np.testing.assert_array_equal(np.float64(mine), right)


FEW_ROWS = [
    ("floats bias transposed", 9, 328, 136, 16),
    ("ids pair bias masters", 12, 128, 64, 5),
    ("ids pair plain_gate transposed plain_out", 12, 2056, 8, 24),
    ("gelu plain_in", 1, 2056, 64, 3),
    ("gelu float16 int4 ids", 7, 128, 128, 256),
    ("fp8 ids", 20, 128, 1152, 8),
]


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(("features", "tokens", "h", "i", "rank"), FEW_ROWS)
def test_few_rows(features, tokens, h, i, rank):
    arguments, ids, who = problem(features, tokens, h, i, rank)
    got = np.float64(jax.jit(layer_of(features, ids, who, "cutlass"))(*arguments))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wanted = np.asarray(jax.jit(functools.partial(reference, ids, who))(*in_float64(jax.device_get(arguments))))
    errors, sizes = (np.linalg.norm(rows, axis=1) for rows in (got - wanted, wanted))
    assert sizes.any()
    assert (errors <= (0.08 if "fp8" in features else 0.015) * sizes).all()


@ON_EACH_PATH
@pytest.mark.parametrize(("tokens", "broken"), [(12, "b"), (150, "a"), (150, "b")])
def test_nan_reaches_the_tokens_of_its_own_adapter_and_no_others(path, tokens, broken):
    (x, w_in, w_out, gates, _), ids, who = problem("ids", tokens, 64, 32, 8)
    layer = layer_of("", ids, who, path)

    @jax.jit
    def step(x, w_in, w_out):
        dx, *weights = jax.vjp(lambda *given: layer(*given, gates, None), x, w_in, w_out)[1](x)
        return layer(x, w_in, w_out, gates, None), dx, [(w.a[::2], w.b[::2]) for w in weights]

    with forced_family("large" if tokens > 100 else None):
        clean = jax.device_get(step(x, w_in, w_out))
        for weight in w_in, w_out:
            getattr(weight, broken)[1, 0, 2, 3] = np.nan
        got = jax.device_get(step(x, w_in, w_out))
    own = (who == 1) & (ids == 0).any(1)
    assert own.any()
    for mine, right in zip(got[:2], clean[:2], strict=True):
        np.testing.assert_array_equal(np.isnan(np.float32(mine)).any(1), own)
        np.testing.assert_array_equal(mine[~own], right[~own])
    jax.tree.map(np.testing.assert_array_equal, got[2], clean[2])


@pytest.mark.parametrize("transformation", ["jvp", "second derivative", "vmap", "mapped adapters", "only b"])
def test_transformations(transformation):
    (x, w_in, w_out, gates, _), ids, who = problem("ids", 40, 16, 8, 3)

    def transformed(layer, x, w_in, w_out, gates):
        def of(x, a, b):
            return layer(x, jc.LowRank(w_in.w, a, b), w_out, gates, None)

        def gradient(x, a, b, argnums=(0, 1, 2)):
            return jax.grad(lambda *given: jnp.square(of(*given)).sum(), argnums)(x, a, b)

        given = x, w_in.a, w_in.b
        return {
            "jvp": lambda: jax.jvp(of, given, given)[1],
            "second derivative": lambda: jax.jvp(gradient, given, given)[1],
            "vmap": lambda: jax.vmap(of, (0, None, None))(jnp.stack([x, -x]), *given[1:]),
            "mapped adapters": lambda: jax.vmap(gradient, (None, None, 0))(x, w_in.a, jnp.stack([w_in.b, -w_in.b])),
            "only b": lambda: gradient(*given, argnums=2),
        }[transformation]()

    got = jax.jit(functools.partial(transformed, layer_of("", ids, who, "xla")))(x, w_in, w_out, gates)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = in_float64((x, w_in, w_out, gates))
        wanted = jax.device_get(jax.jit(functools.partial(transformed, functools.partial(reference, ids, who)))(*wide))
    for mine, right in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(np.float64(mine) - right) < 0.02 * np.linalg.norm(right)


@pytest.mark.parametrize("features", ["floats pair", "int4 ids", "fp8 ids"])
def test_the_activation_stays_fused(features):
    def launched(tokens, transformed):
        arguments, ids, who = problem(features, tokens, 256, 128, 16)
        traced = jax.jit(transformed(layer_of(features, ids, who, "cutlass"))).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    served = launched(8, lambda layer: layer)
    assert (served.count("@jax_cutlass_launches"), served.count('"adapt_rows"')) == (1, 2)
    trained = launched(4096, lambda layer: lambda x, *rest: jax.vjp(lambda x: layer(x, *rest), x)[1](x))
    assert (trained.count("update_rows:"), trained.count('function = "silu"')) == (3, 2)
    assert "factor_gradients" not in trained
