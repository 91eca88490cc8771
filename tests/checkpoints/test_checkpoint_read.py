"""`read` and `shape`: stacking, transposing, sharding and dequantizing, and what they cost."""

import functools
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_layers as layers
from checkpoint_folders import FP8, GPTQ, fp8_layer, gptq_layer, ones, write
from jax.sharding import AxisType, NamedSharding
from product_oracle import assert_close

import jax_cutlass as jc
from benchmarks import loading
from jax_cutlass._checkpoint.folder.reading import OpenFiles
from jax_cutlass._checkpoint.transfer import matrices, staging

P = jax.P
KERNEL_FORMATS = {
    "GPTQ": layers.gptq,
    "AWQ": layers.awq,
    "packed by channel": functools.partial(layers.pack_quantized, size=None),
    "FP8": layers.fp8,
    "FP8 by channel": functools.partial(layers.fp8, by_channel=True),
    "MXFP4": layers.mxfp4,
    "NVFP4": layers.nvfp4,
    "plain": layers.plain,
}
OTHER_FORMATS = {
    "3-bit GPTQ": functools.partial(layers.gptq, bits=3, reordered=True),
    "5-bit packed": functools.partial(layers.pack_quantized, bits=5),
    "INT8": layers.int8,
}
FORMATS = KERNEL_FORMATS | OTHER_FORMATS


def experts(folder, writers, n=256, k=256, **overrides):
    """A checkpoint with a layer from each writer, their names, and their values."""
    rng = np.random.default_rng(0)
    tensors, configs, want = zip(*(writer(rng, f"e.{i}", n, k) for i, writer in enumerate(writers)), strict=True)
    write(folder, {name: part for layer in tensors for name, part in layer.items()}, **configs[0] | overrides)
    return jc.load_checkpoint(folder), [f"e.{i}.weight" for i in range(len(writers))], np.stack(want)


def mesh_of(shape=(2, 2, 2), kind=AxisType.Explicit):
    return jax.make_mesh(shape, tuple("abc"[: len(shape)]), (kind,) * len(shape), devices=jax.devices("cpu"))


def floats(array):
    return array if isinstance(array, jax.Array) else jax.jit(lambda a: a.dequantize())(array)


def assert_sharded(array, sharding):
    wanted = sharding if isinstance(array, jax.Array) else array.partition_spec(sharding)
    for leaf, own in zip(jax.tree.leaves(array), jax.tree.leaves(wanted), strict=True):
        assert leaf.sharding.is_equivalent_to(own, leaf.ndim) and leaf.sharding.mesh == own.mesh


@pytest.mark.parametrize("name", KERNEL_FORMATS)
def test_experts_go_straight_onto_a_mesh(tmp_path, name):
    checkpoint, names, want = experts(tmp_path, [FORMATS[name]] * 6, k=512)
    sharding = NamedSharding(mesh_of(), P("a", "b", "c"))
    got = checkpoint.read(names, transpose=True, sharding=sharding)
    assert isinstance(got, jax.Array) == (name == "plain") and checkpoint.shape(names[0]) == (256, 512)
    assert_sharded(got, sharding)
    assert_close(floats(got), want.mT)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantized_shares_may_cut_words_and_blocks(tmp_path, name):
    checkpoint, names, want = experts(tmp_path, [FORMATS[name]] * 2, n=136, k=160)
    sharding = NamedSharding(mesh_of((2, 4)), P(None, "a", "b"))
    got = checkpoint.read(names, sharding=sharding, dequantize=True)
    assert got.dtype == (jnp.float16 if name == "plain" else jnp.bfloat16)
    assert_sharded(got, sharding)
    assert_close(got, want)


@pytest.mark.parametrize("spec", [None, P("a"), P(None, ("c", "a"), "b"), P(None, "b")])
def test_gpt_osss_halves_are_parted_in_every_share(tmp_path, spec):
    tensors, config, want, bias = layers.gpt_oss(np.random.default_rng(0), 2, 64, 64)
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors, **config))
    with jax.set_mesh(mesh_of()):
        assert_close(floats(checkpoint.read("e.gate_up_proj", sharding=spec)), want)
        assert_close(checkpoint.read("e.gate_up_proj_bias", sharding=spec and P(*spec[:2])), bias)


