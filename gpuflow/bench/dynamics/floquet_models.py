"""The systems in `systems/`, written again without gpuflow."""

import cmath
import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cosm, eigh_tridiagonal, expm

Point = dict[str, float]
Coefficient = Callable[[float], complex]
_X, _Z, _DOWN = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1]), np.eye(2, k=-1)
KICKED_PERIOD = 0.8
BATH_STRENGTH, BATH_TEMPERATURE = 1e-5, math.tau * 0.5


class Driven(NamedTuple):
    """H(t) = static + the sum of coefficient(t) matrix."""

    period: float
    static: np.ndarray
    drives: Sequence[tuple[np.ndarray, Coefficient]]
    collapse: Sequence[np.ndarray] = ()
    has_bath: bool = False  # an ohmic one, that acts through the first drive's matrix


def _cosine(amplitude: float, rate: float, phase: float = 0.0) -> Coefficient:
    return lambda t: amplitude * math.cos(rate * t + phase)


def _one_tone(static: np.ndarray, matrix: np.ndarray, amplitude: float, omega: float) -> Driven:
    return Driven(math.tau / omega, static, [(matrix, _cosine(amplitude, omega))])


def _lowering(levels: int) -> np.ndarray:
    return np.diag(np.sqrt(np.arange(1, levels)), 1)


def _spin(j: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    m = j - np.arange(2 * j + 1.0)
    up = np.diag(np.sqrt(j * (j + 1) - m[1:] * (m[1:] + 1)), 1)
    return (up + up.T) / 2, (up - up.T) / 2j, np.diag(m)


@cache
def _transmon_levels(ej: float, ec: float, ng: float, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Its energies and its charge, which is positive between neighbouring levels."""
    charges = np.arange(-60, 61)
    energies, states = eigh_tridiagonal(4 * ec * (charges - ng) ** 2, np.full(120, -ej / 2))
    kept = states[:, :levels]
    charge = kept.T * charges @ kept
    signs = np.cumprod([1, *np.copysign(1, charge.diagonal(1))])
    return np.diag(energies[:levels] - energies[0]), signs[:, None] * charge * signs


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


def _transmon(f: float, amp: float, ng: float = 0.25) -> Driven:
    energies, charge = _transmon_levels(20, 0.2, ng, 20)
    return _one_tone(math.tau * energies, charge, math.tau * amp, math.tau * f)


def _readout(f: float, amp: float) -> Driven:
    energies, charge = (np.kron(x, np.eye(10)) for x in _transmon_levels(20, 0.22, 0.2, 12))
    a = np.kron(np.eye(12), _lowering(10))
    static = energies + 7.2 * a.T @ a + 0.1 * charge @ (a + a.T)
    return _one_tone(math.tau * static, a + a.T, math.tau * amp, math.tau * f)


def _coupler(f: float, delta: float) -> Driven:
    b = [np.kron(np.kron(np.eye(4**k), _lowering(4)), np.eye(4 ** (2 - k))) for k in range(3)]
    n, x = [a.T @ a for a in b], [a + a.T for a in b]
    static = 5.89 * n[0] + 5.03 * n[2] + (0.1 * x[0] + 0.07 * x[2]) @ x[1]
    for number, anharmonicity in zip(n, (0.32, 0.1, 0.23), strict=True):
        static -= anharmonicity * (number @ number - number) / 2

    def tuned(t: float) -> float:
        return 7.4 * math.sqrt(math.cos(math.pi * (0.11 + delta * math.cos(math.tau * f * t))))

    return Driven(1 / f, math.tau * static, [(math.tau * n[1], tuned)])


def _fluxonium(flux: float, amp: float) -> Driven:
    ej, ec, el, a = 4, 0.5, 1.3, _lowering(60)
    phi = (2 * ec / el) ** 0.25 * (a + a.T)
    junction = cosm(phi - math.tau * flux * np.eye(60))
    static = math.sqrt(8 * ec * el) * a.T @ a - ej * junction
    return _one_tone(math.tau * static, phi, math.tau**2 * el * amp, math.tau * 0.6)


def _nv(p: Point) -> Driven:
    (x, y, z), one = _spin(1), np.eye(3)
    static = np.kron(2870 * z @ z + 2.8 * p["B"] * z, one) - 4.95 * np.kron(one, z @ z)
    static -= 2.16 * np.kron(z, z) + 2.7 * (np.kron(x, x) + np.kron(y, y).real)
    return _one_tone(math.tau * static, np.kron(x, one), math.tau * p["A"], math.tau * 200)


def _general(p: Point) -> Driven:
    x, y, z = _spin(7.5)
    drives = [(x, _cosine(p["A"], 3)), (y, _cosine(p["A"] / 2, 6, p["phase"] - math.pi / 2))]
    return Driven(math.tau / 3, z + p["twist"] * x @ x, drives)


def _graphene(p: Point) -> Driven:
    def hopping(t: float) -> complex:
        x, y = math.sqrt(3) / 2 * p["A"] * math.cos(4 * t), p["A"] * math.sin(4 * t)
        return sum(cmath.exp(1j * a) for a in (y, p["k1"] + x - y / 2, p["k2"] - x - y / 2))

    drives = [(_DOWN.T, hopping), (_DOWN, lambda t: hopping(t).conjugate())]
    return Driven(math.tau / 4, 0 * _Z, drives)


def _chain(p: Point) -> Driven:
    ising, field = _ising(8)
    return _one_tone(ising + 0.9045 * field, field, p["A"], p["omega"])


def _open_qubit(p: Point) -> Driven:
    closed = _one_tone(0.1 * _X + p["bias"] * _Z / 2, _Z / 2, p["A"], 1)
    return closed._replace(collapse=[math.sqrt(0.005) * _DOWN, math.sqrt(0.02) * _Z])


def _open_kerr(p: Point) -> Driven:
    a, n = _lowering(12), np.arange(12)
    closed = _one_tone(np.diag(n - 0.02 * n * (n - 1)), a + a.T, p["F"], p["omega"])
    return closed._replace(collapse=[math.sqrt(0.02) * a])


def _damped_transmon(amp: float, omega: float) -> Driven:
    (energies, charge), a = _transmon_levels(15, 0.25, 0, 6), _lowering(6)
    closed = _one_tone(math.tau * energies, charge, math.tau * amp, omega)
    return closed._replace(collapse=[math.sqrt(0.002) * a, math.sqrt(0.001) * a.T @ a])


DRIVEN: dict[str, Callable[[Point], Driven]] = {
    "transmon": lambda p: _transmon(**p),
    "transmon-bath": lambda p: _transmon(**p)._replace(has_bath=True),
    "qubit": lambda p: _one_tone(_X / 2, _Z / 2, p["A"], p["omega"]),
    "readout": lambda p: _readout(**p),
    "coupler": lambda p: _coupler(**p),
    "charge": lambda p: _transmon(**p),
    "fluxonium": lambda p: _fluxonium(**p),
    "nv": _nv,
    "general": _general,
    "open-qubit": _open_qubit,
    "open-kerr": _open_kerr,
    "damped-transmon": lambda p: _damped_transmon(**p),
    "chain": _chain,
    "graphene": _graphene,
}


def kicked_propagator(p: Point) -> np.ndarray:
    kick = reduce(np.kron, [expm(-1j * p["g"] * _X)] * 10)
    return np.asarray(kick * np.exp(-1j * KICKED_PERIOD * _ising(10)[0].diagonal()))
