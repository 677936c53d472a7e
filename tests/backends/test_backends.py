"""Finding the optional back ends, and sharing a stack among cores."""

import sys
from pathlib import Path

import numpy as np
import pytest
from matrices import normal
from threadpoolctl import threadpool_info

from gpuflow.backends import choice
from gpuflow.backends.cpu import geev
from gpuflow.backends.cuda import magma_search


@pytest.fixture
def nowhere(monkeypatch, tmp_path):
    """No MAGMA, and every place to look for one is under the current folder."""
    monkeypatch.delenv(magma_search.VARIABLE, raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", "loader")
    monkeypatch.setenv("CONDA_PREFIX", "conda")
    monkeypatch.setattr("sys.prefix", "environment")
    monkeypatch.setattr(magma_search, "find_library", lambda name: None)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    touch("torch/__init__.py")
    monkeypatch.syspath_prepend(tmp_path)


def touch(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).touch()


@pytest.mark.usefixtures("nowhere")
def test_magma_is_looked_for_in_order(monkeypatch):
    assert "conda install -c conda-forge libmagma" in choice.missing_for("magma")
    for place in (
        "torch/lib/libtorch_cuda_linalg.so",
        "conda/lib/libmagma.so.2",
        "loader/libmagma.so",
    ):
        touch(place)
        assert magma_search.find_magma().endswith(place)
    touch("own/libmagma.so")
    for named in ("own", "own/libmagma.so"):
        monkeypatch.setenv(magma_search.VARIABLE, named)
        assert magma_search.find_magma() == "own/libmagma.so"
    monkeypatch.setenv(magma_search.VARIABLE, "mistyped")
    assert "GPUFLOW_MAGMA is mistyped" in choice.missing_for("magma")


@pytest.mark.parametrize(
    ("installed", "remedy"), [(None, "pip install '.[pycuda]'"), (True, "nvcc")]
)
def test_a_missing_pycuda_says_what_to_install(monkeypatch, installed, remedy):
    monkeypatch.setattr(choice, "find_spec", lambda name: installed)
    monkeypatch.setenv("PATH", "")
    assert remedy in choice.missing_for("pycuda")


def test_threads_change_neither_results_nor_blas():
    a = normal((37, 40, 40))
    alone = geev.eig(geev.LAPACK, a, True, True, cores=1)[:3]
    before = threadpool_info()
    shared = geev.eig(geev.LAPACK, a, True, True, cores=3)[:3]
    for found, expected in zip(shared, alone, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-11)
    assert threadpool_info() == before


def test_info_is_checked_for_every_matrix():
    calls = []

    def routine(*arguments):
        geev.LAPACK.routine("zgeev")(*arguments)
        calls.append(arguments)
        if len(calls) == 3:  # after the query for workspace, the second matrix
            arguments[-1]._obj.value = 1

    library = geev.LAPACK._replace(routine=lambda name: routine)
    found = geev.eig(library, normal((4, 3, 3), complex), False, False, cores=1)
    assert np.isnan(found.values).all(axis=1).tolist() == [False, True, False, False]
