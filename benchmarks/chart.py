"""Draws the ratios against other libraries as bars, and the layer's times as a map."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.ratios import Table
from benchmarks.roofline import Cell

AHEAD, BEHIND = "#2b6cb0", "#c05621"


def draw_headlines(tables: list[Table], path: Path) -> None:
    """A bar for each comparison's geometric mean, with a mark at its worst case."""
    means, places = [table.mean for table in tables], range(len(tables))
    figure = Figure(figsize=(9, 0.5 * len(tables) + 0.9), layout="constrained")
    axes = figure.subplots()
    axes.barh(places, means, height=0.7, color=[AHEAD if mean >= 1 else BEHIND for mean in means])
    axes.plot([table.lowest for table in tables], places, "k|", markersize=14, markeredgewidth=2)
    for place, table in zip(places, tables, strict=True):
        axes.text(0.02, place, f"{table.mean:.2f}", color="white", weight="bold", va="center")
    axes.set_yticks(places, [f"{table.comparison.headline}\nagainst {table.rivals}" for table in tables], fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    devices = " and ".join(dict.fromkeys(table.run["device"] for table in tables))
    caption = f"Their time over ours, on {devices}. Bars are geometric means, and marks the worst cases."
    figure.supxlabel(caption, fontsize=9)
    _save(figure, path)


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
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ratios"}):
        figure.savefig(path, metadata={"Date": None})
