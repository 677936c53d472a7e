"""Comparing states at two points whose operators are written in different bases.

`in_eigenbasis` and the circuits give their operators in a basis that follows the point. Its vectors
can change sign or places along an axis, and the entries of a state then jump while the state stays.
"""

from collections import Counter

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import dagger
from gpuflow.expr.points import Points
from gpuflow.expr.subsystems import Subsystem, Subsystems


def moving_along(axis: str, subsystems: Subsystems) -> list[Subsystem]:
    """Those whose basis depends on the axis. A factor with several bases has none to follow."""
    moving = [x for x in subsystems if x.matrix and any(a.name == axis for a in x.matrix.axes)]
    bases = Counter((x.before, x.size) for x in moving)
    return [x for x in moving if bases[x.before, x.size] == 1]


def transported(
    states: Array, subsystems: Subsystems, axis: str, old: Points, new: Points
) -> Array:
    """Columns (points, n, k) in the bases of the old points, as seen in those of the new."""
    xp = new.backend.xp
    for subsystem in moving_along(axis, subsystems):
        assert subsystem.matrix is not None
        before, now = old.value(subsystem.matrix), new.value(subsystem.matrix)
        blocks = states.reshape(len(states), subsystem.before, subsystem.size, -1)
        if subsystem.kind == "circuit":
            blocks = _relative_signs(before, now, xp)[:, None, :, None] * blocks
        else:
            change = dagger(now) @ transported(before, subsystem.inner, axis, old, new)
            blocks = change[:, None] @ blocks
        states = blocks.reshape(states.shape)
    return states


def _relative_signs(before: Array, now: Array, xp: ArrayModule) -> Array:
    """The s (points, n) that bring s_j s_k M_jk nearest to what the real M was before.

    The levels of a circuit do not cross, so each keeps its place. Its sign follows from those of
    the lower levels, with the most weight on the strongest couplings.
    """
    agreement, signs = before * now, xp.ones(now.shape[:2])
    for k in range(1, signs.shape[1]):
        signs[:, k] = xp.where((signs[:, :k] * agreement[:, :k, k]).sum(axis=1) < 0, -1.0, 1.0)
    return signs
