"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import command, sweep
from public_surface import python_names

import gpuflow
from gpuflow.cli.main import main
from gpuflow.expr.language import library

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL, DEVELOPMENT = ROOT / "docs/tutorial.md", ROOT / "docs/development.md"
GALLERY = ROOT / "docs/gallery.md"  # its code runs in test_gallery.py
OWN_WORKLOAD = ROOT / "docs/own-workload.md"  # and this one's in test_user_examples.py


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


EXAMPLES = [x for page in PAGES if page != OWN_WORKLOAD for x in blocks(page, "yaml")]
PROGRAMS = [
    x
    for page in PAGES
    if page not in (TUTORIAL, DEVELOPMENT, GALLERY, OWN_WORKLOAD)
    for x in blocks(page, "python")
]


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_workflow(text):
    assert sweep(text).exit_code == 0


@pytest.mark.parametrize("code", PROGRAMS, ids=range(len(PROGRAMS)))
def test_program(code):
    for package in re.findall(r"^import (qutip|scqubits)", code, re.M):
        pytest.importorskip(package)
    names = {"gpuflow": gpuflow, "numpy": np}
    exec(code, names)
    assert {"result", "w", "s", "attention"} & set(names)


def test_the_tutorial(capsys):
    Path("qubit.yaml").write_text(*blocks(TUTORIAL, "yaml"))
    for line in "".join(blocks(TUTORIAL, "sh")[1:]).splitlines():
        _, *arguments = shlex.split(line)
        ran = command(*arguments, *(["--cluster", "direct"] if "sweep" in arguments else []))
        assert ran.exit_code == 0
    assert "1,202 points reused" in ran.output
    assert Path("qubit.png").exists()
    (code,) = blocks(TUTORIAL, "python")
    exec(code, {})
    assert capsys.readouterr().out == code.rpartition("# ")[2]


def test_the_recipes_for_extending_the_package():
    """A copy of the package gets the page's modules, and one line in each table."""
    shutil.copytree(ROOT / "gpuflow", "gpuflow")
    for code in blocks(DEVELOPMENT, "python"):
        Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
    for table, start, line in (
        ("floquet/results/__init__.py", "_TABLE = (", '"participation:Participation",'),
        ("expr/language/library.py", "Value]] = {", '"parity": parity,'),
        (
            "expr/language/library.py",
            "import math\n",
            "from gpuflow.expr.language.oscillators import parity\n",
        ),
        ("workloads/registry.py", "_MODULES = {", '"trace": "trace",'),
    ):
        path = Path("gpuflow", table)
        path.write_text(path.read_text().replace(start, start + line))
    program = """
import gpuflow
def run(**keys):
    return gpuflow.sweep(keys, cluster="direct", backend="numpy", quiet=True)
print(run(workflow="trace", matrix="parity(5)").trace.item())
print(*run(workflow="floquet", steps=[{"kick": "sx"}], save="participation").participation.values.round(9))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1.0\n2.0 2.0\n"


def test_every_command_and_option_is_in_the_reference():
    page = (ROOT / "docs/commands.md").read_text()
    for name, defined in main.commands.items():
        options = [x for parameter in defined.params for x in parameter.opts if x[0] == "-"]
        assert [x for x in (f"gpuflow {name}", *options) if x not in page] == []


def test_every_public_name_and_argument_is_in_the_reference():
    words = set(re.findall(r"\w+", (ROOT / "docs/python.md").read_text()))
    assert {
        word for name in python_names() for word in re.findall(r"[.(]([a-zA-Z_]+)", name)
    } <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([\w./-]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_built_in_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/workflows.md").read_text()))
    assert {*library.CONSTANTS, *library.FUNCTIONS} <= words
