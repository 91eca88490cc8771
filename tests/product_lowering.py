"""Lowers a function for CUDA, which needs no GPU."""

import jax


def custom_calls(function, *args):
    """The lines of the lowering that call this library's kernels."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return [line for line in text.splitlines() if "custom_call @jax_cutlass_" in line]
