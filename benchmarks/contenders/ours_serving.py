"""`jc.moe` on a case's `Experts`."""

import jax
import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.case import Holding
from benchmarks.contenders.ours import IMPLEMENTATION

QUANTIZERS = {
    "bf16": lambda w: w,
    "fp8": lambda w: jc.quantize_fp8(w),
    "int4-32": lambda w: jc.quantize_int4(w, group_size=32),
    "int4-128": lambda w: jc.quantize_int4(w, group_size=128),
    "mxfp4": lambda w: jc.quantize_fp4(w, format="mxfp4"),
}


def values_of(w):
    """An expert at a time, or the temporaries of a block's check could fill the card."""
    return w if isinstance(w, jax.Array) else jax.lax.map(lambda expert: expert.dequantize(jnp.bfloat16), w)


def _convert(experts, **samples):
    quantized = {name: QUANTIZERS[experts.format](w) for name, w in samples.items()}
    held = jax.tree.map(lambda leaf: leaf[experts.sample_of_each], quantized)
    held |= {"fp8 activations": None} if experts.activations == "fp8" else {}  # A key is static under jit.
    return held, {name: values_of(w) for name, w in quantized.items()}


@Holding(_convert)
def serve(x, expert_ids, gates, experts):
    options = {"quantize": "fp8" if "fp8 activations" in experts else None, "implementation": IMPLEMENTATION}
    return jc.moe(x, experts["w_in"], experts["w_out"], expert_ids, gates, **options)


@Holding(_convert)
def serve_each_token(x, expert_ids, gates, experts):
    return jax.vmap(serve, (0, 0, 0, None))(x, expert_ids, gates, experts)
