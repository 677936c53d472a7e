"""The slopes of a reading along every entry of a long list, from a workload's adjoint."""

from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Adjoint, Batch
from gpuflow.expr.free import Free
from gpuflow.solution import Solution
from gpuflow.studies.readings import Reading

ADJOINT_EVALUATIONS = 3  # what a pass back costs, in evaluations of the point
_STEP = 1e-5  # of the scale; only expressions are differenced with it, so rounding is all the noise
_ACCURACY_OF_DIFFERENCES = 1e-9
_FEWEST_ENTRIES = 7
_ENTRIES_AT_ONCE = 2**22


class Gradient(NamedTuple):
    slopes: np.ndarray  # (points, the reading's entries, the list's entries)
    error: np.ndarray
    largest: np.ndarray | float = 0.0  # of the values nearby, where those were computed


def is_worth_an_adjoint(adjoint: Adjoint | None, reading: Reading, name: str, count: int) -> bool:
    """Among so many varied numbers. Each entry of a result takes a pass back of its own."""
    is_long = count >= max(_FEWEST_ENTRIES, len(reading.entries))
    return bool(adjoint and is_long and reading.entries and adjoint.serves(reading.entries, name))


def gradients(
    adjoint: Adjoint,
    reading: Reading,
    batch: Batch,
    solution: Solution,
    scales: dict[Free, np.ndarray],
    accuracy: float,
    backend: Backend,
) -> list[Gradient]:
    """One for each free name, at the solved points. `scales` (points,) are those of the names."""
    batch = batch._replace(inputs={}, guide=None, free=batch.free or {})
    sensitivity = adjoint.sensitivity(batch, reading.entries, accuracy, backend)
    arrays, count = reading.arrays(solution), len(batch.points)

    def along(node: Free, entries: np.ndarray, step: np.ndarray) -> Gradient:
        """The rows are (side, entry, point)."""
        rows = np.tile(np.arange(count), 2 * len(entries))
        values = np.tile(batch.value(node, reading.grid), (2, len(entries), 1, 1))
        values[:, np.arange(len(entries)), :, entries] += np.stack([step, -step])
        moved = batch.take(rows).with_free({node.name: values.reshape(len(rows), -1)})
        ahead, behind = adjoint.coefficients(moved).reshape(2, len(entries), count, -1)
        change = (ahead - behind).transpose(1, 2, 0) / 2

        def slopes(weights: np.ndarray) -> np.ndarray:
            results = {name: x[rows] for name, x in arrays.items()}
            for (name, index, part), x in zip(
                reading.entries, (weights @ change).transpose(1, 2, 0), strict=True
            ):
                getattr(results[name], part)[:, index] += np.stack([x, -x]).ravel()
            ends = reading.values(moved, results).reshape(2, len(entries), count, -1)
            return np.asarray((ends[0] - ends[1]).transpose(1, 2, 0) / (2 * step[:, None, None]))

        found = slopes(sensitivity.weights)
        return Gradient(found, abs(found - slopes(sensitivity.weights + sensitivity.error)))

    def whole(node: Free, scale: np.ndarray) -> Gradient:
        each = 2 * count * max(node.size, sensitivity.weights.shape[2])
        parts = np.array_split(np.arange(node.size), -(-node.size * each // _ENTRIES_AT_ONCE))
        found = zip(*(along(node, x, _STEP * scale)[:2] for x in parts if len(x)), strict=True)
        slopes, error = (np.concatenate(x, axis=2) for x in found)
        size = abs(slopes) + abs(reading.values(batch, arrays) / scale[:, None])[:, :, None]
        # One entry's error may vanish by chance, so all get the largest.
        error = (error + _ACCURACY_OF_DIFFERENCES * size).max(axis=2, keepdims=True)
        return Gradient(slopes, error + np.zeros(slopes.shape))

    return [whole(node, scale) for node, scale in scales.items()]
