"""Systems on which an error estimate could be fooled, or a point flagged without need."""

import numpy as np
import pytest
from campaign import trial
from hard_trials import HARD_TRIALS
from reference import SX, SZ, assert_solves, integrate, random_hermitian
from scipy.linalg import expm
from scipy.special import j0

TAU = 2 * np.pi


def assert_right_or_flagged(point, u):
    if point.status == 1:
        assert np.linalg.norm(point.propagator.values - u, 2) <= point.error


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_no_good_point_of_a_random_system_is_further_off_than_its_error(backend, seed):
    good = [outcome for outcome in trial(seed, backend, largest=12) if outcome.is_good]
    assert good
    for outcome in good:
        assert outcome.true_error <= outcome.estimate <= outcome.tolerance, outcome.description


@pytest.mark.parametrize("kind", HARD_TRIALS)
def test_no_good_point_is_wrong_where_errors_are_magnified(backend, kind):
    outcomes = [x for seed in range(2000, 2004) for x in HARD_TRIALS[kind](seed, backend)]
    good = [outcome for outcome in outcomes if outcome.is_good]
    assert good
    for outcome in good:
        assert outcome.true_error <= outcome.estimate, outcome.description


def test_weakly_coupled_distant_level_at_any_resonance_with_the_steps(solve):
    coupling = np.array([[0, 0.3, 1e-6], [0.3, 0, 0], [1e-6, 0, 0]])
    gaps = [95, 143, 287, 289]
    for gap in gaps:
        point = solve(
            parameters={"omega": 1},
            operators={"V": coupling},
            hamiltonian=f"diag([0, 0, {gap}]) + cos(t)*V",
            save="propagator",
        )
        u = integrate(lambda t, gap=gap: np.diag([0, 0, gap]) + np.cos(t) * coupling, 0, TAU)
        assert_solves(point, u, TAU)


def test_rounding_over_many_steps_is_in_the_error(solve):
    result = solve(
        parameters={"omega": 1},
        hamiltonian="sz/2 + 0.01*(cos(1000*t)*sx + sin(1000*t)*sy)",
        tolerance=1e-10,
        save="propagator",
    )
    detuning, rabi = np.longdouble(0.5 - 500), np.longdouble(0.01)
    rate = np.hypot(detuning, rabi)
    angle = rate * np.longdouble(TAU)
    frame = np.diag(np.exp(-1j * 500 * np.longdouble(TAU) * np.array([1, -1])))
    turned = np.cos(angle) * np.eye(2) - 1j * np.sin(angle) * (detuning * SZ + rabi * SX) / rate
    assert result.status == 1
    assert_right_or_flagged(result, (frame @ turned).astype(complex))


PULSES = [
    "sx/w*(w**2/(w**2 + (t - 0.37*T)**2))**3",
    "sx*w/(w**2 + (t - T/2)**2)/3",
    "sx/w/cosh((t - 0.37*T)/w)**2",
    "sx/w*exp(-abs(t - 0.37*T)/w)",
    "sx/T*(1/(1 + exp((0.3*T - t)/w)) - 1/(1 + exp((0.3001*T - t)/w)))*1e4",
    "sx/T*3*cos(omega*t) + sy/T*sin(2*omega*t)",
]


@pytest.mark.parametrize("drive", PULSES)
def test_a_change_of_units_changes_nothing(solve, drive):
    result = solve(
        sweep={"T": [1, 1e-40, 1e-9, 1e24, 1e40]},
        parameters={"w": "1e-5*T"},
        steps=[{"hamiltonian": f"0.3*sz/T + {drive}", "duration": "T"}],
        average={"energy": "sz/T", "time": "sz*t"},
        save=["propagator", "average_energy"],
    )
    period = result["T"]
    assert (result.status == 1).all()
    assert abs(result.propagator[0, 0, 1]) > 0.01
    pure = result.energy * period, result.time / period, result.average_energy * period
    for values in (result.propagator, *pure):
        assert abs(values - values[0]).max() <= 1e-7 * max(1, abs(values[0]).max())


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_constant_matrices_in_extreme_units(solve, unit):
    rng = np.random.default_rng(0)
    h0, v = random_hermitian(rng, 5), random_hermitian(rng, 5)
    point = solve(
        parameters={"omega": unit},
        operators={"H0": unit * h0, "V": unit * v},
        hamiltonian="H0 + cos(omega*t)*V",
        save="propagator",
    )
    assert_solves(point, integrate(lambda t: h0 + np.cos(t) * v, 0, TAU), TAU / unit)


