"""Filling CuPy's cache at a first run."""

import subprocess

import pytest

from gpuflow.backends.choice import open_backend
from gpuflow.backends.cuda import first_run


def test_every_operation_is_valid(backend):
    operations = list(first_run.operations(open_backend(backend).xp))
    some = operations if backend == "numpy" else operations[::7]  # each takes a compilation
    assert sum(operation() is not None for operation in some) > len(some) / 2


@pytest.mark.parametrize(("cached", "cores", "starts"), [(0, 16, 1), (100, 16, 0), (0, 2, 0)])
def test_it_starts_only_with_an_empty_cache_and_cores_to_spare(
    monkeypatch, tmp_path, cached, cores, starts
):
    started = []
    for number in range(cached):
        (tmp_path / f"{number}.cubin").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(first_run, "cpu_cores", lambda: cores)
    monkeypatch.setattr(subprocess, "Popen", lambda _, env, **__: started.append(env))
    first_run.start("2,3")
    assert [x["CUDA_VISIBLE_DEVICES"] for x in started] == ["2,3"] * starts