def test_fused_experts_stack_into_layers_and_a_share_may_span_both_halves(tmp_path):
    tensors, config, want, _ = layers.gpt_oss(np.random.default_rng(0), 2, 96, 32)
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors, **config))
    sharding = NamedSharding(mesh_of((3,)), P(None, None, None, "a"))
    got = checkpoint.read(["e.gate_up_proj"] * 3, transpose=True, sharding=sharding)
    assert_close(floats(got), np.stack([want.mT] * 3))


@pytest.mark.parametrize("spec", [None, P("a", None, "b")])
def test_experts_that_differ_stack_and_make_a_layer(tmp_path, spec):
    """The first was only rounded, and the others differ in their order, group size and symmetry."""
    kinds = [{}, {"reordered": True}, {"size": 64, "symmetric": True}, {"size": 64, "reordered": True}]
    writers = [functools.partial(layers.gptq, **kind) for kind in kinds]
    checkpoint, names, want = experts(tmp_path, writers, 128, 128, dynamic={r"e\.[23]": {"group_size": 64}})
    w = checkpoint.read(names, transpose=True, sharding=spec and NamedSharding(mesh_of(kind=AxisType.Auto), spec))
    assert_close(floats(w), want.mT)
    x, ids = np.random.default_rng(0).normal(size=(4, 128)).astype(np.float32), np.arange(4)[:, None]
    y = jax.jit(functools.partial(jc.moe, activation="relu"))(x, *jax.device_get((w, w)), ids, ones(4, 1))
    hidden = np.maximum(np.einsum("enk,ek->en", want, x), 0)
    assert_close(y, np.einsum("enk,ek->en", want, hidden), tolerance=1e-4)


def test_formats_that_differ_stack_once_dequantized(tmp_path):
    checkpoint, names, want = experts(tmp_path, [layers.mxfp4, layers.fp8, layers.plain])
    assert_close(checkpoint.read(names, dequantize=True), want)
    with pytest.raises(ValueError, match=r"e.0.weight has MXFP4 and e.1.weight has FP8 in blocks.* dequantize=True"):
        checkpoint.read(names)


@pytest.mark.parametrize("name", ["GPTQ", "plain"])
def test_many_batches_of_many_pieces(tmp_path, monkeypatch, name):
    monkeypatch.setattr(matrices, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(staging, "PIECE_BYTES", 3000)
    checkpoint, names, want = experts(tmp_path, [FORMATS[name]] * 13)
    assert_close(floats(checkpoint.read(names[::-1])), want[::-1])


@pytest.mark.parametrize(
    ("shape", "spec"), [((), P("a")), ((4,), P(None, "a")), ((0, 4), P("a", "b")), ((2, 4, 6), P(None, "a", "b", "c"))]
)
def test_plain_tensors_of_any_rank(tmp_path, shape, spec):
    want = np.arange(2 * np.prod(shape, dtype=int), dtype=np.int64).reshape(2, *shape)
    checkpoint = jc.load_checkpoint(write(tmp_path, {"x": want[0, ...], "y": want[1, ...]}))
    for transpose in (False, True)[: 1 + bool(shape)]:
        got = checkpoint.read(iter("xy"), transpose=transpose, sharding=NamedSharding(mesh_of(), spec))
        assert got.dtype == jnp.int32
        assert_close(got, want.mT if transpose else want)


@pytest.mark.parametrize("name", ["MXFP4", "plain"])
@pytest.mark.parametrize("spec", [None, P("a")])
def test_a_read_inside_jit_is_a_constant(tmp_path, name, spec):
    checkpoint, names, want = experts(tmp_path, [FORMATS[name]] * 2, 32, 32)
    with jax.set_mesh(mesh_of()):
        assert_close(jax.jit(lambda: floats(checkpoint.read(names, sharding=spec)))(), want)


@pytest.mark.parametrize("name", ["MXFP4", "plain"])
def test_a_lookup_goes_where_new_arrays_do(tmp_path, name):
    checkpoint, (key,), (want,) = experts(tmp_path, [FORMATS[name]], 32, 32)
    with jax.default_device(device := jax.devices("cpu")[3]):
        assert all(leaf.devices() == {device} and not leaf.committed for leaf in jax.tree.leaves(checkpoint[key]))
    with jax.set_mesh(mesh := mesh_of()):
        assert_sharded(checkpoint[key], NamedSharding(mesh, P()))
        assert_close(jax.jit(jax.shard_map(lambda: floats(checkpoint[key]), in_specs=(), out_specs=P()))(), want)


def test_a_read_can_go_to_host_memory(tmp_path):
    checkpoint, names, want = experts(tmp_path, [layers.mxfp4] * 2, 32, 32)
    got = checkpoint.read(names, sharding=NamedSharding(mesh_of(), P("a"), memory_kind="pinned_host"))
    assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(got)} == {"pinned_host"}
    assert_close(floats(jax.tree.map(np.asarray, got)), want)


