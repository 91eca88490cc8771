"""Quantized arrays of every kind open with the same numbers, from each version of what Orbax and Flax store."""

import tarfile

import jax
import numpy as np
import pytest
from paths import DATA
from released_arrays import arrays, split_arrays

ocp = pytest.importorskip("orbax.checkpoint")


def extracted(version, folder):
    with tarfile.open(DATA / f"released/arrays_{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "arrays"


@pytest.fixture(scope="module")
def targets():
    pytest.importorskip("flax.serialization")  # Arrays that are made after this are registered with it.
    with jax.default_device(jax.devices("cpu")[0]):
        return arrays(seed=1)


def assert_stored_numbers(restored, folder):
    with np.load(folder / "numbers.npz") as numbers:
        assert sorted(restored) == sorted(numbers)
        for name, array in restored.items():
            np.testing.assert_array_equal(array.dequantize(), numbers[name], name)


@pytest.mark.parametrize("version", [1, 2])
def test_orbax_restores_every_kind(version, targets, tmp_path):
    folder = extracted(version, tmp_path)
    swapped = targets | {"symmetric": targets["asymmetric"], "asymmetric": targets["symmetric"]}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder / "orbax", targets)
        assert jax.tree.structure(restored) == jax.tree.structure(targets)
        assert_stored_numbers(restored, folder)
        assert_stored_numbers(checkpointer.restore(folder / "orbax", swapped), folder)


@pytest.mark.parametrize("kind", ["symmetric", "asymmetric"])
def test_the_g_idx_of_version_1_is_never_dropped(kind, targets, tmp_path):
    target = jax.device_get(targets | {f"{kind}_g_idx": targets[kind]})
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(extracted(1, tmp_path) / "orbax", target)
    with pytest.raises(ValueError, match="order_v1 has the shape"):
        restored[f"{kind}_g_idx"].dequantize()


def test_flax_restores_every_kind(targets, tmp_path):
    serialization, folder = pytest.importorskip("flax.serialization"), extracted(2, tmp_path)
    assert_stored_numbers(serialization.from_bytes(targets, (folder / "flax.msgpack").read_bytes()), folder)


def test_arrays_split_inside_their_blocks_open(tmp_path):
    serialization, folder = pytest.importorskip("flax.serialization"), extracted("split_1", tmp_path)
    with jax.default_device(jax.devices("cpu")[0]):
        targets = split_arrays(seed=1)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_stored_numbers(checkpointer.restore(folder / "orbax", targets), folder)
    assert_stored_numbers(serialization.from_bytes(targets, (folder / "flax.msgpack").read_bytes()), folder)
