"""The kernels that quantize, requantize and dequantize weights give the portable path's bits, padding included."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from product_lowering import bf16, custom_calls, operations_of
from quantized_problems import random_weight

import jax_cutlass as jc
from jax_cutlass._core.extension import cuda_devices
from jax_cutlass._formats.fp4 import QuantizeFp4

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
WHOLE, PARTIAL = (2, 384, 128), (2, 300, 75)

QUANTIZERS = {
    "int4": jc.quantize_int4,
    "int4 g32 zeros": functools.partial(jc.quantize_int4, group_size=32, symmetric=False),
    "int4 g64": functools.partial(jc.quantize_int4, group_size=64),
    "int4 g96 zeros": functools.partial(jc.quantize_int4, group_size=96, symmetric=False),
    "int4 g256": functools.partial(jc.quantize_int4, group_size=256),
    "int4 channel": functools.partial(jc.quantize_int4, group_size=None),
    "mxfp4": jc.quantize_fp4,
    "nvfp4": functools.partial(jc.quantize_fp4, format="nvfp4"),
    "fp8 channel": functools.partial(jc.quantize_fp8, block=(1, None)),
}


def awkward_floats(shape, dtype, scale=1.0):
    """Channels of many sizes, some of zeros, of one sign or of ties, and a few numbers that are not finite."""
    rng = np.random.default_rng(0)
    w = scale * rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 3, shape[-1])
    w[..., 0], w[..., 1], w[..., 2], w[..., 3] = 0, -0.0, abs(w[..., 2]), -abs(w[..., 3])
    w[..., 4] = scale * rng.integers(-16, 15, shape[:-1]) * 0.375
    w[0, ..., 5, 6], w[0, ..., shape[-2] // 2, 7], w[0, ..., -1, 8] = np.nan, np.inf, -np.inf
    return w.astype(dtype)


def assert_same_bits(function, *arguments, implementation="cutlass"):
    """The portable path runs on a CPU. Only a NaN's sign and payload may differ."""
    got = jax.jit(functools.partial(function, implementation=implementation))(*arguments)
    on_cpu = jax.device_put(arguments, jax.devices("cpu")[0])
    want = jax.jit(functools.partial(function, implementation="xla"))(*on_cpu)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for one, other in zip(*map(jax.tree.leaves, jax.device_get((got, want))), strict=True):
        assert one.dtype == other.dtype
        with np.errstate(invalid="ignore"):
            bits = [np.where(np.isnan(np.float64(a)), -1, np.int64(a.view(f"u{a.itemsize}"))) for a in (one, other)]
        np.testing.assert_array_equal(*bits)
    return got


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [
        ("int4", WHOLE, BF16),
        ("int4 g32 zeros", PARTIAL, F32),
        ("int4 g64", PARTIAL, F16),
        ("int4 g96 zeros", PARTIAL, BF16),
        ("int4 g256", WHOLE, F32),
        ("int4 channel", PARTIAL, BF16),
        ("mxfp4", PARTIAL, BF16),
        ("nvfp4", PARTIAL, F32),
        ("fp8 channel", PARTIAL, BF16),
    ],
)
def test_quantizing(format, shape, dtype, poison_memory):
    poison_memory()
    assert_same_bits(QUANTIZERS[format], awkward_floats(shape, dtype))


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("features", "shape", "dtype", "k_last"),
    [
        ("int4", WHOLE, BF16, False),
        ("int4 g32 zeros scales32", PARTIAL, F16, True),
        ("int4 g0 scales16", PARTIAL, F32, False),
        ("int4 g64 order zeros", PARTIAL, BF16, True),
        ("mxfp4", PARTIAL, F32, True),
        ("nvfp4 apart", PARTIAL, BF16, False),
    ],
)
def test_requantizing_and_dequantizing(features, shape, dtype, k_last, poison_memory):
    q, numbers = random_weight(np.random.default_rng(0), np.zeros(shape, np.float32), features)
    w = awkward_floats(shape, dtype, numbers.std())
    if k_last:
        q, w, numbers = q.mT, w.mT, numbers.mT
    poison_memory()
    _, floats = assert_same_bits(lambda q, w, **how: (q.requantize(w, **how), q.dequantize(dtype, **how)), q, w)
    np.testing.assert_allclose(np.float64(floats), numbers, rtol=float(jnp.finfo(dtype).eps), atol=1e-7)


