"""A model's block around `jc.moe`: decoding through a stack of them, and one's training step."""

import jax
import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.block_checks import PARTS
from benchmarks.case import Layout
from benchmarks.contenders.ours import IMPLEMENTATION
from benchmarks.contenders.ours_serving import QUANTIZERS, values_of


def _block(top_k, x, router, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, quantize=None):
    wide = x.astype(jnp.float32)
    normed = (wide * jax.lax.rsqrt(jnp.square(wide).mean(1, keepdims=True) + 1e-6)).astype(x.dtype)
    gates, ids = jc.choose_experts(jnp.dot(normed, router, preferred_element_type=jnp.float32), top_k)
    biases = {} if down_bias is None else {"bias_in": (gate_bias, up_bias), "bias_out": down_bias}
    y = jc.moe(normed, (gate, up), down, ids, gates, **biases, quantize=quantize, implementation=IMPLEMENTATION)
    return x + y, ids


def _experts(operands):
    return {name: array for name, array in operands.items() if name.rstrip("0123456789") in PARTS}


def _with_experts_in(format):
    """The experts' values go with the output to the check."""
    quantize = jax.jit(QUANTIZERS[format])
    return Layout(
        before=lambda **operands: operands | {name: quantize(w) for name, w in _experts(operands).items()},
        after=lambda output, arguments: (*output, {name: values_of(w) for name, w in _experts(arguments).items()}),
    )


def _decoder(format):
    @_with_experts_in(format)
    def decode(top_k, x, **weights):
        block, experts, choices = jax.jit(_block, static_argnums=0), len(_experts(weights)), []
        for index in range(len(weights) - experts):
            layer = index % (experts // len(PARTS))
            x, ids = block(top_k, x, weights[f"router{index}"], *(weights[f"{part}{layer}"] for part in PARTS))
            choices.append(ids)
        return x, jnp.stack(choices)

    return decode


def _trainer(format="bf16", frozen=(), quantize=None):
    @_with_experts_in(format)
    def step(top_k, dy, **operands):
        def block(variables):
            return _block(top_k, **operands | variables, quantize=quantize)

        variables = {name: array for name, array in operands.items() if name not in frozen}
        y, pull_back, ids = jax.vjp(block, variables, has_aux=True)
        return y, ids, pull_back(dy)[0]

    return step


decode_bf16, decode_fp8, decode_int4, decode_mxfp4 = map(_decoder, ("bf16", "fp8", "int4-128", "mxfp4"))
step, step_in_fp8 = _trainer(), _trainer(quantize="fp8")
step_frozen, step_frozen_int4 = _trainer(frozen=PARTS), _trainer("int4-128", frozen=PARTS)
