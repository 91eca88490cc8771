"""Writes the results of runs into the README and the docs, as tables and a chart.

It fills in what lies between `<!-- results: KIND SUITE... -->` and `<!-- /results -->`. KIND is `summary`, `tables`,
`wall` (tables in which other libraries appear only as in the headlines), `chart` (bars), `curve` (time against m) or
`overview` (the summary, as bars). Without a SUITE, `summary` and `overview` show the headlines, and the others
everything. A page has at most one picture of each kind.
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks import ratios
from benchmarks.ratios import Row, Table

ROOT = Path(__file__).resolve().parent.parent
OVERVIEW = "docs/overview.svg"
SECTION = re.compile(
    r"(<!-- results: (summary|tables|wall|chart|curve|overview)((?: \S+)*) -->\n).*?(<!-- /results -->)", re.DOTALL
)


def _markdown(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    alignment = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))


def _provenance(tables: list[Table]) -> str:
    def describe(run: ratios.Record) -> str:
        versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items())
        return f"Measured on {run['device']}, {run['date']}, with {versions}."

    return " ".join(dict.fromkeys(describe(table.run) for table in tables))


def _rate(row: Row) -> str:
    moved, flops = row.result["bytes"], row.result["flops"]
    return f"{moved / row.ours / 1e6:.2f} TB/s" if moved else f"{flops / row.ours / 1e6:.0f} TFLOP/s"


def _details(table: Table) -> str:
    timed = table.comparison.quantity == "time"
    by_kernels = timed and any(row.result["clock"] == "kernels" for row in table.rows)
    unit, scale = ("µs", 1) if timed else ("MB", 1e-6)
    peers = [peer for peer in table.comparison.peers if any(peer in row.peers for row in table.rows)]
    header = ["Shape", "Case", f"Ours, {unit}", *["Wall, µs"] * by_kernels, *["Rate"] * timed]
    header += [f"{'Baseline' if peer == ratios.OURS.name else peer}, {unit}" for peer in peers] + ["Ratio"]

    def cells(row: Row) -> list[str]:
        ours = [f"{row.ours * scale:.1f}", *[f"{row.result['wall_us']:.1f}"] * by_kernels, *[_rate(row)] * timed]
        theirs = [f"{row.peers[peer] * scale:.1f}" if peer in row.peers else "" for peer in peers]
        return [row.result["model"], row.result["variant"], *ours, *theirs, f"{row.ratio:.2f}"]

    parts = [f"### {table.comparison.title}", _markdown(header, [cells(row) for row in table.rows], text_columns=2)]
    if len(table.rows) > 1:
        parts.append(f"Geometric mean {table.mean:.2f}, lowest {table.lowest:.2f}.")
    parts += [f"Not timed: {r['contender']}, {r['model']}, {r['variant']}: {r['failure']}" for r in table.failures]
    return "\n\n".join(parts)


def _summary(tables: list[Table]) -> str:
    def cells(table: Table) -> list[str]:
        cases = f"{len(table.rows)}" + (f" ({len(table.failures)} failed)" if table.failures else "")
        return [table.comparison.title, cases, f"{table.mean:.2f}", f"{table.lowest:.2f}"]

    return _markdown(
        ["Their cost over ours", "Cases", "Geometric mean", "Lowest"], [*map(cells, tables)], text_columns=1
    )


def fill_in(page: Path, tables: list[Table]) -> str:
    """Returns the page's new text, and draws the charts that it links to."""

    def section(match: re.Match[str]) -> str:
        opening, kind, suites, closing = match.groups()
        shown = [table for table in tables if not suites or table.comparison.suite in suites.split()]
        shown = list(ratios.headlines(shown)) if kind in ("summary", "overview") and not suites else shown
        if kind == "wall":
            shown = [
                *ratios.headlines(shown),
                *(table for table in shown if ratios.OURS.name in table.comparison.peers),
            ]
        if not shown:
            return match.group()
        picture = page.with_name(f"{page.stem}-curve.svg" if kind == "curve" else f"{page.stem}.svg")
        if kind == "chart":
            from benchmarks import chart  # Only the pictures need Matplotlib.

            chart.draw(shown, picture)
            body = f"![The ratios of the tables below, as bars]({picture.name})"
        elif kind == "overview":
            from benchmarks import chart

            chart.draw_overview(shown, page.parent / OVERVIEW)
            body = f"![Each comparison's mean and worst ratio, as bars]({OVERVIEW})\n\n{_provenance(shown)}"
        elif kind == "curve":
            from benchmarks import curve

            curve.draw(shown[0], picture)
            body = f"![Time against m, and the ratio]({picture.name})"
        else:
            content = _summary(shown) if kind == "summary" else "\n\n".join(map(_details, shown))
            body = f"{content}\n\n{_provenance(shown)}"
        return f"{opening}{body}\n{closing}"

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
    tables = list(ratios.tables(runs)) if runs else []
    if not tables:
        parser.error("no ratio can be formed; name the JSON of a run that timed both jax_cutlass and a peer")

    if args.print:
        print(*map(_details, tables), _provenance(tables), sep="\n\n", end="\n\n")
    elif any(run["tiny"] for run in runs):
        parser.error("a --tiny run says nothing about speed, and stays out of the docs; --print shows it")
    else:
        for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
            text = fill_in(page, tables)
            if text != page.read_text(encoding="utf-8"):
                page.write_text(text, encoding="utf-8")
                print(f"Wrote {page.relative_to(ROOT)}")
    print(*(table.verdict() for table in tables), sep="\n")


if __name__ == "__main__":
    main()
