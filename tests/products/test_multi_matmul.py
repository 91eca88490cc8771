"""`multi_matmul`. The numbers are small integers, so every result is exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from product_lowering import bf16, custom_calls, launches
from product_oracle import assert_close

import jax_cutlass as jc
from jax_cutlass._cuda.multi import PROBLEMS_PER_LAUNCH

SIZES = [(72, 200, 136), (131, 43, 75), (1, 1, 1), (0, 8, 8), (5, 0, 3), (9, 8, 0), (16, 64, 33), (65, 7, 8)]


@pytest.fixture(params=["xla", pytest.param("cutlass", marks=[pytest.mark.gpu, pytest.mark.simulated])])
def multi(request):
    return functools.partial(jc.multi_matmul, implementation=request.param)


def draw(sizes, seed=0):
    """`(xs, ws, dys)`, in float64."""
    rng = np.random.default_rng(seed)
    shapes = zip(*(((m, k), (k, n), (m, n)) for m, k, n in sizes), strict=True)
    return [[np.float64(rng.integers(-1, 2, shape)) for shape in each] for each in shapes]


def cast(tree, dtype=np.float16):
    return jax.tree.map(lambda array: array.astype(dtype), tree)


def assert_all_equal(got, want):
    for i, (actual, expected) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        assert_close(actual, expected, name=f"array {i}")


def expected(xs, ws, dys):
    triples = list(zip(xs, ws, dys, strict=True))
    return [x @ w for x, w, _ in triples], [dy @ w.T for _, w, dy in triples], [x.T @ dy for x, _, dy in triples]


def with_gradients(multi):
    def function(xs, ws, dys):
        ys, pull = jax.vjp(multi, xs, ws)
        return ys, *pull(dys)

    return jax.jit(function)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(jnp.bfloat16, None), (jnp.float16, jnp.float32)])
def test_results_and_gradients(multi, dtype, out_dtype, poison_memory):
    xs, ws, dys = draw(SIZES)
    function = with_gradients(functools.partial(multi, out_dtype=out_dtype))
    poison_memory()
    got = function(cast(xs, dtype), cast(ws, dtype), cast(dys, out_dtype or dtype))
    assert [arrays[0].dtype for arrays in got] == [out_dtype or dtype, dtype, dtype]
    assert_all_equal(got, expected(xs, ws, dys))


def test_replay_reads_new_buffers(multi):
    # Even one call makes a CUDA graph.
    options = {"xla_gpu_graph_min_graph_size": 1} if multi.keywords["implementation"] == "cutlass" else {}
    compiled, kept = with_gradients(multi).lower(*cast(draw(SIZES[1:]))).compile(options), []
    for seed in range(6):
        placed = jax.device_put(cast(numbers := draw(SIZES[1:], seed)))
        assert_all_equal(compiled(*placed), expected(*numbers))
        kept += [placed] * (seed < 3)  # At first the buffers move. Later ones come back to the same addresses.


@pytest.mark.gpu
@pytest.mark.simulated
def test_more_problems_than_a_launch_holds():
    xs, ws, _ = draw([(1 + i % 3, 8, 8 + i % 2) for i in range(PROBLEMS_PER_LAUNCH + 2)])
    got = jax.jit(functools.partial(jc.multi_matmul, implementation="cutlass"))(cast(xs), cast(ws))
    assert_all_equal(got, list(map(np.matmul, xs, ws)))


def test_only_some_factors_are_differentiated(multi):
    (x0, x1, x2), (w0, w1, w2), _ = draw([(5, 8, 3), (4, 3, 8), (2, 2, 2)])

    def loss(x, w):
        ys = multi([x, *cast([x1, x2])], [cast(w0), w, cast(w2)])
        return sum(y.sum() for y in ys)

    got = jax.jit(jax.grad(loss, (0, 1)))(*cast([x0, w1]))
    assert_all_equal(got, [np.ones((5, 3)) @ w0.T, x1.T @ np.ones((4, 8))])


def test_second_derivatives(multi):
    xs, ws, _ = draw([(5, 8, 3), (4, 3, 6)])

    def second(products):
        def squares(arrays):
            return sum((array.astype(jnp.float32) ** 2).sum() for array in jax.tree.leaves(arrays)) / 2

        return jax.jit(jax.grad(lambda pair: squares(jax.grad(lambda pair: squares(products(*pair)))(pair))))

    with jax.default_device(jax.devices("cpu")[0]):
        want = second(lambda xs, ws: list(map(jnp.matmul, xs, ws)))(cast((xs, ws), np.float32))
    assert_all_equal(second(multi)(cast((xs, ws))), want)


def test_leading_axes_mixed_dtypes_and_vmap(multi):
    rng = np.random.default_rng(0)
    xs = [np.float64(rng.integers(-2, 3, shape)) for shape in [(3, 2, 5, 8), (3, 7)]]
    ws = [np.float64(rng.integers(-2, 3, shape)) for shape in [(8, 4), (7, 9)]]
    mixed = [[cast(first), cast(second, jnp.bfloat16)] for first, second in (xs, ws)]
    for function in (multi, jax.vmap(multi, (0, None))):
        got = jax.jit(function)(*mixed)
        assert [y.dtype for y in got] == [jnp.float16, jnp.bfloat16]
        assert_all_equal(got, list(map(np.matmul, xs, ws)))
    assert multi([], []) == []


def test_a_sharded_pair_keeps_its_sharding():
    xs, ws, _ = draw([(8, 4, 6), (3, 5, 2)])
    with jax.set_mesh(
        jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    ):
        got = jax.jit(jc.multi_matmul)([jax.device_put(cast(xs[0]), P("data")), cast(xs[1])], cast(ws))
    assert got[0].sharding.spec[0] == "data"
    assert_all_equal(got, list(map(np.matmul, xs, ws)))


def test_each_pass_is_one_call_and_copies_nothing():
    sides = np.random.default_rng(0).integers(16, 513, (64, 3)).tolist()
    arguments = [[bf16(side[a], side[b]) for side in sides] for a, b in ((0, 1), (1, 2), (0, 2))]
    assert launches(with_gradients(jc.multi_matmul), *arguments) == ["multi_product"] * 3


def test_a_large_pair_runs_alone():
    xs, ws = [bf16(8, 8), bf16(1, 4096), bf16(2048, 2048)], [bf16(8, 8), bf16(4096, 4096), bf16(2048, 2048)]
    assert sorted(launches(jc.multi_matmul, xs, ws)) == ["dot", "multi_product", "streamed_product"]


def test_float32_falls_back_with_a_warning():
    with pytest.warns(jc.FallbackWarning, match="not float32"):
        assert custom_calls(jc.multi_matmul, [np.ones((2, 2), np.float32)], [np.ones((2, 2), np.float32)]) == []


A = np.ones((4, 8), np.float16)


@pytest.mark.parametrize(
    ("xs", "ws", "error", "message"),
    [
        ([A, A], [A.T], ValueError, "equally long, got 2 and 1"),
        ([A, A], [A.T, A], ValueError, r"xs\[1\] must have shape \[\.\.\., 4\]"),
        ([A[0, 0]], [A], ValueError, r"xs\[0\] must have shape"),
        ([A], [A[0]], ValueError, r"ws\[0\] must have shape \[k, n\]"),
        ([A], [np.float32(A.T)], TypeError, r"xs\[0\] and ws\[0\] must share a dtype"),
        ([np.int32(A)], [A.T], TypeError, r"xs\[0\] must be bfloat16"),
        (None, [], TypeError, "xs must be a list of arrays"),
    ],
)
def test_errors_name_the_pair(xs, ws, error, message):
    with pytest.raises(error, match=message):
        jc.multi_matmul(xs, ws)


def test_quantized_weights_and_bad_options_are_refused():
    with pytest.raises(TypeError, match=r"ws\[0\] is an Int4Array.*use matmul"):
        jc.multi_matmul([A], [jc.quantize_int4(A.T)])
    with pytest.raises(ValueError, match="implementation must be"):
        jc.multi_matmul([A], [A.T], implementation="cuda")