def test_each_byte_is_read_once_however_many_devices_hold_it(tmp_path, monkeypatch):
    checkpoint, names, _ = experts(tmp_path, [layers.mxfp4] * 4)
    copied, copy = [], staging.copy
    monkeypatch.setattr(staging, "copy", lambda pieces: copied.append(count := copy(pieces)) or count)
    got = checkpoint.read(names, sharding=NamedSharding(mesh_of(), P("a", None, "c")))
    assert sum(copied) == got.nbytes


def test_a_shape_is_compiled_once(tmp_path, caplog):
    checkpoint, names, _ = experts(tmp_path, [functools.partial(layers.gptq, reordered=True)] * 8, 48, 96)
    sharding, counts = NamedSharding(mesh_of(), P("a")), []
    for some in (names[:4], names[4:]):
        caplog.clear()
        with jax.log_compiles():
            checkpoint.read(some, sharding=sharding)
        counts.append(sum(message.startswith("Compiling") for message in caplog.messages))
    assert counts == [2, 0]  # One makes the result, and one fills it.


def test_the_host_holds_less_than_the_result(tmp_path):
    checkpoint, names, _ = experts(tmp_path, [layers.mxfp4] * 16, 512, 1024)
    checkpoint.read(names)
    tracemalloc.start()
    try:
        assert checkpoint.read(names).nbytes > tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["MXFP4", "plain"])
def test_only_a_long_read_shows_progress(tmp_path, monkeypatch, capsys, name):
    checkpoint, names, _ = experts(tmp_path, [FORMATS[name]] * 2, 32, 32)
    checkpoint.read(names)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(staging, "QUIET_SECONDS", 0)
    monkeypatch.setattr(staging, "QUIET_BYTES", 0)
    checkpoint.read(names)
    out, err = capsys.readouterr()
    assert not out and "e.0.weight and 1 more" in err and "B/s" in err


@pytest.mark.parametrize("name", ["MXFP4", "plain"])
def test_devices_that_split_the_rows_share_each_read(tmp_path, monkeypatch, name):
    checkpoint, names, want = experts(tmp_path, [FORMATS[name]] * 2)
    counts, read_into = [], OpenFiles.read_into
    monkeypatch.setattr(OpenFiles, "read_into", lambda *given: counts.append(given[1].nbytes) or read_into(*given))
    got = checkpoint.read(names, sharding=NamedSharding(mesh_of((4,)), P(None, None, "a")))
    assert sum(counts) == got.nbytes
    assert_close(floats(got), want)


