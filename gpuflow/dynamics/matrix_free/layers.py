"""The map of a stretch of time, such as a period, as a sequence of actions on states."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.dynamics.matrix_free.gates import Circuit, Gate, Generators
from gpuflow.dynamics.matrix_free.series import ChebyshevSeries, TaylorSeries
from gpuflow.dynamics.matrix_free.terms import Combination, Terms
from gpuflow.dynamics.slices import cut
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.points import Points

# A segment's number, and the start and duration (points,) of a part of it.
TimeSpan = tuple[int, np.ndarray, np.ndarray]
_GATE_ROUNDING = 3 * EPSILON
_WORK_OF_A_CIRCUIT = 2  # in products with H


class Phases(NamedTuple):
    diagonal: Array  # (points or 1, n)


class Gates(NamedTuple):
    gates: list[Gate]
    sites: int
    levels: int


Layer = Phases | Gates | ChebyshevSeries | TaylorSeries


class LayeredPropagator:
    """Layers in time order, with each run of gates fused with the diagonals on both its sides."""

    def __init__(self, layers: Sequence[Layer], error: np.ndarray, backend: Backend) -> None:
        self.error, self.work = error, 0  # a bound (points,) on the map's; products with H
        self._actions: list[Callable[[Array, Array | None, Progress], Array]] = []
        layers = _joined(layers)
        while layers:
            before = None
            if len(layers) > 1 and isinstance(layers[0], Phases) and isinstance(layers[1], Gates):
                before, layers = layers[0].diagonal, layers[1:]
            layer, *layers = layers
            if isinstance(layer, Gates):
                after = None
                if layers and isinstance(layers[0], Phases):
                    after, layers = layers[0].diagonal, layers[1:]
                self._actions.append(partial(_circuit, Circuit(*layer, backend), before, after))
            else:
                self._actions.append(partial(_other, layer))
            self.work += _WORK_OF_A_CIRCUIT if isinstance(layer, Gates | Phases) else layer.work

    def apply(self, states: Array, progress: Progress, added: Array | None = None) -> Array:
        """U x + added, for contiguous states (points, columns, n), which stay as they are."""
        if not self._actions:
            return states if added is None else states + added
        for action in self._actions[:-1]:
            states = action(states, None, progress)
        return self._actions[-1](states, added, progress)


def _joined(layers: Sequence[Layer]) -> list[Layer]:
    joined: list[Layer] = []
    for layer in layers:
        last = joined[-1] if joined else None
        if isinstance(layer, Phases) and isinstance(last, Phases):
            joined[-1] = Phases(last.diagonal * layer.diagonal)
        elif isinstance(layer, Gates) and isinstance(last, Gates) and layer[1:] == last[1:]:
            joined[-1] = last._replace(gates=last.gates + layer.gates)
        else:
            joined.append(layer)
    return joined


def _circuit(
    circuit: Circuit,
    before: Array | None,
    after: Array | None,
    states: Array,
    added: Array | None,
    progress: Progress,
) -> Array:
    progress.advance(_WORK_OF_A_CIRCUIT)
    return circuit.apply(states, before, after, added)


def _other(
    layer: Phases | ChebyshevSeries | TaylorSeries,
    states: Array,
    added: Array | None,
    progress: Progress,
) -> Array:
    if isinstance(layer, Phases):
        progress.advance(_WORK_OF_A_CIRCUIT)
        states = layer.diagonal[:, None] * states
    else:
        states = layer.apply(states, progress)
    return states if added is None else states + added


class SystemTerms:
    """A system's terms, and how each segment is crossed. Built once on each worker."""

    def __init__(self, system: System, backend: Backend) -> None:
        self.system, self.backend = system, backend
        self.of_segments = [Terms.by_drive(x.hamiltonian, backend) for x in system.segments]
        self.generators = [Generators.of(x[0]) if len(x) == 1 else None for x in self.of_segments]
        self.methods: set[str] = set()

    @property
    def is_driven(self) -> bool:
        """If so, each point has its own steps, and must be taken alone."""
        return any(len(x.drives) for x in self.system.segments)


class MatrixFreeHamiltonian:
    """H(t) at some points, which are on the host and have no faults."""

    def __init__(self, terms: SystemTerms, points: Points) -> None:
        self.terms, self.points, self.backend = terms, points, terms.backend
        self.segments: Sequence[Segment] = terms.system.segments
        self.parts = [[Combination(x, points) for x in own] for own in terms.of_segments]

    @cached_property
    def period(self) -> list[TimeSpan]:
        value = self.points.value
        return [(k, value(x.start), value(x.duration)) for k, x in enumerate(self.segments)]

    def propagator(
        self, spans: Sequence[TimeSpan], tolerance: float, sign: int = 1, turn: complex = 1
    ) -> LayeredPropagator:
        """The map across these spans, or with `sign` -1 its inverse, times a phase."""
        spans = [span for span in spans if span[2].any()]
        found = [self._layer(span, tolerance / len(spans), sign) for span in spans[::sign]]
        layers = [layer for layer, _ in found if layer is not None]
        if turn != 1:
            layers = _turned(layers, turn, self.backend)
        return LayeredPropagator(
            layers, sum((error for _, error in found), np.zeros(len(self.points))), self.backend
        )

    def _layer(
        self, span: TimeSpan, tolerance: float, sign: int
    ) -> tuple[Layer | None, np.ndarray]:
        (number, start, duration), methods = span, self.terms.methods
        *driven, static = parts = self.parts[number]
        series: ChebyshevSeries | TaylorSeries
        if driven:
            methods.add("Taylor steps on states")
            drives = self.segments[number].drives
            inputs = drives.inputs(self.points)
            (_, *slices), _ = cut(drives, inputs, start, duration, CPU)
            series = TaylorSeries(parts, drives, inputs, (slices[0], slices[1]), tolerance, sign)
        elif (generators := self.terms.generators[number]) is not None:
            methods.add(
                "exact gates"
                + (
                    " in a fused CUDA kernel"
                    if Circuit.is_fused(*generators[:2], self.backend)
                    else ""
                )
            )
            gates, radians = generators.gates(static.amplitudes, sign * duration)
            return Gates(gates, *generators[:2]), _GATE_ROUNDING * (len(gates) + radians)
        elif static.terms.local or static.terms.others:
            methods.add("Chebyshev series on states")
            series = ChebyshevSeries(static, duration, tolerance, sign)
        elif static.diagonal is None:
            return None, 0 * duration
        else:
            times = duration[:1] if (duration == duration[0]).all() else duration
            phases = self.backend.xp.exp(
                static.diagonal.real * self.backend.xp.asarray(-1j * sign * times[:, None])
            )
            return Phases(phases), 2 * EPSILON * (1 + static.norm * duration)
        return series, series.error


def _turned(layers: list[Layer], turn: complex, backend: Backend) -> list[Layer]:
    """The phase goes into a gate if there is one, where it costs nothing."""
    for k, layer in enumerate(layers):
        if isinstance(layer, Gates):
            (sites, matrix), *rest = layer.gates
            return [
                *layers[:k],
                layer._replace(gates=[Gate(sites, turn * matrix), *rest]),
                *layers[k + 1 :],
            ]
    return [*layers, Phases(backend.xp.full((1, 1), turn))]
