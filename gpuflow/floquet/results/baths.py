"""`baths`: Floquet-Markov rates of relaxation and dephasing, and the populations they lead to."""

import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

from gpuflow.backends.base import Array
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.language.values import as_real
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ZERO
from gpuflow.floquet.results.base import Given, Picture, Problem, Solution
from gpuflow.floquet.results.sidebands import Samples, Sidebands
from gpuflow.floquet.sector import guard_of
from gpuflow.floquet.sidebands.bath import Bath, spectrum_of
from gpuflow.floquet.sidebands.populations import steady_populations
from gpuflow.floquet.survey import is_hermitian
from gpuflow.floquet.system import Segment
from gpuflow.keys import Expression, Model
from gpuflow.outputs import Output, per_level

_VARIABLES = ("rate", "dephasing_rate", "population")
_WRONG_SPECTRUM = "a bath's spectrum is negative or not finite where it matters"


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
        self._sample(solution, solution.modes, found)
        *parts, converged = zip(*found.values(), strict=True)
        rate, error, dephasing = (reduce(operator.add, x) for x in parts)
        solution.require(
            reduce(operator.and_, converged),
            "a sum over sidebands diverges, or converges too slowly",
        )
        populations, bound = steady_populations(rate, error, xp)
        allowed = min(10 * math.sqrt(self.problem.tolerance), 0.3)
        solution.require(bound <= allowed, "the steady-state population is not unique")
        return dict(zip(_VARIABLES, (rate, dephasing, populations), strict=True))

    def _measure(
        self, name: str, samples: Samples, solution: Solution, found: dict[str, Array]
    ) -> Array:
        rows, sampling, elements, phases, noise = samples
        points, xp, spectrum = solution.points, solution.points.backend.xp, self._spectra[name]
        omega, tolerance = (
            points.value(solution.system.omega)[rows],
            self.problem.tolerance / len(found),
        )
        bath = Bath(spectrum, spectrum.inputs(points)[:, rows], omega, noise, tolerance)
        rates, is_resolved = sampling.rates(elements, phases, bath)
        for array, part in zip(found[name], rates, strict=True):
            array[rows] = part
        is_wrong = xp.isnan((rates.rate + rates.dephasing).sum(axis=(1, 2))) & xp.isfinite(noise)
        solution.faults[_WRONG_SPECTRUM][rows] |= is_wrong
        return is_resolved | is_wrong


def _checked(coupling: Operator, problem: Problem) -> Operator:
    segment, embedding = Segment(coupling, ZERO, problem.system.period), problem.system.embedding
    if not is_hermitian(segment, problem.grid, 0.0):
        raise WorkflowError("it must be Hermitian, but differs from its adjoint")
    guard = None if embedding is None else guard_of(segment, embedding)
    if guard is not None and not is_hermitian(guard, problem.grid, 0.0):
        raise WorkflowError(
            "it leads out of the sector, so the populations of the sector's levels alone have no "
            "meaning; leave out the sector, or use harmonics"
        )
    return coupling
