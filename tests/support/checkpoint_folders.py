"""Writes small folders by hand. A layer has k=128 and n=8, scales of 1 and every stored weight 9, so it means 1."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc

E4M3, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
KINDS = {
    "bool": "BOOL",
    **{f"{name}{bits}": f"{name[0].upper()}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "uint32": "I32",  # So that packed words can be written in hexadecimal
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "sym": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def join(header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def split(content):
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), content[start:]


def encode(tensors):
    header, end = {}, 0
    for key, array in tensors.items():
        header[key] = {"dtype": KINDS[array.dtype.name], "shape": list(array.shape)}
        header[key]["data_offsets"] = [end, end := end + array.nbytes]
    return header, b"".join(array.tobytes() for array in tensors.values())


def write(folder, tensors, model=None, **config):
    (folder / "model.safetensors").write_bytes(join(*encode(tensors)))
    (folder / "config.json").write_text(json.dumps((model or {}) | ({"quantization_config": config} if config else {})))
    return folder


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def named(layer, **parts):
    return {f"{layer}.{name}": array for name, array in parts.items() if array is not None}


def gptq_layer(zeros=0x77777777, layer="a", k=128, groups=1, bits=4, **parts):
    usual = {
        "qweight": np.full((k * bits // 32, 8), 0x99999999, np.uint32),
        "qzeros": np.full((groups, -(-8 * bits // 32)), zeros, np.uint32),
        "scales": ones(groups, 8, dtype=np.float16),
    }
    return named(layer, **usual | parts)


def packed_layer(layer="a", groups=1, bits=4, **parts):
    usual = {
        "weight_packed": np.full((8, 4 * bits), 0x99999999, np.uint32),
        "weight_scale": ones(8, groups),
        "weight_shape": np.array([8, 128]),
    }
    return named(layer, **usual | parts)


def fp8_layer(layer="a", **parts):
    return named(layer, **{"weight": ones(8, 128, dtype=E4M3)} | parts)


def group(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": {"num_bits": 4, "type": "int", "group_size": 128} | weights}


def compressed(*groups, format="pack-quantized", **others):
    table = {f"group_{i}": one for i, one in enumerate(groups or [group()])}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": table} | others


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight, "bias": None}}


def values(folder, name="a.weight"):
    return jc.load_checkpoint(folder)[name].dequantize()


def assert_refused(folder, message, name="a.weight"):
    """The folder opens and lists the weight, which raises."""
    checkpoint = jc.load_checkpoint(folder)
    assert name in checkpoint and name in list(checkpoint)
    with pytest.raises(ValueError, match=message) as error:
        checkpoint[name]
    assert str(folder) in str(error.value)
    return checkpoint
