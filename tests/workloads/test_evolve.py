"""`workflow: evolve`, by both of its methods, against direct integration."""

import math
import os
import signal
import tracemalloc

import numpy as np
import pytest
from chains import computed, random_chain
from commands import command, write
from reference import site
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import gpuflow
from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import WorkflowError
from gpuflow.workloads.evolve import routes

X, Z, DOWN = np.array([[0, 1], [1, 0]]), np.diag([1, -1]), np.eye(2, k=-1)
RABI = {
    "sweep": {"omega": [0.9, 1.1]},
    "hamiltonian": "sz/2 + 0.3*cos(omega*t)*sx",
    "initial": [3, "4j"],
    "periods": 3,
    "save": "state",
}


@pytest.fixture
def evolve(solve):
    return lambda **keys: solve(workflow="evolve", **keys)


@pytest.fixture(params=["powers", "carrying"])
def method(request, monkeypatch):
    choose(request.param, monkeypatch)
    return request.param


def choose(method, monkeypatch):
    monkeypatch.setattr(routes, "_ALWAYS_FORMED", math.inf if method == "powers" else 0)
    monkeypatch.setattr(routes, "_USUAL_BYTES", 1e-9)  # no matrix is worth its memory then


def integrated(slope, start, times):
    found = solve_ivp(slope, (0, times[-1]), start + 0j, "DOP853", times, rtol=1e-12, atol=1e-13)
    return found.y.T


def assert_within_error(result, expected):
    assert (result.status == 1).all()
    misses = np.linalg.norm(
        (result.state.values - expected).reshape(-1, expected.shape[-1]), axis=1
    )
    assert misses.max() <= float(result.error) + 1e-10


def entropy(rho):
    weights = np.maximum(np.linalg.eigvalsh(rho), 1e-300)
    return -weights @ np.log(weights)


@pytest.mark.parametrize(
    ("sites", "levels", "kinds"),
    [
        (6, 2, ["diagonal", "sites"]),
        (6, 2, ["sites", "bonds", "sites", "far"]),
        (4, 3, ["pairs", "far", "diagonal"]),
    ],
)
def test_steps_at_times_within_the_period(evolve, method, sites, levels, kinds):
    chain, periods = random_chain(1, sites, kinds, levels), [0, 1, 2, 7, 20]
    start = [1] + [0] * (sites - 1)
    result = evolve(
        **chain.keys,
        initial={"sites": start},
        periods=periods,
        times=5,
        save="state",
        entanglement={"s": [0]},
    )
    assert ("powers of the one-period map" in result.solvers) == (method == "powers")
    assert result.time.values.tolist() == [0, 0.2, 0.4, 0.6, 0.8]
    states = [
        np.linalg.matrix_power(chain.until(None), n)[:, levels ** (sites - 1)] for n in periods
    ]
    expected = np.array([[chain.until(chain.period * k / 5) @ x for k in range(5)] for x in states])
    assert_within_error(result, expected)
    halves = expected[-1, -1].reshape(levels, -1)
    assert float(result.s[-1, -1]) == pytest.approx(entropy(halves @ halves.conj().T), abs=1e-5)


def test_a_kick_at_a_stored_time_has_not_yet_acted(evolve, method):
    steps = [{"duration": 0.1, "hamiltonian": 0}] * 3 + [
        {"kick": "pi/2*sx"},
        {"duration": 0.7, "hamiltonian": 0},
    ]
    result = evolve(steps=steps, initial=[1, 0], periods=[0], times=10, expect={"z": "sz"})
    assert result.z.values[0] == pytest.approx([1] * 4 + [-1] * 6)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-9])
