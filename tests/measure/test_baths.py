"""Harmonics, Floquet-Markov rates and populations, against sums that are done another way."""

import warnings

import numpy as np
import pytest
from reference import SX, SY, SZ, random_hermitian
from scipy.integrate import solve_ivp
from scipy.linalg import expm, null_space

import gpuflow
from gpuflow.backends.cpu.backend import CPU
from gpuflow.expr import real
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.points import Points
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet.sidebands.bath import NU, Bath, spectral_density
from gpuflow.floquet.sidebands.even import Even, Mirrored

QUBIT = {"parameters": {"omega": 1.3}, "hamiltonian": "sz/2 + 0.7*cos(omega*t)*sx"}
WEAK = 1e-4  # so that the rates are small against the gaps
OHMIC = [{"operator": "sx + 0.3*sz", "spectrum": "0.01*ohmic(nu, 0.4)"}]


def ohmic(nu, temperature=0.4):
    nu = np.where(nu == 0, 1e-300, nu)
    return nu / -np.expm1(np.minimum(-nu / temperature, 700))


def smooth_harmonics(point, hamiltonian, operator, period, count=256):
    """The harmonics k and X[k, a, b] of a result's own modes, by Runge-Kutta steps and an FFT."""
    times, modes = np.arange(count) * period / count, point.modes.values

    def slope(t, y):
        return (-1j * hamiltonian(t) @ y.reshape(modes.shape)).ravel()

    y = solve_ivp(slope, (0, period), modes.ravel(), "DOP853", times, rtol=1e-13, atol=1e-14).y
    moving = y.T.reshape(count, *modes.shape) * np.exp(
        1j * times[:, None, None] * point.quasienergy.values
    )
    elements = moving.conj().swapaxes(1, 2) @ operator @ moving
    return np.fft.fftfreq(count, 1 / count), np.fft.fft(elements, axis=0) / count


def piecewise_harmonics(point, steps, operator, k):
    """The same in closed form, for steps (H, duration) in which a kick has the duration None."""
    period, energies = sum(d or 0 for _, d in steps), point.quasienergy.values
    states, start, total = point.modes.values, 0.0, 0
    for h, duration in steps:
        if duration:
            levels, basis = np.linalg.eigh(h)
            c, o = basis.conj().T @ states, basis.conj().T @ operator @ basis
            slow = 2 * np.pi / period * k[:, None, None] + energies[:, None] - energies
            beats = (levels[:, None] - levels)[..., None, None, None] - slow
            integrals = (
                duration * np.exp(0.5j * beats * duration) * np.sinc(beats * duration / 2 / np.pi)
            )
            total += np.einsum("ia,ij,jb,ijkab->kab", c.conj(), o, c, integrals) * np.exp(
                -1j * slow * start
            )
            start += duration
        states = expm(-1j * h * (duration or 1)) @ states
    return total / period


def golden_rule(point, k, x, spectrum, omega):
    energies, diagonal = point.quasienergy.values, np.einsum("kaa->ka", x)
    frequencies = energies[:, None] - energies + omega * k[:, None, None]
    rate = (spectrum(frequencies) * abs(x) ** 2).sum(axis=0) * (1 - np.eye(len(energies)))
    apart = abs(diagonal[:, :, None] - diagonal[:, None]) ** 2 / 2
    return rate, (spectrum(omega * k)[:, None, None] * apart).sum(axis=0)


def assert_rates(point, rate, dephasing, within=1e-7):
    """Ten tolerances leave room for the errors of the modes, which are not the sum's."""
    assert point.status == 1
    np.testing.assert_allclose(point.rate, rate, rtol=0, atol=within * rate.max())
    np.testing.assert_allclose(
        point.dephasing_rate, dephasing, rtol=0, atol=within * max(rate.max(), dephasing.max())
    )
    (steady,) = null_space(rate.T - np.diag(rate.sum(axis=1)), 1e-12).T
    np.testing.assert_allclose(point.population, steady / steady.sum(), atol=100 * within)


