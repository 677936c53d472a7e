"""⟨⟨A(t) B(t + τ) C(t)⟩⟩ = ⟨⟨tr(B Φ(t + τ, t) [C ρ(t) A])⟩⟩, by the regression theorem."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.batches import even_parts
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import dagger
from gpuflow.dynamics.density.flow import LEVEL_RATIO, Flow
from gpuflow.dynamics.slices import between_cuts
from gpuflow.expr.observables import Observable
from gpuflow.steady.refinement import refined
from gpuflow.steady.state import Settled

_FIRST_STARTS = 7  # evenly spaced in a period, at the least
_GAUSS_NODES, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(4)
_SAME_TIME = 1e-12  # of the period


class Correlator(NamedTuple):
    adjoint_of_first: Observable  # A†
    later: Observable  # B
    last: Observable  # C


class _Starts(NamedTuple):
    """A rule for the mean over t."""

    point: np.ndarray
    time: np.ndarray
    weight: np.ndarray


def correlation(
    state: Settled, operators: Correlator, delays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values (points, delays), and where (points,) they hold to the tolerance."""
    flow, order = state.equation.flow, np.argsort(delays)
    size = math.prod(map(state.size_of, operators)) * np.ones(len(flow))

    def at(level: int) -> np.ndarray:
        found = np.where(state.is_unique, 0j, math.nan)[:, None] + np.zeros(len(delays))
        for starts, own in _rules(flow, delays, order, level):
            usable = np.flatnonzero(state.is_unique[starts.point])
            for part in even_parts(len(usable), state.rows_at_once):
                point, time, weight = (x[usable[part]] for x in starts)
                values = _from(state, operators, point, time, delays[own], level)
                np.add.at(found, (point[:, None], own), weight[:, None] * values)
        return found

    return refined(at, lambda x: state.tolerance * np.maximum(size, abs(x).max(axis=1)))


def _rules(
    flow: Flow, delays: np.ndarray, order: np.ndarray, level: int
) -> Iterator[tuple[_Starts, np.ndarray]]:
    """Each with the numbers of the delays that it serves, in rising order."""
    count, (first, *others), followed = len(flow), flow.segments, flow.lindbladian.followed[0]
    if flow.lindbladian.is_static:
        yield _Starts(np.arange(count), np.zeros(count), np.ones(count)), order
    elif not others and first.segment.is_periodic and followed.bandwidth is not None:
        # The integrand is smooth and periodic, for which even spacing is best. Neighbouring levels
        # have counts with no common factor, so that no harmonic is aliased in both.
        harmonics = flow.host.value(followed.bandwidth) * flow.period / math.tau
        counts = _FIRST_STARTS * np.ceil(np.maximum(harmonics - _SAME_TIME, 1)).astype(int)
        for _ in range(level):
            counts = 2 * counts - 1
        point = np.repeat(np.arange(count), counts)
        number = np.arange(len(point)) - np.searchsorted(point, point)
        yield _Starts(point, number / counts[point] * flow.period[point], 1 / counts[point]), order
    else:
        yield from ((_between_kinks(flow, delays[k], level), order[order == k]) for k in order)


def _between_kinks(flow: Flow, delay: float, level: int) -> _Starts:
    """Gauss's rule between the times at which t or t + τ meets the end of a slice."""
    slices = [x.slices for x in flow.segments if not x.segment.is_kick]
    point = np.concatenate([x.point for x in slices])
    ends = np.concatenate([x.start for x in slices]) / flow.period[point]
    cuts = [(point, ends), (point, (ends - delay / flow.period[point]) % 1)]
    panels = between_cuts(cuts, _SAME_TIME, np)
    pieces = np.ceil(np.ceil(_FIRST_STARTS * panels.width) * LEVEL_RATIO**level).astype(int)
    (point, start, width), _ = panels.subdivided(pieces, CPU)
    times = (start[:, None] + width[:, None] * (_GAUSS_NODES + 1) / 2) * flow.period[point, None]
    weights = width[:, None] * _GAUSS_WEIGHTS / 2
    return _Starts(np.repeat(point, len(_GAUSS_NODES)), times.ravel(), weights.ravel())


def _from(
    state: Settled,
    operators: Correlator,
    point: np.ndarray,
    time: np.ndarray,
    delays: np.ndarray,
    level: int,
) -> np.ndarray:
    """The values (starts, delays) from these times, at rising delays."""
    flow, xp = state.equation.flow.take(point), state.equation.xp
    clock, points = _Clock(flow, level), flow.points
    rho = clock.carried(state.whole()[xp.asarray(point)], time)[:, 0]
    rho = dagger(operators.adjoint_of_first.times(rho, time, points))
    carried, found = operators.last.times(rho, time, points)[:, None], []
    for delay in delays:
        carried = clock.carried(carried, time + delay)
        found.append(operators.later.trace_with(carried[:, 0], clock.in_period, points))
    return flow.backend.to_host(xp.stack(found, axis=1))


class _Clock:
    """The time that each row of a batch has reached."""

    def __init__(self, flow: Flow, level: int) -> None:
        self._flow, self._level = flow, level
        self._periods, self.in_period = np.zeros((2, len(flow)))
        self._whole = cache(lambda: flow.passage(level=level, kept=1.0))

    def carried(self, states: Array, time: np.ndarray) -> Array:
        """From the present times to these later ones."""
        period = self._flow.period
        if self._flow.lindbladian.is_static:
            return self._advanced(states, time)
        periods, rest = np.divmod(time, period)
        while (is_behind := self._periods < periods).any():
            if is_behind.all() and not self.in_period.any():
                states = self._whole().apply(states, False)
            else:
                states = self._advanced(states, np.where(is_behind, period, self.in_period))
            self._periods, self.in_period = self._periods + is_behind, self.in_period * ~is_behind
        return self._advanced(states, rest)

    def _advanced(self, states: Array, end: np.ndarray) -> Array:
        passage, self.in_period = self._flow.passage(self.in_period, end, level=self._level), end
        return passage.apply(states, False)
