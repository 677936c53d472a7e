"""The state at t = 0, at each point."""

import math
from abc import ABC, abstractmethod

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger, frobenius, squared_modulus
from gpuflow.dynamics.system import System
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import Value, as_operator
from gpuflow.expr.language.vectors import as_terms
from gpuflow.expr.points import Points
from gpuflow.expr.real import Real
from gpuflow.operators.sector_basis import SectorBasis

Faults = dict[str, np.ndarray]  # masks (points,) on the host, by their cause
_WITHIN = 1e-7  # a length that is found from its square is known no better
_ROUNDING = 1e-9
OUTSIDE_THE_SECTOR = "the initial state lies outside the sector"
_NOT_A_STATE = "the initial state is 0, NaN or Inf"


class InitialState(ABC):
    @abstractmethod
    def faults(self, points: Points) -> Faults:
        """The points are on the host. Nothing of a state's size is made for this."""

    @abstractmethod
    def states(self, points: Points) -> Array:
        """Unit vectors (points, n) in the sector's basis, or density matrices (points, n, n)."""


class InitialKet(InitialState):
    def __init__(self, value: Value, system: System) -> None:
        terms = as_terms(value, "it")
        self._coefficients, whole = list(terms), np.array(list(terms.values())).T
        if len(whole) != system.users_size:
            raise WorkflowError(
                f"it has {len(whole):,} entries, but the system has {system.users_size:,} states"
            )
        if any(x.timed for x in terms):
            raise WorkflowError("it cannot depend on t")
        # The scale drops out, and so could only overflow.
        whole = self._columns = whole / (abs(whole).max() or 1)
        self._products = [dagger(whole) @ whole]
        if (embedding := system.embedding) is not None:
            self._columns = embedding.adjoint().apply(whole + 0j)
            outside = whole - embedding.apply(self._columns)
            self._products.append(dagger(outside) @ outside)

    def _weights(self, points: Points) -> Array:
        return points.backend.xp.stack([points.value(x) for x in self._coefficients], axis=1)

    def faults(self, points: Points) -> Faults:
        weights = self._weights(points)
        whole, *outside = (((weights @ x) * weights).sum(axis=1).real for x in self._products)
        found = {_NOT_A_STATE: ~((whole > 0) & (whole < math.inf))}
        return found | ({OUTSIDE_THE_SECTOR: outside[0] > _WITHIN**2 * whole} if outside else {})

    def states(self, points: Points) -> Array:
        xp = points.backend.xp
        states = self._weights(points) @ xp.asarray(self._columns, complex).T
        return states / xp.sqrt(squared_modulus(states).sum(axis=1, keepdims=True))


class ProductState(InitialState):
    def __init__(self, levels: list[Real], dims: tuple[int, ...], system: System) -> None:
        self._levels, self._dims, self._system = levels, dims, system

    def _positions(self, points: Points) -> Array:
        """In the whole basis; negative where a level is not one of its factor's."""
        xp, total = points.backend.xp, 0
        levels = [points.value(x) for x in self._levels]
        for level, size in zip(levels, self._dims, strict=True):
            total = total * size + xp.nan_to_num(level).astype(np.int64)
        return xp.where(xp.isfinite(sum(levels)), total, -1)

    def faults(self, points: Points) -> Faults:
        positions, embedding = self._positions(points), self._system.embedding
        found = {"a level of the initial state is not one of its factor's": positions < 0}
        distinct, spread = np.unique(np.maximum(positions, 0), return_inverse=True)
        if isinstance(embedding, SectorBasis):
            found[OUTSIDE_THE_SECTOR] = ~np.array([embedding.holds(x) for x in distinct])[spread]
        elif embedding is not None:
            found[OUTSIDE_THE_SECTOR] = (abs(embedding.entries[distinct]) ** 2).sum(axis=1)[
                spread
            ] < 1 - _ROUNDING
        return found

    def states(self, points: Points) -> Array:
        backend, xp, system = points.backend, points.backend.xp, self._system
        positions, entries = xp.maximum(self._positions(points), 0), xp.ones(len(points))
        embedding = system.embedding
        if isinstance(embedding, SectorBasis):
            (positions, entries), embedding = embedding.locate(positions, backend), None
        states = xp.zeros(
            (len(points), system.size if embedding is None else system.users_size), complex
        )
        states[xp.arange(len(points)), positions] = entries.conj()
        return states if embedding is None else embedding.adjoint().apply(states.T, backend).T


class MixedState(InitialState):
    def __init__(self, value: Value, system: System) -> None:
        operator = as_operator(value, "it")
        if operator.size != system.size:
            raise WorkflowError(
                f"it is {operator.size} x {operator.size}, but the system has {system.size} levels"
            )
        self._matrix = operator.as_matrix("a density matrix")

    def faults(self, points: Points) -> Faults:
        states = self.states(points)
        is_finite = np.isfinite(states.sum(axis=(1, 2)))
        states = np.nan_to_num(states * is_finite[:, None, None])
        is_skew = frobenius(states - dagger(states), np) > _ROUNDING
        is_negative = np.linalg.eigvalsh(states)[:, 0] < -_ROUNDING
        return {
            "the initial density matrix has no trace, or is NaN or Inf": ~is_finite,
            "the initial density matrix is not Hermitian and positive": is_skew | is_negative,
        }

    def states(self, points: Points) -> Array:
        states = points.matrix(self._matrix) + points.backend.xp.zeros((len(points), 1, 1), complex)
        return states / abs(states.trace(0, 1, 2))[:, None, None]