def test_transition_probability_under_a_commuting_drive(solve):
    amplitudes = np.append(33.396293517618695, np.random.default_rng(0).uniform(0, 200, 200))
    result = solve(
        parameters={"omega": 1},
        sweep={"A": amplitudes},
        hamiltonian="A*cos(t)*sx",
        save="transition_probability",
        interpolate=False,
    )
    assert (result.status == 1).all()
    expected = (1 - j0(2 * amplitudes)) / 2
    np.testing.assert_allclose(result.transition_probability[:, 0, 1], expected, atol=1e-8)


def test_beat_between_degenerate_levels_that_is_in_step_with_the_nodes(solve):
    result = solve(
        parameters={"omega": 1}, hamiltonian="(128 + 0.01*cos(t))*sx", save="transition_probability"
    )
    assert result.status == 1
    np.testing.assert_allclose(result.transition_probability, 0.5, atol=1e-8)


@pytest.mark.parametrize("amplitude", [0.7, 100])
def test_micromotion_meets_the_tolerance_inside_the_period(solve, amplitude):
    point = solve(
        parameters={"omega": 1},
        hamiltonian=f"(0.3 + {amplitude}*cos(t))*sz",
        tolerance=1e-11,
        times=5,
        save="micromotion",
    )
    assert point.status == 1
    expected = np.exp(-1j * amplitude * np.sin(TAU * point.time.values))
    np.testing.assert_allclose(point.micromotion[:, 0, 1], expected, rtol=0, atol=1e-11)


def test_degenerate_modes_without_a_drive_are_eigenstates(solve):
    result = solve(
        sweep={"omega": [1 / 11, 1 / 2, 1], "A": [0, 1e-3]},
        hamiltonian="sz/2 + A*cos(omega*t)*sx",
        track="A",
        average={"z": "sz"},
    )
    np.testing.assert_allclose(result.z[:, 0], [[-1, 1]] * 3, atol=1e-8)


@pytest.mark.parametrize("real", [True, False])
@pytest.mark.parametrize("form", ["hamiltonian", "steps"])
def test_degenerate_modes_diagonalise_the_averaged_hamiltonian(solve, real, form):
    rng = np.random.default_rng(3)
    basis = np.linalg.eigh(random_hermitian(rng, 7, real))[1]
    # Three classes, one of them at the edge of the zone, and a level on its own.
    energies = np.array([-2.5, -1.8, 0.2, 0.5, 1.2, 3.4, 4.5])
    h0 = basis @ np.diag(energies) @ basis.conj().T
    system = {
        "hamiltonian": "H0*(1 + cos(t))",
        "steps": [{"hamiltonian": f"{k}*H0", "duration": "pi"} for k in (0.5, 1.5)],
    }
    point = solve(
        parameters={"omega": 1},
        operators={"H0": h0},
        expect={"start": "H0"},
        average={"mean": "H0"},
        save="modes",
        **{form: system[form]},
    )
    assert_solves(point, expm(-1j * TAU * h0), TAU)
    np.testing.assert_allclose(np.sort(point.start), energies, atol=1e-8)
    np.testing.assert_allclose(point["mean"], point.start, atol=1e-7)


@pytest.mark.parametrize(
    ("text", "drive"),
    [
        ("max(cos(t), b*cos(t))", lambda c, b: max(c, b * c)),
        ("min(cos(t), b*cos(t), 2*b*cos(t/2)**2 - b)", lambda c, b: min(c, b * c)),
        ("abs(cos(t) - b*cos(t))", lambda c, b: abs(c - b * c)),
    ],
)
def test_coinciding_arguments_are_not_flagged(solve, text, drive):
    factors = [0.5, 1, 1 + 1e-9]
    result = solve(
        parameters={"omega": 1},
        sweep={"b": factors},
        hamiltonian=f"0.4*sz + {text}*sx",
        save="propagator",
    )
    for b in factors:
        u = integrate(
            lambda t, b=b: 0.4 * SZ + drive(np.cos(t), b) * SX, 0, TAU / 4, 3 * TAU / 4, TAU
        )
        assert_solves(result.sel(b=b), u, TAU)


