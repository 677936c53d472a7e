"""A workload whose results are differenced, and so are wanted far inside its tolerance."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch, Workload
from gpuflow.inputs.settings import SweepSettings
from gpuflow.solution import Solution, Status
from gpuflow.studies.inner import Build, InnerSolver, stepping_tolerance

_TIGHTENING, _TIGHTEST = 1e-3, 1e-11
_COST_OF_TIGHTENING = 2.5


def precise(settings: SweepSettings, build: Build) -> Workload:
    plain = tight = build(settings)
    if (tolerance := stepping_tolerance(settings, plain)) and tolerance > _TIGHTEST:
        tight = build(settings.varied({"tolerance": max(_TIGHTENING * tolerance, _TIGHTEST)}))
    if tight is plain:
        return replace(plain, solver=partial(PreciseSolver, plain, None))
    cost = plain.cost._replace(core_seconds=_COST_OF_TIGHTENING * plain.cost.core_seconds)
    return replace(plain, solver=partial(PreciseSolver, tight, plain), cost=cost)


class PreciseSolver:
    """A point that cannot reach the tight tolerance is solved to the workflow's own."""

    def __init__(self, tight: Workload, plain: Workload | None, backend: Backend) -> None:
        self._tight = InnerSolver(tight, backend)
        self._plain = None if plain is None else InnerSolver(plain, backend)
        self.methods: set[str] = set()

    def compute(self, batch: Batch) -> Solution:
        batch = batch._replace(free=batch.free or {})
        found = self._tight.compute(batch)
        if self._plain and len(rows := np.flatnonzero(found.status == Status.NOT_CONVERGED)):
            found.put(rows, self._plain.compute(batch.take(rows)))
        self.methods = self._tight.methods
        return found

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        """Only for its guide, from which the points are then computed."""
        return (self._plain or self._tight).follow(lines._replace(free=lines.free or {}), state)
