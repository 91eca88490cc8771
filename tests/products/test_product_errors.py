"""Each mistake raises while tracing, and the message names the argument and what it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


def indices(*shape):
    return np.zeros(shape, np.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": ones(2, 8, 4)}, ValueError, r"x must have shape \[rows, k\], got \(2, 8, 4\)"),
        ({"x": indices(8, 4)}, TypeError, "x must be bfloat16.* got int32: cast"),
        ({"x": None}, TypeError, "x must be an array, got NoneType"),
        ({"w": ones(4, 6)}, ValueError, r"w must have shape \[g, k, n\], got \(4, 6\)"),
        ({"w": ones(2, 4, 6, dtype=np.float16)}, TypeError, "got bfloat16 and float16: cast"),
        ({"w": ones(2, 5, 6)}, ValueError, "has k=4 .* has k=5"),
        ({"w": ones(2, 6, 4)}, ValueError, "Did you mean transpose_w=True"),
        ({"group_sizes": indices(3)}, ValueError, r"group_sizes must have shape \(2,\).*group_offset.*got \(3,\)"),
        ({"group_sizes": [4.0, 4.0]}, TypeError, "group_sizes must have an integer dtype, got float32"),
        ({"group_sizes": [[4], [4, 4]]}, TypeError, "group_sizes must be an array, got list"),
        ({"group_offset": indices(2)}, ValueError, r"group_offset must have shape \(\) or \(1,\), got \(2,\)"),
        ({"gather": indices(4, 2)}, ValueError, r"gather must have shape \[m\]"),
        ({"gather": ones(8, dtype=bool)}, TypeError, "gather must have an integer dtype, got bool"),
        ({"scatter": indices(8)}, ValueError, "scatter needs num_rows"),
        ({"scatter": indices(8), "gather": indices(5), "num_rows": 3}, ValueError, r"scatter must have shape \(5,\)"),
        ({"scatter": indices(8), "num_rows": -1}, ValueError, "num_rows must be between 0 and .* got -1"),
        ({"scatter": indices(8), "num_rows": 2.0}, TypeError, "num_rows must be a Python int, got 2.0"),
        ({"scatter": indices(8), "num_rows": 3, "c": ones(4, 6)}, ValueError, r"c must have shape \(3, 6\)"),
        ({"num_rows": 3}, ValueError, "num_rows=3 needs scatter"),
        ({"row_scale": ones(8, 1)}, ValueError, r"row_scale must have shape \(8,\)"),
        ({"bias": ones(6)}, ValueError, r"bias must have shape \(2, 6\)"),
        ({"alpha": ones(8)}, ValueError, r"alpha must have shape \(\) \(a scalar\), got \(8,\)"),
        ({"beta": 1j}, TypeError, "beta must be real"),
        ({"out_dtype": jnp.int32}, TypeError, "out_dtype must be .* got int32"),
        ({"out_dtype": "half-ish"}, TypeError, "out_dtype must be .* got 'half-ish'"),
        ({"transpose_w": "yes"}, TypeError, "transpose_w must be True or False"),
        ({"quantize": "fp4"}, ValueError, "quantize must be .* got 'fp4'"),
        ({"implementation": "triton"}, ValueError, "implementation must be .* got 'triton'"),
        ({"out_sharding": "data"}, TypeError, "out_sharding must be a PartitionSpec"),
        ({"out_sharding": jax.P("data")}, ValueError, "out_sharding may name only explicit axes"),
        ({"out_sharding": jax.P(None, None, None)}, ValueError, "out_sharding must have at most 2 entries"),
    ],
)
def test_grouped_matmul(change, error, message):
    arguments = {"x": ones(8, 4), "w": ones(2, 4, 6), "group_sizes": indices(2)} | change
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jc.grouped_matmul(**arguments))


@pytest.mark.parametrize("name", ["num_rows", "unique_indices"])
def test_a_traced_option_says_to_make_it_static(name):
    with pytest.raises(TypeError, match=f"{name} must be .*static argument"):
        jax.eval_shape(lambda value: jc.grouped_matmul(ones(8, 4), ones(1, 4, 6), [8], **{name: value}), 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jc.matmul(ones(), ones(4, 6)), ValueError, r"x must have shape \[\.\.\., k\]"),
        (lambda: jc.matmul(ones(4), ones(2, 4, 6)), ValueError, "jax.vmap"),
        (lambda: jc.matmul(ones(4), ones(4, 6), bias=ones(1, 6)), ValueError, r"bias must have shape \(6,\)"),
        (lambda: jc.matmul(ones(2, 3, 4), ones(4, 6), c=ones(6, 6)), ValueError, r"c must have shape \(2, 3, 6\)"),
        (lambda: jc.matmul(ones(4), ones(4, 6, dtype=np.float16)), TypeError, "must share a dtype"),
        (lambda: jc.ragged_dot(ones(8, 4), ones(2, 5, 6), [4, 4]), ValueError, "lhs .* rhs .* must agree on k"),
        (lambda: jc.ragged_dot(ones(8, 4), ones(2, 4, 6), [8]), ValueError, "each group of rhs"),
        (lambda: jc.dot_general(ones(4), ones(4), ((0,), (0,))), TypeError, "dimension_numbers must be"),
        (lambda: jc.dot_general(ones(4), ones(4), (((1,), (0,)), ((), ()))), TypeError, "distinct dimensions of lhs"),
        (
            lambda: jc.dot_general(ones(4), ones(5), (((0,), (0,)), ((), ()))),
            TypeError,
            "contracting dimensions of equal",
        ),
    ],
)
def test_the_other_products(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
