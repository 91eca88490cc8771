"""Bfloat16 weights in about 12 bits, with every bit kept."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jax_cutlass._core import arguments as check
from jax_cutlass._core.sharding import MeshAxes, mesh_axes, partition_spec
from jax_cutlass._formats import float12, stand_ins
from jax_cutlass._formats.base import ceil_div
from jax_cutlass._formats.float12 import DEPTH, HEADER_WORDS, WORDS
from jax_cutlass._formats.format import COMPRESSED
from jax_cutlass._formats.nibbles import WIDE_INTEGERS
from jax_cutlass._formats.packed import CHANNELS, Packed

MAX_WEIGHTS = 2**31
"""A matrix has at most so many, so that a header can point to any place in its overflow list."""

_LEAVES = "packed_v1", "scales_v1", "overflow_v1"


@stand_ins.register
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompressedArray(Packed):
    """Bfloat16 weights in about 12 bits each. Make one with `compress`.

    `dequantize(jnp.bfloat16)` gives back the very bits that were compressed.
    """

    _format = COMPRESSED
    _depth = DEPTH
    _words = WORDS
    _tagged_leaf = "tag_v1"

    overflow_v1: Any
    tag_v1: Any = None

    @classmethod
    def abstract(cls, shape: Sequence[int], *, overflow: int | None = None) -> Self:
        """What `compress` gives for a weight of `shape`, with `jax.ShapeDtypeStruct`s as its leaves.

        It serves as a checkpoint's target, or to compile ahead. `overflow` is the length of each matrix's list of
        further corrections, which an array's `repr` shows. The default is the least, which trained weights have.
        """
        if len(shape) < 2:
            raise ValueError(f"shape must be [..., k, n], got {tuple(shape)}.")
        *leading, k, n = shape
        blocks = *leading, ceil_div(n, CHANNELS), ceil_div(k, DEPTH)
        length = _usual_length(k, n) if overflow is None else check.count("overflow", overflow)
        shapes = (*blocks, WORDS), (*blocks, HEADER_WORDS), (*leading, length)
        return cls._of(k, n, *(jax.ShapeDtypeStruct(own, jnp.int32) for own in shapes))

    @classmethod
    def _of(cls, k: int, n: int, *leaves: Any) -> Self:
        lengths = n if n % CHANNELS else None, k if k % DEPTH else None
        return cls(**dict(zip(_LEAVES, leaves, strict=True)), contract_axis=-2, uneven_lengths=lengths)

    def _dequantize_stored(self) -> Array:
        return (self if self.contract_axis == -1 else self.mT)._dequantize_share(jnp.dtype(jnp.float32))

    def _dequantize_share(self, dtype: jnp.dtype) -> Array:
        decode = float12.decode
        for _ in self._leading():
            decode = jax.vmap(decode)
        n, k = self._stored_shape()[-2:]
        bits = decode(self.packed_v1, self.scales_v1, self.overflow_v1)[..., :k, :n]
        bits = bits if self.contract_axis == -2 else bits.mT
        if dtype == jnp.bfloat16:
            return bits.view(dtype)
        return (bits.astype(jnp.uint32) << 16).view(jnp.float32).astype(dtype)

    def _with_overflow(self, overflow: Array, moved: int = 0) -> Self:
        """This array with another list, in which its corrections come `moved` places later."""
        headers = self.scales_v1
        if moved:
            headers = float12.with_starts(headers, float12.overflow_runs(headers)[0] + jnp.uint32(moved))
        return dataclasses.replace(self, scales_v1=headers, overflow_v1=overflow)

    def _buffers(self) -> tuple[Array, dict[str, Array | None]]:
        return lax.collapse(self.packed_v1, 2), {
            "scales": lax.collapse(self.scales_v1, 2),
            "overflow": self.overflow_v1,
        }

    def _attributes(self) -> dict[str, int]:
        return {"group_size": DEPTH}

    def _in_stored_dtypes(self) -> Self:
        return dataclasses.replace(self, **{name: self._restored(name, jnp.int32, WIDE_INTEGERS) for name in _LEAVES})

    def _blocks(self) -> tuple[int, int]:
        return CHANNELS, DEPTH

    def _check_whole_blocks(self) -> None:
        super()._check_whole_blocks()
        remedy = "shard it with .partition_spec()"
        check.with_shape(
            "a CompressedArray's scales", self.scales_v1, (*self.packed_v1.shape[:-1], HEADER_WORDS), remedy
        )
        lists = *self._leading(), *self.overflow_v1.shape[-1:]
        check.with_shape("a CompressedArray's overflow", self.overflow_v1, lists, remedy)

    def _leaf_specs(self, spec: Callable[..., Any], rows: MeshAxes, k: MeshAxes) -> Self:
        return dataclasses.replace(self, packed_v1=spec(rows, k, ()), scales_v1=spec(rows, k, ()), overflow_v1=spec(()))

    def _options(self) -> str:
        return f"overflow={self.overflow_v1.shape[-1]}"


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
    with contextlib.nullcontext() if sharding is None else jax.set_mesh(sharding.mesh):
        words, headers, overflow, needed = _encoded(w, sharding)
        if needed := int(needed):
            step = overflow.shape[-1]
            overflow = _overflow_lists(w, headers, sharding, ceil_div(needed, step) * step)
        return CompressedArray._of(k, n, words, headers, overflow)


def warn_if_no_smaller(name: str, array: CompressedArray) -> None:
    if array.nbytes >= (plain := 2 * math.prod(array.shape)) > 0:
        warnings.warn(
            f"compressing {name} saves nothing: it takes {array.nbytes:,} bytes, and {plain:,} as bfloat16. It is "
            f"padded to blocks of {DEPTH} x {CHANNELS}, and a number that is far smaller than its neighbours along k "
            "takes four more bytes. Keep it in bfloat16.",
            stacklevel=3,
        )


def with_equal_lists(parts: Sequence[CompressedArray]) -> list[CompressedArray]:
    """Pads the overflow lists to the longest, for a join along a leading axis."""
    longest = max(part.overflow_v1.shape[-1] for part in parts)
    return [part._with_overflow(padded_list(part.overflow_v1, longest)) for part in parts]


def with_one_list(parts: Sequence[CompressedArray]) -> list[CompressedArray]:
    """Gives each part all their overflow lists, one after another, for a join along `k` or `n`."""
    joined, lengths = (
        jnp.concatenate([part.overflow_v1 for part in parts], -1),
        [p.overflow_v1.shape[-1] for p in parts],
    )
    return [part._with_overflow(joined, sum(lengths[:place])) for place, part in enumerate(parts)]


def padded_list(overflow: Array, length: int) -> Array:
    return jnp.pad(overflow, [*[(0, 0)] * (overflow.ndim - 1), (0, length - overflow.shape[-1])])


def _usual_length(k: int, n: int) -> int:
    """Returns room for the few blocks that overflow in trained weights, so that a model's layers have one shape."""
    return 1 << max((ceil_div(k, DEPTH) * ceil_div(n, CHANNELS)).bit_length() - 3, 2)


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
    shares, usual_length = _Shares(sharding), _usual_length(*w.shape[-2:])

    def local(w: Array) -> tuple[Array, Array, Array, Array]:
        words, headers = _each_matrix(float12.encode, w.ndim - 2, w.view(jnp.uint16))
        counts = lax.collapse(float12.overflow_runs(headers)[1], w.ndim - 2)
        starts, totals = jnp.cumsum(counts, -1) - counts, counts.sum(-1, jnp.uint32, keepdims=True)
        if shares.within:  # A matrix has one list, in which each of its shards takes a part.
            starts += jnp.cumsum(lax.all_gather(totals, shares.within), 0)[lax.axis_index(shares.within)] - totals
            totals = lax.psum(totals, shares.within)
        headers, empty = float12.with_starts(headers, starts.reshape(headers.shape[:-1])), (*w.shape[:-2], usual_length)
        return words, headers, jnp.zeros(empty, jnp.int32), lax.pmax(totals.max(initial=0), shares.between)

    return shares.map(local, shares.weights, (shares.blocks, shares.blocks, shares.lists, partition_spec()))(w)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _overflow_lists(w: Array, headers: Array, sharding: NamedSharding | None, length: int) -> Array:
    shares = _Shares(sharding)

    def of_matrix(bits: Array, headers: Array) -> Array:
        overflows = float12.overflow_runs(headers)[1].any()
        return lax.cond(
            overflows, lambda: float12.overflow_list(bits, headers, length), lambda: jnp.zeros(length, jnp.int32)
        )

    def local(w: Array, headers: Array) -> Array:
        return lax.psum(_each_matrix(of_matrix, w.ndim - 2, w.view(jnp.uint16), headers), shares.within)

    return shares.map(local, (shares.weights, shares.blocks), shares.lists)(w, headers)


def _each_matrix(function: Callable[..., Any], rank: int, *arrays: Array) -> Any:
    """Loops over the first `rank` axes, so that the temporaries are those of one matrix."""
    leading = arrays[0].shape[:rank]
    results = lax.map(lambda own: function(*own), [a.reshape(math.prod(leading), *a.shape[rank:]) for a in arrays])
    return jax.tree.map(lambda result: result.reshape(*leading, *result.shape[1:]), results)
