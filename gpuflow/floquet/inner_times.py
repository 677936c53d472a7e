"""States at times within the period.

The steps that suffice for U(T) may not do here, because errors can cancel over a whole period. So
the states have a control of their own: the steps are doubled until two runs agree.
"""

from collections.abc import Sequence

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import squared_modulus
from gpuflow.expr.points import Points
from gpuflow.floquet.paths import Path

_MOST_DOUBLINGS = 7


def states_at(
    paths: Sequence[Path],
    states: Array,
    rows: Array,
    times: Array,
    is_wanted: Array,
    tolerance: float,
    points: Points,
) -> tuple[Array, Array]:
    """U(t) x (rows, times, n, k) for states x (points, n, k), and where that is converged.

    `rows` are some of the points, and `times` is (rows, times). At the time of a kick, the state
    is that just before it. Only the rows where `is_wanted` is set are refined.
    """
    xp = points.backend.xp
    paths = [path.joined(path.mirrored, xp) for path in paths]
    found = _followed(paths, states, rows, times, 1, tolerance, points)
    is_open = is_wanted & any(len(path.segment.drives) for path in paths)
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        if not len(some := xp.flatnonzero(is_open)):
            break
        finer = _followed(paths, states, rows[some], times[some], 2**doublings, tolerance, points)
        change = squared_modulus(finer - found[some]).sum(axis=2).max(axis=(1, 2)) ** 0.5
        found[some], is_open[some] = finer, ~(change <= tolerance / 2)
    return found, ~is_open


def _followed(
    paths: Sequence[Path],
    states: Array,
    rows: Array,
    times: Array,
    refinement: int,
    tolerance: float,
    points: Points,
) -> Array:
    xp = points.backend.xp
    found = xp.empty((*times.shape, *states.shape[1:]), complex)
    found[:] = states[rows, None]
    slack = 1e-12 * times.max(axis=1, keepdims=True)
    is_row = xp.zeros(len(points), bool)
    is_row[rows] = True
    for path in paths:
        start = points.value(path.segment.start)[rows, None]
        end = start + points.value(path.segment.duration)[rows, None]
        inside = (times > start + slack) & (times <= end + slack) & (not path.segment.is_kick)
        row, column = xp.nonzero(inside)
        path, wanted = path.only(is_row, xp).cut_at(rows[row], times[row, column], xp)
        path = path.with_steps(refinement * path.steps, tolerance, xp)
        places = row * times.shape[1] + column
        states = _record(path, states, points, found.reshape(-1, *states.shape[1:]), wanted, places)
    return found


def _record(
    path: Path, states: Array, points: Points, found: Array, wanted: Array, places: Array
) -> Array:
    """Go through a segment. A slice with `wanted` = j starts with the state for places[j]."""
    xp, start = points.backend.xp, points.value(path.segment.start)

    def visit(rows: Array, before: Array) -> Array:
        slices, kept = path.slices.take(rows), xp.flatnonzero(wanted[rows] >= 0)
        if len(kept):
            owner = slices.point[kept]
            phase = xp.exp(-1j * path.offset[owner] * (slices.start[kept] - start[owner]))
            seen = path.in_users_basis(before[kept], owner, xp) * phase[:, None, None]
            found[places[wanted[rows[kept]]]] = seen
        return path.advance(slices, path.steps[rows], before, xp)

    return path.follow(states, points, visit)
