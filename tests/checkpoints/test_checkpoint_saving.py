"""`save_checkpoint` is the inverse of `load_checkpoint`, and loses nothing when it fails."""

import json
import os
import resource
import signal
import subprocess
import sys
import tracemalloc
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from paths import ROOT
from processes import run_processes
from quantized_problems import random_weight
from safetensors import deserialize

import jax_cutlass as jc

pytestmark = pytest.mark.filterwarnings("ignore:.*Transformers 5")

DATA = ROOT / "tests/data"
FORMATS = [
    *("fp8", "fp8 channel", "int4", "int4 zeros", "int4 g32 zeros scales32", "int4 g0 scales16", "int4 g64 order"),
    *("mxfp4", "nvfp4", "nvfp4 apart"),
]


def weight(features, *shape, seed=0):
    """Returns a random `[..., n, k]` array."""
    like = np.zeros((*shape[:-2], shape[-1], shape[-2]), np.float32)
    return random_weight(np.random.default_rng(seed), like, features)[0].mT


def assert_same(folder, tensors):
    checkpoint = jc.load_checkpoint(folder)
    assert sorted(checkpoint) == sorted(tensors)
    for name, saved in tensors.items():
        loaded = checkpoint[name]
        if hasattr(saved, "dequantize"):
            assert type(loaded) is type(saved)
            loaded, saved = loaded.dequantize(), saved.dequantize()
        assert (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape), name
        assert np.asarray(loaded).tobytes() == np.asarray(saved).tobytes(), name


def file_contents(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in deserialize(file.read_bytes())}


class Lazy(Mapping):
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __getitem__(self, name):
        return self.make(int(name[1:]))

    def __iter__(self):
        return (f"t{i}" for i in range(self.count))

    def __len__(self):
        return self.count


@pytest.mark.parametrize("shape", [(256, 256), (21, 150), (2, 20, 256)])
def test_every_format_in_one_folder(tmp_path, shape):
    tensors = {f"layers.{i}.proj.weight": weight(features, *shape) for i, features in enumerate(FORMATS)}
    jc.save_checkpoint(tmp_path, tensors, max_shard_bytes=20_000)
    assert_same(tmp_path, tensors)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1


def test_any_global_scale_comes_back(tmp_path):
    """The files hold its reciprocal."""
    codes, scales = np.full((16, 16), 2), np.ones((1, 16), jnp.float8_e4m3fn)
    overall = np.float32([0, *np.linspace(1.5, 2, 30)])
    tensors = {f"l{i}.weight": jc.Fp4Array.from_parts(codes, scales, each).mT for i, each in enumerate(overall)}
    jc.save_checkpoint(tmp_path, tensors)
    assert_same(tmp_path, tensors)
    assert {tensor["dtype"] for name, tensor in file_contents(tmp_path).items() if "global" in name} == {"F32", "F64"}


def test_plain_arrays_of_any_layout(tmp_path):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    tensors = {"turned": grid.T, "strided": grid[::2, ::-1], "scalar": np.float32(3), "empty": grid[:0]}
    tensors |= {"flags": grid > 3, "ids": jnp.arange(5), "half": jnp.asarray(grid, jnp.bfloat16)}
    jc.save_checkpoint(tmp_path / "a" / "b", tensors)
    assert_same(tmp_path / "a" / "b", tensors)
    (tmp_path / "usual").touch()
    assert [file.stat().st_mode for file in (tmp_path / "a" / "b").iterdir()] == [(tmp_path / "usual").stat().st_mode]


@pytest.mark.parametrize(
    "name",
    [
        *("gptqmodel-v1", "auto-round-awq", "compressed-tensors-fp8", "deepseek-v4", "gpt-oss"),
        *("modelopt-fused-nvfp4", "modelopt-fused-fp8", "transformers-fused-fp8", "modelopt-nvfp4"),
    ],
)
def test_other_tools_folders(tmp_path, name):
    checkpoint = jc.load_checkpoint(DATA / "checkpoints" / name)
    jc.save_checkpoint(tmp_path, checkpoint)
    assert_same(tmp_path, checkpoint)


