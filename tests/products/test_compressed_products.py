"""A compressed weight goes wherever its bfloat16 does, and gives the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compressed_layout import random_compressed
from jax.sharding import PartitionSpec as P
from moe_oracle import assert_all_close

import jax_cutlass as jc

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


@pytest.mark.parametrize("name", USES)
def test_each_use_and_its_gradient(name, implementation):
    x, weights, plain = draw()
    want = with_gradient(USES[name], x, plain, implementation="xla")
    assert_all_close(with_gradient(USES[name], x, weights, implementation=implementation), want, BFLOAT16)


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
    x, weights, plain = draw()
    want = jax.device_get(with_gradient(layer, x, plain))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu")[:4])):
        specs = {"gate": P(*axes), "up": P(*axes), "down": P(axes[0], axes[2], axes[1])}
        placed = {name: jc.shard(w, specs[name]) for name, w in weights.items()}
        assert_all_close(with_gradient(layer, jax.device_put(x, P("a")), placed), want, BFLOAT16)
