"""U(T) of a Hamiltonian, as the product of its segments' propagators."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.dynamics.interpolation.tables import as_rows, row_norms
from gpuflow.dynamics.period_map import MAP, NodeValues, PeriodMap
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.readouts import Readout
from gpuflow.dynamics.splitting.averages import PeriodAverage
from gpuflow.dynamics.splitting.segment import SegmentPropagator
from gpuflow.dynamics.survey import Surveyor, period_faults
from gpuflow.dynamics.system import System
from gpuflow.expr.points import Points

EIGENSOLVER_SHARE = 0.02  # of the tolerance


def segment_tolerance(system: System, tolerance: float) -> float:
    """A little is kept back for the eigensolver and for the segments that need no steps."""
    driven = sum(len(segment.drives) > 0 for segment in system.segments)
    return (1 - 2.5 * EIGENSOLVER_SHARE) * tolerance / max(driven, 1)


class UnitaryMap(PeriodMap):
    """i dU/dt = H(t) U. What all points share is diagonalised once, when this is built."""

    def __init__(
        self, system: System, tolerance: float, backend: Backend, readouts: Sequence[Readout] = ()
    ) -> None:
        super().__init__(system, tolerance, backend, readouts)
        share = segment_tolerance(system, tolerance)
        self._segments = [
            SegmentPropagator(system, x, share, backend, self.methods, bool(readouts))
            for x in system.segments
        ]
        self._guards = [Surveyor(guard, share) for guard in system.guards if guard is not None]
        self.has_steps = not all(segment.is_exact for segment in self._segments)

    @classmethod
    def takes(cls, system: System, readouts: Sequence[Readout]) -> bool:
        return system.segments[0].is_hermitian

    def at(self, points: Points, tolerance: Array | float | None = None) -> Propagation:
        tightening = 1.0 if tolerance is None else tolerance / self.tolerance
        return self._guarded(self._product(points, tightening))

    def rough(self, points: Points) -> Propagation:
        return self._product(points, None).unframed()

    def _guarded(self, found: Propagation) -> Propagation:
        """With every fault of its points."""
        xp, points = self.backend.xp, found.points
        found.fault = xp.maximum(found.fault, period_faults(self.system, points))
        for guard in self._guards:
            found.fault = xp.maximum(found.fault, guard.survey(points).fault)
        return found

    def _product(self, points: Points, tightening: Array | float | None) -> Propagation:
        xp, (first, *rest) = self.backend.xp, self._segments
        # Starting halfway through the first of two symmetric segments makes the product
        # symmetric, and the eigenproblem real.
        is_halved = len(rest) == 1 and first.is_exact
        whole = first.after(None, points, tightening, 0.5 if is_halved else 1.0)
        first_error, (first_path,) = whole.error, whole.paths
        for segment in rest:
            last = segment.after(whole.matrix, points, tightening)
            whole.matrix, whole.error = last.matrix, whole.error + last.error
            whole.fault = xp.maximum(whole.fault, last.fault)
            whole.is_symmetric = whole.is_symmetric & last.is_symmetric & is_halved
            whole.paths = whole.paths + last.paths if self.readouts else ()
        if is_halved:
            time = points.value(self.system.segments[0].duration) / 2
            whole.matrix, whole.error = (
                first_path.evolved(whole.matrix, time, xp),
                whole.error + first_error,
            )
            whole.frame = partial(first_path.evolved, time=-time, xp=xp)
        return whole

    def node_cost(self, tolerance: float) -> float:
        schemes = {x.scheme_for(tolerance / self.tolerance) for x in self._segments}
        return float((self.tolerance / tolerance) ** (1 / min(x.order for x in schemes)))

    @property
    def entries(self) -> int:
        return super().entries * (1 + sum(x.matrices or 0 for x in self.readouts))

    @property
    def least_batch(self) -> int:
        return 200 if self.readouts else 500

    def node_values(self, propagation: Propagation, tolerance: float) -> dict[str, NodeValues]:
        found, xp, to_host = (
            super().node_values(propagation, tolerance),
            self.backend.xp,
            self.backend.to_host,
        )
        if not self.readouts:
            return found
        arrays, sizes, converged = self._read_out(propagation, tolerance)
        relative = np.where(to_host(converged), np.maximum(found[MAP].error, tolerance), math.inf)
        for name, values in arrays.items():
            size = largest = np.ones(len(values))
            if name in sizes:
                peak = abs(values).reshape(len(values), -1).max(axis=1)
                size = np.maximum(to_host(sizes[name]), to_host(peak))
                largest = np.maximum(size, to_host(row_norms(as_rows(values, xp), xp)))
            # U comes twice into an averaged operator, and the operator itself once.
            found[name] = NodeValues(values, relative * size, self.tolerance * size, 3 * largest)
        return found

    def _read_out(
        self, propagation: Propagation, tolerance: float
    ) -> tuple[dict[str, Array], dict[str, Array], Array]:
        """The readouts' arrays, the sizes of those of operators, and where all have converged."""
        xp, points, paths = self.backend.xp, propagation.points, propagation.paths
        identity = xp.zeros((len(points), 1, 1), complex) + xp.eye(self.system.size)
        integrands = [
            {name: x for own in self.readouts for name, x in own.integrands(points, k).items()}
            for k in range(len(paths))
        ]
        arrays: dict[str, Array] = {}
        sizes: dict[str, Array] = {}
        converged = xp.ones(len(points), bool)
        if any(integrands):
            period, is_strict = points.value(self.system.period), tolerance < self.tolerance
            average = PeriodAverage(identity, period, tolerance, points, is_strict)
            for path, quantities in zip(paths, integrands, strict=True):
                average.add(path, quantities, len(paths))
            arrays, converged, sizes = average.operators(propagation.matrix)
        for readout in self.readouts:
            samples, settled = readout.samples(propagation, identity, tolerance)
            arrays, converged = arrays | samples, converged & settled
            sizes = (readout.sizes(points) if samples else {}) | sizes
        return arrays, sizes, converged
