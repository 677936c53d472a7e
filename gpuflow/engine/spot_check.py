"""Computing a few finished points again, to see a change that a run's identity has missed."""

import math

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.reuse import Reuser, Source
from gpuflow.engine.store.reader import Stored
from gpuflow.engine.workload import Workload
from gpuflow.solution import Origin, Solution, Status

_SECONDS = 2.0  # that the check should take
_MOST_POINTS, _MOST_CHUNKS = 256, 8
_LEAST_POINTS, _LONG_SECONDS = 3, 60.0  # fewer are checked only if they would take so long
_REPEATS = 8  # of a check that has failed, to see whether the function is random
# Relative to a result's largest value. It leaves room for another machine's order of operations.
_ROUNDINGS = {np.dtype("float64"): 1e-10, np.dtype("float32"): 1e-5, np.dtype("float16"): 1e-2}


def difference(workload: Workload, source: Source, backend: Backend) -> str:
    """How the source's good points differ from what the workload gives now. Empty if they agree.

    A result that differs between two fresh calls is random, and cannot be compared.
    """
    solver, seconds = workload.solver(backend), workload.cost.core_seconds
    wanted = max(
        1, min(_LEAST_POINTS, _LONG_SECONDS / seconds), min(_MOST_POINTS, _SECONDS / seconds)
    )
    points = _candidates(workload, source)
    if not len(points):
        return ""
    stored = Reuser(source, workload, solver).copied(points)
    room = backend.batch_bytes() // workload.cost.working_bytes
    rows = np.flatnonzero(stored.origin == Origin.REUSED)[: max(1, int(min(wanted, room)))]
    if not len(rows):
        return ""
    points, stored = points[rows], stored.map(lambda x: x[rows])

    def computed(parts: int) -> Solution:
        with backend.exclusive(), np.errstate(all="ignore"):
            batches = np.array_split(points, min(parts, len(points)))
            found = [solver.compute(workload.batch(x)) for x in batches]
        return Solution.joined(found)

    fresh = computed(1)
    changed = {x.name for x in workload.outputs if _differing(stored, fresh, x.name).any()}
    # Batches of other sizes also show a result that is nothing but rounding.
    for parts in range(2, 2 + (_REPEATS if seconds < _SECONDS else 1)):
        if changed:
            again = computed(parts)
            changed = {name for name in changed if not _differing(fresh, again, name).any()}
    if not changed:
        return ""
    name = min(changed)
    row, *entry = np.argwhere(_differing(stored, fresh, name))[0]
    was, now = (x.results[name][row, *entry].item() for x in (stored, fresh))
    return f"at {workload.describe(points[row]) or 'its point'}, {name} was {was} and is now {now}"


def _candidates(workload: Workload, source: Source) -> np.ndarray:
    """Points of this run, in random order, from a few of the chunks that the source has of it."""
    old, generator = Stored(source.url), np.random.default_rng(0)
    found: list[np.ndarray] = []
    for number in generator.permutation(sorted(old.results.begun())):
        parts = zip(source.indices, old.layout.region(int(number)), strict=True)
        places = [np.flatnonzero((x.start <= index) & (index < x.stop)) for index, x in parts]
        if count := math.prod(map(len, places)):
            drawn = generator.choice(count, min(count, _MOST_POINTS), replace=False)
            points = np.zeros_like(drawn)
            for along, size in zip(places, workload.sizes.values(), strict=True):
                drawn, within = divmod(drawn, len(along))
                points = points * size + along[within]
            found.append(points)
        if len(found) == _MOST_CHUNKS:
            break
    return generator.permutation(np.concatenate(found)) if found else np.empty(0, int)


def _differing(first: Solution, second: Solution, name: str) -> np.ndarray:
    """For each entry of a result, whether it is good in both and differs beyond rounding."""
    a, b = first.results[name], second.results[name]
    is_good = (first.status == Status.GOOD) & (second.status == Status.GOOD)
    differs = a != b
    if a.dtype.kind in "fc":
        differs = abs(a - b) > _ROUNDINGS[a.real.dtype] * abs(a[is_good]).max(initial=0)
    return np.asarray(differs & is_good.reshape(-1, *[1] * (a.ndim - 1)))
