"""States at times within the period.

The steps that suffice for U(T) may not do here, because errors can cancel over a whole period. So
the states have a control of their own: the steps are doubled until two runs agree.
"""

from collections.abc import Sequence

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import matmul, squared_modulus
from gpuflow.dynamics.splitting.paths import Path
from gpuflow.expr.points import Points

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
        states, passed = _recorded(path, states, kept := xp.flatnonzero(wanted >= 0), points)
        found[row[wanted[kept]], column[wanted[kept]]] = passed
    return found


def _recorded(path: Path, states: Array, kept: Array, points: Points) -> tuple[Array, Array]:
    """The states at the end of a segment, and those (kept, n, k) at the starts of some slices."""
    xp, count, (size, columns) = points.backend.xp, len(path.steps), states.shape[1:]
    passed = xp.empty((len(kept) + 1, size, columns), complex)
    place = xp.full(count, len(kept))  # the last place takes what is not kept
    place[kept] = xp.arange(len(kept))
    propagators = None
    if size == columns and 0 < count <= 2 * len(kept):
        # Whole propagators cost no more than the states, and all slices can run side by side.
        propagators = path.advance(path.slices, path.steps, xp.eye(size, dtype=complex), xp)

    def visit(rows: Array, before: Array) -> Array:
        passed[place[rows]] = before
        if propagators is not None:
            return matmul(propagators[rows], before, xp)
        return path.advance(path.slices.take(rows), path.steps[rows], before, xp)

    states, (owner, time, _) = path.follow(states, points, visit), path.slices.take(kept)
    if not len(kept):
        return states, passed[:0]
    phase = xp.exp(-1j * path.offset[owner] * (time - points.value(path.segment.start)[owner]))
    return states, path.in_users_basis(passed[:-1], owner, xp) * phase[:, None, None]
