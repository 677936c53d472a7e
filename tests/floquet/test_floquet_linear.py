"""`generator` and `collapse`, against closed forms and adaptive integration."""

import numpy as np
import pytest
from commands import sweep
from matrices import assert_eigenvectors, dagger, normal, unmatched
from scipy.integrate import solve_ivp
from scipy.linalg import expm, null_space
from scipy.special import mathieu_a, mathieu_b

SX, SZ, SM = np.array([[0, 1], [1, 0]]), np.diag([1, -1]), np.eye(2, k=-1)
DRIVEN = {"parameters": {"omega": 1}, "hamiltonian": "sz/2 + cos(t)*sx/2"}


def maps(generator, times):
    n = len(generator(0))

    def rate(t, x):
        return (generator(t) @ x.reshape(n, n)).ravel()

    span, start = (0, times[-1]), np.eye(n, dtype=complex).ravel()
    found = solve_ivp(rate, span, start, "DOP853", times, rtol=1e-13, atol=1e-14, max_step=0.02)
    return found.y.T.reshape(-1, n, n)


def liouvillian(h, *collapse):
    one = np.eye(len(h))
    drift = -1j * h - sum(dagger(c) @ c for c in collapse) / 2
    return (
        np.kron(drift, one)
        + np.kron(one, drift.conj())
        + sum(np.kron(c, c.conj()) for c in collapse)
    )


def fixed_state(whole):
    rho = null_space(whole - np.eye(len(whole)), 1e-9).reshape(2 * [int(len(whole) ** 0.5)])
    return rho / rho.trace()


@pytest.mark.parametrize(("n", "dtype"), [(1, complex), (2, float), (3, complex), (9, float)])
@pytest.mark.parametrize("tolerance", [1e-5, 1e-10])
def test_random_generators(solve, n, dtype, tolerance):
    a, b, c = normal((3, n, n), dtype, seed=n) / n**0.5
    result = solve(
        operators={"A": a, "B": b, "C": c},
        parameters={"T": 2},
        sweep={"g": [0, 3]},
        generator="A + g*sin(pi*t)*B + abs(cos(pi*t - 1))*C",
        tolerance=tolerance,
        save=["modes", "propagator"],
    )
    assert (result.status == 1).all()
    for k, g in enumerate([0, 3]):
        (expected,) = maps(
            lambda t, g=g: a + g * np.sin(np.pi * t) * b + abs(np.cos(np.pi * t - 1)) * c, [2]
        )
        error = np.linalg.norm(result.propagator[k] - expected) / np.linalg.norm(expected)
        assert error <= result.error[k] + 2e-11
        point = result.isel(g=k)
        known = point.isel(level=point.modes.notnull().all("basis") & point.exponent.notnull())
        assert known.sizes["level"] > n / 2
        assert_eigenvectors(known.propagator.values, known.multiplier.values, known.modes.values)
        np.testing.assert_allclose(np.exp(2 * known.exponent), known.multiplier, rtol=1e-12)
    assert (np.diff(abs(result.multiplier)) <= 1e-9).all()


def test_mathieu_characteristic_values(solve):
    edges = [mathieu_a(0, 1), mathieu_b(1, 1), mathieu_a(1, 1), mathieu_b(2, 1)]
    result = solve(
        parameters={"T": "pi"}, sweep={"a": [*edges, 3]}, generator=[[0, 1], ["2*cos(2*t) - a", 0]]
    )
    np.testing.assert_allclose(result.multiplier.sum("level")[:4], [2, -2, -2, 2], atol=1e-7)
    stable = result.multiplier.values[4]
    assert stable[0] == stable[1].conj()
    assert stable[0].imag < 0


def test_a_hamiltonian_as_a_generator(solve):
    result = solve(
        parameters={"omega": 1}, generator=f"-1j*({DRIVEN['hamiltonian']})", expect={"z": "sz"}
    )
    closed = solve(**DRIVEN, expect={"z": "sz"})
    np.testing.assert_allclose(result.exponent[::-1], -1j * closed.quasienergy, atol=1e-8)
    np.testing.assert_allclose(result.z[::-1], closed.z, atol=1e-7)


def test_a_narrow_pulse_is_not_stepped_over(solve):
    result = solve(parameters={"T": 1}, generator="1e4*exp(-(1e4*(t - 0.37))^2)", repeat=True)
    assert complex(result.exponent[0]) == pytest.approx(np.pi**0.5, abs=1e-8)


@pytest.mark.parametrize("rate", [-1e6, -1e3, 1e3])
def test_a_leading_exponent_stays_finite_where_its_multiplier_does_not(solve, rate):
    result = solve(
        parameters={"T": 1, "g": rate}, generator=[["g + cos(2*pi*t)", 1], [0, "g - 1e5"]]
    )
    assert complex(result.exponent[0]) == pytest.approx(rate, abs=1e-7)
    assert np.isnan(result.exponent[1])
    assert result.status == (2 if rate > 0 else 1)


