"""Quasienergies and modes, from the one-period map at a batch of points."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import EPSILON, Array, ArrayModule, Backend, MaybeArray
from gpuflow.backends.stacks import any_of, reorthogonalised, with_fixed_phases
from gpuflow.dynamics.means import mean_hamiltonian
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.splitting.unitary_map import EIGENSOLVER_SHARE
from gpuflow.dynamics.states import Kets
from gpuflow.dynamics.survey import Fault
from gpuflow.floquet.degeneracy import Degeneracies, aligned_modes
from gpuflow.linalg.dense.eig.unitary import UnitarySpectrum, eig_unitary
from gpuflow.linalg.ordering import reordered

_EIGENSOLVER_ROUNDING = 1e-14  # for each level
_LEAST_RESOLUTION = 1e-13
_BY_POINT = ("columns", "quasienergy", "error", "fault", "propagator", "is_real", "resolution")


@dataclass(kw_only=True)
class Spectrum(Kets):
    """Its columns are the modes, with any phases. What was not asked for is None."""

    propagation: Propagation  # that they came from, without its matrix
    error: Array  # (points,): infinite where the point was given up
    fault: Array  # (points,)
    quasienergy: MaybeArray = None  # (points, levels), ascending in [-ω/2, ω/2)
    propagator: MaybeArray = None  # (points, n, n), in the basis that is solved in
    is_real: MaybeArray = None  # (points,): the modes are real
    resolution: MaybeArray = None  # (points,): eigenphases within twice this are degenerate

    @property
    def period(self) -> Array:
        return self.points.value(self.system.period)

    @property
    def phases(self) -> Array:
        """εT (points, levels)."""
        return self.quasienergy * self.period[:, None]

    @cached_property
    def users_modes(self) -> Array:
        """(points, n, levels): in the user's basis, with each largest entry real and positive."""
        return with_fixed_phases(self.whole().swapaxes(1, 2), self.points.backend.xp)

    @cached_property
    def phased_modes(self) -> Array:
        """Like the columns, with the phases of `users_modes`."""
        if self.system.embedding is None:
            return self.users_modes
        if self.system.users_size > limits.VECTOR_SIZE:  # then no `modes` can be saved
            return with_fixed_phases(self.columns, self.points.backend.xp)
        return self.system.embedding.adjoint().apply(self.users_modes, self.points.backend)

    def take(self, rows: Array) -> "Spectrum":
        """At some of the points, without the paths."""
        arrays = {k: x[rows] for k in _BY_POINT if (x := getattr(self, k)) is not None}
        some = self.propagation.take(rows)
        return replace(self, points=some.points, propagation=some, **arrays)

    def with_rows(self, rows: Array, new: "Spectrum") -> "Spectrum":
        """With better levels at some points. The paths stay: they need only the usual tolerance."""
        merged, propagation = {}, self.propagation
        for name in (x for x in _BY_POINT if getattr(self, x) is not None):
            old, part = getattr(self, name), getattr(new, name)
            merged[name] = old.astype(np.result_type(old.dtype, part.dtype))
            merged[name][rows] = part
        if propagation.paths and any_of(self.is_real & ~merged["is_real"]):
            propagation = propagation.unmirrored(~merged["is_real"])
        return replace(self, propagation=propagation, **merged)


