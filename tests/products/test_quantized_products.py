"""FP8 and 4-bit products and their gradients against the float64 oracle, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import custom_calls, operations_of
from product_oracle import assert_close
from product_problems import STYLES
from quantized_problems import QuantizedProblem as Problem
from quantized_problems import exact_in_fp8, random_fp8, random_int4, random_weight

import jax_cutlass as jc
from jax_cutlass._cuda.plans.gpu import forced_family, this_gpu

EVERYTHING = "gather row_scale bias alpha c beta offset"
PROBLEMS = [
    Problem(900, 1040, 328, 4, "fp8 x8 out32"),
    Problem(900, 400, 576, 4, "fp8 x128 gather transposed"),
    Problem(300, 272, 136, 6, f"fp8 {EVERYTHING} scatter"),
    Problem(100, 5000, 72, 2, f"fp8 {EVERYTHING}"),  # k is split.
    Problem(300, 2500, 72, 2, "int4 g96 zeros bias"),
    Problem(300, 2500, 72, 2, f"int4 g32 {EVERYTHING}"),
    Problem(90, 131, 43, 5, "fp8 gather unique fp16"),
    Problem(300, 272, 264, 3, "train"),
    Problem(120, 136, 272, 6, f"train {EVERYTHING} unique transposed fp16"),
    Problem(500, 256, 136, 3, "plain w5 transposed c beta fp16"),
    Problem(100, 144, 72, 3, "plain x5 row_scale alpha out32"),
    Problem(100, 144, 72, 3, "plain x5 w5"),
    Problem(900, 704, 328, 4, "int4 out32"),
    Problem(900, 424, 272, 4, "int4 g32 zeros scales16 gather transposed"),
    Problem(300, 400, 136, 6, f"int4 g64 zeros scales32 {EVERYTHING} scatter fp16"),
    Problem(90, 331, 43, 5, "int4 g96 gather unique fp16 scales16"),
    Problem(90, 600, 48, 5, "int4 g0 zeros"),
    Problem(90, 328, 48, 5, "int4 g64 order zeros gather offset"),
    Problem(900, 424, 328, 4, "mxfp4 out32"),
    Problem(300, 400, 136, 6, f"nvfp4 apart {EVERYTHING} scatter"),
    Problem(90, 331, 43, 5, "mxfp4 gather unique fp16"),
    Problem(900, 400, 328, 4, "fp8 channel x8 token gather bias"),
    Problem(300, 272, 136, 6, f"fp8 channel {EVERYTHING} scatter"),
]
EMPTY = [
    Problem(*sizes, features)
    for sizes in [(0, 32, 16, 2), (8, 0, 16, 2), (8, 32, 0, 2), (8, 32, 16, 0)]
    for features in ("int4 g32 bias", "train bias")
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_matches_oracle(problem, implementation, poison_memory):
    function = problem.differentiated(implementation=implementation)
    for style in ("ragged", "wild"):
        arguments, numbers, dy = problem.draw_quantized(style)
        poison_memory()
        problem.assert_right(jax.device_get(function(arguments, dy)), numbers, dy, style=style)


@pytest.mark.parametrize("problem", EMPTY, ids=str)
def test_a_size_of_zero(problem, implementation):
    arguments, numbers, dy = problem.draw_quantized("full")
    problem.assert_right(problem.differentiated(implementation=implementation)(arguments, dy), numbers, dy)


@pytest.mark.parametrize("problem", PROBLEMS + EMPTY, ids=str)
def test_lowers_for_cuda(problem):
    arguments, _, dy = problem.draw_quantized("full")
    assert custom_calls(problem.differentiated(implementation="cutlass"), arguments, dy) or problem in EMPTY


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        # Rings wrap around, and tiles are whole, half and partial.
        pytest.param(Problem(700, 784, 328, 2, "fp8 x8"), marks=pytest.mark.simulated),
        Problem(400, 272, 136, 4, "fp8 x128 gather row_scale bias32 alpha offset fp16"),
        Problem(150, 131, 43, 3, "train bias"),
        Problem(20, 0, 16, 2, "fp8 bias"),
        # Clusters take several tiles, and get to the end of the next while they hold a stage of the last.
        *(Problem(9000, k, 520, 5, "fp8 x8") for k in (64, 256, 528)),
        # With no scale along k, steps go in pairs.
        *(Problem(9000, k, 520, 5, "fp8 channel x8 token") for k in (64, 256, 272)),
        Problem(500, 784, 328, 2, "fp8 channel x8 token gather bias"),
        Problem(500, 720, 328, 2, "fp8 tensor x8 token fp16"),
        Problem(500, 272, 328, 2, "fp8 channel x8"),
    ],
    ids=str,
)
def test_the_unswapped_main_loop(problem, poison_memory):
    function = problem.differentiated(implementation="cutlass")
    for style in ("wild", "one group"):
        arguments, numbers, dy = problem.draw_quantized(style)
        poison_memory()
        with forced_family("large"):
            problem.assert_right(jax.device_get(function(arguments, dy)), numbers, dy, style=style)


@pytest.mark.parametrize(("features", "unswapped"), [("gather bias", 1), ("out32", 0), ("c", 0), ("unique", 0)])
def test_the_unswapped_main_loop_takes_only_plain_results(features, unswapped):
    problem = Problem(300, 256, 128, 2, f"fp8 x8 {features}")
    with forced_family("large"):
        (call,) = custom_calls(
            functools.partial(jc.grouped_matmul, **problem.options), **problem.draw_quantized("full")[0]
        )
    assert f"unswapped = {unswapped}" in call


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("features", ["fp8 bias", f"fp8 channel {EVERYTHING} unique"])
def test_few_rows_pad_only_the_weights_that_they_use(features):
    problem = Problem(6, 136, 24, 12, features)
    function = jax.jit(functools.partial(jc.grouped_matmul, **problem.options, implementation="cutlass"))
    for style in STYLES:
        arguments, numbers, dy = problem.draw_quantized(style)
        problem.assert_right({"y": jax.device_get(function(**arguments))}, numbers, dy, style=style)
    (call,) = custom_calls(function, **arguments)
    assert "tensor<6x24x144xf8E4M3FN>" in call


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(("m", "transpose_w"), [(5, True), (140, False)])
def test_a_dense_product_of_plain_e4m3_runs_with_unit_scales(m, transpose_w):
    rng = np.random.default_rng(m)
    x, w = (rng.integers(-3, 4, shape).astype(jnp.float8_e4m3fn) for shape in ((m, 264), (264, 40)))
    product = functools.partial(jc.matmul, transpose_w=transpose_w, out_dtype=jnp.float32, implementation="cutlass")
    stored = w.T if transpose_w else w
    assert_close(product(x, stored), np.float64(x) @ np.float64(w))
    assert ("w_channel_scales" in custom_calls(product, x, stored)[0]) == this_gpu().has_wgmma


def row_errors(got, want):
    return np.linalg.norm(np.float64(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)


def test_long_fp8_sums_stay_accurate(implementation):
    rng = np.random.default_rng(0)
    x, x_numbers = random_fp8(rng, np.ones((2, 20, 7168)), (1, 128), -1)
    w, w_numbers = random_fp8(rng, np.ones((7168, 256)), (128, 128), -2)
    y = jax.jit(functools.partial(jc.matmul, out_dtype=jnp.float32, implementation=implementation))(x, w)
    assert row_errors(y, x_numbers @ w_numbers).max() < 2e-3


def test_long_fp8_sums_with_no_scale_along_k_stay_accurate(implementation):
    rng = np.random.default_rng(0)
    x, x_numbers = random_fp8(rng, np.ones((4352, 1024)), (1, None), -1)
    w, w_numbers = random_fp8(rng, np.ones((1024, 512)), (1, None), -2)
    y = jax.jit(functools.partial(jc.matmul, out_dtype=jnp.float16, implementation=implementation))(x, w)
    assert row_errors(y, x_numbers @ w_numbers).max() < 1e-3


@pytest.mark.parametrize("transpose_w", [False, True])
def test_dense_training_is_fp8_but_for_the_weight_s_gradient(implementation, transpose_w):
    rng = np.random.default_rng(0)
    x, w, dy = (exact_in_fp8(rng, np.ones(shape, jnp.bfloat16)) for shape in [(200, 272), (272, 136), (200, 136)])

    def step(x, w, implementation=implementation):
        options = {"transpose_w": transpose_w, "quantize": "fp8", "implementation": implementation}
        y, pull = jax.vjp(lambda x, w: jc.matmul(x, w.T if transpose_w else w, **options), x, w)
        return y, *pull(dy)

    x64, w64, dy64 = map(np.float64, (x, w, dy))
    for got, want in zip(jax.jit(step)(x, w), (x64 @ w64, dy64 @ w64.T, x64.T @ dy64), strict=True):
        assert row_errors(got, want).max() < 4e-3
    products = [
        call for call in custom_calls(lambda x, w: step(x, w, "cutlass"), x, w) if "quantize" not in operations_of(call)
    ]
    assert sorted("f8E4M3FN" in call for call in products) == [False, True, True]


@pytest.mark.parametrize("features", ["fp8", "int4 g32 zeros"])
def test_vmap_and_scan_over_stacked_weights(implementation, features):
    rng = np.random.default_rng(0)
    x = exact_in_fp8(rng, np.ones((3, 5, 160), jnp.bfloat16))
    w, numbers = random_weight(rng, np.ones((3, 160, 48)), features)
    product = functools.partial(jc.matmul, implementation=implementation)

    @jax.jit
    def run(x, w):
        first = jax.tree.map(lambda leaf: leaf[0], w)
        scanned = jax.lax.map(lambda pair: product(*pair), (x, w))
        return jax.vmap(product)(x, w), scanned, jax.vmap(product, (0, None))(x, first)

    for got, weights in zip(run(x, w), (numbers, numbers, numbers[0]), strict=True):
        assert row_errors(got, np.float64(x) @ weights).max() < 6e-3


def test_a_zero_block_gives_zero(implementation):
    w, x = np.zeros((256, 256), jnp.bfloat16), np.zeros((2, 256), jnp.bfloat16)
    w[0, 0], x[0] = 1, 1

    def step(x, w):
        y, pull = jax.vjp(functools.partial(jc.matmul, quantize="fp8", implementation=implementation), x, w)
        return y, *pull(jnp.zeros_like(y))

    y, dx, dw = jax.jit(step)(x, w)
    assert_close(y, np.arange(512).reshape(2, 256) == 0)
    assert_close(dx, 0)
    assert_close(dw, 0)


def test_tiny_gradients_are_as_accurate_as_large_ones(implementation):
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal((300, 300)).astype(jnp.bfloat16) for _ in range(3))
    product = functools.partial(jc.matmul, quantize="fp8", implementation=implementation)
    gradients = jax.jit(lambda x, w, dy: jax.vjp(product, x, w)[1](dy))
    for size in (1, 1e-12):
        scaled = (np.float32(dy) * size).astype(jnp.bfloat16)
        wanted = np.float64(scaled) @ np.float64(w).T, np.float64(x).T @ np.float64(scaled)
        for got, want in zip(gradients(x, w, scaled), wanted, strict=True):
            assert row_errors(got, want).max() < 0.05


def test_a_partial_scale_block(implementation):
    w = jc.Fp8Array.from_parts(np.ones((128, 576), jnp.float8_e4m3fn), np.float32([[1, 2, 4, 8, 16]]))
    y = jc.matmul(np.ones((1, 128), jnp.bfloat16), w, implementation=implementation)
    assert_close(y[0], 128 * 2 ** (np.arange(576) // 128))


@pytest.mark.parametrize(("scales", "total"), [([1, 2, 4, 8], 480), ([1, -2, 4, -8], -160)])
def test_groups_shorter_than_a_tile(implementation, scales, total):
    w = jc.Int4Array.from_parts(np.full((128, 16), 9), np.float32(scales)[:, None].repeat(16, 1), group_size=32)
    assert_close(jc.matmul(np.ones((1, 128), jnp.bfloat16), w, implementation=implementation), total)


def test_act_order(implementation):
    odd = np.arange(256) % 2
    w = jc.Int4Array.from_parts(np.full((256, 16), 9), np.float32([[1] * 16, [2] * 16]), group_size=128, g_idx=odd)
    assert_close(jc.matmul(odd[None].astype(jnp.bfloat16), w, implementation=implementation), 256)


def test_float16_scales_keep_their_bits_against_bfloat16(implementation):
    # Rounded to bfloat16, this scale would be 1, and the weights 7 instead of 7.03125.
    w = jc.Int4Array.from_parts(np.full((32, 16), 15), np.full((1, 16), 1 + 3 / 1024, np.float16), group_size=32)
    y = jc.matmul(np.ones((1, 32), jnp.bfloat16), w, out_dtype=jnp.float32, implementation=implementation)
    assert_close(y, 32 * 7 * (1 + 3 / 1024), tolerance=0.4)


@pytest.mark.parametrize("m", [4, 4096])
def test_no_forward_call_dequantizes_int4(m):
    w, _ = random_int4(np.random.default_rng(0), np.ones((256, 128)))
    program = jax.jit(jc.matmul).trace(jnp.ones((m, 256), jnp.bfloat16), w).lower(lowering_platforms=("cuda",))
    text = program.as_text()
    assert text.count("custom_call @jax_cutlass_") == 1 and "shift_right" not in text


@pytest.mark.parametrize(
    ("problem", "notes"),
    [
        (Problem(9000, 256, 128, 2, "train"), ["w quantized first, x quantized first, sm90 wgmma fp8", "in 16 bits"]),
        (Problem(2000, 264, 128, 2, "fp8"), ["padded to multiples of 16", "on a transposed copy of w"]),
        (
            Problem(8, 256, 128, 2, "int4 order"),
            ["x permuted first", "streamer wgmma int4", "on a dequantized copy of w"],
        ),
        (Problem(300, 8192, 128, 2, "plain transposed"), ["k split 8 ways"]),
    ],
    ids=["train", "fp8", "act-order", "split"],
)
def test_explain_names_each_extra_pass(problem, notes):
    arguments, _, dy = problem.draw_quantized("full")
    table = str(jc.explain(problem.differentiated(implementation="cutlass"), arguments, dy))
    assert [note for note in notes if note not in table] == []


def test_quantized_weights_get_zero_gradients():
    w, _ = random_fp8(np.random.default_rng(0), np.ones((128, 16)), (128, 128), -2)
    gradient = jax.grad(lambda w: jc.matmul(jnp.ones((2, 128), jnp.bfloat16), w).astype(jnp.float32).sum())(w)
    assert_close(gradient.scales_v1, 0)


ONES = jnp.ones((128, 128), jnp.bfloat16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jc.matmul(ONES, jc.quantize_fp8(ONES), transpose_w=True), ValueError, r"other axis. Pass w.mT"),
        (lambda: jc.matmul(ONES, jc.quantize_int4(ONES).mT), ValueError, r"other axis"),
        (lambda: jc.matmul(ONES, jc.quantize_fp8(ONES, block=(1, 128)).mT), ValueError, r"block=\(128, 128\)"),
        (lambda: jc.matmul(jc.quantize_fp8(ONES), jc.quantize_fp8(ONES)), ValueError, "contract_axis=-1"),
        (lambda: jc.matmul(jc.quantize_fp8(ONES).mT, ONES), TypeError, r"pass quantize_fp8\(w\)"),
        (lambda: jc.matmul(jc.quantize_fp8(ONES).mT, jc.quantize_int4(ONES)), TypeError, "x in 16 bits"),
        (lambda: jc.matmul(jc.quantize_int4(ONES), ONES), TypeError, "x cannot be an Int4Array"),
        (lambda: jc.matmul(ONES, ONES.astype(jnp.float8_e5m2)), TypeError, "share a dtype"),
        (lambda: jc.matmul(ONES, ONES, quantize="int4"), ValueError, "quantize_int4"),
    ],
)
def test_errors_name_the_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()
