"""`baths`: Floquet-Markov rates of relaxation and dephasing, and the populations they lead to."""

import math
import operator
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

from gpuflow.backends.base import Array
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.language.values import as_real
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ZERO
from gpuflow.floquet.periodicity import Periodicity
from gpuflow.floquet.results.base import Given, Picture, Problem, Solution
from gpuflow.floquet.results.sidebands import Samples, Sidebands
from gpuflow.floquet.sector import guard_of
from gpuflow.floquet.sidebands.bath import Bath, spectrum_of
from gpuflow.floquet.sidebands.coherences import MOST_MOVEMENT, Redfield, Suspects
from gpuflow.floquet.sidebands.populations import Populations, steady_populations
from gpuflow.floquet.survey import is_hermitian
from gpuflow.floquet.system import Segment
from gpuflow.keys import Expression, Model
from gpuflow.outputs import Output, per_level

_VARIABLES = ("rate", "dephasing_rate", "population")
_WRONG_SPECTRUM = "a bath's spectrum is negative or not finite where it matters"
_FAINT = "the rates come from harmonics too faint for the tolerance; lower it"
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

    def __init__(self, problem: Problem, given: Given) -> None:
        operators, self._spectra = {}, {}
        for i in range(len(given.settings.baths)):
            with blame(*(key := (self.name, i, "operator"))):
                operators[f"<bath {i}>"] = _checked(given.operator(*key), problem)
            with blame(*(key := (self.name, i, "spectrum"))):
                self._spectra[f"<bath {i}>"] = spectrum_of(as_real(given.value(*key), "it"))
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

    def compute(self, solution: Solution) -> dict[str, Array]:
        xp, count, size = solution.points.backend.xp, len(solution.points), solution.system.size
        found = {
            name: [*xp.full((3, count, size, size), math.nan), xp.zeros(count, bool)]
            for name in self._spectra
        }
        solution.faults[_WRONG_SPECTRUM] = xp.zeros(count, bool)
        self._sample(solution, solution.modes, partial(self._measure, solution, found))
        *parts, converged = zip(*found.values(), strict=True)
        rate, error, dephasing = (reduce(operator.add, x) for x in parts)
        solution.require(
            reduce(operator.and_, converged),
            "a sum over sidebands diverges, or converges too slowly",
        )
        populations, within = steady_populations(rate, error, xp), math.sqrt(self.problem.tolerance)
        is_unique = populations.error <= min(10 * within, 0.3)
        solution.require(is_unique, "the steady-state population is not unique")
        solution.require(error.max(axis=(1, 2)) <= within * rate.max(axis=(1, 2)), _FAINT)
        movement = self._movement(solution, rate, dephasing, populations)
        solution.doubts[_COHERENT] = ~(movement <= MOST_MOVEMENT)[:, None]
        return dict(zip(_VARIABLES, (rate, dephasing, populations.values), strict=True))

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        return dict.fromkeys(("rate", "dephasing_rate"), found["rate"].max(axis=(1, 2)))

    def _bath(self, name: str, samples: Samples, solution: Solution) -> Bath:
        points, rows, spectrum = solution.points, samples.rows, self._spectra[name]
        omega, share = (
            points.value(solution.system.omega),
            self.problem.tolerance / len(self._spectra),
        )
        return Bath(spectrum, spectrum.inputs(points)[:, rows], omega[rows], samples.noise, share)

    def _measure(
        self, solution: Solution, found: dict[str, Array], name: str, samples: Samples
    ) -> Array:
        (rows, sampling, elements, phases, noise), xp = samples, solution.points.backend.xp
        rates, is_resolved = sampling.rates(elements, phases, self._bath(name, samples, solution))
        for array, part in zip(found[name], rates, strict=True):
            array[rows] = part
        is_wrong = xp.isnan((rates.rate + rates.dephasing).sum(axis=(1, 2))) & xp.isfinite(noise)
        solution.faults[_WRONG_SPECTRUM][rows] |= is_wrong
        return is_resolved | is_wrong

    def _movement(
        self, solution: Solution, rate: Array, dephasing: Array, populations: Populations
    ) -> Array:
        """How far (points,) the dropped coherences move a population; 0 if surely little."""
        backend, xp, period = solution.points.backend, solution.points.backend.xp, solution.period
        phases, movement = solution.quasienergy * period[:, None], xp.zeros(len(rate))
        suspects = Suspects.among(rate, dephasing, populations, phases, period, xp)
        needed = suspects.needed(xp) * solution.converged[suspects.rows]
        for pairs in filter(None, map(int, xp.unique(needed).tolist())) if len(needed) else ():
            members, unknowns = xp.flatnonzero(needed == pairs), phases.shape[1] + 2 * pairs
            length = max(1, backend.batch_bytes() // (16 * _COPIES_OF_AN_EQUATION * unknowns**2))
            for first in range(0, len(members), length):
                some = suspects.take(members[first : first + length], pairs)
                equation = Redfield(some, phases[some.rows], period[some.rows], backend)
                dissipator = self._dissipator(solution, equation, some.rows)
                movement[some.rows] = equation.movement(
                    dissipator, rate[some.rows], populations.values[some.rows]
                )
        return movement

    def _dissipator(self, solution: Solution, equation: Redfield, rows: Array) -> Array:
        xp, phases = solution.points.backend.xp, 0 * solution.quasienergy
        parts = {
            name: xp.zeros((len(rows), *[equation.unknowns] * 2), complex) for name in self._spectra
        }
        phases[rows] = equation.phases

        def measure(name: str, samples: Samples) -> Array:
            _, sampling, elements, phases, noise = samples
            harmonics, is_resolved = sampling.harmonics(elements, phases, sampling.reach, noise)
            some, bath = xp.searchsorted(rows, samples.rows), self._bath(name, samples, solution)
            parts[name][some] = equation.dissipator(some, harmonics, bath)
            return is_resolved

        self._visit(solution, solution.modes, phases, rows, measure)
        return reduce(operator.add, parts.values())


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
