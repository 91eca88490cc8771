"""Compares every row of a result with a float32 reference, computed on the device one group at a time.

The operands are too large for the host, so the references use only what JAX's and PyTorch's arrays have in common.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from benchmarks import models
from benchmarks.case import Array, Operands, pairs


class Arrays(Protocol):
    """What the two frameworks spell differently."""

    xp: Any  # jax.numpy or torch

    def constant(self, values: np.ndarray) -> Array: ...

    def float32(self, array: Array) -> Array: ...

    def map(self, step: Callable[[Any], tuple[Array, ...]], count: int) -> tuple[Array, ...]:
        """Stacks each result of `step(0)`, ..., `step(count - 1)`."""


def row_error(arrays: Arrays, actual: Array, expected: Array) -> Array:
    """The worst row's error, relative to its own norm or, if it happens to be small, to a typical row's."""
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    xp = arrays.xp
    error = ((arrays.float32(actual) - expected) ** 2).sum(-1)
    size = (expected**2).sum(-1)
    relative = xp.sqrt(error / (xp.maximum(size, size.mean()) + 1e-30))
    return xp.nan_to_num(relative, nan=np.inf).max()


def matmul(arrays: Arrays, output: Array, operands: Operands) -> Array:
    return row_error(arrays, output, arrays.float32(operands["x"]) @ arrays.float32(operands["w"]))


def multi(arrays: Arrays, outputs: list[Array], operands: Operands) -> Array:
    errors = [matmul(arrays, y, {"x": x, "w": w}) for y, (x, w) in zip(outputs, pairs(operands), strict=True)]
    return arrays.xp.stack(errors).max()


def scattered(arrays: Arrays, output: Array, operands: Operands) -> Array:
    """Equal groups, gathered, scaled and added into rows. This one takes only JAX's arrays."""
    x, w, scale = (arrays.float32(operands[name]) for name in ("x", "w", "row_scale"))
    rows = (x[operands["gather"]].reshape(len(w), -1, x.shape[1]) @ w).reshape(len(scale), -1) * scale[:, None]
    return row_error(arrays, output, arrays.xp.zeros(output.shape).at[operands["scatter"]].add(rows))


def copy(arrays: Arrays, output: Array, operands: Operands) -> Array:
    return row_error(arrays, output, arrays.float32(operands["a"]))


def read(arrays: Arrays, output: Array, operands: Operands) -> Array:
    return row_error(arrays, output, arrays.float32(operands["a"]).mean(1) * operands["a"].shape[1])


class Groups:
    """Cuts groups out of row-sorted arrays, each filled up with zeros to the size of the largest."""

    def __init__(self, arrays: Arrays, sizes: np.ndarray):
        ranks, starts = np.arange(sizes.max()), sizes.cumsum() - sizes
        present = ranks < sizes[:, None]
        self._arrays = arrays
        self._rows = arrays.constant(np.where(present, starts[:, None] + ranks, 0).astype(np.int32))
        self._present = arrays.constant(present[..., None])

    def take(self, array: Array, group: Any, gather: Array | None = None) -> Array:
        rows = self._rows[group] if gather is None else gather[self._rows[group]]
        return self._arrays.xp.where(self._present[group], self._arrays.float32(array[rows]), 0.0)


def product(sizes: np.ndarray, arrays: Arrays, output: Array, operands: Operands) -> Array:
    groups = Groups(arrays, sizes)

    def error(group: Any) -> tuple[Array]:
        expected = groups.take(operands["x"], group, operands.get("gather")) @ arrays.float32(operands["w"][group])
        if "c" in operands:
            expected = expected + groups.take(operands["c"], group)
        return (row_error(arrays, groups.take(output, group), expected),)

    return arrays.map(error, len(sizes))[0].max()


def scattered_product(sizes: np.ndarray, arrays: Arrays, output: Array, operands: Operands) -> Array:
    """Uneven groups, added into rows. This one takes only JAX's arrays."""
    groups = Groups(arrays, sizes)

    def rows(group: Any) -> tuple[Array, Array]:
        values = groups.take(operands["x"], group) @ arrays.float32(operands["w"][group])
        return values, groups.take(operands["scatter"][:, None], group)[:, 0].astype(np.int32)

    values, places = arrays.map(rows, len(sizes))
    return row_error(arrays, output, arrays.xp.zeros(output.shape).at[places].add(values))


