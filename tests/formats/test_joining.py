"""`stack`, `concatenate` and indexing, which must change no value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from quantized_problems import fp4_numbers, random_fp8, random_weight

import jax_cutlass as jc

E8M0, E4M3 = jnp.float8_e8m0fnu, jnp.float8_e4m3fn


def draw(*parts):
    """A weight and its numbers for each `"features shape"`, such as `"int4 g32 64x16"`."""
    rng = np.random.default_rng(0)
    drawn = [random_weight(rng, np.ones([*map(int, part.split()[-1].split("x"))]), part) for part in parts]
    return [array for array, _ in drawn], [numbers for _, numbers in drawn]


def join(module, arrays, axis):
    return module.stack(arrays) if axis is None else module.concatenate(arrays, axis)


def assert_holds(array, numbers):
    assert array.shape == numbers.shape
    np.testing.assert_array_equal(jax.jit(lambda array: array.dequantize())(array), np.float32(numbers))


@pytest.mark.parametrize(
    ("parts", "axis"),
    [
        (["int4 g96 order 200x24", "int4 g64 zeros scales16 200x24", "int4 g0 200x24"], None),
        (["int4 g64 1x128x16", "int4 g32 order zeros 2x128x16"], 0),
        (["int4 g64 100x32", "int4 g0 zeros 100x5"], 1),
        (["int4 g64 2x100x5", "int4 g32 2x100x0", "int4 g32 zeros 2x100x27"], -1),
        (["int4 g32 order 2x100x5", "int4 g0 zeros 2x100x16"], -1),
        (["int4 g0 64x5", "int4 order zeros 192x5", "int4 g64 order 70x5"], 0),
        (["mxfp4 70x5", "mxfp4 70x20"], 1),
        (["mxfp4 64x5", "mxfp4 7x5"], 0),
        (["nvfp4 70x5", "nvfp4 apart 70x5", "mxfp4 70x5"], None),
        (["nvfp4 2x70x16", "nvfp4 2x70x1"], 2),
        (["nvfp4 70x1", "mxfp4 70x20"], 1),
        (["fp8 130x256", "fp8 130x70"], 1),
        (["fp8 128x130", "fp8 5x130"], 0),
        (["fp8 100x70", "fp8 channel 100x3", "fp8 100x130"], 1),
        (["fp8 channel 2x200x5", "fp8 channel 2x200x9"], 2),
    ],
    ids=str,
)
def test_joining_changes_no_value(parts, axis):
    arrays, numbers = draw(*parts)
    assert_holds(join(jc, arrays, axis), join(np, numbers, axis))


@pytest.mark.parametrize("parts", [["int4 g64 order 128x5", "int4 zeros 128x5"], ["nvfp4 64x5", "nvfp4 64x5"]], ids=str)
def test_transposed_arrays_join_under_jit(parts):
    arrays, numbers = draw(*parts)
    axis = None if "int4" in parts[0] else 0
    joined = jax.jit(lambda arrays: join(jc, [array.mT for array in arrays], axis))(arrays)
    assert_holds(joined, join(np, [each.mT for each in numbers], axis))


def test_a_joined_array_has_the_structure_of_a_quantized_whole():
    w = np.random.default_rng(0).standard_normal((192, 21)).astype(np.float32)
    for quantize in (functools.partial(jc.quantize_int4, group_size=64), jc.quantize_fp4):
        joined = jc.concatenate([quantize(w[:, :5]), quantize(w[:, 5:])], 1)
        jax.tree.map(np.testing.assert_array_equal, joined, quantize(w))


def test_act_orders_that_nest_join_along_n():
    rng = np.random.default_rng(0)
    places, values, scales = rng.permutation(200), rng.integers(16, size=(200, 16)), rng.random((4, 16), np.float32)
    sizes = 64, 64, 96
    parts = [jc.Int4Array.from_parts(values, scales[: -(-200 // g)], group_size=g, g_idx=places // g) for g in sizes]
    numbers = [(values - 8) * scales[places // size] for size in sizes]
    for count in (2, 3):
        assert_holds(jc.concatenate(parts[:count], 1), np.concatenate(numbers[:count], 1))


def test_parts_that_share_their_channels_scales_join_along_k():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(16, size=(80, 5)), rng.random((5, 5)).astype(E4M3)
    parts = [jc.Fp4Array.from_parts(codes[:48], scales[:3], 0.25), jc.Fp4Array.from_parts(codes[48:], scales[3:], 0.25)]
    assert_holds(jc.concatenate(parts, 0), fp4_numbers(codes, scales, 0.25))
    (w,), (numbers,) = draw("fp8 channel 70x5")
    assert_holds(jc.concatenate([w, jax.tree.map(np.copy, w)], 0), np.tile(numbers, (2, 1)))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_fp8_blocks_join_across_contract_axes_and_with_one_scale_for_the_tensor(axis):
    rng = np.random.default_rng(0)
    arrays, numbers = zip(*(random_fp8(rng, np.ones((256, 384)), (128, 128), each) for each in (-1, -2)), strict=True)
    values = rng.standard_normal((256, 384)).astype(E4M3)
    joined = join(jc, [*arrays, jc.Fp8Array.from_parts(values, 2.0, block=(1, None))], axis)
    assert (joined.block, joined.contract_axis) == ((128, 128), -2)
    assert_holds(joined, join(np, [*numbers, 2 * np.float64(values)], axis))


def test_activations_of_any_blocks_join():
    rng, blocks = np.random.default_rng(0), [(128, 128), (1, 128), (1, None)]
    arrays, numbers = zip(*(random_fp8(rng, np.ones((5, 200)), block, -1) for block in blocks), strict=True)
    assert_holds(jc.concatenate(arrays, 0), np.concatenate(numbers))


def test_mxfp4_joins_nvfp4_while_e4m3_spans_its_scales():
    (nvfp4,), (numbers,) = draw("nvfp4 128x2")
    codes = np.arange(256).reshape(128, 2) % 16
    codes[64:96] = 8  # Any scale suits zeros.
    scales = np.uint8([[200, 2], [183, 9], [0, 254], [255, 3]]).view(E8M0)
    assert_holds(
        jc.stack([nvfp4, jc.Fp4Array.from_parts(codes, scales)]), np.stack([numbers, fp4_numbers(codes, scales)])
    )
    scales.view(np.uint8)[1, 0] = 182
    with pytest.raises(ValueError, match=r"within a factor of 2\*\*17"):
        jc.stack([nvfp4, jc.Fp4Array.from_parts(codes, scales)])


def test_plain_arrays_join():
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(jc.stack(a + i for i in range(2)), [a, a + 1])
    np.testing.assert_array_equal(jc.concatenate([a, a + 1], -1), np.hstack([a, a + 1]))
    mixed = np.array(2**20, jnp.bfloat16), np.array(1 + 2**-10, np.float16), np.array(-3, E4M3)
    np.testing.assert_array_equal(jc.stack(mixed), [2**20, 1 + 2**-10, -3])
    with pytest.raises(TypeError, match="all floats, or share a dtype, got bfloat16 and int32"):
        jc.stack([mixed[0], np.int32(257)])


@pytest.mark.parametrize(
    ("parts", "axis"), [(["int4 order 256x16", "int4 g32 zeros 256x16"], None), (["nvfp4 64x16", "nvfp4 64x7"], 1)]
)
def test_words_that_line_up_are_only_copied(parts, axis):
    text = jax.jit(lambda arrays: join(jc, arrays, axis)).lower(draw(*parts)[0]).as_text()
    assert "concatenate" in text and "shift" not in text and "gather" not in text


@pytest.mark.parametrize(
    ("parts", "axis", "error", "message"),
    [
        ([], None, ValueError, "at least one"),
        (["int4 64x16", "mxfp4 64x16"], None, TypeError, "got Fp4Array and Int4Array"),
        (["int4 64x16", "int4 64x17"], None, ValueError, r"\(64, 16\) at 0 and \(64, 17\) at 1"),
        (["int4 64x16", "int4 32x17"], 1, ValueError, "one shape but for axis 1"),
        (["int4 64x16"], 2, ValueError, "axis must be from -2 to 1"),
        (["int4 g32 order 64x16"] * 2, 1, ValueError, "their g_idx differ"),
        (["int4 g32 order 64x16", "int4 g32 64x16"], 1, ValueError, "their g_idx differ"),
        (["int4 g32 40x16"] * 2, 0, ValueError, "a multiple of 32"),
        (["mxfp4 48x16"] * 2, 0, ValueError, "a multiple of 32"),
        (["nvfp4 64x16"] * 2, 0, ValueError, "global scales differ"),
        (["nvfp4 64x16", "mxfp4 64x16"], 0, ValueError, "global scales differ"),
        (["fp8 256x70"] * 2, 1, ValueError, "where a block of 128 does"),
        (["fp8 256x70", "fp8 channel 256x70"], None, ValueError, "from channel to channel and along k"),
        (["fp8 channel 256x70"] * 2, 0, ValueError, "from channel to channel and along k"),
    ],
    ids=str,
)
def test_arrays_with_no_common_form_say_why(parts, axis, error, message):
    with pytest.raises(error, match=message):
        join(jc, draw(*parts)[0], axis)


@pytest.mark.parametrize("features", ["int4", "mxfp4", "fp8 channel"])
def test_scales_along_different_axes_are_refused(features):
    (w,), _ = draw(f"{features} 64x64")
    with pytest.raises(ValueError, match=r"different axes.*\.mT"):
        jc.stack([w, w.mT])


def test_a_join_that_depends_on_values_is_refused_under_jit():
    with pytest.raises(TypeError, match="depends on their g_idx: join them outside jit"):
        jax.jit(lambda arrays: jc.concatenate(arrays, 1))(draw(*["int4 g32 order 64x16"] * 2)[0])


@pytest.fixture(params=[jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto], ids=["explicit", "auto"])
def mesh(request):
    return jax.make_mesh((2, 2), ("a", "b"), (request.param,) * 2, devices=jax.devices("cpu")[:4])


def place(array, mesh, spec):
    return jax.device_put(array, array.partition_spec(NamedSharding(mesh, spec)))


def assert_placed(array, mesh, spec):
    shardings = array.partition_spec(NamedSharding(mesh, spec))
    placed = jax.tree.map(lambda leaf, want: leaf.sharding.is_equivalent_to(want, leaf.ndim), array, shardings)
    assert jax.tree.all(placed), jax.tree.map(lambda leaf: leaf.sharding.spec, array)


@pytest.mark.parametrize(
    ("parts", "axis"),
    [(["int4 g0 128x32", "int4 g64 zeros 128x32"], None), (["nvfp4 apart 64x32", "nvfp4 64x64"], 1)],
    ids=str,
)
def test_joining_keeps_shardings(mesh, parts, axis):
    arrays, numbers = draw(*parts)
    joined = join(jc, [place(array, mesh, P("a", "b")) for array in arrays], axis)
    assert_placed(joined, mesh, P(None, "a", "b") if axis is None else P("a", "b"))
    assert_holds(jax.device_get(joined), join(np, numbers, axis))


KEYS = [1, (-1, 0), np.s_[::-1, 1:], np.s_[..., 2, :, :], np.s_[None, [3, 0]], np.s_[:, np.array([True, False, True])]]


@pytest.mark.parametrize("features", ["int4 g32 zeros order", "nvfp4 apart", "fp8 channel"])
def test_indexing_the_leading_axes(features):
    (w,), (numbers,) = draw(f"{features} 4x3x40x5")
    traced = jax.jit(lambda w, i, j: [each.dequantize() for each in (*(w[key] for key in KEYS), w[i], w[j, i])])
    for got, key in zip(traced(w, 2, np.array([1, 1, 0])), [*KEYS, 2, ([1, 1, 0], 2)], strict=True):
        np.testing.assert_array_equal(got, np.float32(numbers[key]))
    assert_holds(w.mT[1], numbers[1].mT)
    assert_holds(w[jnp.int32(9)], numbers[3])
    assert w[[]].shape == (0, 3, 40, 5)


def test_indexing_keeps_shardings(mesh):
    (w,), (numbers,) = draw("nvfp4 apart 4x3x40x32")
    w = place(w, mesh, P("a", None, None, "b"))
    for key, spec in [(3, P(None, None, "b")), (np.s_[:, np.array([2, 0])], P("a", None, None, "b"))]:
        assert_placed(w[key], mesh, spec)
        assert_holds(jax.device_get(w[key]), numbers[key])
    with jax.set_mesh(mesh):
        assert_holds(jax.device_get(jax.jit(lambda w, i: w[i])(w, 2)), numbers[2])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (np.s_[0, 0], ValueError, "only the leading axes"),
        (np.s_[..., :16], ValueError, "only the leading axes"),
        (np.s_[..., None], ValueError, "only the leading axes"),
        (np.ones((2, 64), bool), ValueError, "only the leading axes"),
        (np.s_[0, :, :, :], IndexError, "at most 3 indices"),
        (2, IndexError, "index 2 is out of bounds for axis 0"),
        ([0, -3], IndexError, "out of bounds for axis 0"),
    ],
)
def test_other_indices_are_refused(key, error, message):
    with pytest.raises(error, match=message):
        draw("mxfp4 2x64x32")[0][0][key]


def test_a_quantized_array_is_no_sequence():
    (w,), _ = draw("mxfp4 2x64x32")
    with pytest.raises(TypeError, match="not iterable"):
        list(w)
    with pytest.raises(TypeError, match="arrays must be a sequence of arrays, got Fp4Array"):
        jc.stack(w)
