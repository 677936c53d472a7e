"""Keeping the levels of a point in the order that they had at a nearby one.

A solution's guide holds its modes and levels, with those that the workflow keeps first. A batch
that brings a guide gets its levels in that order, and learns how clear the match was.
"""

from typing import NamedTuple

import numpy as np

from gpuflow.outputs import Arrays, Output

QUASIENERGY, EIGENVALUE = "quasienergy", "eigenvalue"  # as continued from the guide before
MODES, ZONE, RESOLUTION, FREE_PREFIX = "<modes>", "<zone>", "<resolution>", "<free> "
# Each of these is (points, kept levels). They are weights of the earlier modes in a level's own.
KEPT_WEIGHT = "<kept>"  # of its own, and of any that was degenerate with that
PASSED_WEIGHT = "<passed>"  # of those that it has passed, scaled up for a near one
PASSED_KEPT_WEIGHT = "<passed and kept>"  # of those among the kept levels that it has passed
REPULSION = "<repulsion>"  # how far the levels that it has passed or left may have moved it


class Levels(NamedTuple):
    name: str
    values: np.ndarray  # (points, levels)
    resolution: np.ndarray  # (points,): closer levels cannot be told apart
    zone: np.ndarray  # (points,): the values are defined modulo this, unless it is 0


def described(levels: Levels, kept: int, earlier: Arrays, weights: np.ndarray | None) -> Arrays:
    """The part of a guide that follows from the levels.

    `weights` (points, earlier levels, kept levels) are the squared overlaps of the modes.
    """
    name, values, resolution, zone = levels
    found = {name: values, RESOLUTION: resolution, ZONE: zone}
    if weights is None:
        zeros = (PASSED_WEIGHT, PASSED_KEPT_WEIGHT, REPULSION)
        found |= {key: np.zeros((len(values), kept)) for key in zeros}
        return found | {KEPT_WEIGHT: np.ones((len(values), kept))}
    old = earlier[name]
    if name == QUASIENERGY:
        turns = old / earlier[ZONE][:, None] - values / zone[:, None]
        values = found[name] = values + zone[:, None] * np.rint(turns)
    gap = old[:, :, None] - old[:, None, :kept]
    change = values[:, :, None] - values[:, None, :kept] - gap
    if name == QUASIENERGY:
        old_zone, windings = (
            earlier[ZONE][:, None, None],
            np.rint(gap / earlier[ZONE][:, None, None]),
        )
        gap, change = (
            gap - windings * old_zone,
            change - windings * (zone[:, None, None] - old_zone),
        )
    blur = 4 * np.maximum(resolution, earlier[RESOLUTION])[:, None, None]
    was_degenerate, has_moved = abs(gap) <= blur, abs(change) > 4 * blur
    passed = weights * (~was_degenerate & has_moved & ((gap * np.conj(gap + change)).real < 0))
    # A pole that is so much nearer than the step bends a level so much more sharply.
    sharpness = np.where(was_degenerate, has_moved, passed * abs(change / gap))
    return found | {
        KEPT_WEIGHT: (weights * was_degenerate).sum(axis=1),
        PASSED_WEIGHT: (sharpness * abs(change / gap)).sum(axis=1, where=~was_degenerate),
        PASSED_KEPT_WEIGHT: passed[:, :kept].sum(axis=1),
        REPULSION: (sharpness * abs(change)).sum(axis=1),
    }


def crossing_errors(output: Output, size: np.ndarray, guide: Arrays) -> np.ndarray:
    """For a result of this size (points, 1), what a crossing may hide, as (points, entries).

    A level that passes another may have jumped an avoided crossing. That moves its value in the
    second order of the mixing of their modes, and any other result in the first.
    """
    is_spectrum = output.name in (QUASIENERGY, EIGENVALUE)
    each = guide[REPULSION] if is_spectrum else size * np.sqrt(guide[PASSED_WEIGHT])
    total = np.zeros((len(size), *output.shape))
    for dim in output.level_dims:
        total += each.reshape(-1, *(n if x == dim else 1 for x, n in output.sizes.items()))
    return total.reshape(len(size), -1)
