"""Drives and spectra that fool a solver. Every number must be right or flagged."""

import numpy as np
import pytest
from reference import SX, SY, SZ, assert_solves, integrate, site
from scipy.linalg import expm

TAU = 2 * np.pi
EVERYTHING = ["modes", "propagator"]


def around(centre, width):
    """Times at which the reference restarts, closing in on a feature."""
    offsets = width * 3.0 ** np.arange(30)
    times = np.concatenate([centre - offsets, [centre], centre + offsets])
    return list(np.sort(times[(times > 0) & (times < 1)]))


def sech(x):
    return 2 * np.exp(-abs(x)) / (1 + np.exp(-2 * abs(x)))


# The drive as written and in NumPy, with T = 1, and where it is not smooth.
DRIVES = {
    "rectified": ("3*abs(sin(pi*t + 0.4))", lambda t: 3 * abs(np.sin(np.pi * t + 0.4)), [1 - 0.4 / np.pi]),
    "two bumps": ("9*max(abs(t - 0.5) - 0.1, 0)*max(0.4 - abs(t - 0.5), 0)", lambda t: 9 * max(abs(t - 0.5) - 0.1, 0) * max(0.4 - abs(t - 0.5), 0), [0.1, 0.4, 0.6, 0.9]),
    "clipped": ("2*min(max(cos(omega*t), 0), 0.5)", lambda t: 2 * np.clip(np.cos(TAU * t), 0, 0.5), [1 / 6, 1 / 4, 3 / 4, 5 / 6]),
    "cusp": ("sqrt(abs(sin(pi*(t - 0.3))))", lambda t: np.sqrt(abs(np.sin(np.pi * (t - 0.3)))), around(0.3, 1e-12)),
    "narrow triangle": ("1e5*max(0, 1 - abs(t - 0.377)/1e-5)", lambda t: 1e5 * max(0, 1 - abs(t - 0.377) / 1e-5), around(0.377, 1e-5)),
    "narrow cap": ("1e7*max(cos(omega*(t - 0.4)) - 0.99999, 0)", lambda t: 1e7 * max(np.cos(TAU * (t - 0.4)) - 0.99999, 0), around(0.4, np.arccos(0.99999) / TAU)),
    "gaussian": ("1e6*exp(-((t - 0.5035)/1e-6)^2)", lambda t: 1e6 * np.exp(-(((t - 0.5035) / 1e-6) ** 2)), around(0.5035, 1e-6)),
    "faint gaussian on a drive": ("5*cos(omega*t) + exp(-((t - 0.31)/1e-5)^2)", lambda t: 5 * np.cos(TAU * t) + np.exp(-(((t - 0.31) / 1e-5) ** 2)), around(0.31, 1e-5)),
    "sech": ("1e4/cosh((t - 0.62)*1e4)", lambda t: 1e4 * sech((t - 0.62) * 1e4), around(0.62, 1e-4)),
    "lorentzian": ("1e-5/(1e-10 + sin(pi*(t - 0.2))^2)", lambda t: 1e-5 / (1e-10 + np.sin(np.pi * (t - 0.2)) ** 2), around(0.2, 1e-6)),
    "periodic pulse at the ends": ("300*exp(1e4*(cos(omega*t) - 1))", lambda t: 300 * np.exp(1e4 * (np.cos(TAU * t) - 1)), around(0, 1e-3) + around(1, 1e-3)),
    "high power": ("50*cos(pi*(t - 0.45))^2000", lambda t: 50 * np.cos(np.pi * (t - 0.45)) ** 2000, around(0.45, 1e-3)),
    "high power, far from the middle": ("20*cos(pi*(t - 0.02))^400", lambda t: 20 * np.cos(np.pi * (t - 0.02)) ** 400, around(0.02, 1e-2)),
    "pulse as a Fourier series": ("0.1 + 0.2*sum(exp(-(k/20)^2)*cos(k*omega*(t - 0.1)) for k in range(1, 130))", lambda t: 0.1 + 0.2 * np.exp(-((np.arange(1, 130) / 20) ** 2)) @ np.cos(np.arange(1, 130) * TAU * (t - 0.1)), around(0.1, 1e-2)),
    "power of powers": ("500*(((((1 - (t - 0.37)^2)^16)^16)^16)^16)^16", lambda t: 500 * np.exp(16**5 * np.log1p(-((t - 0.37) ** 2))), around(0.37, 1e-3)),
    "steep square": ("2*tanh(1e6*sin(omega*t + 1))", lambda t: 2 * np.tanh(1e6 * np.sin(TAU * t + 1)), around(0.5 - 1 / TAU, 1e-7) + around(1 - 1 / TAU, 1e-7)),
    "narrow window": ("1e4*(tanh((t - 0.3)*1e6) - tanh((t - 0.30005)*1e6))", lambda t: 1e4 * (np.tanh((t - 0.3) * 1e6) - np.tanh((t - 0.30005) * 1e6)), around(0.3, 1e-6) + around(0.30005, 1e-6)),
    "square by division": ("cos(omega*t)/abs(cos(omega*t))", lambda t: np.sign(np.cos(TAU * t)), around(0.25, 1e-14) + around(0.75, 1e-14)),
    "sawtooth by logarithm": ("imag(log(exp(1j*omega*t)))", lambda t: np.angle(np.exp(1j * TAU * t)), around(0.5, 1e-14)),
    "sinc": ("sin(20*pi*(t - 0.5))/(t - 0.5)*sin(pi*t)^2", lambda t: 20 * np.pi * np.sinc(20 * (t - 0.5)) * np.sin(np.pi * t) ** 2, []),
    "fast harmonic": ("cos(omega*t) + 900*cos(320*omega*t)", lambda t: np.cos(TAU * t) + 900 * np.cos(320 * TAU * t), []),
    "frequency modulation": ("20*cos(200*sin(omega*t))", lambda t: 20 * np.cos(200 * np.sin(TAU * t)), []),
    "nearly even": ("9*cos(omega*t + 1e-7)", lambda t: 9 * np.cos(TAU * t + 1e-7), []),
    "even but for a faint harmonic": ("9*cos(omega*t) + 1e-6*sin(2*omega*t)", lambda t: 9 * np.cos(TAU * t) + 1e-6 * np.sin(2 * TAU * t), []),
    "joins but does not repeat": ("30*t^2*(1 - t)^2", lambda t: 30 * t**2 * (1 - t) ** 2, []),
    "root of a square": ("sqrt(1 - cos(omega*t)^2)", lambda t: abs(np.sin(TAU * t)), [0.5]),
    "real power": ("(1.5 + sin(omega*t))^1.7 + 2^cos(omega*t)", lambda t: (1.5 + np.sin(TAU * t)) ** 1.7 + 2 ** np.cos(TAU * t), []),
}  # fmt: skip
SINGLE_PULSES = {
    *("two bumps", "narrow triangle", "gaussian", "faint gaussian on a drive", "sech", "sinc"),
    *("power of powers", "narrow window", "joins but does not repeat"),
}


