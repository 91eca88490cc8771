"""Names the dimensions of a general product's operands, and merges them into those of matrices."""

import math
import operator
from typing import Any

import jax

from jax_cutlass._api.factors import check_kinds
from jax_cutlass._formats import Fp8Array, Quantized
from jax_cutlass._formats.fp8 import as_matrix

Label = Any
"""A dimension's kind, which is "batch", "m", "k" or "n", and its place among those of that kind; or else `GROUPS`."""
Labels = tuple[Label, ...]

GROUPS = "g"


def label_operands(numbers: Any, lhs: Any, rhs: Any) -> tuple[Labels, Labels]:
    """Returns the labels of both operands, from `lax.dot_general`'s dimension numbers."""
    try:
        pairs = contracting, batch = [[tuple(map(operator.index, side)) for side in (a, b)] for a, b in numbers]
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch)), got {numbers!r}."
        ) from error
    for side, (name, array) in enumerate((("lhs", lhs), ("rhs", rhs))):
        named = contracting[side] + batch[side]
        if len(set(named) & set(range(array.ndim))) != len(named):
            raise TypeError(
                f"dimension_numbers must name distinct dimensions of {name}, from 0 to {array.ndim - 1}, got {named}."
            )
    for kind, (in_lhs, in_rhs) in zip(("contracting", "batch"), pairs, strict=True):
        if [lhs.shape[i] for i in in_lhs] != [rhs.shape[i] for i in in_rhs]:
            raise TypeError(
                f"dimension_numbers must pair {kind} dimensions of equal sizes, "
                f"got {in_lhs} of lhs {lhs.shape} and {in_rhs} of rhs {rhs.shape}."
            )
    return labels_of(lhs.ndim, contracting[0], batch[0], "m"), labels_of(rhs.ndim, contracting[1], batch[1], "n")


def labels_of(rank: int, contracting: tuple[int, ...], batch: tuple[int, ...], others: str) -> Labels:
    named = {d: ("k", i) for i, d in enumerate(contracting)} | {d: ("batch", i) for i, d in enumerate(batch)}
    return tuple(named.get(dimension, (others, dimension)) for dimension in range(rank))


def of_kind(labels: Labels, *kinds: str) -> Labels:
    return tuple(label for kind in kinds for label in sorted(each for each in labels if each[0] == kind))


def result_labels(x_labels: Labels, w_labels: Labels) -> Labels:
    return of_kind(x_labels, "batch", "m") + of_kind(w_labels, "n")


def has_k_last(labels: Labels) -> bool:
    return bool(labels) and labels[-1][0] == "k"


def check_quantized(lhs: Any, x_labels: Labels, rhs: Any, w_labels: Labels) -> None:
    """Checks that `as_rows` and `as_weights` can take those operands that are quantized, whose matrices are fixed."""
    if not isinstance(lhs, Quantized) and not isinstance(rhs, Quantized):
        return
    matrix = of_kind(w_labels, "k", "n")
    if isinstance(rhs, Quantized) and (sorted(label[0] for label in w_labels[-2:]), len(matrix)) != (["k", "n"], 2):
        raise ValueError(
            f"rhs is an {type(rhs).__name__}, so one of its last two dimensions must be contracted, the other kept, "
            f"and the rest be batch or group dimensions, but they are {[label[0] for label in w_labels]}. "
            "Reshape the float weight to [..., k, n] before quantizing it, or pass rhs.dequantize(lhs.dtype)."
        )
    check_kinds(lhs, "rhs", rhs, has_k_last(w_labels), x_name="lhs")
    if isinstance(lhs, Quantized) and x_labels != of_kind(x_labels, "batch", "m", "k"):
        raise ValueError(
            "lhs is an Fp8Array, so its batch dimensions must come first, in order, and the contracted one last, "
            f"but they are {[label[0] for label in x_labels]}. Transpose the float array before quantizing it."
        )


def as_rows(x: Any, labels: Labels, rows: tuple[str, ...], columns: str) -> Any:
    """Returns `x` as a matrix, with the dimensions of these kinds down its rows and along its columns."""
    if isinstance(x, Fp8Array):
        return as_matrix(x)
    return _merged(x, labels, of_kind(labels, *rows), of_kind(labels, columns))


def as_weights(w: Any, labels: Labels, groups: tuple[str, ...]) -> Any:
    """Returns `w` as `[g, k, n]`, or as `[g, n, k]` if it `has_k_last`, which spares it a copy."""
    leading = of_kind(labels, *groups)
    if not isinstance(w, Quantized):
        return _merged(w, labels, leading, *(of_kind(labels, kind) for kind in ("nk" if has_k_last(labels) else "kn")))

    def merged_leaf(leaf: jax.Array) -> jax.Array:
        stored = range(leaf.ndim - len(leading))
        return _merged(leaf, (*labels[:-2], *stored), leading, *((axis,) for axis in stored))

    return jax.tree.map(merged_leaf, w)


def _merged(array: jax.Array, labels: Labels, *runs: Labels) -> jax.Array:
    """Returns `array` with one dimension for each run of labels."""
    sizes = dict(zip(labels, array.shape, strict=True))
    array = array.transpose([labels.index(label) for run in runs for label in run])
    return array.reshape([math.prod(sizes[label] for label in run) for run in runs])
