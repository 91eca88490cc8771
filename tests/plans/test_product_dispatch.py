"""Which implementation runs, and how a caller finds out."""

import ctypes
import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_lowering import bf16, custom_calls, int32
from product_oracle import assert_close, differentiated
from product_problems import Problem

import jax_cutlass as jc
from jax_cutlass._core import extension

X, W, SIZES = np.ones((512, 64), jnp.bfloat16), np.ones((2, 64, 64), jnp.bfloat16), np.array([200, 312], np.int32)
FLOAT32 = X.astype(np.float32), W.astype(np.float32), SIZES
highest = functools.partial(jax.default_matmul_precision, "highest")
forced = functools.partial(jc.grouped_matmul, implementation="cutlass")


def test_the_public_names():
    public = {name for name in vars(jc) if not name.startswith("_")}
    assert public - {"flax"} == set(jc.__all__)


@pytest.mark.parametrize(("requested", "calls"), [(None, 1), ("cutlass", 1), ("xla", 0)])
def test_a_grouped_product_runs_the_kernels(requested, calls):
    for product in (jc.grouped_matmul, jc.ragged_dot):
        assert len(custom_calls(functools.partial(product, implementation=requested), X, W, SIZES)) == calls


@pytest.mark.parametrize("features", ["", "transposed", "unique offset alpha", "gather atomic fp16"])
def test_the_backward_pass_is_two_calls_and_no_transposed_copy(features):
    problem = Problem(512, 64, 128, 2, features)
    arrays, dy = problem.draw("full")
    alpha = {"alpha": arrays.pop("alpha")} if "alpha" in arrays else {}
    function = differentiated(**problem.options, **jax.tree.map(float, alpha))
    assert len(custom_calls(function, arrays, dy)) == 3
    assert "stablehlo.transpose" not in function.trace(arrays, dy).lower(lowering_platforms=("cuda",)).as_text()


def test_an_unused_gradient_is_not_computed():
    (call,) = custom_calls(jax.grad(lambda w: forced(X, w, SIZES).sum()), W)
    assert "weight_gradient" in call


def test_a_large_dense_product_goes_to_xla_silently():
    assert custom_calls(jax.value_and_grad(lambda x, w: jc.matmul(x, w).sum(), (0, 1)), X, W[0]) == []
    assert len(custom_calls(functools.partial(jc.matmul, implementation="cutlass"), X, W[0])) == 1


def test_xla_is_handed_the_dot_of_jnp_dot():
    def dot_of(function):
        operands = jax.ShapeDtypeStruct((64, 512), jnp.bfloat16), jax.ShapeDtypeStruct((512, 256), jnp.bfloat16)
        text = jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        return [line.split(", ", 2)[2] for line in text.splitlines() if "dot_general" in line]

    assert len(dot_of(jnp.dot)) == 1 and dot_of(jc.matmul) == dot_of(jnp.dot)


def test_a_batch_of_dense_products_is_one_call_if_few_rows_meet_large_weights():
    batched = functools.partial(jc.dot_general, dimension_numbers=(((2,), (1,)), ((0,), (0,))))
    for product in (batched, jax.vmap(jc.matmul)):
        (call,) = custom_calls(product, bf16(4, 32, 2048), bf16(4, 2048, 2048))
        assert "tensor<128x2048xbf16>, tensor<4x2048x2048xbf16>" in call
        for batch, m, side in (4, 33, 2048), (3, 8, 2048), (16384, 32, 32):
            assert custom_calls(product, bf16(batch, m, side), bf16(batch, side, side)) == []


@pytest.mark.parametrize(("m", "k_axis", "calls"), [(32, 1, 1), (32, 0, 0), (4096, 1, 1)])
def test_plain_fp8_goes_to_lax_s_own_dot_unless_the_weight_is_large_with_k_last(m, k_axis, calls):
    x, w = (jax.ShapeDtypeStruct((rows, 4096), jnp.float8_e4m3fn) for rows in (m, 4096))
    options = {"dimension_numbers": (((1,), (k_axis,)), ((), ())), "preferred_element_type": jnp.bfloat16}

    def dots(product):
        lowered = jax.jit(functools.partial(product, **options)).trace(x, w).lower(lowering_platforms=("cuda",))
        return [line.split(",", 2)[2] for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]

    assert len(custom_calls(functools.partial(jc.dot_general, **options), x, w)) == calls
    assert dots(jc.dot_general) == ([] if calls else dots(functools.partial(jax.lax.dot_general, precision="highest")))
    assert len(custom_calls(jc.matmul, x, w)) == 1


@pytest.mark.parametrize(("m", "k", "calls"), [(8192, 512, 1), (8192, 16384, 0), (128, 512, 0)])
def test_a_bias_stays_in_the_kernel_where_xla_s_pass_over_float32_sums_would_cost_more(m, k, calls):
    operands = bf16(m, k), bf16(k, 4096)
    assert len(custom_calls(jc.matmul, *operands, bias=bf16(4096))) == calls
    assert custom_calls(jc.matmul, *operands) == []


def test_a_fallback_warns_once_with_the_remedy():
    with highest(), pytest.warns(jc.FallbackWarning, match="in TF32: leave it out") as caught:
        assert custom_calls(jax.value_and_grad(lambda *args: jc.grouped_matmul(*args).sum(), (0, 1)), *FLOAT32) == []
    assert len(caught) == 1


