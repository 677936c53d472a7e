"""Physics computed without gpuflow."""

from functools import reduce
from itertools import pairwise

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import linear_sum_assignment

SX = np.array([[0, 1], [1, 0]], complex)
SY = np.array([[0, -1j], [1j, 0]])
SZ = np.array([[1, 0], [0, -1]], complex)
REFERENCE_ERROR = 2e-10


def site(operator, index, length):
    return reduce(np.kron, [operator if k == index else np.eye(2) for k in range(length)])


def random_hermitian(rng, size, real=False):
    matrix = rng.standard_normal((size, size))
    if not real:
        matrix = matrix + 1j * rng.standard_normal((size, size))
    return (matrix + matrix.conj().T) / np.sqrt(8 * size)


def integrate(hamiltonian, *times):
    """U from the first time to the last by adaptive Runge-Kutta, restarted at those between."""
    u = np.eye(len(hamiltonian(times[0])), dtype=complex)

    def slope(t, y):
        return (-1j * hamiltonian(t) @ y.reshape(u.shape)).ravel()

    for span in pairwise(times):
        options = {"rtol": 3e-14, "atol": 1e-14, "max_step": (span[1] - span[0]) / 8}
        u = solve_ivp(slope, span, u.ravel(), "DOP853", **options).y[:, -1].reshape(u.shape)
    return u


def superoperator(hamiltonian, jumps):
    """The Liouvillian on ρ's entries, row by row."""
    one = np.eye(len(hamiltonian))
    drift = -1j * hamiltonian - sum(c.conj().T @ c for c in jumps) / 2
    return (
        np.kron(drift, one) + np.kron(one, drift.conj()) + sum(np.kron(c, c.conj()) for c in jumps)
    )


def distance(a, b):
    """Between two multisets of complex numbers, under the best pairing."""
    costs = abs(np.asarray(a)[:, None] - np.asarray(b))
    return costs[linear_sum_assignment(costs)].max()


def assert_solves(point, u, period, tolerance=1e-8):
    """One point of a result is good, and its error estimate bounds its true error."""
    assert point.status == 1
    assert 0 <= point.error <= tolerance
    bound = float(point.error) + REFERENCE_ERROR
    phases = point.quasienergy.values * period
    assert (np.diff(phases) >= 0).all()
    assert -np.pi - 1e-12 <= phases[0] <= phases[-1] < np.pi
    assert distance(np.exp(-1j * phases), np.linalg.eigvals(u)) <= bound
    if "propagator" in point:
        assert np.linalg.norm(point.propagator.values - u, 2) <= 2 * bound
    if "modes" in point:
        modes = point.modes.values
        np.testing.assert_allclose(modes.conj().T @ modes, np.eye(len(u)), atol=1e-11)
        assert abs(u @ modes - modes * np.exp(-1j * phases)).max() <= 2 * bound