def round_trip(quantize, w, **how):
    return quantize(w, **how).requantize(w / 2, **how).dequantize(BF16, **how)


@pytest.mark.gpu
@pytest.mark.simulated
def test_under_vmap():
    w = awkward_floats((2, 1, 64, 16), BF16)
    q, _ = random_weight(np.random.default_rng(0), np.zeros(w.shape[1:], np.float32), "int4 g32")

    def mapped(q, w, **how):
        return jax.vmap(lambda w: q.requantize(w, **how).dequantize(**how), 1)(w)

    assert_same_bits(mapped, q, w.swapaxes(0, 1))


@pytest.mark.gpu
@pytest.mark.simulated
def test_nvfp4_on_the_scale_that_several_devices_found():
    def quantize(w, scale, implementation):
        return QuantizeFp4(implementation=implementation, format="nvfp4")(w=w, global_scale=scale)

    assert_same_bits(quantize, awkward_floats((2, 48, 16), BF16), np.float32([0.01, 0.3]))


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("shape", [(0, 64, 16), (2, 0, 16)])
def test_empty_weights(shape):
    def convert(w, **how):
        return round_trip(QUANTIZERS["nvfp4"], w, **how), QUANTIZERS["fp8 channel"](w, **how)

    assert [result.shape for result in assert_same_bits(convert, np.zeros(shape, BF16))] == [shape, shape]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4 g256", "nvfp4", "fp8 channel"])
def test_blocks_that_wait_for_others_on_a_full_card(format):
    shape = (4, 2048, 2048) if cuda_devices() else WHOLE
    w = np.resize(np.random.default_rng(0).standard_normal(262_139, np.float32), shape)
    assert_same_bits(QUANTIZERS[format], (w * np.geomspace(1, 9, w.size, dtype=np.float32).reshape(shape)).astype(BF16))


@pytest.mark.gpu
def test_the_portable_path_gives_the_same_bits_on_a_gpu():
    def convert(w, **how):
        return [round_trip(QUANTIZERS[format], w, **how) for format in ("int4 g32 zeros", "nvfp4")]

    assert_same_bits(convert, awkward_floats((1, 256, 64), BF16), implementation="xla")


def test_the_gradient_of_dequantize_reaches_the_scales():
    q = jc.quantize_int4(np.random.default_rng(0).standard_normal((64, 16), np.float32), group_size=32)
    values, scales, _ = q.to_parts()
    gradient = jax.grad(lambda s: jc.Int4Array.from_parts(values, s, group_size=32).dequantize().sum())(scales)
    np.testing.assert_array_equal(gradient, (np.float32(values) - 8).reshape(2, 32, 16).sum(1))


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_where_the_kernels_run(format):
    """Automatic sharding, `jax.export` and "xla" leave the work to XLA, silently."""
    function, w = functools.partial(round_trip, QUANTIZERS[format]), bf16(2, 256, 128)
    operations = ["encode", "encode", "decode"]
    assert [operations_of(call)[0] for call in custom_calls(function, w)] == operations
    assert custom_calls(functools.partial(function, implementation="xla"), w) == []

    for kind, expected in ((AxisType.Explicit, operations), (AxisType.Auto, [])):
        mesh = jax.make_mesh((2, 2), ("k", "n"), (kind, kind), devices=jax.devices("cpu")[:4])
        with jax.set_mesh(mesh):
            calls = custom_calls(function, w.update(sharding=NamedSharding(mesh, P(None, "k", "n"))))
        assert sorted(operations_of(call)[0] for call in calls) == sorted(expected)

    for shape in (w.shape, (*jax.export.symbolic_shape("e"), 256, 128)):
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda"))(bf16(*shape))
        assert "jax_cutlass_launches" not in exported.mlir_module()


def test_fp8_has_no_kernel_to_force():
    with pytest.raises(ValueError, match="only 4-bit arrays have a kernel"):
        jc.quantize_fp8(np.ones((8, 8), np.float32)).dequantize(implementation="cutlass")
