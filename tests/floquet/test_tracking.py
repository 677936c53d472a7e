"""Levels follow their modes along an axis, however the work is divided."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from reference import random_hermitian
from scipy.optimize import linear_sum_assignment

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.workloads.floquet.solver import HamiltonianSolver

rng = np.random.default_rng(0)
H0, V = (random_hermitian(rng, 6) for _ in range(2))
KEYS = {
    "parameters": {"T": 2},
    "operators": {"H0": H0, "V": V},
    # So coarse that the largest overlaps often collide, and with an invalid point in each line.
    "sweep": {"b": [1, 2], "A": {"start": 0, "stop": 44, "num": 12}, "c": [0, 0.5, 1]},
    "hamiltonian": "3*b*H0 + c*V + A*cos(omega*t)^2*V*(A - 16)/(A - 16)",
    "expect": {"v": "V"},
    "save": ["modes"],
    "tolerance": 1e-5,
}


def test_against_matching_each_point_in_turn(solve):
    plain, tracked = solve(**KEYS), solve(**KEYS, track="A")
    contested = 0
    for b, c in [(1, 0.5), (2, 1)]:
        previous = np.linalg.eigh(3 * b * H0 + c * V)[1]
        for amplitude in plain.A.values:
            point, found = (x.sel(b=b, c=c, A=amplitude) for x in (plain, tracked))
            if amplitude == 16:
                assert found.status == 3
                continue
            overlaps = abs(previous.conj().T @ point.modes.values) ** 2
            rows, order = linear_sum_assignment(-overlaps)
            contested += len(set(overlaps.argmax(axis=1))) < 6
            previous = point.modes.values[:, order]
            for name in ("quasienergy", "v", "modes"):
                np.testing.assert_allclose(found[name], point[name][..., order], atol=1e-10)
            np.testing.assert_allclose(found.overlap, overlaps[rows, order], atol=1e-10)
    assert contested


@pytest.mark.parametrize(
    "keys",
    [
        {"parameters": {"T": 1}, "hamiltonian": "(9*cos(omega*t)^2 - 1)*diag([1, 0, 2])"},
        {
            "parameters": {"T": 1},
            "hamiltonian": "(7e3*max(0, 1 - abs(t - 0.4)*1e3) - 3.5)*diag([1, 0, 2])",
            "repeat": True,
        },
        {
            "steps": [
                {"hamiltonian": "-diag([1, 0, 2])", "duration": 1},
                {"kick": "4.5*diag([1, 0, 2])"},
            ]
        },
    ],
)
def test_the_first_point_is_ordered_by_the_average_hamiltonian(solve, keys):
    result = solve(**keys, sweep={"x": [0]}, track="x", expect={"state": "number(3)"})
    np.testing.assert_allclose(result.state, [[1, 0, 2]], atol=1e-12)


@pytest.mark.parametrize(
    ("chunks", "batch_bytes"), [({"A": 1}, 2**30), ({"A": 5, "c": 2}, 40_000), ({}, 1)]
)
def test_chunks_and_batches_change_nothing(solve, backend, monkeypatch, chunks, batch_bytes):
    whole = solve(**KEYS, track="A")
    monkeypatch.setattr(open_backend(backend), "batch_bytes", lambda: batch_bytes)
    xr.testing.assert_allclose(solve(**KEYS, track="A", chunks=chunks), whole, atol=1e-9)


@pytest.mark.parametrize(
    ("lost", "length", "computed"),
    [
        ("0/2/0", 4, 3 * (1 + 4)),  # one point of each line is solved again, to find its modes
        ("0/1/0", 4, 3 * (1 + 8)),
        ("0/0/0", 4, 3 * 12),
        ("0/5/0", 1, 3 * 12),  # the chunk before holds no good point to start from
    ],
)
def test_a_line_resumes_where_it_stopped(backend, monkeypatch, lost, length, computed):
    workflow = {
        "workflow": "floquet",
        **KEYS,
        "track": "A",
        "chunks": {"b": 1, "A": length, "c": 3},
    }
    options = {"output": "out.zarr", "cluster": "direct", "backend": backend, "quiet": True}
    whole = gpuflow.sweep(workflow, **options).load()
    Path("out.zarr/status/c", lost).unlink()
    sizes, solve = [], HamiltonianSolver.solve
    monkeypatch.setattr(
        HamiltonianSolver, "solve", lambda s, x: sizes.append(len(x.points)) or solve(s, x)
    )
    xr.testing.assert_allclose(gpuflow.sweep(workflow, **options), whole, atol=1e-9)
    assert sum(sizes) == computed
