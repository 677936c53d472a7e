"""What is derived from the modes, against an independent integrator."""

from itertools import pairwise

import numpy as np
import pytest
from reference import SX, SY, SZ, assert_solves, integrate, random_hermitian, site
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from gpuflow.operators.matrix import WrittenOut
from gpuflow.operators.sectors import eigenspace

TAU = 2 * np.pi


def heisenberg_mean(hamiltonian, operator, *times):
    """∫ U†(t) O(t) U(t) dt and U at the end, from one larger differential equation."""
    size = len(hamiltonian(0))

    def slope(t, y):
        u = y.reshape(2, size, size)[0]
        return np.ravel([-1j * hamiltonian(t) @ u, u.conj().T @ operator(t) @ u])

    y = np.ravel([np.eye(size, dtype=complex), np.zeros((size, size))])
    for span in pairwise(times):
        y = solve_ivp(slope, span, y, "DOP853", rtol=1e-12, atol=1e-13).y[:, -1]
    return y.reshape(2, size, size)[::-1]


def in_modes(operator, point):
    modes = point.modes.values
    return np.einsum("im,ij,jm->m", modes.conj(), operator, modes)


@pytest.mark.parametrize("method", ["propagator", "sambe"])
@pytest.mark.parametrize("real", [True, False])
@pytest.mark.parametrize("size", [2, 5, 12])
def test_random_system(solve, size, real, method):
    rng = np.random.default_rng(size)
    h0, v, o = (random_hermitian(rng, size, real) for _ in range(3))
    result = solve(
        parameters={"T": 2},
        operators={"H0": h0, "V": v, "O": o},
        sweep={"A": [0.3, 6]},
        hamiltonian="7 + 3*H0 + A*cos(omega*t)*V",
        method=method,
        expect={"start": "A*O*(1 + t)", "lowering": f"destroy({size})"},
        average={"plain": "O", "moving": "sin(9*omega*t)*O + t*V", "product": "O*V"},
        times=5,
        save=["modes", "micromotion", "average_energy"],
    )
    point = result.sel(A=6)

    def hamiltonian(t):
        return 7 * np.eye(size) + 3 * h0 + 6 * np.cos(np.pi * t) * v

    assert_solves(point, integrate(hamiltonian, 0, 2), 2)
    np.testing.assert_allclose(point.start, in_modes(6 * o, point), atol=1e-12)
    lowering = np.diag(np.sqrt(np.arange(1, size)), 1)
    np.testing.assert_allclose(point.lowering, in_modes(lowering, point), atol=1e-12)
    for name, operator in {
        "plain": lambda t: o,
        "moving": lambda t: np.sin(9 * np.pi * t) * o + t * v,
        "product": lambda t: o @ v,
        "average_energy": hamiltonian,
    }.items():
        mean = heisenberg_mean(hamiltonian, operator, 0, 2)[0] / 2
        np.testing.assert_allclose(point[name], in_modes(mean, point), atol=1e-7)
    assert [point[name].dtype.kind for name in ("start", "lowering", "moving", "product")] == list(
        "fcfc"
    )
    np.testing.assert_array_equal(point.time, np.arange(5) / 5)
    for k, t in enumerate(2 * point.time.values):
        u = integrate(hamiltonian, 0, t) if k else np.eye(size)
        wanted = u @ point.modes.values * np.exp(1j * point.quasienergy.values * t)
        np.testing.assert_allclose(point.micromotion[k], wanted, atol=1e-7)


@pytest.mark.parametrize("length", [1, 4, 7])
def test_half_a_period_is_enough_for_a_real_even_system(solve, length):
    result = solve(
        parameters={"T": 1, "L": length},
        hamiltonian="chain(L, sz, sz) + chain(L, sz)/3 + site(sz, 0, L) + 5*cos(omega*t)*chain(L, sx)",
        average={"z": "site(sz, 0, L)"},
        save="modes",
    )
    z, x = ([site(pauli, i, length) for i in range(length)] for pauli in (SZ, SX))
    static = sum(a @ b for a, b in pairwise(z)) + sum(z) / 3 + z[0]
    mean, _ = heisenberg_mean(lambda t: static + 5 * np.cos(TAU * t) * sum(x), lambda t: z[0], 0, 1)
    assert result.status == 1
    np.testing.assert_allclose(result.z, in_modes(mean, result), atol=2e-8)


