"""Users' functions from files, packages and notebooks, on real clusters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import ANY_PORT, command, dask_cluster, start, sweep, wait_until, write

FILE = "workflow: square\nsweep: {x: {start: 0, stop: 39, step: 1}}\nchunks: {x: 4}\n"
SQUARE = """
import pathlib, gpuflow
pathlib.Path("imported").touch()

@gpuflow.workload(outputs={"y": []}, batched=False)
def square(x):
    return {"y": x * x}
"""


@pytest.fixture(autouse=True)
def _own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_alone_runs_no_code_and_its_store_needs_none():
    write(SQUARE, "square.py")
    for name in ("square", "square.py", "square:square"):
        ran = sweep(FILE.replace("square", name))
        assert ("add --plugin FILE.py" in ran.output, ran.exit_code) == (True, 2)
    assert "plugin: unknown key" in sweep("workflow: svd\nplugin: square.py").output
    assert not Path("imported").exists()
    assert sweep(FILE, "--plugin", "square.py").exit_code == 0
    Path("square.py").unlink()
    assert json.loads(command("status", "case.zarr", "--json").output)["workflow"] == "square"
    assert command("plot", "case.zarr").exit_code == 0


def test_the_schema_allows_it():
    schema = json.loads(command("schema").output)
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.validate({"workflow": "square", "sweep": {"x": [1]}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"workflow": "floquet", "input": "a.npy"}, schema)


@pytest.mark.parametrize(
    ("code", "name", "cause"),
    [
        (None, "square", "--plugin: mine.py cannot be read"),
        ("x = 1", "square", "has no function under @gpuflow.workload"),
        ("def f(:", "square", "SyntaxError"),
        (
            "raise KeyError('\\x1b[2J')",
            "square",
            'mine.py cannot be run:\nTraceback (most recent call last):\n  File "',
        ),
        (SQUARE, "sqaure", "did you mean 'square'?"),
        (SQUARE.replace("square", "svd"), "svd", "svd is built in"),
    ],
)
def test_refusals(code, name, cause):
    if code is not None:
        write(code, "mine.py")
    ran = sweep(FILE.replace("square", name), "--plugin", "mine.py")
    assert (cause in ran.output, "\x1b" in ran.output, ran.exit_code) == (True, False, 2), (
        ran.output
    )


def install(folder, factor):
    """A package as pip leaves it, whose function has a helper."""
    Path(folder, "squares-1.dist-info").mkdir(parents=True)
    write("Name: squares\nVersion: 1\n", f"{folder}/squares-1.dist-info/METADATA")
    write(
        "[gpuflow.workloads]\nsquare = squares:square\n",
        f"{folder}/squares-1.dist-info/entry_points.txt",
    )
    write(
        SQUARE.replace("x * x", "times(x)") + f"def times(x):\n    return {factor} * x * x\n",
        f"{folder}/squares.py",
    )
    return {"PYTHONPATH": os.pathsep.join([os.path.abspath(folder), *sys.path])}


@pytest.mark.slow
def test_an_installed_function_runs_only_on_workers_with_the_same_version():
    ours, theirs = install("ours", 1), install("theirs", 2)

    def run(text, address):
        with start(
            "sweep", write(text), "--cluster", address, "--backend", "numpy", env=os.environ | ours
        ) as process:
            return process.stdout.read(), process.wait()

    assert run("workflow: svd\nmatrix: sx\noutput: svd.zarr", "direct")[1] == 0
    assert not Path("imported").exists()
    with dask_cluster() as (address, add_worker):
        worker = add_worker(**theirs)
        output, status = run(FILE, address)
        assert ("a different version of square: the code of times differs" in output, status) == (
            True,
            1,
        ), output
        worker.terminate()
        worker.wait()
        add_worker(**ours)
        output, status = run(FILE, address)
    assert status == 0, output
    np.testing.assert_array_equal(xr.open_zarr("case.zarr").y, np.arange(40) ** 2)


STALLING = """
import os, time, gpuflow

@gpuflow.workload(outputs={"y": []}, batched=False, version=1)
def square(x):
    with open("calls", "a") as calls:
        print(x, file=calls)
    while x == 20 and os.path.exists("stall"):
        time.sleep(0.05)
    if x % 10 == 5 and os.path.exists("fail"):
        raise ValueError(f"no {x}")
    return {"y": x * x}
"""


@pytest.mark.slow
def test_a_killed_run_resumes_and_an_exception_is_shown_once():
    arguments = "sweep", write(FILE), "--plugin", write(STALLING, "mine.py"), "--backend", "numpy"
    arguments += ("--workers", "2", *ANY_PORT)
    Path("stall").touch()
    with start(*arguments) as process:
        wait_until(
            lambda: Path("case.zarr/status/c/0").exists() and Path("case.zarr/status/c/1").exists()
        )
        process.kill()
    finished = xr.open_zarr("case.zarr").status.values == 1
    Path("stall").rename("fail")
    Path("calls").unlink()
    with start(*arguments) as process:
        output = process.stdout.read()
    assert (process.returncode, output.count("Traceback"), output.count("ValueError: no")) == (
        1,
        1,
        1,
    ), output
    assert f"square failed at x = {next(x for x in range(15, 40, 10) if not finished[x])}" in output
    Path("fail").unlink()
    assert sweep(FILE, "--plugin", "mine.py").exit_code == 0
    np.testing.assert_array_equal(xr.open_zarr("case.zarr").y, np.arange(40) ** 2)
    assert set(np.flatnonzero(finished)) & set(map(int, Path("calls").read_text().split())) == {0}


CELLS = [
    "import functools, gpuflow\nOFFSET = 2",
    "@functools.cache\ndef inverse(x):\n    return 1 / (x - OFFSET)",
    '@gpuflow.workload(outputs={"y": []}, batched=False)\ndef mine(x):\n    return {"y": inverse(x)}',
    """
try:
    cluster = {"kind": "cpu", "workers": 1, "dashboard": "0"}
    gpuflow.sweep({"workflow": mine, "sweep": {"x": range(5)}}, output="out.zarr", cluster=cluster)
except gpuflow.RunError as error:
    open("error", "w").write(str(error))
""",
]


def test_a_function_from_a_notebook():
    nbformat = pytest.importorskip("nbformat")
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS))), "a.ipynb"
    )
    program = "import nbclient, nbformat; nbclient.execute(nbformat.read('a.ipynb', 4))"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "return 1 / (x - OFFSET)" in Path("error").read_text()
    np.testing.assert_array_equal(xr.open_zarr("out.zarr").y, [-0.5, -1, np.nan, 1, 0.5])
