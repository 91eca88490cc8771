"""`grouped_matmul` and all its gradients against the oracle. Each problem compiles once and runs several draws."""

import jax
import numpy as np
import pytest
from product_lowering import custom_calls
from product_oracle import assert_close, assert_matches_oracle, differentiated
from product_problems import STYLES, Problem

EVERYTHING = "gather row_scale bias alpha c beta offset"

PROBLEMS = [
    # One feature at a time, with groups of several tiles and a partial tile along every dimension.
    Problem(1500, 328, 392, 5),
    Problem(1500, 328, 392, 5, "transposed fp16"),
    Problem(1500, 328, 392, 5, "gather"),
    Problem(1500, 328, 392, 5, "unique transposed"),
    Problem(1500, 328, 392, 5, "out32 alpha offset"),
    Problem(900, 136, 264, 5, "scatter fp16"),
    Problem(900, 136, 264, 5, "atomic"),
    Problem(900, 136, 264, 5, "c beta"),
    Problem(900, 264, 136, 5, "row_scale fp16"),
    Problem(900, 136, 264, 5, "bias32 transposed"),
    # More tiles than a card has multiprocessors, and more groups than a warp has lanes.
    Problem(2400, 64, 520, 70, "gather transposed"),
    Problem(700, 512, 256, 3, "c32 out32 transposed"),
    # Everything at once.
    Problem(700, 200, 136, 6, f"{EVERYTHING} scatter"),
    Problem(700, 136, 200, 6, f"{EVERYTHING} unique fp16 out32 transposed"),
    Problem(700, 72, 328, 6, "gather row_scale bias32 c32 beta atomic fp16"),
    # Sizes that are no multiple of 16 bytes.
    Problem(401, 131, 43, 4, "bias c"),
    Problem(401, 37, 259, 4, "gather unique transposed fp16 row_scale"),
    Problem(333, 360, 1, 3, "scatter out32"),
    Problem(333, 1, 7, 3, "gather atomic out32"),
    # A few rows.
    Problem(1, 256, 136, 2, "transposed"),
    Problem(24, 704, 264, 8, "gather bias row_scale"),
    Problem(16, 200, 75, 40, "gather scatter fp16 c beta"),
]
EMPTY = [
    Problem(0, 16, 24, 3, f"{EVERYTHING} scatter"),
    Problem(40, 0, 24, 3, "bias row_scale c"),
    Problem(40, 16, 0, 3, "gather bias alpha"),
    Problem(40, 16, 24, 0, "bias c beta unique"),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_matches_oracle(problem, implementation, poison_memory):
    function = differentiated(**problem.options, implementation=implementation)
    for style in STYLES:
        arrays, dy = problem.draw(style)
        poison_memory()
        got = jax.device_get(function(arrays, dy))
        assert_matches_oracle(got, arrays, dy, **problem.options, style=style)
        if problem.options["deterministic"] and style == "full":
            for name, again in function(arrays, dy).items():
                assert_close(again, got[name], name=f"{name}, run again")


@pytest.mark.parametrize("problem", EMPTY, ids=str)
def test_a_size_of_zero(problem, implementation):
    arrays, dy = problem.draw("full")
    got = differentiated(**problem.options, implementation=implementation)(arrays, dy)
    assert_matches_oracle(got, arrays, dy, **problem.options)


@pytest.mark.parametrize("problem", PROBLEMS + EMPTY, ids=str)
def test_lowers_to_the_kernels(problem):
    calls = custom_calls(differentiated(**problem.options, implementation="cutlass"), *problem.draw("full"))
    assert len(calls) >= 3 or problem in EMPTY


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.not_simulated
def test_float32_on_the_portable_path(where):
    problem = Problem(300, 40, 24, 6, f"{EVERYTHING} scatter fp32")
    arrays, dy = problem.draw("wild")
    with jax.default_matmul_precision("highest"):
        first, second = (differentiated(**problem.options, implementation="xla")(arrays, dy) for _ in range(2))
    assert {device.platform for device in first["y"].devices()} == {where}
    assert_matches_oracle(first, arrays, dy, **problem.options, epsilon=2e-5)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_the_comparison_finds_one_missing_row():
    problem = Problem(300, 40, 24, 3)
    arrays, dy = problem.draw("full")
    got = differentiated(**problem.options, implementation="xla")(arrays, dy)
    arrays = arrays | {"group_sizes": arrays["group_sizes"] - [0, 0, 1]}
    with pytest.raises(AssertionError, match=r"(?s)dw\[3, 40, 24\].*axis 0: 2\n.*y\[300, 24\].*axis 0: 299\n"):
        assert_matches_oracle(got, arrays, dy)
