"""What comes before a block's experts: the norm, the router, and the shared expert's gate."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_cutlass import _cuda
from jax_cutlass._api.router import Router
from jax_cutlass._api.router_logits import router_logits
from jax_cutlass._core import on_shards, spec_of
from jax_cutlass._core.invariance import is_batch_invariant
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.sharding import partition_spec
from jax_cutlass._product import Tokens
from jax_cutlass._rules.products.portable import accumulator


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockFront:
    router: Router
    norm: Array | None
    shared_gate: Array | None
    epsilon: float = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Array) -> tuple[Tokens, Array | None]:
        h = x if self.norm is None else _rms_norm(x, self.norm, self.epsilon)
        gates, ids = self.router(h)
        tokens = Tokens(h, ids, gates.astype(accumulator(x.dtype)))
        if self.shared_gate is None:
            return tokens, None
        return tokens, jax.nn.sigmoid(router_logits(h, self.shared_gate[:, None])).astype(tokens.gates.dtype)

    def for_kernels(self) -> _cuda.Gating | str:
        router, op = self.router, self.router._op()
        if op.implementation == "xla":
            return "the router takes the portable path"
        arrays = router.weight, router.logit_bias, router.bias, self.shared_gate
        return _cuda.Gating(self.norm, self.epsilon, *arrays, op.top_k, op.attributes)


@functools.partial(jax.jit, static_argnums=2, inline=WHILE_TRACING)
def _rms_norm(x: Array, norm: Array, epsilon: float) -> Array:
    dtype, wide_dtype = x.dtype, accumulator(x.dtype)

    def local(x: Array, norm: Array) -> Array:
        wide = x.astype(wide_dtype)
        factor = lax.rsqrt(_sum_of_squares(wide) / max(x.shape[-1], 1) + epsilon)
        h = wide * factor * lax.expand_dims(norm, range(x.ndim - 1))
        # XLA may drop a cast that a float32 router undoes, and the router would then see other rows than the experts.
        return (lax.reduce_precision(h, 8, jnp.finfo(dtype).nmant) if dtype.itemsize == 2 else h).astype(dtype)

    spec = partition_spec(*spec_of(x)[:-1], ())
    return on_shards(local, [x, norm.astype(wide_dtype)], [spec, PartitionSpec()], spec)


def _sum_of_squares(x: Array) -> Array:
    return _sum_in_any_order(jnp.square(x)) if is_batch_invariant.value else jnp.square(x).sum(-1, keepdims=True)


@jax.custom_jvp
def _sum_in_any_order(squares: Array) -> Array:
    """Sums each row as integers, since the order of XLA's reductions depends on their shapes."""
    length_bits, largest = squares.shape[-1].bit_length(), squares.max(-1, keepdims=True, initial=0)
    bits, exponent = 29 - length_bits, jnp.clip(jnp.frexp(largest)[1], -120, 125)
    rest, total = squares * jnp.ldexp(jnp.ones_like(largest), -exponent - 1), jnp.zeros_like(largest)
    for place in range(bits, jnp.finfo(squares.dtype).nmant + length_bits + bits, bits):
        digits = jnp.floor(rest * 2.0**bits)
        rest = rest * 2.0**bits - digits
        total += digits.astype(jnp.int32).sum(-1, jnp.int32, keepdims=True).astype(total.dtype) * 2.0**-place
    return jnp.where(jnp.isfinite(largest), jnp.ldexp(total, exponent + 1), largest)


_sum_in_any_order.defjvps(lambda tangent, *_: tangent.sum(-1, keepdims=True))
