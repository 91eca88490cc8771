"""The one way in which every contender is timed: short bursts of calls, with pauses between them."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

BURST_SECONDS = 0.02
PAUSE_SECONDS = 0.03  # A card that is held at its power limit lowers its clock.
SUSTAINED_SECONDS = 0.4  # A burst that reaches that limit,
COOLING_SECONDS = 0.5  # and the rest that the card needs after it.

Launches = list[tuple[str, float]]  # each kernel's name and microseconds, in the order in which they ran


class Stream(Protocol):
    """A contender's work, ready to be repeated."""

    def enqueue(self) -> None: ...

    def wait(self) -> None: ...

    def profile(self, run: Callable[[], object]) -> Launches: ...


def _burst(stream: Stream, repeats: int, length: float = BURST_SECONDS) -> float:
    """Seconds from the first call to the last result."""
    time.sleep(PAUSE_SECONDS * min(1, length / BURST_SECONDS))
    start = time.perf_counter()
    for _ in range(repeats):
        stream.enqueue()
    stream.wait()
    return time.perf_counter() - start


def repeats_per_burst(stream: Stream, length: float) -> int:
    """Warms the stream up, and finds how many repeats fill a burst."""
    for _ in range(2):
        stream.enqueue()
    stream.wait()
    return max(2, round(2 * length / _burst(stream, 2, length)))


def glance(stream: Stream) -> float:
    """A rough time, which serves only to rank one contender's tunings."""
    return min(_burst(stream, 4, BURST_SECONDS / 2) for _ in range(3))


def wall_time(stream: Stream, repeats: int, bursts: int, length: float) -> float:
    """Microseconds by the host's clock that one more repeat adds to the median burst.

    Waking an idle device and hearing back from it can take a millisecond, and says nothing about the work. So a burst
    is compared with a burst of one.
    """
    pairs = [(_burst(stream, 1, length), _burst(stream, 1 + repeats, length)) for _ in range(bursts)]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    return ((long - short) / repeats if long > short else long / (1 + repeats)) * 1e6


def sustained_time(stream: Stream, bursts: int) -> float:
    """Like `wall_time`, with the card held at its power limit, as a long training run holds it."""
    microseconds = wall_time(stream, repeats_per_burst(stream, SUSTAINED_SECONDS), bursts, SUSTAINED_SECONDS)
    time.sleep(COOLING_SECONDS)
    return microseconds


def kernel_times(stream: Stream, repeats: int, bursts: int, length: float, calls_per_repeat: int) -> Launches:
    """The kernels of one call, each with its median duration by the device's clock."""
    launches = stream.profile(lambda: [_burst(stream, repeats, length) for _ in range(bursts)])
    if not launches:
        raise RuntimeError("the profiler saw no kernel")
    return typical_call(launches, repeats * bursts * calls_per_repeat)


def typical_call(launches: Launches, calls: int) -> Launches:
    """Reduces the launches of many equal calls to those of one."""
    by_name = defaultdict(list)
    for position, (name, microseconds) in enumerate(launches):
        by_name[name].append((position, microseconds))

    kernels, negligible = [], sum(duration for _, duration in launches) / 20
    for name, records in by_name.items():
        positions, durations = zip(*records, strict=True)
        if len(records) < calls / 2 and sum(durations) < negligible:  # No part of a call: it joins outputs, say.
            continue
        per_call = max(1, round(len(records) / calls))
        if abs(len(records) - per_call * calls) > 0.1 * per_call * calls:
            raise RuntimeError(f"the profiler saw {len(records)} launches of {name} in {calls} calls")
        # Once the profiler has lost a record, one kernel's several uses in a call cannot be told apart.
        complete = len(records) == per_call * calls
        for use in range(per_call):
            duration = statistics.median(durations[use::per_call]) if complete else statistics.mean(durations)
            kernels.append((positions[use], name, duration))
    return [(name, duration) for _, name, duration in sorted(kernels)]
