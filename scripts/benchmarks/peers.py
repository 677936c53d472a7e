"""The benchmark systems written again without gpuflow, for the peers and for the reference."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import qutip
from scipy.integrate import solve_ivp
from scipy.linalg import eigh_tridiagonal

Point = dict[str, float]


class Driven(NamedTuple):
    period: float
    static: qutip.Qobj
    drives: list[tuple[qutip.Qobj, Callable[[float], float]]]


@cache
def _transmon() -> tuple[qutip.Qobj, qutip.Qobj]:
    charges = np.arange(-60, 61)
    energies, states = eigh_tridiagonal(0.8 * (charges - 0.25) ** 2, np.full(120, -10.0))
    charge = states[:, :20].T * charges @ states[:, :20]
    return qutip.qdiags(math.tau * (energies[:20] - energies[0]), 0), qutip.Qobj(math.tau * charge)


@cache
def _ising(length: int) -> tuple[qutip.Qobj, qutip.Qobj]:
    z, x = (
        [qutip.expand_operator(pauli, [2] * length, i) for i in range(length)]
        for pauli in (qutip.sigmaz(), qutip.sigmax())
    )
    return sum(z[i] * z[i + 1] for i in range(length - 1)) + 0.809 * sum(z) + 0.3 * z[0], sum(x)


def driven(name: str, p: Point) -> Driven:
    if name == "transmon":
        (static, charge), w = _transmon(), math.tau * p["f"]
        return Driven(1 / p["f"], static, [(p["amp"] * charge, lambda t: math.cos(w * t))])
    if name == "general":
        (x, y, z), phase = qutip.jmat(7.5), p["phase"]
        first = (p["A"] * x, lambda t: math.cos(3 * t))
        second = (p["A"] / 2 * y, lambda t: math.sin(6 * t + phase))
        return Driven(math.tau / 3, z + p["twist"] * x * x, [first, second])
    static, drive, w = qutip.sigmax() / 2, qutip.sigmaz() / 2, p["omega"]
    if name == "chain":
        ising, drive = _ising(8)
        static = ising + 0.9045 * drive
    return Driven(math.tau / w, static, [(p["A"] * drive, lambda t: math.cos(w * t))])


def _kicked(p: Point) -> np.ndarray:
    spin = (-1j * p["g"] * qutip.sigmax()).expm()
    return qutip.tensor([spin] * 10).full() * np.exp(-0.8j * _ising(10)[0].diag())


def peer(name: str, point: Point) -> tuple[float, np.ndarray]:
    """The seconds that the peer's own call takes, and the eigenvalues of U that it finds."""
    if name == "kicked":
        u = _kicked(point)
        started = time.perf_counter()
        values = np.linalg.eigvals(u)
        return time.perf_counter() - started, values
    period, static, drives = driven(name, point)
    hamiltonian = qutip.QobjEvo([static, *map(list, drives)])
    started = time.perf_counter()
    energies = qutip.FloquetBasis(hamiltonian, period).e_quasi
    return time.perf_counter() - started, np.exp(-1j * period * energies)


def reference(name: str, point: Point) -> tuple[float, np.ndarray]:
    """The period, and the eigenvalues of U from adaptive Runge-Kutta at 1e-13."""
    if name == "kicked":
        return 0.8, np.linalg.eigvals(_kicked(point))
    period, static, drives = driven(name, point)
    terms = [(static, lambda t: 1.0), *drives]
    matrices = [(operator.to("csr").data_as("csr_matrix"), f) for operator, f in terms]

    def slope(t: float, y: np.ndarray) -> Any:
        return sum(-1j * f(t) * (m @ y.reshape(static.shape)) for m, f in matrices).ravel()

    start = np.eye(static.shape[0], dtype=complex).ravel()
    u = solve_ivp(slope, (0, period), start, "DOP853", [period], rtol=1e-13, atol=1e-14).y
    return period, np.linalg.eigvals(u.reshape(static.shape))
