"""Writes the results of runs into the README and the docs, as tables and a chart.

It fills in what lies between `<!-- results: KIND SUITE... -->` and `<!-- /results -->`. KIND is `summary`, `tables`,
`wall` (tables in which other libraries appear only as in the headlines), `chart` (bars), `curve` (time against m),
`overview` (the summary, as bars), `times` (ours alone, in one SUITE) or `map` (the roofline's). Without a SUITE,
`summary` and `overview` show the headlines, and the others everything. A page has at most one picture of each kind.
"""

import argparse
import itertools
import json
import re
from collections import defaultdict
from pathlib import Path

from benchmarks import ratios, roofline
from benchmarks.contenders import OURS
from benchmarks.ratios import Record, Row, Table

ROOT = Path(__file__).resolve().parent.parent
OVERVIEW = "docs/overview.svg"
SECTION = re.compile(
    r"(<!-- results: (summary|tables|wall|chart|curve|overview|times|map)((?: \S+)*) -->\n).*?(<!-- /results -->)",
    re.DOTALL,
)


def _markdown(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    alignment = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))


def _provenance(runs: list[Record]) -> str:
    """A sentence for each card and day, whose runs may each have had other peers installed."""
    packages = defaultdict(list)
    for run in runs:
        packages[ratios.occasion(run)] += [f"{package} {version}" for package, version in run["versions"].items()]
    return " ".join(f"Measured on {when}, with {', '.join(dict.fromkeys(what))}." for when, what in packages.items())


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


def _summary(tables: list[Table]) -> str:
    def cells(table: Table) -> list[str]:
        cases = f"{len(table.rows)}" + (f" ({len(table.failures)} failed)" if table.failures else "")
        return [table.comparison.title, cases, f"{table.mean:.2f}", f"{table.lowest:.2f}", table.run["device"]]

    header = ["Their cost over ours", "Cases", "Geometric mean", "Lowest", "Card"]
    return _markdown(header, [*map(cells, tables)], text_columns=1)


def _sourced(parts: list[tuple[str, Record]]) -> str:
    """Says where the parts were measured, under each stretch of them that comes from one card and day."""
    paragraphs: list[str] = []
    for _, stretch in itertools.groupby(parts, key=lambda part: ratios.occasion(part[1])):
        texts, runs = zip(*stretch, strict=True)
        paragraphs += [*texts, _provenance(list(runs))]
    return "\n\n".join(paragraphs)


def _times(runs: list[Record], suite: str) -> str | None:
    def results(run: Record) -> list[ratios.Result]:
        return [r for r in run["results"] if r["suite"] == suite and r["contender"] == OURS.name]

    def cells(r: ratios.Result) -> list[str]:
        figures = [f"{r['wall_us']:.1f}", ratios.rate(r, r["wall_us"])] if "wall_us" in r else ["not timed", ""]
        return [r["model"], r["variant"], *figures]

    run = ratios.newest(runs, lambda run: [result for result in results(run) if "wall_us" in result])
    return run and _sourced([(_markdown(["Shape", "Case", "Wall, µs", "Rate"], [*map(cells, results(run))], 2), run)])


def _map(runs: list[Record], picture: Path) -> str | None:
    if not (run := ratios.newest(runs, roofline.cells)):
        return None
    from benchmarks import chart  # Only the pictures need Matplotlib.

    cells = roofline.cells(run)
    chart.draw_map(cells, run["device"], picture)
    findings = "\n".join(f"- {finding}" for finding in roofline.findings(cells))
    return _sourced([(f"![The layer's time against the roofline]({picture.name})\n\n{findings}", run)])


def _comparisons(kind: str, suites: list[str], tables: list[Table], page: Path) -> str | None:
    shown = [table for table in tables if not suites or table.comparison.suite in suites]
    if kind in ("summary", "overview") and not suites:
        shown = list(ratios.headlines(shown))
    if kind == "wall":
        shown = [*ratios.headlines(shown), *(table for table in shown if OURS.name in table.comparison.peers)]
    if not shown:
        return None
    provenance = _provenance([table.run for table in shown])
    if kind == "summary":
        return f"{_summary(shown)}\n\n{provenance}"
    if kind in ("tables", "wall"):
        return _sourced([(_details(table), table.run) for table in shown])
    from benchmarks import chart, curve

    if kind == "overview":
        chart.draw_overview(shown, page.parent / OVERVIEW)
        return f"![Each comparison's mean and worst ratio, as bars]({OVERVIEW})\n\n{provenance}"
    if kind == "curve":
        curve.draw(shown[0], page.with_name(f"{page.stem}-curve.svg"))
        return f"![Time against m, and the ratio]({page.stem}-curve.svg)"
    chart.draw(shown, page.with_suffix(".svg"))
    return f"![The ratios of the tables below, as bars]({page.stem}.svg)"


def fill_in(page: Path, runs: list[Record]) -> str:
    """Returns the page's new text, and draws the pictures that it links to. A section that no run covers is kept."""
    tables = list(ratios.tables(runs))

    def section(match: re.Match[str]) -> str:
        opening, kind, suites, closing = match.groups()
        if kind == "map":
            body = _map(runs, page.with_name(f"{page.stem}-map.svg"))
        elif kind == "times":
            body = _times(runs, suites.strip())
        else:
            body = _comparisons(kind, suites.split(), tables, page)
        return f"{opening}{body}\n{closing}" if body else match.group()

    return SECTION.sub(section, page.read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="default: benchmarks/results/*.json")
    parser.add_argument("--print", action="store_true", help="print the tables, and write nothing")
    args = parser.parse_args()
    paths = args.runs or sorted(ROOT.glob("benchmarks/results/*.json"))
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
        for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
            text = fill_in(page, runs)
            if text != page.read_text(encoding="utf-8"):
                page.write_text(text, encoding="utf-8")
                print(f"Wrote {page.relative_to(ROOT)}")
    print(*(table.verdict() for table in tables), sep="\n")


if __name__ == "__main__":
    main()
