"""Takes a `LowRank` through the public functions. A product adds `(x @ a) @ b` to what it gives for `w`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cutlass._api.dimensions import Labels, has_k_last
from jax_cutlass._api.factors import factor, is_master_weight
from jax_cutlass._core import arguments as check
from jax_cutlass._core.rows import in_range, iota
from jax_cutlass._core.sharding import MeshAxes, placed_like
from jax_cutlass._formats import Quantized, float_dtype, is_float
from jax_cutlass._formats.low_rank import ForEachAdapter, LowRank
from jax_cutlass._product import Experts, Tokens

Function = Callable[..., Array]


def matmul(product: Function, x: Any, w: LowRank, bias: Any, quantize: Any, c: Any, beta: Any, **shared: Any) -> Array:
    """`shared` has the options of both the weight's product and the adapter's second."""
    floats, (first, second) = _as_floats(x), _beside(x, "w", w)._in_order(shared["transpose_w"])
    narrow = product(floats, first, **{name: shared[name] for name in ("transpose_w", "implementation")})
    update = product(narrow, second, c=c, beta=beta, **shared)
    return product(x, w.w, bias=bias, quantize=quantize, c=update, **shared)


def grouped_matmul(
    product: Function, x: Any, w: LowRank, gather: Any, bias: Any, quantize: Any, c: Any, beta: Any, **shared: Any
) -> Array:
    """The indices and `num_rows` have been checked."""
    floats, (first, second) = _as_floats(x), _beside(x, "w", w)._in_order(shared["transpose_w"])
    scatter, sources, own = shared["scatter"], gather, None
    # A row that either index drops must be dropped by both products, or its NaN would reach a gradient.
    if scatter is not None:
        rows = placed_like(iota(len(scatter)) if gather is None else gather.astype(jnp.int32), scatter)
        sources = jnp.where(in_range(scatter.astype(jnp.int32), shared["num_rows"]), rows, -1)
    if gather is not None:
        own = jnp.where(in_range(gather.astype(jnp.int32), len(floats)), placed_like(iota(len(gather)), gather), -1)
    names = "group_sizes", "group_offset", "transpose_w", "implementation"
    narrow = product(floats, first, gather=sources, **{name: shared[name] for name in names})
    update = product(narrow, second, gather=own, c=c, beta=beta, **shared)
    return product(x, w.w, gather=gather, bias=bias, quantize=quantize, c=update, **shared)


def lax_product(product: Function, lhs: Any, rhs: LowRank, w_labels: Labels) -> Array:
    """`product(lhs, rhs, is_second, **options)` makes the caller's call, or that of the adapter's second factor."""
    kinds = [label[0] for label in w_labels]
    if sorted(kinds[-2:]) != ["k", "n"] or not {"k", "n"}.isdisjoint(kinds[:-2]):
        raise ValueError(
            "rhs is a LowRank, so one of its last two dimensions must be contracted, the other kept, and the rest be "
            f"batch or group dimensions, but they are {kinds}. Reshape it to [..., k, n], or pass rhs.merge()."
        )
    rhs._check("rhs")
    y, floats = product(lhs, rhs.w, False), _as_floats(lhs)
    # The adapter takes the dtype that lax gives the weight's product.
    is_wider = is_float(rhs.w) and rhs.w.dtype.itemsize > floats.dtype.itemsize
    dtype = rhs.w.dtype if is_wider else floats.dtype if jnp.issubdtype(floats.dtype, jnp.floating) else y.dtype
    first, second = (jnp.asarray(each).astype(dtype) for each in rhs._in_order(has_k_last(w_labels)))
    narrow = product(floats.astype(dtype), first, False, out_sharding=None)
    return y + placed_like(product(narrow.astype(dtype), second, True), y).astype(y.dtype)


def after_first_factor(numbers: Any, rank: int) -> Any:
    """Returns `lax.dot_general`'s dimension numbers for a result of this `rank` in place of the first `lhs`."""
    (_, contracted), (batch, rhs_batch) = numbers
    return ((rank - 1,), tuple(contracted)), (tuple(range(len(batch))), tuple(rhs_batch))


def _as_floats(x: Any) -> Array:
    if isinstance(x, Quantized):
        return x.dequantize(jnp.bfloat16)
    return x.astype(float_dtype(x))


def _beside(x: Any, name: str, weight: LowRank, *, has_ids: bool = False) -> LowRank:
    """Returns `weight`, checked, with `a` and `b` in the dtype in which `x` meets them, or as masters of that."""
    weight._check(name, has_ids=has_ids)
    like = jnp.zeros((), float_dtype(x))
    given = factor(f"{name}.a", weight.a), factor(f"{name}.b", weight.b)
    a, b = (each if is_master_weight(like, each) else each.astype(like.dtype) for each in given)
    return LowRank(factor(name, weight.w), a, b)


def with_adapters(
    tokens: Tokens, experts: Experts, given: Any, adapter_ids: Any, transpose_w: bool, manual_axes: MeshAxes
) -> tuple[Tokens, Experts]:
    """Puts the adapters of `given`, which is the caller's `(w_in, w_out)`, back on `moe`'s checked weights."""
    counts = set()

    def restored(name: str, w: Any, weight: Any) -> Any:
        if isinstance(w, tuple):
            return tuple(restored(name, *half) for half in zip(w, weight, strict=True))
        if not isinstance(weight, LowRank):
            return w
        weight = _beside(tokens.x, name, weight, has_ids=adapter_ids is not None)
        counts.add(len(weight.a))
        # `moe` has turned a quantized weight to [e, k, n].
        return LowRank(w, weight.b.mT, weight.a.mT) if transpose_w and not is_float(w) else weight

    w_in, w_out = restored("w_in", experts.w_in, given[0]), restored("w_out", experts.w_out, given[1])
    if adapter_ids is not None:
        chosen = check.index_array("adapter_ids", adapter_ids).astype(jnp.int32)
        check.with_shape("adapter_ids", chosen, tokens.x.shape[:-1], "one for each token")
        if len(counts) > 1:
            raise ValueError(f"the weights must all have one number of adapters, got {sorted(counts)}.")
        for count in counts:
            ids, total = tokens.expert_ids.astype(jnp.int32), experts.w_out.shape[0] * lax.axis_size(manual_axes)
            chosen = jnp.where(in_range(chosen, count), chosen, count)
            chosen = placed_like(jnp.broadcast_to(chosen[..., None], ids.shape), ids)
            tokens = tokens._replace(expert_ids=jnp.where(in_range(ids, total), ids * (count + 1) + chosen, -1))
            w_out = w_out if isinstance(w_out, LowRank) else LowRank(w_out, None, None)
            w_out = ForEachAdapter(w_out.w, w_out.a, w_out.b, count + 1)
    return tokens, experts._replace(w_in=w_in, w_out=w_out)
