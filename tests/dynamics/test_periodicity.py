"""Without `repeat`, an operator must be periodic for as long as it is used."""

import numpy as np
import pytest
from reference import SX, SZ, integrate

from gpuflow import WorkflowError

QUBIT = {"parameters": {"omega": 1}}
EVOLVING = QUBIT | {"workflow": "evolve", "initial": [1, 1], "save": "state"}
APERIODIC = {
    "a late pulse": "0.02*exp(-((t - 250)/30)^2)*cos(t)",
    "a narrow late pulse": "cos(t) + 1e4*exp(-((t - 401.3)*1e4)^2)",
    "a chirp": "0.01*cos(t + 1e-8*t^2)",
    "a slow beat": "0.01*cos(t)*cos(1e-4*t)",
    "a late switch-on": "0.01*(1 + tanh(t - 300))*cos(t)",
    "a late ramp": "1e-3*max(t - 500, 0)",
    "twice the period, with ends that join": "sin(t/2)^3",
}
PERIODIC = [
    "abs(sin(t/2))",
    "cos(t/3)^3 - 0.75*cos(t/3)",
    "square(t + 1)*exp(cos(3*t))",
    "sin(t)/(2 + cos(t)) + 0*t",
    "cos(0.3*t)*cos(0.7*t) - sin(0.3*t)*sin(0.7*t)",
]


@pytest.mark.parametrize("keys", [QUBIT, EVOLVING | {"periods": [100]}], ids=["floquet", "evolve"])
@pytest.mark.parametrize("name", APERIODIC)
def test_a_drive_that_does_not_repeat_is_refused(solve, keys, name):
    with pytest.raises(
        WorkflowError, match=r"hamiltonian: it .* repeat with the period.*repeat: true"
    ):
        solve(**keys, hamiltonian=f"sz/2 + ({APERIODIC[name]})*sx")


@pytest.mark.parametrize("drive", PERIODIC)
def test_a_drive_that_repeats_in_spite_of_its_form_is_taken(solve, drive):
    keys = QUBIT | {"hamiltonian": f"sz/2 + ({drive})*sx"}
    found, repeated = solve(**keys), solve(**keys, repeat=True)
    assert found.status == 1
    np.testing.assert_allclose(found.quasienergy, repeated.quasienergy, atol=1e-8)


def test_an_evolution_that_ends_before_the_pulse_is_taken(solve):
    found = solve(
        **EVOLVING, hamiltonian=f"sz/2 + ({APERIODIC['a late ramp']} + cos(t))*sx", periods=[3]
    )
    exact = integrate(lambda t: SZ / 2 + np.cos(t) * SX, 0, 6 * np.pi).sum(axis=1) / np.sqrt(2)
    assert np.linalg.norm(found.state[0] - exact) <= found.error <= 1e-6


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"collapse": ["sm*(1 + tanh(t - 90))"]}, "collapse"),
        ({"baths": [{"operator": "cos(0.9*t)*sx", "spectrum": 1e-4}]}, "baths.0.operator"),
    ],
)
@pytest.mark.parametrize(
    "system", [{"hamiltonian": "sz"}, {"steps": [{"hamiltonian": "sz", "duration": "T"}]}]
)
def test_other_operators_must_repeat_too(solve, system, keys, key):
    with pytest.raises(WorkflowError, match=f"{key}: it does not repeat"):
        solve(**QUBIT, **system, **keys)
    assert solve(**QUBIT, **system, **keys, repeat=True).status != 3


@pytest.mark.parametrize("collapse", [None, []])
def test_an_evolution_measures_at_the_true_time(solve, collapse):
    found = solve(
        **EVOLVING,
        hamiltonian="sz/2",
        collapse=collapse,
        periods=[0, 7],
        times=3,
        expect={"x": "cos(0.9*t)*sx"},
    )
    t = 2 * np.pi * (found.period + found.time)
    np.testing.assert_allclose(found.x, np.cos(0.9 * t) * np.cos(t), atol=2e-6)
