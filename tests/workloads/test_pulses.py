"""`workflow: evolve` with a `duration`, and the fidelity of a `gate`."""

import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.special import erf

from gpuflow.errors import WorkflowError
from gpuflow.workloads.evolve import routes

X, Z = np.array([[0, 1], [1, 0]]), np.diag([1, -1])
UP = {"initial": [1, 0], "expect": {"z": "sz"}}


@pytest.fixture(params=["formed", "carried"])
def evolve(request, solve, monkeypatch):
    """By the propagator or the superoperator, and with neither."""
    if request.param == "carried":
        monkeypatch.setattr(routes, "_ALWAYS_FORMED", 0)
        monkeypatch.setattr(routes, "_USUAL_BYTES", 1e-9)
    dear = "action_seconds" if request.param == "formed" else "superoperator_seconds"
    monkeypatch.setattr(routes.density, dear, lambda *_: 1e3)
    return lambda **keys: solve(workflow="evolve", **keys)


@pytest.mark.parametrize("collapse", [None, ["0*sm"]])
def test_a_short_and_late_pulse_is_not_stepped_over(evolve, collapse):
    pulse, times = "exp(-((t - 987.6)/1e-3)^2)/1e-3", [0, 500, 987.6, 987.601, 1000]
    result = evolve(**UP, hamiltonian=f"{pulse}*sx", duration=1000, times=times, collapse=collapse)
    area = math.sqrt(math.pi) / 2 * (1 + erf((np.array(times) - 987.6) / 1e-3))
    assert (result.status, result.time.values.tolist()) == (1, times)
    np.testing.assert_allclose(result.z, np.cos(2 * area), atol=2e-6)


def test_tones_need_not_be_commensurate(evolve):
    def slope(t, x):
        return -1j * (Z / 2 + 0.3 * (np.cos(t) + np.cos(2**0.5 * t)) * X) @ x

    keys = UP | {"hamiltonian": "sz/2 + 0.3*(cos(t) + cos(sqrt(2)*t))*sx"}
    result = evolve(**keys, duration="tau", times=3, sweep={"tau": [5, 10.0]})
    x = solve_ivp(slope, (0, 10), [1 + 0j, 0], "DOP853", [0, 2.5, 5, 10], rtol=1e-11, atol=1e-12).y
    z = abs(x[0]) ** 2 - abs(x[1]) ** 2
    assert result.time.values.tolist() == [0, 0.5, 1]
    np.testing.assert_allclose(result.z, [z[:3], z[[0, 2, 3]]], atol=2e-6)
    with pytest.raises(WorkflowError, match=r"does not repeat.*duration"):
        evolve(**keys, parameters={"omega": 1}, periods=3)


def test_steps_without_periods_run_once(evolve):
    result = evolve(**UP, steps=[{"hamiltonian": "t*sx", "duration": 1}, {"kick": "0.2*sx"}])
    assert (result.z.dims, float(result.z)) == ((), pytest.approx(math.cos(1.4), abs=2e-6))


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_gate_has_the_mean_over_the_six_cardinal_states(evolve, rate):
    """They are a 2-design, so their mean is that over all pure states."""
    a, one = np.diag(np.sqrt([1.0, 2]), 1), np.eye(3)
    h, target = -a.T @ a.T @ a @ a + 0.4 * (a + a.T), expm(-0.6j * X - 0.2j * Z)
    drift = -1j * h - rate * a.T @ a / 2
    whole = expm(2 * (np.kron(drift, one) + np.kron(one, drift.conj()) + rate * np.kron(a, a)))
    states = [np.array([1, z]) / 2**0.5 for z in (1, -1, 1j, -1j)] + list(np.eye(2))
    blocks = [
        (whole @ np.pad(np.outer(x, x.conj()), (0, 1)).ravel()).reshape(3, 3)[:2, :2]
        for x in states
    ]
    fidelity = np.mean(
        [(target @ x).conj() @ y @ target @ x for x, y in zip(states, blocks, strict=True)]
    )
    result = evolve(
        hamiltonian=h,
        duration=2,
        collapse=[rate**0.5 * a] if rate else None,
        gate={"target": target, "states": [0, 1]},
    )
    wanted = 1 - fidelity.real, 1 - np.mean([x.trace().real for x in blocks])
    np.testing.assert_allclose([result.infidelity, result.leakage], wanted, atol=4e-6)


def test_a_gate_in_a_sector_with_a_target_that_varies(evolve):
    result = evolve(
        hamiltonian="(kron(sx, sx) + kron(sy, sy))/2",
        sector=[{"operator": "chain(2, sz)", "value": 0}],
        dims=[2, 2],
        duration=0.5,
        sweep={"angle": [0.5, 0.8]},
        gate={"target": "exp(-1j*angle*sx)", "states": [[0, 1], [1, 0]]},
    )
    np.testing.assert_allclose(result.infidelity, [0, 2 / 3 * math.sin(0.3) ** 2], atol=2e-6)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (UP | {"duration": -1}, "must be positive"),
        (UP | {"duration": 1, "periods": 2}, "periods"),
        (UP | {"duration": 1, "times": [0.5, 0.2]}, "must rise"),
        (UP | {"duration": 1, "times": [0, 2]}, "from 0 to the duration"),
        (UP | {"duration": "d", "times": [0, 1], "sweep": {"d": [1.5, 2]}}, "the same share"),
        ({"duration": 1, "gate": {"target": "2*sx", "states": [0, 1]}}, "not unitary"),
        ({"duration": 1, "gate": {"target": "sx", "states": [0]}}, "but there are 1 states"),
    ],
)
def test_refusals(solve, keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        solve(workflow="evolve", hamiltonian="sx", **keys)
