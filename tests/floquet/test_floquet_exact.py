"""Systems whose quasienergies are known in closed form."""

import numpy as np
import pytest
from reference import SX, SY, SZ, assert_solves, distance, site
from scipy.linalg import expm

import gpuflow

EVERYTHING = ["modes", "propagator"]


def assert_levels(point, energies, period, bound=1e-8):
    assert point.status == 1
    got, wanted = (np.exp(-1j * period * np.asarray(e)) for e in (point.quasienergy, energies))
    assert distance(got, wanted) <= bound


@pytest.mark.parametrize("j", [0.5, 1, 1.5, 2, 4, 9.5, 16, 31.5, 32, 40])
def test_spin_in_a_rotating_field(solve, j):
    omega, period = 1.3, 2 * np.pi / 1.3
    result = solve(
        parameters={"omega": omega, "j": j},
        sweep={"sense": [1, -1], "A": [0, 0.7]},
        hamiltonian="jz(j) + A*(cos(omega*t)*jx(j) + sense*sin(omega*t)*jy(j))",
    )
    m = np.arange(-j, j + 1)
    for sense in (1, -1):
        for amplitude in (0, 0.7):
            levels = m * np.hypot(1 - sense * omega, amplitude) + j * omega
            assert_levels(result.sel(sense=sense, A=amplitude), levels, period)


def test_rotating_field_written_with_exponentials(solve):
    result = solve(
        parameters={"omega": 1},
        hamiltonian="0.7*sz + 0.15*(exp(-1j*omega*t)*sp + exp(1j*t*omega)*sm)",
        save=EVERYTHING,
    )
    assert_solves(result, -expm(-2j * np.pi * (0.2 * SZ + 0.15 * SX)), 2 * np.pi)


def test_driven_oscillator_shifts_every_low_level_alike(solve):
    result = solve(
        parameters={"omega": 1.37},
        operators={"a": "destroy(40)"},
        hamiltonian="dag(a)*a + 0.3*cos(omega*t)*(a + dag(a))",
    )
    shift = 0.3**2 / (2 * (1.37**2 - 1))
    for level in range(5):
        folded = (level + shift + 1.37 / 2) % 1.37 - 1.37 / 2
        assert abs(result.quasienergy - folded).min() < 2e-9


def test_tunnelling_is_destroyed_near_the_zeros_of_j0(solve):
    result = solve(
        parameters={"omega": 1},
        sweep={"A": [2.39315975, 5.51344874]},
        hamiltonian="0.1*sx + A/2*cos(omega*t)*sz",
    )
    assert abs(result.quasienergy).max() < 2e-9


def test_one_level_averages_its_drive(solve):
    result = solve(parameters={"T": 2}, sweep={"A": [0.2, 1]}, hamiltonian="A*cos(omega*t)^2")
    np.testing.assert_allclose(result.quasienergy, [[0.1], [0.5]], atol=1e-9)


def test_commuting_drive_averages_out(solve):
    result = solve(parameters={"T": 1}, hamiltonian="(0.3 + 50*cos(omega*t))*sx", save=EVERYTHING)
    assert_solves(result, expm(-0.3j * SX), 1)


@pytest.mark.parametrize("hamiltonian", ["0*sz", "cos(omega*t)*0*sz", "0*eye(2) + 0"])
def test_nothing_happens(solve, hamiltonian):
    result = solve(parameters={"T": 1}, hamiltonian=hamiltonian, save=EVERYTHING)
    assert_solves(result, np.eye(2), 1)


def test_levels_on_the_zone_edge_are_at_its_lower_end(solve):
    result = solve(parameters={"omega": 1}, hamiltonian="diag([0.5, -0.5, 1, 0.2])", save="modes")
    assert_levels(result, [0.5, 0.5, 0, 0.2], 2 * np.pi, 1e-14)
    assert ((result.quasienergy >= -0.5) & (result.quasienergy < 0.5)).all()


def test_steps_act_in_time_order(solve):
    result = solve(
        steps=[
            {"hamiltonian": "sx", "duration": 0.4},
            {"kick": "t*sz"},
            {"hamiltonian": "2*t*sy", "duration": 0.6},
            {"hamiltonian": 0.5, "duration": 1},
        ],
        save=EVERYTHING,
    )
    u = np.exp(-0.5j) * expm(-0.84j * SY) @ expm(-0.4j * SZ) @ expm(-0.4j * SX)
    assert_solves(result, u, 2)


@pytest.mark.parametrize("kick", ["sx", "sy"])
@pytest.mark.parametrize("length", [2, 7])
def test_kicked_chain(solve, kick, length):
    result = solve(
        parameters={"L": length},
        sweep={"g": [0, 0.72], "tau": [0.8, 1.1]},
        steps=[
            {"hamiltonian": "chain(L, sz, sz) + g*chain(L, sz)", "duration": "tau"},
            {"kick": f"g*chain(L, {kick})"},
        ],
        save=EVERYTHING,
    )
    z = [site(SZ, i, length) for i in range(length)]
    field = sum(site({"sx": SX, "sy": SY}[kick], i, length) for i in range(length))
    for g in (0, 0.72):
        static = sum(z[i] @ z[i + 1] for i in range(length - 1)) + g * sum(z)
        for tau in (0.8, 1.1):
            u = expm(-1j * g * field) @ expm(-1j * tau * static)
            assert_solves(result.sel(g=g, tau=tau), u, tau)


@pytest.mark.parametrize(("parameters", "period"), [({}, 1), ({"T": 3}, 3), ({"omega": "pi"}, 2)])
def test_period_of_kicks_alone(solve, parameters, period):
    result = solve(parameters=parameters, steps=[{"kick": "0.6*sx"}])
    np.testing.assert_allclose(result.quasienergy, [-0.6 / period, 0.6 / period])


def test_durations_may_use_the_period_and_be_zero(solve):
    result = solve(
        parameters={"T": 2},
        sweep={"duty": [0, 0.25]},
        steps=[
            {"hamiltonian": "sx*cos(t)", "duration": "duty*T"},
            {"hamiltonian": "sz", "duration": "(1 - duty)*T"},
        ],
    )
    assert_solves(result.sel(duty=0), expm(-2j * SZ), 2)
    assert_solves(result.sel(duty=0.25), expm(-1.5j * SZ) @ expm(-1j * np.sin(0.5) * SX), 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "exchange"), [(11, 0), (12, 0), (12, 0.2)])
def test_thousands_of_levels(length, exchange):
    """In the frame that turns with the field, H is static."""
    static = "chain(L, sz, sz)/3 + 0.3*site(sz, 0, L) + J*(chain(L, sx, sx) + chain(L, sy, sy))"

    def levels(hamiltonian):
        parameters = {"omega": 7, "L": length, "J": exchange}
        workflow = {"workflow": "floquet", "parameters": parameters, "hamiltonian": hamiltonian}
        result = gpuflow.sweep(workflow, backend="cupy", cluster="direct", quiet=True)
        assert result.status == 1
        return result.quasienergy

    driven = levels(f"{static} + 0.2*(cos(omega*t)*chain(L, sx) + sin(omega*t)*chain(L, sy))")
    turning = levels(f"{static} + 0.2*chain(L, sx) + omega/2*(L - chain(L, sz))")
    np.testing.assert_allclose(driven, turning, atol=1e-8, rtol=0)
