"""A few small problems that reach every kind of kernel. `make trust` runs them under compute-sanitizer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from block_oracle import assert_block_is_right, make_block
from moe_oracle import assert_matches_oracle as assert_layer_matches
from moe_oracle import make_problem, routings, with_gradients
from product_oracle import assert_matches_oracle, differentiated
from product_problems import Problem
from quantized_problems import QuantizedProblem
from random_problems import check_mixed_sizes

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_family

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

EVERYTHING = "gather row_scale bias alpha c beta offset"


@pytest.mark.parametrize(
    "problem",
    [
        Problem(330, 392, 136, 5, "c beta"),
        Problem(330, 72, 136, 5, f"{EVERYTHING} unique transposed"),
        Problem(330, 72, 136, 5, "gather atomic"),
        Problem(30, 75, 43, 5, f"{EVERYTHING} unique"),
        Problem(330, 75, 43, 5, f"{EVERYTHING} unique"),
        Problem(1200, 8, 16, 1100, "gather row_scale atomic"),
        Problem(150, 8, 72, 40, "gather row_scale scatter"),
        Problem(330, 72, 136, 5, "fp32 gather"),
    ],
    ids=str,
)
def test_product(problem):
    arrays, dy = problem.draw("wild")
    got = differentiated(**problem.options, implementation="cutlass")(arrays, dy)
    assert_matches_oracle(got, arrays, dy, **problem.options)


@pytest.mark.parametrize(
    ("m", "features", "family"),
    [
        *((m, features, None) for m in (30, 1400) for features in ("train gather", "int4 g32 zeros gather")),
        (400, "int4 g32 gather", "large"),
        (30, "compressed gather", None),
        (400, "compressed gather", "large"),
        (30, "nvfp4 a8 gather", None),
        (60, "int4 a8 zeros gather", None),
        (400, "int4 a8 gather", "large"),
        (400, "mxfp4 a8 gather row_scale", "large"),
        (400, "train gather", "large"),
        (400, "train gather out32", "large"),
    ],
)
def test_quantized_product(m, features, family):
    problem = QuantizedProblem(m, 144, 72, 5, features)
    arguments, numbers, dy = problem.draw_quantized("wild")
    with forced_family(family):
        problem.assert_right(problem.differentiated(implementation="cutlass")(arguments, dy), numbers, dy)


@pytest.mark.parametrize("tokens", [5, 600])
def test_layer(tokens):
    problem = routings(make_problem(tokens=(tokens,), h=72, i=40))["sentinel ids"]
    step = jax.jit(with_gradients(problem.layer(implementation="cutlass")))
    assert_layer_matches(problem, step(*problem.arguments))


@pytest.mark.parametrize(("tokens", "shared"), [(1, 24), (11, 24), (3, 40)])
def test_block(tokens, shared):
    """A shared expert as wide as the others runs as more slots."""
    assert_block_is_right(*make_block((tokens,), h=72, i=40, shared=shared, shared_gate=True), implementation="cutlass")


def test_added_gradient():
    """Small integers make every sum exact."""
    sizes, x = np.int32([330, 0, 70]), np.random.default_rng(0).integers(-4, 5, (2, 400, 264))

    def loss(w, x):
        return jc.grouped_matmul(x, w, sizes, implementation="cutlass").astype(jnp.float32).sum()

    _, got = jax.jit(jc.accumulate_gradients(loss, True))(np.zeros((3, 264, 136), np.float32), x.astype(jnp.bfloat16))
    sums = [rows.sum((0, 1)) for rows in np.split(x, np.cumsum(sizes)[:-1], 1)]
    np.testing.assert_array_equal(got, np.broadcast_to(np.stack(sums)[..., None], got.shape))


def test_mixed_sizes():
    check_mixed_sizes(np.random.default_rng(0), "cutlass", lambda: None)