@pytest.mark.parametrize("name", DRIVES)
def test_awkward_drive(solve, name):
    text, drive, breaks = DRIVES[name]
    keys = {"parameters": {"T": 1}, "save": EVERYTHING, "repeat": name in SINGLE_PULSES}
    result = solve(hamiltonian=f"1.3*sz + ({text})*sx", **keys)
    u = integrate(lambda t: 1.3 * SZ + drive(t) * SX, 0, *sorted(set(breaks)), 1)
    assert_solves(result, u, 1)


def test_pulses_differ_from_point_to_point(solve):
    result = solve(
        parameters={"T": 1},
        sweep={"width": [1e-5, 0.03], "centre": [0.3, 0.5]},
        operators={"Z": "chain(4, sz)", "X": "chain(4, sx) + chain(4, sx, sx)"},
        hamiltonian="Z + exp(-((t - centre)/width)^2)/width/4*X",
        repeat=True,
        save="propagator",
    )
    z, x = ([site(pauli, i, 4) for i in range(4)] for pauli in (SZ, SX))
    drive = sum(x) + sum(x[i] @ x[i + 1] for i in range(3))
    for width, centre in [(1e-5, 0.3), (0.03, 0.5)]:

        def hamiltonian(t, w=width, c=centre):
            return sum(z) + np.exp(-(((t - c) / w) ** 2)) / w / 4 * drive

        u = integrate(hamiltonian, 0, *around(centre, width), 1)
        assert_solves(result.sel(width=width, centre=centre), u, 1)


