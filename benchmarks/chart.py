"""Draws the ratios against other libraries as bars, and the layer's times as a map."""

import textwrap
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import OURS
from benchmarks.ratios import Table, occasion
from benchmarks.roofline import Cell

AHEAD, BEHIND = "#2b6cb0", "#c05621"
LONGEST = 3  # A longer bar is cut, or it would dwarf the differences near 1.
TITLE_BARS = 2.5  # the height of a panel's title and axis, in bars


def draw(tables: list[Table], path: Path) -> None:
    """A panel for each comparison, and a bar for each case."""
    shown = [table for table in tables if OURS.name not in table.comparison.peers] or tables
    heights = [len(table.rows) for table in shown]
    figure = Figure(figsize=(8, 0.22 * (sum(heights) + TITLE_BARS * len(shown)) + 0.4), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0]
    for axes, table in zip(panels, shown, strict=True):
        values = [row.ratio for row in table.rows]
        several = len({row.result["variant"] for row in table.rows}) > 1
        labels = [row.result["model"] + (f", {row.result['variant']}" if several else "") for row in table.rows]
        _bars(axes, labels, values)
        axes.set_title(textwrap.fill(table.comparison.title, 80), loc="left", fontsize=9)
    panels[-1].set_xlabel(_caption(shown), fontsize=9)
    save(figure, path)


def draw_overview(tables: list[Table], path: Path) -> None:
    """A bar for each comparison's geometric mean, with a mark at its worst case."""
    figure = Figure(figsize=(10, 0.24 * len(tables) + 0.9), layout="constrained")
    axes = figure.subplots()
    _bars(axes, [table.comparison.title for table in tables], [table.mean for table in tables])
    axes.plot([table.lowest for table in tables], range(len(tables)), "k|", markersize=9)
    if len(set(occasions := [occasion(table.run) for table in tables])) > 1:
        for y, text in enumerate(occasions):
            axes.text(
                axes.get_xlim()[1], y, text.removeprefix("NVIDIA "), ha="right", va="center", fontsize=6, alpha=0.6
            )
    figure.supxlabel(
        f"{_caption(tables)}.\nBy the wall clock. Bars are geometric means, and marks the worst cases.", fontsize=9
    )
    save(figure, path)


def draw_map(cells: list[Cell], device: str, path: Path) -> None:
    """A panel for each model, a row for each format and routing, and a column for each batch size."""
    models, rows, columns = (
        list(dict.fromkeys(values))
        for values in zip(*((c.model, f"{c.format}, {c.routing}", c.tokens) for c in cells), strict=True)
    )
    columns.sort()
    figure = Figure(figsize=(2 + 4 * len(models), 0.3 * len(rows) + 1.2), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, model in zip(panels, models, strict=True):
        shares = np.full((len(rows), len(columns)), np.nan)
        for cell in (cell for cell in cells if cell.model == model):
            y, x = rows.index(f"{cell.format}, {cell.routing}"), columns.index(cell.tokens)
            shares[y, x] = 100 * cell.share
            ink = "white" if cell.share > 0.6 else "black"
            axes.text(x, y, f"{cell.us:.0f}", color=ink, ha="center", va="center", fontsize=8)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none")
        axes.set_xticks(range(len(columns)), list(map(str, columns)), fontsize=8)
        axes.set_yticks(range(len(rows)), rows, fontsize=8)
        axes.set_title(model, loc="left", fontsize=9)
    figure.colorbar(image, ax=panels, label="Speed, % of the roofline's")
    figure.supxlabel(f"Tokens. The figures are microseconds by the wall clock, on {device}.", fontsize=9)
    save(figure, path)


def _bars(axes: Axes, labels: list[str], values: list[float]) -> None:
    lengths = [min(value, LONGEST) for value in values]
    bars = axes.barh(labels, lengths, color=[AHEAD if value >= 1 else BEHIND for value in values])
    axes.bar_label(bars, [f"{value:.2f}" for value in values], label_type="center", color="white", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, max(2, *lengths)), ylim=(len(values) - 0.5, -0.5))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def _caption(tables: list[Table]) -> str:
    devices = " and ".join(dict.fromkeys(table.run["device"] for table in tables))
    return f"Their cost over ours on {devices}; beyond 1, jax_cutlass is ahead"


def save(figure: Figure, path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ratios"}):
        figure.savefig(path, metadata={"Date": None})
