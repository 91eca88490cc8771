"""What a suite is made of. Nothing here, or in a suite, imports JAX or PyTorch: only the workers pay for that."""

import contextlib
import importlib
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

Array = Any  # JAX's or PyTorch's
Operands = dict[str, Array]

COLD_BYTES = 400_000_000  # eight times an H100's L2
MAX_COPIES = 32


@dataclass(frozen=True)
class Normal:
    """A random operand. Zeros would draw less power, and so run faster than real data."""

    shape: tuple[int, ...]
    scale: float = 1.0
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)


@dataclass(frozen=True)
class Contender:
    name: str
    framework: Literal["jax", "torch"]
    module: str  # in benchmarks.contenders, with a function for each `Case.op` that it enters
    package: str  # the contender is skipped where this cannot be imported

    def function(self, op: str) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"benchmarks.contenders.{self.module}"), op)


@dataclass(frozen=True, eq=False)
class Case:
    """One problem, which every one of `contenders` solves by `op(**operands)`."""

    suite: str
    model: str
    variant: str
    op: str
    operands: Mapping[str, Normal | np.ndarray]
    check: Callable[..., Array]  # (arrays, output, operands) -> the worst row's error; see checks.py
    contenders: tuple[Contender, ...]
    flops: int
    bytes: int = 0  # given where memory is the limit
    tolerance: float = 0.01
    clock: Literal["kernels", "wall"] = "kernels"  # the one that ratios use; both are recorded
    cold: bool = False  # cycle through copies of the operands, so that none is read from L2
    compression: float = 1  # how many times smaller the contenders' own forms of the operands are
    updates: str | None = None  # the operand that the output overwrites
    cotangent: Normal | None = None  # if given, the output is (y, {random operand: its gradient})
    batch: str | None = None  # cases that share a worker; by default those of one model

    @property
    def copies(self) -> int:
        if not self.cold:
            return 1
        nbytes = sum(operand.nbytes for operand in self.operands.values())
        return min(MAX_COPIES, math.ceil(COLD_BYTES * self.compression / nbytes))

    @property
    def inputs(self) -> dict[str, Normal | np.ndarray]:
        """The operands, and the cotangent as `dy`."""
        return {**self.operands, **({"dy": self.cotangent} if self.cotangent else {})}

    @property
    def differentiated(self) -> list[str]:
        return [name for name, operand in self.operands.items() if isinstance(operand, Normal)]


@dataclass(frozen=True)
class Comparison:
    """A table of the report: the best of `peers` over ours, for each model of each of `variants`."""

    title: str
    suite: str
    variants: Mapping[str, str]  # ours -> the peers'
    peers: tuple[str, ...]
    mean_goal: float | None = None
    lowest_goal: float | None = None
    quantity: Literal["time", "saved_bytes"] = "time"
    repeats: int = 1  # how many of the peer's calls one of ours stands for
    headline: str | None = None  # if given, the README shows these cases under this name; see `ratios.headlines`


class _Trait:
    """Something that a contender's function says about itself, as a decorator."""

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        setattr(function, type(self).__name__, self)
        return function

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        return getattr(function, cls.__name__, cls())


@dataclass(frozen=True)
class Layout(_Trait):
    """Untimed conversions between a case's arrays and those that a contender prefers."""

    before: Callable[..., Operands] = dict  # (**operands) -> the function's keyword arguments
    after: Callable[[Any, Operands], Any] = lambda output, arguments: output


@dataclass(frozen=True)
class Compilation(_Trait):
    """What a JAX contender is lowered within, and XLA's options for it."""

    context: Callable[[], AbstractContextManager] = contextlib.nullcontext
    options: dict[str, Any] | None = None


def pairs(operands: Operands) -> list[tuple[Array, Array]]:
    """The operands `x0`, `w0`, `x1`, `w1` and so on."""
    return [(operands[f"x{i}"], operands[f"w{i}"]) for i in range(len(operands) // 2)]
