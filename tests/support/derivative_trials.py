"""Random derivatives against closed forms and perturbation theory, near crossings too."""

import numpy as np
from campaign import POINTS_PER_SYSTEM, Outcome
from scipy.linalg import expm, expm_frechet

import gpuflow


def _hermitian(rng, size):
    x = rng.normal(size=(size, size)) + 1j * rng.normal(size=(size, size))
    return (x + x.conj().T) / 2


def _near(rng, place):
    return place + rng.choice([-1, 1], POINTS_PER_SYSTEM) * 10 ** rng.uniform(
        -9, 0, POINTS_PER_SYSTEM
    )


def _crossing(rng):
    """Two of five levels have an avoided crossing of any width at x = 1."""
    gap, x = 10 ** rng.uniform(-10, 0), _near(rng, 1)
    a, b = np.diag([-1.0, 1, 3, -4, 6]) + 0j, np.diag([1.0, -1, 0.3, 0.1, -0.2])
    a[0, 1] = a[1, 0] = gap
    u = np.linalg.qr(_hermitian(rng, 5))[0]
    operators = {"A": u @ a @ u.conj().T, "B": u @ b @ u.conj().T}
    root = np.hypot(x - 1, gap)
    keys = {
        "workflow": "eig",
        "structure": "hermitian",
        "matrix": "A + x*B",
        "operators": operators,
    }
    return keys, x, "eigenvalue[1]", -(x - 1) / root, -(gap**2) / root**3


def _circular_drive(rng):
    """Its quasienergies cross each other and the zone's edge, and repel at resonance."""
    amplitude, omega = 10 ** rng.uniform(-4, 0.3), _near(rng, 1).clip(0.2)
    rabi = np.hypot(1 - omega, 2 * amplitude)
    turns = np.rint((omega + rabi) / 2 / omega)
    sign = np.sign((omega + rabi) / 2 - turns * omega)
    keys = {
        "workflow": "floquet",
        "parameters": {"omega": "x"},
        "hamiltonian": f"sz/2 + {amplitude}*(cos(x*t)*sx + sin(x*t)*sy)",
    }
    slope = sign * (0.5 + (omega - 1) / rabi / 2 - turns)
    return keys, omega, "quasienergy[1]", slope, sign * 2 * amplitude**2 / rabi**3


def _evolution(rng):
    a, b, o = (_hermitian(rng, 3) for _ in range(3))
    x, time, slopes = rng.normal(size=POINTS_PER_SYSTEM), 10 ** rng.uniform(-1, 2), []
    for value in x:
        exponent = -1j * time * (a + value * b)
        state, change = expm(exponent)[:, 0], expm_frechet(exponent, -1j * time * b)[1][:, 0]
        slopes.append(2 * (state.conj() @ o @ change).real)
    keys = {
        "workflow": "evolve",
        "operators": {"A": a, "B": b, "O": o},
        # The phase changes nothing, but makes the solver take steps.
        "hamiltonian": "A + x*B + cos(t)*(B + eye(3)) - cos(t)*B",
        "duration": time,
        "initial": [1, 0, 0],
        "expect": {"o": "O"},
    }
    return keys, x, "o", np.array(slopes), None


def _resonance(rng):
    """The Lorentzian of a damped qubit, of any width."""
    rate, x = 10 ** rng.uniform(-4, 0), _near(rng, 1)
    keys = {
        "workflow": "steady",
        "hamiltonian": f"(x - 1)*sz/2 + {rate}*sx/2",
        "collapse": [f"sqrt({rate})*sm"],
        "expect": {"up": "sp*sm"},
    }
    below = 4 * (x - 1) ** 2 + 3 * rate**2
    curvature = rate**2 * (128 * (x - 1) ** 2 / below**3 - 8 / below**2)
    return keys, x, "up", -8 * rate**2 * (x - 1) / below**2, curvature


def derivative_trial(seed, backend):
    rng = np.random.default_rng(seed)
    keys, x, of, *exact = (_crossing, _circular_drive, _evolution, _resonance)[seed % 4](rng)
    outcomes = []
    for order, wanted in ((k, y) for k, y in enumerate(exact, 1) if y is not None):
        asked = {"sweep": {"x": x}, "derivatives": {"d": {"of": of, "by": "x", "order": order}}}
        found = gpuflow.sweep(keys | asked, cluster="direct", backend=backend, quiet=True)
        for k, miss in enumerate(abs(found.d.values - wanted)):
            words = f"seed {seed}, order {order}, {keys['workflow']} at x = {x[k]!r}"
            outcomes.append(
                Outcome(words, 0.0, found.status.values[k] == 1, found.d_error.values[k], miss)
            )
    return outcomes