@pytest.mark.parametrize("harmonic", [1024, 30_000])
def test_very_fast_rotating_field(solve, harmonic):
    result = solve(
        parameters={"T": 1, "w": f"{harmonic}*omega"},
        hamiltonian="0.4*sz + 30*(cos(w*t)*sx + sin(w*t)*sy)",
    )
    assert_solves(result, expm(-1j * ((0.4 - np.pi * harmonic) * SZ + 30 * SX)), 1)


def test_slow_drive(solve):
    result = solve(
        parameters={"omega": 1e-3}, hamiltonian="0.5*sz + 0.5*(cos(omega*t)*sx + sin(omega*t)*sy)"
    )
    period = TAU / 1e-3
    assert_solves(result, -expm(-1j * period * (0.4995 * SZ + 0.5 * SX)), period)


@pytest.mark.parametrize("offset", [1e3, 1e6])
def test_large_offset(solve, offset):
    result = solve(parameters={"T": 1}, hamiltonian=f"{offset} + sz/2 + 2*cos(omega*t)*sx")
    u = integrate(lambda t: SZ / 2 + 2 * np.cos(TAU * t) * SX, 0, 1)
    assert_solves(result, np.exp(-1j * offset) * u, 1)


def test_large_splitting_that_the_drive_does_not_cross(solve):
    result = solve(
        parameters={"T": 1},
        hamiltonian="1e6*site(sz, 0, 2) + site(sz/2 + 2*cos(omega*t)*sx, 1, 2)",
    )
    u = integrate(lambda t: SZ / 2 + 2 * np.cos(TAU * t) * SX, 0, 1)
    assert_solves(result, np.kron(np.diag(np.exp([-1e6j, 1e6j])), u), 1)


def test_large_splitting_that_the_drive_does_cross(solve):
    result = solve(
        parameters={"T": 1}, hamiltonian="2e4*sz + 9*(cos(omega*t)*sx + sin(omega*t)*sy)"
    )
    assert_solves(result, -expm(-1j * ((2e4 - np.pi) * SZ + 9 * SX)), 1)


@pytest.mark.parametrize("slight", [0, 1e-13, 1e-10, 1e-7, 1e-4])
def test_nearly_real_nearly_commuting_and_nearly_degenerate(solve, slight):
    result = solve(
        parameters={"omega": 1.3, "e": slight},
        operators={
            "A": "site(sx, 0, 3) + e*site(sz, 1, 3)",
            "B": "site(sx, 0, 3) + e*site(sy, 1, 3)",
        },
        sweep={"x": [0.6]},
        hamiltonian="x*A + cos(omega*t)^2*B + cos(omega*t)*site(sx + e*sy, 2, 3) + site(sz, 2, 3)",
        save=EVERYTHING,
    )
    a, b = (site(SX, 0, 3) + slight * site(pauli, 1, 3) for pauli in (SZ, SY))

    def hamiltonian(t):
        f = np.cos(1.3 * t)
        return 0.6 * a + f**2 * b + site(f * (SX + slight * SY) + SZ, 2, 3)

    assert_solves(result.isel(x=0), integrate(hamiltonian, 0, TAU / 1.3), TAU / 1.3)


def test_commuting_terms_with_swept_weights(solve):
    result = solve(
        parameters={"T": 1, "J": "uniform(0.5, 1.5, 4, sample)"},
        sweep={"sample": [0, 1]},
        hamiltonian="sum(J[i]*site(sx, i, 5)*site(sx, i + 1, 5) for i in range(4))"
        " + sum(cos(omega*t + i)*site(sy, i, 5) for i in range(5))",
        save=EVERYTHING,
    )
    x, y = ([site(pauli, i, 5) for i in range(5)] for pauli in (SX, SY))
    for sample in (0, 1):
        bonds = np.random.default_rng(sample).uniform(0.5, 1.5, 4)
        static = sum(bonds[i] * x[i] @ x[i + 1] for i in range(4))
        u = integrate(
            lambda t, h=static: h + sum(np.cos(TAU * t + i) * y[i] for i in range(5)), 0, 1
        )
        assert_solves(result.sel(sample=sample), u, 1)


