"""`baths`: Floquet-Markov rates of relaxation and dephasing, and the populations they lead to."""

import math
import operator
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

from gpuflow.backends.base import Array
from gpuflow.dynamics.periodicity import Periodicity
from gpuflow.dynamics.sector import guard_of
from gpuflow.dynamics.survey import is_hermitian
from gpuflow.dynamics.system import Segment
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.language.values import as_real
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.floquet.sidebands.bath import Bath, spectral_density
from gpuflow.floquet.sidebands.coherences import MOST_MOVEMENT, ClosePairs, Redfield
from gpuflow.floquet.sidebands.populations import Populations, steady_populations
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.keys import Expression, Model
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Picture, Problem, WorkflowValues
from gpuflow.measure.sidebands import Samples, Sidebands
from gpuflow.outputs import Output, per_level

_VARIABLES = ("rate", "dephasing_rate", "population")
_WRONG_SPECTRUM = "a bath's spectrum is negative or not finite where it matters"
_FAINT = "the rates come from harmonics too faint for the tolerance; lower it"
_DIVERGES = "a sum over sidebands diverges, or converges too slowly"
_NOT_UNIQUE = "the steady-state population is not unique"
_FAILURES = _DIVERGES, _NOT_UNIQUE, _FAINT
_COHERENT = (
    "the rates are not small against the gaps between levels, so the coherences that they leave "
    f"out could move a population by {MOST_MOVEMENT:g}; use collapse"
)
_COPIES_OF_AN_EQUATION = 16


class BathSettings(Model):
    operator: Expression
    """The Hermitian operator through which the bath acts."""
    spectrum: Expression
    """The two-sided S(nu), with the coupling and the temperature. The bath takes nu > 0."""


class BathsKeys(Model):
    baths: list[BathSettings] | None = None
    """Weakly coupled baths, which give rate, dephasing_rate and population."""


