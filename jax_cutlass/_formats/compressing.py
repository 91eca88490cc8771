"""`compress`, which encodes a weight where it lies, a matrix at a time."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import mesh_axes, partition_spec
from jax_cutlass._formats import float12
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.compressed import CompressedArray, least_overflow
from jax_cutlass._formats.float12 import DEPTH
from jax_cutlass._formats.packed import CHANNELS

MAX_WEIGHTS = 2**31
"""A matrix has at most so many, so that a header can point to any place in its overflow list."""


def compress(w: ArrayLike) -> CompressedArray:
    """Stores a bfloat16 weight, `[..., k, n]`, in about 12 bits for each number, with every bit kept.

    Products give the results that `w` does, and those of few rows are faster, since they read fewer bytes. Trained
    weights take 0.77 of their bytes or less. Any others come back exactly too, but may take more: it warns if it saves
    nothing. It runs where `w` lies, a matrix at a time, and the result is sharded as `w` is.

    The result's size depends on the values, so it raises `TypeError` for a traced `w`. The kernels take a bfloat16 `x`.
    """
    with jax.core.eval_context():
        w = check.float_array("w", w)
        if isinstance(w, jax.core.Tracer):
            raise TypeError(
                "w is being traced, but the size of compress's result depends on its values: compress it outside "
                "jax.jit, grad and vmap."
            )
        if w.dtype != jnp.bfloat16:
            raise TypeError(f"w must be bfloat16, got {w.dtype}: if it may be rounded, pass w.astype(jnp.bfloat16).")
        if w.ndim < 2:
            raise ValueError(f"w must have shape [..., k, n], got {w.shape}.")
        result = compress_quietly(w)
    warn_if_no_smaller("w", result)
    return result


def compress_quietly(w: Array) -> CompressedArray:
    """`compress`, for bfloat16 matrices that have their values."""
    k, n = w.shape[-2:]
    if k * n > MAX_WEIGHTS:
        raise ValueError(f"a compressed matrix has at most 2**31 weights, got {k} x {n}: split it.")
    sharding = _in_whole_blocks(w)
    with on_mesh_of(sharding):
        if sharding is not None and sharding.shard_shape(w.shape) != w.sharding.shard_shape(w.shape):
            w = jax.device_put(w.view(jnp.uint16), sharding)  # A CPU that gathered floats would rewrite their NaNs.
        words, headers, overflow, needed = _encoded(w, sharding)
        if needed := int(needed):
            step = overflow.shape[-1]
            overflow = _overflow_lists(w, headers, sharding, ceil_div(needed, step) * step)
        return CompressedArray._of(k, n, words, headers, overflow)


def on_mesh_of(sharding: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if sharding is None else jax.set_mesh(sharding.mesh)


def warn_if_no_smaller(name: str, array: CompressedArray) -> None:
    if array.nbytes >= (plain := 2 * math.prod(array.shape)) > 0:
        warnings.warn(
            f"compressing {name} saves nothing: it takes {array.nbytes:,} bytes, and {plain:,} as bfloat16. It is "
            f"padded to blocks of {DEPTH} x {CHANNELS}, and a number that is far smaller than its neighbours along k "
            "takes four more bytes. Keep it in bfloat16.",
            stacklevel=3,
        )


def _in_whole_blocks(w: Array) -> NamedSharding | None:
    """Returns the sharding of `w`, with an entry for each axis. Auto axes that would cut a block are left out."""
    if not isinstance(sharding := w.sharding, NamedSharding):
        return None
    mesh, spec = sharding.mesh, [*map(mesh_axes, sharding.spec), *[()] * (w.ndim - len(sharding.spec))]
    for axis, block in ((-2, DEPTH), (-1, CHANNELS)):
        shards = math.prod(mesh.shape[name] for name in spec[axis])
        if shards > 1 and w.shape[axis] % (shards * block):
            if any(name in mesh.explicit_axes for name in spec[axis]):
                raise ValueError(
                    f"a weight of shape {w.shape} cannot be compressed in {shards} shards along its axis of length "
                    f"{w.shape[axis]}: a shard would end inside a block of {block}. Split another axis."
                )
            spec[axis] = ()
    return NamedSharding(mesh, partition_spec(*spec))


class _Shares:
    """Runs a function on each device's share of `[..., k, n]` weights, and of their leaves."""

    def __init__(self, sharding: NamedSharding | None) -> None:
        self.sharding = sharding
        *leading, k, n = map(mesh_axes, sharding.spec) if sharding else ((), ())
        self.within, self.between = (*n, *k), sum(leading, ())
        self.weights, self.blocks = partition_spec(*leading, k, n), partition_spec(*leading, n, k)
        self.lists = partition_spec(*leading)

    def map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if self.sharding is None:
            return function
        return jax.shard_map(function, mesh=self.sharding.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


@functools.partial(jax.jit, static_argnums=1)
def _encoded(w: Array, sharding: NamedSharding | None) -> tuple[Array, Array, Array, Array]:
    """Returns the words, the headers, overflow lists that are still empty, and the length that the fullest needs."""
    shares, length = _Shares(sharding), least_overflow(*w.shape[-2:])

    def local(w: Array) -> tuple[Array, Array, Array, Array]:
        words, headers = _each_matrix(float12.encode, w.ndim - 2, w)
        counts = lax.collapse(float12.overflow_runs(headers)[1], w.ndim - 2)
        starts, totals = jnp.cumsum(counts, -1) - counts, counts.sum(-1, jnp.uint32, keepdims=True)
        if shares.within:  # A matrix has one list, in which each of its shards takes a part.
            starts += jnp.cumsum(lax.all_gather(totals, shares.within), 0)[lax.axis_index(shares.within)] - totals
            totals = lax.psum(totals, shares.within)
        headers, empty = float12.with_starts(headers, starts.reshape(headers.shape[:-1])), (*w.shape[:-2], length)
        return words, headers, jnp.zeros(empty, jnp.int32), lax.pmax(totals.max(initial=0), shares.between)

    return shares.map(local, shares.weights, (shares.blocks, shares.blocks, shares.lists, partition_spec()))(
        w.view(jnp.uint16)
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _overflow_lists(w: Array, headers: Array, sharding: NamedSharding | None, length: int) -> Array:
    shares = _Shares(sharding)

    def of_matrix(bits: Array, headers: Array) -> Array:
        overflows = float12.overflow_runs(headers)[1].any()
        return lax.cond(
            overflows, lambda: float12.overflow_list(bits, headers, length), lambda: jnp.zeros(length, jnp.int32)
        )

    def local(w: Array, headers: Array) -> Array:
        return lax.psum(_each_matrix(of_matrix, w.ndim - 2, w, headers), shares.within)

    return shares.map(local, (shares.weights, shares.blocks), shares.lists)(w.view(jnp.uint16), headers)


def _each_matrix(function: Callable[..., Any], rank: int, *arrays: Array) -> Any:
    """Loops over the first `rank` axes, so that the temporaries are those of one matrix."""
    leading = arrays[0].shape[:rank]
    results = lax.map(lambda own: function(*own), [a.reshape(math.prod(leading), *a.shape[rank:]) for a in arrays])
    return jax.tree.map(lambda result: result.reshape(*leading, *result.shape[1:]), results)