def test_only_some_points_are_even_in_time(solve):
    result = solve(
        parameters={"T": 1},
        sweep={"phase": [0.5, 0, "pi", 1e-9]},
        hamiltonian="sz + 4*cos(omega*t + phase)*sx",
        save=EVERYTHING,
    )
    for phase in result.phase.values:
        u = integrate(lambda t, p=phase: SZ + 4 * np.cos(TAU * t + p) * SX, 0, 1)
        assert_solves(result.sel(phase=phase), u, 1)


def test_a_tolerance_below_rounding_is_flagged_with_the_best_answer(solve):
    keys = {"parameters": {"omega": 1}, "hamiltonian": "0.7*sz + 0.15*(cos(t)*sx + sin(t)*sy)"}
    result = solve(**keys, tolerance=1e-25)
    assert result.status == 2
    assert abs(result.quasienergy - [-0.25, 0.25]).max() * TAU <= result.error < 1e-11


@pytest.mark.parametrize(
    "hamiltonian",
    [
        "sz + x*1e12*cos(omega*t)*sx",
        "sz + cos(x*1e9*omega*t)*sx",
        "sz + abs(cos(x*1e9*omega*t))*sx",
        "sz + sx/abs(cos(x*(pi*t + 0.3)))",
        "sz + x*1e13 + cos(omega*t)*sx",
    ],
)
def test_a_hopeless_point_is_flagged_and_spares_its_neighbour(solve, hamiltonian):
    result = solve(
        sweep={"x": [0, 1]},
        steps=[{"hamiltonian": hamiltonian, "duration": "T"}],
        parameters={"T": 1},
    )
    assert result.status.values.tolist() == [1, 2]
    assert result.error[1] > 1e-8


@pytest.mark.parametrize("size", [2, 12, 70])
@pytest.mark.parametrize(
    "hamiltonian",
    ["Z/x + cos(t)*X", "Z + cos(t)/x*X", "Z + cos(t + 1/x)*X", "Z/x + X", "exp(Z/x/50) + cos(t)*X"],
)
def test_a_point_that_is_not_finite_is_invalid(solve, size, hamiltonian):
    result = solve(
        parameters={"omega": 1, "j": (size - 1) / 2},
        operators={"Z": "jz(j)/j", "X": "jx(j)/j"},
        sweep={"x": [1, 0, 2]},
        hamiltonian=hamiltonian,
        save=EVERYTHING,
    )
    assert result.status.values.tolist() == [1, 3, 1]
    for name in ("quasienergy", "error", *EVERYTHING):
        assert result[name].sel(x=0).isnull().all()
        assert result[name].sel(x=[1, 2]).notnull().all()


@pytest.mark.parametrize(
    "keys",
    [
        {"parameters": {"omega": 1}, "hamiltonian": "sz + cos(t)*sx + bad*sp"},
        {"parameters": {"omega": 1}, "hamiltonian": "sz + cos((1 + bad/2)*t)*sx"},
        {"parameters": {"omega": "1 - 2*bad"}, "hamiltonian": "sz + cos(omega*t)*sx"},
        {
            "steps": [
                {"hamiltonian": "sz", "duration": "1 - 2*bad"},
                {"hamiltonian": "sx", "duration": 5},
            ]
        },
        {"parameters": {"T": 1}, "steps": [{"hamiltonian": "sz", "duration": "1 + bad"}]},
    ],
    ids=[
        "not Hermitian",
        "not periodic",
        "negative period",
        "negative duration",
        "periods disagree",
    ],
)
def test_an_offender_that_the_sample_misses_is_invalid(solve, keys, monkeypatch):
    monkeypatch.setattr("gpuflow.workloads.driven.precheck._MOST_POINTS", 4)
    monkeypatch.setattr("gpuflow.dynamics.periodicity.Periodicity.require", lambda *_: None)
    bad = {"bad": "max(0, 1 - abs(k - 5))"}
    result = solve(
        **keys | {"parameters": keys.get("parameters", {}) | bad}, sweep={"k": range(40)}
    )
    assert result.status.values.tolist() == [3 if k == 5 else 1 for k in range(40)]
    assert result.quasienergy.sel(k=5).isnull().all()
