"""`workflow: eig`"""

import shutil

import numpy as np
import pytest
import xarray as xr
from commands import sweep
from matrices import assert_eigenvectors, dagger, normal, unitary, unmatched

import gpuflow

CROSSING = {
    "sweep": {"gap": [0, 0.3], "x": {"start": -1, "stop": 1, "num": 40}},
    "matrix": "x*sz + gap*sx",
    "structure": "hermitian",
    "track": "x",
    "expect": {"z": "sz", "raising": "sp"},
}


def run(backend="numpy", output=None, **keys):
    workflow = {"workflow": "eig", **keys}
    return gpuflow.sweep(workflow, backend=backend, output=output, cluster="direct", quiet=True)


def test_a_matrix_over_a_sweep(any_backend):
    a, b = normal((2, 6, 6), "complex128")
    result = run(
        any_backend,
        operators={"A": a, "B": b},
        sweep={"h": [0, 1, 5]},
        matrix="A + h*B",
        save=["vectors", "left_vectors"],
    )
    matrices = a + result.h.values[:, None, None] * b
    assert result.eigenvector.dims == result.left_eigenvector.dims == ("h", "basis", "level")
    assert_eigenvectors(matrices, result.eigenvalue.values, result.eigenvector.values)
    assert_eigenvectors(
        dagger(matrices), result.eigenvalue.values.conj(), result.left_eigenvector.values
    )
    assert (np.diff(result.eigenvalue.real) > 0).all()
    assert ("MAGMA" in result.solvers[0]) == (any_backend == "magma")


def test_floquet_on_every_back_end(any_backend):
    keys = {"parameters": {"omega": 1}, "sweep": {"A": [0.2, 1]}, "average": {"n": "number(6)"}}
    workflow = {"workflow": "floquet", "hamiltonian": "0.3*number(6)^2 + A*cos(t)*jx(5/2)", **keys}
    found, expected = (
        gpuflow.sweep(workflow, backend=name, cluster="direct") for name in (any_backend, "numpy")
    )
    xr.testing.assert_allclose(
        found[["quasienergy", "n", "status"]], expected[["quasienergy", "n", "status"]], atol=1e-7
    )


@pytest.mark.parametrize(
    ("matrix", "values"), [("sy", [-1, 1]), (3, [3]), ([[0, 1], [-4, 0]], [-2j, 2j])]
)
def test_one_point(backend, matrix, values):
    np.testing.assert_allclose(run(backend, matrix=matrix).eigenvalue, values, atol=1e-14)


def test_an_invalid_point_is_flagged_alone():
    done = sweep("workflow: eig\nsweep: {x: [1, 0, 2]}\nmatrix: sx/x\nsave: vectors\n")
    assert done.exit_code == 3
    assert "x = 0" in done.output
    result = xr.open_zarr("case.zarr")
    assert result.status.values.tolist() == [1, 3, 1]
    assert np.isnan(result.eigenvector[1]).all()
    np.testing.assert_allclose(result.eigenvalue[2], [-0.5, 0.5])


def test_tracked_levels_cross_only_where_the_gap_closes(backend):
    result = run(backend, **CROSSING)
    np.testing.assert_allclose(result.eigenvalue[0, :, 0], result.x, atol=1e-14)
    np.testing.assert_allclose(result.z[0, :, 0], 1, atol=1e-14)
    energy = np.hypot(result.x, 0.3)
    np.testing.assert_allclose(result.eigenvalue[1, :, 0], -energy, atol=1e-14)
    np.testing.assert_allclose(result.z[1, :, 0], -result.x / energy, atol=1e-14)
    assert (result.z.dtype, result.raising.dtype) == (float, complex)
    assert result.overlap.min() > 0.99


def test_tracked_unitary_levels_go_round_the_circle(backend):
    axis = {"x": {"start": 0.1, "stop": 6, "num": 30}}
    result = run(backend, sweep=axis, matrix="exp(1j*x*sx)", structure="unitary", track="x")
    np.testing.assert_allclose(result.eigenvalue[:, 0], np.exp(-1j * result.x), atol=1e-13)


def test_tracking_resumes_in_the_middle_of_a_line(backend):
    keys = CROSSING | {"chunks": {"x": 5}}
    whole = run(backend, "out.zarr", **keys).load()
    shutil.copytree("out.zarr", "cut.zarr", ignore=shutil.ignore_patterns("6", "7"))
    assert (xr.open_zarr("cut.zarr").status == 0).any()
    xr.testing.assert_allclose(run(backend, "cut.zarr", **keys), whole, atol=1e-13)


def test_a_later_matrix_without_the_structure_is_invalid(backend, monkeypatch):
    monkeypatch.setattr("gpuflow.workloads.common.matrices._SAMPLE_MATRICES", 2)
    u = unitary((5, 3, 3))
    u[3] *= 2
    result = run(backend, input=u, structure="unitary")
    assert result.status.values.tolist() == [1, 1, 1, 3, 1]
    assert unmatched(result.eigenvalue.values[4], np.linalg.eigvals(u[4])) < 1e-13


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("", "needs either matrix or input"),
        ("matrix: sx\ninput: a.npy", "needs either matrix or input"),
        ("matrix: t*sx", "without t"),
        ("matrix: [[1, 2, 3], [4, 5, 6]]", "must be square, but are 2 x 3"),
        ("input: {random: [4, 3, 2]}", "must be square, but are 3 x 2"),
        ("input: {random: [4, 3, 3]}\nstructure: unitary", "not unitary at batch[0]"),
        ("sweep: {x: [0, 1]}\nmatrix: sz + x*sp\nstructure: hermitian", "not hermitian at x = 1"),
        ("matrix: sx\nstructure: symmetric", "must be 'general', 'hermitian' or 'unitary'"),
        ("sweep: {x: [1]}\nmatrix: x*sx\ntrack: x", "structure: hermitian or unitary"),
        ("matrix: sx\nstructure: unitary\ntrack: x", "must name an axis"),
        ("matrix: sx\nstructure: unitary\nexpect: {z: eye(3)}", "it is 3 x 3"),
        ("matrix: sx\nstructure: unitary\nexpect: {eigenvalue: sz}", "another result"),
        ("input: {random: [3, 3]}\nsweep: {x: [1]}", "goes with matrix"),
        ("sweep: {level: [1]}\nmatrix: sx", "a dimension of the results"),
    ],
)
def test_refusals(keys, cause):
    done = sweep(f"workflow: eig\n{keys}\n")
    assert (done.exit_code, cause in done.output) == (2, True), done.output
