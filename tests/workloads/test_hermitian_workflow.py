"""`workflow: eig` with a metric, only the lowest levels, a sector or entanglement."""

from functools import reduce

import numpy as np
import pytest
import scipy.linalg
import xarray as xr
from commands import sweep
from matrices import dagger, normal

import gpuflow

PAULI = {"x": [[0, 1], [1, 0]], "y": [[0, -1j], [1j, 0]], "z": [[1, 0], [0, -1]]}
CHAIN = "chain(6, sx, sx) + chain(6, sy, sy) + delta*chain(6, sz, sz) + 0.3*site(sz, 0, 6)"
SECTOR = [{"operator": "chain(6, sz)", "value": 2}]


def run(backend="numpy", output=None, **keys):
    workflow = {"workflow": "eig", "structure": "hermitian", **keys}
    return gpuflow.sweep(workflow, backend=backend, output=output, cluster="direct", quiet=True)


def on_sites(axis, *sites):
    return reduce(np.kron, [PAULI[axis] if k in sites else np.eye(2) for k in range(6)])


def pencil(shape, metric_shape):
    a, b = normal((*shape, 5, 5)), normal((*metric_shape, 5, 5), "complex128", seed=1)
    return a + dagger(a), b @ dagger(b) + np.eye(5)


@pytest.mark.parametrize("shapes", [((3, 2), (3, 2)), ((3, 2), ()), ((2,), (3, 1))])
def test_a_stack_of_metrics_broadcasts(backend, shapes):
    a, metrics = pencil(*shapes)
    np.save("metrics.npy", metrics)
    result = run(backend, input=a, metric="metrics.npy", lowest=2, save="vectors")
    a, metrics = np.broadcast_arrays(a, metrics)
    expected = [scipy.linalg.eigvalsh(a[k], metrics[k])[:2] for k in np.ndindex(3, 2)]
    np.testing.assert_allclose(result.eigenvalue.values.reshape(6, 2), expected, atol=1e-12)
    vectors = result.eigenvector.values
    assert abs(dagger(vectors) @ metrics @ vectors - np.eye(2)).max() < 1e-12


def test_a_swept_metric_is_flagged_where_it_is_not_fit():
    done = sweep(
        "workflow: eig\nstructure: hermitian\nsweep: {s: [0.5, 2, 0.9999999999]}\n"
        "matrix: sx\nmetric: 1 + s*sx\n"
    )
    result = xr.open_zarr("case.zarr")
    assert (done.exit_code, result.status.values.tolist()) == (3, [1, 3, 2])
    assert "positive definite" in done.output
    assert "condition number" in done.output
    np.testing.assert_allclose(result.eigenvalue[0], [-1 / 0.5, 1 / 1.5])


def test_the_lowest_levels_are_tracked_through_a_crossing_in_a_metric(backend):
    keys = {"sweep": {"x": {"start": -1, "stop": 1, "num": 20}}, "track": "x", "lowest": 2}
    keys["operators"] = {"S": [[1, 0.7, 0], [0, 1, 0.2], [0.1, 0, 3]]}
    matrix = "dag(S) @ [[x, 0, 0], [0, -x, 0], [0, 0, 5]] @ S"
    result = run(backend, matrix=matrix, metric="dag(S) @ S", chunks={"x": 6}, **keys)
    np.testing.assert_allclose(result.eigenvalue, np.outer(result.x, [1, -1]), atol=1e-12)
    np.testing.assert_allclose(result.overlap, 1)


