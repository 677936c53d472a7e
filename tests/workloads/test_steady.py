"""`workflow: steady`: states, decay rates, correlations and spectra of open systems."""

import numpy as np
import pytest
from commands import command, sweep
from open_trials import OPEN_TRIALS, as_if_large, exact_steady_state, lowering
from reference import SX, SZ, superoperator
from scipy.integrate import quad_vec
from scipy.linalg import expm

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.linalg.gmres import gmres

SM = np.array([[0, 0], [1.0, 0]])
ATOM = "workflow: steady\nhamiltonian: 2*sx\ncollapse: [sm]\n"


@pytest.fixture
def steady(backend):
    def run(**keys):
        return gpuflow.sweep({"workflow": "steady", **keys}, backend=backend, cluster="direct")

    return run


@pytest.mark.parametrize(
    ("kind", "seeds"),
    [
        ("steady", [0, 3, 5, 6, 22, 86, 130, 290]),  # from 22 on, with dark or nearly dark states
        ("periodic-steady", [0, 3, 6, 92]),
        ("rates-and-spectra", [1, 3, 4, 38, 76]),
    ],
)
def test_no_good_point_is_wrong(backend, kind, seeds):
    outcomes = [x for seed in seeds for x in OPEN_TRIALS[kind](seed, backend)]
    good = [x for x in outcomes if x.is_good]
    assert len(good) > len(outcomes) / 2
    for outcome in good:
        assert outcome.true_error <= outcome.estimate, outcome.description


@pytest.mark.parametrize("dtype", [float, complex])
def test_gmres_solves_each_system_to_its_own_target(backend, dtype):
    opened, rng = open_backend(backend), np.random.default_rng(0)
    matrices = 2 * np.eye(40) + (rng.standard_normal((3, 40, 40, 2)) @ [1, 1j]).astype(complex) / 9
    matrices, b = matrices if dtype is complex else matrices.real, np.ones((3, 40), dtype)
    targets, on_device = np.array([1e-3, 1e-12, 100]), opened.xp.asarray(matrices)
    x = gmres(
        lambda v: (on_device @ v[..., None])[..., 0], opened.xp.asarray(b), targets, 40, opened
    )
    left = np.linalg.norm(b - (matrices @ opened.to_host(x)[..., None])[..., 0], axis=1)
    assert (left <= targets).all()
    assert (left > [1e-5, 0, 1]).all()


def test_a_product_space_with_a_squeezed_bath(steady):
    """Its bands are narrow only in another order, and its jump moves entries between them."""
    result = steady(
        operators={"a": "kron(eye(2), destroy(12))", "b": "kron(sm, eye(12))"},
        hamiltonian="dag(a)*a + 0.4*(a + dag(a))*(b + dag(b)) + dag(b)*b",
        collapse=["a + 0.2*dag(a)", "0.3*b"],
        dims=[2, 12],
        entanglement={"entropy": [0]},
        expect={"each": "[dag(a)*a, dag(b)*b]"},
        save="state",
    )
    a, b = np.kron(np.eye(2), lowering(12)), np.kron(SM, np.eye(12))
    hamiltonian = a.T @ a + 0.4 * (a + a.T) @ (b + b.T) + b.T @ b
    exact, _ = exact_steady_state(superoperator(hamiltonian, [a + 0.2 * a.T, 0.3 * b]))
    assert "block elimination" in result.solvers
    np.testing.assert_allclose(result.state, exact, atol=1e-10)
    np.testing.assert_allclose(result.each, [np.trace(x.T @ x @ exact).real for x in (a, b)])
    weights = np.linalg.eigvalsh(exact.reshape(2, 12, 2, 12).trace(0, 1, 3))
    assert result.entropy == pytest.approx(-weights @ np.log(weights))


@pytest.mark.parametrize("rate", [1e-3, 1e-5])
def test_a_weakly_damped_cavity_in_the_laboratory_frame(steady, rate):
    result = steady(
        parameters={"omega": 0.985},
        operators={"a": "destroy(20)"},
        hamiltonian="dag(a)*a + 0.04*cos(omega*t)*(a + dag(a))",
        collapse=[f"sqrt({rate})*a"],
        expect={"field": "a"},
        average={"photons": "dag(a)*a"},
    )
    parts = -0.02 / (1 + np.array([-0.985, 0.985]) - 0.5j * rate)
    assert result.status == 1
    assert result.field == pytest.approx(parts.sum(), abs=2e-7)
    assert result.photons == pytest.approx((abs(parts) ** 2).sum(), abs=2e-7)


