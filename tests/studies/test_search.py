"""`find`: minima, roots and fits."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import sweep, write

import gpuflow
from gpuflow import WorkflowError
from gpuflow.engine.tasks import checkpoints
from gpuflow.studies.search.descent import Descent

LINE = """\
workflow: eig
structure: hermitian
parameters: {a: 1, b: 0}
sweep: {row: {table: t.csv}, scale: [1, 2]}
matrix: (a + b*x)*eye(1)
find: {vary: {a: [-9, 9], b: [-9, 9]}, fit: (eigenvalue - scale*y)/0.5, over: row}
"""


def search(value, start, goal="minimize", bounds=(-2, 2), sweep=None, **keys):
    """Of an expression, which a matrix of one entry passes through the solver."""
    find = {"vary": {name: list(bounds) for name in start}, goal: keys.pop("of", "eigenvalue[0]")}
    workflow = {"workflow": "eig", "structure": "hermitian", "matrix": value, "parameters": start}
    workflow |= {"find": find | keys, "sweep": sweep}
    return gpuflow.sweep(workflow, cluster="direct", backend="numpy", quiet=True)


def test_every_point_has_its_own_search():
    c = np.linspace(-1, 1.5, 6)
    result = search("(c - x)^2 + 100*(y - x^2)^2", {"x": -1.2, "y": 1}, sweep={"c": c})
    np.testing.assert_allclose([result.x[:5], result.y[:5]], [c[:5], c[:5] ** 2], atol=1e-5)
    assert (result.y[5], (result.status == 1).all()) == (2, True)
    np.testing.assert_array_equal(result.objective, result.eigenvalue[:, 0])


@pytest.mark.parametrize(
    ("value", "start", "least"),
    [
        ("x^2 + cos(3*y)", {"x": 1, "y": 0}, -1),
        ("x*y", {"x": 0, "y": 0}, -4),
        ("x^3", {"x": 0}, -8),
        ("-(x + 2)^2", {"x": -2}, -16),
        ("abs(x - 0.3) + x/2", {"x": 1}, 0.15),
        ("1e-20*(x - 1)^2", {"x": 0}, 0),
        ("sum((x[k] - 1)^2*2^k for k in range(7)) + cos(3*x[7])", {"x": [0] * 8}, -1),
        (
            "sum((x[k] - k)^2 + (x[k] - x[k - 1])^2*(k == 1) for k in range(8))",
            {"x": [0] * 8},
            55 + 1 / 3,
        ),
    ],
)
def test_a_minimum_is_found_past_saddles_and_on_bounds(value, start, least):
    result = search(value, start)
    assert result.status == 1
    assert result.objective == pytest.approx(least, abs=1e-5 if least else 1e-30)


@pytest.mark.parametrize(
    ("value", "goal", "cause"),
    [
        ("x + 2 if x < 0.3 else x", "minimize", "jump"),
        ("x - 1 if x < 0.3 else x", "zero", "jump|no root"),
        ("x - 0.3001 if x < 0.3 else x", "zero", "jump|no root"),
        ("1/(x - 0.3)", "zero", "no root"),
        ("x^2 + 1e-3", "zero", "no root"),
        ("x - 3", "zero", "no root"),
        ("max(x - 1.5, 0)", "zero", "no single root"),
        ("sqrt(x - 0.3)*0 + x + 1j*max(0.3 - x, 0)*x^2", "minimize", "flagged points"),
    ],
)
def test_a_search_that_fails_says_why(value, goal, cause):
    with pytest.warns(UserWarning, match=cause):
        assert search(value, {"x": 1}, goal).status == 2


def test_many_numbers_do_not_end_well_at_a_jump():
    value = "sum(x[k]^2 for k in range(8)) + 10*(x[0] < 0.5)"
    assert search(value, {"x": [1] * 8}).status == 2


def test_a_root_is_found_beyond_a_turning_point_and_in_two_numbers():
    assert search("x^3 - x + 1", {"x": 1}, "zero").x == pytest.approx(-1.324717957, abs=1e-8)
    assert search("(x - 0.3)^2", {"x": 1}, "zero").x == pytest.approx(0.3, abs=1e-5)
    result = search("x*y", {"x": 1, "y": 0.2}, "zero", of=["1e6*(eigenvalue[0] - 0.5)", "x - 2*y"])
    assert (result.status, result.x, result.y) == (1, pytest.approx(1), pytest.approx(0.5))


def test_over_takes_the_mean_and_below_ends_early():
    result = search("(x - c)^2", {"x": 1}, sweep={"c": [0, 0.2, 0.7]}, over="c")
    assert (result.x.dims, result.x, result.status.dims) == ((), pytest.approx(0.3), ("c",))
    assert 0.01 < search("x^2", {"x": 2}, below=1).objective < 1


@pytest.mark.parametrize("keys", [{}, {"states": [0, 1]}, {"track": "c"}])
def test_levels_keep_their_identity(solve, keys):
    """The upper level leaves the zone at x = 0.62, and in sorted order the gap would fall."""
    find = {"vary": {"x": [0, 1]}, "zero": "quasienergy[1] - quasienergy[0] - c"}
    keys = keys | {"parameters": {"x": 0.1, "omega": 2}, "find": find}
    result = solve(**keys, hamiltonian="diag([-x, x^2 + x])", sweep={"c": [1.25, 2.61]})
    np.testing.assert_allclose(result.x, [0.5, 0.9], atol=1e-7)
    np.testing.assert_allclose(result.quasienergy[1], [-0.9, 1.71 - 2], atol=1e-7)


def test_a_search_passes_a_true_crossing_and_follows_an_avoided_one(solve):
    find = {"vary": {"x": [-1, 1]}, "minimize": "(eigenvalue[0] - 0.5)^2"}
    keys = {"workflow": "eig", "structure": "hermitian", "parameters": {"x": -0.8}, "find": find}
    result = solve(**keys, matrix="x*sz + g*sx", sweep={"g": [0, 0.01]})
    np.testing.assert_allclose(result.x, [0.5, 0], atol=1e-5)


def test_a_fit_has_the_errors_of_linear_regression_and_leaves_out_a_bad_row():
    write("x,y\n5,\n0,1\n1,2.5\n2,2.9\n3,4.4\n", "t.csv")
    assert sweep(LINE).exit_code == 3
    result, design = xr.open_zarr("case.zarr").sel(scale=2), np.vander(range(4), 2, True) / 0.5
    values, (squares,), *_ = np.linalg.lstsq(design, np.array([1, 2.5, 2.9, 4.4]) * 4)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    found = [result[x] for x in ("a", "b", "a_error", "b_error", "objective")]
    np.testing.assert_allclose(found, [*values, *errors, squares], rtol=1e-6)
    assert result.status.values.tolist() == [3, 1, 1, 1, 1]
    assert "nothing left" in sweep(LINE).output
    assert gpuflow.status("case.zarr")["good"] == 8


def test_a_fit_is_reused_only_with_all_its_rows():
    write("x,y\n0,1\n1,2.5\n2,2.9\n", "t.csv")
    assert sweep(LINE).exit_code == 0
    more = sweep(LINE.replace("[1, 2]", "[2, 30]"), "-o", "b.zarr", "--reuse", "case.zarr").output
    assert "3 points reused" in more
    assert "1 search ended on a bound" in more
    assert xr.open_zarr("b.zarr").b[0] == pytest.approx(1.9)
    write("x,y\n0,1\n1,2.5\n", "t.csv")
    assert sweep(LINE, "-o", "c.zarr", "--reuse", "case.zarr").exit_code == 2


@pytest.mark.parametrize("model", ["x*y*c", "(x + y)*c", "x*c + 0*y", "exp(x*c)/exp(y*c)"])
def test_parameters_that_the_data_cannot_tell_apart(model):
    keys = {"of": "eigenvalue - c - 0.1", "over": "c", "sweep": {"c": [0.1, 0.2, 0.5]}}
    with pytest.warns(UserWarning, match="apart"):
        assert (search(model, {"x": 1, "y": 0.7}, "fit", **keys).status == 2).all()


def test_a_fit_to_tracked_levels_over_the_tracked_axis(solve):
    find = {"vary": {"a": [0.1, 3]}, "fit": "eigenvalue[0] - 2*s*x", "over": "x"}
    keys = {"workflow": "eig", "structure": "hermitian", "matrix": "a*x*sz", "find": find}
    axes = {"x": [-1, -0.5, 0.5], "s": [1, 0.5]}
    np.testing.assert_allclose(solve(**keys, parameters={"a": 1}, sweep=axes, track="x").a, [2, 1])


def test_a_pulse_of_many_controls(solve):
    result = solve(
        workflow="evolve",
        parameters={"w": [0.2] * 12},
        hamiltonian="0.3*sz + samples(w, t/6, 'hold')*sx",
        duration=6,
        gate={"target": "sx", "states": [0, 1]},
        find={"vary": {"w": [-1, 1]}, "minimize": "infidelity", "below": 1e-8},
    )
    assert (result.status, result.infidelity < 1e-8, result.w.dims) == (1, True, ("w_index",))
    assert any("the adjoint" in x for x in result.solvers)


def test_a_start_outside_its_bounds():
    with pytest.raises(WorkflowError, match="x = 3 under parameters, is outside the bounds"):
        search("x^2", {"x": 3})
    with pytest.warns(UserWarning, match="outside its bounds"):
        result = search("x^2", {"x": "c"}, sweep={"c": [1, 3]})
    assert (result.status.values.tolist(), bool(np.isnan(result.x[1]))) == ([1, 3], True)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"fit": "x"}, "exactly one"),
        ({"of": "[x, x]"}, "one real number, but is a list of 2"),
        ({"goal": "zero", "of": ["x", "x"]}, "one real number for each of the 1"),
        ({"over": "d"}, "must name axes"),
        ({"bounds": (2, 1)}, "must rise"),
        ({"vary": {"c": [0, 1]}}, "not an axis"),
    ],
)
def test_refusals(keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        search("x*c", {"x": 1}, sweep={"c": [1, 2]}, **keys)


def test_an_interrupted_search_goes_on_where_it_was(monkeypatch):
    text = LINE[: LINE.index("sweep")] + "matrix: (1 + a)^2 + 100*(b - a^2)^2\n"
    text += "find: {vary: {a: [-2, 2], b: [-2, 2]}, minimize: 'eigenvalue[0]'}\n"
    steps, tried, most = [], Descent.tried, [np.inf]

    def counted(self, searches, places):
        if len(steps) >= most[0]:
            raise KeyboardInterrupt
        steps.append(places)
        return tried(self, searches, places)

    monkeypatch.setattr(Descent, "tried", counted)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoints, "_MOST_SHARE_OF_TIME", np.inf)
    assert sweep(text, "-o", "whole.zarr").exit_code == 0
    whole, steps[:], most[0] = steps[:], [], 10
    assert sweep(text).exit_code == 130
    most[0] = np.inf
    assert sweep(text).exit_code == 0
    np.testing.assert_array_equal(steps, whole)
    assert not list(Path("case.zarr").rglob("*.npz"))


@pytest.mark.parametrize(
    "keys",
    [
        "sweep: {row: {table: t.csv}, n: [2, 3]}\nparameters: {x: 0}",
        "sweep: {y: [1, 2, 3, 4]}\nparameters: {x: 0, n: 2}\nconverge: {up_to: {n: 9}}",
    ],
)
def test_each_kind_of_study_resumes_to_the_same_result(keys):
    write("y\n1\n2\n", "t.csv")
    axis = "row" if "row" in keys else "y"
    text = f"workflow: eig\nstructure: hermitian\nlowest: 1\n{keys}\nchunks: {{{axis}: 1}}\n"
    text += "matrix: diag(range(n)) + (x - 1/y)^2\nderivatives: {d: {of: eigenvalue, by: x}}\n"
    text += "find: {vary: {x: [0, 2]}, zero: d}\n"
    assert sweep(text).exit_code == 0
    whole = xr.open_zarr("case.zarr").load()
    np.testing.assert_allclose(whole.x * whole.y, 1, atol=1e-6)
    for name in ("status", "x"):
        max(x for x in Path("case.zarr", name, "c").rglob("*") if x.is_file()).unlink()
    assert "3 points kept" in sweep(text).output
    xr.testing.assert_allclose(xr.open_zarr("case.zarr"), whole, rtol=0, atol=1e-13)
