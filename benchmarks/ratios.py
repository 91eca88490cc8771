"""Turns the results of runs into ratios. Both sides of a ratio always come from one run."""

import statistics
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import suites
from benchmarks.case import Comparison
from benchmarks.contenders import OURS

Record = dict[str, Any]  # a run's JSON
Result = dict[str, Any]  # one of its results

LAYER_SUITES = "moe", "inference", "w4a8"


@dataclass(frozen=True)
class Row:
    result: Result  # ours
    ours: float
    peers: dict[str, float]
    sustained: float | None = None  # the ratio with the card held at its power limit

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours


@dataclass(frozen=True)
class Table:
    comparison: Comparison
    run: Record
    rows: list[Row]
    failures: list[Result]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(row.ratio for row in self.rows)

    @property
    def lowest(self) -> float:
        return min(row.ratio for row in self.rows)

    @property
    def rivals(self) -> str:
        """Names the libraries that were the fastest peer in some case."""
        fastest = {min(row.peers, key=row.peers.get).partition(" (")[0] for row in self.rows}
        *others, last = sorted(fastest, key=str.lower)
        return f"the best of {', '.join(others)} and {last}" if others else last

    @property
    def at_the_power_limit(self) -> str:
        """Empty, unless every case was timed there."""
        ratios = [row.sustained for row in self.rows]
        if None in ratios:
            return ""
        return f"; at the power limit, {statistics.geometric_mean(ratios):.2f} and {min(ratios):.2f}"

    def verdict(self) -> str:
        def judged(label: str, value: float, goal: float | None) -> str:
            against_goal = f" ({'meets' if value >= goal else 'MISSES'} {goal})" if goal else ""
            return f"{label} {value:.3f}{against_goal}"

        mean = judged("geometric mean", self.mean, self.comparison.mean_goal)
        lowest = judged("lowest", self.lowest, self.comparison.lowest_goal)
        failed = f", {len(self.failures)} FAILED" if self.failures else ""
        return f"{self.comparison.title}: {len(self.rows)} cases{failed}, {mean}, {lowest}{self.at_the_power_limit}"


def rate(result: Result, us: float) -> str:
    """That of whichever is nearer its limit. An H100 does about 256 operations in the time that it reads a byte."""
    moved, flops = result["bytes"], result["flops"]
    return f"{moved / us / 1e6:.2f} TB/s" if flops <= 256 * moved else f"{flops / us / 1e6:.0f} TFLOP/s"


def _sustained(ours: Result, peers: list[Result]) -> float | None:
    if all("sustained_us" in result for result in (ours, *peers)):
        return min(peer["sustained_us"] for peer in peers) / ours["sustained_us"]
    return None


def _row(comparison: Comparison, ours: Result, peers: list[Result], by_wall: bool) -> Row:
    if comparison.quantity == "saved_bytes":
        return Row(ours, ours["saved_bytes"], {peer["contender"]: peer["saved_bytes"] for peer in peers})
    if by_wall or ours["clock"] == "wall" or any("kernel_us" not in result for result in (ours, *peers)):
        return Row(ours | {"clock": "wall"}, ours["wall_us"], {peer["contender"]: peer["wall_us"] for peer in peers})

    def peer_time(peer: Result) -> float:
        # Overlapping kernels sum to more than the time that they take. A peer gets the benefit of that doubt.
        return peer["kernel_us"] if peer["contender"] == OURS.name else min(peer["kernel_us"], peer["wall_us"])

    return Row(ours, ours["kernel_us"], {peer["contender"]: peer_time(peer) for peer in peers})


def _table(comparison: Comparison, run: Record, by_wall: bool = False) -> Table:
    results = {
        (result["model"], result["variant"], result["contender"]): result
        for result in run["results"]
        if result["suite"] == comparison.suite
    }
    rows, failures = [], []
    for (model, variant, contender), ours in results.items():
        if contender == OURS.name and variant in comparison.variants:
            keys = [(model, comparison.variants[variant], peer) for peer in comparison.peers]
            peers = [results[key] for key in keys if key in results]
            failures += [result for result in (ours, *peers) if "wall_us" not in result]
            timed_peers = [peer for peer in peers if "wall_us" in peer]
            if "wall_us" in ours and timed_peers:
                row = _row(comparison, ours, timed_peers, by_wall)
                costs = {peer: cost * comparison.repeats for peer, cost in row.peers.items()}
                sustained = _sustained(ours, timed_peers) if comparison.quantity == "time" else None
                rows.append(replace(row, peers=costs, sustained=sustained and sustained * comparison.repeats))
    return Table(comparison, run, rows, failures)


def newest(runs: list[Record], cases: Callable[[Record], Sized]) -> Record | None:
    """The latest run with over half as many cases as the fullest. So a failure brings back no older, better figure."""
    counts = [len(cases(run)) for run in runs]
    full = [run for run, count in zip(runs, counts, strict=True) if 2 * count > max(counts)]
    return max(reversed(full), key=lambda run: run["date"], default=None)


def tables(runs: list[Record]) -> Iterator[Table]:
    for comparison in suites.comparisons():
        if run := newest(runs, lambda run, comparison=comparison: _table(comparison, run).rows):
            yield _table(comparison, run)


def headlines(tables: list[Table]) -> list[Table]:
    """What a user would see: the wall clock, against the fastest of all the libraries that ran each case.

    The layers come first, and then the greater ratios.
    """
    found = []
    for table in tables:
        if (comparison := table.comparison).headline:
            others = dict.fromkeys(r["contender"] for r in table.run["results"] if r["contender"] != OURS.name)
            peers = comparison.peers if comparison.peers_only else tuple(others)
            found.append(_table(replace(comparison, peers=peers), table.run, by_wall=True))
    return sorted(found, key=lambda table: (table.comparison.suite not in LAYER_SUITES, -table.mean))