def test_a_period_changes_nothing_without_t(steady):
    keys = {"hamiltonian": "omega*sz + sx", "collapse": ["sm", "sqrt(T)*sp"], "save": "state"}
    result = steady(parameters={"T": 0}, sweep={"omega": [-1, 0]}, **keys)
    exact, _ = exact_steady_state(superoperator(SX, [SM]))
    assert (result.status == 1).all()
    np.testing.assert_allclose(result.state[1], exact, atol=1e-12)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_any_unit_of_time(steady, unit):
    def in_units(x):
        return steady(
            hamiltonian=f"{x}*(sx + 0.3*sz)",
            collapse=[f"sqrt({x})*sm"],
            slowest=1,
            emission={"light": "sm"},
            frequencies=[x],
            correlation={"field": ["sp", "sm", 1]},
            delays=[2 / x],
        )

    result, expected = in_units(unit), in_units(1)
    assert result.status == 1
    for name, power in (("decay_rate", 1), ("light", -1), ("field", 0)):
        np.testing.assert_allclose(result[name] / unit**power, expected[name], atol=2e-8)


def test_a_small_periodic_system_agrees_with_floquet(steady, solve):
    keys = {
        "sweep": {"omega": [0.9, 1.2]},
        "hamiltonian": "sz/2 + 0.3*cos(omega*t)*sx",
        "collapse": ["0.2*sm"],
        "average": {"x": "cos(omega*t)*sx"},
    }
    expected = solve(**keys)
    for result in (steady(**keys, save="state"), steady(**keys, save="state", slowest=3)):
        np.testing.assert_allclose(result.state, expected.steady_state, atol=2e-8)
        np.testing.assert_allclose(result.x, expected.x, atol=2e-8)
    np.testing.assert_allclose(result.decay_rate, -expected.exponent.real[:, 1:], atol=1e-8)


@pytest.mark.parametrize("drive", ["1", "cos(t)"])
@pytest.mark.parametrize(
    "collapse", [[], ["0*destroy(8)"], ["destroy(8)^2"]], ids=["none", "zero", "keeps parity"]
)
def test_several_steady_states_are_flagged(steady, capsys, drive, collapse):
    hamiltonian = f"number(8) + 0.1*{drive}*(destroy(8)^2 + dag(destroy(8))^2)"
    result = steady(
        parameters={"omega": 1}, hamiltonian=hamiltonian, collapse=collapse, slowest=1, save="state"
    )
    assert result.status == 2
    assert np.isnan(result.state).all()
    assert "not unique" in capsys.readouterr().out


def test_a_solver_that_stalls_is_flagged(steady, monkeypatch):
    monkeypatch.setattr("gpuflow.steady.equations._LONGEST_BASIS", 1)
    monkeypatch.setattr("gpuflow.steady.equations._SHORTEST_BASIS", 1)
    with as_if_large(elimination=False):
        result = steady(hamiltonian="number(30)", collapse=["destroy(30)"], save="state")
    assert result.status == 2


def test_a_full_last_level_and_an_invalid_point(steady):
    result = steady(
        sweep={"x": [100, 0.1, 0]},
        hamiltonian="(destroy(10) + dag(destroy(10)))/x",
        collapse=["destroy(10)"],
        expect={"n": "number(10)"},
    )
    assert result.status.values.tolist() == [1, 2, 3]
    assert result.n[0] == pytest.approx(4e-4)


def test_slow_modes_that_turn_fast_or_are_equal_are_not_missed(steady):
    """Two like qubits, far from 0 in frequency, outlast every mode of the cavity."""
    result = steady(
        operators={
            "a": "kron(eye(4), destroy(7))",
            "b": "kron(sm, eye(14))",
            "c": "kron(eye(2), sm, eye(7))",
        },
        hamiltonian="300*(dag(b)*b + dag(c)*c) + 0.2*(a + dag(a))",
        collapse=["a", "0.1*b", "0.1*c"],
        slowest=5,
    )
    assert result.status == 1
    np.testing.assert_allclose(result.decay_rate, [0.005] * 4 + [0.01], atol=1e-8)


