"""What a suite is made of. Nothing here, or in a suite, imports JAX or PyTorch: only the workers pay for that."""

import contextlib
import importlib
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from benchmarks import timing

Array = Any  # JAX's or PyTorch's
Operands = dict[str, Array]

COLD_BYTES = 400_000_000  # eight times an H100's L2
MAX_COPIES = 32
# The host takes hundreds of microseconds to start a short program, and XLA makes no CUDA graph of under five calls.
PROGRAM_SECONDS, MOST_LAYERS = 0.003, 12
BITS = {"bf16": 16, "fp8": 8, "int4-32": 4.5, "int4-128": 4.125, "mxfp4": 4.25}  # for a weight, scales included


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
class Experts:
    """The weights of a layer that is served. A worker makes them once, for all the cases that share them.

    Expert `e` holds sample `e % SAMPLES`, in memory of its own. So only the samples are quantized, or kept in floats.
    """

    SAMPLES = 7  # Prime, so that an index that is off by a power of two finds other values.

    count: int
    hidden: int
    intermediate: int
    format: str  # one of BITS
    row_counts: tuple[int, ...] = ()  # those that the layer will meet, for a contender that compiles ahead
    activations: str = "bf16"  # "fp8" has 4-bit experts round their inputs, with a scale for each token

    @property
    def samples(self) -> dict[str, Normal]:
        return {
            "w_in": Normal((self.SAMPLES, self.hidden, 2 * self.intermediate), self.hidden**-0.5),
            "w_out": Normal((self.SAMPLES, self.intermediate, self.hidden), self.intermediate**-0.5),
        }

    @property
    def sample_of_each(self) -> np.ndarray:
        return np.arange(self.count) % self.SAMPLES

    def bytes_read(self, ids: np.ndarray) -> int:
        return int(len(np.unique(ids[ids >= 0])) * 3 * self.hidden * self.intermediate * BITS[self.format] / 8)

    def moved(self, ids: np.ndarray, turn: int) -> np.ndarray:
        """The same routing, to the experts that have rested longest after `turn` such calls."""
        busy = np.unique(ids[ids >= 0])
        places = (np.searchsorted(busy, ids) + turn * len(busy)) % self.count
        return np.where(ids >= 0, np.random.default_rng(0).permutation(self.count)[places], ids).astype(ids.dtype)


@dataclass(frozen=True)
class Contender:
    name: str
    framework: Literal["jax", "torch"]
    module: str  # in benchmarks.contenders, with a function for each `Case.op` that it enters
    package: str  # the contender is skipped where this cannot be imported
    folder: str | None = None  # within --peers, and first on its worker's path: some cannot share an environment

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
    bytes: int = 0  # given where memory may be the limit
    tolerance: float = 0.01
    clock: Literal["kernels", "wall"] = "kernels"  # the one that ratios use; both are recorded
    cold: bool = False  # cycle through copies of the operands, so that none is read from L2
    compression: float = 1  # how many times smaller the contenders' own forms of the operands are
    updates: str | None = None  # the operand that the output overwrites
    cotangent: Normal | None = None  # if given, the output is (y, {random operand: its gradient})
    batch: str | None = None  # cases that share a worker; by default those of one model
    experts: Experts | None = None  # passed as `experts`, in the form that the contender's `Holding` gives them
    options: Mapping[str, Any] = field(default_factory=dict)  # static arguments of `op`
    steps: int = 1  # how many times `op` does the work that is reported
    burst: float = timing.BURST_SECONDS

    @property
    def copies(self) -> int:
        if self.experts:
            read, everything = map(
                self.experts.bytes_read, (self.operands["expert_ids"], np.arange(self.experts.count))
            )
            to_stay_cold = min(MAX_COPIES, math.ceil(min(COLD_BYTES, everything) / read))
            seconds = read / 3e12 + self.flops / 6e14  # Roughly, on Hopper
            return max(2, to_stay_cold, min(MOST_LAYERS, math.ceil(PROGRAM_SECONDS / seconds)))
        if not self.cold:
            return 1
        nbytes = sum(operand.nbytes for operand in self.operands.values())
        return min(MAX_COPIES, math.ceil(COLD_BYTES * self.compression / nbytes))

    def inputs(self, copy: int = 0) -> dict[str, Normal | np.ndarray]:
        """The operands, and the cotangent as `dy`."""
        inputs = {**self.operands, **({"dy": self.cotangent} if self.cotangent else {})}
        return inputs | ({"expert_ids": self.experts.moved(inputs["expert_ids"], copy)} if self.experts else {})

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
    headline: str | None = None  # if given, the summary shows these cases under this name; see `ratios.headlines`
    peers_only: bool = False  # The headline is against `peers` alone, and not against every library that ran.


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
class Holding(_Trait):
    """Converts a case's `Experts`: (experts, w_in, w_out) -> the contender's form, and the values that it stands for.

    The check reads those values, so it need not allow for a format's rounding of the weights.
    """

    convert: Callable[..., tuple[Any, Operands]] | None = None


@dataclass(frozen=True)
class Compilation(_Trait):
    """What a contender is lowered, or first called, within; and XLA's options for it."""

    context: Callable[[], AbstractContextManager] = contextlib.nullcontext
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Tuning(_Trait):
    """The keyword arguments to try on a case, such as tile shapes. The fastest that gives a right result is timed."""

    candidates: Callable[[Case], list[dict[str, Any]]] | None = None


def pairs(operands: Operands) -> list[tuple[Array, Array]]:
    """The operands `x0`, `w0`, `x1`, `w1` and so on."""
    return [(operands[f"x{i}"], operands[f"w{i}"]) for i in range(len(operands) // 2)]
