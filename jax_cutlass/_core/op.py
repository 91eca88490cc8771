"""The record that describes one operation to the primitive."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, final

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_cutlass._core.invariance import is_batch_invariant

Implementation = Literal["cutlass", "xla"] | None
Operands = TypeVar("Operands")

MAX_AXIS = 2**27
"""The kernels count a row's bytes in 32 bits, with room to spare. Offsets between rows have 64."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC, Generic[Operands]):
    """One operation with its static options. `bind(op, operands)` runs it.

    Operands are a NamedTuple of arrays, pytrees of arrays and Nones; results are any pytree of arrays. Every method
    sees one device's share of the operands. Those that compute nothing are given `jax.ShapeDtypeStruct` leaves.
    """

    name: ClassVar[str]
    is_worth_saving: ClassVar[bool] = True
    """Whether `products_saveable` keeps its results."""
    exports_portably: ClassVar[bool] = False
    """Whether `jax.export` takes its portable path by default, and so needs no `export_checks` for it."""
    warning: ClassVar[str | None] = None
    """This is given once for each program that it is lowered in."""

    implementation: Implementation
    batch_invariant: bool = dataclasses.field(default_factory=lambda: is_batch_invariant.value)

    def __post_init__(self) -> None:
        if self.implementation not in ("cutlass", "xla", None):
            raise ValueError(f'implementation must be "cutlass", "xla" or None, got {self.implementation!r}.')

    @abc.abstractmethod
    def results(self, operands: Operands) -> Any:
        """Returns a `jax.ShapeDtypeStruct` for each result."""

    @abc.abstractmethod
    def portable(self, operands: Operands) -> Any:
        """Returns the results, in plain JAX."""

    @abc.abstractmethod
    def cuda(self, operands: Operands) -> Any:
        """Returns the results, from the CUDA kernels. What it passes to `note` describes it to `explain`."""

    def unsupported(self, operands: Operands) -> str | None:
        """Returns why the CUDA kernels cannot take these operands, and the remedy.

        Falling back for this reason warns.
        """
        return None

    @final
    def refusal(self, operands: Operands) -> str | None:
        """Returns the limit that all the kernels share, or else `unsupported`."""
        arrays = [
            *jax.tree.leaves_with_path(operands),
            *(((), result) for result in jax.tree.leaves(self.results(operands))),
        ]
        for path, array in arrays:
            if any(isinstance(length, int) and length > MAX_AXIS for length in array.shape):
                name = jax.tree_util.keystr(path, simple=True, separator=".") or "the result"
                return f"the kernels take axes up to 2**27 long, and {name} has shape {array.shape}: split it"
        return self.unsupported(operands)

    def prefers_xla(self, operands: Operands) -> str | None:
        """Returns why `implementation=None` should leave these operands to XLA, which it then does silently."""
        return None

    def is_dense(self, operands: Operands) -> bool:
        """Whether the portable path is one of XLA's own dots, which it can shard and run at any size unaided."""
        return False

    def pruned(self, used: Any) -> tuple["Op[Operands]", Any]:
        """Returns an op that writes as few unused results as it can, and which of this one's results those are.

        `used` holds a bool for each leaf of the results, not all false. The answer is a prefix of such a tree.
        """
        return self, True

    def lowered_into(self, program: Any) -> None:
        """Learns which MLIR module gets its CUDA kernels, or its steps."""

    def batch(self, operands: Operands, mapped: Operands, size: int) -> Any:
        """Returns the results under vmap, batch axis first. NotImplemented asks for one launch for each element.

        `mapped` holds a bool for each leaf of `operands`: whether it has a leading batch axis of length `size`.
        """
        return NotImplemented

    def jvp(self, operands: Operands, tangents: Operands) -> Any:
        """Returns the results' tangents. `tangents` has None for each leaf that is not perturbed.

        An op that is only bound by a `Composite` needs this only for higher derivatives.
        """
        raise NotImplementedError(f"{self.name} has no derivative.")

    def transpose(self, operands: Operands, cotangents: Any) -> Operands:
        """Returns the cotangents of the linear operands, which are `jax.ShapeDtypeStruct`s; None for the others."""
        raise NotImplementedError(f"{self.name} has no transpose.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Composite(Op[Operands]):
    """Several ops that transformations see as one operation, so that it can have better rules than theirs."""

    @abc.abstractmethod
    def steps(self, operands: Operands) -> Any:
        """Returns the results, by binding other ops."""

    @abc.abstractmethod
    def value_and_jvp(self, operands: Operands, tangents: Operands) -> tuple[Any, Any]:
        """Returns the results and their tangents, together, so that the first can keep what the second needs."""

    def launches(self, operands: Operands) -> Sequence[Any] | str | None:
        """Returns the launches of the one custom call that it is on a GPU, or why it is several, or else None."""
        return None

    def portable(self, operands: Operands) -> Any:
        return self.steps(operands)

    def cuda(self, operands: Operands) -> Any:
        return self.steps(operands)


class ConcurrentOperands(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Concurrent(Op[ConcurrentOperands]):
    """Two independent ops whose kernels may share the card.

    They go their own ways under vmap or a derivative, and where only one's results are used, as in a recomputation.
    """

    first: Op
    second: Op

    def results(self, operands: ConcurrentOperands) -> tuple[Any, Any]:
        return self.first.results(operands.first), self.second.results(operands.second)

    def portable(self, operands: ConcurrentOperands) -> tuple[Any, Any]:
        return self.first.portable(operands.first), self.second.portable(operands.second)

    def pruned(self, used: tuple[Any, Any]) -> tuple["Concurrent", Any]:
        (first, of_first), (second, of_second) = self.first.pruned(used[0]), self.second.pruned(used[1])
        return dataclasses.replace(self, first=first, second=second), (of_first, of_second)

    def unsupported(self, operands: ConcurrentOperands) -> str | None:
        return self.first.unsupported(operands.first) or self.second.unsupported(operands.second)


def unless_16_bit(dtype: DTypeLike) -> str | None:
    """Serves as `Op.unsupported` for the kernels that multiply bfloat16 or float16 matrices."""
    if dtype in (jnp.bfloat16, jnp.float16):
        return None
    return f"the kernels take bfloat16 or float16 operands, not {jnp.dtype(dtype)}: cast them"
