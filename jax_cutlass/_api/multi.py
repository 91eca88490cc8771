"""`multi_matmul`."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._api.dense import matmul
from jax_cutlass._core import Implementation, bind, spec_of
from jax_cutlass._core import arguments as check
from jax_cutlass._core.odd_slices import WHILE_TRACING
from jax_cutlass._core.weight_uses import as_weight
from jax_cutlass._formats import LowRank, Quantized
from jax_cutlass._rules.products.float16 import needs_widening
from jax_cutlass._rules.products.multi import MultiOperands, MultiProduct

# Past either of these, a launch costs little beside the product, and a kernel that is chosen for its sizes is faster.
MAX_SHARED_WORK, MAX_SHARED_SIDE = 2**29, 4096

_bind = jax.jit(bind, static_argnums=0, inline=WHILE_TRACING)


def multi_matmul(
    xs: Iterable[ArrayLike],
    ws: Iterable[ArrayLike],
    *,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> list[Array]:
    """Returns `[x @ w for x, w in zip(xs, ws)]`, summed in float32, with many products to a launch.

    Each `x` is `[..., k]` and its `w` is `[k, n]`, with sizes of their own. A large or sharded pair runs as `matmul`,
    as does a `LowRank`.
    """
    lefts, rights = _factors("xs", xs), _factors("ws", ws)
    if len(lefts) != len(rights):
        raise ValueError(f"xs and ws must be equally long, got {len(lefts)} and {len(rights)} arrays.")
    outs: dict[int, Array] = {}
    by_dtype = collections.defaultdict(list)
    for i, (x, w) in enumerate(zip(lefts, rights, strict=True)):
        _check_pair(i, x, w)
        if not isinstance(w, LowRank) and _shares_a_launch(x, w):
            by_dtype[x.dtype].append(i)
        else:
            outs[i] = matmul(x, w, out_dtype=out_dtype, implementation=implementation)
    for dtype, places in by_dtype.items():
        op = MultiProduct(implementation=implementation, out_dtype=check.result_dtype(out_dtype, dtype))
        matrices = tuple(lax.collapse(lefts[i], 0, -1) for i in places)
        products = _bind(op, MultiOperands(matrices, tuple(rights[i] for i in places)))
        for i, product in zip(places, products, strict=True):
            outs[i] = product.reshape(*lefts[i].shape[:-1], product.shape[1])
    return [outs[i] for i in range(len(lefts))]


def _factors(name: str, arrays: Any) -> list[Any]:
    if not isinstance(arrays, Iterable) or isinstance(arrays, str | dict | Quantized):
        raise TypeError(f"{name} must be a list of arrays, got {type(arrays).__name__}.")
    factors = []
    for i, array in enumerate(arrays):
        if isinstance(array, Quantized):
            raise TypeError(f"{name}[{i}] is an {type(array).__name__}, but only floats share a launch: use matmul.")
        is_adapted = name == "ws" and isinstance(array, LowRank)
        factors.append(array if is_adapted else as_weight(check.float_array(f"{name}[{i}]", array)))
    return factors


def _check_pair(i: int, x: Array, w: Array) -> None:
    check.with_rank(f"ws[{i}]", w, 2, "[k, n]")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"xs[{i}] must have shape [..., {w.shape[0]}] to match ws[{i}] {w.shape}, got {x.shape}.")
    if not isinstance(w, LowRank) and x.dtype != w.dtype:
        raise TypeError(f"xs[{i}] and ws[{i}] must share a dtype, got {x.dtype} and {w.dtype}: cast one of them.")


def _shares_a_launch(x: Array, w: Array) -> bool:
    sides = math.prod(x.shape[:-1]), *w.shape
    if any(spec_of(x) + spec_of(w)) or needs_widening(x, w) or any(map(jax.export.is_symbolic_dim, sides)):
        return False
    return max(sides) <= MAX_SHARED_SIDE and math.prod(max(side, 64) for side in sides) <= MAX_SHARED_WORK
