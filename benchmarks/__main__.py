"""Checks and times jax_cutlass and the peers that are installed, and writes the results as JSON."""

import argparse
import asyncio
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks import ratios, suites
from benchmarks.case import Case, Contender
from benchmarks.runner import Run
from benchmarks.worker import Job


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for name in ("suite", "model", "variant", "contender"):
        parser.add_argument(
            f"--{name}", type=_pattern, default="", metavar="REGEX", help=f"only the {name}s that match"
        )
    parser.add_argument("--list", action="store_true", help="name the chosen measurements, and run none")
    parser.add_argument("--kernels", action="store_true", help="print each kernel's time")
    parser.add_argument("--no-profile", action="store_true", help="use the wall clock alone, where CUPTI does not work")
    parser.add_argument("--tiny", action="store_true", help="try the harness on toy shapes; needs no GPU")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks.json"), help="default: %(default)s")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="stop then, and keep what was measured")
    parser.add_argument("--workers", type=int, default=2 * (os.cpu_count() or 1), help="processes at a time")
    lock = Path(tempfile.gettempdir(), f"jax_cutlass_benchmarks_{os.getuid()}.lock")
    parser.add_argument("--lock", type=Path, default=lock, help="nothing is timed while this file is flock-ed")
    return parser


def _choose(args: argparse.Namespace) -> dict[int, tuple[Case, Contender]]:
    chosen = {
        index: (case, contender)
        for index, (case, contender) in enumerate(suites.trials(args.tiny))
        if args.suite.search(case.suite)
        and args.model.search(case.model)
        and args.variant.search(case.variant)
        and args.contender.search(contender.name)
    }
    missing = {contender for _, contender in chosen.values() if not importlib.util.find_spec(contender.package)}
    for name, package in sorted({(contender.name, contender.package) for contender in missing}):
        print(f"Skipping {name}: {package} is not installed")
    return {index: (case, contender) for index, (case, contender) in chosen.items() if contender not in missing}


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    trials = _choose(args)
    if not trials:
        parser.error("no measurement matches; --list alone names them all")
    if args.list:
        for case, contender in trials.values():
            print(f"{case.suite:16}{case.model:24}{case.variant:24}{contender.name}")
        return 0

    job = Job([], str(args.lock.resolve()), args.tiny, not args.no_profile)
    run = Run(trials, job, args.output, args.kernels)
    try:
        asyncio.run(run.run(args.workers, args.time_limit))
    except (TimeoutError, KeyboardInterrupt):
        print("Stopped early")
    for table in ratios.tables([run.record]):
        print(table.verdict())
    passed = sum("failure" not in result for result in run.record["results"])
    print(f"{passed} of {len(trials)} measurements on {run.record['device']} are in {args.output}")
    return int(passed < len(trials))


if __name__ == "__main__":
    sys.exit(main())
