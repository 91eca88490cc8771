"""A compressed weight goes wherever its bfloat16 does, and gives the same results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compressed_layout import random_compressed
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close
from quantized_problems import QuantizedProblem as Problem

import jax_cutlass as jc
from benchmarks import compressed as benchmark
from benchmarks import models

BFLOAT16 = jnp.bfloat16
E, H, INNER, TOKENS = 4, 128, 128, 6


def draw(dtype=BFLOAT16):
    """The tokens, and the weights both compressed and plain."""
    rng = np.random.default_rng(0)
    shapes = {"gate": (E, H, INNER), "up": (E, H, INNER), "down": (E, INNER, H)}
    drawn = {name: random_compressed(rng, np.ones(shape)) for name, shape in shapes.items()}
    weights = {name: array for name, (array, _) in drawn.items()}
    plain = {name: numbers.astype(dtype) for name, (_, numbers) in drawn.items()}
    return rng.standard_normal((TOKENS, H)).astype(dtype), weights, plain


IDS, GATES = np.arange(2 * TOKENS, dtype=np.int32).reshape(-1, 2) % E, np.full((TOKENS, 2), 0.5, np.float32)
A, B = (np.random.default_rng(1).normal(0, 0.1, shape).astype(BFLOAT16) for shape in ((E, H, 8), (E, 8, H)))


def layer(x, w, **options):
    return jc.moe(x, (w["gate"], w["up"]), w["down"], IDS, GATES, **options)


def block(x, w, **options):
    router, shared = (
        jc.Router(A[0, :, :E].astype(x.dtype), 2),
        (jc.concatenate([w["gate"][1], w["up"][1]], 1), w["down"][1]),
    )
    return jc.moe_block(x[:1], router, (w["gate"], w["up"]), w["down"], shared=shared, residual=x[:1], **options)


USES = {
    "matmul": lambda x, w, **options: jc.matmul(x, w["up"][2].mT, transpose_w=True, **options),
    "ragged_dot": lambda x, w, **options: jc.ragged_dot(x, w["up"], np.int32([1, 0, 3, 2]), **options),
    "dot_general": lambda x, w, **options: jc.dot_general(x, w["up"][0], (((1,), (0,)), ((), ())), **options),
    "vmap": lambda x, w, **options: jax.vmap(lambda own: jc.matmul(x, own, **options))(w["up"]),
    "moe": layer,
    "moe_block": block,
    "adapted": lambda x, w, **options: layer(x, w | {"down": jc.LowRank(w["down"], A, B)}, **options),
}


def with_gradient(use, x, w, **options):
    def run(x, w):
        y, pull = jax.vjp(lambda x: use(x, w, **options), x)
        return use(x, w, **options), y, *pull(y)

    return jax.jit(run)(x, w)


@functools.cache
def with_plain_weights(name):
    with jax.default_device(jax.devices("cpu")[0]):
        x, _, plain = draw()
        return jax.device_get(with_gradient(USES[name], x, plain, implementation="xla"))


@pytest.mark.parametrize(
    "problem",
    [
        Problem(300, 200, 136, 3, "compressed gather row_scale bias alpha c beta offset scatter"),
        Problem(40, 77, 35, 4, "compressed transposed bias out32"),
    ],
    ids=str,
)
def test_products_and_the_gradient_of_x(problem, implementation):
    arguments, numbers, dy = problem.draw_quantized("ragged")
    got = problem.differentiated(implementation=implementation)(arguments, dy)
    problem.assert_right(jax.device_get(got), numbers, dy)


@pytest.mark.parametrize("name", USES)
def test_each_use_and_its_gradient(name, implementation):
    got = with_gradient(USES[name], *draw()[:2], implementation=implementation)
    assert_all_close(got, with_plain_weights(name), BFLOAT16)


@pytest.mark.parametrize("name", ["matmul", "moe_block"])
def test_the_portable_path_gives_bfloat16s_bits_on_a_cpu(name):
    x, weights, plain = draw()
    run = jax.jit(lambda x, w: USES[name](x, w, implementation="xla"))
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(run(x, jax.device_get(weights)), run(x, plain))


@pytest.mark.parametrize("name", ["matmul", "moe", "moe_block"])
def test_float16_takes_the_portable_path(name):
    x, weights, plain = draw(jnp.float16)
    with pytest.raises(Exception, match="by bfloat16, not float16"):
        jax.jit(lambda x, w: USES[name](x, w, implementation="cutlass")).trace(x, weights).lower(
            lowering_platforms=["cuda"]
        )
    got, want = (jax.jit(lambda x, w: USES[name](x, w, implementation="xla"))(x, w) for w in (weights, plain))
    assert_all_close(got, want, BFLOAT16)


@pytest.mark.parametrize("axes", [("a", None, "b"), (None, "a", "b")], ids=["experts", "fsdp"])
def test_a_sharded_layer_and_its_gradient(axes):
    (x, weights, _), want = draw(), with_plain_weights("moe")
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu")[:4])):
        specs = {"gate": P(*axes), "up": P(*axes), "down": P(axes[0], axes[2], axes[1])}
        placed = {name: jc.shard(w, specs[name]) for name, w in weights.items()}
        assert_all_close(with_gradient(layer, jax.device_put(x, P("a")), placed), want, BFLOAT16)


@pytest.mark.usefixtures("standard_promotion")
def test_the_benchmark_checks_what_it_times(monkeypatch):
    case = benchmark.layer("tiny", models.Model(tokens=200, hidden=256, intermediate=64, experts=2, top_k=1))
    monkeypatch.setattr(benchmark, "BURSTS", 1)
    assert "moe tiny t=200: " in benchmark.measure(case)
    monkeypatch.setattr(jc, "compress", lambda w: -w)
    with pytest.raises(SystemExit, match="is wrong"):
        benchmark.measure(case)
