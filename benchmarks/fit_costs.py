"""Fits the wgmma streamer's cost model to timed plans, and prints the tables for `plans/wgmma_streamer.py`.

`python -m benchmarks.variants --save` adds plans to the same file.
"""

import csv
import functools
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from jax_cutlass._cuda.plans import variants
from jax_cutlass._cuda.plans.gpu import H100
from jax_cutlass._cuda.plans.sizes import Sizes
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._cuda.plans.variants import WgmmaVariant
from jax_cutlass._cuda.plans.wgmma_streamer import COMMON, COSTS, CommonCosts, Costs, estimate
from jax_cutlass._formats.recipes import RECIPES

TIMED_PLANS = Path(__file__).with_name("timed_plans.csv")

Times = Mapping[StreamerPlan[WgmmaVariant], float]


def save(card: str, sizes: Sizes, times: Times) -> None:
    case = card, sizes.w.call_name, sizes.m, sizes.k, sizes.n, sizes.groups
    with TIMED_PLANS.open("a", newline="") as file:
        rows = ((*case, *p.variant[:4], p.split, p.stream_blocks, round(time, 1)) for p, time in times.items())
        csv.writer(file, lineterminator="\n").writerows(rows)


def timed_cases() -> list[tuple[Sizes, Times]]:
    by_tile = {tuple(map(str, variant[:4])): variant for variant in variants.WGMMA}
    cases: dict[tuple[str, str, Sizes], dict[StreamerPlan[WgmmaVariant], float]] = defaultdict(dict)
    with TIMED_PLANS.open(newline="") as file:
        for card, format, m, k, n, groups, *tile, split, stream_blocks, time in list(csv.reader(file))[1:]:
            variant = by_tile[tuple(tile)]
            sizes = Sizes(int(m), int(k), int(n), int(groups), int(groups) if groups != "1" else None)
            plan = StreamerPlan(variant, int(split), int(stream_blocks))
            cases[card, format, sizes.under(RECIPES[variant.recipe])][plan] = float(time)
    return [(sizes, times) for (_, _, sizes), times in cases.items()]


def fit(cases: list[tuple[Sizes, Times]]) -> tuple[dict[tuple, Costs], CommonCosts]:
    """From today's tables on. What counts is the ratios within a case, and most those of its fastest plans."""
    start = np.array([*(cost for costs in COSTS.values() for cost in costs), *COMMON])
    estimated = functools.lru_cache(2**18)(estimate)

    def tables(changes: np.ndarray) -> tuple[dict[tuple, Costs], CommonCosts]:
        own, common = np.split(start * np.exp(changes), [-len(COMMON)])
        rows = own.reshape(len(COSTS), -1).tolist()
        return dict(zip(COSTS, map(Costs._make, rows), strict=True)), CommonCosts._make(common.tolist())

    def misses(changes: np.ndarray) -> np.ndarray:
        costs, common = tables(changes)
        found = [0.02 * changes]  # So that a cost which no plan shows stays as it is
        for sizes, times in cases:
            timed = np.array([*times.values()])
            errors = np.log([estimated(plan, sizes, H100, costs[plan.variant[:4]], common) for plan in times] / timed)
            weights = (timed.min() / timed) ** 2
            offset = np.average(errors, weights=weights)
            found.append(np.append(weights * (errors - offset), 0.3 * offset))
        return np.concatenate(found)

    return tables(least_squares(misses, np.zeros_like(start), max_nfev=25, loss="soft_l1", f_scale=0.05).x)


def losses(cases: list[tuple[Sizes, Times]], costs: Mapping[tuple, Costs], common: CommonCosts) -> list[float]:
    """For each case, the time of the plan that these tables choose over that of its fastest."""

    def loss(sizes: Sizes, times: Times) -> float:
        chosen = min(times, key=lambda plan: estimate(plan, sizes, H100, costs[plan.variant[:4]], common))
        return times[chosen] / min(times.values())

    return [loss(*case) for case in cases]


def main() -> None:
    cases = timed_cases()
    costs, common = fit(cases)
    for tile, row in costs.items():
        print(f"    {tile}: Costs({', '.join(f'{cost:.3g}' for cost in row)}),")
    print(f"COMMON = CommonCosts({', '.join(f'{name}={cost:.3g}' for name, cost in common._asdict().items())})")
    lost = losses(cases, costs, common)
    print(f"# Chosen over best in {len(cases)} cases: {statistics.geometric_mean(lost):.3f}, at worst {max(lost):.2f}")


if __name__ == "__main__":
    main()
