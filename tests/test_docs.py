"""The manual's examples run, and its links lead somewhere."""

import doctest
import inspect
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


PUBLIC_FUNCTIONS = [
    getattr(module, name)
    for module in (gpuflow, gpuflow.analysis, gpuflow.linalg)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
]


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__name__)
def test_a_public_function_has_an_example_that_holds(function):
    names = {"gpuflow": gpuflow, "numpy": np}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, "example", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0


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
        ("dynamics/methods.py", "_TABLE = (", '"static_map:StaticMap",'),
        ("measure/__init__.py", "_TABLE = (", '"participation:Participation",'),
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
from numpy import cos, sin
from numpy.testing import assert_allclose
import gpuflow

def run(workflow, **keys):
    keys |= {"workflow": workflow}
    return gpuflow.sweep(keys, cluster="direct", backend="numpy", quiet=True)

assert run("trace", matrix="parity(5)").trace == 1

system = {"parameters": {"T": 1}, "sweep": {"g": [0.2, 0.3]}, "hamiltonian": "g*sx"}
modes = run("floquet", **system, save="participation")
assert_allclose(modes.quasienergy, [[-0.2, 0.2], [-0.3, 0.3]])
assert_allclose(modes.participation, 2)

states = run("evolve", **system, initial="ket(2, 0)", periods=5, save="participation")
angle = states.g * states.period
assert_allclose(states.participation, 1 / (cos(angle) ** 4 + sin(angle) ** 4))
assert all("scaling and squaring" in x.solvers for x in (modes, states))

vectors = run("eig", matrix="sx", structure="hermitian", save="participation")
assert_allclose(vectors.participation, 2)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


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
    links = re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


def test_every_built_in_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/workflows.md").read_text()))
    assert {*library.CONSTANTS, *library.FUNCTIONS} <= words
