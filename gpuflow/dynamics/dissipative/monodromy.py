"""The one-period map of any linear system, refined at each point until it meets the tolerance."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import EPSILON, Array, ArrayModule
from gpuflow.backends.exponential import Scaled, norms
from gpuflow.backends.stacks import sum_of
from gpuflow.dynamics.dissipative.balancing import in_units
from gpuflow.dynamics.dissipative.integrator import SegmentIntegrator
from gpuflow.dynamics.dissipative.steps import ORDER

_FINER, _MOST_AT_ONCE, _MOST_REFINEMENT = 1.5, 8, 512
_MOST_STEPS = 2**22  # for one point
# Even at third order, to which stiffness can reduce a method, the finer run is this much better.
_FINER_ERROR = 1 / 2
# An exponential is squared up from a third of a radian, and each part's roundings add up alike.
_ROUNDINGS_A_RADIAN = 12

# From two runs' maps, their points and their relative difference, to the difference of whatever
# else must converge.
MoreDifference = Callable[[Scaled, Scaled, Array, Array], Array]


class Monodromy(NamedTuple):
    maps: Scaled
    error: Array  # relative; infinite where the point was not attempted
    rounding: Array  # the part of it that is due to rounding, as the system amplifies that
    of_maps: Array  # the error of the maps alone, without whatever else had to converge
    walk: Array  # what rounding is likely to do to one state, where `rounding` is the most
    coarser: Scaled | None  # the run with which the maps were compared

    @classmethod
    def given(cls, matrix: Array, error: Array) -> "Monodromy":
        """Maps that were not stepped, with their relative error."""
        zeros = np.zeros_like(error)
        return cls(Scaled(matrix, zeros), error, zeros, error, zeros, None)


def monodromy(
    integrators: Sequence[SegmentIntegrator],
    start: Scaled,
    size: int,
    usable: Array,
    tolerance: Array | float,
    more: MoreDifference | None,
    xp: ArrayModule,
    to_rounding: bool = False,
) -> Monodromy:
    """Solve M' = A(t) M over the period, from the maps `start` (points, m, m).

    Two runs over the whole period are compared, so growth and damping of errors both count. Both
    can lose the same mode to rounding before it grows again. The shadow shows that.

    With `to_rounding`, the error is that of the steps alone. They are then refined below
    the bound on rounding, which is seldom reached, for as long as the runs still draw closer.
    """
    first_steps = sum_of(integrator.first_steps for integrator in integrators)
    radians = sum_of(integrator.radians for integrator in integrators)
    count, todo = len(usable), xp.flatnonzero(usable)
    refinement, error = xp.ones(count), xp.full(count, math.inf)
    rounding, walk = xp.zeros((2, count))
    map_error, tolerances = error.copy(), tolerance * xp.ones(count)

    def maps_at(rows: Array, run: int) -> tuple[Scaled, Scaled | None]:
        maps = start[rows]
        shadow = start[rows] if run and any(x.can_amplify for x in integrators) else None
        for integrator in integrators:
            integrator.follow(maps, shadow, rows, refinement[rows], run)
        return maps, shadow

    best = Scaled(start.matrix * math.nan, start.log.copy())
    coarser = Scaled(best.matrix.copy(), best.log.copy())
    best[todo], _ = maps_at(todo, run := 0)
    growth, earlier = xp.full(len(todo), _FINER), error[todo]
    while len(todo):
        refinement[todo] *= growth
        coarse, (fine, shadow) = best[todo], maps_at(todo, run := run + 1)
        best[todo], coarser[todo] = fine, coarse
        difference = of_maps = _relative_difference(coarse, fine, size, xp)
        if more is not None:
            difference = xp.maximum(of_maps, more(coarse, fine, todo, of_maps))
        steps = (first_steps * refinement)[todo]
        noise = EPSILON * (4 * (radians[todo] + abs(fine.log) + size**0.5) + steps)
        if shadow is not None:
            noise += _relative_difference(shadow, fine, size, xp)
        estimate = _FINER_ERROR * difference + (0 if to_rounding else noise)
        error[todo] = xp.where(xp.isnan(estimate), math.inf, estimate)
        rounding[todo], map_error[todo] = noise, _FINER_ERROR * of_maps + noise
        walk[todo] = EPSILON * (_ROUNDINGS_A_RADIAN * (1 + radians[todo]) + 2 * xp.sqrt(steps))
        target = xp.maximum(tolerances[todo], 2 * (EPSILON if to_rounding else noise))
        # The difference is the coarser run's error. Aim for the run that only just has enough.
        wanted = xp.fmin((difference / target) ** (1 / ORDER) / growth, _MOST_AT_ONCE)
        has_room = (refinement[todo] < _MOST_REFINEMENT) & (steps < _MOST_STEPS / _FINER)
        # Once whole maps agree to rounding, more steps only add to it.
        is_noise = _relative_difference(coarse, fine, None, xp) <= noise
        if to_rounding:
            is_noise &= difference > earlier / 2
        has_room &= ~is_noise & xp.isfinite(noise)
        going = xp.flatnonzero(~(error[todo] <= target) & has_room)
        growth = xp.maximum(xp.minimum(wanted, _MOST_STEPS / steps), _FINER)[going]
        todo, earlier = todo[going], difference[going]
    return Monodromy(best, error, rounding, map_error, walk, coarser)


def _relative_difference(coarse: Scaled, fine: Scaled, size: int | None, xp: ArrayModule) -> Array:
    a, b = (maps.matrix[:, :size, :size] for maps in (coarse, fine))
    return norms(a * xp.exp(coarse.log - fine.log)[:, None, None] - b) / norms(b)


def difference_with_rows(xp: ArrayModule) -> MoreDifference:
    """Compare the rows below the maps as well."""
    return lambda coarse, fine, rows, of_maps: _relative_difference(coarse, fine, None, xp)


def difference_in_users_units(units: Array, xp: ArrayModule) -> MoreDifference:
    """Compare maps that were balanced with these units as they will be reported, without them."""

    def difference(coarse: Scaled, fine: Scaled, rows: Array, of_maps: Array) -> Array:
        a, b = (in_units(maps.matrix, 1 / units[rows]) for maps in (coarse, fine))
        largest = abs(b).max(axis=(1, 2))[:, None, None]
        pair = Scaled(a / largest, coarse.log), Scaled(b / largest, fine.log)
        return _relative_difference(*pair, None, xp)

    return difference
