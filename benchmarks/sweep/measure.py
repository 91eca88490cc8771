"""Times the sweep's cases, and lists the worst."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from benchmarks import timing
from benchmarks.sweep.cases import Case
from benchmarks.sweep.operands import Operand

BYTES_PER_US, FLOPS_PER_US = 3.0e6, 7.5e8
"""An H100 copies, and multiplies in bfloat16, at about these rates."""

SHORT_US, LEAST_SHARE, LEAST_RATIO = 50, 0.25, 0.9
"""No case longer than the first should be under the second of its roofline, and none under the third of plain JAX."""

_PROGRAM_US, _MAX_CALLS = 100, 4
_BURST_SECONDS = 0.003


def least_us(case: Case) -> float:
    """Returns the roofline: the time to read the arguments and write the results once, or to multiply."""
    moved = sum(operand.nbytes * operand.share_read for operand in case.operands())
    return max(moved / BYTES_PER_US, case.flops / FLOPS_PER_US)


def count_calls(case: Case) -> int:
    """A program holds several short calls, each on arguments of its own, so that neither the host nor L2 counts."""
    return min(math.ceil(_PROGRAM_US / least_us(case)), _MAX_CALLS)


def arguments(case: Case, form: Callable[[Operand], Any]) -> list[Any]:
    one = jax.tree.map(lambda each: form(each) if type(each) is Operand else each, (case.x, case.w, case.rest))
    return [one] * count_calls(case)


def lowered(case: Case) -> list[Any]:
    """Returns our program, and plain JAX's if there is one."""
    shapes, tree = jax.tree.flatten(arguments(case, Operand.abstract))  # The host would flatten them in every call.

    def in_turn(function: Any, leaves: list[jax.Array]) -> list[Any]:
        results: list[Any] = []
        for call in tree.unflatten(leaves):  # XLA would run independent calls side by side, or merge them.
            call, results[-1:] = jax.lax.optimization_barrier((call, results[-1:]))
            results.append(function(*call))
        return results

    return [jax.jit(in_turn, static_argnums=0).lower(f, shapes) for f in (case.ours, case.plain) if f]


class Stream:
    """A compiled program with its argument, for `timing`."""

    def __init__(self, program: Any, arrays: Any) -> None:
        self.program, self.arrays, self.result = program, arrays, None

    def enqueue(self) -> None:
        self.result = None  # The next result then has the same address, so XLA need not update its CUDA graph.
        self.result = self.program(self.arrays)

    def wait(self) -> None:
        jax.block_until_ready(self.result)


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    least_us: float
    us: float
    plain_us: float | None = None

    @property
    def share(self) -> float:
        return self.least_us / self.us

    @property
    def ratio(self) -> float:
        return math.inf if self.plain_us is None else self.plain_us / self.us

    def __str__(self) -> str:
        ratio = "" if self.plain_us is None else f"{self.ratio:.2f}"
        return f"{self.us:8.1f} {self.share:8.2f} {ratio:>9}  {self.name}"


HEADING = "      us roofline plain JAX"


def on_device(case: Case) -> list[jax.Array]:
    return jax.device_put(jax.tree.leaves(arguments(case, Operand.on_host)))


def measure(name: str, case: Case, programs: list[Any], arrays: list[Any]) -> Result:
    def microseconds(program: Any) -> float:
        stream: Any = Stream(program, arrays)
        repeats = timing.repeats_per_burst(stream, _BURST_SECONDS)
        return timing.wall_time(stream, repeats, 5, _BURST_SECONDS) / count_calls(case) / case.layers

    return Result(name, least_us(case) / case.layers, *map(microseconds, programs))


def worst(results: list[Result]) -> Iterator[str]:
    yield f"Over {SHORT_US} us, and under {LEAST_SHARE} of the roofline:"
    slow = [each for each in results if each.us > SHORT_US and each.share < LEAST_SHARE]
    yield from map(str, sorted(slow, key=lambda each: each.share))
    yield f"Under {LEAST_RATIO} of plain JAX:"
    yield from map(str, sorted((each for each in results if each.ratio < LEAST_RATIO), key=lambda each: each.ratio))
