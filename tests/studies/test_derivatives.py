"""`derivatives`, by differences and by the adjoint, and `gpuflow.function`."""

import numpy as np
import pytest
from derivative_trials import derivative_trial

import gpuflow
from gpuflow import RunError, WorkflowError
from gpuflow.backends.choice import open_backend
from gpuflow.dynamics import adjoint
from gpuflow.engine.workload import Batch
from gpuflow.inputs.document import Document
from gpuflow.studies import building, gradients
from gpuflow.workloads import registry

LEVELS = {"workflow": "eig", "structure": "hermitian"}
PULSE = {
    "workflow": "evolve",
    "parameters": {"w": [0.3, -0.2, 0.5, 0.1, 0.4, 0.0, -0.3, 0.2], "T": 3},
    "operators": {"a": "destroy(3)", "H": "-dag(a)^2*a^2 + w[1]*dag(a)*a", "X": "a + dag(a)"},
    "sweep": {"d": [0.5, 1.5]},
    "tolerance": 1e-8,
}
GATE = {"gate": {"target": "exp(-0.7j*sy)", "states": [0, 1]}, "duration": 3}
ADJOINTS = {
    "a gate": GATE | {"hamiltonian": "H + d*samples(w, t/3, 'hold')*X", "of": "infidelity"},
    "a gate with loss": GATE
    | {
        "hamiltonian": "H + tanh(samples(2*w, t/3, 'cubic'))*cos(d*t)*X",
        "collapse": ["0.3*w[0]*a"],
        "of": "infidelity - 2*leakage + w[2]^2",
    },
    "stored times": {
        "hamiltonian": "H + exp(d*X) + samples(w, t/3)*X + exp(-(t - w[4])^2)*1j*(a - dag(a))",
        "initial": [1, 1, 0],
        "duration": 3,
        "times": [0, 1, 2.5],
        "expect": {"o": "[X, a]"},
        "of": "o[0][0] + o[1][1]*o[2][0]",
    },
    "steps and periods": {
        "steps": [{"hamiltonian": "H + samples(w, t/3)*X", "duration": 3}, {"kick": "d*w[3]*X"}],
        "collapse": ["0.2*a"],
        "initial": [1, 0, 0],
        "periods": 2,
        "expect": {"o": "a"},
        "of": "o",
    },
}


def by(name, of="eigenvalue", **keys):
    return {"derivatives": {"d": {"of": of, "by": name, **keys}}}


@pytest.mark.parametrize("seed", range(4))
def test_no_good_derivative_is_further_off_than_its_error(seed, backend):
    outcomes = derivative_trial(seed, backend)
    assert [x for x in outcomes if x.is_good and not x.true_error <= x.estimate] == []
    assert sum(x.is_good for x in outcomes) >= len(outcomes) / 3


def test_a_level_is_followed_through_the_zones_edge_and_past_another(solve):
    keys = {"parameters": {"omega": 2}, "hamiltonian": "diag([x, 0.2 - x, 0.7])"}
    result = solve(**keys, sweep={"x": [1 - 1e-7, 0.1 + 1e-7]}, **by("x", "quasienergy"))
    np.testing.assert_allclose(result.d, [[-1, 0, 1], [-1, 1, 0]], atol=1e-8)
    assert (result.status == 1).all()


@pytest.mark.parametrize("matrix", ["abs(x)*sz + 3*sz", "x*sz", "x*sx", "x*sz + 1e-13*sx"])
def test_a_kink_and_a_degeneracy_are_flagged(solve, matrix):
    result = solve(**LEVELS, matrix=matrix, sweep={"x": [0, 0.5]}, **by("x"))
    assert result.status.values.tolist() == [2, 1]


def test_what_follows_from_the_name_varies_with_it(solve):
    keys = {"parameters": {"y": "x^2", "c": [1, 2]}, "matrix": "(c[0]*y + c[1]^2*x)*sz + 0*sx"}
    asked = {k: {"of": "eigenvalue[1]", "by": k[-1]} for k in ("dx", "dy", "dc")}
    result = solve(**LEVELS, **keys, sweep={"x": [1, 3]}, derivatives=asked)
    assert (result.y.values.tolist(), result.dc.dims) == ([1, 9], ("x", "dc_index"))
    np.testing.assert_allclose(
        [result.dx, result.dy, *result.dc.T], [[6, 10], [1, 1], [1, 9], [4, 12]]
    )


def test_tracked_levels_in_a_moving_basis_have_their_own_slopes(solve):
    keys = {"matrix": "in_eigenbasis(x*sz, cos(9*x)*sz + sin(9*x)*sx, 2)", "track": "x"}
    result = solve(**LEVELS, **keys, sweep={"x": np.linspace(-1, 1, 40)}, **by("x"))
    np.testing.assert_allclose(result.d, np.tile([1, -1], (40, 1)), atol=1e-8)


@pytest.mark.parametrize("formed", [0, 24])
@pytest.mark.parametrize("name", ADJOINTS)
def test_the_adjoint_agrees_with_differences(solve, name, formed, monkeypatch):
    keys = PULSE | ADJOINTS[name]
    of, direction = keys.pop("of"), np.cos(np.arange(8))
    monkeypatch.setattr(adjoint, "_LARGEST_FORMED", formed)
    monkeypatch.setattr("gpuflow.workloads.evolve.adjoint._LEAST_WORK_FOR_A_GPU", 0)
    monkeypatch.setattr("gpuflow.studies.stencils.best_of", None)
    found = solve(**keys, derivatives={"g": {"of": of, "by": "w"}})
    monkeypatch.undo()
    given = keys["parameters"]
    along = given | {"w0": given["w"], "v": direction, "s": 0, "w": "w0 + s*v"}
    wanted = solve(**keys | {"parameters": along}, derivatives={"g": {"of": of, "by": "s"}})
    assert (found.status == 1).all()
    assert (
        abs(found.g.values @ direction - wanted.g) <= 8 * found.g_error[..., 0] + wanted.g_error
    ).all()


