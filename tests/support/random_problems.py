"""Seeded random problems, over every operation, option, dtype and family of kernels."""

import jax
import jax.numpy as jnp
import moe_oracle
import numpy as np
from product_oracle import assert_close, assert_matches_oracle, differentiated
from product_problems import STYLES, Problem
from quantized_problems import QuantizedProblem

import jax_cutlass as jc

# One word of each, or none.
OPTIONS = [
    ["gather"],
    ["scatter", "unique", "atomic"],
    ["row_scale"],
    ["bias", "bias32"],
    ["alpha"],
    ["c", "c32", "c beta", "c32 beta"],
    ["offset"],
    ["transposed"],
    ["fp16"],
    ["out32"],
]
FORMATS = [
    *("fp8", "fp8 x8", "fp8 x128", "fp8 x8 token", "train", "plain", "plain x5", "plain w5"),
    *("fp8 channel", "fp8 channel x8", "fp8 channel x128", "fp8 channel x8 token", "fp8 tensor"),
    *["int4"] * 5,
    *("mxfp4", "mxfp4", "nvfp4", "nvfp4 apart", "compressed", "compressed"),
    *("int4 a8", "int4 a8", "mxfp4 a8", "nvfp4 apart a8"),
]
INT4_OPTIONS = [["g32", "g64", "g96", "g256", "g0"], ["zeros"], ["scales16", "scales32"]]


def side(rng, longest):
    """Short ones are as likely as long ones, and most are aligned."""
    length = int(np.exp(rng.uniform(0, np.log(longest))))
    return length if rng.random() < 0.3 else -(-length // 8) * 8


def words(rng, options):
    return " ".join(rng.choice(choices) for choices in options if rng.random() < 0.45)


def check_product(rng, implementation, prepare):
    groups = side(rng, 2000 if rng.random() < 0.1 else 40)
    longest = 40 if groups > 40 else 600
    problem = Problem(side(rng, 1500), side(rng, longest), side(rng, longest), groups, words(rng, OPTIONS))
    function = differentiated.__wrapped__(**problem.options, implementation=implementation)
    for style in STYLES:
        arrays, dy = problem.draw(style)
        prepare()
        assert_matches_oracle(jax.device_get(function(arrays, dy)), arrays, dy, **problem.options, problem=problem)


def check_quantized_product(rng, implementation, prepare):
    format = rng.choice(FORMATS)
    features = f"{format} {words(rng, INT4_OPTIONS) if 'int4' in format else ''} {words(rng, OPTIONS)}"
    features = features.replace("fp16", "") if format == "compressed" else features  # No kernel takes that.
    problem = QuantizedProblem(side(rng, 900), side(rng, 900), side(rng, 400), side(rng, 8), features)
    function = problem.differentiated(implementation=implementation)
    for style in STYLES:
        arguments, numbers, dy = problem.draw_quantized(style)
        prepare()
        problem.assert_right(jax.device_get(function(arguments, dy)), numbers, dy, problem=problem)


def check_layer(rng, implementation, prepare):
    activation = moe_oracle.ACTIVATIONS[rng.choice(len(moe_oracle.ACTIVATIONS))]
    options = {
        "tokens": (side(rng, 400),),
        "h": 8 + side(rng, 300),
        "i": 8 + side(rng, 300),
        "e": 4 + side(rng, 24),
        "top_k": int(rng.integers(1, 5)),
        "activation": activation,
        "pair": "glu" in str(activation).lower() and rng.random() < 0.5,
        "bias": rng.random() < 0.5,
        "dtype": np.float16 if rng.random() < 0.3 else jnp.bfloat16,
    }
    problem = moe_oracle.make_problem(**options)
    step = jax.jit(moe_oracle.with_gradients(problem.layer(implementation=implementation)))
    routings = moe_oracle.routings(problem)
    for name in rng.choice(list(routings), len(STYLES), replace=False):
        prepare()
        moe_oracle.assert_matches_oracle(routings[name], step(*routings[name].arguments), f"{name}, {options}")


def check_mixed_sizes(rng, implementation, prepare):
    sides = [[side(rng, 300) for _ in range(3)] for _ in range(rng.integers(1, 9))]
    function = jax.jit(lambda xs, ws: jc.multi_matmul(xs, ws, implementation=implementation))
    for _ in STYLES:
        xs, ws = ([np.float16(rng.integers(-2, 3, each[i : i + 2])) for each in sides] for i in (0, 1))
        prepare()
        for y, x, w in zip(function(xs, ws), xs, ws, strict=True):
            assert_close(y, np.float64(x) @ np.float64(w), name=f"one of {sides}")


CHECKS = [*[check_product] * 3, *[check_quantized_product] * 2, *[check_layer] * 2, check_mixed_sizes]
"""Each compiles one program, and checks it on as many draws as there are `STYLES`. `prepare` runs before each."""