def test_a_smooth_drive(evolve, method, tolerance):
    measured = {"turning": "cos(omega*t)*sx + t*sz", "lowering": "(sx - 1j*sy)/2"}
    result = evolve(**RABI, times=4, expect=measured, tolerance=tolerance)
    assert (result.turning.dtype, result.lowering.dtype) == (float, complex)
    for omega in result.omega.values:
        times = np.arange(16) * np.pi / 2 / omega
        slope = lambda t, x, w=omega: -1j * (Z / 2 + 0.3 * np.cos(w * t) * X) @ x  # noqa: E731
        states, point = integrated(slope, np.array([0.6, 0.8j]), times), result.sel(omega=omega)
        assert_within_error(point, states.reshape(4, 4, 2))
        x, z = (np.vecdot(states, states @ m).real for m in (X, Z))
        turning = np.cos(omega * times) * x + times * z
        assert point.turning.values.ravel() == pytest.approx(turning, abs=50 * tolerance)


def test_one_pulse_with_a_narrow_feature(evolve, method):
    pulse = "sz + 40*exp(-((t - 3.3)/0.02)^2)*sx + abs(t - 1)*sx"
    result = evolve(
        parameters={"T": 5},
        hamiltonian=pulse,
        repeat=True,
        initial=[1, 0],
        periods=[0],
        times=50,
        save="state",
    )

    def slope(t, x):
        return -1j * (Z + (40 * np.exp(-(((t - 3.3) / 0.02) ** 2)) + abs(t - 1)) * X) @ x

    assert_within_error(result, integrated(slope, np.array([1, 0]), np.arange(50) / 10)[None])


def test_long_times_cost_their_logarithm_and_are_flagged_when_rounding_wins(evolve):
    keys = {"parameters": {"T": 1}, "hamiltonian": "0.375*sx", "initial": [1, 0], "save": "state"}
    periods = np.array([5, 2**20 + 3, 10**7])
    expected = np.stack([np.cos(0.375 * periods), -1j * np.sin(0.375 * periods)], axis=1)
    assert_within_error(evolve(**keys, periods=periods.tolist()), expected)
    with pytest.warns(UserWarning, match="did not reach the tolerance"):
        assert evolve(**keys, periods=[10**9], tolerance=1e-9).status == 2


@pytest.mark.parametrize("initial", ["kron(ket(2, 0), [1, 1j])", "diag([2, 1, 1, 0])"])
def test_an_open_system(evolve, initial):
    drive = "kron(sz, sz) + 0.8*cos(3*t)*site(sx, 0, 2) + 0.3*site(sx, 1, 2)"
    result = evolve(
        steps=[{"duration": 1, "hamiltonian": drive}, {"kick": "0.4*kron(sx, sx)"}],
        collapse=["0.3*site((sx - 1j*sy)/2, 0, 2)"],
        initial=initial,
        periods=[0, 3, 10**9],
        times=2,
        save="state",
        expect={"x": "t*site(sx, 1, 2)"},
        entanglement={"s": [1]},
    )
    jump, one = 0.3 * site(DOWN, 0, 2), np.eye(4)

    def slope(t, maps):
        h = np.kron(Z, Z) + 0.8 * np.cos(3 * t) * site(X, 0, 2) + 0.3 * site(X, 1, 2)
        drift = -1j * h - jump.T @ jump / 2
        whole = np.kron(drift, one) + np.kron(one, drift.conj()) + np.kron(jump, jump)
        return (whole @ maps.reshape(16, 16)).ravel()

    half, whole = integrated(slope, np.eye(16).ravel(), [0.5, 1]).reshape(2, 16, 16)
    kick = expm(-0.4j * np.kron(X, X))
    pure = np.outer([1, 1j, 0, 0], [1, -1j, 0, 0]) / 2
    start = (pure if "ket" in initial else np.diag([2, 1, 1, 0]) / 4).ravel()
    states = [
        np.linalg.matrix_power(np.kron(kick, kick.conj()) @ whole, n) @ start for n in (0, 3, 2**14)
    ]
    expected = np.array([[x, half @ x] / x[::5].sum() for x in states]).reshape(3, 2, 4, 4)
    assert_within_error(result, expected)
    last = expected[-1, -1]
    assert float(result.x[-1, -1]) / (10**9 + 0.5) == pytest.approx(
        np.trace(site(X, 1, 2) @ last).real, abs=1e-6
    )
    assert float(result.s[-1, -1]) == pytest.approx(entropy(last[:2, :2] + last[2:, 2:]), abs=1e-5)