def test_pulses_and_kinks_in_the_drive_and_in_the_operator(solve):
    result = solve(
        parameters={"T": 1},
        steps=[
            {"hamiltonian": "sz + 1e4*exp(-((t - 0.3)/1e-4)^2)*sx + abs(t - 0.5)*sy", "duration": 1}
        ],
        average={"o": "1e5*max(0, 1 - abs(t - 0.8)/1e-5)*sx + cos(40*omega*t)*sy + sz"},
        times=4,
        save=["modes", "micromotion"],
    )

    def hamiltonian(t):
        return SZ + 1e4 * np.exp(-(((t - 0.3) / 1e-4) ** 2)) * SX + abs(t - 0.5) * SY

    def operator(t):
        return 1e5 * max(0, 1 - abs(t - 0.8) / 1e-5) * SX + np.cos(40 * TAU * t) * SY + SZ

    mean, _ = heisenberg_mean(
        hamiltonian, operator, 0, 0.299, 0.3, 0.301, 0.5, 0.79999, 0.8, 0.80001, 1
    )
    assert result.status == 1
    np.testing.assert_allclose(result.o, in_modes(mean, result), atol=3e-8)
    halfway = integrate(hamiltonian, 0, 0.299, 0.3, 0.301, 0.5) @ result.modes.values
    np.testing.assert_allclose(
        result.micromotion[2], halfway * np.exp(0.5j * result.quasienergy.values), atol=1e-7
    )


def test_an_average_that_cannot_converge_is_flagged(solve):
    result = solve(
        parameters={"T": 1},
        sweep={"k": [1, 1e9], "x": [1, 0]},
        hamiltonian="sz + cos(omega*t)*sx/x",
        average={"o": "cos(k*t)*sz"},
        save=["micromotion", "transition_probability"],
        track="k",
    )
    assert result.status.values.tolist() == [[1, 3], [2, 3]]


def test_steps_and_kicks(solve):
    result = solve(
        steps=[
            {"hamiltonian": "2 + 30*sx", "duration": 0.5},
            {"kick": "0.7*sz"},
            {"hamiltonian": "sy*t + sx", "duration": 1.5},
        ],
        average={"z": "sz"},
        times=4,
        save=["modes", "micromotion", "average_energy"],
    )
    first = 2 * np.eye(2) + 30 * SX
    before = expm(-0.5j * first)
    kicked = expm(-0.7j * SZ) @ before

    def second(t):
        return SY * t + SX

    def mean(during_first, during_second):
        late = heisenberg_mean(second, during_second, 0.5, 2)[0]
        return (
            heisenberg_mean(lambda t: first, during_first, 0, 0.5)[0]
            + kicked.conj().T @ late @ kicked
        )

    np.testing.assert_allclose(
        result.z, in_modes(mean(lambda t: SZ, lambda t: SZ) / 2, result), atol=1e-8
    )
    energy = mean(lambda t: first, second) + 0.7 * before.conj().T @ SZ @ before
    np.testing.assert_allclose(result.average_energy, in_modes(energy / 2, result), atol=1e-7)
    for k, u in enumerate([np.eye(2), before, integrate(second, 0.5, 1) @ kicked]):
        wanted = u @ result.modes.values * np.exp(0.5j * k * result.quasienergy.values)
        np.testing.assert_allclose(result.micromotion[k], wanted, atol=1e-8)