def test_two_times_across_steps_and_a_kick(steady):
    delays, frequency = [0, 0.3, 2.2], 1.7
    result = steady(
        steps=[
            {"hamiltonian": "sz", "duration": 0.4},
            {"kick": "sx"},
            {"hamiltonian": "sx", "duration": 0.6},
        ],
        collapse=["3*sm"],
        correlation={"field": ["sp", "sm", 1], "both": ["sp", "sz", "sx"]},
        delays=delays,
        emission={"light": "sm"},
        frequencies=[frequency],
        save="state",
    )
    first, second = (superoperator(h, [3 * SM]) for h in (SZ, SX))
    kick = expm(superoperator(SX, []))

    def through(start, end):
        found = np.eye(4)
        for period in range(int(start), int(end) + 1):
            a, b, c = np.clip([period, period + 0.4, period + 1], start, end)
            kicked = kick if start <= period + 0.4 < end else np.eye(4)
            found = expm(second * (c - b)) @ kicked @ expm(first * (b - a)) @ found
        return found

    def values(t, delay):
        rho = (through(0, t) @ result.state.values.ravel()).reshape(2, 2)
        carried = through(t, t + delay) @ np.stack([rho @ SM.T, SX @ rho @ SM.T]).reshape(2, 4).T
        return np.array([SM.T.ravel(), SZ.ravel()]).dot(carried).diagonal()

    assert result.status == 1
    for k, delay in enumerate(delays):
        kinks = np.array([0.4, -delay, 0.4 - delay]) % 1
        exact, _ = quad_vec(
            lambda t, delay=delay: values(t, delay), 0, 1, points=kinks, epsrel=1e-9
        )
        np.testing.assert_allclose([result.field[k], result.both[k]], exact, atol=1e-8)
    assert result.light > 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", "nothing would be stored"),
        ("emission: {x: sm}", "needs the key frequencies"),
        ("save: state\ndelays: [1]", "no meaning without correlation"),
        ("correlation: {x: [sp, sm]}\ndelays: [1]", "three operators"),
        ("correlation: {x: [sp, sm, 1]}\ndelays: [-1]", "cannot be negative"),
        ("emission: {x: sm}\nfrequencies: {start: 0, stop: 1}", "either num or step"),
        ("emission: {frequency: sm}\nfrequencies: [0]", "rename it"),
        ("emission: {x: sm}\nfrequencies: [y]\nsweep: {y: [1, 2]}", "frequencies"),
        ("slowest: 4", "slowest"),
        ("average: {x: cos(t)*sx}", "period is missing"),
        ("save: state\nsector: []", "sector"),
    ],
)
def test_bad_input(keys, words):
    result = sweep(ATOM + keys)
    assert result.exit_code == 2
    assert words in result.output


def test_it_resumes_and_knows_its_frequencies():
    text = ATOM + "emission: {x: sm}\nfrequencies: {start: 0, stop: 1, num: 3}\n"
    assert [sweep(x).exit_code for x in (text, text, text.replace("3}", "4}"))] == [0, 0, 2]


@pytest.mark.parametrize("axes", ["{}", "{g: [1, 2]}", "{g: [1, 2], h: [3, 4]}"])
def test_each_result_has_a_plot(axes):
    keys = "emission: {light: sm}\nfrequencies: [0, 1, 2]\ncorrelation: {pairs: [sp, sm, 1]}\n"
    sweep(f"{ATOM}{keys}delays: [0, 1]\nslowest: 2\nsave: state\nsweep: {axes}\n")
    assert gpuflow.plot("case.zarr").axes[0].get_xlabel() == "frequency"
    assert gpuflow.plot("case.zarr", variable="pairs").axes[0].get_xlabel() == "delay"
    for name in ("decay_rate", "state"):
        assert command("plot", "case.zarr", "--variable", name).exit_code == 0
