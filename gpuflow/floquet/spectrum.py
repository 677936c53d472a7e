"""Quasienergies and modes of a system, at a batch of points."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, ArrayModule, Backend
from gpuflow.backends.stacks import any_of, dagger
from gpuflow.expr.points import Points
from gpuflow.floquet.degeneracy import Degeneracies, aligned_modes
from gpuflow.floquet.means import mean_hamiltonian
from gpuflow.floquet.paths import Path
from gpuflow.floquet.propagator import Propagated, SegmentPropagator
from gpuflow.floquet.sambe import SambePropagator
from gpuflow.floquet.survey import Fault, Surveyor, period_faults
from gpuflow.floquet.system import System
from gpuflow.linalg.dense.eig.unitary import UnitarySpectrum, eig_unitary
from gpuflow.linalg.ordering import reordered

_EIGENSOLVER_SHARE = 0.02  # of the tolerance
_EIGENSOLVER_ROUNDING = 1e-14  # for each level
_LEAST_RESOLUTION = 1e-13

Frame = Callable[[Array], Array]


class Spectrum(NamedTuple):
    quasienergy: Array  # (points, n), ascending in [-ω/2, ω/2)
    error: Array  # (points,): infinite where the point was given up
    fault: Array  # (points,)
    modes: Array  # (points, n, n), in columns, with any phases; None unless asked for
    propagator: Array  # (points, n, n); None unless asked for
    paths: tuple[Path, ...]
    is_real: Array  # (points,): the modes are real
    resolution: Array  # (points,): eigenphases within twice this are degenerate

    def take(self, rows: Array) -> "Spectrum":
        """At some of the points, without the paths."""
        arrays = {k: x[rows] for k, x in self._asdict().items() if x is not None and k != "paths"}
        return self._replace(**arrays, paths=())


def segment_tolerance(system: System, tolerance: float) -> float:
    """A little is kept back for the eigensolver and for the segments that need no steps."""
    driven = sum(len(segment.drives) > 0 for segment in system.segments)
    return (1 - 2.5 * _EIGENSOLVER_SHARE) * tolerance / max(driven, 1)


class FloquetSolver:
    """Built once on each worker: it diagonalises what all points share."""

    def __init__(self, system: System, tolerance: float, sambe: bool, backend: Backend) -> None:
        self._system, self._tolerance, self._backend = system, tolerance, backend
        share = segment_tolerance(system, tolerance)
        self._segments = [SegmentPropagator(segment, share, backend) for segment in system.segments]
        self._sambe = SambePropagator(system.segments[0], share, backend) if sambe else None
        self._guards = [Surveyor(guard, share) for guard in system.guards if guard is not None]
        self.has_steps = not all(segment.is_exact for segment in self._segments)

    def methods(self) -> set[str]:
        eigensolver = f"Hermitian eigenproblems by {self._backend.eigensolver(self._system.size)}"
        found = {eigensolver, "Sambe matrix"} if self._sambe else {eigensolver}
        return found | self.stepping_methods()

    def stepping_methods(self) -> set[str]:
        return set().union(*(segment.methods for segment in self._segments))

    def solve(self, points: Points, *, modes: bool, propagator: bool, paths: bool) -> Spectrum:
        """Solve U(T) φ = exp(-iεT) φ. The keywords say which optional parts to keep."""
        xp = self._backend.xp
        if self._sambe is None:
            period, frame = self._one_period(points, paths)
        else:
            period, frame = self._sambe.propagate(points), None
        if paths and not period.paths:
            stepped, _ = self._one_period(points, paths)
            # Sambe's modes are not real, so the paths must not rely on a mirror.
            unfolded = tuple(path.joined(path.mirrored, xp) for path in stepped.paths)
            period = period._replace(
                paths=unfolded,
                error=xp.maximum(period.error, stepped.error),
                fault=xp.maximum(period.fault, stepped.fault),
            )
        return self.spectrum(self._guarded(period, points), frame, points, modes, propagator)

    def sharpened(self, spectrum: Spectrum, points: Points, rows: Array, error: Array) -> Spectrum:
        """With those rows stepped again, to this error (rows,) or else to what rounding allows.

        The paths stay as they are. They need only follow the modes to the usual tolerance.
        """
        xp, some = self._backend.xp, points.take(rows)
        period, frame = self._one_period(some, False, xp.maximum(error, EPSILON) / self._tolerance)
        wanted = spectrum.modes is not None, spectrum.propagator is not None
        new = self.spectrum(period, frame, some, *wanted, is_sharpened=True)
        better = xp.flatnonzero((new.error <= self._tolerance) & (new.fault == Fault.NONE.value))
        merged, rows = {}, rows[better]
        for name, part in new.take(better)._asdict().items():
            if name != "paths" and part is not None:
                merged[name] = (old := getattr(spectrum, name)).astype(
                    np.result_type(old.dtype, part.dtype)
                )
                merged[name][rows] = part
        # Half of a mirrored period stands for the whole only with real modes.
        paths = spectrum.paths
        if paths and any_of(spectrum.is_real & ~merged["is_real"]):
            paths = tuple(x.joined(x.mirrored & ~merged["is_real"], xp) for x in paths)
        return spectrum._replace(**merged, paths=paths)

    def rough(self, points: Points) -> Propagated:
        """U(T) from fewer steps than are ever kept. Its `error` is only what all runs share."""
        return self._unframed(*self._one_period(points, False, None))

    def paths(self, points: Points) -> tuple[Path, ...]:
        """For modes that may be complex, so with no mirror."""
        period, _ = self._one_period(points, keeps_paths=True)
        return tuple(path.joined(path.mirrored, self._backend.xp) for path in period.paths)

    def propagate(self, points: Points, paths: bool) -> Propagated:
        """U(T) alone, with every fault of the points."""
        return self._guarded(self._unframed(*self._one_period(points, paths)), points)

    def _unframed(self, period: Propagated, frame: Frame | None) -> Propagated:
        if frame is None:
            return period
        matrix, symmetric = _out_of(frame, period.columns), period.symmetric & False
        return period._replace(columns=matrix, symmetric=symmetric)

    def _guarded(self, period: Propagated, points: Points) -> Propagated:
        xp = self._backend.xp
        fault = xp.maximum(period.fault, period_faults(self._system, points))
        for guard in self._guards:
            fault = xp.maximum(fault, guard.survey(points).fault)
        return period._replace(fault=fault)

    def spectrum(
        self,
        period: Propagated,
        frame: Frame | None,
        points: Points,
        modes: bool,
        propagator: bool,
        is_sharpened: bool = False,
    ) -> Spectrum:
        """Diagonalise F U(T) F†, where `frame` is the action of F† or None.

        Levels are degenerate only within rounding, which is all the error of a sharpened point.
        """
        xp, fault, rounding = (
            self._backend.xp,
            period.fault,
            _EIGENSOLVER_ROUNDING * self._system.size,
        )
        accuracy = max(rounding, 0 if is_sharpened else _EIGENSOLVER_SHARE * self._tolerance)
        values, eigen_error, vectors = self._diagonalise(period, modes, accuracy)
        error = period.error + eigen_error
        given_up = fault == Fault.UNRESOLVED.value
        fault = xp.where(
            xp.isnan(error) & (fault == Fault.NONE.value), Fault.NOT_FINITE.value, fault
        )

        edge = points.value(self._system.omega)[:, None] / 2
        phases = xp.arctan2(values.imag, values.real)
        energies = phases / -points.value(self._system.period)[:, None]
        energies = xp.where(abs(energies) >= edge, -edge, energies)
        matrix = period.columns if propagator else None
        if frame is not None and matrix is not None:
            matrix = _out_of(frame, matrix)
        error = xp.where(given_up, math.inf, error)
        is_real = period.symmetric & (frame is None)
        resolution = error if is_sharpened else xp.minimum(error, rounding + _LEAST_RESOLUTION)
        spectrum = Spectrum(
            xp.sort(energies), error, fault, None, matrix, period.paths, is_real, resolution
        )
        if vectors is None:
            return spectrum
        vectors = reordered(vectors, xp.argsort(energies), xp)
        vectors = vectors if frame is None else frame(vectors)
        return spectrum._replace(modes=self._aligned(vectors, spectrum, points))

    def _aligned(self, modes: Array, spectrum: Spectrum, points: Points) -> Array:
        """Among degenerate levels, choose the modes that diagonalise the period-averaged H."""
        xp = self._backend.xp
        phases = spectrum.quasienergy * points.value(self._system.period)[:, None]
        smallest_gap = zone_gaps(phases, xp.full(len(points), math.tau), xp).min(axis=1)
        rows = xp.flatnonzero((smallest_gap <= 2 * spectrum.resolution) & (spectrum.error < 1))
        if not len(rows):
            return modes
        degeneracies = Degeneracies.among(phases[rows], spectrum.resolution[rows], xp)
        mean = mean_hamiltonian(self._system, points.take(rows))
        modes = modes.astype(complex, copy=False)
        modes[rows] = aligned_modes(
            modes[rows], degeneracies, mean, spectrum.is_real[rows], self._backend
        )
        return modes

    def _one_period(
        self, points: Points, keeps_paths: bool, tightening: Array | float | None = 1.0
    ) -> tuple[Propagated, Frame | None]:
        """F U(T) F†, and the action of F† if the unitary frame F is not the identity."""
        xp = self._backend.xp
        first, *rest = self._segments
        # Starting halfway through the first of two symmetric segments makes the product
        # symmetric, and the eigenproblem real.
        is_halved = len(rest) == 1 and first.is_exact
        whole = start = first.carry(points, None, 0.5 if is_halved else 1.0, tightening)
        start = start._replace(columns=None)
        for segment in rest:
            last = segment.carry(points, whole.columns, 1.0, tightening)
            whole = Propagated(
                last.columns,
                whole.error + last.error,
                xp.maximum(whole.fault, last.fault),
                whole.symmetric & last.symmetric & is_halved,
                whole.paths + last.paths if keeps_paths else (),
            )
        if not is_halved:
            return whole, None
        half = partial(start.paths[0].evolved, xp=xp)
        time = points.value(self._system.segments[0].duration) / 2
        whole = whole._replace(columns=half(whole.columns, time), error=whole.error + start.error)
        return whole, partial(half, time=-time)

    def _diagonalise(self, period: Propagated, vectors: bool, accuracy: float) -> UnitarySpectrum:
        xp = self._backend.xp

        def solve(stack: Array, symmetric: bool) -> UnitarySpectrum:
            return eig_unitary(
                stack, self._backend, accuracy=accuracy, vectors=vectors, symmetric=symmetric
            )

        real, rest = xp.flatnonzero(period.symmetric), xp.flatnonzero(~period.symmetric)
        if not len(real) or not len(rest):
            return solve(period.columns, symmetric=not len(rest))
        back = xp.argsort(xp.concatenate([real, rest]))
        of_symmetric = solve(period.columns[real], True)
        pairs = zip(of_symmetric, solve(period.columns[rest], False), strict=True)
        joined = (None if a is None else xp.concatenate([a, b])[back] for a, b in pairs)
        return UnitarySpectrum(*joined)


def _out_of(frame: Frame, matrix: Array) -> Array:
    """F† M F."""
    return frame(dagger(frame(dagger(matrix))))


def zone_gaps(ascending: Array, omega: Array, xp: ArrayModule) -> Array:
    """ε_(k+1) - ε_k for levels (..., n) and ω (...), with ε_0 + ω after the last level."""
    return xp.diff(ascending, axis=-1, append=ascending[..., :1] + omega[..., None])