@pytest.mark.parametrize("collapse", [None, ["0.2*(sx - 1j*sy)"]])
def test_interpolation_keeps_within_the_error(evolve, eager_interpolation, collapse, monkeypatch):
    # A GPU would rather step so few density matrices than form their maps.
    monkeypatch.setattr(routes.density, "action_seconds", lambda *_: 1e3)
    keys = RABI | {
        "sweep": {"omega": {"start": 0.9, "stop": 1.1, "num": 200}},
        "times": 3,
        "collapse": collapse,
    }
    result, exact = evolve(**keys), evolve(**keys, interpolate=False, tolerance=1e-11)
    assert any("interpolation" in x for x in result.solvers)
    assert (result.status == 1).all()
    assert (abs(result.state - exact.state) <= result.error + exact.error).all()


@pytest.mark.parametrize(
    ("sector", "initial"),
    [
        ({"ring(6, sz)": 2}, {"sites": [0, "a", "1 - a", 1, 0, 0]}),
        ({"translation(6)": -1}, "(1 + a)*(ket(64, 21) - ket(64, 42))"),
        ({"ring(6, sx, sx) + ring(6, sy, sy) + ring(6, sz, sz)": 6}, {"sites": [0] * 6}),
    ],
)
def test_a_sector_changes_nothing(evolve, method, sector, initial):
    keys = {
        "parameters": {"omega": 5},
        "sweep": {"a": [0, 1]},
        "hamiltonian": "cos(omega*t)*(ring(6, sx, sx) + ring(6, sy, sy) + ring(6, sz, sz)) + ring(6, sz)",
        "initial": initial,
        "periods": 1,
        "times": 3,
        "save": "state",
        "expect": {"z": "site(sz, 1, 6)"},
    }
    inside = evolve(**keys, sector=[{"operator": k, "value": x} for k, x in sector.items()])
    whole = evolve(**keys)
    assert abs(inside.state - whole.state).max() < 2e-6
    assert abs(inside.z - whole.z).max() < 4e-6


@pytest.mark.parametrize(
    ("sites", "kinds"),
    [
        (8, ["diagonal", "sites", "bonds"]),
        (9, ["pairs", "far"]),
        (14, ["far", "diagonal", "sites", "pairs"]),
    ],
)
def test_the_kernels_agree_with_array_operations(with_kernels, monkeypatch, sites, kinds):
    choose("carrying", monkeypatch)
    keys = random_chain(2, sites, kinds, matrices=False).keys | {
        "workflow": "evolve",
        "sweep": {"a": [1, 1.5]},
    }
    keys["steps"][0]["duration"] = "a"
    keys |= {"initial": {"sites": [1] * sites}, "periods": [2], "save": "state"}
    keys["expect"] = {"o": f"a*site(sy, 0, {sites})*site(sx, 5, {sites}) + chain({sites}, sz)"}
    found, methods = computed(keys, with_kernels)
    expected, _ = computed(keys, CPU)
    assert "exact gates in a fused CUDA kernel" in methods
    assert found["state"] == pytest.approx(expected["state"], abs=1e-12)
    assert found["o"] == pytest.approx(expected["o"], abs=1e-11)


