"""Reading a folder's weights compressed, and saving them again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_models
from checkpoint_folders import write
from compressed_layout import ALL_PATTERNS, awkward, bits_of
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._checkpoint.transfer import compressed

pytestmark = pytest.mark.filterwarnings("ignore:compressing .* saves nothing")

BFLOAT16 = jnp.bfloat16
NAMES = [f"experts.{i}.weight" for i in range(8)]


@pytest.fixture
def experts():
    """Later ones need longer lists, and one has NaNs and subnormals."""
    rng = np.random.default_rng(0)
    w = np.stack(
        [rng.normal(0, 0.02, (32, 128)).astype(BFLOAT16) if i < 3 else awkward(rng, 32, 128) for i in range(8)]
    )
    w[6, :2] = ALL_PATTERNS[0x7F80:0x8080].view(BFLOAT16).reshape(2, 128)
    return w


def assert_holds(array, floats):
    assert isinstance(array, jc.CompressedArray)
    np.testing.assert_array_equal(bits_of(array.dequantize(BFLOAT16)), bits_of(floats))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("spec", [None, P("a", None, "b"), P(None, "b", "a")], ids=str)
def test_a_stack_is_read_a_few_matrices_at_a_time(tmp_path, monkeypatch, experts, spec, transpose):
    checkpoint, counts = jc.load_checkpoint(write(tmp_path, dict(zip(NAMES, experts, strict=True)))), []
    mesh, read = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu")[:4]), compressed.read_matrices
    monkeypatch.setattr(compressed, "PLAIN_BYTES", experts[0].nbytes)
    monkeypatch.setattr(compressed, "read_matrices", lambda *a: counts.append(len(a[1])) or read(*a))
    sharding = spec and jax.NamedSharding(mesh, spec)
    array = checkpoint.read(NAMES, transpose=transpose, sharding=sharding, compress=True)
    assert counts == ([4, 4] if spec else [1] * 8)
    assert array.contract_axis == (-2 if transpose else -1)
    assert_holds(array, experts.mT if transpose else experts)
    assert not spec or array.dequantize().sharding.is_equivalent_to(sharding, 3)


def test_it_is_saved_as_plain_bfloat16(tmp_path, experts):
    (tmp_path / "first").mkdir()
    array = jc.load_checkpoint(write(tmp_path / "first", {"a.weight": experts[6]})).read("a.weight", compress=True)
    jc.save_checkpoint(tmp_path / "second", {"a.weight": array})
    saved = jc.load_checkpoint(tmp_path / "second")
    assert "quantization_config" not in saved.config
    np.testing.assert_array_equal(bits_of(saved["a.weight"]), bits_of(experts[6]))


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (np.ones(8, BFLOAT16), "only matrices"),
        (np.ones((8, 8), np.int32), "of floats"),
        (np.ones((8, 8), np.float16), "exactly"),
    ],
)
def test_other_tensors_are_refused(tmp_path, tensor, cause):
    with pytest.raises(ValueError, match=f"{cause}.* a.weight is"):
        jc.load_checkpoint(write(tmp_path, {"a.weight": tensor})).read("a.weight", compress=True)


def weights_of(block):
    is_leaf = lambda node: not isinstance(node, tuple | list)  # noqa: E731
    return jax.tree.leaves([block["w_in"], block["w_out"], block.get("shared", ())], is_leaf=is_leaf)


@pytest.mark.parametrize("case", ["qwen2_moe", "gpt_oss"])
def test_a_block(tmp_path, case):
    checkpoint, layer = tiny_models.opened(tmp_path, case), 1
    with pytest.raises(ValueError, match=r"dtype=jnp\.bfloat16"):
        checkpoint.read_block(layer, compress=True)
    with pytest.raises(ValueError, match="dtype must be that or None"):
        checkpoint.read_block(layer, dtype=jnp.float16, compress=True)
    block, plain = (checkpoint.read_block(layer, dtype=BFLOAT16, compress=flag) for flag in (True, False))
    for array, floats in zip(weights_of(block), weights_of(plain), strict=True):
        assert_holds(array, floats)


def test_quantized_experts_stay_so_unless_they_have_no_kernel(tmp_path):
    layer = 1
    for writer, kind in ((tiny_models.fp8, jc.Fp8Array), (tiny_models.gptq8, jc.CompressedArray)):
        (tmp_path / kind.__name__).mkdir()
        block = tiny_models.opened(tmp_path / kind.__name__, "mixtral", writer).read_block(layer, compress=True)
        assert set(map(type, weights_of(block))) == {kind}
