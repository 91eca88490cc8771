"""One process of a run: compiles some trials of one framework, then checks and times them.

Workers hold a file lock, shared while they compile and exclusive while they time. So they all compile at once, and none
is timed while another uses the GPU or the cores. They talk to the runner in JSON lines.
"""

import contextlib
import faulthandler
import fcntl
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks import suites, timing
from benchmarks.case import Case, Tuning
from benchmarks.tuning import TunedTrial

COMPILE_SECONDS, MEASURE_SECONDS = 200, 40  # after which a step counts as hung; a peer tunes itself in the second
GRACE_SECONDS = 25  # for what is still compiling at --compile-limit, since every other worker waits for it
BURSTS, SECONDARY_BURSTS = 5, 2  # for the clock that the case's ratios use, and for the other
SUSTAINED_BURSTS = 3

Send = Callable[..., None]


@dataclass(frozen=True)
class Job:
    trials: list[int]
    lock: str
    tiny: bool
    profile: bool
    sustained: list[int]  # the trials that are also timed at the power limit
    compile_by: float | None  # the `time.time()` after which no trial is begun

    @property
    def too_late(self) -> bool:
        return self.compile_by is not None and time.time() > self.compile_by

    @property
    def seconds_to_compile(self) -> float:
        if self.compile_by is None:
            return COMPILE_SECONDS
        return min(COMPILE_SECONDS, max(1, self.compile_by + GRACE_SECONDS - time.time()))


class WrongResult(Exception):
    pass


def measure(case: Case, trial: Any, profile: bool, sustained: bool, send: Send) -> None:
    """Sends each figure as soon as it is known, so that a crash in the profiler loses nothing else."""
    error, stream = trial.load()
    if not error <= case.tolerance:
        raise WrongResult(f"a row's relative error is {error:.3g}, and {case.tolerance} is allowed")
    repeats, calls = timing.repeats_per_burst(stream, case.burst), case.copies * case.steps
    wall_bursts, kernel_bursts = (BURSTS, SECONDARY_BURSTS) if case.clock == "wall" else (SECONDARY_BURSTS, BURSTS)
    wall = timing.wall_time(stream, repeats, wall_bursts if profile else BURSTS, case.burst) / calls
    send(error=round(error, 5), wall_us=round(wall, 2), **trial.facts)
    if sustained:
        send(sustained_us=round(timing.sustained_time(stream, SUSTAINED_BURSTS) / calls, 2))
    if profile:
        kernels = timing.kernel_times(stream, repeats, kernel_bursts, case.burst, calls)
        send(
            kernel_us=round(sum(us for _, us in kernels), 2),
            kernels=[(name[:160], round(us, 2)) for name, us in kernels],
        )


def work(job: Job, send: Send) -> None:
    lock = os.open(job.lock, os.O_RDWR | os.O_CREAT, 0o600)  # released by the process's end, whatever ends it
    fcntl.flock(lock, fcntl.LOCK_SH)
    faulthandler.dump_traceback_later(job.seconds_to_compile, exit=True)
    everything = suites.trials(job.tiny)
    backend = importlib.import_module(f"benchmarks.backends.{everything[job.trials[0]][1].framework}")
    device = backend.device()
    if device["platform"] != "gpu" and not job.tiny:
        sys.exit("No GPU was found. Install JAX's CUDA plugin, or try the harness on the CPU with --tiny.")
    send(device=device["name"])
    profile, trials = job.profile and device["platform"] == "gpu", {}

    @contextlib.contextmanager
    def step(index: int, seconds: float) -> Iterator[None]:
        send(trial=index)
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            yield
        except Exception as error:
            trials.pop(index, None)
            summary = f"{type(error).__name__}: {' '.join(str(error).split())}"
            send(failure=summary[:300], details=traceback.format_exc(limit=-4), done=True)
            if not backend.healthy():
                sys.exit("The device's context is lost.")
        finally:
            faulthandler.cancel_dump_traceback_later()

    for index in job.trials:
        case, contender = everything[index]
        with step(index, job.seconds_to_compile):
            if job.too_late:
                raise TimeoutError("--compile-limit passed before its turn came")
            function = contender.function(case.op)
            tuned = Tuning.of(function).candidates
            trials[index] = TunedTrial(backend.Trial, case, function) if tuned else backend.Trial(case, function)
    for index in list(trials):
        with step(index, job.seconds_to_compile):
            trials[index].finish_compiling()
    send(compiled=True)

    fcntl.flock(lock, fcntl.LOCK_EX)
    for index in list(trials):
        with step(index, MEASURE_SECONDS):
            measure(everything[index][0], trials[index], profile, index in job.sustained, send)
            send(done=True)


def main() -> None:
    # Whatever a library prints goes to the log, not to the runner.
    runner = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    faulthandler.enable()
    work(Job(**json.loads(sys.argv[1])), lambda **message: print(json.dumps(message), file=runner, flush=True))
    os._exit(0)  # The frameworks take seconds to shut down, and the next worker is waiting for the lock.


if __name__ == "__main__":
    main()
