"""The README's example runs, and the documentation's links lead somewhere."""

import re

import numpy as np
import pytest
from paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RESULTS = sorted(ROOT.glob("benchmarks/results/*.md"))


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


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", without_code_blocks(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES + RESULTS, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", re.sub(r"`[^`]*`", "", without_code_blocks(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in without_code_blocks(PAGES[0])] == []
