"""Following levels along an axis, by the overlaps of their vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.stacks import dagger, squared_modulus
from gpuflow.linalg.assignment import best_matches
from gpuflow.linalg.ordering import reordered


class TrackingState(NamedTuple):
    """Where some lines have got to."""

    modes: Array  # (lines, n, k): at each one's last good point, in tracked order
    started: np.ndarray  # (lines,): whether there has been a good point


def track(
    modes: Array,
    good: np.ndarray,
    state: TrackingState | None,
    first_reference: Callable[[Array], Array],
    backend: Backend,
) -> tuple[Array, Array, TrackingState]:
    """Match each point's modes φ to those before, χ, so that Σ_k |⟨χ_k|φ_order[k]⟩|² is largest.

    `good` is (lines, length), the next stretch of some lines, and the modes are (points, n, k).
    `first_reference` gives, for some of the points, the vectors to match if a line starts there.
    Returns the order (points, k), the squared overlaps (points, k), and the state at the end.
    """
    xp = backend.xp
    (lines, length), size = good.shape, modes.shape[2]
    not_started = np.zeros(lines, bool)
    state = state or TrackingState(xp.zeros((lines, *modes.shape[1:]), modes.dtype), not_started)
    numbers = np.arange(good.size).reshape(good.shape)
    latest = np.maximum.accumulate(np.where(good, numbers, -1), axis=1)
    previous = np.concatenate([np.full((lines, 1), -1), latest[:, :-1]], axis=1).ravel()

    references = modes[xp.asarray(np.maximum(previous, 0))]
    first = np.flatnonzero(previous < 0)
    references[xp.asarray(first)] = state.modes[xp.asarray(first // length)]
    if len(fresh := xp.asarray(first[~state.started[first // length]])):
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
    return order, overlap, TrackingState(ahead, state.started | moved)


def _running_compositions(permutations: Array, xp: ArrayModule) -> Array:
    """Along the middle dimension, in a logarithmic number of passes."""
    (lines, length, size), span = permutations.shape, 1
    starts = xp.arange(0, permutations.size, size).reshape(lines, length, 1)
    while span < length:
        permutations[:, span:] = permutations.take(starts[:, span:] + permutations[:, :-span])
        span *= 2
    return permutations
