"""The safetensors format's own rules, and its dtypes."""

import json

import jax
import numpy as np
import pytest
from checkpoint_folders import KINDS, assert_refused, encode, join, ones, write

import jax_cutlass as jc

HEADER, DATA = encode({"a": np.float32([1, 2]), "b": np.float32([3, 4])})
TEXT = json.dumps(HEADER)


def with_b(**entry):
    return HEADER | {"b": HEADER["b"] | entry}


DAMAGE = {
    "overlap": (with_b(data_offsets=[4, 12]), DATA[:12], "tensor b overlaps a"),
    "the same place": (with_b(data_offsets=[0, 8]), DATA[:8], "overlaps"),
    "gap": (with_b(data_offsets=[12, 20]), DATA + bytes(4), "tensor b leaves a gap after a"),
    "gap at the start": ({"b": HEADER["b"]}, DATA, "gap after the header"),
    "inserted byte": (HEADER, b"\0" + DATA, "longer than its header says, by 1"),
    "repeated name": (f'{{"a": {json.dumps(HEADER["a"])}, {TEXT[1:]}'.encode(), DATA, "the name a is repeated"),
    "metadata": (HEADER | {"__metadata__": {"step": 1}}, DATA, "only strings"),
    "UTF-16": (TEXT.encode("utf-16"), DATA, "JSON is damaged"),
    "nesting": (b"[" * 100_000, b"", "JSON is damaged"),
    "no object": ([], b"", "must be a JSON object"),
    "boolean length": (with_b(shape=[True, 2]), DATA, "damaged header entry"),
    "negative lengths": (with_b(shape=[-1, -2]), DATA, "damaged header entry"),
    "wrong size": (with_b(shape=[3]), DATA, "has 8 bytes"),
    "half a byte": (with_b(dtype="F4", shape=[15]), DATA, "has 8 bytes"),
    "too many axes": (with_b(shape=[1] * 99 + [2]), DATA, "no array can have"),
    "huge and empty": (with_b(shape=[0, 2**63], data_offsets=[8, 8]), DATA[:8], "no array can have"),
    "unknown dtype": (with_b(dtype="F33"), DATA, "the dtype F33"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_names_the_file(tmp_path, case):
    header, data, message = DAMAGE[case]
    (tmp_path / "model.safetensors").write_bytes(join(header, data))
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        jc.load_checkpoint(tmp_path)


def test_every_dtype_when_empty_scalar_unaligned_and_out_of_order(tmp_path):
    dtypes = [np.dtype(name) for name in KINDS if name != "uint32"]
    tensors = {f"{dtype}{shape}": ones(*shape, dtype=dtype) for dtype in dtypes for shape in [(), (0, 2), (2,)]}
    header, data = encode(tensors)
    text = json.dumps(dict(reversed(header.items())) | {"__metadata__": {"format": "pt"}}) + "   "
    (tmp_path / "model.safetensors").write_bytes(join(text.encode(), data))
    with jax.enable_x64(True):
        got = {name: np.asarray(array) for name, array in jc.load_checkpoint(tmp_path).items()}
    assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in got.items()} == {
        name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()
    }


@pytest.mark.parametrize(("dtype", "shape"), [("F4", [16]), ("F6_E2M3", [8])])
def test_a_dtype_of_less_than_a_byte_is_refused_alone(tmp_path, dtype, shape):
    size = shape[0] * int(dtype[1]) // 8
    header = with_b(dtype=dtype, shape=shape, data_offsets=[8, 8 + size])
    (tmp_path / "model.safetensors").write_bytes(join(header, DATA[: 8 + size]))
    assert assert_refused(tmp_path, f"the dtype {dtype}", "b")["a"].tolist() == [1, 2]


@pytest.mark.parametrize("stored", [np.int64(2**32 + 5), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e300)])
def test_what_does_not_fit_32_bits(tmp_path, stored):
    checkpoint = assert_refused(write(tmp_path, {"t": stored[None], "fits": np.int64([-(2**31)])}), "x64", "t")
    assert checkpoint["fits"].tolist() == [-(2**31)]
    with jax.enable_x64(True):
        assert checkpoint["t"].tolist() == [stored]
