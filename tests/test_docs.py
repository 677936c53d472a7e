"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from commands import sweep

import gpuflow
from gpuflow.cli.main import main
from gpuflow.expr.language import library

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [x for page in PAGES for x in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)]
PROGRAMS = [x for page in PAGES for x in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_workflow(text):
    assert sweep(text).exit_code == 0


@pytest.mark.parametrize("code", PROGRAMS, ids=range(len(PROGRAMS)))
def test_program(code):
    if "import qutip" in code:
        pytest.importorskip("qutip")
    names = {"gpuflow": gpuflow, "numpy": np}
    exec(code, names)
    assert {"result", "w", "s", "attention"} & set(names)


def test_every_command_and_option_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    for name, command in main.commands.items():
        options = [x for parameter in command.params for x in parameter.opts if x[0] == "-"]
        assert [x for x in (f"gpuflow {name}", *options) if x not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([\w./-]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_built_in_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/workflows.md").read_text()))
    assert {*library.CONSTANTS, *library.FUNCTIONS} <= words
