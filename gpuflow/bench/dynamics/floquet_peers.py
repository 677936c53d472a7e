"""Other ways to solve the systems of the benchmark.

Each solver returns the seconds of its own calls, and the eigenvalues of the one-period map.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp

from gpuflow.bench.dynamics.floquet_models import (
    BATH_STRENGTH,
    BATH_TEMPERATURE,
    DRIVEN,
    KICKED_PERIOD,
    Driven,
    Point,
    kicked_propagator,
)

Solved = tuple[float, np.ndarray]


def period_of(name: str, point: Point) -> float:
    return KICKED_PERIOD if name == "kicked" else DRIVEN[name](point).period


def timed(call: Callable[[], Any]) -> Solved:
    started = time.perf_counter()
    values = call()
    return time.perf_counter() - started, values


def by_eigvals(name: str, point: Point) -> Solved:
    """Diagonalise the kicked chain, whose U is known."""
    u = kicked_propagator(point)
    return timed(lambda: np.linalg.eigvals(u))


def _generators(system: Driven) -> list[Any]:
    """The A_k of x' = (A_0 + Σ f_k(t) A_k) x, where x is a state or a flattened density matrix."""
    parts = [sparse.csr_array(-1j * x) for x in (system.static, *(x for x, _ in system.drives))]
    if not system.collapse:
        return parts
    one = sparse.eye(len(system.static))
    parts = [sparse.kron(x, one) - sparse.kron(one, x.T) for x in parts]
    for c in system.collapse:
        loss = c.conj().T @ c / 2
        parts[0] += sparse.kron(c, c.conj()) - sparse.kron(loss, one) - sparse.kron(one, loss.T)
    return list(map(sparse.csr_array, parts))


def by_scipy(name: str, point: Point, tolerance: float = 1e-9) -> Solved:
    system = DRIVEN[name](point)
    static, *driven = (
        x.toarray() if x.nnz > math.prod(x.shape) / 2 else x for x in _generators(system)
    )

    def slope(t: float, y: np.ndarray) -> Any:
        x = y.reshape(static.shape)
        terms = (f(t) * (a @ x) for a, (_, f) in zip(driven, system.drives, strict=True))
        return sum(terms, start=static @ x).ravel()

    def solve() -> np.ndarray:
        start, span = np.eye(static.shape[0], dtype=complex).ravel(), (0, system.period)
        u = solve_ivp(slope, span, start, "DOP853", span[1:], rtol=tolerance, atol=tolerance / 10).y
        return np.linalg.eigvals(u.reshape(static.shape))

    return timed(solve)


def reference(name: str, point: Point) -> np.ndarray:
    return (by_eigvals(name, point) if name == "kicked" else by_scipy(name, point, 1e-13))[1]


def by_qutip(name: str, point: Point, options: dict[str, float] | None = None) -> Solved:
    """Each operator is sparse if most of it is 0. A closed system can have a solver's `options`."""
    import qutip

    def operator(matrix: np.ndarray) -> Any:
        return qutip.Qobj(matrix).to("csr" if (matrix == 0).mean() >= 0.5 else "dense")

    period, static, drives, collapse, has_bath = DRIVEN[name](point)
    hamiltonian = qutip.QobjEvo([operator(static), *([operator(x), f] for x, f in drives)])
    couplings = [operator(drives[0][0])]

    def closed() -> Any:
        basis = qutip.FloquetBasis(hamiltonian, period, options=options)
        if has_bath:
            spectra = [lambda nu: BATH_STRENGTH * nu * (nu > 0)]
            qutip.floquet_tensor(basis, couplings, spectra, w_th=BATH_TEMPERATURE)
        return basis.e_quasi

    if not collapse:
        seconds, energies = timed(closed)
        return seconds, np.exp(-1j * period * energies)
    jumps, started = list(map(operator, collapse)), time.perf_counter()
    one_period = qutip.propagator(hamiltonian, period, c_ops=jumps)
    qutip.propagator_steadystate(one_period)
    return time.perf_counter() - started, np.linalg.eigvals(one_period.full())


def _batched(name: str, points: Sequence[Point], xp: Any) -> Callable[[Any], Any]:
    """The period times H, for all points of a system driven by one cosine. Time is in periods."""
    systems = [DRIVEN[name](point) for point in points]
    static = xp.asarray(np.array([x.period * x.static for x in systems], complex))
    peak = xp.asarray(np.array([x.period * f(0) * m for x in systems for m, f in x.drives]))
    return lambda t: static + peak * xp.cos(math.tau * t)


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

    return timed(solve)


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

    return [timed(solve) for _ in range(1 + runs)][1:]
