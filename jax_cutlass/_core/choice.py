"""Chooses between the CUDA kernels and the portable path."""

from typing import Any, Literal, NamedTuple

import jax

from jax_cutlass._core import extension
from jax_cutlass._core.op import Composite, Op


class FallbackWarning(UserWarning):
    """A call on a CUDA device takes the portable path, because the kernels cannot take its input or cannot run."""


class Choice(NamedTuple):
    implementation: Literal["cutlass", "xla"]
    reason: str
    obstacle: bool = False
    """Whether `reason` keeps the kernels from a caller who expects them: an error if forced, else a warning."""


def choose(op: Op, operands: Any, *, on_cuda: bool, auto_sharded: bool) -> Choice:
    """Returns the implementation for one call. Lowering and `explain` both ask here, so that they agree."""
    if isinstance(op, Composite):
        return Choice("xla", "each of its steps is chosen for")
    if op.implementation == "xla":
        return Choice("xla", "requested")
    forced = op.implementation == "cutlass"
    if not on_cuda:
        return Choice("cutlass" if forced else "xla", "the call is not on a CUDA device", obstacle=forced)

    # With no device here, the program is being lowered for another machine, which is assumed to run the kernels.
    unavailable = extension.unavailable_reason() if extension.cuda_devices() else None
    unsupported = op.refusal(operands)
    if any(jax.export.is_symbolic_dim(size) for leaf in jax.tree.leaves(operands) for size in leaf.shape):
        reason = "the kernels are chosen from static shapes, and these are symbolic: export each size on its own"
        return Choice("cutlass" if forced else "xla", reason, obstacle=forced or not op.is_dense(operands))
    if not (forced or unsupported or op.batch_invariant):  # XLA picks a dot's kernel by its number of rows.
        if auto_sharded and op.is_dense(operands):
            return Choice("xla", "an auto-sharded dense product, which XLA partitions")
        if preference := op.prefers_xla(operands):
            return Choice("xla", preference)
    if obstacle := unavailable or unsupported:
        return Choice("cutlass" if forced else "xla", obstacle, obstacle=True)
    return Choice("cutlass", "requested" if forced else "the kernels take this input")
