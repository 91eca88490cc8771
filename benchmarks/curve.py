"""Draws a comparison whose shapes differ only in m: each side's time against m, and their ratio below."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.chart import AHEAD, BEHIND, save
from benchmarks.contenders import OURS
from benchmarks.ratios import Table


def draw(table: Table, path: Path) -> None:
    rows = {int(row.result["model"].split("x")[0]): row for row in table.rows}
    ms = sorted(rows)
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    times, ratios = figure.subplots(2, sharex=True, height_ratios=[2, 1])

    peers = " or ".join(table.comparison.peers)
    times.plot(ms, [min(rows[m].peers.values()) for m in ms], "s--", color=BEHIND, label=peers)
    times.plot(ms, [rows[m].ours for m in ms], "o-", color=AHEAD, label=OURS.name, markersize=4)
    times.set(xscale="log", yscale="log", ylabel="Kernel time, µs")
    times.set_title(f"{table.comparison.title}, on {table.run['device']}", loc="left", fontsize=9)
    times.legend(frameon=False)

    ratios.plot(ms, [rows[m].ratio for m in ms], "o-", color=AHEAD, markersize=4)
    ratios.axhline(1, color="black", linewidth=0.8)
    ratios.set(xlabel="m", ylabel="Theirs over ours")
    ratios.set_xticks(ms, list(map(str, ms)))
    ratios.minorticks_off()
    for axes in (times, ratios):
        axes.spines[["top", "right"]].set_visible(False)
    save(figure, path)
