"""Suggests the name that a user may have meant."""

import difflib
import re
from collections.abc import Iterable

_NUMBER = re.compile(r"\d+")
_LONGEST = 200


def nearest(name: str, names: Iterable[str]) -> str:
    """Returns a sentence that gives the nearest of `names`, or nothing if there are none.

    A folder may have 100,000 names, too many for difflib. But without their numbers they have few different forms.
    """
    by_form: dict[str, list[str]] = {}
    for known in names:
        by_form.setdefault(_NUMBER.sub("#", known[:_LONGEST]), []).append(known)
    wanted = _numbers(name)

    def distances(known: str) -> list[int]:
        return [abs(own - other) for own, other in zip(_numbers(known), wanted, strict=False)]

    forms = difflib.get_close_matches(_NUMBER.sub("#", name[:_LONGEST]), by_form, 1, 0)
    return f" The nearest name is {min(by_form[forms[0]], key=distances)!r}." if forms else ""


def _numbers(name: str) -> list[int]:
    return list(map(int, _NUMBER.findall(name[:_LONGEST])))
