"""Models that lay out their tensors in their own way come out like any other, or are refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import paths
import pytest
import random_layers as layers
from checkpoint_folders import E4M3, E8M0, FP8, assert_refused, fp8_layer, named, ones, values, write
from jax.sharding import NamedSharding
from product_oracle import assert_close

import jax_cutlass as jc

PREFIX, GPT_OSS = "model.layers.0.mlp.experts", {"model_type": "gpt_oss"}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


# Each gives the tensors of fused experts by the ends of their names, the config, and the [e, n, k] that they mean.
def unquantized(rng, shape):
    want = rng.integers(-16, 16, shape) / 128
    return {"": want.astype(jnp.bfloat16).mT}, {}, want


def mxfp4_blocks(rng, shape):
    codes, scales, want = layers.fp4_parts(rng, shape, 32)
    parts = {"_blocks": codes.reshape(*shape[:2], -1, 16), "_scales": scales.astype(E8M0).view(np.uint8)}
    return parts, {"quant_method": "mxfp4"}, want


def mxfp4_along_n(rng, shape):
    codes, scales, want = layers.fp4_parts(rng, (shape[0], shape[2], shape[1]), 32)
    return {"": codes, "_weight_scale": scales.astype(E8M0).view(np.uint8)}, modelopt("W4A16_MXFP4"), want.mT


def mxfp4_with_n_first(rng, shape):
    codes, scales, want = layers.fp4_parts(rng, shape, 32)
    return {"": codes, "_weight_scale": scales.astype(E8M0).view(np.uint8)}, modelopt("MXFP4"), want


def nvfp4(rng, shape):
    codes, scales, want = layers.fp4_parts(rng, shape, 16)
    parts = {"": codes.mT, "_weight_scale": scales.astype(E4M3).mT, "_weight_scale_2": ones() / 2}
    return parts, modelopt("NVFP4"), want / 2


def fp8_by_channel(rng, shape):
    codes, scales = rng.integers(-16, 16, shape), layers.powers(rng, *shape[:2]).astype(np.float32)
    parts = {"": codes.astype(E4M3).mT, "_weight_scale": scales}
    return parts, modelopt("FP8_PER_CHANNEL_PER_TOKEN"), codes * scales[..., None]


def fp8_blocks(rng, shape):
    codes, scales = rng.integers(-16, 16, shape), layers.powers(rng, shape[0], shape[1] // 32, shape[2] // 32)
    parts = {"": codes.astype(E4M3).mT, "_scale_inv": scales.astype(np.float32).mT}
    return parts, FP8 | {"weight_block_size": [32, 32]}, codes * layers.spread(scales, (32, 32), *shape[1:])


WRITERS = [unquantized, mxfp4_blocks, mxfp4_along_n, mxfp4_with_n_first, nvfp4, fp8_by_channel, fp8_blocks]


def fused(folder, writers, model, hidden=64, width=64):
    """Writes both projections and their biases, and returns what each tensor means, in its stored order of channels."""
    rng, tensors, want, config = np.random.default_rng(0), {}, {}, {}
    shapes = {f"{PREFIX}.gate_up_proj": (2, 2 * width, hidden), f"{PREFIX}.down_proj": (2, hidden, width)}
    for writer, (name, shape) in zip(writers, shapes.items(), strict=True):
        parts, own, want[name] = writer(rng, shape)
        want[f"{name}_bias"] = parts["_bias"] = rng.normal(size=shape[:2]).astype(np.float32)
        tensors |= {name + end: part for end, part in parts.items()}
        config |= own
    return jc.load_checkpoint(write(folder, tensors, model, **config)), want


def parted(channels, axis=1):
    return np.take(channels, np.r_[0 : channels.shape[axis] : 2, 1 : channels.shape[axis] : 2], axis)


@pytest.mark.parametrize("writer", WRITERS)
def test_the_docs_run_gpt_oss_in_every_format(tmp_path, writer):
    page, names = (paths.ROOT / "docs/checkpoints.md").read_text(encoding="utf-8"), {}
    exec(page.split("## gpt-oss")[1].split("```python")[1].split("```")[0], names)
    checkpoint, want = fused(tmp_path, [writer] * 2, GPT_OSS)
    x, ids = np.random.default_rng(1).normal(size=(4, 64)).astype(jnp.bfloat16), np.arange(4) % 2
    y = jax.jit(functools.partial(names["gpt_oss_experts"], checkpoint, 0))(x, ids[:, None], ones(4, 1))
    w_in, bias_in, w_out, bias_out = (array[ids] for array in want.values())
    both = np.einsum("tnk,tk->tn", w_in, x.astype(np.float64)) + bias_in
    gate, up = np.minimum(both[:, ::2], 7), np.clip(both[:, 1::2], -7, 7)
    right = np.einsum("tnk,tk->tn", w_out, gate / (1 + np.exp(-1.702 * gate)) * (up + 1)) + bias_out
    error = 0.08 if writer is fp8_by_channel else 0.02  # FP8 weights have the activations rounded to FP8 too.
    assert_close(y, right, tolerance=error * abs(right).max(1, keepdims=True))


@pytest.mark.parametrize("writer", [unquantized, mxfp4_along_n, nvfp4, fp8_blocks])
def test_gpt_osss_halves_are_parted_in_shares_that_span_both(tmp_path, writer):
    checkpoint, want = fused(tmp_path, [writer] * 2, GPT_OSS, width=96)
    sharding = NamedSharding(jax.make_mesh((3, 2), ("a", "b"), devices=jax.devices("cpu")), jax.P(None, "a", "b"))
    name = f"{PREFIX}.gate_up_proj"
    assert_close(checkpoint.read(name, sharding=sharding, dequantize=True), parted(want[name]))


@pytest.mark.parametrize("writer", [functools.partial(layers.gptq, reordered=True), layers.awq, layers.plain])
def test_gpt_osss_experts_that_are_stored_apart(tmp_path, writer):
    tensors, config, want = writer(np.random.default_rng(0), "experts.0.gate_up_proj", 32, 64)
    tensors["experts.0.gate_up_proj.bias"] = bias = np.arange(32, dtype=np.float32)
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors, {"llm_config": GPT_OSS}, **config))
    assert_close(checkpoint.read("experts.0.gate_up_proj.weight", dequantize=True), parted(want, 0))
    assert_close(checkpoint["experts.0.gate_up_proj.bias"], parted(bias, 0))


@pytest.mark.parametrize(("hidden", "width"), [(64, 64), (64, 32)])
@pytest.mark.parametrize(
    "writers", [[mxfp4_along_n] * 2, [mxfp4_with_n_first] * 2, [mxfp4_along_n, unquantized], [unquantized, nvfp4]]
)
def test_other_models_fp4_experts_come_as_e_n_k(tmp_path, writers, hidden, width):
    checkpoint, want = fused(tmp_path, writers, {}, hidden, width)
    for writer, name in zip(writers, list(want)[::2], strict=True):
        right = want[name].mT if writer is unquantized else want[name]
        assert checkpoint.shape(name) == right.shape
        assert_close(checkpoint.read(name, dequantize=True), right)
        if writer is mxfp4_along_n:
            assert_refused(tmp_path, "groups along the output channels.*dequantize=True", name)


def test_arias_experts_come_as_e_n_k(tmp_path):
    first, second = np.random.default_rng(0).integers(-8, 8, (2, 8, 8)), np.arange(64).reshape(2, 4, 8) % 7
    tensors = fp8_layer("e.fc1", weight=first.astype(E4M3), weight_scale=ones())
    write(tmp_path, tensors | fp8_layer("e.fc2", weight=second.astype(E4M3), weight_scale=ones()), **FP8)
    assert_close(values(tmp_path, "e.fc1.weight"), first.mT)
    assert_close(values(tmp_path, "e.fc2.weight"), second.mT)


def test_experts_whose_axes_differ_do_not_stack(tmp_path):
    tensors = named("a", down_proj=ones(2, 8, 8, dtype=E4M3), down_proj_scale=ones()) | {"b.down_proj": ones(2, 8, 8)}
    checkpoint = jc.load_checkpoint(write(tmp_path, tensors, {"model_type": "llama4"}, **FP8))
    with pytest.raises(ValueError, match=r"a.down_proj has \[n, k\] and b.down_proj has \[k, n\]"):
        checkpoint.read(["a.down_proj", "b.down_proj"], dequantize=True)


def test_gpt_osss_layout_in_another_model(tmp_path):
    fused(tmp_path, [mxfp4_blocks] * 2, {"model_type": "qwen3_moe"})
    assert_refused(tmp_path, "whether its gate and up channels alternate", f"{PREFIX}.gate_up_proj")


def blocked(name, n, blocks):
    return fp8_layer(f"x.{name}", weight=ones(n, 128, dtype=E4M3), weight_scale_inv=ones(blocks, 1))


@pytest.mark.parametrize(
    ("first", "second", "model"),
    [
        (("k_proj", 2 * 192, 4), ("v_proj", 2 * 128, 2), {}),
        (("k_proj", 192, 2), ("v_proj", 128, 1), {"model_type": "mimo_v2_flash"}),
        (("gate_proj", 2 * 192, 4), ("up_proj", 2 * 192, 3), {}),
    ],
)
def test_blocks_that_span_two_layers(tmp_path, first, second, model):
    write(tmp_path, blocked(*first) | blocked(*second) | blocked("q_proj", 384, 3), model, **FP8)
    checkpoint = assert_refused(tmp_path, f"shares its blocks with x.{first[0]}", f"x.{second[0]}.weight")
    assert_close(checkpoint["x.q_proj.weight"].dequantize(), 1)


def test_mimo_in_blocks_of_its_own(tmp_path):
    write(tmp_path, blocked("k_proj", 384, 3) | blocked("v_proj", 256, 2), {"model_type": "mimo_v2_flash"}, **FP8)
    assert_close(values(tmp_path, "x.v_proj.weight"), 1)
