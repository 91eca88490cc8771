"""No weight comes back without what belongs to it, and no format that cannot be read stops a folder."""

import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_folders import (
    AUTO_ROUND,
    E4M3,
    E8M0,
    FP8,
    GPTQ,
    assert_refused,
    compressed,
    fp8_layer,
    gptq_layer,
    group,
    named,
    ones,
    packed_layer,
    values,
    write,
)
from product_oracle import assert_close

import jax_cutlass as jc

BYTES, SIGNED, EMPTY = ones(8, 64, dtype=np.uint8), ones(8, 64, dtype=np.int8), np.zeros(0, np.int32)
FUSED = ones(2, 256, 128, dtype=E4M3)
MODELOPT = {"quant_method": "modelopt"}
FLOAT8 = {"num_bits": 8, "type": "float"}
NVFP4 = named("a", weight=BYTES, weight_scale=ones(8, 8, dtype=E4M3), weight_scale_2=ones())

OTHER_FORMATS = {
    "8-bit GPTQ": (gptq_layer(bits=8), GPTQ | {"bits": 8}, "has 8 bits, as config.json says"),
    "8 bits that no config names": (gptq_layer(bits=8), GPTQ, "has 8 bits, by its shapes"),
    "3-bit GPTQ": (gptq_layer(0x006DB6DB, bits=3), GPTQ | {"bits": 3}, "has 3 bits"),
    "16-bit words": (gptq_layer(qweight=ones(32, 8, dtype=np.int16)), GPTQ, r"int16\[32, 8\]"),
    "groups of 16": (gptq_layer(groups=8), GPTQ | {"group_size": 16}, "has groups of 16"),
    "Marlin": (gptq_layer(), GPTQ | {"is_marlin_format": True}, "the format 'marlin'"),
    "Marlin's names": (named("a", B=ones(8, 16, dtype=np.int32), s=ones(1, 8)), GPTQ | {"format": "marlin"}, "marlin"),
    "GEMV": (gptq_layer(), GPTQ | {"quant_method": "awq", "version": "gemv"}, "the format 'awq gemv'"),
    "8-bit packed": (packed_layer(bits=8), compressed(group(num_bits=8)), "has 8 bits"),
    "MXFP4 in other groups": (
        named("a", weight_packed=BYTES, weight_scale=BYTES),
        compressed(format="mxfp4-pack-quantized"),
        "mxfp4's groups of 32",
    ),
    "FP4 that no config names": (named("a", weight=SIGNED, scale=ones(8, 4, dtype=E8M0)), GPTQ, r"int8\[8, 64\]"),
    "ModelOpt's other FP4": (NVFP4, MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "modelopt nvfp4_awq"),
    "FP8 in groups": (
        fp8_layer(weight_scale=ones(8, 2)),
        compressed(group(**FLOAT8, group_size=64), format="float-quantized"),
        r"blocks of \(1, 64\)",
    ),
    "other blocks": (fp8_layer(weight_scale=ones(1, 2)), FP8 | {"weight_block_size": [64, 64]}, r"\(64, 64\)"),
    "e5m2": (fp8_layer(weight=ones(8, 128, dtype=jnp.float8_e5m2), weight_scale=ones(1, 1)), FP8, "e5m2"),
    "INT8": (named("a", weight=SIGNED, weight_scale=ones(8, 1)), compressed(format="int-quantized"), "int-quantized"),
    "sparse": (
        named("a", compressed=ones(8, 64), bitmask=BYTES, shape=np.array([8, 128])),
        compressed(format="dense", sparsity_config={"format": "sparse-24-bitmask"}),
        "bitmask",
    ),
    "bitsandbytes": (
        {"a.weight": ones(256, 1, dtype=jnp.bfloat16), "a.weight.absmax": ones(16), "a.weight.quant_map": ones(16)},
        {"quant_method": "bitsandbytes"},
        "bitsandbytes",
    ),
    "MLX": (
        named("a", weight=ones(8, 16, dtype=np.int32), scales=ones(8, 2), biases=ones(8, 2)),
        {"bits": 4},
        "biases",
    ),
    "no config": (fp8_layer(weight_scale_inv=ones(1, 1)), {}, "has no quantization_config"),
}
INCOMPLETE = {
    "packed zero points": (packed_layer(), compressed(group(symmetric=False)), "needs a.weight_zero_point"),
    "those of a pattern": (packed_layer(), compressed(group(), group(["re:a"], symmetric=False)), "weight_zero_point"),
    "GPTQ's zero points": (gptq_layer(qzeros=EMPTY), GPTQ | {"sym": False}, "needs a.qzeros .* empty"),
    "g_idx": (gptq_layer(groups=4), GPTQ | {"group_size": 32, "desc_act": True}, "needs a.g_idx"),
    "packed g_idx": (packed_layer(groups=4), compressed(group(group_size=32, actorder="group")), "a.weight_g_idx"),
    "a global scale": (packed_layer(weight_global_scale=ones(1)), compressed(), "a.weight_global_scale beside it"),
    "a scale for the input": (gptq_layer(pre_quant_scale=ones(128)), GPTQ, "a.pre_quant_scale beside it"),
    "two weights": (gptq_layer(weight=ones(8, 128)), GPTQ, "a.weight beside it"),
    "NVFP4's global scale": (
        named("a", weight=BYTES, weight_scale=ones(8, 8, dtype=E4M3)),
        MODELOPT | {"quant_algo": "NVFP4"},
        "needs a.weight_scale_2",
    ),
    "NVFP4's scale for the input": (
        NVFP4 | {"a.pre_quant_scale": ones(128)},
        MODELOPT | {"quant_algo": "NVFP4"},
        "a.pre_quant_scale beside it",
    ),
    "a global divisor of 0": (
        named("a", weight_packed=BYTES, weight_scale=ones(8, 8, dtype=E4M3), weight_global_scale=0 * ones(1)),
        compressed(format="nvfp4-pack-quantized"),
        "holds a 0",
    ),
    "MXFP4 scales that are no powers of two": (named("a", weight=SIGNED, scale=3 * ones(8, 4)), FP8, "no power of two"),
    "FP8's scales": (fp8_layer(), FP8, "needs a.weight_scale_inv"),
    "FP8's zero points": (fp8_layer(weight_scale=ones(1, 1), weight_zero_point=ones(1, 1)), FP8, "zero points"),
    "two scales": (fp8_layer(weight_scale=ones(1, 1), weight_scale_inv=2 * ones(1, 1)), FP8, "two sets of scales"),
    "bytes for scales": (fp8_layer(scale=ones(1, 1, dtype=np.uint8)), FP8, r"a.scale, uint8"),
    "widened codes": (fp8_layer(weight=ones(8, 128), weight_scale_inv=ones(1, 1)), FP8, "weight_scale_inv"),
    "a divisor of 0": (fp8_layer(scale=0 * ones(1, 1)), FP8 | {"weight_scale_semantics": "inverse"}, "holds a 0"),
    "other semantics": (fp8_layer(scale=ones(1, 1)), FP8 | {"weight_scale_semantics": "log"}, "semantics is 'log'"),
    "a quoted flag": (gptq_layer(0x88888888), GPTQ | {"sym": "false"}, "sym is the string 'false'"),
    "AutoRound's rotation": (gptq_layer(), AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
}


@pytest.mark.parametrize("case", OTHER_FORMATS | INCOMPLETE)
def test_a_layer_is_refused_alone(tmp_path, case):
    tensors, config, message = (OTHER_FORMATS | INCOMPLETE)[case]
    checkpoint = assert_refused(write(tmp_path, tensors | {"b.weight": ones(2, 2)}, **config), message)
    assert_close(checkpoint["b.weight"], 1)
    assert case in INCOMPLETE or list(checkpoint) == ["a.weight", "b.weight"]


@pytest.mark.parametrize(
    ("parts", "config"),
    [
        ({"": FUSED}, FP8),
        ({"": FUSED, "_scale_inv": ones(2, 2, 1)}, {}),
        ({"": FUSED, "_scale": ones(2, 1, 128)}, {"quant_method": "fbgemm_fp8"}),
        ({"": FUSED, "_weight_scale": ones()}, MODELOPT),
        ({"": BYTES[None], "_weight_scale": FUSED, "_weight_scale_2": ones()}, MODELOPT),
        ({"_blocks": BYTES[None], "_scales": BYTES[None]}, {}),
    ],
)
def test_fused_experts_never_come_as_raw_codes(tmp_path, parts, config):
    write(tmp_path, {f"e.gate_up_proj{end}": array for end, array in parts.items()}, **config)
    assert len(assert_refused(tmp_path, "e.gate_up_proj.* Only", "e.gate_up_proj")) == 1


def test_the_integers_of_an_unknown_format(tmp_path):
    assert_refused(write(tmp_path, {"a.indices": ones(8, 8, dtype=np.int16)}, quant_method="vptq"), "vptq", "a.indices")


NO_ZEROS = {"qzeros": EMPTY}


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        (gptq_layer(bits=8) | gptq_layer(layer="b"), GPTQ | {"dynamic": {"+:a": {"bits": 8}}}),
        (gptq_layer(bits=8) | gptq_layer(layer="b"), AUTO_ROUND | {"bits": 8, "extra_config": {"b": {"bits": 4}}}),
        (  # Both widths fit both layers' shapes.
            gptq_layer(bits=8, **NO_ZEROS) | gptq_layer(layer="b", **NO_ZEROS),
            GPTQ | {"group_size": -1, "dynamic": {"+:a": {"bits": 8}}},
        ),
        (packed_layer(bits=8) | packed_layer("b"), compressed(group(["re:a"], num_bits=8), group())),
        (
            fp8_layer(weight_scale=ones(8, 1)) | fp8_layer("b", weight_scale=ones(1, 1)),
            compressed(group(["a"], **FLOAT8), group(**FLOAT8, block_structure=[128, 128]), format="float-quantized"),
        ),
        (
            named("a", weight_packed=BYTES, weight_scale=BYTES) | packed_layer("b"),
            compressed(group(["re:a"]) | {"format": "mxfp4-pack-quantized"}, group(), format="mixed-precision"),
        ),
    ],
)
def test_a_mixed_folder_gives_the_layers_that_it_can(tmp_path, tensors, config):
    assert len(assert_refused(write(tmp_path, tensors, **config), "tensor a.*(No kernel|groups of 32)")) == 2
    assert_close(values(tmp_path, "b.weight"), np.ones((8, 128)))


