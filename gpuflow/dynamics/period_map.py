"""The interface of all ways of taking a system through one period."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import all_of
from gpuflow.dynamics.propagation import Estimate, Propagation, error_growth
from gpuflow.dynamics.readouts import Readout
from gpuflow.dynamics.survey import Fault, period_faults
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.matrices import Varying
from gpuflow.expr.points import Points

MAP = "<map>"  # the name of M among interpolated arrays; no readout can have it

_LEAST_SHARE = 0.05


class NodeValues(NamedTuple):
    """An array that is analytic in H's coefficients. Errors are absolute, and on the host."""

    values: Array  # (points, ...)
    error: np.ndarray  # (points,): not finite where stepping failed
    allowed: np.ndarray  # (points,): the error at which the results would just meet the tolerance
    sensitivity: np.ndarray  # (points,): how far ∫‖δH‖dt = 1 can move it
    is_symmetric: bool = False  # it equals its transpose at all the points
    rounding: float = 0.0  # the most at any of them, if `error` leaves that out

    def interpolation_error(self, lebesgue_constant: float) -> float:
        """What the nodes' errors leave in an interpolant. Roundings add up as a random walk."""
        worst = float(self.error.max())
        return lebesgue_constant * worst + math.sqrt(lebesgue_constant) * self.rounding


class Dependencies(NamedTuple):
    """The operators on which the interpolated arrays depend."""

    segments: Sequence[Segment]  # their change counts in radians
    observables: Sequence[Sequence[Segment]]  # each one's change counts relative to its size
    entry_weights: np.ndarray | None = None  # (n, n): to measure the segments in other units

    @property
    def has_varying_matrices(self) -> bool:
        segments = (x for some in (self.segments, *self.observables) for x in some)
        return any(isinstance(term.matrix, Varying) for x in segments for term in x.terms)


class PeriodMap(ABC):
    """M = 𝒯 exp ∫ A(t) dt over a period, with A = -iH or a generator. It is built once on a worker.

    A way of propagating needs only `at`, and `takes` to be listed in `methods.py`. It then serves
    `floquet` and `evolve`, and is interpolated wherever that is cheaper.
    """

    has_steps = False  # then `rough` tells how its error is distributed

    def __init__(
        self, system: System, tolerance: float, backend: Backend, readouts: Sequence[Readout] = ()
    ) -> None:
        self.system, self.tolerance, self.backend = system, tolerance, backend
        self.readouts = readouts
        self.methods: set[str] = set()  # in words: what has been used so far
        backend.warm_up()

    @classmethod
    def takes(cls, system: System, readouts: Sequence[Readout]) -> bool:
        return False

    @abstractmethod
    def at(self, points: Points, tolerance: Array | float | None = None) -> Propagation:
        """M at any points, to its own tolerance or else to this one (points,)."""

    def batches(self, points: Points) -> Iterator[tuple[np.ndarray, Propagation]]:
        """The same, for the rows of these points that can be taken together."""
        yield np.arange(len(points)), self.at(points)

    def rough(self, points: Points) -> Propagation | None:
        """M from fewer steps than are ever kept. Its `error` is only what all runs share."""
        return None

    # Interpolation needs the rest. As it stands it serves any matrix with an absolute error.

    def node_cost(self, tolerance: float) -> float:
        """In stepped points, for a node with this tolerance and steps of sixth order."""
        return float((self.tolerance / tolerance) ** (1 / 6))

    @property
    def entries(self) -> int:
        """The real numbers in all the arrays of one node."""
        return (1 if self.system.closed else 2) * self.system.size**2

    @property
    def least_batch(self) -> int:
        """The points that it takes to keep a GPU busy."""
        return max(1, min(500, 10**6 // self.entries))

    @property
    def dependencies(self) -> Dependencies:
        operators = defaultdict(list)
        for readout in self.readouts:
            for segment, named in zip(readout.system.segments, readout.operators, strict=True):
                for name, x in named.items():
                    operators[name].append(replace(segment, hamiltonian=x.operator))
        segments = [*self.system.segments, *filter(None, self.system.guards)]
        return Dependencies(segments, list(operators.values()))

    def node_tolerance(self, typical: Points) -> float:
        """That of `at_nodes` at which errors are just allowed, around these points.

        An operator's error follows its largest size, and is judged against its smallest.
        """
        share = 1.0
        for sizes in (x.sizes(typical).values() for x in self.readouts):
            for size in map(self.backend.to_host, sizes):
                largest = size.max(initial=1e-300, where=np.isfinite(size))  # beside any pole
                share = min(share, typical_allowance(size, may_vanish=True) / largest)
        return float(2.0 ** round(math.log2(share)) * self.tolerance)

    def at_nodes(self, points: Points, tolerance: float) -> dict[str, NodeValues]:
        return self.node_values(self.at(points, tolerance).unframed(), tolerance)

    def node_values(self, propagation: Propagation, tolerance: float) -> dict[str, NodeValues]:
        to_host, ones = self.backend.to_host, np.ones(len(propagation.points))
        error = np.where(
            to_host(propagation.fault) == Fault.NONE, to_host(propagation.error), math.inf
        )
        is_symmetric = propagation.is_symmetric is not None and all_of(propagation.is_symmetric)
        sensitivity = error_growth(self.system) ** 2 * ones
        return {
            MAP: NodeValues(
                propagation.matrix, error, self.tolerance * ones, sensitivity, is_symmetric
            )
        }

    def interpolated(
        self, points: Points, arrays: dict[str, Estimate], is_symmetric: Array
    ) -> Propagation:
        """From the interpolants of the arrays of `at_nodes`."""
        (matrix, error), fault = arrays[MAP], period_faults(self.system, points)
        return Propagation(
            self.system,
            points,
            error,
            fault,
            matrix,
            is_symmetric=is_symmetric,
            interpolated=arrays,
        )


def typical_allowance(allowed: np.ndarray, may_vanish: bool = False) -> float:
    """Nearly the least of these errors. The points that allow less are stepped.

    An operator `may_vanish`, and then allows no error at all.
    """
    finite = allowed[np.isfinite(allowed)]
    if not len(finite):
        return math.nan
    least = _LEAST_SHARE * finite.max() if may_vanish else 0
    return float(max(np.quantile(finite, 0.05, method="lower"), least, 1e-300))
