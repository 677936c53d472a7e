"""Axes that change a size, and `converge`."""

import numpy as np
import pytest
import xarray as xr
from commands import sweep

import gpuflow
from gpuflow import WorkflowError
from gpuflow.engine.plan import Worker, chunk_shape, plan_tasks
from gpuflow.engine.store.creation import layout_of
from gpuflow.launch import requested
from gpuflow.options import Options

CHAIN = "chain(L, sz, sz) + (g + cos(omega*t))*chain(L, sx) + 0.3*site(sz, 0, L)"
SIZED = {
    "floquet": {"hamiltonian": CHAIN, "track": "g", "expect": {"z": "site(sz, 0, L)"}},
    "evolve": {
        "hamiltonian": CHAIN,
        "initial": "ket(2^L, 0)",
        "duration": "L/2",
        "times": 3,
        "expect": {"z": "[site(sz, i, L) for i in range(L)]"},
    },
}
CAVITY = {
    "workflow": "steady",
    "parameters": {"levels": 4},
    "operators": {"a": "destroy(levels)"},
    "sweep": {"drive": [0.01, 1.0]},
    "hamiltonian": "drive*(a + dag(a))",
    "collapse": ["a"],
    "expect": {"photons": "dag(a)*a"},
    "converge": {"up_to": {"levels": 60}},
}


@pytest.mark.parametrize("workflow", SIZED)
def test_each_size_is_as_in_a_run_of_its_own(solve, workflow):
    keys, g = SIZED[workflow] | {"workflow": workflow}, {"g": [0.2, 0.3]}
    parameters = {"omega": 5, "dim": "2^L", "gL": "g*(L - 2)"}
    result = solve(**keys, parameters=parameters, sweep=g | {"L": [3, 2]})
    assert result.dim.values.tolist() == [8, 4]
    np.testing.assert_array_equal(result.gL, [[0.2, 0], [0.3, 0]])
    for size in (2, 3):
        alone = solve(**keys, parameters={"omega": 5, "L": size}, sweep=g).z.values
        padded = result.z.sel(L=size).values
        np.testing.assert_array_equal(padded[..., : alone.shape[-1]], alone)
        assert np.isnan(padded[..., alone.shape[-1] :]).all()
    assert workflow != "evolve" or result.time.values.tolist() == [0, 0.5, 1]


def test_a_sector_and_a_table_can_set_sizes(solve):
    rows = {"row": {"table": {"n": [2, 4, 3], "x": [1, 2, np.nan]}}}
    result = solve(workflow="eig", structure="hermitian", sweep=rows, matrix="x*diag(range(n))")
    assert result.status.values.tolist() == [1, 1, 3]
    np.testing.assert_array_equal(result.eigenvalue[:2], [[0, 1, np.nan, np.nan], [0, 2, 4, 6]])
    keys = {"matrix": "chain(4, sz, sz)", "sector": [{"operator": "chain(4, sz)", "value": "m"}]}
    result = solve(workflow="eig", structure="hermitian", sweep={"m": [0, 2, 4]}, **keys)
    assert result.eigenvalue.count("level").values.tolist() == [6, 4, 1]