@pytest.mark.parametrize("n", [2, 3])
def test_random_open_systems(solve, n):
    h, v, c, d, o = normal((5, n, n), complex, seed=n) / 3
    h, v = h + dagger(h), v + dagger(v)
    result = solve(
        operators={"H": h, "V": v, "C": c, "D": d, "O": o},
        parameters={"omega": 2},
        hamiltonian="H + sin(2*t)*V",
        collapse=["C + cos(2*t)*D", "exp(1j*t)*D"],
        expect={"o": "O", "v": "cos(t)*V"},
        average={"mean": "cos(2*t)*O + H", "energy": "H"},
    )
    times = np.arange(65) * np.pi / 64
    steps = maps(lambda t: liouvillian(h + np.sin(2 * t) * v, c + np.cos(2 * t) * d, d), times)
    rho = fixed_state(steps[-1])
    path = (steps[:-1] @ rho.ravel()).reshape(-1, n, n)
    assert result.status == 1
    assert unmatched(result.multiplier.values, np.linalg.eigvals(steps[-1])) < 1e-8
    np.testing.assert_allclose(result.steady_state, rho, atol=1e-8)
    observed = np.cos(2 * times[:-1, None, None]) * o + h
    expected = [(o @ rho).trace(), (v @ rho).trace(), (observed @ path).trace(0, 1, 2).mean()]
    np.testing.assert_allclose([result.o, result.v, result["mean"]], expected, atol=1e-8)
    assert [result[name].dtype for name in ("o", "v", "mean", "energy")] == [complex, float] * 2


def test_kicks_and_steps_with_damping(solve):
    steps = [{"kick": "0.7*sx"}, {"hamiltonian": "sz", "duration": 2}]
    result = solve(steps=steps, collapse=["0.5*sm"], average={"up": "sp*sm"})
    kick = expm(liouvillian(0.7 * SX))
    rho = fixed_state(expm(2 * liouvillian(SZ, 0.5 * SM)) @ kick)
    np.testing.assert_allclose(result.steady_state, rho, atol=1e-12)
    assert float(result.up) == pytest.approx((kick @ rho.ravel())[0].real * 2 * -np.expm1(-0.5))
    alone = solve(steps=steps[:1], collapse=["0.5*sm"]).steady_state
    np.testing.assert_allclose(
        alone, fixed_state(expm(liouvillian(0 * SZ, 0.5 * SM)) @ kick), atol=1e-12
    )


def test_strong_damping_neither_overflows_nor_stalls(solve):
    rates = np.array([1e2, 1e3, 1e4, 1e6, 1e9])
    result = solve(**DRIVEN, sweep={"g": rates}, collapse=["sqrt(g)*sm"], average={"up": "sp*sm"})
    assert (result.status == 1).all()
    assert np.isnan(result.exponent[:, 1:]).all()
    # The state follows the drive, with a population of (cos(t)/g)².
    np.testing.assert_allclose(result.up * rates**2, 0.5, rtol=2e-3)
    np.testing.assert_allclose(result.multiplier[:, 0], 1, atol=1e-9)


def test_a_fast_undamped_mode_survives_beside_a_damped_one(solve):
    generator = [["-1e7*(2 + cos(2*pi*t))", 0, 0], [1, 0, 100], [0, -100, 0]]
    result = solve(parameters={"T": 1}, generator=generator)
    assert result.status == 1
    assert unmatched(result.multiplier.values, [np.exp(100j), np.exp(-100j), 0]) < 1e-8


@pytest.mark.parametrize("tolerance", [1e-2, 1e-8])
def test_a_steady_state_that_is_not_unique_is_flagged(solve, tolerance):
    result = solve(
        parameters={"omega": 1},
        sweep={"loss": [0, 0.1], "dephasing": [0, 1, 1e6]},
        hamiltonian="(1.2 + cos(t))*sz",
        collapse=["sqrt(dephasing)*sz", "sqrt(loss)*sm"],
        expect={"z": "sz"},
        tolerance=tolerance,
    )
    assert result.status.values.tolist() == [[2, 2, 2], [1, 1, 1]]
    assert np.isnan(result.steady_state[0]).all()
    np.testing.assert_allclose(result.multiplier[0, 1:, :2], 1, atol=1e-7)
    np.testing.assert_allclose(result.z[1], -1, atol=tolerance)


def test_bad_points_spoil_no_other(solve):
    result = solve(
        parameters={"omega": 1}, sweep={"x": [1, 0, 1e-9, 2]}, generator="1j*cos(t)*sx/x + 1j*sz"
    )
    assert result.status.values.tolist() == [1, 3, 2, 1]
    np.testing.assert_allclose(abs(result.multiplier[[0, 3]]), 1, atol=1e-12)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("generator: sx\nhamiltonian: sx", "one of hamiltonian, steps and generator"),
        ("generator: cos(1.3*t)*sp", "generator: it does not repeat"),
        ("generator: sx\ncollapse: [sm]", "cannot be used with generator"),
        ("generator: sx\naverage: {z: sz}", "cannot be used with generator"),
        ("generator: sx\nsave: gap_ratio", "cannot be saved with generator"),
        ("hamiltonian: sp\ncollapse: [sm]", "must be Hermitian"),
        ("hamiltonian: sx\ncollapse: [t*sm]", "collapse: it does not repeat"),
        ("hamiltonian: sx\ncollapse: [destroy(3)]", "collapse.0: it is 3 x 3"),
        ("hamiltonian: sx\ncollapse: [sm]\nmethod: sambe", "sambe cannot be used"),
        ("hamiltonian: number(65)\ncollapse: [destroy(65)]", "over the limit of 64"),
    ],
)
def test_refusals(keys, cause):
    done = sweep(f"workflow: floquet\nparameters: {{omega: 1}}\n{keys}\n")
    assert (done.exit_code, cause in done.output) == (2, True), done.output
