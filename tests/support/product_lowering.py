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


def operations_of(call):
    """What each of a call's launches runs. A product is "streamed_product" on the streamer."""
    found = []
    for launch in re.findall(r"launch\d+ = \{(.*?)\}", call):
        operation = re.search(r'operation = "(\w+)"', launch)[1]
        found.append("streamed_product" if 'family = "streamer"' in launch else operation)
    return found


def launches(function, *args):
    """The operations of the CUDA program, but for reshapes and barriers, which are free."""
    program = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).compiler_ir("hlo").as_hlo_text()
    free = {"parameter", "reshape", "tuple", "get-tuple-element", "call", "opt-barrier"}
    operations = re.findall(r"= .*? ([a-z-]+)\((.*)", program)
    return [each for name, rest in operations if name not in free for each in operations_of(rest) or [name]]
