"""Says so when a gradient is lost in a quantizer."""

import functools
import warnings

import jax
from jax import Array, lax


def without_gradient(quantizer: str, a: Array) -> Array:
    """`lax.stop_gradient(a)`, with a warning if `a` is being differentiated."""
    return lax.stop_gradient(_watched(quantizer, a))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _watched(quantizer: str, a: Array) -> Array:
    return a


@_watched.defjvp
def _warn(quantizer: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    warnings.warn(
        f"the gradient through {quantizer} is 0. To train in FP8, pass the float arrays to the product with "
        'quantize="fp8". To train for a stored format, take the gradient at the dequantized weight. '
        f"For a frozen weight, call {quantizer}(lax.stop_gradient(w)).",
        stacklevel=1,
    )
    return primals[0], tangents[0]
