"""Following levels along an axis, by the overlaps of their vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.stacks import dagger, squared_modulus
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.ordering import reordered

# From modes (count, n, k) and the numbers of their points, to the same in this batch's bases.
Transport = Callable[[Array, np.ndarray], Array]


class TrackingState(NamedTuple):
    """Where some lines have got to."""

    modes: Array  # (lines, n, k): at each one's last good point, in tracked order
    points: np.ndarray  # (lines,): the numbers of those points, or -1 if there has been none


def track(
    modes: Array,
    points: np.ndarray,
    good: np.ndarray,
    state: TrackingState | None,
    first_reference: Callable[[Array], Array],
    transport: Transport,
    backend: Backend,
) -> tuple[Array, Array, TrackingState]:
    """Match each point's modes φ to those before, χ, so that Σ_k |⟨χ_k|φ_order[k]⟩|² is largest.

    `points` and `good` are (lines, length), the next stretch of some lines. The modes are
    (points, n, k).
    `first_reference` gives, for some of the points, the vectors to match if a line starts there.
    Returns the order (points, k), the squared overlaps (points, k), and the state at the end.
    """
    xp = backend.xp
    (lines, length), size = good.shape, modes.shape[2]
    not_started = np.full(lines, -1)
    state = state or TrackingState(xp.zeros((lines, *modes.shape[1:]), modes.dtype), not_started)
    numbers = np.arange(good.size).reshape(good.shape)
    latest = np.maximum.accumulate(np.where(good, numbers, -1), axis=1)
    previous = np.concatenate([np.full((lines, 1), -1), latest[:, :-1]], axis=1).ravel()

    references = modes[xp.asarray(np.maximum(previous, 0))]
    first = np.flatnonzero(previous < 0)
    references[xp.asarray(first)] = state.modes[xp.asarray(first // length)]
    earlier = points.ravel()[previous]
    earlier[first] = state.points[first // length]
    references = transport(references, np.maximum(earlier, 0))
    if len(fresh := xp.asarray(np.flatnonzero(earlier < 0))):
        references[fresh] = first_reference(fresh)
    overlaps = squared_modulus(dagger(references) @ modes)
    del references
    matches = best_matches(overlaps, backend)

    # A point that is not good is matched like any other, but the chain passes it by.
    links = xp.where(xp.asarray(good.ravel())[:, None], matches, xp.arange(size))
    chain = _running_compositions(links.reshape(lines, length, size), xp)
    identity = xp.broadcast_to(xp.arange(size), (lines, 1, size))
    before = xp.concatenate([identity, chain[:, :-1]], axis=1)
    before = before.reshape(-1, size)
    order = reordered(matches, before, xp)
    overlap = overlaps[xp.arange(good.size)[:, None], before, order]

    moved, ahead = latest[:, -1] >= 0, state.modes.copy()
    last = xp.asarray(latest[moved, -1])
    ahead[xp.asarray(np.flatnonzero(moved))] = reordered(modes[last], order[last], xp)
    return (
        order,
        overlap,
        TrackingState(ahead, np.where(moved, points.ravel()[latest[:, -1]], state.points)),
    )


def _running_compositions(permutations: Array, xp: ArrayModule) -> Array:
    """Along the middle dimension, in a logarithmic number of passes."""
    (lines, length, size), span = permutations.shape, 1
    starts = xp.arange(0, permutations.size, size).reshape(lines, length, 1)
    while span < length:
        permutations[:, span:] = permutations.take(starts[:, span:] + permutations[:, :-span])
        span *= 2
    return permutations
