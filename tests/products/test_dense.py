"""`matmul`, and the products that stand in for lax's."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from product_oracle import assert_close, assert_matches_oracle
from product_problems import Problem

import jax_cutlass as jc


def matmul_and_gradients(arrays, dy, **options):
    """`matmul` on a one-group problem whose rows are folded into three dimensions."""

    def product(arrays):
        folded = {name: array[0] if name in ("w", "bias") else array for name, array in arrays.items()}
        folded |= {name: arrays[name].reshape(2, -1, arrays[name].shape[1]) for name in ("x", "c") if name in arrays}
        return jc.matmul(**folded, **options).reshape(dy.shape)

    y, pull = jax.vjp(product, {name: array for name, array in arrays.items() if name != "group_sizes"})
    return {"y": y} | pull(dy)[0]


@pytest.mark.parametrize(
    "problem",
    [Problem(300, 136, 264, 1), Problem(140, 75, 40, 1, "bias32 alpha c beta transposed fp16 out32")],
    ids=str,
)
def test_matmul(problem, implementation):
    options = {name: problem.options[name] for name in ("transpose_w", "out_dtype")}
    function = jax.jit(functools.partial(matmul_and_gradients, **options, implementation=implementation))
    for style in ("full", "one group"):
        arrays, dy = problem.draw(style)
        assert_matches_oracle(function(arrays, dy), arrays, dy, **options)


@pytest.mark.parametrize("mapped", ["x", "w bias", "x w c beta", "alpha"])
def test_vmap_of_matmul(mapped):
    draws = [Problem(8, 16, 24, 1, "bias alpha c beta").draw("full", seed) for seed in range(3)]
    shared, dy = draws[0]
    own = [{name: arrays[name] for name in mapped.split()} for arrays, _ in draws]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *own)
    got = jax.device_get(jax.jit(jax.vmap(lambda own: matmul_and_gradients(shared | own, dy)))(stacked))
    for i, arrays in enumerate(own):
        assert_matches_oracle({name: value[i] for name, value in got.items()}, shared | arrays, dy)


def test_matmul_of_a_vector_and_of_nothing():
    w = np.ones((4, 6), np.float16)
    assert_close(jc.matmul(np.ones(4, np.float16), w), np.full(6, 4))
    assert jc.matmul(np.ones((3, 0, 4), np.float16), w).shape == (3, 0, 6)
    assert_close(jc.matmul(np.ones((3, 0), np.float16), w[:0], bias=w[0]), np.ones((3, 6)))


def check_einsum(subscripts, implementation):
    sizes = {"b": 3, "c": 2, "m": 72, "p": 2, "k": 40, "j": 2, "n": 24, "z": 0}
    left, right, out = subscripts.replace("->", ",").split(",")
    pairs = [[label for label in left if label in right and (label in out) == is_batch] for is_batch in (False, True)]
    numbers = [[[side.index(label) for label in labels] for side in (left, right)] for labels in pairs]
    rng = np.random.default_rng(0)
    lhs, rhs, dy = (rng.integers(-1, 2, [sizes[label] for label in labels]) for labels in (left, right, out))

    @jax.jit
    def run(lhs, rhs, dy):
        y, pull = jax.vjp(lambda *pair: jc.dot_general(*pair, numbers, implementation=implementation), lhs, rhs)
        return y, *pull(dy)

    y, d_lhs, d_rhs = run(*(np.asarray(array, np.float16) for array in (lhs, rhs, dy)))
    assert_close(y, np.einsum(subscripts, lhs, rhs), name="y")
    assert_close(d_lhs, np.einsum(f"{out},{right}->{left}", dy, rhs), name="d_lhs")
    assert_close(d_rhs, np.einsum(f"{left},{out}->{right}", lhs, dy), name="d_rhs")


@pytest.mark.parametrize("subscripts", ["bmk,bkn->bmn", "mbjck,cnkbj->bcmn"])
def test_batched_dot_general(subscripts, implementation):
    check_einsum(subscripts, implementation)


@pytest.mark.parametrize(
    "subscripts", ["km,pkn->mpn", "k,k->", "m,n->mn", ",n->n", "b,b->b", "zmk,zkn->zmn", "mz,zn->mn"]
)
def test_dot_general(subscripts):
    check_einsum(subscripts, "xla")


DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8, jnp.int32, jnp.float8_e4m3fn)
MATRICES = (((1,), (0,)), ((), ()))


@pytest.mark.parametrize("preferred", [None, jnp.bfloat16, jnp.float32, jnp.int32])
def test_dtypes_follow_lax(preferred):
    def outcome(function, *args):
        try:
            return jax.eval_shape(functools.partial(function, preferred_element_type=preferred), *args)
        except (TypeError, ValueError) as error:
            return type(error)

    for left, right in itertools.product(DTYPES, repeat=2):
        lhs, rhs, sizes = np.ones((4, 3), left), np.ones((2, 3, 5), right), np.array([1, 2], np.int32)
        assert outcome(jc.ragged_dot, lhs, rhs, sizes) == outcome(lax.ragged_dot, lhs, rhs, sizes), (left, right)
        ours, theirs = (functools.partial(dot, dimension_numbers=MATRICES) for dot in (jc.dot_general, lax.dot_general))
        assert outcome(ours, lhs, rhs[0]) == outcome(theirs, lhs, rhs[0]), (left, right)


@pytest.mark.parametrize(
    ("left", "right", "preferred"),
    [
        (jnp.bfloat16, jnp.float32, None),
        (jnp.bfloat16, jnp.bfloat16, jnp.float32),
        (jnp.int8, jnp.int8, jnp.int32),
        (jnp.float8_e4m3fn, jnp.float8_e4m3fn, jnp.float32),
        (jnp.complex64, jnp.complex64, None),
    ],
)
def test_ragged_dot_gives_what_lax_gives(left, right, preferred):
    rng = np.random.default_rng(0)
    lhs, rhs = rng.integers(-15, 16, (9, 4)).astype(left), rng.integers(-15, 16, (3, 4, 5)).astype(right)
    got, want = (
        dot(lhs, rhs, np.array([2, 0, 5], np.int32), None, preferred) for dot in (jc.ragged_dot, lax.ragged_dot)
    )
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got, want)


def test_ragged_dot_with_an_offset(implementation):
    arrays, dy = Problem(200, 16, 24, 2, "offset out32").draw("full")
    dot = functools.partial(jc.ragged_dot, preferred_element_type=jnp.float32, implementation=implementation)
    y = jax.jit(dot)(arrays["x"], arrays["w"], arrays["group_sizes"], group_offset=arrays["group_offset"][None])
    assert_matches_oracle({"y": y}, arrays, dy)


def test_float32_takes_the_precision_that_jnp_dot_would():
    def precise(x, w):
        with jax.default_matmul_precision("highest"):
            return jc.grouped_matmul(x, w, [4])

    arguments = np.ones((4, 3), np.float32), np.ones((1, 3, 5), np.float32)
    assert "HIGHEST" in jax.jit(precise).lower(*arguments).as_text()
    assert "HIGHEST" in jax.jit(lambda x, w: jc.ragged_dot(x, w, [4], "highest")).lower(*arguments).as_text()
    assert "HIGHEST" not in jax.jit(lambda x, w: jc.grouped_matmul(x, w, [4])).lower(*arguments).as_text()
