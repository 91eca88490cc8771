"""A folder that changes, or that holds an earlier save's leftovers, gives one version's values or an error."""

import json
import os

import numpy as np
import pytest
from checkpoint_folders import GPTQ, encode, gptq_layer, join, ones, values, write
from jax.numpy import bfloat16
from product_oracle import assert_close

import jax_cutlass as jc
from jax_cutlass._checkpoint.transfer import staging

CHANGED = r"model.safetensors: the file has changed since it was opened"


def saved(value, dtype=np.float16):
    tensors = {"t": np.full((64, 64), value, dtype)} | gptq_layer(scales=np.full((1, 8), value, dtype))
    header, data = encode(tensors)
    return join(json.dumps(header).ljust(1000).encode(), data)


def keep_the_time(file):
    before = file.stat()
    file.write_bytes(saved(5))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(file):
    file.with_name("new").write_bytes(saved(5))
    file.with_name("new").replace(file)


CHANGES = {
    "other values": lambda file: file.write_bytes(saved(5)),
    "another dtype": lambda file: file.write_bytes(saved(3, bfloat16)),
    "the same modification time": keep_the_time,
    "renamed over": rename_over,
    "emptied": lambda file: file.write_bytes(b""),
    "truncated": lambda file: os.truncate(file, 2000),
    "removed": lambda file: file.unlink(),
}


@pytest.fixture
def file(tmp_path):
    (file := write(tmp_path, {}, **GPTQ) / "model.safetensors").write_bytes(saved(3))
    return file


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_after_opening(file, change):
    checkpoint = jc.load_checkpoint(file.parent)
    CHANGES[change](file)
    for name in ("t", "a.weight"):
        with pytest.raises(ValueError, match=CHANGED):
            checkpoint[name]


@pytest.mark.parametrize("change", ["other values", "the same modification time", "emptied", "truncated"])
def test_a_file_that_changes_in_the_middle_of_a_read(file, monkeypatch, change):
    checkpoint, tasks, copy = jc.load_checkpoint(file.parent), [], staging.copy

    def copy_and_change(pieces):
        tasks.append(copy(pieces))
        if len(tasks) == 2:
            CHANGES[change](file)
        return tasks[-1]

    monkeypatch.setattr(staging, "PIECE_BYTES", 1024)
    monkeypatch.setattr(staging, "_MOST_THREADS", 1)
    monkeypatch.setattr(staging, "copy", copy_and_change)
    with pytest.raises(ValueError, match=CHANGED):
        checkpoint["t"]


def test_a_link_that_is_pointed_elsewhere(tmp_path):
    for value in (3, 5):
        (tmp_path / str(value)).write_bytes(saved(value))
    (link := write(tmp_path, {}, **GPTQ) / "model.safetensors").unlink()
    link.symlink_to("3")
    checkpoint = jc.load_checkpoint(tmp_path)
    link.unlink()
    link.symlink_to("5")
    with pytest.raises(ValueError, match=CHANGED):
        checkpoint["t"]


def write_index(folder, places):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(("index", "shards"), [(True, 2), (True, 0), (False, 2), (False, 1)])
def test_one_file_wins_over_an_earlier_saves_shards(tmp_path, index, shards):
    places = {name: f"model-0000{number + 1}-of-00002.safetensors" for number, name in enumerate("tu")}
    for name in list(places)[:shards]:
        (tmp_path / places[name]).write_bytes(join(*encode({name: ones(2)})))
    if index:
        write_index(tmp_path, places)
    checkpoint = jc.load_checkpoint(write(tmp_path, {"t": 2 * ones(2)}))
    assert {name: array.tolist() for name, array in checkpoint.items()} == {"t": [2, 2]}


def test_an_index_may_add_a_file_to_a_model_of_one(tmp_path):
    (tmp_path / "extra.safetensors").write_bytes(join(*encode({"u": ones(1), "v": ones(1)})))
    write_index(tmp_path, {"t": "model.safetensors", "u": "extra.safetensors", "v": "extra.safetensors"})
    checkpoint = jc.load_checkpoint(write(tmp_path, {"t": 2 * ones(1), "v": 2 * ones(1)}))
    assert {name: array.item() for name, array in checkpoint.items()} == {"t": 2, "u": 1, "v": 2}


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}config.json" for name in ("", "quantize_", "quantization_", "quant_", "hf_quant_")),
        *("model.safetensors", "model.safetensors.index.json", "extra.safetensors"),
    ],
)
def test_a_broken_link(tmp_path, name):
    (link := write(tmp_path, gptq_layer(), **GPTQ) / name).unlink(missing_ok=True)
    link.symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=f"{name}: it is a broken link"):
        jc.load_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_side_file_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps({"format": "gptq_v2"}, indent=2)
    (tmp_path / "quantize_config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert_close(values(write(tmp_path, gptq_layer(0x55555555), **GPTQ, sym=False)), 4)
