"""The quantized arrays, one of each kind, that each version of the stored format has a checkpoint of."""

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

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


def split_arrays(seed):
    """Their four shards end inside blocks. FP8's have a head before a tail, a head last, and only a head."""
    rng, mesh = np.random.RandomState(seed), jax.make_mesh((4,), ("t",), devices=jax.devices("cpu")[:4])

    def split(quantize, shape, *spec):
        w = (rng.standard_normal(shape) * 2.0 ** rng.randint(-3, 3, shape[-1])).astype(np.float32)
        return jc.shard(quantize(w), NamedSharding(mesh, PartitionSpec(*spec)))

    return {
        "fp8_k": split(jc.quantize_fp8, (2, 384, 4), None, "t"),
        "fp8_n": split(jc.quantize_fp8, (4, 768), None, "t"),
        "nvfp4": split(lambda w: jc.quantize_fp4(w, format="nvfp4"), (2, 192, 16), None, "t"),
    }
