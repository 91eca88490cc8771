"""The quantized arrays, one of each kind, that each version of the stored format has a checkpoint of."""

import numpy as np

import jax_cutlass as jc


def arrays(seed):
    rng = np.random.RandomState(seed)
    w = rng.standard_normal((136, 24)).astype(np.float32)
    symmetric, asymmetric = (jc.quantize_int4(w, group_size=64, symmetric=each) for each in (True, False))
    g_idx = rng.permutation(np.arange(136) // 64)
    nvfp4 = [jc.quantize_fp4(part, format="nvfp4") for part in (w[:, :16], w[:, 16:])]
    return {
        "symmetric": symmetric,
        "asymmetric": asymmetric,
        "symmetric_g_idx": jc.Int4Array.from_parts(*symmetric.to_parts(), group_size=64, g_idx=g_idx),
        "asymmetric_g_idx": jc.Int4Array.from_parts(*asymmetric.to_parts(), group_size=64, g_idx=g_idx),
        "int4_channel": jc.stack([jc.quantize_int4(each, group_size=None).mT for each in (w, -w)]),
        "mxfp4": jc.quantize_fp4(w),
        "nvfp4": jc.quantize_fp4(w, format="nvfp4"),
        "nvfp4_apart": jc.concatenate(nvfp4, 1),
        "fp8": jc.quantize_fp8(w),
        "fp8_channel": jc.quantize_fp8(w, block=(1, None)),
    }