def test_bad_points_are_flagged_alone(evolve, method):
    keys = RABI | {
        "sweep": {"a": {"start": 0, "stop": 999, "num": 1000}},
        "parameters": {"omega": 1},
    }
    keys |= {
        "hamiltonian": "sz + sx/(a - 500)",
        "initial": ["a - 501", 0],
        "expect": {"z": "sz/(a - 502)"},
    }
    with pytest.warns(UserWarning, match="the initial state is 0"):
        result = evolve(**keys)
    assert np.flatnonzero(result.status != 1).tolist() == [500, 501, 502]
    assert np.isnan(result.state[500:503]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"initial": [0, 0]}, "the initial state is 0"),
        ({"initial": [1, 0, 0]}, "it has 3 entries, but the system has 2"),
        ({"initial": [1, "t"]}, "cannot depend on t"),
        ({"initial": "eye(2)"}, "a density matrix needs collapse"),
        ({"initial": "sz + 0.1", "collapse": []}, "not Hermitian and positive"),
        ({"initial": {"sites": [2]}}, "the level of factor 0"),
        ({"initial": {"site": [0]}}, "must be {sites"),
        ({"periods": [2, 1]}, "must rise"),
        ({"periods": 1.5}, "whole number"),
        ({"periods": 10**9}, "list those to store"),
        ({"periods": [10**9 + 1]}, "periods"),
        ({"times": 0}, "times"),
        ({"save": []}, "nothing would be stored"),
        ({"expect": {"period": "sz"}}, "rename it"),
        ({"sweep": {"omega": [1], "period": [1]}}, "rename it"),
        (
            {"hamiltonian": "cos(omega*t)*sz", "sector": [{"operator": "sz", "value": 1}]},
            "outside the sector, which has 1 of the 2",
        ),
        (
            {"collapse": [], "sector": [{"operator": "sz", "value": 1}]},
            "cannot be used with collapse",
        ),
    ],
)
def test_refusals(evolve, keys, message):
    with pytest.raises(WorkflowError, match=message):
        evolve(**RABI | keys)


def test_planning_24_spins_takes_no_memory_of_their_size():
    path = write("""
        workflow: evolve
        steps: [{duration: 1, hamiltonian: "ring(24, sz, sz)"}, {kick: "ring(24, sx)"}]
        sector: [{operator: translation(24), value: 1}]
        initial: {sites: "[0 for i in range(24)]"}
        periods: 1000
        expect: {z: "ring(24, sz)"}
    """)
    tracemalloc.start()
    result = command("sweep", path, "--dry-run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "699,252 states through 1,000 periods with no matrix" in result.output
    assert peak < 2**24


@pytest.mark.parametrize(
    ("options", "along", "length"),
    [
        ({}, "period", 12),
        ({"select": {"period": 1}}, "time", 3),
        ({"select": {"time": 0}}, "period", 4),
    ],
)
def test_the_plot_is_against_time(evolve, options, along, length):
    result = evolve(**RABI | {"sweep": {"omega": [1]}}, times=3, expect={"z": "sz"})
    axes = gpuflow.plot(result, **options).axes[0]
    assert axes.get_ylabel() == "z"
    assert axes.get_xlabel() in (along, "t / T")
    assert len(axes.lines[0].get_xdata()) == length


@pytest.mark.parametrize("cluster", ["direct", "cpu"])
def test_progress_moves_within_a_point(monkeypatch, cluster):
    """The point would take hours, so the run is interrupted as soon as it is heard from."""
    heard = []

    def interrupt(self, done, pace):
        if done and not heard:
            heard.append(done)
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr("gpuflow.report.progress.Reporter.advanced", interrupt)
    steps = [{"duration": 1, "hamiltonian": "ring(15, sz, sz)"}, {"kick": "ring(15, sx)"}]
    keys = {
        "steps": steps,
        "initial": "ket(2^15, 0)",
        "periods": [10**7],
        "expect": {"z": "ring(15, sz)"},
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)  # importing dask_jobqueue replaces it
    with pytest.raises(KeyboardInterrupt):
        gpuflow.sweep({"workflow": "evolve", **keys}, cluster=cluster, backend="numpy", quiet=True)
    assert 0 < heard[0] < 1
