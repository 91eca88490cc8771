"""`compress` keeps every bit, whatever is then done with its result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compressed_layout import ALL_PATTERNS, awkward, bits_of, numbers_of, random_compressed
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from paths import DATA

import jax_cutlass as jc
from jax_cutlass._formats import compressing, float12

pytestmark = pytest.mark.filterwarnings("ignore:compressing w saves nothing")

BFLOAT16 = jnp.bfloat16


def assert_holds(array, floats):
    assert array.shape == floats.shape
    np.testing.assert_array_equal(bits_of(array.dequantize(BFLOAT16)), bits_of(floats))


def gaussian(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02).astype(BFLOAT16)


def hostile(*shape, seed=0):
    """Awkward weights, among which some have any bits at all."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < 0.01, rng.choice(ALL_PATTERNS, shape), bits_of(awkward(rng, *shape))).view(
        BFLOAT16
    )


@pytest.mark.parametrize("arrangement", ["along k", "along n", "shuffled"])
def test_every_bit_pattern_comes_back(arrangement):
    bits = np.random.default_rng(0).permutation(ALL_PATTERNS) if arrangement == "shuffled" else ALL_PATTERNS
    w = (bits.reshape(256, 256).T if arrangement == "along k" else bits.reshape(256, 256)).view(BFLOAT16)
    array = jc.compress(w)
    assert_holds(array, w)
    assert_holds(array.mT, w.T)
    np.testing.assert_array_equal(np.asarray(array.dequantize()).view(np.uint32), np.uint32(bits_of(w)) << 16)
    np.testing.assert_array_equal(bits_of(numbers_of(array)), bits_of(w), "the layout is not as documented")


def test_every_pattern_comes_back_beside_each_largest_weight():
    """A channel's largest weight sets its scale. These are the ends of the scales' range, and its middle."""
    largest = np.uint16([0, 14, 15, 16, 23, 127, 142, 143, 255]) << 7
    bits = np.tile(np.resize(ALL_PATTERNS, (1056, 63)).T, (len(largest), 1, 1))
    w = np.concatenate([np.broadcast_to(largest[:, None, None], (len(largest), 1, 1056)), bits], 1).view(BFLOAT16)
    assert_holds(jc.compress(w), w)


@pytest.mark.parametrize("shape", [(1, 1), (65, 17), (2, 3, 200, 40), (0, 16), (64, 0), (0, 64, 16)], ids=str)
def test_any_shape(shape):
    w = hostile(*shape)
    assert_holds(array := jc.compress(w), w)
    abstract = jc.CompressedArray.abstract(shape, overflow=array.overflow_v1.shape[-1])
    assert repr(array) == repr(abstract)
    assert [leaf.shape for leaf in jax.tree.leaves(abstract)] == [leaf.shape for leaf in jax.tree.leaves(array)]


def test_it_reads_any_leaves_that_follow_the_documented_layout():
    array, numbers = random_compressed(np.random.default_rng(0), np.ones((2, 300, 70)))
    assert_holds(array, numbers.astype(BFLOAT16))


def test_a_header_points_anywhere_in_the_longest_list():
    headers, starts = np.full((2, 8), 0xC005_7F7F, np.uint32).view(np.int32), np.uint32([2**16 + 3, 2**31 - 5])
    got = float12.overflow_runs(float12.with_starts(jnp.asarray(headers), jnp.asarray(starts)))
    np.testing.assert_array_equal(got, [starts, [5, 5]])


def test_version_1_leaves_still_open():
    """Never write this file again: it stands for what users have stored."""
    with np.load(DATA / "compressed_v1.npz") as saved:
        leaves = dict(saved)
    w = leaves.pop("bits").view(BFLOAT16)
    assert_holds(dataclasses.replace(jc.CompressedArray.abstract(w.shape), **leaves), w)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e4])
def test_gaussian_weights_take_at_most_77_percent_and_share_a_shape(scale):
    w = (np.float32(gaussian(2, 320, 256)) * scale).astype(BFLOAT16)
    array = jc.compress(w)
    assert array.nbytes <= 0.77 * w.nbytes
    assert array.overflow_v1.shape == jc.CompressedArray.abstract(w.shape).overflow_v1.shape


def test_a_bad_block_costs_only_its_own_corrections():
    w = gaussian(1024, 512)
    usual = jc.compress(w).nbytes
    w[:63, :16] = 1e-20
    array = jc.compress(w)
    assert usual < array.nbytes <= usual + 4 * 63 * 16
    assert_holds(array, w)


def test_it_warns_if_it_saves_nothing():
    with pytest.warns(UserWarning, match="saves nothing") as caught:
        jc.compress(np.random.default_rng(0).choice(ALL_PATTERNS, (64, 64)).view(BFLOAT16))
    assert caught[0].filename == __file__