def test_stacking_fp8_does_not_touch_the_whole_stack_for_each_matrix(tmp_path, monkeypatch):
    checkpoint, names, want = experts(tmp_path, [layers.fp8] * 64, 128, 128)
    temporaries, repack = [], matrices.repack

    def measured(*arguments):
        if not temporaries:
            temporaries.append(repack.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
        return repack(*arguments)

    monkeypatch.setattr(matrices, "repack", measured)
    got = checkpoint.read(names)
    assert temporaries[0] < got.nbytes / 2
    assert_close(floats(got), want)


def test_stored_nans_are_read_whatever_jax_is_checking_for(tmp_path):
    tensors = gptq_layer(scales=np.full((1, 8), np.nan, np.float16))
    with jax.debug_nans(True):
        got = jc.load_checkpoint(write(tmp_path, tensors, **GPTQ)).read(["a.weight"] * 2)
    assert np.isnan(floats(got)).all()


@pytest.mark.parametrize(
    ("names", "options", "error", "message"),
    [
        ("c", {}, KeyError, "c"),
        ([], {}, ValueError, "names is empty"),
        ({"a.weight"}, {}, TypeError, "names must be a string, or a sequence"),
        (["a.weight", "v"], {}, ValueError, r"one shape, but a.weight has \(8, 128\) and v has \(4,\)"),
        (["v", "i"], {}, ValueError, "one dtype, but v has float32 and i has int32"),
        ("v", {"transpose": True}, ValueError, "transpose needs two axes"),
        ("v", {"dequantize": "yes"}, TypeError, "dequantize"),
        ("v", {"sharding": "a"}, TypeError, "sharding must be a NamedSharding or a PartitionSpec"),
        ("v", {"sharding": P("a")}, ValueError, "names no devices"),
    ],
)
def test_bad_arguments(tmp_path, names, options, error, message):
    tensors = gptq_layer() | {"v": ones(4), "i": ones(4, dtype=np.int32)}
    with pytest.raises(error, match=message):
        jc.load_checkpoint(write(tmp_path, tensors, **GPTQ)).read(names, **options)


@pytest.mark.parametrize(
    ("writer", "spec", "message"),
    [
        (layers.fp8, P(("a", "b"), None), "inside a block of 128"),
        (functools.partial(layers.gptq, reordered=True), P(None, "a"), "cannot be split along k"),
        (layers.plain, P(None, None, "a"), "at most the 2 axes"),
    ],
)
def test_a_sharding_that_cannot_be_is_refused(tmp_path, writer, spec, message):
    checkpoint, (name,), _ = experts(tmp_path, [writer], n=192)
    with jax.set_mesh(mesh_of()), pytest.raises(ValueError, match=message):
        checkpoint.read(name, sharding=spec)


def test_shape_takes_one_name(tmp_path):
    with pytest.raises(TypeError, match="name must be one string"):
        jc.load_checkpoint(write(tmp_path, {"v": ones(4)})).shape(["v"])


def test_an_uneven_share_is_refused(tmp_path):
    checkpoint = jc.load_checkpoint(write(tmp_path, fp8_layer(scale=ones(1, 1)), **FP8))
    with pytest.raises(ValueError, match=r"does not divide the result's shape, \(3, 8, 128\)"):
        checkpoint.read(["a.weight"] * 3, sharding=NamedSharding(mesh_of(), P("a")))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("format", "reads"), [("gptq", 6), ("compressed", 3)])
def test_the_benchmark_reads_back_what_it_wrote(tmp_path, format, reads):
    layer = loading.LAYERS[format](np.random.default_rng(0), experts=1)
    assert f" in {reads} reads" in loading.measure(tmp_path, layer, loading.write(tmp_path, layer, 0.003))


@pytest.mark.parametrize(
    ("writers", "length"),
    [
        ([layers.fp8] * 2, 768),
        ([layers.fp8] * 2, 384),
        ([functools.partial(layers.gptq, size=128)] * 2, 768),
        ([layers.nvfp4] * 2, 192),
    ],
    ids=["FP8 192", "FP8 96", "GPTQ", "NVFP4"],
)
def test_shares_may_end_inside_blocks(tmp_path, writers, length):
    checkpoint, names, want = experts(tmp_path, writers, length, length)
    whole = checkpoint.read(names, transpose=True)
    for spec in P("a", "b"), P(None, None, "b"):
        sharding = NamedSharding(mesh_of((2, 4)), spec)
        got = checkpoint.read(names, transpose=True, sharding=sharding)
        assert isinstance(got, type(whole)) and got.nbytes < (1.7 if length == 384 else 1.4) * whole.nbytes
        assert_sharded(got, sharding)
        np.testing.assert_array_equal(floats(got), want.mT)
        assert jax.tree.structure(got) == jax.tree.structure(jc.shard(whole, sharding))
    jc.save_checkpoint(
        tmp_path / "saved",
        {"one.weight": checkpoint.read(names[0], sharding=sharding.update(spec=P(None, "b")))},
        config={},
    )
    np.testing.assert_array_equal(floats(jc.load_checkpoint(tmp_path / "saved")["one.weight"]), want[0])
