"""Sets of tiles as runs along the rows of a table, so that a set costs what its outline does.

A line is one row of one table of a stack. The tile in a column of a line has the position
line * (columns + 1) + column. The spare column keeps a run from going on into the next line.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    starts: np.ndarray
    ends: np.ndarray  # past each one's last position

    def find(self, positions: np.ndarray) -> np.ndarray:
        """Each position's run, or -1. The runs must be in order, and apart."""
        found = np.searchsorted(self.starts, positions, side="right") - 1
        return np.where(positions < np.append(self.ends, 0)[found], found, -1)

    def positions(self) -> np.ndarray:
        return spread(self.starts, self.ends - self.starts)

    def chosen(self, which: np.ndarray) -> "Runs":
        return Runs(self.starts[which], self.ends[which])


def spread(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of so many numbers from each of the first, one after another."""
    return np.asarray(
        np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)
    )


def along_lines(lines: np.ndarray, first: np.ndarray, end: np.ndarray, columns: int) -> Runs:
    """Columns outside the table are cut off, and empty runs are left out."""
    lines, first, end = np.broadcast_arrays(lines, first.clip(0, columns), end.clip(0, columns))
    is_run, origins = first < end, lines.astype(np.int64) * (columns + 1)
    return Runs((origins + first)[is_run], (origins + end)[is_run])


def of_table(table: np.ndarray) -> Runs:
    """From a Boolean array (..., rows, columns)."""
    padded = np.zeros((math.prod(table.shape[:-1]), table.shape[-1] + 1), bool)
    padded[:, :-1] = table.reshape(len(padded), -1)
    edges = np.flatnonzero(np.diff(padded.ravel(), prepend=False))
    return Runs(edges[::2], edges[1::2])


def covered(sets: Sequence[Runs], times: int = 1) -> Runs:
    """The positions that lie in at least so many of all these runs, in order."""
    starts, ends = (np.concatenate(x) for x in zip(*sets, strict=True))
    edges, places = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    steps = np.bincount(places, np.repeat([1, -1], len(starts)), len(edges))
    edges = edges[np.diff(steps.cumsum() >= times, prepend=False)]
    return Runs(edges[::2], edges[1::2])


def without(outer: Runs, inner: Runs) -> Runs:
    """The inner runs must lie within the outer ones, and each set be in order."""
    starts = np.sort(np.concatenate([outer.starts, inner.ends]))
    ends = np.sort(np.concatenate([inner.starts, outer.ends]))
    return Runs(starts, ends).chosen(starts < ends)


def broadcast(
    runs: Runs, own: tuple[int, ...], leading: tuple[int, ...], table_positions: int
) -> tuple[Runs, np.ndarray]:
    """The ordered runs of a stack of tables, for a larger stack; and which run each was."""
    tables = np.broadcast_to(np.arange(math.prod(own)).reshape(own), leading).ravel()
    bounds = np.searchsorted(runs.starts, np.arange(math.prod(own) + 1) * table_positions)
    counts = np.diff(bounds)[tables]
    which = spread(bounds[tables], counts)
    shift = np.repeat((np.arange(len(tables)) - tables) * table_positions, counts)
    return Runs(runs.starts[which] + shift, runs.ends[which] + shift), which