def input_gradient(sizes: np.ndarray, arrays: Arrays, output: Array, operands: Operands) -> Array:
    return product(sizes, arrays, output, {"x": operands["dy"], "w": operands["w"].mT})


def weight_gradient(sizes: np.ndarray, arrays: Arrays, output: Array, operands: Operands) -> Array:
    groups = Groups(arrays, sizes)

    def error(group: Any) -> tuple[Array]:
        expected = groups.take(operands["x"], group).T @ groups.take(operands["dy"], group)
        return (row_error(arrays, output[group], expected),)

    return arrays.map(error, len(sizes))[0].max()


def served(arrays: Arrays, output: Array, operands: Operands) -> Array:
    """Checks a SwiGLU layer of `Experts`. Each sample takes every token, with the gates of the experts that hold it."""
    x, ids, samples = arrays.float32(operands["x"]), operands["expert_ids"], len(operands["w_in"])

    def share(sample: Any) -> tuple[Array]:
        projection = x @ arrays.float32(operands["w_in"][sample])
        half = projection.shape[1] // 2
        gate, up = projection[:, :half], projection[:, half:] + operands.get("up_offset", 0)
        hidden = gate * (0.5 + 0.5 * arrays.xp.tanh(0.5 * gate)) * up
        scale = arrays.xp.where((ids >= 0) & (ids % samples == sample), operands["gates"], 0.0).sum(1)
        return (scale[:, None] * (hidden @ arrays.float32(operands["w_out"][sample])),)

    return row_error(arrays, output, arrays.map(share, samples)[0].sum(0))


def moe(model: models.Model, arrays: Arrays, output: Any, operands: Operands) -> Array:
    """Checks a SwiGLU layer's output and, where the operands hold a cotangent, its four gradients."""
    xp, training = arrays.xp, "dy" in operands
    y, gradients = output if training else (output, None)
    sizes, ids, order = models.group_sizes(model), models.expert_ids(model), models.sorted_slots(model)
    groups, slots, tokens = Groups(arrays, sizes), arrays.constant(order), arrays.constant(order // model.top_k)

    def expert(e: Any) -> tuple[Array, ...]:
        x, scale = groups.take(operands["x"], e, tokens), groups.take(operands["gates"].reshape(-1, 1), e, slots)
        w_in, w_out = arrays.float32(operands["w_in"][e]), arrays.float32(operands["w_out"][e])
        projection = x @ w_in
        gate, up = projection[:, : model.intermediate], projection[:, model.intermediate :]
        sigmoid = 0.5 + 0.5 * xp.tanh(0.5 * gate)
        hidden = gate * sigmoid * up
        unscaled = hidden @ w_out
        if not training:
            return (scale * unscaled,)
        dy = groups.take(operands["dy"], e, tokens)
        d_hidden = (scale * dy) @ w_out.T
        d_gate = d_hidden * up * sigmoid * (1 + gate * (1 - sigmoid))
        d_projection = xp.concatenate([d_gate, d_hidden * gate * sigmoid], axis=1)
        weight_error = xp.maximum(
            row_error(arrays, gradients["w_in"][e], x.T @ d_projection),
            row_error(arrays, gradients["w_out"][e], hidden.T @ (scale * dy)),
        )
        return scale * unscaled, d_projection @ w_in.T, (dy * unscaled).sum(-1), weight_error

    ranks = np.argsort(order).reshape(ids.shape) - (sizes.cumsum() - sizes)[ids]
    by_slot = arrays.constant(ids), arrays.constant(ranks.astype(np.int32))
    expected_y, *rest = arrays.map(expert, model.experts)
    errors = [row_error(arrays, y, expected_y[by_slot].sum(1))]
    if training:
        dx, d_gates, weight_errors = rest
        errors.append(row_error(arrays, gradients["x"], dx[by_slot].sum(1)))
        errors.append(row_error(arrays, gradients["gates"], d_gates[by_slot]))
        errors.append(weight_errors.max())
    return xp.stack(errors).max()