def test_with_kicks_alone_the_modes_rest_for_the_period(solve):
    result = solve(
        parameters={"T": 2},
        steps=[{"kick": "0.4*sx"}, {"kick": "0.9*sz"}],
        expect={"start": "sz"},
        average={"z": "sz"},
        times=2,
        save=["modes", "micromotion"],
    )
    np.testing.assert_allclose(result.z, result.start, atol=1e-12)
    np.testing.assert_allclose(
        result.micromotion[1], result.modes * np.exp(-1j * result.quasienergy), atol=1e-12
    )


def test_transitions_of_a_rabi_oscillation(solve):
    result = solve(
        parameters={"omega": 1},
        sweep={"detuning": [0, 0.3, 0.8]},  # the last makes the levels degenerate
        hamiltonian="(1 + detuning)/2*sz + 0.3*(cos(t)*sx + sin(t)*sy)",
        save="transition_probability",
    )
    flip = 0.36 / (0.36 + result.detuning**2) / 2
    np.testing.assert_allclose(result.transition_probability[:, 1, 0], flip, atol=1e-8)
    np.testing.assert_allclose(result.transition_probability.sum("final"), 1, atol=1e-8)


@pytest.mark.parametrize("splitting", [0.5, 0.25])
def test_transitions_at_degeneracies(solve, splitting):
    """Identical spins, whose levels are degenerate; with these splittings across the edge too."""
    result = solve(
        parameters={"omega": 1},
        hamiltonian=f"({splitting} + cos(t))*chain(3, 0.6*sx + 0.8*sy)",
        save="transition_probability",
    )
    t = np.arange(400) / 400 * 4 * TAU  # a whole number of revivals
    flip = np.sin(splitting * t + np.sin(t)) ** 2
    flips = np.array([[(i ^ j).bit_count() for j in range(8)] for i in range(8)])[..., None]
    np.testing.assert_allclose(
        result.transition_probability, (flip**flips * (1 - flip) ** (3 - flips)).mean(-1), atol=1e-8
    )


def test_gap_ratio_goes_round_the_zone(solve):
    result = solve(parameters={"omega": 10}, hamiltonian="diag([-4, -3, 0, 4])", save="gap_ratio")
    assert float(result.gap_ratio) == pytest.approx(np.mean([1 / 3, 3 / 4, 2 / 4, 1 / 2]))


@pytest.mark.parametrize(("symmetry", "value"), [("reflection(4)", -1), ("shift", "1j")])
def test_a_sector_holds_those_levels_of_the_whole(solve, symmetry, value):
    shift = np.eye(16)[[(i >> 1) | (i & 1) << 3 for i in range(16)]]
    keys = {
        "parameters": {"T": 1},
        "operators": {"shift": shift, "S": symmetry},
        "sweep": {"g": [0.4, 0.9]},
        "hamiltonian": "ring(4, sz, sz) + g*chain(4, sz) + 2*cos(omega*t)*exp(g*chain(4, sx)/4)",
        "average": {"x": "site(sx, 0, 4)"},
        "times": 2,
        "save": ["modes", "propagator", "micromotion", "transition_probability"],
    }
    whole, part = (
        solve(**keys).sel(g=0.9),
        solve(**keys, sector=[{"operator": "S", "value": value}]).sel(g=0.9),
    )
    modes, matrix = (
        part.modes.values,
        shift
        if symmetry == "shift"
        else np.eye(16).reshape(2, 2, 2, 2, 16).transpose(3, 2, 1, 0, 4).reshape(16, 16),
    )
    assert part.status == 1
    assert modes.shape == (16, 6 if value == -1 else 3)
    np.testing.assert_allclose(matrix @ modes, complex(value) * modes, atol=1e-12)
    np.testing.assert_allclose(
        whole.propagator.values @ modes, modes * np.exp(-1j * part.quasienergy.values), atol=1e-8
    )
    np.testing.assert_allclose(
        part.propagator.values @ modes, whole.propagator.values @ modes, atol=1e-8
    )
    np.testing.assert_allclose(part.micromotion[0], modes, atol=1e-12)
    np.testing.assert_allclose(
        part.transition_probability.sum("final"), (abs(modes) ** 2).sum(1), atol=1e-8
    )


