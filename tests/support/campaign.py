"""Random driven systems against an independent integrator: is U(T) ever further off than `error`?

The tests run a few of them. `scripts/campaign` runs as many as it is asked.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from reference import random_hermitian

import gpuflow
from gpuflow.backends.tuning import OF_A_CPU
from gpuflow.dynamics.interpolation.costs import NodeStepper

POINTS_PER_SYSTEM = 5
_STAGES = 10
_RADIANS_PER_STEP = 2
_PI = np.longdouble(np.pi)  # gpuflow's pi is the double too


class Drive(NamedTuple):
    """A function of period 1."""

    text: str
    value: Callable
    frequency: float  # of its fastest part, away from the edges
    edges: tuple = ()  # where the reference starts a new stretch
    is_single: bool = False  # its text holds for the first period only


def smooth(rng):
    depth, phase = rng.uniform(0.5, 3), rng.uniform(0, 6) * rng.integers(2)
    return [
        Drive(f"cos(2*pi*t + {phase})", lambda t: np.cos(2 * _PI * t + phase), 7),
        Drive(f"cos(2*pi*t) + sin(6*pi*t + {phase})/2", lambda t: np.cos(2 * _PI * t) + np.sin(6 * _PI * t + phase) / 2, 20),
        Drive(f"exp({depth}*(cos(2*pi*t + {phase}) - 1))", lambda t: np.exp(depth * (np.cos(2 * _PI * t + phase) - 1)), 40),
        Drive(f"1/(1 + {depth}*sin(pi*t + {phase})^2)", lambda t: 1 / (1 + depth * np.sin(_PI * t + phase) ** 2), 60),
    ][rng.integers(4)]  # fmt: skip


def kinked(rng):
    shift, level = rng.uniform(0.05, 0.95), rng.uniform(-0.8, 0.8)
    crossing = np.arccos(np.longdouble(level)) / (2 * _PI)
    return [
        Drive(f"abs(sin(pi*(t - {shift})))", lambda t: abs(np.sin(_PI * (t - shift))), 7, (shift,)),
        Drive(f"max(cos(2*pi*t), {level})", lambda t: np.maximum(np.cos(2 * _PI * t), level), 7, (crossing, 1 - crossing)),
    ][rng.integers(2)]  # fmt: skip


def pulsed(rng):
    centre, width = rng.uniform(0.3, 0.7), 10 ** rng.uniform(-5, -1.7)
    offsets = width * 1.3 ** np.arange(-6, 45)
    edges = tuple(x for x in (*(centre - offsets), centre, *(centre + offsets)) if 0 < x < 1)
    height = 0.1 / width
    return [
        Drive(f"{height}*exp(-((t - {centre})/{width})^2)", lambda t: height * np.exp(-(((t - centre) / width) ** 2)), 7, edges, True),
        Drive(f"{height}/(1 + (sin(pi*(t - {centre}))/{width}/3)^2)", lambda t: height / (1 + (np.sin(_PI * (t - centre)) / width / 3) ** 2), 20, edges),
    ][rng.integers(2)]  # fmt: skip


def fast(rng):
    k, weight = int(10 ** rng.uniform(0.7, 2.2)), 10 ** rng.uniform(-6, 1)
    return [
        Drive(f"cos(2*pi*t) + {weight}*cos({2 * k}*pi*t)", lambda t: np.cos(2 * _PI * t) + weight * np.cos(2 * k * _PI * t), 7 * k),
        Drive(f"cos({k}*sin(2*pi*t))", lambda t: np.cos(k * np.sin(2 * _PI * t)), 9 * k),
        Drive(f"sin(2*pi*t) + {weight}*exp(sin({2 * (k // 4)}*pi*t))/3", lambda t: np.sin(2 * _PI * t) + weight * np.exp(np.sin(2 * (k // 4) * _PI * t)) / 3, 7 * k),
    ][rng.integers(3)]  # fmt: skip


KINDS = (smooth, kinked, pulsed, fast)


def _gauss_tableau():
    """Collocation at the Gauss points, with the Lagrange polynomials integrated by that rule."""
    nodes, weights = np.polynomial.legendre.leggauss(_STAGES)
    nodes, weights = (nodes.astype(np.longdouble) + 1) / 2, weights / 2
    inner = nodes[:, None] * nodes
    matrix = np.empty((_STAGES, _STAGES))
    for j, node in enumerate(nodes):
        others = np.delete(nodes, j)
        matrix[:, j] = nodes * (
            np.prod((inner[..., None] - others) / (node - others), -1) @ weights
        )
    return nodes, weights, matrix


def exact_propagator(static, coupling, drive, refinement=1):
    """U(1) for H = static + drive(t) coupling, by a Gauss-Legendre method of order 20.

    Times and drives are in extended precision, so a narrow pulse costs no digits.
    """
    nodes, weights, matrix = _gauss_tableau()
    norms, one = [np.linalg.norm(x, 2) for x in (static, coupling)], np.eye(len(static))
    u = one.astype(complex)
    for start, end in pairwise(np.array(sorted({0, 1, *drive.edges}), np.longdouble)):
        peak = abs(drive.value(np.linspace(start, end, 1001))).max()
        radians = (norms[0] + peak * norms[1] + drive.frequency) * (end - start)
        steps = refinement * int(np.ceil(radians / _RADIANS_PER_STEP))
        h = (end - start) / steps
        for step in range(steps):
            f = drive.value(start + (step + nodes) * h).astype(float)
            generators = -1j * float(h) * (static + f[:, None, None] * coupling)
            slopes = generators @ u
            for _ in range(60):
                before, slopes = slopes, generators @ (u + np.tensordot(matrix, slopes, 1))
                if abs(slopes - before).max() <= 1e-15 * abs(slopes).max():
                    break
            u = u + np.tensordot(weights, slopes, 1)
    return u


class Outcome(NamedTuple):
    description: str
    tolerance: float
    is_good: bool
    estimate: float
    true_error: float

    @classmethod
    def at(cls, point, exact, description, tolerance):
        is_good = bool(point.status == 1)
        off = np.linalg.norm(point.propagator.values - exact, 2) if is_good else np.nan
        return cls(description, tolerance, is_good, float(point.error), off)


def trial(seed, backend, largest=40):
    """The outcomes at a few amplitudes of one random system."""
    rng = np.random.default_rng(seed)
    drive, is_real = KINDS[seed % len(KINDS)](rng), bool(rng.integers(2))
    size = int(np.exp(rng.uniform(np.log(2), np.log(largest + 1))))
    tolerance = 10 ** rng.uniform(-12, -3)
    static = 10 ** rng.uniform(0, 1.6) * random_hermitian(rng, size, is_real)
    coupling = random_hermitian(rng, size, is_real)
    if rng.random() < 0.3:  # a distant level, weakly coupled
        static = np.diag([*np.linalg.eigvalsh(static)[1:], 10 ** rng.uniform(2, 3.2)])
        weakness = np.append(np.ones(size - 1), 10 ** rng.uniform(-8, -2))
        coupling = weakness[:, None] * coupling * weakness
    amplitudes = 10 ** rng.uniform(-3, 1.5, POINTS_PER_SYSTEM)
    workflow = {
        "workflow": "floquet",
        "parameters": {"T": 1},
        "operators": {"H0": static, "V": coupling},
        "sweep": {"A": amplitudes},
        "hamiltonian": f"H0 + A*({drive.text})*V",
        "repeat": drive.is_single,
        "tolerance": tolerance,
        "save": "propagator",
    }
    result = gpuflow.sweep(workflow, backend=backend, cluster="direct", quiet=True)
    outcomes = []
    for k, amplitude in enumerate(amplitudes):
        exact = exact_propagator(static, amplitude * coupling, drive)
        description = f"seed {seed}, n = {size}, A = {amplitude:.3g}, {drive.text}"
        outcomes.append(Outcome.at(result.isel(A=k), exact, description, tolerance))
    return outcomes


def eager_interpolation():
    """Costs under which even a small grid is interpolated, on any device."""
    costs = OF_A_CPU._replace(launch_seconds=0, entry_seconds=0, product_seconds=0)
    return patch.object(NodeStepper, "tuning", costs)


def feature(rng, x):
    """Something in a parameter that nodes could miss: its text, its values, and where to look."""
    at = x[rng.integers(len(x))]
    height, width = 10 ** rng.uniform(-10, -0.5), 10 ** rng.uniform(-5, -1)
    return [
        (f"{height}*exp(-((x - {at})/{width})^2)", height * np.exp(-(((x - at) / width) ** 2)), at),
        (f"{height}*abs(x - {at + width})", height * abs(x - (at + width)), at),
        (f"{height}*sin((x - {at})/{width})", height * np.sin((x - at) / width), at),
        (f"{height}*tanh((x - {at})/{width})", height * np.tanh((x - at) / width), at),
    ][rng.integers(4)]


def fine_trial(seed, backend, largest=12):
    """The outcomes on a fine grid of a random system: at a feature, beside it, and anywhere."""
    rng = np.random.default_rng([seed, 1])
    drive, is_real = KINDS[seed % 3](rng), bool(rng.integers(2))
    size = int(np.exp(rng.uniform(np.log(2), np.log(largest + 1))))
    tolerance = 10 ** rng.uniform(-12, -4)
    static = 10 ** rng.uniform(0, 1) * random_hermitian(rng, size, is_real)
    coupling = random_hermitian(rng, size, is_real)
    x, slope = np.linspace(0, 1, rng.integers(200, 600)), 10 ** rng.uniform(-1, 0.7)
    text, values, at = feature(rng, x)
    workflow = {
        "workflow": "floquet",
        "parameters": {"T": 1, "A": f"{slope}*x + {text}"},
        "operators": {"H0": static, "V": coupling},
        "sweep": {"x": x},
        "hamiltonian": f"H0 + A*({drive.text})*V",
        "repeat": drive.is_single,
        "tolerance": tolerance,
        "save": "propagator",
    }
    with eager_interpolation():
        result = gpuflow.sweep(workflow, backend=backend, cluster="direct", quiet=True)
    beside = np.clip(np.searchsorted(x, at) + np.array([0, 1, -3]), 0, len(x) - 1)
    outcomes = []
    for k in [*beside, *rng.integers(len(x), size=POINTS_PER_SYSTEM - len(beside))]:
        exact = exact_propagator(static, (slope * x[k] + values[k]) * coupling, drive)
        description = f"fine seed {seed}, n = {size}, x = {x[k]:.4g}, {text}, {drive.text}"
        outcomes.append(Outcome.at(result.isel(x=k), exact, description, tolerance))
    return outcomes
