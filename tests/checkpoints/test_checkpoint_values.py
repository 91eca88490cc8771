"""Layers that have the right values only if the config and the tensors are read together."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_folders import (
    AUTO_ROUND,
    E4M3,
    E8M0,
    FP8,
    GPTQ,
    compressed,
    fp8_layer,
    gptq_layer,
    group,
    named,
    ones,
    packed_layer,
    quark,
    values,
    write,
)
from product_oracle import assert_close

import jax_cutlass as jc

EMPTY = np.zeros(0, np.int32)
AWQ = GPTQ | {"quant_method": "awq"}
MODELOPT = {"quant_method": "modelopt"}
FOUR = 4 * ones(1, 1)
ROWS = np.arange(1, 9, dtype=np.float32)[:, None]
FLOAT8 = {"num_bits": 8, "type": "float", "group_size": None}


def awq_layer(zeros):
    return named("a", qweight=np.full((128, 1), 0x99999999, np.uint32), qzeros=zeros, scales=ones(1, 8))


CASES = {
    "symmetric v1 that stores 8": (gptq_layer(0x88888888), GPTQ | {"sym": True}, 1),
    "symmetric by default": (gptq_layer(0x88888888), GPTQ, 1),
    "symmetric v2 that stores 7": (gptq_layer(), GPTQ | {"sym": True, "format": "gptq_v2"}, 1),
    "AutoRound that stores 8": (gptq_layer(0x88888888), AUTO_ROUND, 1),
    "asymmetric v1 that stores 8": (gptq_layer(0x88888888), GPTQ | {"sym": False}, 0),
    "asymmetric v2 that stores 7": (gptq_layer(), GPTQ | {"sym": False, "format": "gptq_v2"}, 2),
    "asymmetric by a pattern": (gptq_layer(0x88888888), GPTQ | {"dynamic": {"+:(?!b).": {"sym": False}}}, 0),
    "a pattern for other layers": (gptq_layer(0x88888888), GPTQ | {"dynamic": {"(?!a).": {"sym": False}}}, 1),
    "a pattern that is no pattern": (gptq_layer(0x88888888), GPTQ | {"dynamic": {"*(": {"sym": False}}}, 1),
    "a setting that nothing needs": (gptq_layer(), GPTQ | {"sym": "true", "bits": 4.0}, 1),
    "empty zero points": (gptq_layer(qzeros=EMPTY), GPTQ | {"sym": True}, 1),
    "no zero points": (gptq_layer(qzeros=None), GPTQ | {"sym": True}, 1),
    "empty g_idx": (gptq_layer(g_idx=EMPTY), GPTQ, 1),
    "static groups": (gptq_layer(groups=4), GPTQ | {"group_size": 32, "desc_act": True, "static_groups": True}, 1),
    "AWQ with empty zero points": (awq_layer(EMPTY), AWQ | {"zero_point": False}, 1),
    "AWQ that stores 7": (awq_layer(np.full((1, 1), 0x77777777, np.uint32)), AWQ | {"sym": True}, 2),
    "packed, with empty zero points": (packed_layer(weight_zero_point=EMPTY), compressed(), 1),
    "packed, beside an asymmetric group": (packed_layer(), compressed(group(["re:b"], symmetric=False), group()), 1),
    "an exact name beats a pattern": (packed_layer(), compressed(group(["re:a"], symmetric=False), group(["a"])), 1),
    "patterns are sorted": (packed_layer(), compressed(group(["re:a"], symmetric=False), group(["re:.*"])), 1),
    "a scale that multiplies": (fp8_layer(weight_scale_inv=FOUR), FP8, 4),
    "a scale that divides": (fp8_layer(weight_scale_inv=FOUR), FP8 | {"weight_scale_semantics": "inverse"}, 0.25),
    "an E8M0 scale": (fp8_layer(scale=np.full((1, 1), 129, np.uint8).view(E8M0)), FP8, 4),
    "a float32 scale": (fp8_layer(scale=FOUR), FP8, 4),
    "an exponent": (fp8_layer(weight_scale_inv=np.full((1, 1), 129, np.uint8)), FP8 | {"scale_fmt": "ue8m0"}, 4),
    "the same scales twice": (fp8_layer(weight_scale_inv=FOUR, weight_scale=FOUR), FP8, 4),
    "the activations' scale": (fp8_layer(weight_scale=FOUR, input_scale=3 * FOUR), FP8, 4),
    "FP8 zero points of 0": (fp8_layer(weight_scale=FOUR, weight_zero_point=0 * FOUR), FP8, 4),
    "one packed scale": (packed_layer(weight_scale=3 * ones(1)), compressed(group(group_size=None)), 3),
    "FP8 by tensor": (fp8_layer(weight_scale=2 * ones()), {"quant_method": "fp8"}, 2),
    "FP8 by tensor among blocks": (fp8_layer(weight_scale=2 * ones()), FP8, 2),
    "FP8 by channel": (fp8_layer(weight_scale=ROWS), compressed(group(**FLOAT8), format="float-quantized"), ROWS),
    "FBGEMM": (fp8_layer(weight_scale=ROWS), {"quant_method": "fbgemm_fp8"}, ROWS),
    "ModelOpt's channels": (
        fp8_layer(weight_scale=ROWS[:, 0]),
        MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        ROWS,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_right_value(tmp_path, case):
    tensors, config, want = CASES[case]
    assert_close(values(write(tmp_path, tensors, **config)), np.full((8, 128), want))


def filled(value, *shape, dtype=np.uint8):
    return np.full(shape, value, np.uint8).view(dtype)


CODES, NV_SCALES = filled(0xE3, 8, 64), filled(0x3C, 8, 8, dtype=E4M3)
INT8 = {"num_bits": 8, "group_size": None}
MX_SCALES, MX_BYTES = filled(0x7D, 8, 4), filled(0xC4, 8, 128, dtype=E4M3)
ROUNDED = AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "group_size": 32, "data_type": "mx_fp"}
QUARK_MX = {"qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}
WORKED_BYTES = {
    "the label mxfp8": (named("a", weight=MX_BYTES, weight_scale_inv=MX_SCALES), {"quant_method": "mxfp8"}, [-0.75]),
    "AutoRound's mxfp8": (named("a", weight=MX_BYTES, weight_scale=MX_SCALES), ROUNDED | {"bits": 8}, [-0.75]),
    "AutoRound's MXFP4": (named("a", weight_packed=CODES, weight_scale=MX_SCALES), ROUNDED, [0.375, -1]),
    "AutoRound's NVFP4": (
        named("a", weight_packed=CODES, weight_scale=NV_SCALES, weight_global_scale=8 * ones(1)),
        ROUNDED | {"data_type": "nv_fp", "group_size": 16, "act_data_type": "nv_fp4_with_static_gs"},
        [0.28125, -0.75],
    ),
    "Quark's MXFP4": (named("a", weight=CODES, weight_scale=MX_SCALES), quark(dtype="fp4", **QUARK_MX), [0.375, -1]),
    "Quark's mxfp8": (
        named("a", weight=MX_BYTES, weight_scale=MX_SCALES),
        quark(dtype="fp8_e4m3", **QUARK_MX),
        [-0.75],
    ),
    "Quark's FP8 in blocks": (
        named("a", weight=MX_BYTES, weight_scale=FOUR),
        quark(dtype="fp8_e4m3", qscheme="per_block", block_size=[128, 128]),
        [-12],
    ),
    "Quark's FP8 by channel, among MXFP4": (
        named("a", weight=MX_BYTES, weight_scale=2 * ones(8)),
        quark(dtype="fp4", **QUARK_MX)
        | {"layer_quant_config": {"*a": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}}}},
        [-6],
    ),
    "MXFP4": (
        named("a", weight_packed=CODES, weight_scale=filled(0x7D, 8, 4)),
        compressed(format="mxfp4-pack-quantized"),
        [0.375, -1],
    ),
    "DeepSeek-V4's FP4": (
        named("a", weight=CODES.view(np.int8), scale=filled(0x7D, 8, 4, dtype=E8M0)),
        FP8 | {"expert_dtype": "fp4"},
        [0.375, -1],
    ),
    "DeepSeek-V4's FP8": (
        named("a", weight=filled(0xC4, 8, 128, dtype=E4M3), scale=filled(0x7D, 1, 1, dtype=E8M0)),
        FP8,
        [-0.75],
    ),
    "ModelOpt's NVFP4": (
        named("a", weight=CODES, weight_scale=NV_SCALES, weight_scale_2=ones() / 8, input_scale=3 * ones()),
        MODELOPT | {"quant_algo": "NVFP4"},
        [0.28125, -0.75],
    ),
    "compressed-tensors's NVFP4": (
        named("a", weight_packed=CODES, weight_scale=NV_SCALES, weight_global_scale=8 * ones(1)),
        compressed(format="nvfp4-pack-quantized"),
        [0.28125, -0.75],
    ),
    "8-bit GPTQ": (
        gptq_layer(0x7F7F7F7F, bits=8, qweight=np.full((32, 8), 0xFF807F00, np.uint32)),
        GPTQ | {"bits": 8},
        [-128, -1, 0, 127],
    ),
    "8-bit packed": (
        packed_layer(bits=8, weight_packed=np.full((8, 32), 0xFF807F00, np.uint32)),
        compressed(group(num_bits=8)),
        [-128, -1, 0, 127],
    ),
    "3 bits that straddle words": (
        packed_layer(weight_packed=np.tile(np.uint32([0xC0000000, 1, 0]), (8, 4))),
        compressed(group(num_bits=3)),
        [-4] * 10 + [3] + [-4] * 21,
    ),
    "3 bits, ten to a word": (
        packed_layer(weight_packed=np.full((8, 13), 7, np.uint32)),
        compressed(group(num_bits=3)),
        [3] + [-4] * 9,
    ),
    "INT8": (
        named("a", weight=filled(0xFF, 8, 128, dtype=np.int8), weight_scale=2 * ones(8, 1)),
        compressed(group(**INT8), format="int-quantized"),
        [-2],
    ),
    "INT8 with zero points": (
        named("a", weight=filled(0xFF, 8, 128, dtype=np.int8), weight_scale=ones(1), weight_zero_point=np.int8([-4])),
        compressed(group(**INT8, symmetric=False), format="int-quantized"),
        [3],
    ),
    "e5m2": (fp8_layer(weight=ones(8, 128, dtype=jnp.float8_e5m2), weight_scale=FOUR), FP8, [4]),
}


@pytest.mark.parametrize("case", WORKED_BYTES)
def test_bytes_whose_meaning_is_known(tmp_path, case):
    tensors, config, run = WORKED_BYTES[case]
    checkpoint, want = jc.load_checkpoint(write(tmp_path, tensors, **config)), np.tile(np.resize(run, 128), (8, 1))
    got = checkpoint.read("a.weight", dequantize=True)
    assert got.dtype == jnp.bfloat16 and checkpoint.shape("a.weight") == (8, 128)
    assert_close(got, want)
    if "FP" in case:
        assert_close(checkpoint["a.weight"].dequantize(), want)


def test_modelopts_own_file(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_close(values(write(tmp_path, fp8_layer(weight_scale=2 * ones()))), 2)


def test_a_scale_for_each_half_of_fused_experts(tmp_path):
    scales = np.float32([[1, 2], [3, 4]])[..., None]
    write(
        tmp_path, named("e", gate_up_proj=ones(2, 6, 8, dtype=E4M3), gate_up_proj_scale_inv=scales), quant_method="fp8"
    )
    assert_close(values(tmp_path, "e.gate_up_proj"), scales.repeat(3, 1).repeat(8, 2))


def test_fbgemms_fused_experts(tmp_path):
    gate_up, down = (
        np.arange(1, 13, dtype=np.float32).reshape(2, 1, 6),
        np.arange(1, 9, dtype=np.float32).reshape(2, 4, 1),
    )
    tensors = named("e", gate_up_proj=ones(2, 4, 6, dtype=E4M3), gate_up_proj_scale=gate_up)
    tensors |= named("e", down_proj=ones(2, 3, 4, dtype=E4M3), down_proj_scale=down)
    write(tmp_path, tensors, quant_method="fbgemm_fp8")
    assert_close(values(tmp_path, "e.gate_up_proj"), gate_up.mT.repeat(4, 2))
    assert_close(values(tmp_path, "e.down_proj"), down.repeat(3, 2))


def test_a_name_is_no_prefix(tmp_path):
    tensors = gptq_layer(0x88888888, "experts.1", groups=4) | gptq_layer(0x88888888, "experts.10")
    write(tmp_path, tensors, **AUTO_ROUND, extra_config={"experts.1": {"group_size": 32, "sym": False}})
    assert_close(values(tmp_path, "experts.1.weight"), 0)
    assert_close(values(tmp_path, "experts.10.weight"), 1)


@pytest.mark.parametrize(
    ("override", "size"),
    [
        ({"dynamic": {"x.up": {"group_size": 96}}}, 96),
        ({"dynamic": {"up": {"group_size": 96}}}, 128),
        ({"extra_config": {"up": {"group_size": 96}}}, 96),
    ],
)
def test_patterns_choose_between_group_sizes_that_both_fit(tmp_path, override, size):
    tensors = gptq_layer(layer="x.up", k=192, groups=2, scales=np.float16([[1] * 8, [2] * 8]))
    got = values(write(tmp_path, tensors, **GPTQ | override), "x.up.weight")
    assert_close(got, np.tile(1 + (np.arange(192) >= size), (8, 1)))


def test_the_side_file_has_what_transformers_dropped(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert_close(values(write(tmp_path, gptq_layer(0x55555555), **GPTQ, sym=False)), 4)
    with pytest.raises(ValueError, match=r"config.json: it and quantize_config.json disagree"):
        jc.load_checkpoint(write(tmp_path, gptq_layer(), **GPTQ, checkpoint_format="gptq"))


def test_fused_experts_keep_their_scales(tmp_path):
    tensors = named("e", gate_up_proj=ones(2, 256, 128, dtype=E4M3), gate_up_proj_scale_inv=4 * ones(2, 2, 1))
    assert list(jc.load_checkpoint(write(tmp_path, tensors, **FP8))) == ["e.gate_up_proj"]
    assert_close(values(tmp_path, "e.gate_up_proj"), np.full((2, 256, 128), 4))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("names", "hidden", "model"),
    [
        (["gate_up_proj", "down_proj"], 256, {}),  # gate_up_proj is square
        (["gate_up_proj", "down_proj"], 128, {}),  # down_proj is
        (["gate_up_proj"], 384, {"hidden_size": 384}),
        (["up_proj", "down_proj"], 256, {"hidden_size": 128, "text_config": {"hidden_size": 256}}),
    ],
)
def test_fused_experts_come_as_e_n_k(tmp_path, names, hidden, model, transposed):
    rng, tensors, want = np.random.default_rng(0), {}, {}
    shapes = {"gate_up_proj": (2, 256, hidden), "up_proj": (2, 128, hidden), "down_proj": (2, hidden, 128)}
    for name in names:
        codes = rng.integers(-8, 8, shapes[name]).astype(np.float32)
        scales = rng.integers(1, 99, codes[:, ::128, ::128].shape).astype(np.float32)
        want[name] = codes * scales.repeat(128, 1).repeat(128, 2)
        codes, scales = (codes.mT, scales.mT) if transposed else (codes, scales)
        tensors |= {f"e.{name}": codes.astype(E4M3), f"e.{name}_scale_inv": scales}
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors, model, **FP8))
    for name in names:
        assert checkpoint[f"e.{name}"].contract_axis == -1
        assert_close(checkpoint[f"e.{name}"].dequantize(), want[name])


def test_gpt_oss_comes_with_the_gate_half_first(tmp_path):
    blocks, scales = ones(1, 4, 4, 16, dtype=np.uint8), np.uint8([[127, 128, 129, 130]])[..., None].repeat(4, -1)
    bias = np.float32([[0, 1, 2, 3]])
    tensors = named("e", gate_up_proj_blocks=blocks, gate_up_proj_scales=scales, gate_up_proj_bias=bias)
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors, quant_method="mxfp4"))
    assert list(checkpoint) == ["e.gate_up_proj", "e.gate_up_proj_bias"]
    assert_close(checkpoint["e.gate_up_proj"].dequantize()[0, :, 0], [0.5, 2, 1, 4])
    assert_close(checkpoint["e.gate_up_proj_bias"], [[0, 2, 1, 3]])


@pytest.mark.parametrize("config", [{}, GPTQ, FP8, compressed(format="dense", quantization_status="frozen")])
def test_plain_tensors_come_as_they_are_stored(tmp_path, config):
    tensors = {
        "e.gate_up_proj": np.arange(16, dtype=np.float32).reshape(2, 2, 4),
        "e.gate_up_proj_bias": np.float32([[0, 1, 2, 3]]),
        "gate.tid2eid": np.int64([[1, -2]]),
        "mask": ones(2, 2, dtype=np.bool_),
        **named("norm", weight=ones(4), scale=ones(4), shape=ones(1), k_scale=ones()),
        **(named("a", weight=ones(2, 2), weight_scale=FOUR) if config not in (GPTQ, FP8) else {}),
    }
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors, **config))
    assert list(checkpoint) == sorted(tensors)
    for name, want in tensors.items():
        assert_close(checkpoint[name], want)