@pytest.mark.parametrize(
    "name", ["checkpoints/compressed-tensors-asymmetric", "checkpoints/compressed-tensors-mxfp4", "gpt_oss"]
)
def test_writes_the_bytes_that_the_format_s_own_tool_did(tmp_path, name):
    jc.save_checkpoint(tmp_path, jc.load_checkpoint(DATA / name))
    assert file_contents(tmp_path) == file_contents(DATA / name)


@pytest.mark.parametrize("features", ["floats", "fp8 channel", "int4 g32 zeros", "nvfp4 apart"])
def test_gpt_oss_in_other_formats(tmp_path, features):
    experts = "model.layers.0.mlp.experts"
    tensors = {
        f"{experts}.gate_up_proj": weight(features, 2, 64, 64),
        f"{experts}.down_proj": weight(features, 2, 64, 32),
    }
    tensors[f"{experts}.gate_up_proj_bias"] = np.arange(128, dtype=np.float32).reshape(2, 64)
    jc.save_checkpoint(tmp_path, tensors, config={"model_type": "gpt_oss"})
    assert_same(tmp_path, tensors)
    assert np.frombuffer(file_contents(tmp_path)[f"{experts}.gate_up_proj_bias"]["data"], np.float32)[1] == 32


def test_the_config_describes_the_new_weights(tmp_path):
    config = {"model_type": "qwen3_moe", "text_config": {"quantization_config": {"quant_method": "awq"}}}
    tensors = {f"mlp.experts.{e}.up_proj.weight": weight("int4 g32", 16, 64) for e in range(3)}
    jc.save_checkpoint(tmp_path, tensors | {"mlp.gate.weight": np.ones((3, 64), np.float32)}, config=config)
    saved = json.loads((tmp_path / "config.json").read_text())
    (group,) = saved["quantization_config"]["config_groups"].values()
    assert (saved["text_config"], saved["quantization_config"]["ignore"]) == ({}, ["mlp.gate", "lm_head"])
    assert (group["targets"], group["weights"]["group_size"]) == ([r"re:mlp\.experts\.\d+\."], 32)
    assert config["text_config"] and "quantization_config" not in config


@pytest.mark.parametrize(
    ("formats", "warning"), [(["nvfp4"], "cannot read experts in NVFP4"), (["int4 g32", "mxfp4"], "one format")]
)
def test_transformers_cannot_misread_experts(tmp_path, formats, warning):
    """It decodes them by the first group that mentions experts, and raises if that one's zero points are missing."""
    tensors = {f"layers.{i}.experts.0.w1.weight": weight(features, 16, 64) for i, features in enumerate(formats)}
    with pytest.warns(UserWarning, match=warning):
        jc.save_checkpoint(tmp_path, tensors, config={"model_type": "mixtral"})
    first, *_ = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (first["targets"], first["weights"]["symmetric"]) == (["re:(?!)experts"], False)
    assert_same(tmp_path, tensors)


def test_sharded_arrays(tmp_path):
    tensors = {"a.weight": weight("int4 zeros", 64, 256), "b.weight": weight("floats", 64, 256)}
    with jax.set_mesh(jax.make_mesh((4, 2), ("n", "k"), devices=jax.devices("cpu"))):
        specs = {"a.weight": tensors["a.weight"].partition_spec(P("n", "k")), "b.weight": P("n", "k")}
        cut = {"c.weight": weight("fp8", 384, 128), "d.weight": weight("nvfp4", 64, 96)}  # Inside their blocks
        placed = jax.device_put(tensors, specs) | {
            name: jc.shard(w, P("n", "k" if "d" in name else None)) for name, w in cut.items()
        }
        jc.save_checkpoint(tmp_path, placed)
    assert_same(tmp_path, tensors | cut)


def test_arrays_that_span_processes(tmp_path):
    script = """
import sys, jax, numpy as np, jax_cutlass as jc
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
jc.save_checkpoint(sys.argv[3], {"a": jax.device_put(np.arange(8, dtype=np.int32), sharding)})
"""
    run_processes(lambda address, rank: ["-c", script, address, str(rank), str(tmp_path)])
    assert_same(tmp_path, {"a": np.arange(8, dtype=np.int32)})


