"""Times calls that are drawn at random, and lists the worst against the roofline and against plain JAX."""

import argparse

from benchmarks.sweep import measure
from benchmarks.sweep.cases import OPERATIONS, draw_case


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100, help="how many to draw")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the cases to time again")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    options, results = parser.parse_args(), []
    print(measure.HEADING)
    for number in options.only or range(options.cases):
        case = draw_case(options.seed, number, options.operations)
        programs = [each.compile() for each in measure.lowered(case)]
        results.append(measure.measure(f"{number}. {case.name}", case, programs, measure.on_device(case)))
        print(results[-1], flush=True)
    print(*measure.worst(results), sep="\n")


if __name__ == "__main__":
    main()
