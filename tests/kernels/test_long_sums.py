"""Sums so long, beside so few tiles or rows, that they are split."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import bf16, int32
from product_oracle import assert_close, assert_matches_oracle, differentiated
from product_problems import Problem

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_family, this_gpu


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("out_dtype", [jnp.float32, jnp.bfloat16])
def test_a_scatter_whose_rows_crowd_into_a_few(out_dtype, poison_memory):
    # Runs of 128 sorted rows lie inside a sum, start or end with one, or straddle two. The last sum is of dropped rows.
    rng, counts = np.random.default_rng(0), [128, 5, 0, 379, 255, 2, 130, 400]
    scatter = rng.permutation(np.repeat(np.arange(len(counts)), counts)).astype(np.int32)
    x, w = rng.integers(-1, 2, (len(scatter), 8)), rng.integers(-1, 2, (1, 8, 24))
    want = np.zeros((len(counts), 24))
    np.add.at(want, scatter, x @ w[0])
    product = functools.partial(
        jc.grouped_matmul, num_rows=len(counts) - 1, out_dtype=out_dtype, implementation="cutlass"
    )
    poison_memory()
    y = jax.jit(product)(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), np.int32([len(x)]), scatter=scatter)
    assert_close(y, want[:-1].astype(out_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("problem", "note"),
    [
        pytest.param(Problem(80, 4104, 24, 2, "bias alpha c beta"), "k split 8 ways", marks=pytest.mark.simulated),
        (Problem(80, 4104, 24, 2, "gather row_scale transposed fp16"), "k split 8 ways"),
        pytest.param(Problem(8200, 8, 16, 1, ""), "rows split 16 ways", marks=pytest.mark.simulated),
        (Problem(30000, 24, 16, 2, "gather unique offset alpha"), "rows split"),
    ],
    ids=str,
)
def test_few_tiles_share_their_sums(problem, note, poison_memory):
    if not this_gpu().has_wgmma:
        pytest.skip("only Hopper's large kernel splits")
    function = differentiated.__wrapped__(**problem.options, implementation="cutlass")
    for style in ("ragged", "wild"):
        arrays, dy = problem.draw(style)
        poison_memory()
        with forced_family("large"):
            assert note in str(jc.explain(function, arrays, dy))
            assert_matches_oracle(jax.device_get(function(arrays, dy)), arrays, dy, **problem.options, style=style)


@pytest.mark.parametrize(("num_rows", "streams"), [(4096, True), (262144, False)])
def test_the_streamer_searches_only_a_short_result(num_rows, streams):
    product = functools.partial(jc.grouped_matmul, num_rows=num_rows, unique_indices=True, implementation="cutlass")
    (call,) = jc.explain(product, bf16(2048, 512), bf16(128, 512, 128), int32(128), scatter=int32(2048))
    assert ("streamer" in call.kernel) == streams