def test_drives_of_passes_that_a_point_leaves_out_may_be_infinite(solve):
    result = solve(
        parameters={"omega": 1},
        sweep={"n": [0, 1, 3]},
        hamiltonian="0.4*sz + sum(cos(6*t/(n - i))/(n - i) for i in range(n))*sx",
        save="propagator",
    )
    for n in (0, 1, 3):

        def hamiltonian(t, n=n):
            return 0.4 * SZ + sum(np.cos(6 * t / (n - i)) / (n - i) for i in range(n)) * SX

        assert_solves(result.sel(n=n), integrate(hamiltonian, 0, TAU), TAU)


def test_an_inverse_is_held_to_the_tolerance(solve):
    keys = {
        "parameters": {"omega": 1},
        "sweep": {"x": [1e-3, 1e-9]},
        "hamiltonian": "x*inv([[1, 1], [1, 1 + x]])",
    }
    assert solve(**keys).status.values.tolist() == [1, 3]
    assert solve(**keys, tolerance=1e-4).status.values.tolist() == [1, 1]


@pytest.mark.parametrize("amplitude", [100, 300])
def test_growth_at_any_phase_of_a_strong_drive_is_found(solve, amplitude):
    result = solve(
        parameters={"omega": 1},
        sweep={"phase": {"start": 0, "stop": 6, "num": 13}},
        generator=[[0, 0], [0, f"{amplitude}*(0.1 + sin(2*t + phase))"]],
    )
    assert (result.status == 1).all()
    np.testing.assert_allclose(result.exponent[:, 0].real, amplitude / 10, atol=1e-8)


def test_short_growth_within_strong_damping_is_followed(solve):
    result = solve(
        parameters={"omega": 1},
        generator=[[0, 0], [1, "-3e3*(0.99 - cos(t + 0.2))"]],
        save="propagator",
        tolerance=1e-6,
    )
    # The second component is ∫ exp(∫ rate from s to T) ds, which the growth before T dominates.
    s = np.linspace(0, TAU, 400_001)
    exponent = -3e3 * (0.99 * (TAU - s) - np.sin(0.2) + np.sin(s + 0.2))
    assert result.status == 1
    np.testing.assert_allclose(result.propagator[1, 0], np.trapezoid(np.exp(exponent), s), 1e-3)


@pytest.mark.parametrize("operator", ["sz", "sx", "[[1, 2], [0, -1]]"])
def test_growth_and_then_decay_is_right_or_flagged(solve, operator):
    result = solve(
        parameters={"omega": 1},
        sweep={"A": [0.5, *np.geomspace(2, 600, 15)]},
        generator=f"A*sin(t)*{operator}",
        save="propagator",
    )
    assert result.status[0] == 1
    good = result.where(result.status == 1, drop=True)
    off = np.linalg.norm(good.propagator.values - np.eye(2), axis=(1, 2)) / np.sqrt(2)
    assert (off <= good.error.values).all()


def test_a_generator_in_other_units(solve):
    result = solve(
        sweep={"omega": [1, 3e10, 1e-20, 1e60]},
        generator=[[0, 1], ["-omega**2*(0.3 + 0.2*cos(omega*t))", 0]],
        save=["modes", "propagator"],
    )
    assert (result.status == 1).all()
    assert abs(result.multiplier - result.multiplier[0]).max() <= 1e-7
    slopes = result.modes[:, 1] / result.modes[:, 0] / result.omega
    assert abs(slopes - slopes[0]).max() <= 1e-6
    coupling = result.propagator[:, 1, 0] / result.omega
    assert abs(coupling - coupling[0]).max() <= 1e-7


def test_an_average_of_an_open_system_in_other_units(solve):
    result = solve(
        sweep={"T": [6, 6e-30, 6e30]},
        hamiltonian="(3*sz + cos(omega*t)*sx)/T",
        collapse=["sm/sqrt(T)"],
        average={"late": "t*sz"},
    )
    assert (result.status == 1).all()
    np.testing.assert_allclose(result.late / result["T"], result.late[0].item() / 6, atol=1e-7)
