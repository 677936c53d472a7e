"""The matrices that take a state through a period, or through a piece of one."""

import math
from typing import NamedTuple, Protocol

from gpuflow.backends.base import Array, Backend
from gpuflow.expr.points import Points
from gpuflow.floquet.linear.integrator import integrators_of
from gpuflow.floquet.linear.monodromy import monodromy
from gpuflow.floquet.linear.runge_kutta import Sparsity
from gpuflow.floquet.linear.steps import norms
from gpuflow.floquet.spectrum import FloquetSolver
from gpuflow.floquet.survey import Fault, SystemSurveyor
from gpuflow.floquet.system import System


class Maps(NamedTuple):
    matrix: Array  # (points, n, n)
    error: Array  # (points,): absolute; infinite where the point was given up
    fault: Array  # (points,)


class Mapper(Protocol):
    def __call__(self, points: Points) -> Maps: ...

    def methods(self) -> set[str]: ...


class UnitaryMapper:
    def __init__(self, system: System, tolerance: float, backend: Backend) -> None:
        self._solver = FloquetSolver(system, tolerance, False, backend)

    def __call__(self, points: Points) -> Maps:
        matrix, error, fault, *_ = self._solver.propagate(points, paths=False)
        error = points.backend.xp.where(fault == Fault.NONE.value, error, math.inf)
        return Maps(matrix, error, fault)

    def methods(self) -> set[str]:
        return self._solver.stepping_methods()


class LindbladMapper:
    """The segments hold generators of real vectors, as `liouvillian` gives them."""

    def __init__(self, system: System, tolerance: float, backend: Backend) -> None:
        # The map's norm is at most the root of its size, and its tolerance is relative to that.
        self._system, self._tolerance = system, tolerance / system.size**0.5
        self._surveyor = SystemSurveyor(system, (), tolerance)
        self._sparsities = {x: Sparsity.for_kernel(x, backend) for x in system.segments}
        self._methods: set[str] = set()

    def __call__(self, points: Points) -> Maps:
        xp, system, fault = points.backend.xp, self._system, self._surveyor.faults(points)
        usable = fault == Fault.NONE.value
        integrators, start = integrators_of(system, {}, None, self._sparsities, usable, points)
        for integrator in integrators:
            usable = usable & ~integrator.unresolved
        maps, error, *_ = monodromy(
            integrators, start, system.size, usable, self._tolerance, None, xp
        )
        self._methods = self._methods.union(*(x.methods() for x in integrators))
        matrix = maps.unscaled(xp).real
        return Maps(matrix, xp.where(xp.isfinite(error), error * norms(matrix), math.inf), fault)

    def methods(self) -> set[str]:
        return self._methods
