"""`states`, `dims`, `entanglement` and `unfolded`, against NumPy on the saved modes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import sweep
from scipy.optimize import linear_sum_assignment

import gpuflow
from gpuflow.linalg.assignment import best_matches

PAIR = {
    "parameters": {"omega": 0.9},
    "operators": {
        "a": "kron(destroy(3), eye(2))",
        "b": "kron(eye(3), destroy(2))",
        "H0": "w*dag(a)*a + 2*dag(b)*b + 0.1*(a + dag(a))*(b + dag(b))",
    },
    "sweep": {"w": {"start": 1.5, "stop": 2.6, "num": 12}},
    "hamiltonian": "H0 + 0.2*cos(omega*t)*(a + dag(a))",
    "dims": [3, 2],
}
EVERYTHING = {
    "expect": {"n": "dag(a)*a"},
    "entanglement": {"s": [1]},
    "harmonics": {"x": "b"},
    "save": ["modes", "unfolded", "average_energy"],
}


def test_states_keep_the_best_matches(solve):
    whole, kept = (
        solve(**PAIR, **EVERYTHING),
        solve(**PAIR, **EVERYTHING, states=[[1, 0], [0, 1], [2, 1]]),
    )
    assert kept.state.values.tolist() == ["1,0", "0,1", "2,1"]
    for k in range(12):
        weights = abs(whole.modes[k].values) ** 2
        levels = linear_sum_assignment(weights, maximize=True)[1][[2, 1, 5]]
        np.testing.assert_allclose(kept.overlap[k], weights[[2, 1, 5], levels], atol=1e-12)
        expected = whole.isel(w=k, level=levels, other_level=levels)
        xr.testing.assert_allclose(kept.isel(w=k).drop_vars(["overlap", "state"]), expected)
    zones = (whole.unfolded_quasienergy - whole.quasienergy) / 0.9
    np.testing.assert_allclose(zones, zones.round(), atol=1e-12)
    assert abs(whole.unfolded_quasienergy - whole.average_energy).max() <= 0.45


def test_tracking_starts_from_the_labels_and_resumes(backend):
    workflow = {
        "workflow": "floquet",
        **PAIR,
        "states": [[1, 0]],
        "expect": {"n": "dag(a)*a"},
        "chunks": {"w": 4},
    }
    options = {"backend": backend, "cluster": "direct"}
    labelled = gpuflow.sweep(workflow, **options)
    tracked = gpuflow.sweep(workflow | {"track": "w"}, output="a.zarr", **options).load()
    assert tracked.overlap[0] == labelled.overlap[0]
    assert tracked.n[-1] < 0.2 < 0.8 < labelled.n[-1]  # the level goes round the avoided crossing
    Path("a.zarr/status/c/2").unlink()
    shutil.rmtree("a.zarr/n/c/2")
    resumed = gpuflow.sweep(workflow | {"track": "w"}, output="a.zarr", **options)
    xr.testing.assert_allclose(resumed, tracked)


def test_interpolated_as_stepped(solve, eager_interpolation):
    keys = PAIR | {
        "sweep": {"w": {"start": 1.5, "stop": 1.8, "num": 100}},
        "states": [[1, 0], [0, 1]],
        "entanglement": {"s": 0},
        "save": "unfolded",
    }
    fast = solve(**keys)
    assert any("100 interpolated" in method for method in fast.attrs["solvers"])
    xr.testing.assert_allclose(
        fast.drop_vars("error"), solve(**keys, interpolate=False).drop_vars("error"), atol=1e-6
    )


@pytest.mark.parametrize("factors", [[0], [3, 0], [0, 1, 3], [], [-1, 1]])
def test_entanglement_of_a_chain_in_a_sector(solve, factors):
    steps = [
        {"hamiltonian": "chain(4, sz, sz) + 0.3*chain(4, sz)", "duration": 0.8},
        {"kick": "0.6*chain(4, sx)"},
    ]
    result = solve(
        steps=steps,
        sector=[{"operator": "reflection(4)", "value": -1}],
        entanglement={"s": factors},
        save="modes",
    )
    for mode, found in zip(result.modes.values.T, result.s.values, strict=True):
        matrix = np.moveaxis(mode.reshape(2, 2, 2, 2), factors, range(len(factors))).reshape(
            2 ** len(factors), -1
        )
        weights = np.linalg.svdvals(matrix) ** 2 + 1e-300
        assert found == pytest.approx(-(weights * np.log(weights)).sum(), abs=1e-12)


def test_states_in_a_sector(solve):
    keys = {
        "parameters": {"omega": 9},
        "hamiltonian": "chain(3, sz, sz) + 0.37*chain(3, sz) + 0.2*cos(omega*t)*chain(3, sx)",
        "sector": [{"operator": "reflection(3)", "value": -1}],
    }
    result = solve(**keys, states=[[0, 0, 1], [1, 1, 0]])
    np.testing.assert_allclose(result.quasienergy, [0.37, -0.37], atol=0.01)
    assert (result.overlap > 0.99).all()
    for states, words in (
        ([[0, 1, 0]], "lies outside the sector"),
        ([[0, 0, 1], [1, 0, 0]], "the same state as 0,0,1"),
    ):
        with pytest.raises(gpuflow.WorkflowError, match=words):
            solve(**keys, states=states)
    with pytest.raises(gpuflow.WorkflowError, match="its symmetries mix them"):
        solve(
            steps=[{"kick": "chain(3, sz)"}],
            sector=[{"operator": "chain(3, sx)^2 + chain(3, sy)^2 + chain(3, sz)^2", "value": 3}],
            states=[[0, 0, 1]],
        )


def test_a_qobj_brings_its_dims(solve):
    qutip = pytest.importorskip("qutip")
    h = qutip.tensor(qutip.num(3), qutip.qeye(2)) + 0.1 * qutip.tensor(qutip.qeye(3), qutip.num(2))
    result = solve(parameters={"omega": 9}, operators={"H": h}, hamiltonian="H", states=[[2, 1]])
    assert result.quasienergy.item() == pytest.approx(2.1)


def test_the_summary_names_a_small_overlap():
    text = "workflow: floquet\nparameters: {T: 1}\nsweep: {g: [0.01, 0.9]}\nhamiltonian: jz(1)/9 + g*jx(1)\nstates: [1, 0]"
    first, again = sweep(text).output, sweep(text).output
    overlap = xr.open_zarr("case.zarr").overlap.values
    level = overlap[1].argmin()
    line = f"the smallest overlap is {overlap.min():.2g}, for level {level} (state {1 - level}) at g = 0.9"
    assert line in first
    assert line in again
    assert (
        "overlap"
        not in sweep(text, "--overwrite", "--set", "sweep.g=[0.01]")
        .output.partition("Open")[0]
        .partition("Done")[2]
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dims": [2, 2]}, "dims: the sizes multiply to 4, but the system has 6"),
        (
            {"states": [[3, 0]]},
            "states.0: the level of factor 0 must be a whole number from 0 to 2",
        ),
        ({"states": [[0, 0], [0, 0]]}, "states.1: it is given twice"),
        ({"states": [[0, 0]], "dims": None}, "give their sizes as dims"),
        ({"states": []}, "at least one state"),
        ({"states": [[0, 0]], "expect": {"state": "a"}}, "'state' is an axis or a coordinate"),
        ({"states": [[0, 0]], "collapse": ["a"]}, "has a steady state instead"),
        ({"entanglement": {"s": [0, 0]}}, "entanglement.s: a factor is listed twice"),
        ({"entanglement": {"s": [2]}}, "from -2 to 1"),
        ({"entanglement": {"s": [0]}, "dims": None}, "give its factors' sizes as dims"),
        (
            {
                "entanglement": {"s": [0]},
                "dims": None,
                "hamiltonian": "chain(4, sz) + chain(2, number(4))",
            },
            "dims: this key is needed",
        ),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(gpuflow.WorkflowError, match=words):
        gpuflow.sweep({"workflow": "floquet", **PAIR, **changes}, dry_run=True)


@pytest.mark.parametrize("size", [2, 7, 20])
def test_the_assignment_kernel_finds_the_largest_total(with_kernels, size):
    weights = np.random.default_rng(size).random((900, size, size)) ** 3
    weights[:50] = weights[:50].round(1)  # ties
    weights[50] = np.nan
    matches = with_kernels.to_host(best_matches(with_kernels.xp.asarray(weights), with_kernels))
    assert (np.sort(matches) == np.arange(size)).all()
    for matrix, columns in zip(np.nan_to_num(weights), matches, strict=True):
        best = matrix[linear_sum_assignment(matrix, maximize=True)].sum()
        assert matrix[np.arange(size), columns].sum() == pytest.approx(best, abs=1e-12)
