"""Lowers a function for CUDA, which needs no GPU."""

import re

import jax
import jax.numpy as jnp


def custom_calls(function, *args, **kwargs):
    """The lines of the lowering that call this library's kernels."""
    text = jax.jit(function).trace(*args, **kwargs).lower(lowering_platforms=("cuda",)).as_text()
    return [line for line in text.splitlines() if "custom_call @jax_cutlass_" in line]


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def int32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def launches(function, *args):
    """The operations of the CUDA program, but for reshapes, which are free."""
    program = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).compiler_ir("hlo").as_hlo_text()
    pattern = r'= .*? ([a-z-]+)\((?:.*custom_call_target="jax_cutlass_(\w+)_v)?'
    free = {"parameter", "reshape", "tuple", "get-tuple-element", "call", "opt-barrier"}
    return [target or name for name, target in re.findall(pattern, program) if name not in free]
