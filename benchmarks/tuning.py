"""Gives a peer the best of several tunings, in either framework."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from benchmarks import timing
from benchmarks.case import Case, Tuning


class TunedTrial:
    """A back end's `Trial` for each candidate of the function's `Tuning`, which stands for the fastest right one.

    A candidate may fail, as a tile may not fit a shape. The result records which one won, and which were left out.
    """

    def __init__(self, make_trial: Callable[..., Any], case: Case, function: Callable[..., Any]):
        self._tolerance = case.tolerance
        self._trials: dict[str, Any] = {}
        self._failures: dict[str, str] = {}
        self.facts: dict[str, Any] = {}
        for options in Tuning.of(function).candidates(case):
            name = ", ".join(f"{key}={value}" for key, value in options.items())
            with self._attempt(name):
                self._trials[name] = make_trial(replace(case, options={**case.options, **options}), function)

    def finish_compiling(self) -> None:
        for name, trial in list(self._trials.items()):
            with self._attempt(name):
                trial.finish_compiling()

    def load(self) -> tuple[float, timing.Stream]:
        best = None
        for name, trial in list(self._trials.items()):
            with self._attempt(name):
                error, stream = trial.load()
                if not error <= self._tolerance:
                    raise ValueError(f"a row's relative error is {error:.3g}")
                seconds = timing.glance(stream)
                if best is None or seconds < best[0]:
                    best = seconds, name, error, stream
        if best is None:
            raise RuntimeError(f"no tuning works: {self._failures}")
        _, name, error, stream = best
        self.facts = self._trials[name].facts | {"tuning": name, "failed_tunings": self._failures}
        return error, stream

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._trials.pop(name, None)
            self._failures[name] = " ".join(traceback.format_exception_only(error)[0].split())[:160]
