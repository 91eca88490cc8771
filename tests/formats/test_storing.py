"""What users store of quantized arrays: their leaves, and exported programs that take them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import DATA
from product_oracle import assert_close
from quantized_problems import exact_in_fp8, random_weight

import jax_cutlass as jc

E4M3 = jnp.float8_e4m3fn
FORMATS = ["fp8", "fp8 channel", "int4 g64 zeros order", "mxfp4", "nvfp4 apart", "compressed"]


@pytest.mark.parametrize("features", FORMATS)
def test_stacking_and_orbax(features, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    drawn = [random_weight(np.random.default_rng(seed), np.ones((200, 40)), features) for seed in range(3)]
    stacked = jc.stack(array for array, _ in drawn)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"w": stacked})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", {"w": jax.tree.map(jnp.zeros_like, stacked)})["w"]
    numbers = np.stack([numbers for _, numbers in drawn])
    assert_close(restored.dequantize(), numbers, tolerance=1e-7 * abs(numbers))
    assert all(path[0].name.endswith("_v1") for path, _ in jax.tree.leaves_with_path(restored))


@pytest.mark.parametrize(
    ("file", "name", "like"),
    [
        ("layouts_v1", "fp8_weight", functools.partial(jc.quantize_fp8)),
        ("layouts_v1", "fp8_activation", functools.partial(jc.quantize_fp8, block=(1, 128))),
        ("layouts_v1", "int4", functools.partial(jc.quantize_int4, group_size=64, symmetric=False)),
        ("fp8_channel_v1", "fp8_channel", functools.partial(jc.quantize_fp8, block=(1, None))),
        ("fp4_v1", "mxfp4", functools.partial(jc.quantize_fp4)),
        *(("fp4_v1", name, functools.partial(jc.quantize_fp4, format="nvfp4")) for name in ("nvfp4", "nvfp4_apart")),
    ],
)
def test_version_1_leaves_still_open(file, name, like):
    """Never write these files again: they stand for what users have stored."""
    with np.load(DATA / f"{file}.npz") as saved:
        leaves = {key.split(".")[1]: saved[key] for key in saved if key.startswith(f"{name}.")}
    numbers = leaves.pop("numbers")
    if "values_v1" in leaves:
        leaves["values_v1"] = leaves["values_v1"].view(E4M3)
    assert_close(dataclasses.replace(jax.eval_shape(like, numbers), **leaves).dequantize(), numbers)


def places_in_a_unit():
    """Each code's word, its number in the word, its channel and its `k`."""
    for lane, half, j in np.ndindex(32, 2, 8):
        yield 2 * lane + half, j, lane // 4 + 8 * (j % 2), 16 * half + 8 * (j // 2 % 2) + 2 * (lane % 4) + j // 4


def test_the_int4_layout_is_as_documented():
    values = np.random.default_rng(0).integers(16, size=(32, 16))
    array = jc.Int4Array.from_parts(values, np.arange(16.0, dtype=np.float32)[None], group_size=32)
    words, scales = np.asarray(array.packed_v1[0, 0]), np.asarray(array.scales_v1[0, 0])
    for word, j, channel, k in places_in_a_unit():
        assert words[word] >> 4 * j & 15 == values[k, channel]
        assert scales[2 * (channel % 8) + channel // 8] == channel


def test_the_fp4_layout_is_as_documented():
    codes, scales = np.random.default_rng(0).integers(16, size=(32, 16)), np.arange(32, dtype=np.uint8).reshape(2, 16)
    mxfp4 = jax.device_get(jc.Fp4Array.from_parts(codes, scales[:1].view(jnp.float8_e8m0fnu)))
    nvfp4 = jax.device_get(jc.Fp4Array.from_parts(codes, scales.view(E4M3)))
    np.testing.assert_array_equal(mxfp4.packed_v1, nvfp4.packed_v1)
    bits = [(0, 1, 2, 9), (4, 5, 6, 13), (10, 11, 12, 19), (14, 7, 8, 15)]
    for word, j, c, k in places_in_a_unit():
        stored = [mxfp4.packed_v1[0, 0, word] >> (bit + 16 * (j // 4)) % 32 & 1 for bit in bits[j % 4]]
        assert np.dot(stored, [1, 2, 4, 8]) == codes[k, c]
        assert mxfp4.scales_v1[0, 0, 2 * (c % 8) + c // 8] == scales[0, c]
        assert nvfp4.scales_v1[0, 0, 4 * (c % 8) + 2 * (k // 16) + c // 8] == scales[k // 16, c]


@pytest.mark.not_simulated
def test_a_serialized_program_takes_quantized_arguments(implementation):
    rng = np.random.default_rng(0)
    weights, numbers = zip(*(random_weight(rng, np.ones((200, 40)), each) for each in FORMATS), strict=True)
    x = exact_in_fp8(rng, np.ones((3, 200), jnp.bfloat16))
    products = jax.jit(lambda x, weights: [jc.matmul(x, w, implementation=implementation) for w in weights])
    platforms = ["cpu" if implementation == "xla" else "cuda"]
    stored = jax.export.export(products, platforms=platforms, disabled_checks=jc.export_checks())(
        x, weights
    ).serialize()
    for y, w in zip(jax.export.deserialize(stored).call(x, weights), numbers, strict=True):
        assert_close(y, np.float64(x) @ w, 2**-7 * abs(np.float64(x)) @ abs(w))

    other = tuple(weight.mT for weight in weights)
    with pytest.raises(ValueError, match="pytree structure"):
        jax.export.deserialize(stored).call(x, other)
