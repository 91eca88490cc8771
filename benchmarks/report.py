"""Writes the results of runs into the README, docs/performance.md and the pages beside the results.

It fills in what lies between `<!-- results: KIND NAME; NAME... -->` and `<!-- /results -->`:

    gains HEADLINE...   a sentence for each
    chart HEADLINE...   a bar for each
    summary [SUITE...]  a row for each comparison of those suites, or else for each headline
    tables SUITE...     every case of each comparison
    times SUITE         our times alone
    map                 the roofline suite's picture
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks import ratios, roofline
from benchmarks.contenders import OURS
from benchmarks.ratios import Record, Row, Table

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md", *sorted(RESULTS.glob("*.md"))]
CHART, MAP = "docs/overview.svg", "roofline.svg"  # Each path is relative to the page that shows it.
SECTION = re.compile(
    r"(<!-- results: (gains|chart|summary|tables|times|map)([^>]*) -->\n).*?(<!-- /results -->)", re.DOTALL
)


def _markdown(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    alignment = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))


def _provenance(runs: list[Record]) -> str:
    devices = dict.fromkeys(run["device"] for run in runs)
    packages = dict.fromkeys(f"{package} {version}" for run in runs for package, version in run["versions"].items())
    return f"Measured on {' and '.join(devices)}, with {', '.join(packages)}."


def _command(suite: str) -> str:
    return f"From `python -m benchmarks --suite '^{suite}$'`."


def _details(table: Table) -> str:
    timed = table.comparison.quantity == "time"
    by_kernels = timed and any(row.result["clock"] == "kernels" for row in table.rows)
    unit, scale = ("µs", 1) if timed else ("MB", 1e-6)
    peers = [peer for peer in table.comparison.peers if any(peer in row.peers for row in table.rows)]
    header = ["Shape", "Case", f"Ours, {unit}", *["Wall, µs"] * by_kernels, *["Rate"] * timed]
    header += [f"{'Baseline' if peer == OURS.name else peer}, {unit}" for peer in peers] + ["Ratio"]
    sustained = any(row.sustained for row in table.rows)
    header += ["At the power limit"] * sustained

    def cells(row: Row) -> list[str]:
        ours = [f"{row.ours * scale:.1f}", *[f"{row.result['wall_us']:.1f}"] * by_kernels]
        ours += [ratios.rate(row.result, row.ours)] * timed
        theirs = [f"{row.peers[peer] * scale:.1f}" if peer in row.peers else "" for peer in peers]
        both = [f"{row.ratio:.2f}", *[f"{row.sustained:.2f}" if row.sustained else ""] * sustained]
        return [row.result["model"], row.result["variant"], *ours, *theirs, *both]

    parts = [f"### {table.comparison.title}", _markdown(header, [cells(row) for row in table.rows], text_columns=2)]
    if len(table.rows) > 1:
        parts.append(f"Geometric mean {table.mean:.2f}, lowest {table.lowest:.2f}{table.at_the_power_limit}.")
    parts += [f"Not timed: {r['contender']}, {r['model']}, {r['variant']}: {r['failure']}" for r in table.failures]
    return "\n\n".join(parts)


def _summary(tables: list[Table], titles: list[str]) -> str:
    def cells(table: Table, title: str) -> list[str]:
        cases = f"{len(table.rows)}" + (f" ({len(table.failures)} failed)" if table.failures else "")
        return [title, f"`{table.comparison.suite}`", cases, f"{table.mean:.2f}", f"{table.lowest:.2f}"]

    header = ["Comparison", "Suite", "Cases", "Geometric mean", "Lowest"]
    return _markdown(header, [*map(cells, tables, titles)], text_columns=2)


def _times(runs: list[Record], suite: str) -> str | None:
    def results(run: Record) -> list[ratios.Result]:
        return [r for r in run["results"] if r["suite"] == suite and r["contender"] == OURS.name]

    def cells(r: ratios.Result) -> list[str]:
        figures = [f"{r['wall_us']:.1f}", ratios.rate(r, r["wall_us"])] if "wall_us" in r else ["not timed", ""]
        return [r["model"], r["variant"], *figures]

    run = ratios.newest(runs, lambda run: [result for result in results(run) if "wall_us" in result])
    if not run:
        return None
    table = _markdown(["Shape", "Case", "Wall, µs", "Rate"], [*map(cells, results(run))], text_columns=2)
    return f"{table}\n\n{_command(suite)} {_provenance([run])}"


def _map(runs: list[Record], picture: Path) -> str | None:
    if not (run := ratios.newest(runs, roofline.cells)):
        return None
    from benchmarks import chart  # Only the pictures need Matplotlib.

    cells = roofline.cells(run)
    chart.draw_map(cells, run["device"], picture)
    findings = "\n".join(f"- {finding}" for finding in roofline.findings(cells))
    image = f"![The layer's time against the roofline]({picture.name})"
    return f"{image}\n\n{findings}\n\n{_command('roofline')} {_provenance([run])}"


def _headlines(kind: str, names: list[str], tables: list[Table], page: Path) -> str | None:
    shown = [table for table in ratios.headlines(tables) if not names or table.comparison.headline in names]
    if not shown:
        return None
    if kind == "gains":
        return "\n".join(f"- {t.comparison.headline}: **{t.mean:.2f} times as fast** as {t.rivals}." for t in shown)
    if kind == "summary":
        titles = [f"{table.comparison.headline}, against {table.rivals}" for table in shown]
        return f"{_summary(shown, titles)}\n\n{_provenance([table.run for table in shown])}"
    from benchmarks import chart

    chart.draw_headlines(shown, page.parent / CHART)
    return f"![Each comparison's mean and worst ratio, as bars]({CHART})"


def _comparisons(kind: str, suites: list[str], tables: list[Table]) -> str | None:
    shown = [table for table in tables if table.comparison.suite in suites]
    if not shown:
        return None
    if kind == "summary":
        return _summary(shown, [table.comparison.title for table in shown])
    commands = dict.fromkeys(_command(table.comparison.suite) for table in shown)
    return "\n\n".join([*map(_details, shown), " ".join([*commands, _provenance([table.run for table in shown])])])


def fill_in(page: Path, runs: list[Record]) -> str:
    """Returns the page's new text, and draws the pictures that it links to. A section that no run covers is kept."""
    tables = list(ratios.tables(runs))

    def section(match: re.Match[str]) -> str:
        opening, kind, listed, closing = match.groups()
        names = [name.strip() for name in listed.split(";") if name.strip()]
        if kind == "map":
            body = _map(runs, page.with_name(MAP))
        elif kind == "times":
            body = _times(runs, *names)
        elif kind in ("gains", "chart") or not names:
            body = _headlines(kind, names, tables, page)
        else:
            body = _comparisons(kind, names, tables)
        return f"{opening}{body}\n{closing}" if body else match.group()

    return SECTION.sub(section, page.read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="default: benchmarks/results/*.json")
    parser.add_argument("--print", action="store_true", help="print the tables, and write nothing")
    args = parser.parse_args()
    paths = args.runs or sorted(RESULTS.glob("*.json"))
    try:
        runs = [json.loads(path.read_text()) for path in paths]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read a run: {error}")
    tables = list(ratios.tables(runs))
    if not any("wall_us" in result for run in runs for result in run["results"]):
        parser.error("nothing was timed; name the JSON of a run of python -m benchmarks")

    if args.print:
        print(*map(_details, tables), _provenance(runs), sep="\n\n", end="\n\n")
    elif any(run["tiny"] for run in runs):
        parser.error("a --tiny run says nothing about speed, and stays out of the docs; --print shows it")
    else:
        for page in PAGES:
            text = fill_in(page, runs)
            if text != page.read_text(encoding="utf-8"):
                page.write_text(text, encoding="utf-8")
                print(f"Wrote {page.relative_to(ROOT)}")
    print(*(table.verdict() for table in tables), sep="\n")


if __name__ == "__main__":
    main()
