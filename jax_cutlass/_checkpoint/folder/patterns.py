"""Runs a config's regular expressions on layers' names, in bounded time. `re` cannot be stopped once it backtracks."""

import math
import re
import reprlib
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import regex  # type: ignore[import-untyped]

MAX_PATTERNS, MAX_CHARACTERS, MAX_EXPANDED_CHARACTERS, MAX_SECONDS = 2_000, 100_000, 1_000_000, 0.5
_REPEATS = re.compile(r"\{0*(\d{1,9})|\)\+")
# Verbose mode can hide repeats from the count, and the rest, which `re` lacks, can be slow to compile or fill memory.
_EXTENSIONS = re.compile(r"\(\?(?![aimsu]*(?:-[ims]+)?[:)]|[=!<#>(]|P[<=])")


class Patterns:
    """A list of patterns. None is compiled or counted against the limits until a layer needs it."""

    def __init__(
        self, file: Path, patterns: Sequence[str], anywhere: bool = False, translate: Callable[[str], str] = str
    ) -> None:
        """They match from the start of a name, or `anywhere` in it. `translate` makes each a regular expression."""
        self._translate = translate
        self._file, self._patterns, self._anywhere = file, patterns, anywhere
        self._compiled: list[regex.Pattern[str] | None] | None = None
        self._refusal: str | None = None

    def first_hit(self, name: str) -> int | None:
        return next(iter(self.hits([name])), None)

    def hits(self, names: Sequence[str]) -> Iterable[int]:
        """Returns the indices of the patterns that match any of `names`, in order."""
        compiled = self._compile()
        deadline = time.thread_time() + MAX_SECONDS
        for index, pattern in enumerate(compiled):
            if pattern is None:
                continue
            run = pattern.search if self._anywhere else pattern.match
            try:
                hit = any(run(name, timeout=max(deadline - time.thread_time(), 0)) for name in names)
            except TimeoutError:
                raise self._refuse(
                    f"the pattern {reprlib.repr(pattern.pattern)} takes over {MAX_SECONDS} s to match {names[0]}"
                ) from None
            if hit:
                yield index

    def _compile(self) -> list["regex.Pattern[str] | None"]:
        if self._refusal:
            raise ValueError(self._refusal)
        if self._compiled is None:
            count, characters = len(self._patterns), sum(map(len, self._patterns))
            if count > MAX_PATTERNS or characters > MAX_CHARACTERS:
                raise self._refuse(
                    f"it has {count:,} patterns of {characters:,} characters in all, and the limits are "
                    f"{MAX_PATTERNS:,} and {MAX_CHARACTERS:,}"
                )
            if foreign := next(filter(_EXTENSIONS.search, self._patterns), None):
                raise self._refuse(
                    f"the pattern {reprlib.repr(foreign)} uses recursion, or a flag other than a, i, m, s, u"
                )
            if sum(len(pattern) * _copies(pattern) for pattern in self._patterns) > MAX_EXPANDED_CHARACTERS:
                worst = max(self._patterns, key=_copies)
                raise self._refuse(f"the pattern {reprlib.repr(worst)} repeats too much")
            self._compiled = [self._compile_one(pattern) for pattern in self._patterns]
        return self._compiled

    def _compile_one(self, pattern: str) -> "regex.Pattern[str] | None":
        try:
            return regex.compile(self._translate(pattern), cache_pattern=False)
        except regex.error:
            return None  # It can have matched nothing for its writer either.
        except (RecursionError, OverflowError, ValueError, KeyError):
            raise self._refuse(f"the pattern {reprlib.repr(pattern)} is too involved") from None

    def _refuse(self, cause: str) -> ValueError:
        """Records the refusal, so that later layers get the same answer at once."""
        self._refusal = f"{self._file}: {cause}. Simplify its patterns."
        return ValueError(self._refusal)


def _copies(pattern: str) -> float:
    """Bounds how often `regex` copies any part of a pattern. It writes repeats out, before any timeout applies."""
    return math.prod(float(count or 1) + 1 for count in _REPEATS.findall(pattern))
