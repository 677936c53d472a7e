"""The examples in the manual give their known values, also when they are killed midway."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import ANY_PORT, start, sweep, wait_until, write

PAGE = (Path(__file__).parents[3] / "docs/own-workload.md").read_text()
CODE = {name: code for code, name in re.findall(r"```python\n(# (\w+)\.py.*?)```", PAGE, re.S)}
FILES = {name: text for text, name in re.findall(r"```yaml\n(workflow: (\w+).*?)```", PAGE, re.S)}


def check_ising(result):
    """Free fermions, with antiperiodic momenta."""
    field, k = result.field.values[:, None], np.pi * np.arange(1, 12, 2) / 6
    ground = -np.sqrt(1 + field**2 - 2 * field * np.cos(k)).sum(axis=1)
    np.testing.assert_allclose(result.energy[:, 0], ground, atol=1e-12)


def check_growth(result):
    middle = result.rate.sel(E=0, method="nearest")
    np.testing.assert_allclose(middle, np.log(np.maximum(result.V / 2, 1)), atol=1e-3)


def check_kerr(result):
    """A weak drive does not feel the nonlinearity."""
    linear = 0.01**2 / (result.detuning**2 + 0.25)
    np.testing.assert_allclose(result.photons.sel(drive=0.01), linear, rtol=1e-3)


CHECKS = {"ising": check_ising, "growth": check_growth, "kerr": check_kerr}


def assert_right(name):
    result = xr.open_zarr("case.zarr")
    assert (result.status == 1).all()
    CHECKS[name](result)


@pytest.fixture(autouse=True)
def _own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("name", ["ising", "kerr"])
def test_on_the_cpu(name):
    if name == "kerr":
        pytest.importorskip("qutip")
    assert sweep(FILES[name], "--plugin", write(CODE[name], "mine.py")).exit_code == 0
    assert_right(name)


ON_A_GPU, WITH_PYCUDA = pytest.mark.gpu, pytest.mark.gpu(backend="pycuda")


@pytest.mark.parametrize(
    ("name", "function", "axis", "cluster"),
    [
        ("ising", "ising", "field", "direct"),
        pytest.param("ising", "ising", "field", "cuda", marks=ON_A_GPU),
        pytest.param("growth", "growth", "V", "cuda", marks=ON_A_GPU),
        pytest.param("growth", "growth_by_pycuda", "V", "cuda", marks=WITH_PYCUDA),
        pytest.param("kerr", "kerr", "detuning", "cuda", marks=ON_A_GPU),
    ],
)
def test_killed_midway(name, function, axis, cluster):
    if name == "kerr":
        pytest.importorskip("qutip")
    arguments = ["sweep", write(FILES[name]), "--plugin", write(CODE[name], "mine.py")]
    count = 150 if name == "kerr" else 1000  # QuTiP takes far longer for a point
    for change in (f"workflow={function}", f"sweep.{axis}.num={count}", f"chunks.{axis}=1"):
        arguments += ["--set", change]
    arguments += ["--cluster", cluster, *ANY_PORT]
    with start(*arguments) as process:
        wait_until(
            lambda: (
                any(x.is_file() for x in Path("case.zarr/status/c").rglob("*"))
                or process.poll() is not None
            )
        )
        process.kill()
    assert 0 < (status := xr.open_zarr("case.zarr").status.values).sum() < status.size
    with start(*arguments) as process:
        assert "kept from before; all good" in (output := process.stdout.read()), output
    assert_right(name)


@ON_A_GPU
def test_from_a_notebook_on_a_gpu():
    nbformat = pytest.importorskip("nbformat")
    write(FILES["growth"])
    run = "gpuflow.sweep('case.yaml', set={'workflow': growth}, cluster='cuda', dashboard='0')"
    cells = [nbformat.v4.new_code_cell(x) for x in (CODE["growth"], run)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "a.ipynb")
    program = "import nbclient, nbformat; nbclient.execute(nbformat.read('a.ipynb', 4))"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_right("growth")