@pytest.mark.parametrize(
    ("drive", "function"),
    [
        ("2*cos(omega*t)", lambda x: 2 * np.cos(x)),
        ("cos(omega*t) + 0.5*sin(7*omega*t)", lambda x: np.cos(x) + 0.5 * np.sin(7 * x)),
        ("exp(2*sin(omega*t))", lambda x: np.exp(2 * np.sin(x))),
    ],
)
def test_smooth_drives(solve, drive, function):
    rng = np.random.default_rng(0)
    h, v, o = (random_hermitian(rng, 4) for _ in range(3))
    point = solve(
        parameters={"omega": 1.3},
        operators={"H": 8 * h, "V": v, "O": o},
        hamiltonian=f"H + ({drive})*V",
        baths=[{"operator": "O", "spectrum": f"{WEAK}*ohmic(nu, 0.4)"}],
        harmonics={"x": "O + 1j*V"},
        sidebands=7,
        save="modes",
    )

    def hamiltonian(t):
        return 8 * h + function(1.3 * t) * v

    k, x = smooth_harmonics(point, hamiltonian, o, 2 * np.pi / 1.3)
    assert_rates(point, *golden_rule(point, k, x * WEAK**0.5, ohmic, 1.3))
    _, x = smooth_harmonics(point, hamiltonian, o + 1j * v, 2 * np.pi / 1.3)
    assert point.harmonic.values.tolist() == list(range(-7, 8))
    np.testing.assert_allclose(point.x, x[point.harmonic], atol=3e-8)


@pytest.mark.parametrize(
    ("kick", "text", "spectrum"),
    [
        (0, "ohmic(nu, 0.4)", ohmic),
        (
            0,
            "nu*exp(-nu/900) if nu > 0 else 0",
            lambda nu: np.maximum(nu, 0) * np.exp(-abs(nu) / 900),
        ),
        (1, "0.5", lambda nu: 0.5 + 0 * nu),
        (1, "ohmic(nu, 0.4)/(1 + (nu/300)^2)", lambda nu: ohmic(nu) / (1 + (nu / 300) ** 2)),
        (1, "(nu > 0)*(nu < 200)", lambda nu: 1.0 * (nu > 0) * (nu < 200)),
    ],
)
def test_steps_and_kicks(solve, kick, text, spectrum):
    steps = [(SZ + 0.4 * SX, 0.7), (kick * 0.5 * SY, None), (2 * SX - SZ, 0.45)]
    written = [{"hamiltonian": h, "duration": d} if d else {"kick": h} for h, d in steps]
    point = solve(
        steps=written,
        baths=[{"operator": "sz", "spectrum": f"{WEAK}*({text})"}],
        harmonics={"x": "sz"},
        save="modes",
    )
    k = np.arange(-(2**15), 2**15 + 1)
    x = piecewise_harmonics(point, steps, SZ, k)
    np.testing.assert_allclose(point.x, x[abs(k) <= 5], atol=1e-8)
    x *= WEAK**0.5
    if text == "0.5":
        # The sum converges slowly, but by Parseval's theorem its limit is Richardson's.
        coarse, fine = (
            np.array(golden_rule(point, k[s], x[s], spectrum, 2 * np.pi / 1.15))
            for s in (abs(k) <= 2**14, abs(k) >= 0)
        )
        assert_rates(point, *(2 * fine - coarse))
    else:
        assert_rates(
            point, *golden_rule(point, k, x, spectrum, 2 * np.pi / 1.15), within=1e-7 + kick * 3e-7
        )


def test_a_square_wave_is_its_steps(solve):
    shared = {"parameters": {"T": 2}, "baths": OHMIC}
    as_steps = solve(
        **shared, steps=[{"hamiltonian": f"sz + {sign}*sx/2", "duration": 1} for sign in (1, -1)]
    )
    assert_rates(
        solve(**shared, hamiltonian="sz + square(omega*t)*sx/2"),
        as_steps.rate.values,
        as_steps.dephasing_rate.values,
    )


def test_a_pulse_between_any_even_times_counts(solve):
    """It and its opposite leave U(T) nearly as it was."""
    pulses = "+".join(
        f"{sign}*exp(-((t - {at})/2e-4)^2)/(2e-4*sqrt(pi))"
        for sign, at in ((1, 0.411), (-1, 0.414))
    )
    smooth = solve(
        parameters={"T": 1},
        hamiltonian=f"sz + ({pulses})*sx",
        repeat=True,
        harmonics={"x": "sz"},
        sidebands=0,
    )
    assert smooth.status == 1
    assert abs(smooth.x[0, 0, 0]) == pytest.approx(1 - 0.003 * (1 - np.cos(2)), abs=3e-4)


def test_a_drive_with_a_kink_at_its_ends_is_the_same_periodic_or_repeated(solve):
    keys = {"parameters": {"T": 1}, "baths": OHMIC}
    periodic = solve(**keys, hamiltonian="sz + 3*abs(sin(pi*t))^3*sx")
    repeated = solve(**keys, hamiltonian="sz + 3*sin(pi*t)^3*sx", repeat=True, tolerance=1e-10)
    assert_rates(periodic, repeated.rate.values, repeated.dephasing_rate.values)


