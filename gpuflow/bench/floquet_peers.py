"""The systems in `systems/` written again without gpuflow, and other ways to solve them.

Time is in periods. Each solver returns the seconds of its own calls, and U's eigenvalues.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.linalg import eigh_tridiagonal, expm

Point = dict[str, float]
Solved = tuple[float, np.ndarray]
_X, _Z = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1])


class Driven(NamedTuple):
    """H = static + the sum of matrix * cos(2π harmonic t / period + phase)."""

    period: float
    static: np.ndarray
    drives: list[tuple[np.ndarray, int, float]]


@cache
def _transmon() -> tuple[np.ndarray, np.ndarray]:
    charges = np.arange(-60, 61)
    energies, states = eigh_tridiagonal(0.8 * (charges - 0.25) ** 2, np.full(120, -10.0))
    charge = states[:, :20].T * charges @ states[:, :20]
    return np.diag(math.tau * (energies[:20] - energies[0])), math.tau * charge


@cache
def _ising(length: int) -> tuple[np.ndarray, np.ndarray]:
    z, x = (
        [
            sparse.kron(sparse.kron(sparse.eye(2**i), pauli), sparse.eye(2 ** (length - i - 1)))
            for i in range(length)
        ]
        for pauli in (_Z, _X)
    )
    ising: Any = sum(z[i] @ z[i + 1] for i in range(length - 1)) + 0.809 * sum(z) + 0.3 * z[0]
    field: Any = sum(x)
    return ising.toarray(), field.toarray()


def driven(name: str, p: Point) -> Driven:
    if name == "transmon":
        static, charge = _transmon()
        return Driven(1 / p["f"], static, [(p["amp"] * charge, 1, 0.0)])
    if name == "general":
        m = 7.5 - np.arange(16)
        up = np.diag(np.sqrt(7.5 * 8.5 - m[1:] * (m[1:] + 1)), 1)
        x, y = (up + up.T) / 2, (up - up.T) / 2j
        drives = [(p["A"] * x, 1, 0.0), (p["A"] / 2 * y, 2, p["phase"] - math.pi / 2)]
        return Driven(math.tau / 3, np.diag(m) + p["twist"] * x @ x, drives)
    static, drive = _X / 2, _Z / 2
    if name == "chain":
        ising, drive = _ising(8)
        static = ising + 0.9045 * drive
    return Driven(math.tau / p["omega"], static, [(p["A"] * drive, 1, 0.0)])


def period_of(name: str, point: Point) -> float:
    return 0.8 if name == "kicked" else driven(name, point).period


def _timed(call: Callable[[], Any]) -> Solved:
    started = time.perf_counter()
    values = call()
    return time.perf_counter() - started, values


def by_eigvals(name: str, point: Point) -> Solved:
    """Diagonalise the kicked chain, whose U is known."""
    kick = reduce(np.kron, [expm(-1j * point["g"] * _X)] * 10)
    u = kick * np.exp(-0.8j * _ising(10)[0].diagonal())
    return _timed(lambda: np.linalg.eigvals(u))


def by_scipy(name: str, point: Point, tolerance: float = 1e-9) -> Solved:
    period, static, drives = driven(name, point)
    matrices = [(static, 0, 0.0), *drives]
    terms = [(sparse.csr_array(-1j * period * m), *rest) for m, *rest in matrices]

    def slope(t: float, y: np.ndarray) -> Any:
        parts: Any = sum(
            math.cos(math.tau * h * t + a) * (m @ y.reshape(static.shape)) for m, h, a in terms
        )
        return parts.ravel()

    def solve() -> np.ndarray:
        start = np.eye(len(static), dtype=complex).ravel()
        u = solve_ivp(slope, (0, 1), start, "DOP853", [1], rtol=tolerance, atol=tolerance / 10).y
        return np.linalg.eigvals(u.reshape(static.shape))

    return _timed(solve)


def reference(name: str, point: Point) -> np.ndarray:
    return (by_eigvals(name, point) if name == "kicked" else by_scipy(name, point, 1e-13))[1]


def _cosine(rate: float, phase: float) -> Callable[[float], float]:
    return lambda t: math.cos(rate * t + phase)


def by_qutip(name: str, point: Point) -> Solved:
    """At its defaults, with each operator sparse if most of it is 0."""
    import qutip

    def operator(matrix: np.ndarray) -> Any:
        return qutip.Qobj(matrix).to("csr" if (matrix == 0).mean() >= 0.5 else "dense")

    period, static, drives = driven(name, point)
    terms = ([operator(m), _cosine(math.tau * h / period, a)] for m, h, a in drives)
    hamiltonian = qutip.QobjEvo([operator(static), *terms])
    seconds, energies = _timed(lambda: qutip.FloquetBasis(hamiltonian, period).e_quasi)
    return seconds, np.exp(-1j * period * energies)


def _batched(name: str, points: Sequence[Point], xp: Any) -> Callable[[Any], Any]:
    """The period times H(t), for all of the points."""
    systems = [driven(name, point) for point in points]
    static = xp.asarray(np.array([x.period * x.static for x in systems], complex))
    terms = [
        (
            xp.asarray(np.array([x.period * x.drives[k][0] for x in systems])),
            harmonic,
            xp.asarray(np.array([x.drives[k][2] for x in systems])[:, None, None]),
        )
        for k, (_, harmonic, _) in enumerate(systems[0].drives)
    ]
    return lambda t: static + sum(m * xp.cos(math.tau * h * t + a) for m, h, a in terms)


def by_arrays(name: str, points: Sequence[Point], xp: Any) -> Solved:
    """Batched Runge-Kutta steps of fourth order, and the array module's own `eigvals`."""
    h = _batched(name, points, xp)
    steps = 20 * math.ceil(max(float(abs(h(t)).sum(axis=2).max()) for t in (0, 0.25, 0.5)))

    def solve() -> Any:
        u, width = xp.eye(h(0).shape[-1], dtype=complex), 1 / steps
        for t in np.arange(steps) * width:
            start, middle, end = (-1j * width * h(t + part * width) for part in (0, 0.5, 1))
            k1 = start @ u
            k2 = middle @ (u + k1 / 2)
            k3 = middle @ (u + k2 / 2)
            u = u + (k1 + 2 * (k2 + k3) + end @ (u + k3)) / 6
        values = xp.linalg.eigvals(u)
        return values.get() if hasattr(values, "get") else values

    return _timed(solve)


def by_dynamiqs(name: str, points: Sequence[Point], runs: int) -> list[Solved]:
    """At a tolerance of 1e-10, after a run that compiles. Call it in a process of its own."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import dynamiqs
    import jax.numpy

    dynamiqs.set_precision("double")
    dynamiqs.set_progress_meter(False)
    h = _batched(name, points, jax.numpy)
    hamiltonian = dynamiqs.timecallable(lambda t: dynamiqs.asqarray(h(t)))
    method = dynamiqs.method.Dopri8(rtol=1e-10, atol=1e-10)

    def solve() -> Any:
        times = jax.numpy.zeros(1)
        energies = dynamiqs.floquet(hamiltonian, 1.0, times, method=method).quasienergies
        return np.exp(-1j * np.asarray(energies))

    return [_timed(solve) for _ in range(1 + runs)][1:]
