"""The public interface of a release may grow, but nothing in it may change or go."""

import json

import pytest
from released_program import DATA
from released_signatures import breaks, interface, parameters


def test_every_released_name_takes_what_it_took(standard_promotion):
    assert list(breaks(json.loads((DATA / "signatures.json").read_text()), interface())) == []


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        (lambda x, w=1, *, a=2, b=3: 0, None),
        (lambda x, w=1, v=0, *, b=3, new=4, a=2, **more: 0, None),
        (lambda x, w=1, *, a=2: 0, "b is gone"),
        (lambda y, w=1, *, a=2, b=3: 0, "x is gone"),
        (lambda x, v=0, w=1, *, a=2, b=3: 0, "w has moved"),
        (lambda x, *, w=1, a=2, b=3: 0, "became ['w', 'KEYWORD_ONLY'"),
        (lambda x, w=1, *, a=5, b=3: 0, "became ['a', 'KEYWORD_ONLY', '5']"),
        (lambda x, w, *, a=2, b=3: 0, "became ['w', 'POSITIONAL_OR_KEYWORD']"),
        (lambda x, w=1, *, a=2, b=3, new: 0, "new is new and has no default"),
        (7, "and is attribute"),
    ],
)
def test_only_compatible_growth_passes(later, fault):
    old = {"f": parameters(lambda x, w=1, *, a=2, b=3: 0)}
    faults = "\n".join(breaks(old, {"f": parameters(later), "g": "attribute"}))
    assert fault in faults if fault else not faults
    assert list(breaks(old, {})) == ["f is gone"]
