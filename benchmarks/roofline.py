"""Sets the roofline suite's times against the least that the card, as measured in the same run, could take."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.ratios import Record
from benchmarks.suites.roofline import ARITHMETIC, BANDWIDTH, LIMITS


@dataclass(frozen=True)
class Cell:
    model: str
    format: str
    routing: str
    tokens: int
    us: float
    least_us: float

    @property
    def share(self) -> float:
        return self.least_us / self.us

    def __str__(self) -> str:
        return f"{self.model}, {self.format}, {self.routing}, t={self.tokens}"


def cells(run: Record) -> list[Cell]:
    """Empty, if the run lacks one of the two limits."""
    results = [result for result in run["results"] if result["suite"] == "roofline" and "wall_us" in result]
    limits = {result["variant"]: result for result in results if result["model"] == LIMITS}
    if limits.keys() != {BANDWIDTH, ARITHMETIC}:
        return []
    us_per_byte = limits[BANDWIDTH]["wall_us"] / limits[BANDWIDTH]["bytes"]
    us_per_flop = limits[ARITHMETIC]["wall_us"] / limits[ARITHMETIC]["flops"]

    found = []
    for result in (result for result in results if result["model"] != LIMITS):
        (model, tokens), (format, routing) = result["model"].split(" t="), result["variant"].split(", ")
        arithmetic = result["flops"] * us_per_flop / (2 if format == "fp8" else 1)  # 4-bit weights are widened.
        least = max(result["bytes"] * us_per_byte, arithmetic)
        found.append(Cell(model, format, routing, int(tokens), result["wall_us"], least))
    return found


def findings(cells: list[Cell]) -> Iterator[str]:
    """The worst places on the map: where more tokens take less time, and where a smaller format does not pay."""
    alike = [(a, b) for a, b in itertools.permutations(cells, 2) if (a.model, a.routing) == (b.model, b.routing)]
    steps = [(more.us / fewer.us, more, fewer) for more, fewer in alike if more.format == fewer.format]
    if steps := [step for step in steps if step[1].tokens > step[2].tokens]:
        ratio, more, fewer = min(steps, key=lambda step: step[0])
        yield f"More tokens take at least {ratio:.2f} of the time of fewer ({more} against t={fewer.tokens})."
    speeds = [(wide.us / cell.us, cell) for cell, wide in alike if wide.format == "bf16" and wide.tokens == cell.tokens]
    for format in dict.fromkeys(cell.format for _, cell in speeds):
        ratio, cell = min((speed for speed in speeds if speed[1].format == format), key=lambda speed: speed[0])
        yield f"In {format} the layer is at least {ratio:.2f} times as fast as in bf16 ({cell})."
