"""With a GPU, a batch is written while the next is computed. Here the CPU stands in for one."""

import errno

import pytest
import xarray

import gpuflow
from gpuflow.backends.cpu.backend import NumpyBackend
from gpuflow.engine.store.chunks import Results

WORKFLOW = {
    "workflow": "floquet",
    "parameters": {"omega": 3},
    "sweep": {"b": [0.5, 1, 2], "A": {"start": 0, "stop": 1, "num": 6}},
    "hamiltonian": "b*sz + A*cos(omega*t)*sx",
    "chunks": {"b": 1, "A": 2},
}
OPTIONS = {"cluster": "direct", "backend": "numpy", "quiet": True}


@pytest.fixture(autouse=True)
def _with_threads_that_write(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "tuning", NumpyBackend.tuning._replace(writers=4))


def fail_writes(monkeypatch, number, times, code):
    write, failures = Results.write, [OSError(code, "a scripted fault")] * times

    def flaky(self, own, *arrays):
        if own == number and failures:
            raise failures.pop()
        write(self, own, *arrays)

    monkeypatch.setattr(Results, "write", flaky)


@pytest.mark.parametrize("keys", [{}, {"track": "A"}])
def test_a_write_that_fails_once_is_made_again(monkeypatch, keys):
    fail_writes(monkeypatch, 4, 1, errno.EIO)
    found = gpuflow.sweep(WORKFLOW | keys, output="out.zarr", **OPTIONS)
    xarray.testing.assert_allclose(found, gpuflow.sweep(WORKFLOW | keys, **OPTIONS), atol=1e-13)


def test_a_lasting_fault_costs_only_its_own_chunk(monkeypatch):
    fail_writes(monkeypatch, 4, 9, errno.EIO)
    with pytest.raises(gpuflow.RunError, match="2 of 18 points were not computed"):
        gpuflow.sweep(WORKFLOW, output="out.zarr", **OPTIONS)


def test_a_full_disk_ends_the_run_and_the_rest_resumes(monkeypatch):
    fail_writes(monkeypatch, 1, 1, errno.ENOSPC)
    with pytest.raises(gpuflow.RunError, match="a scripted fault"):
        gpuflow.sweep(WORKFLOW, output="out.zarr", **OPTIONS)
    assert (gpuflow.sweep(WORKFLOW, output="out.zarr", **OPTIONS).status == 1).all()
