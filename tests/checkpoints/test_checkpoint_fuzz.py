"""Seeded damage to headers and configs gives the right value, or a `ValueError` that names the file."""

import copy
import json
import random

import numpy as np
import pytest
from checkpoint_folders import (
    AUTO_ROUND,
    FP8,
    GPTQ,
    compressed,
    encode,
    fp8_layer,
    gptq_layer,
    group,
    join,
    ones,
    packed_layer,
    write,
)

import jax_cutlass as jc
from jax_cutlass._checkpoint.folder.reading import Stamp

JUNK = [None, True, False, 0, -1, 1, 3, 8, 2**31, 2**64, 0.5, float("nan"), "", "4", "re:(", "\ud800", [], [[]], {}]
JUNK += [[1, 2], [0, 0], {"": {}}, {"a": None}]


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mutated(rng, tree):
    tree = copy.deepcopy(tree)
    for _ in range(rng.randint(1, 2)):
        holder, key = rng.choice(list(places(tree)) or [([0], 0)])
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(JUNK))
    return tree


def garbled(rng, content, end):
    """With a byte before `end` changed, added or removed, or with everything from it on cut off."""
    at, byte = rng.randrange(end), bytes([rng.choice(b'0123456789{}[],:" \0\xff')])
    return content[:at] + rng.choice([byte + content[at + 1 :], byte + content[at:], content[at + 1 :], b""])


def outcomes(folder):
    """Every tensor that can be read, and None for each refusal."""

    def attempt(step, argument):
        try:
            return step(argument)
        except ValueError as error:
            assert str(error).startswith(str(folder)), error

    checkpoint = attempt(jc.load_checkpoint, folder)
    return [None] if checkpoint is None else [attempt(checkpoint.__getitem__, name) for name in checkpoint]


def test_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(Stamp, "settle", lambda stamp: None)  # No file changes while it is open.
    tensors = {"a": np.float32([[1, 2], [3, 4]]), "b": np.int16([5, 6, 7]), "c": np.uint8(8), "d": ones(0, 2)}
    (header, data), rng, read = encode(tensors), random.Random(0), set()
    header["__metadata__"] = {"format": "pt"}
    whole = join(header, data)
    for _ in range(600):
        content = (
            garbled(rng, whole, len(whole) - len(data)) if rng.random() < 0.5 else join(mutated(rng, header), data)
        )
        (tmp_path / "model.safetensors").write_bytes(content)
        got = outcomes(tmp_path)
        read.add(refused := any(array is None for array in got))
        # A name may have changed, or an axis of length 1, but the same bytes must make up the same tensors.
        stored = sorted(array.tobytes() for array in tensors.values() if array.size)
        assert refused or sorted(np.asarray(array).tobytes() for array in got if array.size) == stored, content
    assert read == {True, False}


TRANSFORMS = {"config_groups": {"u": {"apply": [{"location": "input", "targets": ["re:b"], "ignore": ["c"]}]}}}
FOLDERS = {
    "gptq": (gptq_layer(), GPTQ | {"sym": True, "desc_act": False, "format": "gptq", "dynamic": {"+:b": {"bits": 8}}}),
    "auto-round": (gptq_layer(), AUTO_ROUND | {"data_type": "int", "extra_config": {"a": {"group_size": 128}}}),
    "packed": (packed_layer(), compressed(group(), group(["re:b"], symmetric=False), transform_config=TRANSFORMS)),
    "fp8": (fp8_layer(scale=ones(1, 1)), FP8 | {"weight_scale_semantics": "inverse", "scale_fmt": "ue8m0"}),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_configs(tmp_path, name):
    (tensors, config), rng, read = FOLDERS[name], random.Random(0), set()
    model = {"text_config": {"hidden_size": 128}, "quantization_config": config}
    write(tmp_path, tensors)
    whole = json.dumps(model).encode()
    for _ in range(150):
        content = garbled(rng, whole, len(whole)) if rng.random() < 0.2 else json.dumps(mutated(rng, model)).encode()
        (tmp_path / "config.json").write_bytes(content)
        (weight,) = outcomes(tmp_path)
        read.add(weight is None)
        assert weight is None or np.array_equal(weight.dequantize(), np.ones((8, 128))), content
    assert read == {True, False}