def test_a_function_gets_each_size():
    @gpuflow.workload(outputs={"d": ("k",)}, batched=False)
    def diagonal(h):
        return {"d": np.diagonal(h).real}

    workflow = {"workflow": diagonal, "operators": {"h": "diag(range(n))"}, "sweep": {"n": [1, 3]}}
    result = gpuflow.sweep(workflow, cluster="direct", quiet=True)
    np.testing.assert_array_equal(result.d, [[0, np.nan, np.nan], [0, 1, 2]])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"sweep": {"n": [2, 3]}, "track": "n"}, "cannot run along n"),
        ({"sweep": {"n": [2, 2.5]}}, "only an axis of whole numbers"),
        ({"sweep": {"n": [2, 0]}}, r"but is 0 \(for value 2 of n\)"),
        ({"sweep": {"n": [2, 3], "k": {"start": 0, "stop": 1, "num": "n"}}}, "depends on n"),
        ({"sweep": {"n": {"start": 1, "stop": 300, "step": 1}}}, "300 sizes"),
    ],
)
def test_refusals(solve, keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        solve(workflow="eig", structure="hermitian", matrix="eye(n)", **keys)


def test_tasks_follow_each_size_and_start_with_the_dearest():
    axes = {"g": {"start": 0, "stop": 1, "num": 64}, "L": [2, 10]}
    workflow = {"workflow": "eig", "sweep": axes, "matrix": "g*chain(L, sx)"}
    with requested(workflow, Options(cluster="direct")) as request:
        layout = layout_of(request.workload, chunk_shape(request.workload, {}))
        tasks = list(plan_tasks(request.workload, layout, [Worker("numpy", "", 1, 2**30)]).tasks())
    sizes = [{layout.corner(chunk)["L"] for chunk in task} for task in tasks]
    assert sizes == [{1}] * 16 + [{0}] * 2
    assert sorted(chunk for task in tasks for chunk in task) == list(range(32))


def test_a_further_size_reuses_the_others():
    text = "workflow: eig\nparameters: {n: L + 1}\nsweep: {L: [1, 2]}\nmatrix: diag(range(n))\n"
    assert sweep(text).exit_code == 0
    more = sweep(text.replace("[1, 2]", "[3, 2]"), "-o", "b.zarr", "--reuse", "case.zarr")
    assert "1 point reused" in more.output
    np.testing.assert_array_equal(xr.open_zarr("b.zarr").eigenvalue.real[1], [0, 1, 2, np.nan])


def test_each_point_gets_the_size_that_it_needs(solve):
    result = solve(**CAVITY)
    np.testing.assert_allclose(result.photons, 4 * result.drive**2, atol=1e-6)
    assert result.levels[0] < 15 < result.levels[1]
    assert (result.truncation_error <= 1e-6).all()
    short = solve(**CAVITY | {"converge": {"up_to": {"levels": 12}}})
    assert (short.status.values.tolist(), int(short.levels[1])) == ([1, 2], 12)


def test_a_resonance_with_a_higher_level_is_not_taken_for_convergence(solve):
    """Level 4 is degenerate with 0, and the sizes 2 and 4 agree without it."""
    keys = {
        "workflow": "evolve",
        "operators": {"a": "destroy(n)", "N": "dag(a)*a"},
        "hamiltonian": "N*(4 - N) + 0.05*(a + dag(a))",
        "initial": "ket(n, 0)",
        "duration": 1e6,
        "expect": {"empty": "diag(ket(n, 0))"},
        "tolerance": 1e-4,
    }
    small, larger, whole = (solve(**keys, parameters={"n": n}).empty for n in (2, 4, 16))
    assert abs(small - larger) < 5e-3 < abs(larger - whole)
    result = solve(**keys, parameters={"n": 2}, converge={"up_to": {"n": 30}, "within": 5e-3})
    assert (result.status, float(result.empty)) == (1, pytest.approx(float(whole), abs=5e-3))


def test_a_faint_second_stable_state_is_not_taken_for_convergence(solve):
    """The sizes 19, 26 and 36 agree, since the bright state needs over 40 levels."""
    keys = CAVITY | {"sweep": {}, "converge": {"up_to": {"levels": 71}}}
    keys["hamiltonian"] = "2.7475*dag(a)*a - 0.05*dag(a)^2*a^2 + 3.88*(a + dag(a))"
    found = solve(**keys | {"parameters": {"levels": 14}})
    fixed = solve(**keys | {"parameters": {"levels": 80}, "converge": None})
    assert float(found.photons) == pytest.approx(float(fixed.photons), rel=1e-6)


def test_tracked_levels_converge_in_every_stretch_of_a_line(solve):
    keys = {
        "workflow": "eig",
        "structure": "hermitian",
        "parameters": {"n": 4},
        "sweep": {"f": [0, 0.01, 1, 1.5]},
        "chunks": {"f": 1},
        "matrix": "dag(destroy(n))*destroy(n) + f*(destroy(n) + dag(destroy(n)))",
    }
    result = solve(**keys, lowest=1, track="f", converge={"up_to": {"n": 100}})
    np.testing.assert_allclose(result.eigenvalue[:, 0], -(result.f**2), atol=1e-6)
    assert (result.status == 1).all()
    with pytest.raises(WorkflowError, match="it needs lowest"):
        solve(**keys, converge={"up_to": {"n": 100}})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"save": "state"}, "state runs over the basis"),
        ({"converge": {"up_to": {"level": 9}}}, "did you mean 'levels'"),
        ({"converge": {"up_to": {"levels": 4}}}, "over the parameter's value of 4"),
        ({"converge": {"upto": {"levels": 9}}}, "did you mean 'up_to'"),
        ({"expect": {"p": "[diag(ket(levels, k)) for k in range(levels)]"}}, "shape of p changes"),
    ],
)
def test_what_cannot_converge_is_refused(solve, keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        solve(**CAVITY | keys)
