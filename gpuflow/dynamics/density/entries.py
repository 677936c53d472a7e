"""The entries of a Lindblad equation's operators that are not always 0, as one flat list.

The list serves sums of local terms, bands and dense matrices alike. It has far fewer numbers than
ρ unless the operators are dense, so it can be worked out anew for each stage of each step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.expr.drives import Drives
from gpuflow.expr.matrices import Matrix, Varying
from gpuflow.expr.operators import STATIC, Operator, split_time
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, Real
from gpuflow.operators.matrix import nonzero_entries


class _ListedTerm(NamedTuple):
    drive: int
    amplitude: Real
    places: np.ndarray
    values: np.ndarray | Varying


class EntryProducts(NamedTuple):
    """Terms ρ'[target] += v[first] conj(v[second]) ρ[source], by target, for the entries v."""

    targets: np.ndarray
    sources: np.ndarray
    first: np.ndarray
    second: np.ndarray


class Entries:
    """They are sorted by operator, row and column. The drift is first, with all its diagonal."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        size = self.size = operators[0].size
        self.jumps = len(operators) - 1
        found = [
            (*split_time(coefficient), *_listed(matrix, number * size**2))
            for number, operator in enumerate(operators)
            for coefficient, matrix in operator.terms.items()
        ]
        self.drives = Drives(list(dict.fromkeys(x[0] for x in found if x[0] != ONE)))
        numbers = {ONE: STATIC} | {drive: j for j, drive in enumerate(self.drives.functions)}
        diagonal = np.arange(size) * (size + 1)
        keys = np.unique(np.concatenate([diagonal, *(x[2] for x in found)]))
        self._terms = [
            _ListedTerm(numbers[drive], amplitude, np.searchsorted(keys, own), values)
            for drive, amplitude, own, values in found
        ]
        self.operator, self.row, self.column = np.unravel_index(keys, (len(operators), size, size))
        self.diagonal = np.searchsorted(keys, diagonal)
        # Where each row of each operator starts, and where the last one ends.
        self.starts = np.searchsorted(keys, np.arange(len(operators) * size + 1) * size)

    def __len__(self) -> int:
        return len(self.row)

    def of_operator(self, number: int) -> slice:
        return slice(*map(int, self.starts[[number * self.size, (number + 1) * self.size]]))

    def superoperator(self, with_drift: bool) -> EntryProducts:
        """Σ C ⊗ conj(C), and perhaps G ⊗ 1 + 1 ⊗ conj(G). A 1 has the place after the last."""
        size, count = self.size, len(self)
        own = (np.arange(x.start, x.stop) for x in map(self.of_operator, range(1, self.jumps + 1)))
        pairs = [(np.repeat(x, len(x)), np.tile(x, len(x))) for x in own]
        drift, ones = np.divmod(np.arange(with_drift * self.of_operator(0).stop * size), size)
        first, second = np.concatenate(
            [(drift, count + ones), (count + ones, drift), *pairs], axis=1
        )
        row, column = (np.append(x, np.arange(size)) for x in (self.row, self.column))
        targets = row[first] * size + row[second]
        order = np.argsort(targets, kind="stable")
        first, second = first[order], second[order]
        sources = column[first] * size + column[second]
        return EntryProducts(
            targets[order], sources, np.minimum(first, count), np.minimum(second, count)
        )

    @property
    def jump_products(self) -> float:
        """The multiplications that one entry of Σ CρC† takes, on average."""
        return float(np.square(np.diff(self.starts[self.size :: self.size]) / self.size).sum())

    @property
    def products(self) -> float:
        """The same for an entry of ρ'."""
        return 2 * self.of_operator(0).stop / self.size + self.jump_products

    def coefficients(self, points: Points) -> Array:
        """(drives + 1, points, entries): what each drive multiplies, and last the static part."""
        xp = points.backend.xp
        total = xp.zeros((len(self.drives) + 1, len(points), len(self)), complex)
        for drive, amplitude, places, values in self._terms:
            if isinstance(values, Varying):
                own = points.value(values).reshape(len(points), -1)
            else:
                own = xp.asarray(values)
            total[drive][:, xp.asarray(places)] += points.value(amplitude)[:, None] * own
        return total

    def row_sums(self, values: Array, xp: ArrayModule) -> Array:
        """Σ_j |G_ij| (..., n), from values (..., entries)."""
        running = xp.cumsum(abs(values[..., self.of_operator(0)]), axis=-1)
        ends = running[..., xp.asarray(self.starts[1 : self.size + 1] - 1)]
        return xp.concatenate([ends[..., :1], ends[..., 1:] - ends[..., :-1]], axis=-1)

    def drift(self, values: Array, xp: ArrayModule) -> Array:
        """G (..., n, n), from values (..., entries)."""
        own, dense = self.of_operator(0), xp.zeros((*values.shape[:-1], self.size**2), complex)
        dense[..., xp.asarray(self.row[own] * self.size + self.column[own])] = values[..., own]
        return dense.reshape(*values.shape[:-1], self.size, self.size)


def _listed(matrix: Matrix, first: int) -> tuple[np.ndarray, np.ndarray | Varying]:
    """Row-major positions, counted from `first`, and the values there."""
    size = matrix.shape[0]
    if isinstance(matrix, Varying):
        return first + np.arange(size**2), matrix
    rows, columns, values = nonzero_entries(matrix)
    return first + rows * size + columns, values
