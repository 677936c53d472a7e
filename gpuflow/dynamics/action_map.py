"""Period maps that are too large to form, and are only ever applied to states."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.period_map import PeriodMap
from gpuflow.dynamics.propagation import Propagation
from gpuflow.dynamics.survey import Fault, SystemSurveyor
from gpuflow.dynamics.system import System
from gpuflow.expr.points import Points

P = TypeVar("P", bound=Propagation)


class ActionMap(PeriodMap, Generic[P]):
    """Steps are chosen once it is known what is to be done with it.

    A point with a fault cannot be stepped, so such points get a batch of their own.
    """

    def __init__(
        self, system: System, tolerance: float, backend: Backend, periods: int = 1
    ) -> None:
        super().__init__(system, tolerance, backend)
        # What a survey lets pass as Hermitian must not matter after all the periods.
        self._surveyor = SystemSurveyor(system, tolerance / max(periods, 1))

    @abstractmethod
    def _action(self, points: Points, fault: np.ndarray) -> P: ...

    @abstractmethod
    def _stepped_together(self, rows: np.ndarray) -> Iterable[np.ndarray]:
        """The batches that these rows make."""

    def at(self, points: Points, tolerance: Array | float | None = None) -> P:
        return self._action(points, self._surveyor.faults(points.to(CPU)))

    def batches(self, points: Points) -> Iterator[tuple[np.ndarray, P]]:
        fault = self._surveyor.faults(points.to(CPU))
        good, faulty = np.flatnonzero(fault == Fault.NONE), np.flatnonzero(fault != Fault.NONE)
        for rows in filter(len, [*self._stepped_together(good), faulty]):
            yield rows, self._action(points.take(self.backend.xp.asarray(rows)), fault[rows])
