"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from commands import sweep

from gpuflow.expr import library

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [x for page in PAGES for x in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(text):
    assert sweep(text, "--dry-run").exit_code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([\w./-]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_built_in_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/workflows.md").read_text()))
    assert {*library.CONSTANTS, *library.FUNCTIONS} <= words
