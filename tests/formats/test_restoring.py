"""A stored quantized array is restored rightly or refused, whatever its target is."""

import dataclasses
import functools
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_cutlass as jc

ocp = pytest.importorskip("orbax.checkpoint")
serialization = pytest.importorskip("flax.serialization")

# When Orbax refuses one leaf it abandons its reads of the others, which complain once they are collected.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine")


def int4(size=96, *, zeros=False, order=False, k=192, n=192):
    rng = np.random.default_rng([size, zeros, order])
    shape = -(-k // size), n
    return jc.Int4Array.from_parts(
        rng.integers(16, size=(k, n)),
        rng.uniform(1, 2, shape).astype(np.float32),
        rng.integers(16, size=shape) if zeros else None,
        group_size=size,
        g_idx=rng.permutation(np.arange(k) // size) if order else None,
    )


def floats(k=192, n=192):
    return np.random.default_rng(0).standard_normal((k, n), np.float32)


MAKERS = {
    "int4": int4,
    "int4 zeros": lambda: int4(zeros=True),
    "int4 order": lambda: int4(order=True),
    "int4 zeros order": lambda: int4(zeros=True, order=True),
    "g128": lambda: int4(128),
    "g128 zeros": lambda: int4(128, zeros=True),
    "g128 order": lambda: int4(128, order=True),
    "g128 zeros order": lambda: int4(128, zeros=True, order=True),
    "int4 turned": lambda: int4().mT,
    "int4 narrower": lambda: int4(n=184),
    "int4 shorter": lambda: int4(k=184),
    "int4 positive": lambda: jc.quantize_int4(abs(floats()), group_size=96, symmetric=False),  # Its zero points are 0.
    "int4 indexed": lambda: jc.stack([int4(), int4()])[1],
    "int4 joined": lambda: jc.concatenate([int4(n=96), int4(n=96)], 1),
    "mxfp4": lambda: jc.quantize_fp4(floats()),
    "mxfp4 turned": lambda: jc.quantize_fp4(floats()).mT,
    "mxfp4 shorter": lambda: jc.quantize_fp4(floats(k=184)),
    "nvfp4": lambda: jc.quantize_fp4(floats(), format="nvfp4"),
    "fp8": lambda: jc.quantize_fp8(floats()),
    "fp8 channel": lambda: jc.quantize_fp8(floats(), block=(1, None)),
}
SYMMETRIC = ["int4", "int4 indexed", "int4 joined"]
RIGHT = [
    *((name, name) for name in MAKERS),
    *((saved, "int4") for saved in ("int4 zeros", "int4 positive", *SYMMETRIC[1:])),
    *((saved, "int4 zeros") for saved in SYMMETRIC),
    ("int4 zeros order", "int4 order"),
    ("int4 order", "int4 zeros order"),
]
REFUSED = [
    *((saved, "int4") for saved in ("int4 order", "int4 zeros order", "int4 narrower", "int4 shorter", "int4 turned")),
    *((f"int4{kind}", f"g128{kind}") for kind in ("", " zeros", " order", " zeros order")),
    *(("int4 order", target) for target in ("int4 zeros", *SYMMETRIC[1:])),
    *(("mxfp4", target) for target in ("mxfp4 turned", "mxfp4 shorter", "nvfp4", "int4")),
    ("g128 zeros order", "int4 zeros order"),
    ("int4", "int4 turned"),
    ("nvfp4", "mxfp4"),
    ("fp8", "fp8 channel"),
    ("fp8 channel", "fp8"),
]
TARGETS = {"abstract": lambda array: jax.eval_shape(lambda: array), "numpy": jax.device_get, "concrete": lambda a: a}


@functools.cache
def made(name):
    return MAKERS[name]()


@pytest.fixture(scope="module")
def restore(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with ocp.StandardCheckpointer() as checkpointer:

        def restored(saved, target):
            if not (folder / saved).exists():
                checkpointer.save(folder / saved, {"w": made(saved)})
                checkpointer.wait_until_finished()
            return checkpointer.restore(folder / saved, {"w": target})["w"]

        yield restored
    gc.collect()


@pytest.mark.parametrize(("saved", "target"), RIGHT)
def test_orbax_restores(saved, target, restore):
    for form in TARGETS.values():
        restored = restore(saved, form(made(target)))
        np.testing.assert_array_equal(jax.jit(type(restored).dequantize)(restored), made(saved).dequantize())
        if saved == target:
            assert jax.tree.structure(restored) == jax.tree.structure(made(saved))


@pytest.mark.parametrize(("saved", "target"), REFUSED)
def test_orbax_refuses(saved, target, restore):
    for form in ("abstract", "concrete"):
        with pytest.raises(ValueError, match=r"shape|[Ss]tructure|another format"):
            restore(saved, TARGETS[form](made(target)))
    # Orbax compares no shapes with those of NumPy arrays, so the array refuses to be used.
    with pytest.raises(ValueError, match=r"Array|[Ss]tructure"):
        restore(saved, TARGETS["numpy"](made(target))).mT.dequantize()


def test_a_sharded_symmetric_target_takes_zero_points(restore):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    shardings = made("int4").partition_spec(NamedSharding(mesh, PartitionSpec(None, "x")))
    restored = restore("int4 zeros", jax.device_put(made("int4"), shardings))
    np.testing.assert_array_equal(restored.dequantize(), made("int4 zeros").dequantize())


def test_stand_ins_are_seen_only_among_the_leaves():
    array = made("int4")
    assert [leaf.shape for leaf in jax.tree.leaves(array)][2:] == [array.scales_v1.shape, (2, 1, 1, 3)]
    buffer = jax.tree.map(lambda leaf: jnp.zeros((2, *leaf.shape), leaf.dtype), array)
    filled = jax.tree.map(lambda whole, leaf: whole.at[1].set(leaf), buffer, array)[1]
    replaced = dataclasses.replace(jax.eval_shape(lambda: array), packed_v1=array.packed_v1, scales_v1=array.scales_v1)
    for same in (filled, replaced, array.mT.mT, jax.device_get(array), jax.jit(lambda a: a)(array)):
        assert (same.zero_points_v1, same.order_v1, same.g_idx, same.to_parts()[2]) == (None,) * 4
        jax.tree.map(np.testing.assert_array_equal, same, array)


def test_a_pickle_opens_with_or_without_stand_ins():
    array, version_1 = made("int4"), object.__new__(jc.Int4Array)
    vars(version_1).update({name: value for name, value in vars(array).items() if not name.startswith("_")})
    for saved in (array, version_1):
        jax.tree.map(np.testing.assert_array_equal, pickle.loads(pickle.dumps(saved)), array)


def test_the_result_of_a_program_is_not_read(monkeypatch):
    """Reading it would make the host wait for each step that returns a model."""
    arrays, step = (made("int4"), made("int4 order")), jax.jit(lambda arrays: arrays)
    jax.tree.map(lambda leaf: leaf, arrays)
    monkeypatch.setattr(jax, "device_get", lambda _: pytest.fail("a leaf was read"))
    for _ in range(3):
        arrays = step(jax.tree.map(lambda leaf: leaf, arrays))


@pytest.mark.parametrize(("saved", "target"), [*RIGHT, ("int4 zeros order", "int4"), ("int4", "int4 order")])
def test_flax_serialization_restores(saved, target):
    state = serialization.to_bytes({"kernel": made(saved)})
    restored = serialization.from_bytes({"kernel": TARGETS["abstract"](made(target))}, state)["kernel"]
    np.testing.assert_array_equal(restored.dequantize(), made(saved).dequantize())


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (lambda: made("int4 zeros order"), lambda: made("g128 zeros order")),
        (lambda: made("fp8"), lambda: made("fp8").mT),
        (lambda: made("nvfp4"), lambda: jc.quantize_fp4(floats(n=184), format="nvfp4")),
        (lambda: made("nvfp4"), lambda: made("mxfp4")),
        (lambda: jc.quantize_fp8(floats(256, 2)), lambda: jc.quantize_fp8(floats(256, 2), block=(1, None))),
        (floats, lambda: made("int4")),
    ],
)
def test_flax_serialization_refuses(saved, target):
    with pytest.raises(ValueError, match=r"the state at \./kernel holds .* but its target is"):
        serialization.from_bytes({"kernel": target()}, serialization.to_bytes({"kernel": saved()}))
