"""`load_checkpoint`, on what the formats' own tools wrote (see data/checkpoints/make.py) and on damaged copies."""

import itertools
import json
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import paths
import pytest
from checkpoint_folders import GPTQ, assert_refused, gptq_layer, split, write
from product_oracle import assert_close

import jax_cutlass as jc

DATA = paths.DATA / "checkpoints"
INT4, FP4, FP8, NO_KERNEL = [jc.Int4Array] * 2, [jc.Fp4Array] * 2, [jc.Fp8Array] * 2, [None] * 2
KINDS = {
    **dict.fromkeys(["auto-round", "auto-round-asymmetric", "auto-round-awq", "auto-round-gptq"], INT4),
    **{f"compressed-tensors-{name}": INT4 for name in ("symmetric", "asymmetric", "channel")},
    **dict.fromkeys(["gptqmodel-v1", "gptqmodel-v2"], INT4),
    **dict.fromkeys(["gpt-oss", "compressed-tensors-mxfp4", "modelopt-nvfp4", "modelopt-fused-nvfp4"], FP4),
    **dict.fromkeys(["auto-round-fp8", "compressed-tensors-fp8", "compressed-tensors-fp8-unblocked"], FP8),
    **dict.fromkeys(["modelopt-mixed", "modelopt-fused-fp8", "transformers-fused-fp8"], FP8),
    **dict.fromkeys(["auto-round-gptq-3", "auto-round-gptq-8", "gptqmodel-2-bits", "gptqmodel-3-bits"], NO_KERNEL),
    **dict.fromkeys(["compressed-tensors-widths", "compressed-tensors-int8"], NO_KERNEL),
    "compressed-tensors-mixed": [jc.Fp4Array, None],
    "modelopt-mxfp4-int8": [jc.Fp4Array, None],
    "modelopt-fp8-blocks": [jc.Fp8Array],
    "deepseek-v4": [jc.Fp8Array, jc.Fp4Array],
}
"""What each folder's saved layers come as."""
DOWN = "model.layers.0.mlp.down_proj"


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def kind_of(checkpoint, name):
    try:
        return type(checkpoint[name])
    except ValueError as error:
        assert "dequantize=True" in str(error)


@pytest.mark.parametrize("name", KINDS)
def test_weights_match_the_writers_own(name):
    checkpoint = jc.load_checkpoint(DATA / name)
    with np.load(DATA / name / "dequantized.npz") as expected:
        for (layer, want), kind in zip(expected.items(), KINDS[name], strict=True):
            key = layer if layer in checkpoint else f"{layer}.weight"
            if (
                name.startswith("modelopt-fused") and "gate_up" in key
            ):  # ModelOpt leaves gpt-oss's channels alternating.
                want = np.concatenate([want[:, ::2], want[:, 1::2]], 1)
            assert checkpoint.shape(key) == want.shape and kind_of(checkpoint, key) is kind
            got = jax.jit(kind.dequantize)(checkpoint[key]) if kind else checkpoint.read(key, dequantize=True)
            # Most tools round their products to 16 bits.
            epsilon = 2**-10 if name.startswith("gptqmodel-v") else 2**-7
            assert_close(got, want, tolerance=epsilon * abs(want) + 1e-7, name=layer)
            if kind is jc.Int4Array:
                assert (checkpoint[key].g_idx is not None) == name.startswith("gptqmodel")
    assert all(key.endswith(("weight", "bias", "_proj", "input_scale", "sinks")) for key in checkpoint)


def test_every_fixture_is_tested():
    assert sorted(path.parent.name for path in DATA.glob("*/config.json")) == sorted(KINDS)


@pytest.mark.parametrize(
    "name", ["gptqmodel-v2", "auto-round-awq", "compressed-tensors-fp8", "modelopt-nvfp4", "modelopt-mixed"]
)
def test_a_loaded_weight_multiplies(name, implementation):
    weight, want = jc.load_checkpoint(DATA / name)[f"{DOWN}.weight"], np.load(DATA / name / "dequantized.npz")[DOWN]
    y = jc.matmul(jnp.eye(want.shape[1], dtype=jnp.float16), weight, transpose_w=True, implementation=implementation)
    assert_close(y, want.T, tolerance=2**-7 * abs(want.T) + 1e-6)


