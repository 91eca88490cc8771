"""Gives the function that a program's name stands for, and the shapes of its arguments.

Each function takes `implementation`, so that the portable path can say what the kernels must give.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape

import jax_cutlass as jc

F32, I32 = jnp.float32, jnp.int32


def dtype_of(p):
    return jnp.float16 if p.has("fp16") else F32 if p.has("fp32") else jnp.bfloat16


def those_named(p, **shapes):
    return {name: shape for name, shape in shapes.items() if p.has(name)}


def weight(p, name, g):
    (k, n), dtype = p.weight_sides(name), dtype_of(p)
    w = Shape((g, k, n), dtype)
    if not p.has("rank"):
        return w
    (rank,), leading = p.numbers("rank"), (*(p.numbers("adapters") if p.has("adapters") else ()), g)
    return jc.LowRank(w, Shape((*leading, k, rank), dtype), Shape((*leading, rank, n), dtype))


def in_format(p, weights, implementation):
    def one(w):
        if p.has("int4"):
            options = {"group_size": p.group_size, "symmetric": not p.has("zeros")}
            return jc.quantize_int4(w, **options, implementation=implementation)
        if p.has("mxfp4", "nvfp4"):
            return jc.quantize_fp4(w, format="mxfp4" if p.has("mxfp4") else "nvfp4", implementation=implementation)
        return jc.quantize_fp8(w, block=p.block("w"), implementation=implementation) if p.has("fp8") else w

    return jax.tree.map(one, weights)


@functools.cache
def compressed(g, k, n):
    """So many of its weights are tiny that their corrections overflow."""
    rng = np.random.RandomState(0)
    w = rng.standard_normal((g, k, n)) / np.sqrt(k) * rng.choice([1, 2.0**-20], (g, k, n), p=[0.94, 0.06])
    return jc.compress(w.astype(jnp.bfloat16))


def product(p):
    (m, k, n, g), dtype = p.numbers("m k n g"), dtype_of(p)
    scatters = p.has("scatter", "atomic", "unique")
    rows = m + 3 if p.has("unique") else m // 2 + 1 if scatters else m
    arrays = {"x": Shape((m // 2 + 2 if p.has("gather") else m, k), dtype)}
    arrays |= those_named(p, gather=Shape((m,), I32), row_scale=Shape((m,), F32), alpha=Shape((), F32))
    optional = {
        "w": jc.CompressedArray.abstract((g, k, n))
        if p.has("given")
        else not p.has("compressed") and weight(p, "w", g),
        "group_sizes": not p.has("equal") and Shape((g + p.has("offset"),), I32),
        "scatter": scatters and Shape((m,), I32),
        "bias": p.has("bias", "bias32") and Shape((g, n), F32 if p.has("bias32") else dtype),
        "c": p.has("c", "c32") and Shape((rows, n), F32 if p.has("c32") else dtype),
        "beta": p.has("beta") and Shape((), F32),
        "group_offset": p.has("offset") and Shape((), I32),
    }
    constant = compressed(g, k, n) if optional["w"] is False else None

    def function(implementation, x, w=constant, **more):
        w = in_format(p, w, implementation)
        if p.has("x1"):
            x = jc.quantize_fp8(x, block=p.block("x"), contract_axis=-1, implementation=implementation)
        more |= {"quantize": "fp8" if p.has("train") else None, "out_dtype": dtype, "implementation": implementation}
        if p.has("equal"):
            return jc.matmul(x, w[0], **more | {"bias": more["bias"][0]})
        more |= {"num_rows": rows, "unique_indices": p.has("unique"), "deterministic": not p.has("atomic")}
        return jc.grouped_matmul(x, w.mT if p.has("transposed") else w, transpose_w=p.has("transposed"), **more)

    return function, arrays | {name: shape for name, shape in optional.items() if shape is not False}


def accumulate(p):
    m, k, n, g = p.numbers("m k n g")

    def function(implementation, w, x, c, group_sizes):
        def loss(w, microbatch):
            x, c = microbatch
            return jnp.sum(jc.grouped_matmul(x, w, group_sizes, implementation=implementation) * c, dtype=F32)

        return jc.accumulate_gradients(loss, True)(w, (x, c))[1]

    arrays = {"x": Shape((3, m, k), jnp.bfloat16), "c": Shape((3, m, n), jnp.bfloat16)}
    return function, arrays | {"w": Shape((g, k, n), F32), "group_sizes": Shape((g,), I32)}


def _experts(p):
    t, e, h = p.numbers("t e h")
    w_in = weight(p, "w_in", e)
    return {
        "x": Shape((t, h), dtype_of(p)),
        "w_in": (w_in,) * 2 if p.has("pair") else w_in,
        "w_out": weight(p, "w_out", e),
    }


def _layer(p, layer):
    def function(implementation, **given):
        weights = {name: given[name] for name in ("w_in", "w_out", "shared") if name in given}
        options = {"activation": p.activation, "quantize": "fp8" if p.has("train") else None}
        return layer(**given | in_format(p, weights, implementation), **options, implementation=implementation)

    return function


def moe(p):
    slots = p.numbers("t top")
    arrays = _experts(p) | {"expert_ids": Shape(slots, I32), "gates": Shape(slots, F32)}
    return _layer(p, jc.moe), arrays | ({"adapter_ids": Shape(slots[:1], I32)} if p.has("adapters") else {})


def block(p):
    (t, e, h), dtype = p.numbers("t e h"), dtype_of(p)
    biases = those_named(p, logit_bias=Shape((e,), dtype), bias=Shape((e,), F32))
    arrays = _experts(p) | {"router": jc.Router(Shape((h, e), dtype), **biases, **p.router)}
    arrays |= those_named(p, norm=Shape((h,), dtype), shared_gate=Shape((h,), dtype), residual=Shape((t, h), dtype))
    if p.has("shared"):
        (width,) = p.numbers("shared")
        arrays["shared"] = (Shape((h, width), dtype),) * 2, Shape((width, h), dtype)
    return _layer(p, jc.moe_block), arrays


def choose_experts(p):
    t, e, top = p.numbers("t e top")
    arrays = {"logits": Shape((t, e), dtype_of(p))} | those_named(p, bias=Shape((e,), F32))
    arrays |= {"expert_ids": Shape((t, top), I32)} if p.has("given") else {}
    return functools.partial(jc.choose_experts, **p.router), arrays


def convert(p):
    def function(implementation, w):
        array = in_format(p, w, implementation)
        if p.has("g_idx"):
            g_idx = np.arange(w.shape[1]) % (w.shape[1] // p.group_size)
            array = jc.Int4Array.from_parts(*array.to_parts(), group_size=p.group_size, g_idx=g_idx)
        array, w = (array.mT, w.mT) if p.has("transposed") else (array, w)
        if p.has("requantize"):
            array = array.requantize(-w / 2, implementation=implementation)
        if p.has("fp8"):  # No kernel decodes it.
            return array.to_parts()
        return array.packed_v1, array.dequantize(dtype_of(p), implementation=implementation)

    return function, {"w": weight(p, "w", *p.numbers("g"))}