def test_what_it_refuses(monkeypatch):
    w = gaussian(64, 16)
    for transform in (jax.jit, jax.vmap):
        with pytest.raises(TypeError, match="depends on its values"):
            transform(jc.compress)(w[None])
    with pytest.raises(TypeError, match=r"astype\(jnp.bfloat16\)"):
        jc.compress(np.float32(w))
    with pytest.raises(ValueError, match="k, n"):
        jc.compress(w[0])
    with pytest.raises(TypeError, match="no scales to requantize"):
        jc.compress(w).requantize(w)
    with pytest.raises(TypeError, match="has been cast"):
        jax.tree.map(lambda leaf: leaf.astype(BFLOAT16), jc.compress(w)).dequantize()
    with pytest.raises(ValueError, match="quantized along axis"):
        jc.matmul(w[:1, :16], jc.compress(w).mT)
    monkeypatch.setattr(compressing, "MAX_WEIGHTS", w.size - 1)
    with pytest.raises(ValueError, match="64 x 16: split it"):
        jc.compress(w)


def test_a_known_weight_is_compressed_inside_jit():
    w = hostile(64, 16)
    assert_holds(jax.jit(lambda: jc.compress(w))(), w)


def test_arrays_with_different_lists_stack_index_and_scan():
    floats = [gaussian(2, 128, 48), hostile(2, 128, 48), awkward(np.random.default_rng(0), 2, 128, 48)]
    parts = list(map(jc.compress, floats))
    assert len({part.overflow_v1.shape for part in parts}) == 3
    stacked = jax.jit(jc.stack)(parts)
    assert_holds(stacked, np.stack(floats))
    assert_holds(stacked[1, ::-1], floats[1][::-1])
    assert_holds(jc.concatenate(parts, 0), np.concatenate(floats))
    scanned = jax.lax.map(lambda layer: layer.dequantize(BFLOAT16).view(jnp.uint16), stacked)
    np.testing.assert_array_equal(scanned, bits_of(np.stack(floats)))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(("axis", "lengths"), [(1, (128, 64, 70)), (2, (32, 16, 5)), (1, (70, 64)), (2, (5, 20))])
def test_joining_along_k_or_n(axis, lengths, turned):
    floats = [hostile(2, *((n, 40) if axis == 1 else (100, n)), seed=n) for n in lengths]
    parts, want = list(map(jc.compress, floats)), np.concatenate(floats, axis)
    if turned:
        parts, want, axis = [part.mT for part in parts], want.mT, 3 - axis
    assert_holds(jc.concatenate(parts, axis), want)


def test_a_join_inside_a_block_needs_the_values():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(functools.partial(jc.concatenate, axis=0))([jc.compress(gaussian(70, 16))] * 2)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, "a", "b"), P(None, None, ("b", "a"))], ids=str)
def test_a_sharded_weight_is_compressed_where_it_lies(spec, kind):
    w, mesh = hostile(2, 256, 64), jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])
    sharding = jax.NamedSharding(mesh, spec)
    array = jc.compress(jax.device_put(w, sharding))
    for leaf, wanted in zip(*map(jax.tree.leaves, (array, array.partition_spec(sharding))), strict=True):
        assert leaf.sharding.is_equivalent_to(wanted, leaf.ndim)
    assert array.nbytes == jc.compress(w).nbytes
    assert_holds(array, w)
    assert_holds(jax.device_get(array), w)
    with jax.set_mesh(mesh):
        assert_holds(joined := jc.concatenate([array, array], 1), np.concatenate([w, w], 1))
        assert_holds(jc.shard(joined, P("b", None, "a")), np.concatenate([w, w], 1))


def test_a_shard_cannot_end_inside_a_block():
    w, devices = hostile(64, 32), jax.devices("cpu")[:2]
    explicit, auto = (
        jax.make_mesh((2,), ("a",), (kind,), devices=devices) for kind in (AxisType.Explicit, AxisType.Auto)
    )
    with pytest.raises(ValueError, match="inside a block of 64"):
        jc.compress(jax.device_put(w, jax.NamedSharding(explicit, P("a"))))
    with pytest.raises(ValueError, match="inside a block of 64"):
        jc.shard(jc.compress(w), jax.NamedSharding(explicit, P("a")))
    assert_holds(jc.compress(jax.device_put(w, jax.NamedSharding(auto, P("a")))), w)


def test_orbax_restores_every_correction_or_refuses(tmp_path):
    ocp, w = pytest.importorskip("orbax.checkpoint"), hostile(2, 128, 128)
    array, device = jc.compress(w), jax.sharding.SingleDeviceSharding(jax.devices()[0])

    def restored(target):
        target = jax.tree.map(lambda leaf: leaf.update(sharding=device), target)
        return checkpointer.restore(tmp_path / "saved", {"w": target})["w"]

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"w": array})
        checkpointer.wait_until_finished()
        length = checkpointer.metadata(tmp_path / "saved").item_metadata.tree["w"]["overflow_v1"].shape[-1]
        assert_holds(restored(right := jc.CompressedArray.abstract(w.shape, overflow=length)), w)
        for target in (jc.CompressedArray.abstract(w.shape), right.mT, right.abstract((2, 127, 128), overflow=length)):
            with pytest.raises(Exception, match="shape"):
                restored(target)


def test_flax_restores_a_list_of_any_length():
    serialization, w = pytest.importorskip("flax.serialization"), hostile(128, 32)
    assert_holds(serialization.from_bytes(jc.compress(gaussian(128, 32)), serialization.to_bytes(jc.compress(w))), w)