@pytest.mark.parametrize(
    ("zeros", "config"),
    [(0x77777777, {}), (0x88888888, {"checkpoint_format": "gptq_v2"}), (0x88888888, {"format": "gptq_v2"})],
)
def test_gptq_versions(tmp_path, zeros, config):
    weight = jc.load_checkpoint(write(tmp_path, gptq_layer(zeros), **GPTQ | config))["a.weight"]
    assert_close(jc.matmul(jnp.ones(128, jnp.float16), weight.mT), 128)


@pytest.mark.parametrize(
    ("word", "writer", "want"),
    [
        (0x777776F7, None, [8, 0, 8, 8, 8, 8, 8, 8]),
        (0xF7777777, "auto_gptq:0.7.1", [8, 8, 8, 8, 8, 8, 8, 0]),
        (0xFF777777, "gptqmodel:7.7.0", [8, 8, 8, 8, 8, 8, 0, 1]),
        (0xFF777777, None, None),
        (0xFFFFFFF7, "auto_gptq:0.7.1", None),
        (0x777777F7, "gptqmodel:7.10.0", None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_v1_zero_point_of_zero_is_read_only_where_its_neighbours_survive(tmp_path, word, writer, want):
    write(tmp_path, gptq_layer(word), **GPTQ, sym=False, meta={"quantizer": [writer]})
    if want is None:
        assert_refused(tmp_path, "a.qzeros has zero points of 0, .* gptq_v2")
    else:
        assert jc.load_checkpoint(tmp_path)["a.weight"].to_parts()[2].ravel().tolist() == want


@pytest.mark.parametrize(
    ("name", "file", "config"),
    [
        ("auto-round-gptq", "quantize_config.json", {"bits": 4, "group_size": 64}),
        ("auto-round-awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("auto-round-gptq", "config.json", {"text_config": {"quantization_config": GPTQ | {"group_size": 64}}}),
        (
            "auto-round-gptq",
            "quantize_config.json",
            {"bits": 8, "dynamic": {"+:.*proj": {"bits": 4, "group_size": 64}}},
        ),
    ],
)
def test_other_spellings_of_the_config(tmp_path, name, file, config):
    shutil.copytree(DATA / name, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("config.json"))
    (tmp_path / file).write_text(json.dumps(config))
    got, want = (jc.load_checkpoint(folder)[f"{DOWN}.weight"].dequantize() for folder in (tmp_path, DATA / name))
    assert_close(got, np.asarray(want))


def test_opening_reads_no_tensor_and_a_lookup_reads_one(tmp_path):
    write(tmp_path, {f"t{i}": np.zeros(1 << 20, np.uint8) for i in range(16)})
    tracemalloc.start()
    try:
        checkpoint = jc.load_checkpoint(tmp_path)
        assert "t3" in checkpoint and len(checkpoint) == 16 and tracemalloc.get_traced_memory()[1] < 1 << 19
        assert sum(tensor.size for tensor in checkpoint.values()) == 16 << 20
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def shards(tmp_path):
    """A copy of a checkpoint with an index, and its last shard."""
    folder = shutil.copytree(DATA / "compressed-tensors-symmetric", tmp_path / "model")
    return folder, max(folder.glob("*.safetensors"))


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard(shards, with_index):
    folder, last = shards
    last.unlink()
    if not with_index:
        (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"-of-\d+.safetensors: .* missing"):
        jc.load_checkpoint(folder)


@pytest.mark.parametrize("kept", [0, 5, 30, -1])
def test_a_truncated_file(shards, kept):
    folder, last = shards
    last.write_bytes(last.read_bytes()[:kept])
    with pytest.raises(ValueError, match=rf"{last.name}: .*truncated"):
        jc.load_checkpoint(folder)


@pytest.mark.parametrize("place", ["../outside.safetensors", "{}/outside.safetensors", "model.bin", 3])
def test_an_index_stays_in_its_folder(shards, place):
    folder, last = shards
    shutil.copy(last, folder.parent / "outside.safetensors")
    place = place.format(folder.parent) if isinstance(place, str) else place
    edit(folder / "model.safetensors.index.json", lambda index: index["weight_map"].update(extra=place))
    with pytest.raises(ValueError, match=r"index.json: tensor extra must be in a .safetensors file inside the folder"):
        jc.load_checkpoint(folder)


def test_links_as_in_the_hubs_cache(tmp_path):
    for file in (DATA / "compressed-tensors-symmetric").iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert jc.load_checkpoint(str(tmp_path))[f"{DOWN}.weight"].shape == (64, 128)


def test_the_docs_take_a_folder_to_a_layer(tmp_path):
    page, names = (DATA.parents[2] / "docs/checkpoints.md").read_text(encoding="utf-8"), {}
    exec(page.split("```python")[1].split("```")[0], names)
    tensors = {"model.layers.0.mlp.gate.weight": np.zeros((2, 128), np.float32)}
    for expert, name in itertools.product(range(2), ("gate", "up", "down")):
        prefix = f"model.layers.0.mlp.experts.{expert}.{name}_proj"
        tensors[f"{prefix}.qweight"] = np.full((16, 128), 0x99999999, np.uint32)
        tensors[f"{prefix}.qzeros"] = np.full((1, 16), 0x77777777, np.uint32)
        tensors[f"{prefix}.scales"] = np.full((1, 128), (expert + 1) / 128, np.float16)
    y = names["sparse_block"](write(tmp_path, tensors, **GPTQ), jnp.ones((3, 128), jnp.float16))
    assert_close(y, np.mean([scale**3 / (1 + np.exp(-scale)) for scale in (1, 2)]), tolerance=0.01)


def test_pickles_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        jc.load_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match="local folder"):
        jc.load_checkpoint(tmp_path / "org/model")


def test_a_file_is_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"pass its folder, '{tmp_path}'"):
        jc.load_checkpoint(write(tmp_path, {}) / "model.safetensors")


@pytest.mark.parametrize("side", ["._model.safetensors", "._model.safetensors.index.json", "._m-1-of-2.safetensors"])
def test_a_macs_side_file_is_ignored(tmp_path, side):
    (tmp_path / side).write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    assert_close(jc.load_checkpoint(write(tmp_path, gptq_layer(), **GPTQ))["a.weight"].dequantize(), 1)


def test_only_files_are_opened(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(FileNotFoundError, match=r"model.safetensors: .* is not a file"):
        jc.load_checkpoint(tmp_path)


def test_a_relative_path_outlives_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"t": np.ones(2, np.float32)}))
    checkpoint = jc.load_checkpoint(".")
    monkeypatch.chdir(DATA)
    assert_close(checkpoint["t"], 1)


@pytest.mark.parametrize(("name", "part"), [("gptqmodel-v2", "g_idx"), ("compressed-tensors-asymmetric", "point")])
def test_an_index_that_forgets_a_part_changes_no_value(tmp_path, name, part):
    shutil.copytree(DATA / name, tmp_path, dirs_exist_ok=True)
    places = {key: file.name for file in tmp_path.glob("*.safetensors") for key in split(file.read_bytes())[0]}
    listed = {key: place for key, place in places.items() if not key.endswith((part, "__metadata__"))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    got, want = (jc.load_checkpoint(folder)[f"{DOWN}.weight"].dequantize() for folder in (tmp_path, DATA / name))
    assert_close(got, np.asarray(want))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(shards, encoding):
    folder, _ = shards
    want = jc.load_checkpoint(folder)[f"{DOWN}.weight"].dequantize()
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert_close(jc.load_checkpoint(folder)[f"{DOWN}.weight"].dequantize(), np.asarray(want))
