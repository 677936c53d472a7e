"""Where the matrices of a sweep leave their symmetry sector."""

from collections.abc import Mapping

from gpuflow.backends.base import Array
from gpuflow.errors import WorkflowError
from gpuflow.expr.grid import Grid
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.sectors import guard
from gpuflow.expr.sketches import Sketches, is_hermitian
from gpuflow.linalg.dense.structure import DEPARTURES
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.operators.sector_basis import SectorBasis

_ALLOWED = DEPARTURES["float64"]


class Sector:
    def __init__(
        self, embedding: FixedMatrix, operators: Mapping[str, Operator], grid: Grid
    ) -> None:
        """The operators, by their keys, are refused if they leave it at a sample of the grid."""
        self.embedding, self._guards = embedding, []
        for key, operator in operators.items():
            if (own := guard(operator, embedding)) is None:
                continue
            if not is_hermitian(own, grid, _ALLOWED):
                raise WorkflowError(
                    f"its operators must commute with {key}, but do not", ("sector",)
                )
            self._guards.append(Sketches(own))

    @property
    def is_real(self) -> bool:
        basis = self.embedding
        return basis.is_real if isinstance(basis, SectorBasis) else basis.entries.dtype.kind == "f"

    def is_left(self, points: Points) -> Array:
        """(points,), on the device."""
        found = points.backend.xp.zeros(len(points), bool)
        for sketches in self._guards:
            even, skew = abs(sketches.at(points)).max(axis=(1, 2))
            found |= skew > _ALLOWED * even
        return found
