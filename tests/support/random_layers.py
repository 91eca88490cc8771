"""Random layers in each kind of layout, with what they mean in float64. Every value is exact in bfloat16."""

import numpy as np
from checkpoint_folders import E4M3, E8M0, FP8, GPTQ, compressed, group, named

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(numbers, bits):
    """A stream of bits along the last axis, from the low end."""
    stream = (numbers[..., None] >> np.arange(bits) & 1).reshape(*numbers.shape[:-1], -1).astype(np.uint8)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, -1, "little")).view(np.uint32)


def powers(rng, *shape):
    return 2.0 ** rng.integers(-9, -5, shape)


def spread(per_block, block, n, k):
    return per_block.repeat(block[0], -2).repeat(block[1], -1)[..., :n, :k]


def _integers(rng, n, k, bits, size, symmetric, reordered=False):
    groups = -(-k // size)
    codes, scales = rng.integers(0, 2**bits, (n, k)), powers(rng, n, groups)
    zeros = np.full((n, groups), 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, (n, groups))
    g_idx = (rng.permutation(k) if reordered else np.arange(k)).astype(np.int32) // size
    return codes, scales.astype(np.float16), zeros, g_idx, (codes - zeros[:, g_idx]) * scales[:, g_idx]


def gptq(rng, layer, n, k, bits=4, size=32, symmetric=False, reordered=False):
    codes, scales, zeros, g_idx, want = _integers(rng, n, k, bits, size, symmetric, reordered)
    tensors = named(layer, qweight=words(codes, bits).T, qzeros=words(zeros.T, bits), scales=scales.T, g_idx=g_idx)
    return tensors, GPTQ | {"format": "gptq_v2", "bits": bits, "group_size": size, "sym": False}, want


def awq(rng, layer, n, k):
    def packed(numbers):
        return words(numbers.T.reshape(-1, n // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, n), 4)

    codes, scales, zeros, _, want = _integers(rng, n, k, 4, 32, False)
    config = GPTQ | {"quant_method": "awq", "group_size": 32}
    return named(layer, qweight=packed(codes), qzeros=packed(zeros), scales=scales.T), config, want


def pack_quantized(rng, layer, n, k, bits=4, size=32):
    codes, scales, zeros, _, want = _integers(rng, n, k, bits, size or k, False)
    tensors = named(layer, weight_packed=words(codes, bits), weight_scale=scales, weight_shape=np.array([n, k]))
    tensors |= named(layer, weight_zero_point=words(zeros.T, bits).T)
    return tensors, compressed(group(num_bits=bits, group_size=size, symmetric=False)), want


def int8(rng, layer, n, k):
    codes, scales = rng.integers(-128, 128, (n, k), np.int8), powers(rng, n, k // 32)
    config = compressed(group(num_bits=8, group_size=32), format="int-quantized")
    return named(layer, weight=codes, weight_scale=scales), config, codes * spread(scales, (1, 32), n, k)


def fp8(rng, layer, n, k, by_channel=False):
    block = (1, k) if by_channel else (128, 128)
    codes, scales = rng.integers(-16, 16, (n, k)), powers(rng, -(-n // block[0]), -(-k // block[1]))
    tensors = named(layer, weight=codes.astype(E4M3), weight_scale_inv=scales.astype(np.float32))
    return tensors, {"quant_method": "fbgemm_fp8"} if by_channel else FP8, codes * spread(scales, block, n, k)


def fp4_parts(rng, shape, size):
    """Bytes of codes, scales, and their product."""
    codes, scales = rng.integers(0, 16, shape, np.uint8), powers(rng, *shape[:-1], shape[-1] // size)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales, E2M1[codes] * scales.repeat(size, -1)


def mxfp4(rng, layer, n, k):
    codes, scales, want = fp4_parts(rng, (n, k), 32)
    return named(layer, weight=codes.view(np.int8), scale=scales.astype(E8M0)), FP8 | {"expert_dtype": "fp4"}, want


def nvfp4(rng, layer, n, k):
    (codes, scales, want), overall = fp4_parts(rng, (n, k), 16), np.array(2.0 ** rng.integers(-2, 3), np.float32)
    tensors = named(layer, weight=codes, weight_scale=scales.astype(E4M3), weight_scale_2=overall)
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, want * overall


def plain(rng, layer, n, k):
    want = rng.integers(-99, 99, (n, k)).astype(np.float16)
    return named(layer, weight=want), {}, want


def gpt_oss(rng, experts, n, k):
    """A fused first projection, and its bias. What they mean has the gate half first."""
    (codes, scales, want), bias = fp4_parts(rng, (experts, n, k), 32), rng.normal(size=(experts, n)).astype(np.float32)
    blocks, order = codes.reshape(experts, n, -1, 16), np.r_[0:n:2, 1:n:2]
    tensors = named("e", gate_up_proj_blocks=blocks, gate_up_proj_scales=scales.astype(E8M0).view(np.uint8))
    return tensors | {"e.gate_up_proj_bias": bias}, {"quant_method": "mxfp4"}, want[:, order], bias[:, order]
