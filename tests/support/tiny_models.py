"""Writes the folders of the tiny models in data/blocks, in any format. Their weights are exact in all of them."""

import copy
import json
import re

import jax.numpy as jnp
import numpy as np
from checkpoint_folders import E4M3, E8M0, FP8, GPTQ, compressed, group, write
from drawn_weights import draw, tokens
from paths import DATA
from random_layers import E2M1, spread, words

import jax_cutlass as jc

MODELS = json.loads((DATA / "blocks/models.json").read_text())
EXPECTED, X = dict(np.load(DATA / "blocks/expected.npz")), tokens(128)
PROJECTION = re.compile(r"(_proj|\.w[123]|put_linear)(\.weight)?$")


def _whole_numbers(w, size):
    """Whole numbers of at most 6, and a power of two for each group of `size`."""
    scales = 2.0 ** np.ceil(np.log2(abs(w).max(-1, keepdims=True) / 6))
    return np.int64(w / scales), scales.repeat(w.shape[-1] // size, -1)


def _e2m1(w, size):
    numbers, scales = _whole_numbers(w, size)
    codes = (numbers[..., None] == E2M1).argmax(-1).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


# Each takes a weight's name and its [..., n, k] values, and gives its tensors and the quantization config.
def gptq(name, w, bits=4):
    (numbers, scales), module, zero = _whole_numbers(w, 32), name.removesuffix("weight"), 2 ** (bits - 1)
    parts = {"qweight": words(numbers + zero, bits).T, "qzeros": words(np.full(scales.T.shape, zero - 1), bits)}
    parts |= {"scales": np.float16(scales.T), "bias": np.zeros(len(w), np.float16)}  # AutoGPTQ adds that bias.
    return {module + role: part for role, part in parts.items()}, GPTQ | {"bits": bits, "group_size": 32}


def gptq8(name, w):
    return gptq(name, w, 8)


def pack_quantized(name, w):
    numbers, scales = _whole_numbers(w, 32)
    parts = {"_packed": words(numbers + 8, 4), "_scale": np.float32(scales), "_shape": np.array(w.shape)}
    return {name + role: part for role, part in parts.items()}, compressed(group(group_size=32))


def fp8(name, w):
    shape = *w.shape[:-2], -(-w.shape[-2] // 128), -(-w.shape[-1] // 128)
    scales = np.float32(2.0 ** np.random.default_rng(0).integers(-6, 0, shape))
    codes = (w / spread(scales, (128, 128), *w.shape[-2:])).astype(E4M3)
    return {name: codes, f"{name}_scale_inv": scales}, FP8


def nvfp4(name, w):
    (codes, scales), stem = _e2m1(w, 16), name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
    parts = {"weight_scale": (scales * 8).astype(E4M3), "weight_scale_2": np.array(1 / 8, np.float32)}
    parts["input_scale"] = np.array(3, np.float32)
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return {name: codes} | {stem + role: part for role, part in parts.items()}, config


def deepseek_v4(name, w):
    """The routed experts are in MXFP4, and the rest is in FP8."""
    if ".experts." not in name:
        return fp8(name, w)
    codes, scales = _e2m1(w, 32)
    return {name: codes.view(np.int8), name.replace(".weight", ".scale"): scales.astype(E8M0)}, FP8


def tensors_of(case, dtype=np.float32):
    return {name: draw(name, shape).astype(dtype) for name, shape in MODELS[case]["shapes"].items()}


def store(folder, tensors, model, writer=None, where=PROJECTION):
    stored, quantization = {}, {}
    for name, w in tensors.items():
        parts, own = writer(name, np.float32(w)) if writer and re.search(where, name) else ({name: w}, {})
        stored |= parts
        quantization |= own
    return write(folder, stored, model, **quantization)


def opened(folder, case, writer=None, where=PROJECTION, tensors=None, **changes):
    """`changes` go into the language model's config, where `...` removes a setting."""
    model = copy.deepcopy(MODELS[case]["config"])
    own = model.get("text_config", model)
    own |= changes
    for key in [key for key, value in changes.items() if value is ...]:
        del own[key]
    tensors = tensors or tensors_of(case, jnp.bfloat16 if writer else np.float32)
    return jc.load_checkpoint(store(folder, tensors, model, writer, where))


def row_errors(y, case):
    return np.linalg.norm(np.float64(y) - EXPECTED[case], axis=-1) / np.linalg.norm(EXPECTED[case], axis=-1)
