"""`jc.moe_block`: decoding through a stack of blocks, and one's training step."""

import jax
import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.block_checks import PARTS
from benchmarks.case import Layout
from benchmarks.contenders.ours import IMPLEMENTATION
from benchmarks.contenders.ours_serving import QUANTIZERS, values_of


def _block(top_k, x, router, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, quantize=None):
    biases = {} if down_bias is None else {"bias_in": (gate_bias, up_bias), "bias_out": down_bias}
    options = {"norm": jnp.ones(x.shape[1], x.dtype), "quantize": quantize, "implementation": IMPLEMENTATION}
    return jc.moe_block(x, jc.Router(router, top_k), (gate, up), down, residual=x, **biases, **options)


@jax.tree_util.register_static
class _TopK(int):
    """Takes `top_k` to the check as part of the output's structure, which costs no time."""


def _chosen(top_k, x, router):
    """A block does not say which experts it chose, so they are found again from its input, untimed."""
    wide = x.astype(jnp.float32)
    normed = jax.lax.reduce_precision(wide * jax.lax.rsqrt(jnp.square(wide).mean(1, keepdims=True) + 1e-6), 8, 7)
    return jc.Router(router, int(top_k), implementation="xla")(normed)[1]


def _experts(operands):
    return {name: array for name, array in operands.items() if name.rstrip("0123456789") in PARTS}


def _with_experts_in(format, with_ids):
    """The experts' values go with the output to the check."""
    quantize = jax.jit(QUANTIZERS[format])

    def after(output, arguments):
        return *with_ids(*output, arguments), {name: values_of(w) for name, w in _experts(arguments).items()}

    return Layout(lambda **operands: operands | {name: quantize(w) for name, w in _experts(operands).items()}, after)


def _decoder(format):
    def with_ids(y, inputs, top_k, arguments):
        return y, jnp.stack([_chosen(top_k, x, arguments[f"router{index}"]) for index, x in enumerate(inputs)])

    @_with_experts_in(format, with_ids)
    def decode(top_k, x, **weights):
        block, experts, inputs = jax.jit(_block, static_argnums=0), len(_experts(weights)), []
        for index in range(len(weights) - experts):
            layer = index % (experts // len(PARTS))
            inputs.append(x)
            x = block(top_k, x, weights[f"router{index}"], *(weights[f"{part}{layer}"] for part in PARTS))
        return x, jnp.stack(inputs), _TopK(top_k)

    return decode


def _trainer(format="bf16", frozen=(), quantize=None):
    def with_ids(y, gradients, top_k, arguments):
        return y, _chosen(top_k, arguments["x"], arguments["router"]), gradients

    @_with_experts_in(format, with_ids)
    def step(top_k, dy, **operands):
        variables = {name: array for name, array in operands.items() if name not in frozen}
        y, pull_back = jax.vjp(lambda variables: _block(top_k, **operands | variables, quantize=quantize), variables)
        return y, pull_back(dy)[0], _TopK(top_k)

    return step


def _aware_trainer(format):
    """The experts are masters, and the gradient is taken at their rounded values."""
    after = Layout.of(_trainer(format)).after

    def before(**operands):
        return {"stored": {name: QUANTIZERS[format](w) for name, w in _experts(operands).items()}, **operands}

    @Layout(before, lambda output, arguments: after(output, arguments | arguments["stored"]))
    def aware_step(stored, **operands):
        return step(
            **operands | {name: q.requantize(operands[name]).dequantize(jnp.bfloat16) for name, q in stored.items()}
        )

    return aware_step


decode_bf16, decode_fp8, decode_int4, decode_mxfp4 = map(_decoder, ("bf16", "fp8", "int4-128", "mxfp4"))
step, step_in_fp8 = _trainer(), _trainer(quantize="fp8")
step_frozen, step_frozen_int4 = _trainer(frozen=PARTS), _trainer("int4-128", frozen=PARTS)
step_aware_of_fp8, step_aware_of_int4 = map(_aware_trainer, ("fp8", "int4-128"))