def test_an_operator_with_its_own_time(solve):
    result = solve(**QUBIT, harmonics={"x": "sx", "shifted": "exp(1j*omega*t)*sx"})
    np.testing.assert_allclose(result.shifted[1:], result.x[:-1], atol=2e-8)


def test_without_a_drive_the_populations_are_thermal(solve):
    result = solve(
        parameters={"omega": 0.7},
        hamiltonian="diag([0, 0.9, 2.1])",
        states=[0, 1],
        baths=[{"operator": "jx(1)", "spectrum": "ohmic(nu, 0.8)"}],
    )
    weights = np.exp(-np.array([0, 0.9, 2.1]) / 0.8)
    np.testing.assert_allclose(result.population, weights[:2] / weights.sum(), atol=1e-9)
    np.testing.assert_allclose(
        result.rate, [[0, ohmic(-0.9, 0.8) / 2], [ohmic(0.9, 0.8) / 2, 0]], atol=1e-9
    )


def test_baths_add_and_a_spectrum_may_be_a_parameter(solve):
    other = {"operator": "sy", "spectrum": "J"}
    keys = QUBIT | {
        "parameters": {"omega": 1.3, "J": "gamma*abs(besselj(1, nu))"},
        "sweep": {"gamma": [0.1, 0.2]},
    }
    both, first, second = (solve(**keys, baths=x) for x in ([*OHMIC, other], OHMIC, [other]))
    assert "J" not in both.coords
    np.testing.assert_allclose(both.rate, first.rate + second.rate, atol=1e-9)
    np.testing.assert_allclose(second.rate[1], 2 * second.rate[0], atol=1e-9)


def test_against_qutip(solve):
    qutip = pytest.importorskip("qutip")
    a, omega, temperature = qutip.destroy(4), 1.1, 0.6
    h0, x = a.dag() * a - 0.06 * a.dag() ** 2 * a**2, a + a.dag()
    bath = {"operator": x, "spectrum": f"2*pi*0.01*ohmic(nu, {temperature})"}
    result = solve(
        parameters={"omega": omega}, hamiltonian=[h0, [x, "0.3*cos(omega*t)"]], baths=[bath]
    )
    options = {"rtol": 1e-12, "atol": 1e-13, "nsteps": 10**6}
    basis = qutip.FloquetBasis(
        [h0, [x, lambda t: 0.3 * np.cos(omega * t)]], 2 * np.pi / omega, options=options
    )
    tensor = (
        qutip.floquet_tensor(
            basis, [x], [lambda nu: 0.01 * nu * (nu > 0)], w_th=temperature, kmax=12
        )
        .full()
        .real
    )
    generator = tensor[::5, ::5]
    np.testing.assert_allclose(result.rate, generator.T * (1 - np.eye(4)), atol=1e-8)
    (steady,) = null_space(generator, 1e-10).T
    np.testing.assert_allclose(result.population, steady / steady.sum(), atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"baths": [{"operator": "sx", "spectrum": "nu"}]}, 3, "negative or not finite"),
        ({"baths": [{"operator": "sz", "spectrum": "1/abs(nu)"}]}, 3, "negative or not finite"),
        ({"baths": [{"operator": "eye(2)", "spectrum": 1}]}, 2, "not unique"),
        (
            {
                "hamiltonian": "kron(sz/2 + cos(omega*t)*sx, diag([1, 0.7]))",
                "baths": [{"operator": "kron(sx, eye(2))", "spectrum": 1}],
            },
            2,
            "not unique",
        ),
        ({"hamiltonian": None, "steps": [{"kick": "sx + sz"}], "baths": OHMIC}, 2, "diverges"),
    ],
)
def test_flags_give_their_cause(solve, changes, status, cause):
    with pytest.warns(UserWarning, match=cause):
        assert solve(**QUBIT | changes).status == status


def test_a_spectrum_may_be_wrong_where_no_harmonic_is(solve):
    """By symmetry sx has no constant part in either mode, so 1/f noise does not dephase."""
    with warnings.catch_warnings(action="error"):
        assert solve(**QUBIT, baths=[{"operator": "sx", "spectrum": "1/abs(nu)"}]).status == 1


