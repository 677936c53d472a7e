"""A root in one number that Newton's method has missed, by a walk to both bounds."""

from collections.abc import Callable

import numpy as np

from gpuflow.outputs import Arrays
from gpuflow.studies.search.descent import Descent, Searches, Verdict

_STRIDES = 32  # across the bounds
_FINAL = Verdict.FOUND, Verdict.NOT_STARTED, Verdict.FLAT


def scan(
    descent: Descent, searches: Searches, guide: Arrays, report: Callable[[Searches], None]
) -> None:
    """Descend from each change of sign, nearest to the start first. `guide` is the start's."""
    landscape, verdict = descent.landscape, searches.verdict
    rows = np.tile(np.flatnonzero(~np.isin(verdict, _FINAL)), 2)
    if not len(rows):
        return
    numbers, stride = searches.number[rows], np.repeat([[1], [-1]], len(rows) // 2, 0) / _STRIDES
    start = landscape.start[numbers]
    last = landscape.sample(numbers, start, {name: x[rows] for name, x in guide.items()})
    places = start.copy()
    for _ in range(_STRIDES):
        ahead = (places + stride).clip(0, 1)
        walkers = np.flatnonzero((verdict[rows] != Verdict.FOUND) & (ahead != places)[:, 0])
        if not len(walkers):
            return
        places, before = ahead, last[walkers]
        new = landscape.sample(numbers[walkers], places[walkers], before.guide)
        last[walkers[new.is_good]] = new[new.is_good]
        if not (has_crossed := new.is_good & (new.values * before.values <= 0)[:, 0]).any():
            continue
        before, new, walkers = before[has_crossed], new[has_crossed], walkers[has_crossed]
        share = np.nan_to_num(before.values / (before.values - new.values))
        secant = before.place + share * (new.place - before.place)
        again = descent.begin(numbers[walkers], secant, before.guide)
        again.radius[:] = 0.5 / _STRIDES
        descent.run(again, lambda _: report(searches))
        is_found = again.verdict == Verdict.FOUND
        searches[rows[walkers[is_found]]] = again[is_found]
