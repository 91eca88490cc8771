"""The tiled kernels: every variant in each of its roles, and the scheduler on very many groups."""

import jax
import jax.numpy as jnp
import moe_oracle
import numpy as np
import pytest
from product_oracle import assert_close, assert_matches_oracle, differentiated
from product_problems import Problem
from quantized_problems import QuantizedProblem

import jax_cutlass as jc
from jax_cutlass._core.extension import cuda_devices
from jax_cutlass._cuda.plans import variants
from jax_cutlass._cuda.plans.gpu import forced_capability, forced_family, this_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.capability("8.6")]

EVERYTHING = "gather row_scale bias alpha c beta offset"


@pytest.fixture(autouse=True)
def _not_on_the_streamer():
    with forced_family("large"):
        yield


@pytest.fixture(
    params=[variant for variant in variants.TILED if not (variant.is_quantized or variant.is_tf32)],
    ids=lambda variant: "x".join(map(str, (*variant[:3], variant.vector))),
)
def variant(request, monkeypatch):
    """Makes it the only one whose loads have its width."""
    others = [variant for variant in variants.TILED if variant.vector != request.param.vector]
    monkeypatch.setattr(variants, "TILED", (request.param, *others))
    return request.param


def check(problem, poison_memory, styles=("ragged", "wild")):
    function = differentiated.__wrapped__(**problem.options, implementation="cutlass")  # Planned afresh
    for style in styles:
        arrays, dy = problem.draw(style)
        poison_memory()
        assert_matches_oracle(jax.device_get(function(arrays, dy)), arrays, dy, **problem.options, style=style)


@pytest.mark.parametrize("features", ["gather unique c", "transposed atomic fp16 out32"])
def test_every_variant(variant, features, poison_memory):
    # Rings that wrap around, and two tiles, one of them partial, along every dimension of all three products.
    short = 8 if variant.vector == 8 else 5
    k = max(6 * variant.depth, variant.tokens + 16) - short
    check(Problem(2 * k + 13, k, variant.channels + 16 - short, 2, features), poison_memory)


def test_every_variant_in_a_layer(variant):
    odd, pair = variant.vector == 1, variant.tokens % 64 == 0
    sizes = {"tokens": (variant.tokens + 9,), "h": 40 - odd, "i": variant.channels + 8 - odd, "e": 2}
    problem = moe_oracle.routings(moe_oracle.make_problem(**sizes, bias=True, pair=pair))["sentinel ids"]
    step = jax.jit(moe_oracle.with_gradients(problem.layer(implementation="cutlass")))
    moe_oracle.assert_matches_oracle(problem, step(*problem.arguments))


@pytest.mark.parametrize(
    "problem",
    [
        Problem(90, 43, 1001, 4, f"{EVERYTHING} scatter"),
        Problem(90, 24, 75, 4, f"{EVERYTHING} atomic transposed"),
        Problem(90, 24, 72, 4, "bias32 c32 beta out32 offset"),
        Problem(90, 3, 2, 40, "gather unique fp16"),
        Problem(520, 259, 257, 1, "bias"),  # Padded
    ],
    ids=str,
)
def test_fused_features(problem, poison_memory):
    check(problem, poison_memory, ("wild", "one group"))


@pytest.mark.parametrize(
    ("capability", "features"),
    [
        ("8.6", "int4 g32 zeros scales32 gather bias"),
        ("8.6", "int4 fp16 unique"),
        ("8.6", "fp8 x8 gather out32"),
        ("8.9", "fp8 x128 gather fp16"),
        ("8.9", "train row_scale"),
        ("8.6", "plain w5 c beta"),
    ],
)
def test_quantized_formats(capability, features, poison_memory):
    with forced_capability(None):
        if capability == "8.9" and cuda_devices() and not this_gpu().has_fp8:
            pytest.skip("this card has no FP8 tensor cores")
    problem = QuantizedProblem(200, 400, 136, 2, features)
    function = problem.differentiated(implementation="cutlass")
    for style in ("wild", "one group"):
        arguments, numbers, dy = problem.draw_quantized(style)
        poison_memory()
        with forced_capability(capability):
            problem.assert_right(jax.device_get(function(arguments, dy)), numbers, dy, style=style)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("family", [None, "large"])
def test_every_fp8_number_is_widened_exactly(dtype, family):
    values = np.zeros((16, 256), jnp.float8_e4m3fn)
    values[0] = np.arange(256, dtype=np.uint8).view(values.dtype)
    w = jc.Fp8Array.from_parts(values, np.ones((1, 2), np.float32))
    with forced_family(family):
        y = jc.matmul(np.full((1, 16), 448, dtype), w, out_dtype=jnp.float32, implementation="cutlass")
    assert_close(y[0], 448 * np.float64(values[0]))


def test_a_hundred_thousand_groups():
    g, k, n, rng = 100_000, 4, 8, np.random.default_rng(0)
    # Without a GPU, only some of the groups have rows.
    sizes = rng.integers(1, 20, g, np.int32) * (rng.random(g) < (0.9 if cuda_devices() else 0.01))
    groups = np.repeat(np.arange(g), sizes)
    x, w = rng.integers(-3, 4, (len(groups) + 50, k)), rng.integers(-3, 4, (g, k, n))
    y = jc.grouped_matmul(np.float16(x), np.float16(w), sizes, implementation="cutlass")
    assert_close(y, np.pad(np.einsum("mk,mkn->mn", x[:-50], w[groups]), ((0, 50), (0, 0))))


@pytest.mark.parametrize("features", [f"{EVERYTHING} atomic", "atomic bias32 transposed fp16"])
@pytest.mark.parametrize("rows", [3, 24])
def test_tiny_groups_add_up_atomically(rows, features, poison_memory):
    check(Problem(1030 * rows, 8, 72, 1030, features), poison_memory, ("ragged", "wild"))


def test_more_tiny_tiles_than_blocks(poison_memory):
    groups = 64 * this_gpu().multiprocessors + 100 if cuda_devices() else 1100
    check(Problem(3 * groups, 8, 16, groups, "gather atomic offset"), poison_memory, ("ragged",))