@pytest.mark.parametrize("lazy", [True, False])
def test_holds_at_most_two_shards(tmp_path, lazy):
    size, sharding = 1 << 20, jax.NamedSharding(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]), P("x"))
    tensors = Lazy(24, lambda i: np.full(size, i, np.uint8))
    tensors = tensors if lazy else jax.device_put(dict(tensors), sharding)
    tracemalloc.start()
    try:
        jc.save_checkpoint(tmp_path, tensors, max_shard_bytes=3 * size)
        assert 3 * size <= tracemalloc.get_traced_memory()[1] <= 6 * size
    finally:
        tracemalloc.stop()
    assert_same(tmp_path, tensors)


def test_refuses_a_folder_that_holds_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"already holds notes\.txt"):
        jc.save_checkpoint(tmp_path, {"a": np.ones(1)})
    with pytest.raises(OSError, match=r"notes\.txt"):  # No user can make a folder there, not even root.
        jc.save_checkpoint(tmp_path / "notes.txt" / "model", {"a": np.ones(1)})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_an_unwritable_folder(tmp_path):
    tmp_path.chmod(0o555)
    with pytest.raises(PermissionError):
        jc.save_checkpoint(tmp_path, {"a": np.ones(1)})
    assert not list(tmp_path.iterdir())


def test_a_write_that_runs_out_of_room_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"nothing was saved.*too large"):
            jc.save_checkpoint(
                tmp_path / "new", Lazy(2, lambda i: np.zeros(1 + (i << 26), np.uint8)), max_shard_bytes=1
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_killed_save_leaves_nothing_that_opens(tmp_path):
    script = """
import os, sys, numpy as np, jax_cutlass as jc
class Dying(dict):
    def __getitem__(self, name):
        return os.kill(os.getpid(), 9) if name == "c" else np.ones(4)
jc.save_checkpoint(sys.argv[1], Dying(a=0, b=0, c=0), config={"model_type": "llama"}, max_shard_bytes=1)
"""
    child = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(jc.__file__).parents[1], check=False)
    assert child.returncode == -signal.SIGKILL and list(tmp_path.rglob("*.partial"))
    for folder in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(FileNotFoundError):
            jc.load_checkpoint(folder)
    with pytest.raises(FileExistsError, match="a save that was killed"):
        jc.save_checkpoint(tmp_path, {"a": np.ones(1)})


@pytest.mark.parametrize("max_shard_bytes", [1, 10**6])
def test_the_folder_opens_only_after_the_last_move(tmp_path, monkeypatch, max_shard_bytes):
    rename, moves = Path.rename, []

    def watched(file, target):
        with pytest.raises(FileNotFoundError):
            jc.load_checkpoint(tmp_path)
        moves.append(rename(file, target))

    monkeypatch.setattr(Path, "rename", watched)
    tensors = {name: weight("int4", 16, 128) for name in ("a.weight", "b.weight")}
    jc.save_checkpoint(tmp_path, tensors, max_shard_bytes=max_shard_bytes)
    assert len(moves) >= 3
    assert_same(tmp_path, tensors)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {}, ValueError, "empty"),
        (lambda: {"a": {"b": np.ones(1)}}, TypeError, "flatten"),
        (lambda: {"a": np.array(["text"])}, TypeError, "do not hold"),
        (lambda: {"a.weight": weight("int4", 16, 128).mT}, ValueError, r"pass its \.mT"),
        (lambda: {"a.weight": weight("mxfp4", 16, 33)}, ValueError, "in pairs"),
        (lambda: {"a.weight": weight("int4", 16, 128), "a.weight_scale": np.ones(1)}, ValueError, "both a tensor and"),
        (lambda: {"a.weight": weight("int4", 16, 128), "a.lora_A.weight": np.ones((1, 1))}, ValueError, "read it back"),
        (lambda: {"a.weight": np.ones((2, 2), jnp.float8_e4m3fn)}, ValueError, "taken for codes"),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        jc.save_checkpoint(tmp_path / "new", make())
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_arrays_on_the_card(tmp_path):
    """They pass through pinned memory, which later copies use again."""
    tensors = {f"l{i}.weight": jax.device_put(weight("floats", 64, 256, seed=i)) for i in range(12)}
    tensors |= {"q.weight": jax.device_put(weight("int4", 64, 256)), "flags": jnp.arange(3) > 0, "none": jnp.ones(0)}
    jc.save_checkpoint(tmp_path, tensors, max_shard_bytes=300_000)
    assert_same(tmp_path, tensors)
