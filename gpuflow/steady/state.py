"""The steady state at a batch of points, with its error.

A residual says little by itself, since slow decay magnifies it by the norm of the equation's
inverse. Solving for a few random matrices estimates that norm. It also shows that the state is
unique: if it were not, their residuals could not fall below their part along the second one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.dynamics.means import mean_size
from gpuflow.dynamics.states import WholeDensityMatrices
from gpuflow.expr.observables import Observable
from gpuflow.steady.equations import PROBE_RESIDUAL, Equation, random_matrices
from gpuflow.steady.periodic import PeriodicEquation
from gpuflow.steady.refinement import refined

PROBES, DIRECT_PROBES = 2, 4
_MARGIN = 30  # on the estimated norm, for a residual that GMRES has left along the slowest mode
_SHARE_OF_A_START = 1e-3
_SHARE = 0.3  # of the tolerance, for that residual and for the last change


@dataclass(kw_only=True)
class Settled(WholeDensityMatrices):
    """The state at t = 0, which is NaN where it is not unique. Masks and errors are on the host."""

    equation: Equation
    error: np.ndarray
    likely_error: Array  # (points, 1, n, n): its direction, which is that of the slowest modes
    lifetime: np.ndarray  # at least about that of those modes
    is_unique: np.ndarray
    is_magnified: np.ndarray  # rounding alone takes it beyond the tolerance
    tolerance: float
    rows_at_once: int  # so many equations fit in memory

    def size_of(self, observable: Observable) -> np.ndarray:
        flow = self.equation.flow
        return mean_size(observable, 0 * flow.period, flow.period, flow.host)


def settled(equation: Equation, tolerance: float, rows_at_once: int, is_a_start: bool) -> Settled:
    """A state that `is_a_start` for more equations is made far more accurate, if it can be."""
    aim = _SHARE * tolerance * (_SHARE_OF_A_START if is_a_start else 1)
    flow, xp, size = equation.flow, equation.xp, equation.flow.size
    is_unique, inverse_norm, slowest = _probed(equation)
    target = np.where(is_unique, aim / _MARGIN / (inverse_norm + 1e-300), math.inf)
    right = xp.asarray(-equation.deflation / size + 0j)[:, None, None, None] * xp.eye(size)
    x, change, left = equation.solve(right, target[:, None], True, absolute=aim)
    with np.errstate(all="ignore"):
        rounding = inverse_norm * equation.rounding(x)[:, 0]
        error = change[:, 0] + _MARGIN * inverse_norm * left[:, 0] + rounding
        x = x / x.trace(0, 2, 3).real[:, :, None, None]
    is_unique &= error < 1
    x *= xp.asarray(np.where(is_unique, 1.0, math.nan))[:, None, None, None]
    steps = equation.period(1).steps if isinstance(equation, PeriodicEquation) else 0
    return Settled(
        flow.lindbladian.system.closed,
        flow.points,
        x.reshape(len(flow), -1, 1),
        equation=equation,
        error=np.where(np.isinf(steps), math.inf, np.where(is_unique, error, 1.0)),
        likely_error=slowest,
        lifetime=inverse_norm * (1 if flow.lindbladian.is_static else flow.period),
        is_unique=is_unique,
        is_magnified=is_unique & (np.maximum(rounding, change[:, 0]) > _SHARE * tolerance),
        tolerance=tolerance,
        rows_at_once=rows_at_once,
    )


def _probed(equation: Equation) -> tuple[np.ndarray, np.ndarray, Array]:
    """Where (points,) there is an inverse, about its Frobenius norm on traceless matrices, and a
    typical image under it.
    """
    xp, size = equation.xp, equation.flow.size
    probes = random_matrices(DIRECT_PROBES if equation.is_direct else PROBES, size)
    is_damped, allowed = (equation.rate > 0) | (size == 1), PROBE_RESIDUAL / size
    target = np.where(is_damped, allowed / 2, math.inf)[:, None]
    x, change, left = equation.solve(equation.at_each_point(probes), target, True)
    norms = equation.norms(x)
    # A last round that still had to correct much has met rounding, or the damping of the steps.
    is_solved = (left <= allowed) & (change <= PROBE_RESIDUAL * norms)
    typical = x.sum(axis=1, keepdims=True)
    typical /= xp.asarray(equation.norms(typical) + 1e-300)[:, :, None, None]
    return is_damped & is_solved.all(axis=1), size * np.sqrt(np.square(norms).mean(axis=1)), typical


def averages(
    state: Settled, observables: Mapping[str, Observable]
) -> tuple[dict[str, Array], np.ndarray]:
    """(1/T) ∫ tr(O(t) ρ(t)) dt (points,) for each operator, and where (points,) all converged."""
    equation, points, xp = state.equation, state.points, state.points.backend.xp
    if not isinstance(equation, PeriodicEquation) or not observables:
        constant = {name: state.expectation(x)[:, 0] for name, x in observables.items()}
        return constant, np.ones(len(points), bool)
    sizes = np.stack([state.size_of(x) + 1e-300 for x in observables.values()], axis=1)

    def at(level: int) -> np.ndarray:
        totals = xp.zeros(sizes.shape, complex)

        def observe(time: np.ndarray, weight: np.ndarray, states: Array) -> None:
            if weight.any():
                found = [x.trace_with(states[:, 0], time, points) for x in observables.values()]
                totals[...] += xp.asarray(weight)[:, None] * xp.stack(found, axis=1)

        equation.period(level).apply(state.whole(), True, observe)
        return points.backend.to_host(totals) / equation.flow.period[:, None] / sizes

    found, is_good = refined(at, lambda x: state.tolerance * np.fmax(1, abs(x).max(axis=1)))
    return dict(zip(observables, xp.asarray(found * sizes).T, strict=True)), is_good