@pytest.mark.parametrize(
    ("use", "rotated"),
    [
        ({"location": "input", "targets": ["Linear"]}, "x.up x.down lm_head"),
        ({"location": "input", "targets": "Linear", "ignore": ["lm_head", "re:.*up"]}, "x.down"),
        ({"location": "output", "targets": ["re:.*down$"]}, "x.down"),
        ({"location": "q_attn", "targets": ["re:x$"]}, "x.up x.down"),
        ({"location": "k_cache"}, "x.up x.down lm_head embed_tokens"),
        ({"location": "weight_input", "targets": ["Linear"]}, ""),
        ({"location": "weight_output", "targets": ["Linear"]}, ""),
    ],
)
def test_rotations(tmp_path, use, rotated):
    tensors = packed_layer("x.up") | packed_layer("x.down") | {"norm.weight": ones(8)}
    tensors |= {"lm_head.weight": ones(8, 8), "embed_tokens.weight": ones(8, 8)}
    config = compressed(transform_config={"config_groups": {"v": {"type": "hadamard", "apply": [use]}}})
    for name in (checkpoint := jc.load_checkpoint(write(tmp_path, tensors, **config))):
        if name.removesuffix(".weight") in rotated.split():
            assert_refused(tmp_path, f"transform_config in config.json applies 'v' at '{use['location']}'", name)
        else:
            assert_close(checkpoint[name].dequantize() if name.startswith("x") else checkpoint[name], 1)