class Baths(Sidebands):
    name = "baths"
    Keys = BathsKeys
    picture = Picture(rank=3, least_axes=1, default_entry=(("level", 1),))
    failure = "the matrix elements of a bath's operator did not converge"

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        operators, self._spectra = {}, {}
        for i in range(len(given.settings.baths)):
            with blame(*(key := (self.name, i, "operator"))):
                operators[f"<bath {i}>"] = _checked(given.operator(*key), problem)
            with blame(*(key := (self.name, i, "spectrum"))):
                self._spectra[f"<bath {i}>"] = spectral_density(as_real(given.value(*key), "it"))
        super().__init__(problem, given, operators, None)

    @classmethod
    def names(cls, workflow: Mapping[str, Any]) -> list[str]:
        return list(_VARIABLES) if workflow.get(cls.name) else []

    @classmethod
    def expressions(cls, settings: Any) -> dict[Key, Any]:
        return {(cls.name, i, key): x for i, bath in enumerate(settings.baths) for key, x in bath}

    def outputs(self) -> list[Output]:
        levels, size = ("level", "other_level"), self.problem.system.size
        pairs = dict.fromkeys(levels, size)
        return [
            Output("rate", pairs, "float64", "rate from level to other_level", level_dims=levels),
            Output("dephasing_rate", pairs, "float64", "pure dephasing rate", level_dims=levels),
            per_level("population", {"level": size}, "float64", "steady-state population"),
        ]

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        xp, count = spectrum.points.backend.xp, len(spectrum.points)
        found = {x.name: xp.full((count, *x.shape), math.nan) for x in self.outputs()}
        found |= {cause: xp.zeros(count, bool) for cause in (*_FAILURES, _WRONG_SPECTRUM)}
        found[_COHERENT] = xp.zeros(spectrum.quasienergy.shape, bool)
        self._sample(spectrum, flags, spectrum.columns, partial(self._measure, spectrum, found))
        for cause in _FAILURES:
            flags.require(~found.pop(cause), cause)
        flags.invalid[_WRONG_SPECTRUM] = found.pop(_WRONG_SPECTRUM)
        flags.doubts[_COHERENT] = found.pop(_COHERENT)
        return found

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        return dict.fromkeys(("rate", "dephasing_rate"), found["rate"].max(axis=(1, 2)))

    def _baths(self, samples: Samples, spectrum: Spectrum) -> dict[str, Bath]:
        points, rows, share = (
            spectrum.points,
            samples.rows,
            self.problem.tolerance / len(self._spectra),
        )
        omega = points.value(spectrum.system.omega)[rows]
        return {
            name: Bath(x, x.inputs(points)[:, rows], omega, samples.noise[name], share)
            for name, x in self._spectra.items()
        }

    def _measure(self, spectrum: Spectrum, found: dict[str, Array], samples: Samples) -> Array:
        """`found` has the outputs, and a mask for each cause of a flag."""
        (rows, sampling, elements, phases, noise), xp = samples, spectrum.points.backend.xp
        baths, within = self._baths(samples, spectrum), math.sqrt(self.problem.tolerance)
        each = [sampling.rates(elements[name], phases, bath) for name, bath in baths.items()]
        *parts, converged = zip(*(rates for rates, _ in each), strict=True)
        rate, error, dephasing = (reduce(operator.add, x) for x in parts)
        is_resolved = reduce(operator.and_, (mask for _, mask in each))
        is_wrong = xp.isnan((rate + dephasing).sum(axis=(1, 2))) & xp.isfinite(sum(noise.values()))
        populations = steady_populations(rate, error, xp)
        suspects = ClosePairs.among(rate, dephasing, populations, phases, spectrum.period[rows], xp)
        movement = self._movement(spectrum, samples, suspects, is_resolved, rate, populations)
        own = dict(zip(_VARIABLES, (rate, dephasing, populations.values), strict=True)) | {
            _WRONG_SPECTRUM: is_wrong,
            _DIVERGES: ~reduce(operator.and_, converged),
            _NOT_UNIQUE: ~(populations.error <= min(10 * within, 0.3)),
            _FAINT: ~(error.max(axis=(1, 2)) <= within * rate.max(axis=(1, 2))),
            _COHERENT: ~(movement <= MOST_MOVEMENT),
        }
        for name, values in own.items():
            found[name][rows] = values
        return is_resolved | is_wrong

    def _movement(
        self,
        spectrum: Spectrum,
        samples: Samples,
        suspects: ClosePairs,
        is_wanted: Array,
        rate: Array,
        populations: Populations,
    ) -> Array:
        """How far (rows, n) the dropped coherences move each population; 0 if surely little."""
        backend, xp = spectrum.points.backend, spectrum.points.backend.xp
        needed, movement = suspects.needed(xp) * is_wanted[suspects.rows], xp.zeros(rate.shape[:2])
        for pairs in filter(None, map(int, xp.unique(needed).tolist())) if len(needed) else ():
            members, unknowns = xp.flatnonzero(needed == pairs), rate.shape[1] + 2 * pairs
            length = max(1, backend.batch_bytes() // (16 * _COPIES_OF_AN_EQUATION * unknowns**2))
            for first in range(0, len(members), length):
                some = suspects.take(members[first : first + length], pairs)
                own = samples.take(some.rows)
                equation = Redfield(some, own.phases, spectrum.period[own.rows], backend)
                for name, bath in self._baths(own, spectrum).items():
                    equation.add(own.sampling, own.elements[name], bath)
                movement[some.rows] = equation.movement(
                    rate[some.rows], populations.values[some.rows]
                )
        return movement


def _checked(coupling: Operator, problem: Problem) -> Operator:
    segment, embedding = Segment(coupling, ZERO, problem.system.period), problem.system.embedding
    if not is_hermitian(segment, problem.grid, 0.0):
        raise WorkflowError("it must be Hermitian, but differs from its adjoint")
    if problem.horizon is not None:
        Periodicity(coupling, segment.duration, problem.horizon, problem.grid).require(problem.grid)
    guard = None if embedding is None else guard_of(segment, embedding)
    if guard is not None and not is_hermitian(guard, problem.grid, 0.0):
        raise WorkflowError(
            "it leads out of the sector, so the populations of the sector's levels alone have no "
            "meaning; leave out the sector, or use harmonics"
        )
    return coupling
