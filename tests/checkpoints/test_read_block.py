"""`read_block` gives what Transformers computes (see data/blocks/make.py), or says why it cannot."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_models as tiny
from jax.sharding import NamedSharding
from paths import ROOT
from tiny_models import MODELS, X, opened, row_errors, tensors_of

import jax_cutlass as jc
from jax_cutlass._checkpoint.models.table import MODELS as TABLE

BY_HAND = {"llama4_text": "llama4", "gemma4_text": "gemma4", "longcat_flash": "longcat"}
BY_HAND |= {"nemotron_h": "nemotron", "nemotron_h latent": "nemotron"}
KNOWN = [case for case in MODELS if case not in BY_HAND]
QUANTIZED = jc.Int4Array, jc.Fp8Array, jc.Fp4Array
MLP = "model.layers.1.mlp"


@jax.jit
def run(x, block):
    return jc.moe_block(x, **block)


def matrices(block):
    return jax.tree.leaves([block["w_in"], block["w_out"]], is_leaf=lambda w: isinstance(w, QUANTIZED))


@jax.jit
def in_float32(block):
    def widened(w):
        return w.dequantize(jnp.float32) if isinstance(w, QUANTIZED) else w.astype(jnp.float32)

    return jax.tree.map(widened, block, is_leaf=lambda w: isinstance(w, QUANTIZED))


def assert_matches(block, case):
    assert row_errors(run(X, in_float32(jax.device_get(block))), case).max() < 1e-5


def test_every_row_of_the_table_is_tested():
    configs = [MODELS[case]["config"] for case in KNOWN]
    assert {one.get("text_config", one)["model_type"].removesuffix("_text") for one in configs} == TABLE.keys()


@pytest.mark.parametrize("case", KNOWN)
def test_a_block_matches_transformers(tmp_path, case):
    assert row_errors(run(X, opened(tmp_path, case).read_block(1)), case).max() < 1e-5


@pytest.mark.parametrize("case", BY_HAND)
@pytest.mark.usefixtures("standard_promotion")
def test_the_docs_build_other_models(tmp_path, case):
    page, names = (ROOT / "docs/models.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    checkpoint = opened(tmp_path, case)
    y = jax.jit(functools.partial(names[f"{BY_HAND[case]}_block"], checkpoint, 1))(X)
    assert row_errors(y, case).max() < 1e-5
    with pytest.raises(ValueError, match=f"model_type is '{case.split()[0]}'"):
        checkpoint.read_block(1)


@pytest.mark.parametrize(
    ("case", "writer", "kind"),
    [
        ("qwen2_moe", tiny.gptq, jc.Int4Array),
        ("kimi_k25", tiny.pack_quantized, jc.Int4Array),
        ("minimax_m2", tiny.fp8, jc.Fp8Array),
        ("granitemoe", tiny.fp8, jc.Fp8Array),
        ("qwen3_next", tiny.nvfp4, jc.Fp4Array),
        ("deepseek_v4", tiny.deepseek_v4, jc.Fp4Array),
        ("mixtral", tiny.gptq8, jax.Array),
    ],
)
def test_a_quantized_block_matches_transformers(tmp_path, case, writer, kind):
    block = opened(tmp_path, case, writer).read_block(1)
    assert all(isinstance(w, kind) for w in matrices(block))
    assert_matches(block, case)
    bound = 0.06 if writer in (tiny.fp8, tiny.deepseek_v4) else 0.02  # FP8 weights have x rounded to FP8 too.
    assert np.median(row_errors(run(X.astype(jnp.bfloat16), block), case)) < bound


@pytest.mark.parametrize("where", [r"experts\.[0-5]\.", r"gate_proj", r"mlp\.gate\.|_proj"])
def test_a_block_of_which_only_some_layers_are_quantized(tmp_path, where):
    checkpoint = opened(tmp_path, "qwen2_moe", tiny.gptq, where, tensors_of("qwen2_moe", np.float16))
    block = checkpoint.read_block(1)
    assert_matches(block, "qwen2_moe")
    assert jax.eval_shape(run, X.astype(jnp.bfloat16), block).dtype == jnp.bfloat16


def test_dtype_casts_the_experts_that_are_floats(tmp_path):
    checkpoint = opened(tmp_path, "qwen2_moe", tiny.gptq, r"\.experts\.", tensors_of("qwen2_moe", np.float16))
    assert checkpoint.read_block(1)["shared"][1].dtype == jnp.float16
    block = checkpoint.read_block(1, dtype=jnp.bfloat16)
    assert block["shared"][1].dtype == jnp.bfloat16 and block["router"].weight.dtype == jnp.float16
    assert isinstance(block["w_out"], jc.Int4Array)


@pytest.mark.parametrize(
    ("case", "writer", "kind"),
    [
        ("gpt_oss", None, jax.Array),
        ("deepseek_v3", tiny.fp8, jc.Fp8Array),
        ("glm4_moe", tiny.gptq, jc.Int4Array),
        ("qwen3_5_moe fused", tiny.fp8, jc.Fp8Array),
        ("qwen3_moe fused", tiny.nvfp4, jc.Fp4Array),
        ("granitemoe", tiny.fp8, None),  # Its gate and up channels share a block.
        ("gpt_oss", tiny.fp8, None),  # They also alternate.
    ],
)
def test_a_block_on_a_mesh(tmp_path, case, writer, kind):
    mesh = jax.make_mesh((2, 2), ("expert", "tensor"), devices=jax.devices("cpu"))
    where = tiny.PROJECTION if kind else "input_linear|gate_up_proj$"
    sharding = NamedSharding(mesh, jax.P("expert", None, "tensor"))
    block = opened(tmp_path, case, writer, where).read_block(1, sharding=sharding)
    assert all(isinstance(w, kind or jax.Array) for w in matrices(block))
    for leaf in (jax.tree.leaves(w)[0] for w in matrices(block)):
        assert leaf.addressable_shards[0].data.size * 4 == leaf.size
    assert_matches(block, case)
    with jax.set_mesh(mesh):
        y = run(jax.device_put(X.astype(jnp.bfloat16 if writer else np.float32), jax.P("expert")), block)
    assert np.median(row_errors(y, case)) < (0.06 if writer else 1e-5)


def test_the_halves_of_fused_fp8_experts_split_inside_their_blocks(tmp_path):
    sharding = NamedSharding(jax.make_mesh((4,), ("tensor",), devices=jax.devices("cpu")), jax.P(None, None, "tensor"))
    block = opened(tmp_path, "qwen3_5_moe fused", tiny.fp8).read_block(1, sharding=sharding)
    assert all(isinstance(w, jc.Fp8Array) for w in matrices(block))
    assert_matches(block, "qwen3_5_moe fused")


def test_a_block_is_replicated_on_the_current_mesh_or_split_by_a_spec(tmp_path):
    checkpoint = opened(tmp_path, "qwen2_moe")
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))):
        assert all(len(leaf.devices()) == 2 for leaf in jax.tree.leaves(checkpoint.read_block(1)))
        block = checkpoint.read_block(1, sharding=jax.P(None, "data"))
        assert block["w_out"].sharding.spec == jax.P(None, None, "data")
        assert row_errors(run(jax.device_put(X, jax.P("data")), block), "qwen2_moe").max() < 1e-5
        with pytest.raises(ValueError, match=r"three axes \(experts, hidden, inner\)"):
            checkpoint.read_block(1, sharding=jax.P(None, None, None, "data"))


def renamed(case, old, new):
    return {re.sub(old, new, name): tensor for name, tensor in tensors_of(case).items()}


def k_first(case):
    return {name: w.mT if w.ndim == 3 else w for name, w in tensors_of(case).items()}


def gpt_oss_apart(pattern, parted):
    tensors = {}
    for name, w in tensors_of("gpt_oss").items():
        if ".experts." not in name:
            tensors[name] = w
            continue
        projection, end = name.split(".")[-1].removesuffix("_bias"), "bias" if w.ndim == 2 else "weight"
        pieces = {projection: w}
        if parted and projection == "gate_up_proj":
            pieces = {"gate_proj": w[..., ::2], "up_proj": w[..., 1::2]}
        for own, piece in pieces.items():
            tensors |= {f"{MLP}.{pattern.format(e=e, name=own)}.{end}": one.T for e, one in enumerate(piece)}
    return tensors


@pytest.mark.parametrize(
    ("case", "tensors"),
    [
        ("kimi_k25", lambda case: renamed(case, r"\.blocks\.", ".layers.")),
        ("deepseek_v4", lambda case: renamed(case, r"^model\.", "")),
        ("qwen3_5_moe fused", k_first),
        ("gpt_oss", lambda _: gpt_oss_apart("experts.{e}.{name}", False)),
        ("gpt_oss", lambda _: gpt_oss_apart("experts.{name}s.{e}", False)),
        ("gpt_oss", lambda _: gpt_oss_apart("experts.experts.{e}.{name}", True)),
    ],
)
def test_other_writers_layouts(tmp_path, case, tensors):
    assert_matches(opened(tmp_path, case, tensors=tensors(case)).read_block(1), case)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("deepseek_v3", {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "seq_aux": True}),
        ("deepseek_v2", {"scoring_func": "softmax", "aux_loss_alpha": 0.001, "ep_size": 1, "norm_topk_prob": ...}),
        ("deepseek_v4", {"mlp_layer_types": ..., "num_hash_layers": 1, "topk_method": "noaux_tc"}),
        ("kimi_k25", {"top_k": 50, "output_scores": False, "num_beam_groups": 1, "rms_norm_eps": ...}),
        ("minimax_m2", {"use_routing_bias": True, "shared_intermediate_size": 0, "shared_moe_mode": "sigmoid"}),
        ("minimax_m2", {"layernorm_mlp_beta": 1.0, "layernorm_full_attention_beta": 1.0, "qk_norm_type": "per_layer"}),
        ("gpt_oss", {"experts_per_token": 3, "swiglu_alpha": ..., "rms_norm_eps": ...}),
        ("olmoe", {"rms_norm_eps": ..., "norm_topk_prob": ..., "per_layer_config": {"1": {"head_dim": 8}}}),
    ],
)
def test_settings_that_are_redundant_or_left_out_change_nothing(tmp_path, case, changes):
    assert_matches(opened(tmp_path, case, **changes).read_block(1), case)


@pytest.mark.parametrize(
    ("case", "layer", "changes", "cause"),
    [
        ("qwen2_moe", 0, {}, "layer 0 is dense"),
        ("qwen3_moe", 0, {"decoder_sparse_step": ...}, "layer 0 is dense"),
        ("qwen3_moe", 1, {"decoder_sparse_step": 3}, "layer 1 is dense"),
        ("deepseek_v3", 1, {"first_k_dense_replace": 2}, "layer 1 is dense"),
        ("glm_moe_dsa", 0, {}, "layer 0 is dense"),
        ("deepseek_v4", 0, {}, "layer 0 is hash-routed"),
        ("deepseek_v4", 0, {"mlp_layer_types": ...}, "layer 0 is hash-routed"),
        ("mixtral", 2, {}, "for layer 2, but it has none.*layers.1"),
        ("mixtral", -1, {}, "layer must be between 0"),
        ("mixtral", 1, {"model_type": ...}, "model_type is None"),
        ("mixtral", 1, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("mixtral", 1, {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("mixtral", 1, {"num_local_experts": 4}, "num_local_experts is 4"),
        ("mixtral", 1, {"num_experts_per_tok": 9}, "top_k must be at most"),
        ("mixtral", 1, {"rms_norm_eps": "small"}, "rms_norm_eps must be"),
        ("mixtral", 1, {"per_layer_config": {"01": {"rms_norm_eps": 1}}}, "per_layer_config sets rms_norm_eps"),
        ("qwen3_moe", 1, {"router_temperature": 2.0}, "router_temperature=2.0 is not known"),
        ("qwen3_moe", 1, {"swiglu_limit": 7.0}, "swiglu_limit is 7.0"),
        ("qwen3_5_moe fused", 1, {"moe_latent_size": 64}, "moe_latent_size=64 is not known"),
        ("deepseek_v2", 1, {"norm_topk_prob": True}, "norm_topk_prob is True"),
        ("deepseek_v2", 1, {"topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        ("deepseek_v2", 1, {"mlp_bias": True}, "mlp_bias is True"),
        ("deepseek_v3", 1, {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", 1, {"n_shared_experts": 0}, "shared_experts.down_proj.weight is no part"),
        ("deepseek_v4", 1, {"scoring_func": "relu"}, "scoring_func is 'relu'"),
        ("minimax_m2", 1, {"shared_intermediate_size": 64}, "shared_intermediate_size=64"),
    ],
)
def test_what_is_not_known_is_refused(tmp_path, case, layer, changes, cause):
    with pytest.raises(ValueError, match=cause):
        opened(tmp_path, case, **changes).read_block(layer)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("experts.3.up_proj.weight", None, r"needs .*experts\.3\.up_proj\.weight, which is not in the folder"),
        ("shared_expert_gate.weight", None, r"needs .*shared_expert_gate\.weight"),
        ("shared_expert_gate.weight", (2, 128), r"shape \(1, 128\)"),
        ("shared_expert.up_proj.weight", (64, 128), r"up_proj.weight makes a weight of shape \(128, 64\)"),
        ("experts.8.up_proj.weight", (64, 128), r"experts\.8\.up_proj\.weight is no part"),
        ("gate.bias", (8,), r"gate\.bias is no part"),
        ("experts.0.up_proj.lora_A.weight", (4, 128), r"lora_A\.weight is no part"),
    ],
)
def test_a_tensor_that_is_missing_or_unexplained_is_refused(tmp_path, name, shape, cause):
    tensors = tensors_of("qwen2_moe") | {f"{MLP}.{name}": shape and np.ones(shape, np.float32)}
    checkpoint = opened(tmp_path, "qwen2_moe", tensors={key: w for key, w in tensors.items() if w is not None})
    with pytest.raises(ValueError, match=cause):
        checkpoint.read_block(1)


def test_blocks_stack_for_a_scan_and_are_read_inside_jit(tmp_path):
    checkpoint = opened(tmp_path, "gpt_oss")
    block = checkpoint.read_block(1).copy() | {"norm": None, "implementation": "xla"}
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), block)
    y, _ = jax.lax.scan(lambda x, block: (jc.moe_block(x, **block, residual=x), None), X, stacked)
    once = X + run(X, block)
    np.testing.assert_allclose(y, once + run(once, block), atol=1e-5)
    assert row_errors(jax.jit(lambda x: jc.moe_block(x, **checkpoint.read_block(1)))(X), "gpt_oss").max() < 1e-5


def test_config_is_the_file_and_changing_it_changes_no_read(tmp_path):
    checkpoint = opened(tmp_path, "kimi_k25")
    assert checkpoint.config == MODELS["kimi_k25"]["config"]
    checkpoint.config["text_config"]["num_experts_per_tok"] = 1
    assert checkpoint.read_block(1)["router"].top_k == 3


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        (f"{MLP}.experts.5.up_proj", f"{MLP}.experts.5.up_proj.weight"),
        ("layers.1.mlp.experts.80.down_proj.weight", f"{MLP}.experts.7.down_proj.weight"),
    ],
)
def test_a_name_that_is_not_there_suggests_the_nearest(tmp_path, name, meant):
    checkpoint = opened(tmp_path, "olmoe")
    for lookup in (checkpoint.__getitem__, checkpoint.shape, lambda name: checkpoint.read([meant, name])):
        with pytest.raises(KeyError, match=f"{name}.*nearest name is '{meant}'"):
            lookup(name)
    assert checkpoint.get(name, 0) == 0 and checkpoint.get(meant).ndim == 2