def test_a_point_that_breaks_the_symmetry_unsampled_is_invalid(solve, monkeypatch):
    monkeypatch.setattr("gpuflow.expr.points._MOST_FEW", 2)
    result = solve(
        sweep={"k": range(9)},
        steps=[{"kick": "chain(2, sx) + max(0, 1 - abs(k - 5))*site(sz, 0, 2)"}],
        sector=[{"operator": "reflection(2)", "value": 1}],
    )
    assert result.status.values.tolist() == [3 if k == 5 else 1 for k in range(9)]


@pytest.mark.parametrize(
    ("text", "drive"),
    [
        ("25*cos(t)", lambda t: 25 * np.cos(t)),
        ("1e-4*cos(20*t)", lambda t: 1e-4 * np.cos(20 * t)),
        ("exp(2*sin(t + 1))", lambda t: np.exp(2 * np.sin(t + 1))),
        ("0", lambda t: 0),
    ],
)
def test_sambe_raises_its_cutoff(solve, text, drive):
    result = solve(
        parameters={"omega": 1},
        hamiltonian=f"diag([0, 20, 1]) + {text}*(eye(3, 1) + eye(3, -1))",
        method="sambe",
        save=["modes", "propagator"],
    )
    hops = np.eye(3, k=1) + np.eye(3, k=-1)
    assert_solves(result, integrate(lambda t: np.diag([0, 20, 1]) + drive(t) * hops, 0, TAU), TAU)


@pytest.mark.parametrize("drive", ["abs(cos(t))", "1e6*exp(-((t - 2)*1e6)^2)", "cos(5000*t)"])
def test_sambe_flags_a_drive_that_no_cutoff_holds(solve, drive):
    keys = {"parameters": {"omega": 1}, "method": "sambe", "repeat": "exp" in drive}
    result = solve(hamiltonian=f"0.3*sz + {drive}*sx", **keys)
    assert result.status == 2


def test_a_point_that_is_given_up_has_nan_everywhere(solve):
    result = solve(
        parameters={"T": 1},
        sweep={"A": [1, 1e12, 2]},
        hamiltonian="sz + A*cos(omega*t)*sx",
        track="A",
        average={"z": "sz"},
        save=["micromotion", "transition_probability", "average_energy", "gap_ratio"],
    )
    assert result.status.values.tolist() == [1, 2, 1]
    for name in result.drop_vars(["status", "error"]):
        assert result[name].isel(A=1).isnull().all()
        assert result[name].isel(A=2).notnull().all()


def test_a_real_result_is_flagged_only_where_its_operator_is_not_hermitian(solve, monkeypatch):
    monkeypatch.setattr("gpuflow.expr.points._MOST_FEW", 2)
    result = solve(
        parameters={"T": 1},
        sweep={"k": range(9)},
        hamiltonian="sz + cos(omega*t + 1)*sx",
        expect={"rarely": "sz*(1 + 1j*max(0, 1 - abs(k - 5)))"},
        average={"huge": "1e15*sy"},
        tolerance=1e-3,
    )
    assert (result.status == 3).values.tolist() == [k == 5 for k in range(9)]


def test_transitions_in_a_complex_sector_where_the_system_is_real(solve):
    symmetry = np.linalg.eigh(random_hermitian(np.random.default_rng(0), 3))[1]
    symmetry = symmetry * [1, 1, -1] @ symmetry.conj().T
    b = eigenspace([(WrittenOut(symmetry), 1)]).dense()
    result = solve(
        parameters={"T": 1},
        operators={"S": symmetry, "Z": b @ SZ @ b.conj().T, "X": b @ SX @ b.conj().T},
        hamiltonian="Z + 4*cos(omega*t)*X",
        sector=[{"operator": "S", "value": 1}],
        times=64,
        save=["modes", "micromotion", "transition_probability"],
    )
    weights = (abs(result.micromotion) ** 2).mean("time").values
    wanted = weights @ (abs(result.modes.values) ** 2).T
    np.testing.assert_allclose(result.transition_probability, wanted, atol=1e-8)
