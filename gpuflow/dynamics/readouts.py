"""What is read off the evolution inside a period, in a form that is smooth in the parameters.

Modes are not smooth, so interpolation takes whole operators, such as the mean of U†(t) O U(t), and
a mode's value follows from those.
"""

from collections.abc import Iterable, Mapping

from gpuflow.backends.base import Array
from gpuflow.dynamics.means import operator_sizes
from gpuflow.dynamics.propagation import BySegment, Propagation
from gpuflow.dynamics.splitting.averages import MovingOperator, Quantity
from gpuflow.dynamics.system import System
from gpuflow.expr.observables import Observable
from gpuflow.expr.points import Points


class Readout:
    """By itself it only asks for the paths through the period, so that every point is stepped."""

    matrices: int | None = None  # how many n x n arrays it adds to a node; None if it is not smooth
    is_mean = False  # its operators are averaged over the period

    def __init__(self, system: System, operators: BySegment | None = None) -> None:
        """An operator's array has its name, and is accurate relative to its size."""
        self.system, self.operators = system, operators or [{} for _ in system.segments]

    def sizes(self, points: Points) -> dict[str, Array]:
        return operator_sizes(self.system, self.operators, points)

    def integrands(self, points: Points, segment: int) -> dict[str, Quantity]:
        """Functions of U(t) to average. One pass through the period serves all readouts."""
        named = self.operators[segment] if self.is_mean else {}
        return {name: MovingOperator(x, points) for name, x in named.items()}

    def samples(
        self, propagation: Propagation, states: Array, tolerance: float
    ) -> tuple[dict[str, Array], Array | bool]:
        """Other arrays, from states that start as 1, and where (points,) they have converged."""
        return {}, True


class MeanOperators(Readout):
    """(1/T) ∫ U†(t) O(t) U(t) dt. An operator in a kick counts as a delta function."""

    is_mean = True

    def __init__(self, system: System, operators: BySegment) -> None:
        super().__init__(system, operators)
        self.matrices = len(set().union(*operators))


def outside_kicks(system: System, operators: Mapping[str, Observable]) -> BySegment:
    return [{} if segment.is_kick else operators for segment in system.segments]


def averaged(system: System, readouts: Iterable[Readout]) -> list[dict[str, Observable]]:
    """All the operators whose means are asked for, in each segment."""
    found: list[dict[str, Observable]] = [{} for _ in system.segments]
    for readout in (x for x in readouts if x.is_mean):
        for named, own in zip(found, readout.operators, strict=True):
            named |= own
    return found


def averaged_in_any_segment(system: System, readouts: Iterable[Readout]) -> dict[str, Observable]:
    return {name: x for named in averaged(system, readouts) for name, x in named.items()}