def test_a_list_that_moves_more_than_coefficients_is_differenced(solve, monkeypatch):
    monkeypatch.setattr(gradients, "_FEWEST_ENTRIES", 2)
    keys = {"hamiltonian": "w[0]*sx", "duration": "w[1]", "initial": [1, 0], "expect": {"z": "sz"}}
    result = solve(workflow="evolve", parameters={"w": [0.3, 2]}, **keys, **by("w", "z"))
    np.testing.assert_allclose(result.d, -2 * np.sin(1.2) * np.array([2, 0.3]), atol=1e-7)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (by("z"), "must be a parameter or an axis"),
        (by("x", "eigenvalues"), "did you mean 'eigenvalue'"),
        (by("x", "eigenvalue[2]"), "from -2 to 1"),
        (by("x", "sx"), "must be a number or a list of numbers"),
        (by("x", order=3), "must be 1 or 2"),
        (by("n"), "cannot depend on n, which is varied"),
        ({"derivatives": {"error": {"of": "x", "by": "x"}}}, "another result"),
    ],
)
def test_refusals(solve, keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        solve(**LEVELS, parameters={"x": 1, "n": 2}, matrix="x*eye(n)", **keys)


def test_a_function_broadcasts_its_arguments_before_the_axes(backend):
    keys = {"parameters": {"x": 0, "c": [0, 0]}, "sweep": {"g": [0, 1, 2], "h": [7, 8]}}
    workflow = LEVELS | keys | {"matrix": "(x + g + h)*sx + (c[0] - c[1])*sz"}
    f = gpuflow.function(workflow, ["x", "c", "h"], backend=backend)
    xp, x, c = open_backend(backend).xp, np.array([[1.0], [2]]), np.arange(8).reshape(4, 2) ** 2
    found = f(x=xp.asarray(x), c=c, h=0.5)
    wanted = np.hypot(x[..., None] + np.arange(3) + 0.5, np.diff(c))
    assert (found["status"].shape, type(found["status"])) == ((2, 4, 3), xp.ndarray)
    xp.testing.assert_allclose(found["eigenvalue"][..., 1], wanted)
    assert f(x=np.nan, c=[0, 0], h=0)["status"].tolist() == [3, 3, 3]
    assert f(x=[], c=[0, 0], h=0)["eigenvalue"].shape == (0, 3, 2)
    with pytest.raises(TypeError, match="needs c"):
        f(x=1, h=1)
    with pytest.raises(ValueError, match="last dimension of c must be 2"):
        f(x=1, c=1, h=1)


@pytest.mark.parametrize(
    "keys",
    [
        {"workflow": "floquet", "average": {"z": "sz"}, "track": "b"},
        {"workflow": "floquet", "collapse": ["sm"]},
        {"workflow": "steady", "collapse": ["sm"]},
        {"workflow": "evolve", "initial": [1, 0], "periods": 3, "times": 2, "collapse": ["sm"]},
    ],
)
def test_a_function_gives_what_a_sweep_does(solve, backend, keys):
    keys = {"hamiltonian": "b*sz + cos(omega*t)*sx", "expect": {"y": "sy"}} | keys
    workflow = keys | {"parameters": {"omega": 9}, "sweep": {"b": [0.2, 0.3]}}
    found = gpuflow.function(workflow, "omega", backend=backend)(omega=[2, 3])
    swept = solve(**keys, sweep={"omega": [2, 3], "b": [0.2, 0.3]})
    np.testing.assert_allclose(found["y"], swept.y, atol=2e-6)


def test_a_function_flags_an_argument_that_breaks_the_period():
    keys = {"workflow": "floquet", "hamiltonian": "cos(f*t)*sx", "parameters": {"omega": 1, "f": 2}}
    assert gpuflow.function(keys, "f")(f=[3, 2.5])["status"].tolist() == [1, 3]


def test_a_users_function_is_differentiated_and_its_error_is_raised():
    @gpuflow.workload(outputs={"y": ()}, batched=False)
    def cube(x):
        return {"y": x**3 + 0 / (x - 5)}

    f = gpuflow.function({"workflow": cube, "parameters": {"x": 1}, **by("x", "y", order=2)}, "x")
    np.testing.assert_allclose(f(x=[1, 2])["d"], [6, 12])
    with pytest.raises(RunError, match="ZeroDivisionError"):
        f(x=5)


@pytest.mark.parametrize("between", ["hold", "cubic"])
def test_kernels_read_the_samples_of_each_point(with_kernels, between):
    keys = {"workflow": "floquet", "parameters": {"w": [0] * 5, "T": 2}}
    keys["hamiltonian"] = f"sz + samples(w, t/T, '{between}')*sx + samples([1, 2], t/T)*sy"
    values = np.random.default_rng(0).normal(size=(3, 5))
    document = Document.read(keys)
    workload = building.build(registry.settings_of(document).varied(free={"w"}), document)
    with np.errstate(all="ignore"):
        found = workload.solver(with_kernels).compute(Batch(np.zeros(3, int), {}, {"w": values}))
    alone = gpuflow.sweep(keys, set={"parameters.w": values[2]}, cluster="direct", quiet=True)
    np.testing.assert_allclose(found.results["quasienergy"][2], alone.quasienergy, atol=1e-8)
