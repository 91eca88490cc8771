"""Opening costs no more than the folder's size calls for, and no config makes it hang."""

import json
import sys

import pytest
from checkpoint_folders import AUTO_ROUND, GPTQ, assert_refused, encode, gptq_layer, join, ones, values, write
from product_oracle import assert_close

import jax_cutlass as jc

NAME = "a" * 60


def calls_to_open(folder):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        jc.load_checkpoint(folder)
    finally:
        sys.setprofile(None)
    return calls


def layers_with_entries(key, spelling):
    def make(folder, count):
        tensors = {name: part for i in range(count) for name, part in gptq_layer(layer=f"experts.{i}").items()}
        write(folder, tensors, **AUTO_ROUND | {key: {spelling.format(i): {"sym": i % 2 == 0} for i in range(count)}})

    return make


def shards(folder, count):
    for i in range(count):
        (folder / f"model-{i}-of-{count}.safetensors").write_bytes(join(*encode({f"t{i}": ones(1)})))


def one_shard_by_many_names(folder, count):
    write(folder, {f"t{i}": ones(1) for i in range(count)})
    places = {f"t{i}": f"{i:b}".replace("0", "./").replace("1", ".//") + "model.safetensors" for i in range(count)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    "make",
    [
        layers_with_entries("extra_config", "experts.{}"),
        layers_with_entries("dynamic", r"+:.*\.{}$"),
        shards,
        one_shard_by_many_names,
    ],
)
def test_opening_is_linear(tmp_path, make):
    calls = []
    for count in (100, 400):
        (folder := tmp_path / str(count)).mkdir()
        make(folder, count)
        calls.append(calls_to_open(folder))
    assert calls[1] < 5 * calls[0]


@pytest.mark.parametrize("own", [{"group_size": 32}, {"bits": 8}, {"sym": False}])
def test_no_pattern_runs_where_the_tensors_decide(tmp_path, own):
    write(tmp_path, gptq_layer(layer=NAME), **GPTQ, dynamic={"+:(.*)*x": own, "(a|aa)+$x": own, "a{999999999}": own})
    assert_close(values(tmp_path, f"{NAME}.weight"), 1)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ([r"(a|aa)+\1\d"], "takes over 0.5 s"),
        (["((a{999}){999}){999}"], "repeats too much"),
        (["(" * 40 + "a" + ")+" * 40], "repeats too much"),
        (["(?x)a{9 9 9 9 9 9 9 9 9}"], "a flag other than"),
        (["(?R)"], "uses recursion"),
        (["(" * 5000 + ")" * 5000], "too involved"),
        ([f"b{i}" for i in range(2001)], "2,001 patterns .* limits are 2,000 and 100,000"),
        (["b" * 100_001], "100,001 characters"),
    ],
)
def test_patterns_that_must_run_are_bounded(tmp_path, patterns, message):
    tensors = gptq_layer(0x88888888, NAME) | gptq_layer(layer="b")
    write(tmp_path, tensors, **GPTQ, dynamic={pattern: {"sym": False} for pattern in patterns})
    assert_close(assert_refused(tmp_path, f"config.json: .*{message}", f"{NAME}.weight")["b.weight"].dequantize(), 1)


@pytest.mark.parametrize(("name", "size"), [("config.json", 32_000_000), ("model.safetensors.index.json", 128_000_000)])
def test_a_json_file_past_its_limit(tmp_path, name, size):
    with (write(tmp_path, gptq_layer(), **GPTQ) / name).open("ab") as file:
        file.truncate(size + 1)
    with pytest.raises(ValueError, match=f"{name}: .* the limit for such a file is {size:,}"):
        jc.load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model.safetensors"])
def test_json_of_too_many_values_is_refused_before_it_is_parsed(tmp_path, name):
    text = b'{"weight_map": [' + b"[]," * 2_000_000 + b"[]]}"
    (write(tmp_path, {}) / name).write_bytes(text if name.endswith("json") else join(text, b""))
    with pytest.raises(ValueError, match=f"{name}: .* values, and the limit is 4,000,000"):
        jc.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("count", "own", "message"),
    [(200_001, lambda i: {}, "200,001 entries"), (1_001, lambda i: {"group_size": i}, "1,001 different settings")],
)
def test_a_config_past_its_limits(tmp_path, count, own, message):
    write(tmp_path, gptq_layer(), **GPTQ, dynamic={str(i): own(i) for i in range(count)})
    with pytest.raises(ValueError, match=f"config.json: it has {message}"):
        jc.load_checkpoint(tmp_path)
