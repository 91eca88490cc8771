"""A weight with an adapter of low rank."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import on_shards, partition_spec
from jax_cutlass._formats import base
from jax_cutlass._formats.base import Quantized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LowRank:
    """A pytree that stands for `w + a @ b`, and goes wherever a weight does. Only a router forms that sum.

    `w` is `[..., k, n]` in any format, `a` is `[..., k, r]` and `b` is `[..., r, n]`, in 16 bits or as float32 masters.
    For `moe`'s `adapter_ids`, `a` and `b` have one more leading axis, of adapters.
    """

    w: Any
    a: Any
    b: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `w`."""
        return tuple(self.w.shape)

    @property
    def ndim(self) -> int:
        """The rank of `w`."""
        return len(self.shape)

    @property
    def mT(self) -> Self:
        """The transpose, `w.mT + b.mT @ a.mT`."""
        w, a, b = (None if each is None else each.mT for each in (self.w, self.b, self.a))
        return dataclasses.replace(self, w=w, a=a, b=b)

    def merge(self, dtype: DTypeLike = jnp.float32) -> Array:
        """The floats `w + a @ b`, summed in float32 and rounded to `dtype`, with any axis of adapters first."""
        self._check("LowRank", has_ids=jnp.ndim(self.a) == self.ndim + 1)
        return _merged(self, jnp.dtype(dtype))

    def _check(self, name: str, *, has_ids: bool = False) -> None:
        if isinstance(self.w, LowRank):
            raise TypeError(f"{name}.w is a LowRank too: join the adapters along their rank instead.")
        check.float_array(f"{name}.a", self.a), check.float_array(f"{name}.b", self.b)
        if self.ndim < 2:
            raise ValueError(f"{name}.w must have shape [..., k, n], got {self.shape}.")
        *leading, k, n = self.shape
        a, b = jnp.shape(self.a), jnp.shape(self.b)
        leading = [*a[: int(has_ids)], *leading]
        if (a, b) != ((*leading, k, *a[-1:]), (*leading, *a[-1:], n)):
            wanted = (
                "[adapters, ..., k, r] and [adapters, ..., r, n], for"
                if has_ids
                else "[..., k, r] and [..., r, n], with no"
            )
            raise ValueError(
                f"{name} has a w of {self.shape}, so its a and b must be {wanted} adapter_ids, got {a} and {b}."
            )

    def _in_order(self, transposed: bool) -> tuple[Array, Array]:
        """Returns the factor that meets `x`, and then the other."""
        return (self.b, self.a) if transposed else (self.a, self.b)

    def _specs(self, spec: PartitionSpec) -> Self:
        """The rank is never split, so a shard's adapter gives its own part of the product."""
        *leading, rows, columns = list(spec) + [None] * (self.w.ndim - len(spec))
        a = b = None
        if self.a is not None:
            leading = [None] * (self.a.ndim - self.w.ndim) + leading
            a, b = PartitionSpec(*leading, rows, None), PartitionSpec(*leading, None, columns)
        return dataclasses.replace(self, w=base.leaf_specs(self.w, spec), a=a, b=b)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ForEachAdapter(LowRank):
    """`moe`'s `w_out` under `adapter_ids`, whose `a` and `b` may be None.

    It counts each expert once for each adapter, and once more for none. A slot's id then names both its expert and its
    adapter, so an exchange delivers the two together.
    """

    choices: int = base.static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape[0] * self.choices, *self.w.shape[1:]


def base_of(weight: Any) -> Any:
    """Returns a weight or a pair without its adapters."""
    if type(weight) in (tuple, list):
        return type(weight)(map(base_of, weight))
    return weight.w if isinstance(weight, LowRank) else weight


def logical_spec(operand: Any) -> Any:
    """`spec_of`, for any kind of weight."""
    return base.logical_spec(base_of(operand))


def leaf_specs(operand: Any, spec: PartitionSpec) -> Any:
    """What stands for `spec` in `on_shards`, for any kind of weight, a pair or None."""
    if isinstance(operand, tuple):
        return tuple(leaf_specs(half, spec) for half in operand)
    return operand._specs(spec) if isinstance(operand, LowRank) else base.leaf_specs(operand, spec)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _merged(weight: LowRank, dtype: jnp.dtype) -> Array:
    def local(share: LowRank) -> Array:
        update = jnp.matmul(share.a.astype(jnp.float32), share.b.astype(jnp.float32), precision=lax.Precision.HIGHEST)
        return (lax.broadcast_to_rank(share.w, update.ndim) + update).astype(dtype)

    floats = weight.w.dequantize() if isinstance(weight.w, Quantized) else weight.w.astype(jnp.float32)
    weight, axes = LowRank(floats, weight.a, weight.b), logical_spec(floats)
    out_spec = partition_spec(*[()] * (weight.a.ndim - weight.ndim), *axes)
    return on_shards(local, [weight], [weight._specs(partition_spec(*axes))], out_spec)