def spectrum_of(
    propagation: Propagation, tolerance: float | None, modes: bool, propagator: bool
) -> Spectrum:
    """Solve U(T) φ = exp(-iεT) φ. The flags say whether φ and U(T) are kept.

    Levels are degenerate only within rounding. With no tolerance, U(T) was stepped as tightly as
    close levels need, and all of its error counts as that.
    """
    system, points, fault = propagation.system, propagation.points, propagation.fault
    xp, frame, rounding = points.backend.xp, propagation.frame, _EIGENSOLVER_ROUNDING * system.size
    if propagation.interpolated and (modes or propagator):
        # Its departure from unitarity, though within the error, would pass for mixed modes.
        propagation = replace(propagation, matrix=reorthogonalised(propagation.matrix, xp))
    is_symmetric = propagation.is_symmetric
    is_symmetric = xp.zeros(len(points), bool) if is_symmetric is None else is_symmetric
    accuracy = max(rounding, EIGENSOLVER_SHARE * (tolerance or 0))
    values, own_error, vectors = _diagonalised(
        propagation.matrix, is_symmetric, modes, accuracy, points.backend
    )
    error = propagation.error + own_error
    is_lost = xp.isnan(error) & (fault == Fault.NONE.value)
    error = xp.where(fault == Fault.UNRESOLVED.value, math.inf, error)
    edge = points.value(system.omega)[:, None] / 2
    energies = xp.arctan2(values.imag, values.real) / -points.value(system.period)[:, None]
    energies = xp.where(abs(energies) >= edge, -edge, energies)
    if vectors is not None:
        vectors = reordered(vectors, xp.argsort(energies), xp)
        vectors = vectors if frame is None else frame(vectors)
    spectrum = Spectrum(
        system,
        points,
        vectors,
        propagation=replace(propagation, matrix=None),
        error=error,
        fault=xp.where(is_lost, Fault.NOT_FINITE.value, fault),
        quasienergy=xp.sort(energies),
        propagator=propagation.unframed().matrix if propagator else None,
        is_real=is_symmetric & (frame is None),
        resolution=xp.minimum(error, rounding + _LEAST_RESOLUTION) if tolerance else error,
    )
    if modes:
        _align(spectrum)
    return spectrum


def sharpened(spectrum: Spectrum, period_map: PeriodMap, rows: Array, error: Array) -> Spectrum:
    """With those rows stepped again, to this error (rows,) or else to what rounding allows."""
    xp = period_map.backend.xp
    again = period_map.at(spectrum.points.take(rows), xp.maximum(error, EPSILON))
    new = spectrum_of(again, None, spectrum.columns is not None, spectrum.propagator is not None)
    better = xp.flatnonzero((new.error <= period_map.tolerance) & (new.fault == Fault.NONE.value))
    return spectrum.with_rows(rows[better], new.take(better))


def _align(spectrum: Spectrum) -> None:
    """Among degenerate levels, choose the modes that diagonalise the period-averaged H."""
    points, phases, xp = spectrum.points, spectrum.phases, spectrum.points.backend.xp
    smallest_gap = zone_gaps(phases, xp.full(len(points), math.tau), xp).min(axis=1)
    if len(
        rows := xp.flatnonzero((smallest_gap <= 2 * spectrum.resolution) & (spectrum.error < 1))
    ):
        classes = Degeneracies.among(phases[rows], spectrum.resolution[rows], xp)
        mean = mean_hamiltonian(spectrum.system, points.take(rows))
        modes = spectrum.columns = spectrum.columns.astype(complex, copy=False)
        modes[rows] = aligned_modes(
            modes[rows], classes, mean, spectrum.is_real[rows], points.backend
        )


def _diagonalised(
    matrix: Array, is_symmetric: Array, vectors: bool, accuracy: float, backend: Backend
) -> UnitarySpectrum:
    xp, solve = (
        backend.xp,
        partial(eig_unitary, backend=backend, accuracy=accuracy, vectors=vectors),
    )
    real, rest = xp.flatnonzero(is_symmetric), xp.flatnonzero(~is_symmetric)
    if not len(real) or not len(rest):
        return solve(matrix, symmetric=not len(rest))
    back = xp.argsort(xp.concatenate([real, rest]))
    parts = solve(matrix[real], symmetric=True), solve(matrix[rest], symmetric=False)
    pairs = zip(*parts, strict=True)
    return UnitarySpectrum._make(a if a is None else xp.concatenate([a, b])[back] for a, b in pairs)


def zone_gaps(ascending: Array, omega: Array, xp: ArrayModule) -> Array:
    """ε_(k+1) - ε_k for levels (..., n) and ω (...), with ε_0 + ω after the last level."""
    return xp.diff(ascending, axis=-1, append=ascending[..., :1] + omega[..., None])