def test_the_portable_path_is_silent_on_request_and_on_cpu():
    with highest(), warnings.catch_warnings(action="error"):
        assert custom_calls(functools.partial(jc.grouped_matmul, implementation="xla"), *FLOAT32) == []
        assert_close(jc.grouped_matmul(*FLOAT32), 64)


def test_forcing_the_kernels_raises_with_the_reason():
    with pytest.raises(ValueError, match="not float32: cast them"):
        jax.eval_shape(forced, FLOAT32[0], jax.eval_shape(jc.quantize_int4, bf16(2, 64, 64)), SIZES)
    with pytest.raises(RuntimeError, match="not on a CUDA device"):
        forced(X, W, SIZES)


def test_an_older_card_falls_back(monkeypatch):
    card = type("Device", (), {"compute_capability": "7.5", "device_kind": "Tesla T4"})
    monkeypatch.setattr(extension, "cuda_devices", lambda: [card])
    with pytest.warns(jc.FallbackWarning, match="Tesla T4 has 7.5: use an Ampere card"):
        assert custom_calls(lambda *args: jc.grouped_matmul(*args), X, W, SIZES) == []
    with pytest.raises(RuntimeError, match=r"compute capability 8\.0 or later"):
        custom_calls(lambda *args: forced(*args), X, W, SIZES)


def test_an_old_driver_falls_back(monkeypatch):
    def report_cuda_12(version):
        version._obj.value = 12080

    monkeypatch.setattr(extension, "cuda_devices", lambda: [types.SimpleNamespace(compute_capability="9.0")])
    monkeypatch.setattr(extension, "register", lambda: None)
    monkeypatch.setattr(extension, "build_info", lambda: {"cuda": "13.0"})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: types.SimpleNamespace(cuDriverGetVersion=report_cuda_12))
    with pytest.warns(jc.FallbackWarning, match="supports CUDA 12: upgrade the driver"):
        assert custom_calls(lambda *args: jc.grouped_matmul(*args), X, W, SIZES) == []


def test_too_long_an_axis_is_refused_while_tracing():
    assert jax.eval_shape(forced, bf16(2**27, 64), W, SIZES).shape == (2**27, 64)
    with pytest.raises(ValueError, match=r"up to 2\*\*27 long, and x has shape \(134217729, 64\): split it"):
        jax.eval_shape(forced, bf16(2**27 + 1, 64), W, SIZES)
    with pytest.warns(jc.FallbackWarning, match="the result has shape"):
        scattered = functools.partial(jc.grouped_matmul, scatter=np.arange(len(X)), num_rows=2**28)
        assert custom_calls(scattered, X, W, SIZES) == []


def test_explain_lists_nested_calls_as_a_table():
    def model(x, w, label):
        assert label == "static"
        return jax.lax.scan(lambda x, _: (jax.jit(forced)(x, w, SIZES), None), jc.matmul(x, w[0]), length=2)

    dense, grouped = calls = jc.explain(model, jax.ShapeDtypeStruct(X.shape, X.dtype), W, "static")
    assert (dense.op, dense.implementation, dense.kernel) == ("grouped_product", "xla", "portable")
    assert grouped.shapes == "x=bfloat16[512,64] w=bfloat16[2,64,64] group_sizes=int32[2]"
    assert grouped.reason.startswith("will raise")
    header, *rows = str(calls).splitlines()
    assert header.split() == ["op", "shapes", "implementation", "kernel", "reason"]
    assert rows[1].index("will raise") == header.index("reason")


@pytest.mark.gpu
@pytest.mark.not_simulated
def test_the_default_on_a_gpu():
    (call,) = jc.explain(jc.grouped_matmul, X, W, SIZES)
    assert call.implementation == "cutlass", call
    assert_close(jc.grouped_matmul(X, W, SIZES), 64)
    assert "tf32" in jc.explain(jc.grouped_matmul, *FLOAT32)[0].kernel
    with highest(), pytest.warns(jc.FallbackWarning, match="float32"):
        jax.jit(jc.grouped_matmul).lower(*FLOAT32)


@pytest.mark.parametrize(
    ("shape", "cut", "is_copied"),
    [
        ((4099,), lambda a, i: a[3:], True),
        ((4099,), lambda a, i: a[:-3], True),
        ((4104,), lambda a, i: a[8:], False),
        ((1, 4100), lambda a, i: jnp.split(a, [4], -1)[1], True),
        ((8192,), lambda a, i: jax.lax.dynamic_slice(a, (i,), (4096,)), True),
        ((3, 64, 64), lambda a, i: a[i], False),
    ],
)
def test_xla_copies_a_slice_that_may_start_at_an_odd_address(shape, cut, is_copied):
    def product(x, whole, i):
        return jc.matmul(x, cut(whole, i).reshape(64, 64), implementation="cutlass")

    text = jax.jit(product).trace(bf16(4, 64), bf16(*shape), int32()).lower(lowering_platforms=("cuda",)).as_text()
    assert any("optimization_barrier" in line and "64x64xbf16" in line for line in text.splitlines()) == is_copied


def test_a_mapped_grouped_product_has_no_loop():
    mapped = jax.jit(jax.vmap(jc.grouped_matmul, (0, None, 0)))
    traced = mapped.trace(bf16(11, 25, 128), bf16(56, 128, 128), int32(11, 56))
    assert "while" not in traced.lower(lowering_platforms=("cuda",)).as_text()