@pytest.mark.parametrize(
    "system",
    [
        {"hamiltonian": "sz/2 + A*cos(omega*t)*sx"},
        {
            "hamiltonian": "sz/2 + A*cos(omega*t)*sx + 0.2*sin(2*omega*t)*sy",
            "track": "A",
            "states": [1],
        },
        {"hamiltonian": "cos(sx + A*cos(omega*t)) + sin(sx + A*cos(omega*t)) + sz/2"},
        {
            "parameters": {},
            "steps": [
                {"hamiltonian": "sz + sx/2", "duration": "0.5 + A"},
                {"hamiltonian": "sx", "duration": 0.4},
            ],
        },
    ],
)
def test_interpolated_as_stepped(solve, eager_interpolation, system):
    keys = (
        QUBIT
        | {
            "hamiltonian": None,
            "sweep": {"A": {"start": 0.2, "stop": 0.6, "num": 150}},
            "baths": OHMIC,
            "harmonics": {"x": "A*sy"},
        }
        | system
    )
    fast, stepped = solve(**keys), solve(**keys, interpolate=False)
    assert any("150 interpolated" in method for method in fast.attrs["solvers"])
    assert (fast.status == 1).all()
    for name in ("rate", "dephasing_rate", "population", "x"):
        np.testing.assert_allclose(
            abs(fast[name]), abs(stepped[name]), atol=1e-7 * float(abs(stepped[name]).max())
        )


def test_in_a_sector(solve):
    keys = {
        "parameters": {"omega": 2.3},
        "hamiltonian": "chain(2, sz, sz) + 0.4*chain(2, sz) + cos(omega*t)*chain(2, sx)",
        "sector": [{"operator": "reflection(2)", "value": 1}],
    }
    inside = solve(**keys, baths=[{"operator": "chain(2, sx)", "spectrum": "ohmic(nu, 1)/1e4"}])
    as_a_spin = solve(
        parameters={"omega": 2.3},
        hamiltonian="2*jz(1)^2 - 1 + 0.8*jz(1) + 2*cos(omega*t)*jx(1)",
        baths=[{"operator": "2*jx(1)", "spectrum": "ohmic(nu, 1)/1e4"}],
    )
    assert_rates(inside, as_a_spin.rate.values, as_a_spin.dephasing_rate.values)
    with pytest.raises(gpuflow.WorkflowError, match="leads out of the sector"):
        solve(**keys, baths=[{"operator": "site(sx, 0, 2)", "spectrum": 1}])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"baths": [{"operator": "sp", "spectrum": 1}]}, "baths.0.operator: it must be Hermitian"),
        (
            {"baths": [{"operator": "sx", "spectrum": "cos(t)"}]},
            "baths.0.spectrum: it cannot depend on the time",
        ),
        ({"baths": [{"operator": "sx", "spectrum": "exp(nu*sx)[0, 0]"}]}, "nu in a matrix"),
        ({"baths": [{"operator": "sx", "spectra": 1}]}, "did you mean 'spectrum'"),
        ({"baths": OHMIC, "parameters": {"omega": 1, "nu": 2}}, "parameters.nu: with baths, nu is"),
        ({"baths": OHMIC, "hamiltonian": "nu*sz"}, "hamiltonian: only a bath's spectrum"),
        ({"baths": OHMIC, "collapse": ["sm"]}, "two models of damping"),
        (
            {"baths": OHMIC, "expect": {"population": "sz"}},
            "expect.population: 'population' is another result",
        ),
        ({"harmonics": {"x": "sx"}, "expect": {"harmonic": "sz"}}, "'harmonic' is a dimension"),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(gpuflow.WorkflowError, match=words):
        gpuflow.sweep({"workflow": "floquet", **QUBIT, **changes}, dry_run=True)


@pytest.mark.parametrize(
    ("kind", "size", "times"), [(Even, 1, 16), (Even, 12, 34), (Mirrored, 3, 24)]
)
def test_the_kernel_equals_the_arrays(with_kernels, kind, size, times):
    rng = np.random.default_rng(size)
    sampling = kind(times, 2, CPU)
    elements = sampling.packed(
        rng.standard_normal((3, size, sampling.fractions.size, size, 2)) @ [1, 1j]
    )
    text = "ohmic(nu, 0.7) + samples([1, 2, 4], nu, 'cubic') if nu > -20 else -1"
    spectrum = spectral_density(interpret(parse(text), {"nu": Scalar(real.along(NU))}, None).re)
    inputs = spectrum.inputs(Points(Grid(()), np.zeros(3, int), CPU))
    arrays = (
        elements,
        rng.uniform(-3, 3, (3, size)),
        inputs,
        np.array([0.5, 3, 3]),
        np.array([1e-8, 1e-8, 10]),
    )

    def rates(backend):
        elements, phases, *bath = map(backend.xp.asarray, arrays)
        return kind(times, 2, backend).rates(elements, phases, Bath(spectrum, *bath, 1e-8))[0]

    for found, expected in zip(rates(with_kernels), rates(CPU), strict=True):
        np.testing.assert_allclose(with_kernels.to_host(found), expected, rtol=1e-11, atol=1e-12)
