"""Runs an nvcc command, and fails it if ptxas's verbose report shows a kernel that would be slow.

ptxas reports a serialised wgmma as mere information, which none of its options turns into an error.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

SPILL = re.compile(r"Function properties for (\S+)\n.*?([1-9]\d* bytes spill (?:stores|loads).*)")
LOST_PERFORMANCE = re.compile(r"^.*(?:Potential Performance Loss|setmaxnreg.? ignored).*$", re.MULTILINE)
REPORT_LINE = re.compile(r"^(?:ptxas info\s*: (?!\(C\d+\))| +\d+ bytes stack frame).*\n", re.MULTILINE)


def find_faults(log: str) -> list[str]:
    spills = [f"register spill in {kernel}: {amount}" for kernel, amount in SPILL.findall(log)]
    return spills + LOST_PERFORMANCE.findall(log)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", action="store_true", help="print the whole report")
    parser.add_argument("--warn-only", action="store_true", help="name the faults, but let the build go on")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    nvcc = subprocess.run(args.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    faults = find_faults(nvcc.stdout)
    rest = LOST_PERFORMANCE.sub("", nvcc.stdout)
    sys.stderr.write(rest if args.report else REPORT_LINE.sub("", rest))
    for fault in faults:
        print(f"{'warning' if args.warn_only else 'error'}: {fault}", file=sys.stderr)
    if faults and not args.warn_only:
        print("To accept slower kernels, set the CMake option JAX_CUTLASS_CHECK_KERNELS=OFF.", file=sys.stderr)
        # Make would take the object that nvcc left for an up-to-date one.
        Path(args.command[args.command.index("-o") + 1]).unlink(missing_ok=True)
        return 1
    return nvcc.returncode


if __name__ == "__main__":
    sys.exit(main())