def test_a_sector_with_vectors_observables_and_entanglement(backend):
    keys = {"sweep": {"delta": [0.4, 1.3]}, "matrix": CHAIN, "sector": SECTOR, "lowest": 3}
    keys |= {"expect": {"z": "site(sz, 1, 6)"}, "entanglement": {"half": [0, 1]}}
    result = run(backend, save="vectors", **keys).sel(delta=1.3)
    bonds = {axis: sum(on_sites(axis, k, k + 1) for k in range(5)) for axis in "xyz"}
    h = bonds["x"] + bonds["y"] + 1.3 * bonds["z"] + 0.3 * on_sites("z", 0)
    inside = np.eye(64)[:, sum(on_sites("z", k) for k in range(6)).diagonal() == 2]
    values, vectors = (x[..., :3] for x in np.linalg.eigh(inside.T @ h @ inside))
    vectors = inside @ vectors
    np.testing.assert_allclose(result.eigenvalue, values, atol=1e-12)
    np.testing.assert_allclose(
        abs(dagger(vectors) @ result.eigenvector.values), np.eye(3), atol=1e-11
    )
    np.testing.assert_allclose(
        result.z, on_sites("z", 1).diagonal() @ abs(vectors) ** 2, atol=1e-11
    )
    weights = np.linalg.svdvals(vectors.T.reshape(3, 4, 16)) ** 2
    np.testing.assert_allclose(result.half, scipy.special.entr(weights).sum(axis=1), atol=1e-11)


def test_a_real_matrix_has_complex_vectors_in_a_sector_of_momentum(backend):
    shift = np.roll(np.eye(3), 1, axis=0)
    sector = [{"operator": "P", "value": "exp(2j*pi/3)"}]
    result = run(
        backend, operators={"P": shift}, matrix="P + dag(P)", sector=sector, save="vectors"
    )
    vector = result.eigenvector.values[:, 0]
    np.testing.assert_allclose(shift @ vector, np.exp(2j * np.pi / 3) * vector, atol=1e-13)
    np.testing.assert_allclose([result.eigenvalue[0], np.linalg.norm(vector)], [-1, 1])


def test_a_sector_of_a_space_too_large_for_a_matrix(backend):
    sector = [{"operator": "chain(40, sz)", "value": 38}]
    result = run(backend, matrix="chain(40, sx, sx) + chain(40, sy, sy)", sector=sector, lowest=2)
    np.testing.assert_allclose(result.eigenvalue, -4 * np.cos(np.pi * np.array([1, 2]) / 41))


def test_a_point_that_leaves_the_sector_unseen_by_the_sample_is_flagged(backend, monkeypatch):
    monkeypatch.setattr("gpuflow.workloads.eig.sector.is_hermitian", lambda *_: True)
    keys = {"sweep": {"delta": [1], "g": [0, 1e-6]}, "sector": SECTOR, "save": "vectors"}
    with pytest.warns(UserWarning, match="leaves the sector"):
        result = run(backend, matrix=CHAIN + " + g*site(sx, 2, 6)", **keys).isel(delta=0)
    assert result.status.values.tolist() == [1, 3]
    assert result.eigenvalue.isnull().all("level").values.tolist() == [False, True]


@pytest.mark.parametrize("change", [{"lowest": 2}, {"metric": 3}, {"metric": None}])
def test_a_store_of_another_problem_is_not_resumed(change):
    keys = {"matrix": "jx(2)", "metric": 2, "lowest": 3, "output": "case.zarr"}
    run(**keys)
    with pytest.raises(gpuflow.WorkflowError, match=next(iter(change))):
        run(**keys | change)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"structure": "general", "lowest": 1}, "lowest: it needs structure: hermitian"),
        ({"structure": "unitary", "metric": 2}, "metric: it needs structure: hermitian"),
        ({"lowest": 5}, "only 4 levels"),
        ({"metric": "sx"}, "metric: it is 2 x 2, but the system is 4 x 4"),
        ({"metric": {"path": "m.npy"}}, "must be an expression"),
        ({"metric": 2, "entanglement": {"s": 0}}, "not orthonormal"),
        ({"entanglement": {"s": 0}, "dims": [2, 3]}, "dims: the sizes multiply to 6"),
        ({"entanglement": {"eigenvalue": 0}}, "another result"),
        ({"sector": [{"operator": "site(sz, 0, 2)", "value": 1}]}, "commute with matrix"),
        ({"matrix": None, "input": np.eye(4), "sector": SECTOR}, "goes with matrix"),
        (
            {"matrix": None, "input": np.eye(4), "metric": np.eye(3)},
            r"\(3, 3\) and the input's \(4, 4\)",
        ),
    ],
)
def test_what_is_refused(keys, cause):
    with pytest.raises(gpuflow.WorkflowError, match=cause):
        run(**{"matrix": "chain(2, sx)"} | keys)
