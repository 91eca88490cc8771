"""The README's example runs, and the documentation's links lead somewhere."""

import re

import numpy as np
import pytest
from paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.usefixtures("standard_promotion")
def test_the_example_runs_and_its_comments_give_the_shapes():
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(example, names)
    claims = re.findall(r"^(\w+) = .*  # (\[.*\])$", example, re.MULTILINE)
    assert claims
    for name, shape in claims:
        assert list(names[name].shape) == eval(shape, names)
    assert np.isfinite(np.float32(names["dx"])).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
