"""A router's product, at float32's full precision.

By default a GPU rounds float32 factors to TF32, which sends some tokens to other experts. At `"highest"` it leaves the
tensor cores idle. But bfloat16 numbers multiply exactly there, and three of them hold a float32.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._api.dense import dot_general
from jax_cutlass._core import arguments as check
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.weight_uses import as_weight
from jax_cutlass._cuda import truncated
from jax_cutlass._formats import LowRank, Quantized
from jax_cutlass._rules.sharding.products import OutSharding, canonical_sharding

_MANY_TOKENS = 1024
"""From here on, halving the multiplications is worth two more kernels: one splits the weight, and one adds."""


def router_logits(x: Any, weight: Any, *, out_sharding: OutSharding = None) -> Array:
    """Returns `x @ weight` in float32, for `[..., h]` and `[h, e]`, whatever the device or
    `jax.default_matmul_precision`.

    Its derivatives are ordinary float32 products, since nothing is chosen by them.
    """
    x = check.as_array("x", x)
    x = x if x.dtype in (jnp.bfloat16, jnp.float16) else x.astype(jnp.float32)
    sharding = canonical_sharding(out_sharding, x.ndim, x, weight)
    weight = in_floats(weight)
    weight = as_weight(check.float_array("weight", weight))
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[0]:
        raise ValueError(f"x must be [..., h] and the router's weight [h, e], got {x.shape} and {weight.shape}.")
    return _compiled(
        sharding, is_batch_invariant.value, x, weight if weight.dtype == x.dtype else weight.astype(jnp.float32)
    )


def in_floats(weight: Any) -> Any:
    """A router's weight is small, so it is dequantized, or merged with its adapter."""
    if isinstance(weight, LowRank):
        return weight.merge()
    return weight.dequantize(implementation="xla") if isinstance(weight, Quantized) else weight


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _logits(sharding: NamedSharding | None, is_invariant: bool, x: Array, weight: Array) -> Array:
    """The derivative's rule calls this again, perhaps after `batch_invariant` has ended."""
    on_gpu, elsewhere = functools.partial(_on_tensor_cores, sharding), functools.partial(_in_float32, sharding)
    with is_batch_invariant(is_invariant):
        return lax.platform_dependent(x, weight, cuda=on_gpu, default=elsewhere)


@functools.partial(_logits.defjvp, symbolic_zeros=True)
def _logits_jvp(sharding: NamedSharding | None, is_invariant: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, weight), (dx, dw) = primals, tangents
    pairs = [pair for pair in ((dx, weight), (x, dw)) if not any(isinstance(each, SymbolicZero) for each in pair)]
    with is_batch_invariant(False):
        terms = [_in_float32(sharding, *pair, precision=None) for pair in pairs]
    return _logits(sharding, is_invariant, x, weight), functools.reduce(operator.add, terms)


_compiled = jax.jit(_logits, static_argnums=(0, 1), inline=WHILE_TRACING)


def _on_tensor_cores(sharding: NamedSharding | None, x: Array, weight: Array) -> Array:
    tokens = None if is_batch_invariant.value else math.prod(x.shape[:-1])
    if x.dtype == weight.dtype != jnp.float32:
        return _dot(sharding, x, weight, lax.Precision.DEFAULT)
    if isinstance(tokens, int) and tokens <= 1:  # XLA makes this a reduction, in one kernel.
        return _in_float32(sharding, x, weight)
    if x.dtype == jnp.bfloat16 and (not isinstance(tokens, int) or tokens >= _MANY_TOKENS):
        return _with_split_weight(sharding, x, weight)
    return _in_float32(sharding, x, weight, lax.DotAlgorithmPreset.BF16_BF16_F32_X6)


def _with_split_weight(sharding: NamedSharding | None, x: Array, weight: Array) -> Array:
    """Returns one product of a bfloat16 `x` with the weight's three parts, side by side."""
    high = truncated(weight)
    middle = truncated(weight - high)
    parts = jnp.stack([high, middle, weight - high - middle], 1).astype(jnp.bfloat16)
    if sharding is not None:
        spec = tuple(sharding.spec)
        sharding = sharding.update(spec=PartitionSpec(*spec[: x.ndim - 1], None, *spec[x.ndim - 1 :]))
    high, middle, low = jnp.unstack(_dot(sharding, x, parts, lax.Precision.DEFAULT), axis=-2)
    return jnp.where(jnp.isfinite(high), high + (middle + low), high)  # An infinite factor makes the others NaN.


def _in_float32(sharding: NamedSharding | None, x: Array, w: Array, precision: Any = lax.Precision.HIGHEST) -> Array:
    return _dot(sharding, x.astype(jnp.float32), w.astype(jnp.float32), precision)


def _dot(sharding: NamedSharding | None, x: Array, w: Array, precision: Any) -> Array:
    dimensions = ((x.ndim - 1,), (0,)), ((), ())
    # Under `batch_invariant` the portable path is a slow loop, so the kernels take what they can.
    who: Any = None if is_batch_invariant.value and x.dtype.itemsize == 2 else "xla"
    return dot_general(x, w, dimensions, precision, jnp.float32, out_sharding=sharding, implementation=who)