def test_a_stored_rotation_counts_whatever_its_targets_are_called(tmp_path):
    transforms = {"config_groups": {"v": {"apply": [{"location": "input", "targets": ["model.a"]}]}}}
    write(tmp_path, packed_layer() | {"a.v_input.weight": ones(2, 2)}, **compressed(transform_config=transforms))
    assert_refused(tmp_path, "transform_config")


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (gptq_layer(), {}, r"a.qweight is quantized, but config.json has no quantization_config"),
        (gptq_layer(scales=None), GPTQ, r"a.qweight needs a.scales"),
        (gptq_layer(), GPTQ | {"group_size": 32}, r"a.scales is float16\[1, 8\], but must be floating\[4, 8\].* 32"),
        (gptq_layer(), GPTQ | {"bits": "4"}, r"config.json: bits is the string '4', but must be an integer"),
        (gptq_layer(), GPTQ | {"group_size": "128"}, r"config.json: group_size is the string '128'"),
        (packed_layer(), compressed(group(num_bits="4")), r"config.json: num_bits is the string '4'"),
        (packed_layer(weight_shape=np.array([8, 64])), compressed(), r"not 4 bits for each of the 8 x 64"),
    ],
)
def test_damage_is_found_on_opening(tmp_path, tensors, config, message):
    with pytest.raises(ValueError, match=message):
        jc.load_checkpoint(write(tmp_path, tensors, **config))
