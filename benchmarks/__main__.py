"""Checks and times jax_cutlass and the peers that are installed, and writes the results as JSON."""

import argparse
import asyncio
import importlib.machinery
import importlib.util
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ratios, roofline, suites
from benchmarks.case import Case, Contender
from benchmarks.runner import ROOT, Run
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
    parser.add_argument(
        "--sustained", type=_pattern, metavar="REGEX", help="time these variants at the card's power limit too"
    )
    parser.add_argument(
        "--peers", type=Path, default=ROOT / "build/peers", help="where vLLM and SonicMoE are installed"
    )
    parser.add_argument("--tiny", action="store_true", help="try the harness on toy shapes; needs no GPU")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks.json"), help="default: %(default)s")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="stop then, and keep what was measured")
    parser.add_argument("--compile-limit", type=float, metavar="SECONDS", help="begin compiling nothing after that")
    parser.add_argument("--workers", type=int, default=2 * (os.cpu_count() or 1), help="processes at a time")
    lock = Path(tempfile.gettempdir(), f"jax_cutlass_benchmarks_{os.getuid()}.lock")
    parser.add_argument("--lock", type=Path, default=lock, help="nothing is timed while this file is flock-ed")
    return parser


def _absence(contender: Contender, peers: Path) -> str | None:
    """Why the contender cannot run, if it cannot."""
    if contender.folder:
        folder = peers / contender.folder
        if not folder.is_dir():
            return f"{folder} does not exist"
        if importlib.machinery.PathFinder.find_spec(contender.package, [str(folder)]):
            return None
    return None if importlib.util.find_spec(contender.package) else f"{contender.package} is not installed"


def _choose(args: argparse.Namespace) -> dict[int, tuple[Case, Contender]]:
    chosen = {
        index: (case, contender)
        for index, (case, contender) in enumerate(suites.trials(args.tiny))
        if args.suite.search(case.suite)
        and args.model.search(case.model)
        and args.variant.search(case.variant)
        and args.contender.search(contender.name)
    }
    contenders = {contender for _, contender in chosen.values()}
    missing = {contender: reason for contender in contenders if (reason := _absence(contender, args.peers))}
    for name, reason in sorted({(contender.name, reason) for contender, reason in missing.items()}):
        print(f"Skipping {name}: {reason}")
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
            print(f"{case.suite:15} {case.model:23} {case.variant:23} {contender.name}")
        return 0

    compile_by = None if args.compile_limit is None else time.time() + args.compile_limit
    sustained = [index for index, (case, _) in trials.items() if args.sustained and args.sustained.search(case.variant)]
    job = Job([], str(args.lock.resolve()), args.tiny, not args.no_profile, sustained, compile_by)
    run = Run(trials, job, args.peers.resolve(), args.output, args.kernels)
    try:
        asyncio.run(run.run(args.workers, args.time_limit))
    except (TimeoutError, KeyboardInterrupt):
        print("Stopped early")
        run.record_the_rest_as_failed()
    for table in ratios.tables([run.record]):
        print(table.verdict())
    if cells := roofline.cells(run.record):
        print(*roofline.findings(cells), sep="\n")
    passed = sum("failure" not in result for result in run.record["results"])
    print(f"{passed} of {len(trials)} measurements on {run.record['device']} are in {args.output}")
    return int(passed < len(trials))


if __name__ == "__main__":
    sys.exit(main())
